"""What a launch must and must not do: tiles, streams, graphs, memory, compilations and names."""

import concurrent.futures
import gc

import pytest
import torch

import fused_act as fa
from fused_act.backends import launches, tiling
from tests.pointwise.forms import FORMS, SWIGLU, arranged, check_form
from tests.support.environment import KERNEL_BACKENDS, skip_without_memory
from tests.support.oracle import OPS, Case, random
from tests.support.plans import own_plans

interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")
pointwise = pytest.importorskip("fused_act.backends.triton.pointwise")


@pytest.fixture
def fresh_plans():
    with own_plans(fa.swiglu):
        yield


@pytest.mark.awkward
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bucket", tiling.BUCKETS, ids=str)
@pytest.mark.parametrize("width", [2, 24, 72, 200, 768, 1003, 2560, 4096])
def test_every_tile(form, bucket, width, kernel_backend, fresh_plans, monkeypatch, device):
    monkeypatch.setattr(tiling, "_bucket", lambda *_: bucket)
    check_form(form, *random((3, 3, width), device, scale=1.0).clone().unbind())


def test_row_tiles_spill_into_the_third_grid_dimension(
    kernel_backend, fresh_plans, monkeypatch, device
):
    monkeypatch.setattr(launches, "MAX_GRID_HEIGHT", 3)
    check_form("gate_up", *random((3, 7, 1024), device))


@pytest.fixture
def kernels(on_triton, monkeypatch):
    """Those that calls ask for, through Python or the registry."""
    asked, step = set(), interpreter.driver.step

    def record(arguments, build, *rest):
        asked.add((arguments, build))
        return step(arguments, build, *rest)

    monkeypatch.setattr(interpreter.driver, "step", record)
    return asked


@pytest.mark.parametrize("form", FORMS)
def test_row_counts_share_kernels(form, kernels, fresh_plans, monkeypatch, device):
    monkeypatch.setattr(interpreter.driver, "launcher", lambda *_: lambda *pointers: None)
    for rows in range(1, 4000, 40):
        inputs, options = arranged(form, *torch.empty(2, rows, 768, device=device))
        fa.swiglu(*inputs, **options)
    assert 1 <= len(kernels) <= 3


def test_changing_a_float_compiles_nothing(kernels, device):
    x = random(72, device)
    for cap in (1.0, 2.0, 16.0, 0.37):
        Case("softcap", cap=cap).check([x], x)
    assert len(kernels) == 2


def test_offsets_past_32_bits(kernel_backend, device):
    """Only the two rows are ever touched, so the 8 GiB between them cost a CPU nothing."""
    storage = torch.empty(2**32 + 64, dtype=torch.bfloat16, device=device)
    x = storage.as_strided((2, 64), (2**32, 1)).copy_(random((2, 64), device))
    for view in (x, x.T):
        assert torch.equal(fa.silu(view), fa.silu(view.contiguous()))


@pytest.mark.gpu
def test_more_than_two_billion_elements(cute_runs, device):
    skip_without_memory(30)
    # One test, so that parallel workers do not each take the memory.
    for name in KERNEL_BACKENDS:
        for form in ("split", "gate_up", "interleaved"):
            with fa.backend(name):
                check_the_ends_of_a_huge_tensor(form, device)
            torch.cuda.empty_cache()


def check_the_ends_of_a_huge_tensor(form, device):
    rows, width = 65537, 32768
    shapes = [(rows, width)] * 2 if form == "split" else [(rows, 2 * width)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    grad = torch.randn(rows, width, dtype=torch.bfloat16, device=device)
    options = {} if form == "split" else {"layout": form}
    results = SWIGLU.run(inputs, grad, **options)
    ends = [0, rows // 2, rows - 2, rows - 1]
    expected = SWIGLU.run([x[ends] for x in inputs], grad[ends], **options)
    assert all(torch.equal(result[ends], part) for result, part in zip(results, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_allocated_but_the_outputs(form, kernel_backend, device):
    gate, up, grad = (random((4, 129, 1024), device) for _ in range(3))
    inputs, options = arranged(form, gate, up)
    inputs, grad = [x[:, 1:] for x in inputs], grad[:, 1:]
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = SWIGLU.run(inputs, grad, **options)
    assert torch.cuda.max_memory_allocated() - before == sum(r.nbytes for r in results)


@pytest.mark.gpu
def test_the_stream_is_looked_up_at_each_call(kernel_backend, device):
    x = torch.zeros(4096, device=device)
    fa.relu(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = fa.relu(x.fill_(3))
    torch.cuda.synchronize()
    assert (result == 3).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu(kernel_backend):
    for index in (1, 0):
        gate, up, grad = random((3, 5, 64), torch.device("cuda", index))
        SWIGLU.check([gate, up], grad)


@pytest.mark.gpu
def test_cuda_graph(kernel_backend, device):
    gate, up, grad = tensors = random((3, 5, 328), device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = SWIGLU.run([gate, up], grad)
    tensors.normal_()
    graph.replay()
    SWIGLU.check([gate, up], grad, results)


@pytest.mark.gpu
def test_the_very_first_call_may_be_captured(kernel_backend, python, tmp_path):
    program = """
        import torch, fused_act as fa
        x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            value = fa.reglu(x)
        x.fill_(3)
        graph.replay()
        print(value.item())
    """
    assert python(program, FUSED_ACT_CACHE_DIR=tmp_path, FUSED_ACT_BACKEND=kernel_backend) == "9.0"


@pytest.mark.gpu
def test_kernels_are_named_in_a_profile(kernel_backend, device):
    x = random(64, device)
    fa.relu(x)  # the first call also tries the back end out
    with torch.profiler.profile() as profile:
        Case("mish").run([x], x)
        torch.cuda.synchronize()
    kernels = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert [kernel.partition("_cute")[0] for kernel in kernels] == [
        "fused_act_mish_forward",
        "fused_act_mish_backward",
    ]
    assert ["_cute" in kernel for kernel in kernels] == [kernel_backend == "cute"] * 2


def test_first_calls_from_many_threads(device):
    def check(case):
        grad, *inputs = random((case.arity + 1, 11, 13), device)
        return len(case.check(inputs, grad))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(check, OPS * 2)) == [case.arity + 1 for case in OPS * 2]
