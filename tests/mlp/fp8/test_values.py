"""Frozen FP8 weights on every path: exact cases, and the error beside the recipe's."""

import pytest
import torch

import fused_act as fa
from fused_act.backends import fp8_weights, select
from tests.mlp.experts.cases import poisoned_memory  # noqa: F401
from tests.mlp.fp8.cases import (
    BLOCK,
    E4M3,
    ROW,
    TENSOR,
    exact_rows,
    exact_weight,
    expanded,
    random_weight,
    swiglu_mlp,
    through_fp8,
)
from tests.mlp.observing import error_of
from tests.support.environment import HAS_GPU, KERNEL_BACKENDS, backend_fixture
from tests.support.plans import own_plans

pytestmark = pytest.mark.usefixtures("poisoned_memory")
# For the kernels for few tokens, and for the others. Triton's interpreter is slow.
TOKENS = [1, 17, 70, 300] if HAS_GPU else [3, 130]
any_backend = backend_fixture("any_backend", "torch", "auto", *KERNEL_BACKENDS)
second = fa.define(lambda gate, up: up + 0 * gate, name="fp8_second")
first = fa.define(lambda gate, up: gate + 0 * up, name="fp8_first")


def assert_exact(result, expected):
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("n", "k", "block", "scale_dtype"),
    [
        (144, 192, BLOCK, torch.float32),
        (256, 1152, BLOCK, torch.float8_e8m0fnu),
        (48, 64, ROW, torch.bfloat16),
        (48, 576, TENSOR, torch.float32),
        (400, 64, (256, None), torch.float32),
        (21, 75, (16, 32), torch.float16),
    ],
    ids=str,
)
def test_each_block_has_its_own_scale_in_both_directions(
    n, k, block, scale_dtype, any_backend, device
):
    weight = exact_weight(n, k, block=block, device=device, scale_dtype=scale_dtype)
    for tokens in TOKENS:
        x, grad = exact_rows(tokens, k, device).requires_grad_(), exact_rows(tokens, n, device)
        y = fa.linear_act(x, weight, activation=None)
        assert_exact(y, x.double() @ expanded(weight).T)
        assert_exact(*torch.autograd.grad(y, x, grad), grad.double() @ expanded(weight))


@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved", "pair"])
def test_gate_and_up_use_the_blocks_that_they_are_stored_in(layout, any_backend, device):
    """The second half starts inside a block, and a pair has a scale for each tensor."""
    if layout == "pair":
        weight = [exact_weight(320, 64, block=TENSOR, device=device) for _ in range(2)]
        weight[1].scale.copy_(weight[0].scale * 128)
        gate, up = map(expanded, weight)
    else:
        weight = exact_weight(640, 64, block=BLOCK, device=device)
        weight.scale.copy_(2.0 ** torch.arange(5)[:, None])
        rows = expanded(weight)
        gate, up = (rows[0::2], rows[1::2]) if layout == "interleaved" else rows.chunk(2)
        gate, up = (up, gate) if layout == "up_gate" else (gate, up)
    options = {} if layout == "pair" else {"layout": layout}
    for tokens in TOKENS[-3:]:
        x = exact_rows(tokens, 64, device)
        for activation, half in (first, gate), (second, up):
            value = fa.linear_act(x, weight, activation=activation, **options)
            assert_exact(value, x.double() @ half.T)


@pytest.mark.gpu
def test_many_experts_decode_in_wide_tiles(device):
    w_in = fa.QuantizedWeight.quantize(torch.eye(1536, 256, device=device).expand(128, -1, -1))
    w_out = exact_weight(128, 2048, 1536, block=BLOCK, device=device)
    x, ids = exact_rows(400, 256, device), torch.randint(128, (400, 1), device=device)
    y = fa.moe(x, ids, torch.ones(400, 1, device=device), w_in, w_out, activation=None)
    matrices = expanded(fa.QuantizedWeight(w_out.data[..., :256], w_out.scale))[ids[:, 0]]
    assert_exact(y, (matrices @ x.double()[..., None])[..., 0])


def test_a_scale_is_not_rounded_to_a_power_of_two(any_backend, device):
    scale = torch.tensor([[1.01], [1.99]], device=device) / 64
    weight = fa.QuantizedWeight(torch.ones(256, 128, device=device).to(E4M3), scale)
    for tokens in TOKENS[-3:]:
        x = torch.full((tokens, 128), 7.0, device=device, dtype=torch.bfloat16)
        y = fa.linear_act(x, weight, activation=None)
        assert error_of(y, x.double() @ expanded(weight).T) < 2**-8


@pytest.mark.parametrize("block", [BLOCK, TENSOR], ids=str)
def test_each_expert_has_its_own_scales(block, any_backend, device):
    """The first projection only moves x's columns, so the value stays exact in FP8."""
    counts, width = (0, 1, 44, 129) if HAS_GPU else (0, 1, 9, 30), 144
    moved = torch.stack([torch.eye(width)[torch.randperm(width)] for _ in counts]).to(device, E4M3)
    sizes = 2.0 ** torch.tensor([0.0, 7, -7, 7], device=device)[:, None, None]
    w_in = fa.QuantizedWeight(moved, sizes, TENSOR)
    w_out = exact_weight(4, 160, width, block=block, device=device)
    w_out.scale.mul_(sizes.flip(0))
    every_id = torch.arange(4).repeat_interleave(torch.tensor(counts)).to(device)
    for ids in every_id[torch.randperm(len(every_id))], every_id[:3]:
        x = exact_rows(len(ids), width, device).requires_grad_(len(ids) > 3)
        weights = torch.full((len(ids), 1), 0.5, device=device)
        y = fa.moe(x, ids[:, None], weights, w_in, w_out, activation=None)
        matrices = (expanded(w_out) @ expanded(w_in))[ids] / 2
        assert_exact(y, (matrices @ x.double()[..., None])[..., 0])
        if x.requires_grad:
            grad = exact_rows(len(ids), 160, device)
            (found,) = torch.autograd.grad(y, x, grad)
            errors = found - (exact := (grad.double()[:, None] @ matrices)[:, 0])
            assert (errors.norm(dim=1) <= 0.05 * exact.norm(dim=1)).all()


@pytest.mark.parametrize("block", [BLOCK, ROW], ids=str)
def test_the_reference_follows_the_recipe(block, device):
    def product(a, weight):
        return (through_fp8(a, block[1]) @ expanded(weight).T).float()

    gate, up, down = (
        random_weight(*s, block=block, device=device) for s in [(320, 192)] * 2 + [(64, 320)]
    )
    x = torch.randn(9, 192, device=device)
    with fa.backend("torch"):
        y = fa.mlp(x, (gate, up), down, activation="swiglu")
    value = torch.nn.functional.silu(product(x, gate)) * product(x, up)
    assert (
        error_of(y, product(value, down))
        < 2e-3
        < 0.02
        < error_of(y, swiglu_mlp(x, (gate, up, down)))
    )


def errors_of(function, exact, leaves, grad):
    def step(function):
        value = function()
        return value, *torch.autograd.grad(value, leaves, grad.to(value.dtype))

    with torch.no_grad():
        inferred = function()
    expected = step(exact)
    return torch.tensor([*map(error_of, (inferred, *step(function)), (expected[0], *expected))])


def check_beside_the_reference(function, exact, leaves, grad):
    with fa.backend("torch"):
        reference = errors_of(function, exact, leaves, grad)
    assert reference.max() < 0.09
    assert (errors_of(function, exact, leaves, grad) <= 1.05 * reference + 2e-3).all()


def terms_for(shapes, device):
    def factor(*shape):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).requires_grad_()

    return [fa.LoRA(factor(*e, 16, k), factor(*e, n, 16), 0.5) for *e, n, k in shapes]


@pytest.mark.parametrize("any_backend", ["auto", "triton"], indirect=True)
@pytest.mark.parametrize(("block", "lora"), [(BLOCK, False), (BLOCK, True), (ROW, False)], ids=str)
def test_an_mlps_error_is_no_more_than_the_references(block, lora, any_backend, device):
    shapes = [(336, 208)] * 2 + [(208, 336)]
    weights = [random_weight(*shape, block=block, device=device) for shape in shapes]
    terms = terms_for(shapes * lora, device)
    options = {"lora_in": terms[:2], "lora_out": terms[2]} if lora else {}
    for tokens in TOKENS[1:]:
        x, grad = torch.randn(2, tokens, 208, device=device, dtype=torch.bfloat16)
        check_beside_the_reference(
            lambda x=x: fa.mlp(x, weights[:2], weights[2], activation="swiglu", **options),
            lambda x=x: swiglu_mlp(x, weights, terms),
            [x.requires_grad_(), *(factor for term in terms for factor in term[:2])],
            1e-7 * grad,
        )


@pytest.mark.parametrize("any_backend", ["auto", "triton"], indirect=True)
@pytest.mark.parametrize("lora", [False, True])
def test_the_experts_error_is_no_more_than_the_references(lora, any_backend, device):
    shapes, tokens = [(3, 144, 80)] * 2 + [(3, 80, 144)], TOKENS[-1]
    weights = [random_weight(*shape, block=BLOCK, device=device) for shape in shapes]
    terms = terms_for(shapes * lora, device)
    options = {"lora_in": terms[:2], "lora_out": terms[2]} if lora else {}
    x, grad = torch.randn(2, tokens, 80, device=device, dtype=torch.bfloat16)
    scale, ids = torch.rand(tokens, 3, device=device).topk(2)

    def exact():
        chosen = swiglu_mlp(x, weights, terms)[ids, torch.arange(tokens, device=device)[:, None]]
        return (chosen * scale[..., None]).sum(1)

    check_beside_the_reference(
        lambda: fa.moe(x, ids, scale, weights[:2], weights[2], activation="swiglu", **options),
        exact,
        [x.requires_grad_(), scale.requires_grad_(), *(t for term in terms for t in term[:2])],
        grad,
    )


def test_zeros_stay_zeros_and_nothing_infinite_is_saturated(any_backend, device):
    weights = [random_weight(*s, block=BLOCK, device=device) for s in [(256, 128), (128, 128)]]
    for tokens in TOKENS[-3:]:
        x = torch.randn(tokens + 2, 128, device=device, dtype=torch.bfloat16)
        x[0], x[1, 5], x[2, 77] = 0, torch.nan, torch.inf
        y = fa.mlp(x, *weights, activation="swiglu")
        assert not y[0].any()
        assert not y[1:3].isfinite().any()
        assert y[3:].isfinite().all()


def test_a_weight_that_changes_is_read_again(any_backend, device):
    weight = exact_weight(144, 192, block=BLOCK, device=device)
    x, grad = (
        exact_rows(TOKENS[-1], 192, device).requires_grad_(),
        exact_rows(TOKENS[-1], 144, device),
    )
    for _ in range(2):
        y = fa.linear_act(x, weight, activation=None)
        assert_exact(*torch.autograd.grad(y, x, grad), grad.double() @ expanded(weight))
        for own, new in zip(weight[:2], exact_weight(144, 192, block=BLOCK, device=device)):
            own.data.copy_(new)


def test_every_byte_is_dequantised_on_a_gpu_without_fp8(on_triton, device, monkeypatch):
    monkeypatch.setattr("fused_act.backends.triton.driver.converts_to", lambda *_: False)
    data = torch.arange(256, device=device).to(torch.uint8).view(E4M3)[:, None].repeat(1, 16)
    weight = fa.QuantizedWeight(data, torch.tensor(2.0, device=device), TENSOR)
    with own_plans():
        y = fa.linear_act(torch.eye(16, device=device).bfloat16()[:1], weight, activation=None)
    torch.testing.assert_close(y[0], 2 * data[:, 0].bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.hopper
@pytest.mark.parametrize("block", [BLOCK, ROW, TENSOR], ids=str)
def test_without_the_dsl_scaled_mm_serves(block, device, monkeypatch):
    calls, real, usual = [], fp8_weights.scaled_mm, select.why_unavailable
    monkeypatch.setattr(fp8_weights, "scaled_mm", lambda *each: calls.append(1) or real(*each))
    monkeypatch.setattr(select, "why_unavailable", lambda n, d: n == "cute" or usual(n, d))
    weight, bias = exact_weight(256, 384, block=block, device=device), torch.zeros(256).bfloat16()
    x, grad = exact_rows(301, 384, device).requires_grad_(), exact_rows(301, 256, device)
    with own_plans():
        y = fa.linear_act(x, weight, bias.to(device), activation=None)
        assert_exact(y, x.double() @ expanded(weight).T)
        assert_exact(*torch.autograd.grad(y, x, grad), grad.double() @ expanded(weight))
    assert len(calls) == (1 if block == ROW else 2)


def test_a_channel_that_jumps_overflows_nothing_and_spoils_no_other_block(any_backend, device):
    """The last projection reads only the value's second block."""
    gate, up, down = (
        random_weight(*s, block=BLOCK, device=device) for s in [(256, 128)] * 2 + [(128, 256)]
    )
    gate.scale[0] *= 1000
    up.scale[0] *= 1000
    down.scale[:, 0] = 0
    x = torch.randn(TOKENS[-1], 128, device=device, dtype=torch.bfloat16)
    y = fa.mlp(x, (gate, up), down, activation="swiglu")
    assert error_of(y, swiglu_mlp(x, (gate, up, down))) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_cuda_graph_reads_the_weights_again(tokens, device):
    weight, x = exact_weight(144, 192, block=BLOCK, device=device), exact_rows(tokens, 192, device)
    fa.linear_act(x, weight, activation=None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fa.linear_act(x, weight, activation=None)
    for own, new in zip(weight[:2], exact_weight(144, 192, block=BLOCK, device=device)):
        own.copy_(new)
    graph.replay()
    assert_exact(y, x.double() @ expanded(weight).T)
