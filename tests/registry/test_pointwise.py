"""The C++ registry: what it takes from Python, and that nothing else changes."""

import collections
import concurrent.futures
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_act as fa
from fused_act.backends import registry
from fused_act.ops import plans
from fused_act.ops.pointwise.registration import PointwiseBackward, PointwiseForward
from tests.pointwise.forms import FORMS, check_form
from tests.support import learnable
from tests.support.environment import ROOT
from tests.support.oracle import Case, random
from tests.support.plans import own_plans

interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")
pytestmark = pytest.mark.native

SWIGLU = Case("swiglu")


@pytest.fixture
def trips(on_triton, monkeypatch):
    """Counts the times that Python checks a call ("describe"), and that it launches one ("run")."""
    counts = collections.Counter()

    def counted(name, method):
        return lambda *arguments: counts.update([name]) or method(*arguments)

    for kind in (PointwiseForward, PointwiseBackward):
        for name in ("describe", "run"):
            monkeypatch.setattr(kind, name, counted(name, getattr(kind, name)))
    with own_plans(fa.swiglu):
        yield counts


@pytest.mark.parametrize("form", FORMS)
def test_python_sees_only_the_first_call(form, trips, device):
    for _ in range(3):
        check_form(form, *random((3, 4, 64), device))
    assert trips == {"describe": 2}


def test_inference_and_a_users_op_are_served_too(trips, device):
    op, x = fa.define(lambda x, *, gain=1.0: gain * x * x, name="native"), random(8, device).float()
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            assert torch.equal(op(x.clone(), gain=-0.5), -0.5 * x * x)
    assert trips == {"describe": 1}


@pytest.mark.gpu
def test_no_line_of_ours_runs(device):
    gate, up, grad = (x.requires_grad_() for x in random((3, 4, 64), device))
    files = set()
    for profiler in (None, lambda frame, *_: files.add(frame.f_code.co_filename)):
        sys.setprofile(profiler)
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(torch.ops.fused_act.swiglu(gate, up), (gate, up), grad)
        sys.setprofile(None)
    assert files
    assert not [file for file in files if file.startswith(fa.__path__[0])]


@pytest.mark.awkward
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [12, 20, 48])
def test_row_counts_share_entries(form, width, trips, device):
    # One size bucket, in which at most the count's divisors of 8 matter.
    for rows in range(1024 // width + 1, 2048 // width + 1, 3):
        leading = (2, rows // 2) if rows % 2 == 0 else (rows,)
        check_form(form, *(random((*leading, width), device) for _ in range(3)))
    entries = 1 if width == 48 and form != "chunks" else 4
    assert trips == {"describe": 2 * entries}


@pytest.mark.parametrize("shape", [(), (1, 1, 1), (24,), (6, 1), (1, 6, 1)], ids=str)
def test_batch_sizes_share_an_entry_with_a_tensor_parameter(shape, trips, device):
    alpha = random(shape, device, torch.float32, 1.0)
    with own_plans(learnable.swish):
        for batch in (9, 11, 13):
            x = random((batch, 6, 24), device, torch.float32)
            torch.testing.assert_close(learnable.swish(x, alpha=alpha), x * (alpha * x).sigmoid())
    assert trips == {"describe": 1}


def test_no_entry_serves_a_call_whose_parameter_means_something_else(on_triton, device):
    weight = random(8, device, torch.float32)
    for shape in [(64, 8), (8, 8, 8), (64, 8), (7, 8, 8)]:
        x = random(shape, device, torch.float32)
        assert torch.equal(learnable.prelu(x, weight=weight), torch.prelu(x, weight))


@st.composite
def views(draw, shape):
    """How to lay a tensor out: the order of its dimensions, their padding, and its offset."""
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step * draw(st.sampled_from([1, 1, 1, 1, 1, 1, 2, 0]))
        step = max(step, strides[dim] * shape[dim])
    return strides, draw(st.sampled_from([0, 0, 0, 1, 8]))


@settings(max_examples=60)
@given(data=st.data())
def test_an_entry_gives_what_python_gives_for_any_call_that_finds_it(data, trips, device):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 16]), min_size=0, max_size=3))
    layouts = [data.draw(views([11, *shape])) for _ in range(2)]
    packed = shape and shape[-1] % 2 == 0 and data.draw(st.booleans())
    options = {"layout": "interleaved", "backend": "triton"}
    ops, storage = fa.swiglu._registration, random((2, 2**20), device)
    for rows in (11, 9, 8):
        inputs = [
            memory.as_strided((rows, *shape), strides, memory.storage_offset() + offset)
            for memory, (strides, offset) in zip(storage, layouts[: 1 if packed else 2])
        ]
        before = trips["run"]
        (value,) = ops.dispatch(inputs, options)
        results = [value, *ops.backward.dispatch([value, *inputs], options)]
        assert trips["run"] == before
        expected = ops.run(inputs, options) + ops.backward.run([value, *inputs], options)
        torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)


def test_a_process_without_it_gets_the_same_bits(python, device):
    program = f"""
        import pytest, torch, fused_act as fa
        from tests.kernels import interpreter
        from tests.support.oracle import Case, random
        if "{device.type}" == "cpu":
            interpreter.install(pytest.MonkeyPatch())
        torch.manual_seed(0)
        grad, *inputs = random((3, 5, 72), "{device}", torch.float32)
        for case in Case("swiglu_oai", limit=2.7), Case("tanh"):
            results = case.run(inputs[: case.arity], grad, backend="triton")
            print([result.view(torch.int32).tolist() for result in results])
        print(fa.backends.registry.load().why_inactive)
    """
    native, plain = (python(program, FUSED_ACT_NATIVE=on).splitlines() for on in (1, 0))
    assert (native.pop(), plain.pop()) == ("None", "FUSED_ACT_NATIVE is 0")
    assert native == plain


def test_an_entry_is_never_used_for_another_back_end(trips, monkeypatch, device):
    x = random(8, device)
    torch.ops.fused_act.swiglu(x)
    with fa.backend("torch"):
        torch.ops.fused_act.swiglu(x)
    monkeypatch.setenv("FUSED_ACT_BACKEND", "torch")
    torch.ops.fused_act.swiglu(x)  # the fixture's block decides
    assert trips["run"] == 1
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(torch.ops.fused_act.swiglu, x).result()
    assert trips["run"] == 2


def test_bad_input_is_refused_after_good_input_of_its_size(trips, device):
    x = random((12, 8), device)
    fa.swiglu(x, x)
    with pytest.raises(ValueError, match="shapes that broadcast"):
        fa.swiglu(x.view(3, 4, 8), x.view(4, 3, 8))
    fa.swiglu(x, row_scale=x[:, 0].clone())
    with pytest.raises(ValueError, match="row_scale must be"):
        fa.swiglu(x[:10], row_scale=x[:, 0].clone())
    with pytest.raises(ValueError, match="bias must be"):
        fa.swiglu(x, bias=x[:, 0].clone())


@pytest.mark.parametrize("last", [(), (1,)], ids=str)
def test_row_counts_share_entries_with_a_bias_and_scales(last, trips, device):
    for rows in (9, 11, 15):
        x, bias, scales = (random(shape, device) for shape in [(rows, 16), 16, (rows, *last)])
        with fa.backend("torch"):
            expected = fa.swiglu(x.double(), bias=bias, row_scale=scales)
        torch.testing.assert_close(fa.swiglu(x, bias=bias, row_scale=scales), expected.bfloat16())
    assert trips == {"describe": 2 + 3, "run": 3}  # float64's first miss, and its three plans


SHARED = {
    "bias": (fa.swiglu, {"bias": (48,)}),
    "scales": (fa.swiglu, {"row_scale": None}),
    "both": (fa.swiglu, {"bias": (48,), "row_scale": None}),
    "columns": (learnable.swish, {"alpha": (48,)}),
    "channels": (learnable.swish, {"alpha": (3, 1)}),
    "scalar": (learnable.swish, {"alpha": ()}),
}


@pytest.mark.awkward
@pytest.mark.parametrize(("op", "shapes"), SHARED.values(), ids=SHARED)
def test_summed_gradients_share_entries_and_have_pythons_bits(op, shapes, trips, device):
    backward, names = op._registration.backward, op._signature.tensor_names
    options, results = {"backend": "triton"}, []
    with own_plans(op):
        # All are in one bucket.
        for batch in (17, 15, 21):
            shapes_now = {name: (batch, 3) if s is None else s for name, s in shapes.items()}
            given = {name: random(shape, device, scale=1.0) for name, shape in shapes_now.items()}
            given["x"] = random((batch, 3, 48), device)
            grad = random((batch, 3, 48 // op._signature.formula.arity), device)
            tensors = [grad, *map(given.get, names)]
            results.append((tensors, backward.dispatch(tensors, options)))
        assert trips == {"describe": 1}
        for tensors, native in results:
            torch.testing.assert_close(native, backward.run(tensors, options), rtol=0, atol=0)


def test_tall_sums_share_an_entry(trips, monkeypatch, device):
    monkeypatch.setattr("fused_act.backends.triton.totals._STEPS", 1)
    alpha, backward = torch.zeros((), device=device), learnable.swish._registration.backward
    with own_plans(learnable.swish):
        for rows in (4200, 8192, 4104):  # The first and the last leave a slab empty.
            x = torch.full((rows, 8), 2.0, device=device)
            _, total = backward.dispatch([torch.ones_like(x), x, alpha], {"backend": "triton"})
            assert total.item() == x.numel()
    assert trips == {"describe": 1}


def test_the_profiler_sees_both_ops(on_triton, device):
    x = random(8, device)
    SWIGLU.run([x, x], x)
    with torch.profiler.profile(record_shapes=True) as profile:
        SWIGLU.run([x, x], x)
    seen = [
        (e.name, e.input_shapes[0]) for e in profile.events() if e.name.startswith("fused_act:")
    ]
    assert seen == [("fused_act::swiglu", [8]), ("fused_act::_swiglu_backward", [8])]


def test_a_refused_launch_is_repeated_by_python(trips, monkeypatch, device):
    interpreter.refuse_raw_launches(monkeypatch)
    check_form("split", *random((3, 4, 64), device))
    assert trips["run"] == 2


def test_threads_may_call_while_the_table_is_emptied(triton_runs, monkeypatch, device):
    if device.type == "cpu":  # the interpreter is not thread-safe, so only allocations are checked
        monkeypatch.setattr(interpreter.driver, "launcher", lambda *_: lambda *pointers: None)
    op = fa.define(lambda x: x + x, name="threaded")

    def work(seed):
        for rows in range(seed + 1, 400, 8):
            x = torch.full((rows, 8), float(rows), device=device, requires_grad=True)
            value = op(x, backend="triton")
            results = value, *torch.autograd.grad(value, x, x)
            assert all(t.shape == x.shape and (t.is_cpu or t.equal(2 * x)) for t in results)
            if rows % 64 == 0:
                op._registration.redefine(op._signature)

    with own_plans(op), concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_the_table_is_bounded(trips, monkeypatch, device):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    op, x = fa.define(lambda x, *, gain: gain * x, name="bounded"), torch.ones(1, device=device)
    assert [op(x, gain=gain).item() for gain in (1, 2, 1, 3, 1)] == [1, 2, 1, 3, 1]
    assert trips == {"describe": 4}


STATUS = """
    import torch, fused_act as fa
    x = torch.tensor([3.0], requires_grad=True)
    fa.relu_sq(x).backward()
    print(x.grad.item(), fa.backends.registry.load().why_inactive)
"""


def test_a_damaged_build_is_not_loaded(python, tmp_path):
    whole = registry._path().read_bytes()
    (tmp_path / registry._path().name).write_bytes(whole[: len(whole) // 2])
    assert " is damaged. Run `python -m fused_act build`" in python(
        STATUS, FUSED_ACT_CACHE_DIR=tmp_path
    )


def test_a_stale_build_is_not_found(monkeypatch, tmp_path):
    assert registry.load.__wrapped__().module
    with monkeypatch.context() as upgraded:
        upgraded.setattr(torch, "__version__", "99.0")
        assert "not built" in registry.load.__wrapped__().why_inactive
    monkeypatch.setattr(
        registry, "_SOURCES", shutil.copytree(registry._SOURCES, tmp_path / "edited")
    )
    assert registry.load.__wrapped__().module
    (registry._SOURCES / "table.h").write_text("// edited")
    assert "not built" in registry.load.__wrapped__().why_inactive


def test_building_twice_needs_no_compiler_and_a_failure_says_what_is_needed(monkeypatch, tmp_path):
    def build():
        command = [sys.executable, "-m", "fused_act", "build"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    monkeypatch.setenv("CXX", "no-such-compiler")
    assert str(registry._path()) in build().stdout
    monkeypatch.setenv("FUSED_ACT_CACHE_DIR", str(tmp_path))
    failed = build()
    assert (failed.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "needs a C++ compiler" in failed.stderr
