"""The C++ registry serves linear_act and mlp, forward and backward, and changes no bit."""

import collections
import concurrent.futures
import contextlib
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from fused_act.backends.launches import largest
from fused_act.ops.mlp import autograd, programs
from fused_act.ops.mlp.passes import BACKWARD, MlpOp
from tests.mlp.dense.mlps import GELU, Network, step
from tests.support.calls import Calls
from tests.support.environment import backend_fixture
from tests.support.oracle import Case
from tests.support.plans import own_plans, python_alone

interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")
pytestmark = pytest.mark.native

NETWORKS = [
    *(Network(), Network(Case("swiglu_oai", limit=7.0), "interleaved", recompute=True)),
    *(Network(form="up_gate"), Network(GELU), Network(Case("relu"))),
]
each_network = pytest.mark.parametrize("network", NETWORKS, ids=repr)
each_level = pytest.mark.parametrize("last", [False, True], ids=["linear_act", "mlp"])
backend = backend_fixture("backend", "torch", "triton")


@pytest.fixture(params=["gemm", "decode", "unfused"])
def _each_kernel(request):
    """With 16 bits and few tokens, the Triton back end takes its decode kernel."""
    if request.param == "unfused":
        with own_plans(), fa.backend("torch"):
            yield
    else:
        request.getfixturevalue("on_hoppers_gemm" if request.param == "gemm" else "on_triton")
        with own_plans():
            yield


@pytest.fixture
def trips(monkeypatch):
    """Counts the times that Python writes a program, and that it runs or records a call."""
    counts = collections.Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *each: counts.update([name]) or real(*each))

    count(programs, "write"), count(MlpOp, "run"), count(autograd, "record")
    return counts


def with_gradient(network, device, rows, last=True):
    tensors = network.tensors(device, sizes=(*rows, 16, 24), last=last)
    return tensors, torch.randn_like(network.eager(tensors))


def in_python(network, tensors, grad):
    with python_alone():
        return step(network.ours, tensors, grad)


@pytest.mark.awkward
@pytest.mark.usefixtures("_each_kernel")
@each_level
@each_network
def test_token_counts_share_entries_and_have_pythons_bits(network, last, trips, device):
    results = []
    for i, rows in enumerate([(40,), (3, 11), (64,), (2, 1, 25)]):
        trips.clear()
        inputs = with_gradient(network, device, rows, last)
        results.append((inputs, step(network.ours, *inputs)))
        assert set(trips) == (set() if i else {"write"})
    for inputs, native in results:
        torch.testing.assert_close(native, in_python(network, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 16, 17, 32, 33, 1024, 1025, 1152, 1153])
def test_the_registry_and_python_have_the_same_buckets(rows, monkeypatch, device):
    buckets = []
    write = programs.write

    def noting(call, *others):
        buckets.append(largest(call.sizes.rows))
        return write(call, *others)

    monkeypatch.setattr(programs, "write", noting)

    def call(m):
        fa.linear_act(*(torch.ones(size, 8, device=device) for size in (m, 8)), activation="relu")

    with own_plans():
        call(rows), call(buckets[0])
        assert len(buckets) == 1
        call(buckets[0] + 1)
    assert buckets[0] < buckets[1]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("tokens", [8, 200, 4096])
@each_network
def test_no_line_of_ours_runs_below_the_function(network, tokens, autocast, device):
    dtype = torch.float32 if autocast else torch.bfloat16
    tensors = network.tensors(device, dtype, sizes=(tokens, 512, 2048))
    leaves, files = [t.requires_grad_() for t in tensors.values()], set()
    for profiler in (None, lambda frame, *_: files.add(frame.f_code.co_filename)):
        sys.setprofile(profiler)
        with torch.autocast("cuda", torch.bfloat16, autocast):
            value = network.ours(tensors)
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(value, leaves, value.detach())
        sys.setprofile(None)
    ours = {file.rpartition("fused_act/")[2] for file in files if file.startswith(fa.__path__[0])}
    assert "functional.py" in ours
    assert not [f for f in ours if "family" in f or "passes" in f or "cute" in f or "triton" in f]


@pytest.mark.usefixtures("_each_kernel", "no_compiled_graphs")
def test_compiled_code_is_served_too(trips, device):
    network = Network()
    compiled = torch.compile(network.ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (40, 50, 60):
        trips.clear()
        inputs = with_gradient(network, device, (rows,))
        results = step(compiled, *inputs)
    assert not trips
    torch.testing.assert_close(results, step(network.ours, *inputs), rtol=0, atol=0)


def test_a_refused_launch_is_repeated_by_python(on_triton, trips, monkeypatch, device):
    network = Network()
    inputs = with_gradient(network, device, (5,))
    expected = step(network.ours, *inputs)
    interpreter.refuse_raw_launches(monkeypatch)
    with own_plans():
        torch.testing.assert_close(step(network.ours, *inputs), expected, rtol=0, atol=0)
    assert trips["run"]


@each_level
@each_network
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoints_halves_may_take_different_ways(network, last, watched, device):
    tensors, grad = with_gradient(network, device, (2, 5), last)
    expected = step(network.ours, tensors, grad)
    leaves = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    with Calls() if watched == "forward" else contextlib.nullcontext():
        value = checkpoint(network.ours, leaves, use_reentrant=False)
    with Calls() if watched == "backward" else contextlib.nullcontext():
        gradients = torch.autograd.grad(value, [*leaves.values()], grad)
    results = {"value": value, **dict(zip(leaves, gradients))}
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_bad_input_is_refused_after_good_input_of_its_size(device):
    x, w = torch.ones(6, 8, device=device), torch.ones(8, 8, device=device)

    def backward(saved):
        tensors = {"grad_y": x.view(2, 3, 8), "w_out": w, "pre_in": saved}
        options = {"activation": "silu", "wanted": "grad_pre"}
        BACKWARD.dispatch([*map(tensors.get, BACKWARD.fields)], options)

    backward(x.view(2, 3, 8))
    with pytest.raises(ValueError, match="pre_in must be"):
        backward(x.view(3, 2, 8))
    fa.mlp(x, w, w, activation="silu")
    with pytest.raises(ValueError, match="b_out must be"):
        fa.mlp(x, w, w, None, x[:, 0], activation="silu")
    with pytest.raises(ValueError, match="activation must look like"):
        torch.ops.fused_act.mlp(x, w, w, activation="silu(1")


@pytest.mark.filterwarnings("ignore:changing is already defined")
@each_level
def test_a_backward_notices_that_its_own_activation_has_changed(last, device):
    x, w = torch.ones(2, 8, device=device, requires_grad=True), torch.eye(8, device=device)

    def forward(op):
        return fa.mlp(x, w, w, activation=op) if last else fa.linear_act(x, w, activation=op)

    first, other = forward(fa.define(lambda x: 2 * x, name="changing")), forward(fa.relu_sq)
    fa.define(lambda x: 2 * x, name="unrelated")
    assert torch.autograd.grad(first.sum(), x, retain_graph=True)[0].eq(2).all()
    second = forward(fa.define(lambda x: 3 * x, name="changing"))
    with pytest.raises(RuntimeError, match="changing was defined again"):
        first.sum().backward()
    assert torch.autograd.grad((second + other).sum(), x)[0].eq(3 + 2).all()


@pytest.mark.filterwarnings("ignore:renamed is already defined")
def test_a_backward_after_a_parameter_is_renamed(device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    op = fa.define(lambda x, *, a=2.0: a * x, name="renamed")
    value = fa.linear_act(x, x, activation=op.bind(a=2.0))
    fa.define(lambda x, *, b=2.0: b * x, name="renamed")
    with pytest.raises(RuntimeError, match="renamed was defined again"):
        value.sum().backward()


def test_threads_share_the_tables(device):
    network = Network()
    inputs = [with_gradient(network, device, (rows,)) for rows in range(1, 200, 7)]
    expected = [step(network.ours, *each) for each in inputs]
    with own_plans(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: step(network.ours, *each), inputs))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
