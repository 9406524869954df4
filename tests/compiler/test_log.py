"""The log has one true line for each activation that follows a matmul, and for nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.compiler.cases import Pass, compare, tensors

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


def reasons(function, *inputs):
    backend = Pass()
    torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return [line.partition(" as it is: ")[2] for line in backend.lines]


def masked(x, w):
    """As the experts of transformers 5.17 are."""
    gate, up = (x @ w).masked_fill(x[:, :1] > 0, 0.0).chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (masked, "masked_fill comes between its matmul and its activation"),
        (lambda x, w: F.gelu(x + x @ w), "add comes between its matmul and its activation"),
        (lambda x, w: F.gelu((x @ w)[:2]), "getitem comes between"),
        (lambda x, w: F.glu(x @ w, 0), "is not the same function of each row"),
        (lambda x, w: torch.bmm(x[None], w[None]).relu(), "its bmm is not a known form"),
        (lambda x, w: fa.relu(torch.bmm(x[None], w[None])), "its bmm is not a known form"),
        (lambda x, w: F.silu(x) @ w, None),
        (lambda x, w: F.layer_norm(x @ w, [8]).relu(), None),
    ],
)
def test_what_is_no_candidate_has_a_line_too(function, reason, device):
    log = compare(function, tensors((4, 8), (8, 8), device=device)).log
    assert [reason in line for line in log.splitlines()] == [True] * bool(reason)


def test_torchaos_float8_layers(device):
    float8 = pytest.importorskip("torchao.float8.float8_linear", reason="needs torchao")
    quantization = pytest.importorskip("torchao.quantization")
    trained, served = (
        nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).to(device) for _ in range(2)
    )
    # convert_to_float8_training would also change Inductor, for every later test.
    trained[0] = float8.Float8Linear.from_float(trained[0], float8.Float8LinearConfig(emulate=True))
    config = quantization.Float8WeightOnlyConfig(set_inductor_config=False)
    quantization.quantize_(served.requires_grad_(False), config)
    x = torch.randn(16, 16, device=device)
    assert reasons(trained, x) == ["its matmul is inside a custom op or an autograd.Function"]
    assert reasons(served, x) == ["its matmul takes a tensor that is not plain (Float8Tensor)"]


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_transformers_experts_with_biases(implementation, device):
    families = pytest.importorskip("tests.patching.families", reason="needs transformers")
    experts = families.tiny_experts("gpt_oss").to(device)
    experts.config._experts_implementation = implementation
    with torch.no_grad():  # The backward of transformers' own loop does not compile.
        (reason,) = reasons(experts, *families.routed(experts))
    assert reason
