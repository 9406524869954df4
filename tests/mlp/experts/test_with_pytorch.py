"""What holds for the experts alone: their routing, their costs, and a GPU that never waits."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fused_act as fa
from tests.mlp import observing
from tests.mlp.experts.cases import Mixture, each_op, gradient_for, step, transposed
from tests.mlp.forms import having, over
from tests.support.compilation import Recorder
from tests.support.environment import HAS_GPU
from tests.support.plans import own_plans

each_mode = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


@each_op
def test_vmap_over_the_routing(op, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, torch.float64, (2, 0, 3), (3, 2, 2), unused=1)
    routings = torch.stack([tensors["routing"], tensors["routing"] // 2])

    def observe(function):
        return torch.func.vmap(lambda each: function(tensors | {"routing": each}))(routings)

    torch.testing.assert_close(observe(mixture.ours), observe(mixture.eager))


@each_op
@pytest.mark.parametrize("narrow", [(), ("w", "w_out"), ("x", "scale")], ids=str)
def test_each_element_under_autocast(op, narrow, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device)
    grad = gradient_for(tensors)
    tensors |= {k: t.float() for k, t in tensors.items() if k not in (*narrow, "routing")}
    cast = torch.autocast(device.type, torch.bfloat16)(mixture.ours)
    results = step(cast, tensors, grad)
    mixture.judge(results, tensors, grad, torch.bfloat16)
    mixture.judge({"value": cast(tensors)}, tensors, grad, torch.bfloat16)


@each_op
def test_autocast_keeps_the_routers_precision(op, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device)
    tensors["scale"] = torch.rand_like(tensors["scale"], dtype=torch.float32)
    cast = torch.autocast(device.type, torch.bfloat16)(mixture.ours)
    assert torch.equal(cast(tensors), mixture.ours(tensors))


@pytest.mark.dispatch
@over(having("experts"))
def test_a_selective_checkpoint_can_save_the_documented_op(twins):
    def observe(module, x, around):
        with observing.counting_flops() as total:
            results = observing.step(module, x.detach().requires_grad_(), around(module))
        return total(), results

    name = "_mlp_forward_pass" if twins.form.has("adapted") else "_experts_for_backward"
    saving, x = observing.selective([getattr(torch.ops.fused_act, name).default]), twins.input()
    observing.assert_near(observe(twins.ours, x, saving), observe(twins.ours, x, lambda m: m), 0)


@each_op
@pytest.mark.parametrize("where", ["device", "meta"])
@pytest.mark.parametrize(
    ("trained", "recompute", "firsts", "seconds"),
    [
        ((), False, 1, 1),
        (("x", "scale", "w", "w_out"), False, 3, 3),
        (("x", "scale", "w", "w_out"), True, 4, 3),
        (("x", "scale"), False, 2, 2),
        (("x", "scale"), True, 3, 2),
        (("x", "w"), False, 3, 2),
        (("x", "w_out"), False, 2, 3),
        (("w",), False, 2, 2),
        (("w_out",), False, 1, 2),
        (("scale",), False, 1, 2),
    ],
    ids=str,
)
def test_frozen_tensors_cost_no_gemm(op, where, trained, recompute, firsts, seconds, device):
    mixture = Mixture(op, recompute=recompute)
    tensors = mixture.tensors(device if where == "device" else where, biases=())
    with fa.backend("torch"), FlopCounterMode(display=False) as counter:
        step(mixture.ours, tensors, gradient_for(tensors), set(tensors) - set(trained))
    per_row = firsts * tensors["w"][0].numel() + seconds * tensors["w_out"][0].numel()
    assert counter.get_total_flops() == 2 * tensors["scale"].numel() * per_row


@pytest.mark.usefixtures("no_compiled_graphs")
def test_a_row_count_that_depends_on_data_compiles(device):
    """As after an all-to-all."""
    mixture = Mixture("grouped_mlp")

    def received(t):
        rows = t["scale"].nonzero()[:, 0]
        return mixture.ours(t | {"x": t["x"][rows], "scale": t["scale"][rows]})

    mixture.check(mixture.tensors(device), Recorder().compile(received))


@pytest.fixture
def careless_grouped_mm(monkeypatch):
    """Blackwell's choice of F.grouped_mm, which here leaves NaN wherever it has nothing to compute.

    Yields the FLOPs of each call.
    """

    def grouped_mm(a, b, *, offs, bias=None, out_dtype=None):
        assert bias is None, "F.grouped_mm has no kernel with a bias"
        assert (offs.dtype, a.dtype, b.dtype) == (torch.int32, torch.bfloat16, torch.bfloat16)
        along_k = b.ndim == 2
        shape = (len(offs),) * along_k + (len(a), b.shape[-1])
        result = a.new_full(shape, torch.nan, dtype=out_dtype or a.dtype)
        a, b = a.double(), b.double()
        for e, (start, end) in enumerate(zip([0, *offs.tolist()], offs.tolist())):
            if not along_k:
                result[start:end] = a[start:end] @ b[e]
            elif start < end:
                result[e] = a[:, start:end] @ b[start:end]
        flops.append(2 * a.numel() * b.shape[-1])
        return result

    flops = []
    monkeypatch.setattr(F, "grouped_mm", grouped_mm)
    monkeypatch.setattr("fused_act.backends.devices.capability_of", lambda device: 100)
    with own_plans():
        yield flops


@pytest.mark.skipif(HAS_GPU, reason="its kernels would be compiled for another GPU")
@pytest.mark.dispatch
@each_op
@pytest.mark.parametrize("biases", [(), ("b", "b_out")], ids=["unbiased", "biased"])
@pytest.mark.parametrize(
    ("kind", "form", "recompute", "arrange"),
    [
        ("swiglu", "gate_up", False, dict),
        ("swiglu", "interleaved", True, transposed),
        ("learnable", "pair", False, dict),
    ],
    ids=["packed", "transposed", "pair"],
)
def test_nothing_depends_on_what_grouped_mm_leaves_in_memory(
    op, biases, kind, form, recompute, arrange, careless_grouped_mm
):
    mixture = Mixture(op, kind, form, recompute)
    tensors = arrange(mixture.tensors("cpu", counts=(5, 0, 11, 0), unused=8, biases=biases))
    grad = gradient_for(tensors)
    results = step(mixture.ours, tensors, grad)
    flops = sum(careless_grouped_mm)
    wide = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    for name, exact in step(mixture.eager, wide, grad).items():
        # A single number's gradient is a sum whose terms cancel.
        assert observing.error_of(results[name], exact) < (0.03 if exact.ndim else 0.2), name
        if exact.ndim > 1 and name.startswith(("w", "b")):
            assert not results[name][1::2].any(), name
    if op == "grouped_mlp":
        assert not any(results[name][16:].any() for name in ("value", "x", "scale"))
    # Every GEMM went through it, with biases too.
    first = sum(tensors["w" + suffix][0].numel() for suffix in mixture.suffixes)
    per_row = (3 + recompute) * first + 3 * tensors["w_out"][0].numel()
    assert flops == 2 * tensors["scale"].numel() * per_row


@pytest.fixture
def kernels(kernel_backend, monkeypatch):
    """Collects what tells compiled kernels apart."""
    from fused_act.backends.triton import driver

    places, seen = [(driver, "launcher"), (driver, "raw_kernel")], []
    if kernel_backend == "cute":
        from fused_act.backends.cute import dsl

        places.append((dsl, "_loaded_kernel"))
    for module, name in places:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real: seen.append(a[:2]) or real(*a))
    with own_plans():
        yield seen


@each_op
@each_mode
def test_a_new_token_count_compiles_nothing(op, training, kernels, device):
    """Few tokens may have tiles of their own, so each power of two comes first."""
    mixture = Mixture(op)

    def run(rows):
        counts = (1, rows - 1, *[0] * 126 * HAS_GPU)
        tensors = mixture.tensors(device, counts=counts, sizes=(8, 8, 8), top_k=1)
        mixture.check(tensors, frozen=() if training else tensors)

    for rows in [32] if training else [2**i for i in range(12)] if HAS_GPU else [4]:
        run(rows)
    compiled = [*kernels]
    for rows in (3, *(1, 24, 100, 129, 1000, 1025, 4096, 9001) * HAS_GPU):
        run(rows)
    assert compiled
    assert [str(kernel[1])[:80] for kernel in kernels if kernel not in compiled] == []


@contextlib.contextmanager
def waiting_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


ON_THE_DEVICE = pytest.mark.parametrize(
    ("chosen", "dtype", "sizes"),
    [
        ("auto", torch.bfloat16, (72, 136, 200)),
        ("triton", torch.bfloat16, (72, 136, 200)),
        ("auto", torch.bfloat16, (9, 65, 17)),
        ("auto", torch.float32, (24, 40, 32)),
    ],
    ids=str,
)


@pytest.mark.gpu
@each_op
@each_mode
@ON_THE_DEVICE
def test_nothing_waits_for_the_gpu(op, training, chosen, dtype, sizes, device):
    mixture = Mixture(op)
    for call, counts in enumerate([(5, 11), (6, 12), (900, 1100)]):
        tensors = mixture.tensors(device, dtype, counts, sizes, unused=2)
        grad, frozen = gradient_for(tensors), () if training else tensors
        with fa.backend(chosen), waiting_raises() if call else contextlib.nullcontext():
            results = step(mixture.ours, tensors, grad, frozen)
        mixture.judge(results, tensors, grad)


@pytest.mark.gpu
@pytest.mark.dispatch
@each_op
@each_mode
@pytest.mark.parametrize("rows", [4, 400])
@ON_THE_DEVICE
def test_a_cuda_graph_replays_with_other_routing(op, training, rows, chosen, dtype, sizes, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, dtype, [rows] * 4, sizes)
    grad, frozen = gradient_for(tensors), () if training else tensors
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with fa.backend(chosen):
        with torch.cuda.stream(stream):
            step(mixture.ours, tensors, grad, frozen)
        with torch.cuda.graph(graph, stream=stream):
            results = step(mixture.ours, tensors, grad, frozen)
    for counts in ([0, 4 * rows, 0, 0], [1, 0, rows, 2], [rows] * 4):
        others = mixture.tensors(device, dtype, counts, sizes, unused=4 * rows - sum(counts))
        for name, tensor in tensors.items():
            tensor.copy_(others[name])
        graph.replay()
        mixture.judge(results, tensors, grad)
