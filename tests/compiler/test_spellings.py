"""The compiler's pass finds an MLP however it is written."""

import math

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from tests.compiler.cases import Pass, assert_same, compare, results, tensors

H, N = 8, 12  # the hidden size, and the activation's width
DYNAMIC = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def as_conv1d(x, w, b):
    return torch.addmm(b, x.view(-1, x.size(-1)), w.t()).view(*x.size()[:-1], w.size(0))


PROJECTIONS = {
    "linear": F.linear,
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "aten": torch.ops.aten.linear.default,
    "matmul": lambda x, w, b: x @ w.T + b,
    "bias first": lambda x, w, b: b.view(1, 1, -1) + torch.matmul(x, w.mT),
    "bias in place": lambda x, w, b: x.matmul(w.transpose(0, 1)).add_(b),
    "mm": lambda x, w, b: (x.flatten(0, 1).mm(w.t()) + b).unflatten(0, x.shape[:2]),
    "addmm": as_conv1d,
    "einsum": lambda x, w, b: torch.einsum("bsi,oi->bso", x, w) + b,
    "einsum, transposed": lambda x, w, b: torch.einsum("...i, io -> ...o", x, w.T) + b,
    "copied weight": lambda x, w, b: x @ w.T.contiguous() + b,
}


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((name, False) for name in PROJECTIONS), ("addmm", True), ("mm", True), ("einsum", True)],
)
def test_each_spelling_of_a_projection(name, dynamic, device):
    project = PROJECTIONS[name]

    def mlp(x, gate, up, down, b_gate, b_up, b_down):
        return project(F.silu(project(x, gate, b_gate)) * project(x, up, b_up), down, b_down)

    shapes = (3, 5, H), (N, H), (N, H), (H, N), (N,), (N,), (H,)
    outcome = compare(mlp, tensors(*shapes, device=device), dynamic=dynamic)
    assert (outcome.ops, outcome.matmuls) == (["mlp"], 0)
    assert outcome.calls[0].kwargs["activation"] == "swiglu"


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch.tensordot(x, w, ([0], [1])),
        lambda x, w: torch.tensordot(x[None].expand(H, H, H), w),
        lambda x, w: torch.tensordot(x, w[:1], 1),
        lambda x, w: torch.einsum("bi,io->bo", x, w[:1]),
        lambda x, w: torch.einsum("ib,io->bo", x, w),
        lambda x, w: torch.einsum("bb,bo->bo", x, w),
        lambda x, w: torch.inner(x[0, 0], w),
        # These are projections, in spellings that the pass does not read.
        lambda x, w: torch.einsum("io, ...i -> ...o", w.T, x),
        lambda x, w: torch.einsum("ai,oi", [x, w]),
        lambda x, w: torch.matmul(input=x, other=w.T),
        lambda x, w: torch.inner(x, w),
        lambda x, w: torch.tensordot(x, w.T, dims=1),
        lambda x, w: torch.addmm(w[0], x, w, alpha=0.25),
        lambda x, w: torch.add(x @ w, x @ w[:2].T @ w[:2], alpha=3),
    ],
)
def test_other_products_are_not_taken_for_projections(product, device):
    def mlp(x, w_in, w_out):
        return F.linear(F.gelu(product(x, w_in)), w_out)

    assert not compare(mlp, tensors((H, H), (H, H), (H, H), device=device)).ops


HALVES = {
    "chunk": (lambda h: h.chunk(2, -1), "gate_up"),
    "chunk, dim 2": (lambda h: torch.chunk(h, 2, dim=2)[::-1], "up_gate"),
    "split": (lambda h: h.split(h.shape[-1] // 2, -1), "gate_up"),
    "split by sizes": (lambda h: torch.split(h, [N, N], dim=-1), "gate_up"),
    "slices": (lambda h: (h[:, :, N:], h[..., :N]), "up_gate"),
    "steps": (lambda h: (h[..., ::2], h[..., 1::2]), "interleaved"),
    "narrow": (lambda h: (h.narrow(-1, 0, N), h.narrow(-1, N, N)), "gate_up"),
    "unbind": (lambda h: h.unflatten(-1, (2, -1)).unbind(-2), "gate_up"),
    "unbind pairs": (lambda h: h.unflatten(-1, (-1, 2)).unbind(-1), "interleaved"),
    "permuted": (lambda h: h.view(*h.shape[:2], 2, N).permute(2, 0, 1, 3), "gate_up"),
    "copied": (lambda h: [half.contiguous() for half in h.chunk(2, -1)], "gate_up"),
}


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((name, False) for name in HALVES), *((n, True) for n in ("chunk", "split", "unbind"))],
)
def test_each_spelling_of_packed_halves(name, dynamic, device):
    halves, layout = HALVES[name]

    def mlp(x, w_in, b_in, w_out):
        parts = halves(F.linear(x, w_in, b_in))
        return F.linear(F.silu(parts[0]) * parts[1], w_out)

    inputs = tensors((3, 5, H), (2 * N, H), (2 * N,), (H, N), device=device)
    outcome = compare(mlp, inputs, dynamic=dynamic)
    assert (outcome.ops, outcome.matmuls) == (["mlp"], 0)
    assert outcome.calls[0].kwargs.get("layout") == layout


@pytest.mark.parametrize(
    "halves",
    [
        lambda h: h.chunk(2, 0),
        lambda h: (h[..., 1::2], h[..., ::2]),
        lambda h: h.view(2, 4, N).unbind(),
        lambda h: (h[:, :N], h[:, 1 : N + 1]),
        lambda h: (h[:, :N], h[:, N:].flip(0)),
        lambda h: (h[:, :N], h[:1, N:]),
        lambda h: (h[:, :N], h[:, 1::2]),
        lambda h: (h[:, :N].detach(), h[:, N:]),
        lambda h: (h[:, :4], h[:, 4:8].T),
        lambda h: (h[:, :N].view(2, 2, N), h[:, N:].view(2, 2, N).transpose(0, 1)),
        lambda h: (h[:, None, :N], h[None, :, N:]),
    ],
)
def test_other_views_are_not_taken_for_halves(halves, device):
    def mlp(x, w_in, w_out):
        gate, up = halves(F.linear(x, w_in))
        value = F.silu(gate) * up
        return F.linear(value, w_out[:, : value.shape[-1]])

    assert not compare(mlp, tensors((4, H), (2 * N, H), (H, 2 * N), device=device)).ops


def new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (F.gelu, "gelu"),
        (new_gelu, "gelu(approximate='tanh')"),
        (lambda h: h * torch.sigmoid(1.702 * h), "quick_gelu"),
        (lambda h: F.relu(h).square(), "relu_sq"),
        (lambda h: torch.relu_(h) ** 2, "relu_sq"),
        (torch.nn.SiLU(inplace=True), "silu"),
        (torch.ops.aten.silu.default, "silu"),
        (lambda h: F.dropout(F.mish(F.dropout(h, 0.0)), 0.5, training=False), "mish"),
        (lambda h: 30 * torch.tanh(h / 30), "softcap(cap)"),
        (lambda h: h + torch.sin(h) ** 2, "fused_act_user.patched_"),
        (lambda h: torch.where((h > 0) & (h < 1), h, torch.zeros_like(h)), "fused_act_user."),
        (lambda h: torch.ops.aten.elu(h, 1.0, 2.0), "fused_act_user."),
        (lambda h: F.leaky_relu_(h, 0.3), "fused_act_user."),
        (fa.nn.GELU("tanh"), "gelu(approximate='tanh')"),
    ],
)
def test_each_activation_becomes_an_op(activation, name, device):
    def mlp(x, w_in, w_out):
        return F.linear(activation(F.linear(x, w_in)), w_out)

    outcome = compare(mlp, tensors((5, H), (N, H), (H, N), device=device), dynamic="(" in name)
    assert (outcome.ops, outcome.matmuls) == (["mlp"], 0)
    assert outcome.calls[0].kwargs["activation"].startswith(name)


@pytest.mark.parametrize(
    ("activation", "layout"),
    [
        (F.glu, "up_gate"),
        (fa.glu, "up_gate"),
        (fa.swiglu.bind(layout="interleaved"), "interleaved"),
    ],
)
def test_a_function_of_packed_input(activation, layout, device):
    def mlp(x, w_in, w_out):
        return F.linear(activation(F.linear(x, w_in)), w_out)

    outcome = compare(mlp, tensors((5, H), (2 * N, H), (H, N), device=device))
    assert (outcome.ops, outcome.calls[0].kwargs["layout"]) == (["mlp"], layout)


@pytest.mark.parametrize("shape", [(), (1,), (N,), (1, 1, N)])
def test_an_activations_own_tensors_get_their_gradients(shape, device):
    def mlp(x, w_in, w_out, alpha):
        h = F.linear(x, w_in)
        return F.linear(h + torch.sin(alpha.exp() * h) ** 2, w_out)

    outcome = compare(mlp, tensors((3, 5, H), (N, H), (H, N), shape, device=device))
    assert outcome.ops == ["_mlp_learnable"]


def test_prelus_channels_are_not_the_features(device):
    def mlp(x, w_in, w_out, slopes):
        return F.linear(F.prelu(F.linear(x, w_in), slopes), w_out)

    assert not compare(mlp, tensors((2, N, H), (N, H), (H, N), (N,), device=device)).ops


def test_only_one_projection_has_a_bias_and_up_comes_first(device):
    def mlp(x, gate, up, down, bias):
        return F.linear(F.linear(x, up, bias) * F.gelu(F.linear(x, gate)), down)

    assert compare(mlp, tensors((5, H), (N, H), (N, H), (H, N), (N,), device=device)).ops == ["mlp"]


@pytest.mark.parametrize(
    "activation",
    [
        lambda g, u: F.silu(g.float()).to(g.dtype) * u,
        lambda g, u: (F.silu(g.float()) * u.float()).type_as(u),
        lambda g, u: (F.silu(g.to(torch.float32)) * u).bfloat16(),
    ],
)
def test_upcasts_and_cast_weights(activation, device):
    def mlp(x, gate, up, down):
        g, u = (F.linear(x.bfloat16(), w.bfloat16()) for w in (gate, up))
        return F.linear(activation(g, u), down.type_as(g))

    inputs = tensors((5, H), (N, H), (N, H), (H, N), dtype=torch.float32, device=device)
    outcome = compare(mlp, inputs, tolerance=2e-2)
    assert (outcome.ops, outcome.calls[0].kwargs["activation"]) == (["mlp"], "swiglu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32])
@pytest.mark.parametrize("place", range(3))
def test_a_rounding_or_a_precision_that_is_asked_for_stays(dtype, place, device):
    def cast(t, at):
        return t.to(dtype).float() if at == place else t

    def mlp(x, gate, up, down):
        g = cast(F.linear(cast(x, 0), gate), 1)
        return F.linear(cast(F.silu(g), 2) * F.linear(x, up), down)

    inputs = tensors((5, H), (N, H), (N, H), (H, N), dtype=torch.float32, device=device)
    assert "mlp" not in compare(mlp, inputs).ops


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("project", ["linear", "matmul"])
def test_autocast(project, inside, device):
    def mlp(x, w_in, b_in, w_out, b_out):
        with torch.autocast(device.type, torch.bfloat16, enabled=inside or outside):
            hidden = F.relu(PROJECTIONS[project](x, w_in, b_in)).pow(2)
            return PROJECTIONS[project](hidden, w_out, b_out)

    inputs = tensors((3, 5, H), (N, H), (N,), (H, N), (H,), dtype=torch.float32, device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=(outside := not inside)):
        outcome = compare(mlp, inputs, tolerance=3e-2)
    assert (outcome.ops, outcome.calls[0].kwargs["activation"]) == (["mlp"], "relu_sq")


def test_a_product_that_autocast_may_leave_in_float32_keeps_its_precision(device):
    def first_half(x, weight):
        return F.gelu(torch.einsum("bi,oi->bo", x, weight))

    inputs = tensors((5, 1), (N, 1), dtype=torch.float32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        is_rounded = torch.einsum("bi,oi->bo", *inputs).dtype == torch.bfloat16
        outcome = compare(first_half, inputs, tolerance=3e-2 if is_rounded else None)
    assert outcome.ops == ["linear_act"] * is_rounded


def test_a_last_projection_in_another_dtype_stays(device):
    def mlp(x, w_in, w_out):
        return F.linear(F.gelu(F.linear(x.bfloat16(), w_in.bfloat16())).to(w_out.dtype), w_out)

    outcome = compare(mlp, tensors((5, H), (N, H), (H, N), dtype=torch.float32), tolerance=2e-2)
    assert outcome.ops == ["linear_act"]
    assert "another dtype" in outcome.log


@pytest.mark.parametrize(
    "between",
    [
        lambda h: F.dropout(h, 0.3),
        lambda h: F.dropout(h, 0.3, inplace=True),
        lambda h: F.layer_norm(h, (N,)),
        lambda h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda h: torch.cat([h, h]),
    ],
)
def test_only_the_first_is_fused_where_something_follows(between, device):
    def mlp(x, w_in, w_out):
        return F.linear(between(F.gelu(F.linear(x, w_in))), w_out)

    outcome = compare(mlp, tensors((5, H), (N, H), (H, N), device=device))
    assert (outcome.ops, outcome.matmuls) == (["linear_act"], 1)
    assert "with the first projection (its value goes to" in outcome.log


def test_a_deep_stack_is_fused_throughout(device):
    def stack(x, *weights):
        for weight in weights[:-1]:
            x = F.gelu(F.linear(x, weight))
        return F.linear(x, weights[-1])

    outcome = compare(stack, tensors((5, H), (H, H), (H, H), (H, H), device=device))
    assert (outcome.ops, outcome.matmuls) == (["linear_act", "mlp"], 0)


TERMS = {
    "peft": lambda base, x, a, b: base + F.linear(F.linear(x, a), b) * 2.0,
    "term first": lambda base, x, a, b: 0.5 * (x @ a.T @ b.T) + base,
    "in place": lambda base, x, a, b: base.add_(x @ a.T / 4 @ b.T),
    "addmm": lambda base, x, a, b: torch.addmm(base, x @ a.T, b.T),
    "dropout": lambda base, x, a, b: base + F.linear(F.linear(F.dropout(x, 0.25), a), b),
}
LORA_SHAPES = (6, H), (N, H), (N, H), (H, N), (2, H), (N, 2), (3, H), (N, 3), (4, N), (H, 4)


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in TERMS), ("dropout", True)]
)
def test_low_rank_terms(name, dynamic, device):
    def project(x, weight, a, b):
        return TERMS[name](F.linear(x, weight), x, a, b)

    def mlp(x, gate, up, down, *factors):
        u = project(x, up, *factors[2:4])
        return project(F.silu(project(x, gate, *factors[:2])) * u, down, *factors[4:])

    outcome = compare(mlp, tensors(*LORA_SHAPES, device=device), dynamic=dynamic)
    assert outcome.ops == ["_any_mlp" if name == "dropout" else "lora_mlp"]
    assert outcome.matmuls == 0
    assert "with both projections and LoRA" in outcome.log


def test_a_term_of_another_input_is_no_adapter(device):
    def mlp(x, other, w_in, w_out, a, b):
        return F.linear(F.gelu(F.linear(x, w_in) + other @ a.T @ b.T), w_out)

    outcome = compare(mlp, tensors((5, H), (5, H), (N, H), (H, N), (2, H), (N, 2), device=device))
    assert not outcome.ops
    assert "different inputs" in outcome.log


def test_our_first_half_is_joined_with_the_projection_that_follows(device):
    def mlp(x, gate, up, down, a, b):
        plain = fa.linear_act(x, (gate, up), activation=fa.swiglu.bind(limit=0.5))
        adapted = fa.linear_act(x, gate, activation="gelu", lora=fa.LoRA(a, b, 2.0))
        return F.linear(plain, down), adapted @ down.T

    inputs = tensors((5, H), (N, H), (N, H), (H, N), (2, H), (N, 2), device=device)
    outcome = compare(mlp, inputs)
    assert (outcome.ops, outcome.matmuls) == (["mlp", "lora_mlp"], 0)


def torchtitan(x, w1, w2, w3, counts):
    offsets = torch.cumsum(counts, dim=0, dtype=torch.int32)
    h = F.silu(torch._grouped_mm(x.bfloat16(), w1.bfloat16().transpose(-2, -1), offs=offsets))
    h = h * torch._grouped_mm(x.bfloat16(), w3.bfloat16().transpose(-2, -1), offs=offsets)
    return torch._grouped_mm(h, w2.bfloat16().transpose(-2, -1), offs=offsets).type_as(x)


def packed_experts(x, w_in, w_out, _, counts):
    offsets = counts.cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x.bfloat16(), w_in.bfloat16().mT, offs=offsets).chunk(2, -1)
    return F.grouped_mm(F.gelu(gate) * up, w_out.bfloat16().mT, offs=offsets)


def experts_inputs(width, device):
    shapes = (32, 16), (3, width, 16), (3, 16, 32), (3, 32, 16)
    counts = torch.tensor([8, 16, 8], device=device)
    return [*tensors(*shapes, dtype=torch.float32, device=device), counts]


@DYNAMIC
@pytest.mark.parametrize(("experts", "width"), [(torchtitan, 32), (packed_experts, 64)])
def test_grouped_experts(experts, width, dynamic, device):
    outcome = compare(experts, experts_inputs(width, device), tolerance=2e-2, dynamic=dynamic)
    assert outcome.ops == ["grouped_mlp"]


def test_grouped_experts_keep_their_dtype_under_another_autocast(device):
    with torch.autocast(device.type, torch.float16):
        outcome = compare(torchtitan, experts_inputs(32, device), tolerance=2e-2)
    assert not outcome.ops or outcome.calls[0].meta["example_value"].dtype == torch.float16


@DYNAMIC
def test_a_float_that_keeps_changing_needs_no_more_graphs_than_with_inductor(dynamic, device):
    def mlp(x, w_in, w_out, a, b, alpha):
        h = F.linear(x, w_in) + x @ a.T @ b.T / alpha
        return F.linear(h * torch.sigmoid(alpha * h), w_out)

    torch.compiler.reset()
    backend, inputs = Pass(), tensors((5, H), (N, H), (H, N), (2, H), (N, 2), device=device)
    compiled = torch.compile(mlp, backend=backend, fullgraph=True, dynamic=dynamic or None)
    for alpha in (1.5, 2.5, 3.5, 4.5):
        actual = results(lambda *t, alpha=alpha: compiled(*t, alpha), inputs)
        assert_same(actual, results(lambda *t, alpha=alpha: mlp(*t, alpha), inputs))
    assert backend.outcome.ops == ["lora_mlp"] * (1 if dynamic else 2)
