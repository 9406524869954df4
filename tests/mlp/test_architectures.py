"""What runs on GPUs other than Hopper."""

import pytest
import torch

import fused_act as fa
from fused_act.backends import devices, select
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.low_rank import LowRankProblem
from fused_act.backends.problems import GemmProblem
from fused_act.ops.mlp.passes import FORWARD
from tests.mlp.forms import having, over
from tests.mlp.observing import assert_alike, step
from tests.support.environment import HAS_GPU, ON_HOPPER
from tests.support.plans import own_plans

driver = pytest.importorskip("fused_act.backends.triton.driver", reason="needs Triton")
MATMULS = GemmProblem, LowRankProblem


def matmul_kernels(monkeypatch, capability, shapes, device):
    """The kinds of problem with a matmul for which "auto" takes a kernel of ours. None runs."""
    taken, choose = set(), select.choose

    def noting(requested, problem):
        if not isinstance(problem, MATMULS):
            return choose("torch", problem)
        taken.update([type(problem)] * bool(choose(requested, problem)))
        return None

    monkeypatch.setattr(devices, "capability_of", lambda device: capability)
    monkeypatch.setattr(select, "choose", noting)
    dtypes = {"routing": torch.int64}
    tensors = {  # never touched, so they take no memory
        name: torch.empty(shape, dtype=dtypes.get(name, torch.bfloat16), device=device)
        for name, shape in shapes.items()
    }
    options = {"activation": "swiglu", "backend": "auto", "wanted": "y"}
    with own_plans():
        FORWARD.make_plan([*map(tensors.get, FORWARD.fields)], options)
    return taken


def experts(tokens, hidden, width, bias=False):
    shapes = {"x": (tokens, hidden), "routing": (tokens, 2), "scale": (tokens, 2)}
    shapes |= {"w_in": (8, 2 * width, hidden), "w_out": (8, hidden, width)}
    return shapes | ({"b_in": (8, 2 * width), "b_out": (8, hidden)} if bias else {})


LORA = {"x": (4096, 512), "w_in": (4096, 512), "w_out": (512, 2048)}
LORA |= {"lora_a_in": (16, 512), "lora_b_in": (4096, 16)}


@pytest.mark.usefixtures("triton_runs")
@pytest.mark.parametrize(
    ("capability", "shapes", "expected"),
    [
        (75, experts(256, 512, 256), set()),  # Triton uses no tensor cores there.
        (75, LORA, set()),
        (80, experts(256, 512, 256), {GroupedGemmProblem}),  # A loop would wait for the host.
        (80, experts(8192, 2048, 2048), set()),
        (89, LORA, {LowRankProblem}),
        (100, experts(256, 512, 256), set()),
        (100, experts(256, 512, 256, bias=True), set()),
    ],
)
def test_auto_takes_stocks_gemm_unless_ours_gains(
    capability, shapes, expected, monkeypatch, device
):
    assert matmul_kernels(monkeypatch, capability, shapes, device) == expected


@pytest.fixture(params=[80, 89], ids="sm_{}".format)
def older_gpu(request, monkeypatch):
    """Hopper runs that architecture's PTX, with its tiles and choices. Yields the kernels."""
    if not (HAS_GPU and ON_HOPPER):
        pytest.skip("needs a Hopper GPU")
    kernels, compile_kernel = [], driver.compile_kernel

    def as_ptx(*arguments):
        kernels.append(kernel := compile_kernel(*arguments))
        kernel.kernel = kernel.asm["ptx"].encode() + b"\0"  # which the driver then compiles
        return kernel

    monkeypatch.setattr(driver, "target_of", lambda _: driver.GPUTarget("cuda", request.param, 32))
    monkeypatch.setattr(devices, "capability_of", lambda _: request.param)
    monkeypatch.setattr(driver, "compile_kernel", as_ptx)
    monkeypatch.setattr(driver, "_kernels", {})
    with own_plans():
        yield kernels
    assert kernels
    assert all(f".target sm_{request.param}" in kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.gpu
@over([*having("typical"), "moe_transposed"])
def test_an_older_gpus_kernels_are_right(twins, older_gpu):
    twins = twins.to(torch.bfloat16)
    assert_alike(twins, step, x=twins.input(300))
    with torch.no_grad():
        assert_alike(twins, lambda module, x: module(x), x=twins.input(4))


@pytest.mark.gpu
def test_an_older_gpus_elementwise_kernels_are_right(older_gpu):
    gate, up = torch.randn(2, 300, 1000, device="cuda", requires_grad=True).unbind()
    values = fa.swiglu(gate, up), torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), (gate, up)) for v in values))
