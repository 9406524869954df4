"""Intermediates that are used elsewhere or written in place keep their meaning."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from tests.compiler.cases import compare, tensors

H, N = 8, 12
SHAPES = (5, H), (N, H), (N, H), (H, N)


def returns_a_preactivation(x, gate, up, down):
    g = F.linear(x, gate)
    return F.linear(F.silu(g) * F.linear(x, up), down), g


def returns_the_value(x, gate, up, down):
    value = F.silu(F.linear(x, gate)) * F.linear(x, up)
    return F.linear(value, down), value[:2]


def returns_a_step(x, gate, up, down):
    step = F.silu(F.linear(x, gate))
    return F.linear(step * F.linear(x, up), down), step


def feeds_two_projections(x, gate, up, down):
    value = F.gelu(F.linear(x, gate))
    return F.linear(value, down) + value @ up


def is_its_own_weight(x, gate, up, down):
    value = F.gelu(F.linear(x, gate))
    return F.linear(value, value)


def writes_a_column(x, gate, up, down):
    h = F.linear(x, gate)
    h[:, 0] = 1.0
    return F.linear(F.gelu(h), down)


def writes_through_a_view(x, gate, up, down):
    h = F.linear(x, gate)
    h[:2].mul_(2)
    return F.linear(F.gelu(h), down)


def writes_an_alias(x, gate, up, down):
    h = F.linear(x, gate)
    h.view(1, 5, N).relu_()
    return F.linear(F.gelu(h), down)


def reads_an_alias_of_what_it_wrote(x, gate, up, down):
    h = F.linear(x, gate)
    alias = h.view(5, N)
    return F.linear(F.relu_(h) + torch.sin(alias), down)


def writes_in_statements(x, gate, up, down):
    h = F.linear(x, gate)
    h.relu_()
    h = h + 1
    h *= F.linear(x, up)
    return F.linear(h, down)


def writes_one_half(x, gate, up, down):
    h = F.linear(x, torch.cat([gate, up]))
    g, u = h[:, :N], h[:, N:]
    return F.linear(F.silu(g.mul_(2)) * u, down)


def writes_the_value(x, gate, up, down):
    value = F.gelu(F.linear(x, gate))
    value[0] = 0.0
    return F.linear(value, down)


def writes_a_value_that_the_op_would_save(x, gate, up, down):
    value = F.relu(F.linear(x, gate).clone()).clone()
    value[0] = 0.0
    return F.linear(value, down)


def writes_x_in_between(x, gate, up, down):
    x = x.detach() + 1
    g = F.linear(x, gate.detach())
    x.mul_(2)
    return F.linear(F.silu(g) * F.linear(x, up), down)


def writes_x_before_the_activation(x, gate, up, down):
    x = x + 1
    h = F.linear(x, gate.detach())
    x[0].zero_()
    return F.linear(F.gelu(h), down), x


def adds_to_x_afterwards(x, gate, up, down):
    x = x + 1
    x += F.linear(F.gelu(F.linear(x.clone(), gate) + x.clone() @ up[:2].T @ up[:, :2].T), down)
    return x


def writes_the_result(x, gate, up, down):
    y = F.linear(F.gelu(F.linear(x, gate)), down)
    y[0] = 0.0
    return y.add_(x)


def transposes_a_weight_afterwards(x, gate, up, down):
    weight = (down @ up).detach()
    y = F.linear(F.gelu(x.detach() @ weight), down[:, :H])
    return y, weight.t_()


def stops_the_gradient_in_between(x, gate, up, down):
    with torch.no_grad():
        g = F.linear(x, gate)
    return F.linear(F.silu(g) * F.linear(x, up), down)


def stops_the_gradient_before_the_last(x, gate, up, down):
    with torch.no_grad():
        value = F.gelu(F.linear(x, gate))
    return F.linear(value, down)


def detaches_an_input(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x.detach(), up), down)


def detaches_a_half(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up).detach(), down)


def hooks_a_preactivation(x, gate, up, down):
    h = F.linear(x, gate)
    h.register_hook(lambda grad: 2 * grad)
    return F.linear(F.gelu(h), down)


def hooks_a_copy_of_x_afterwards(x, gate, up, down):
    copy = x.clone()
    y = F.linear(F.silu(F.linear(copy, gate)) * F.linear(x, up), down)
    copy.register_hook(lambda grad: 2 * grad)
    return y


def reads_an_idle_cast_of_x(x, gate, up, down):
    same = x.to(gate.dtype)
    return F.linear(F.silu(F.linear(same, gate)) * F.linear(x, up), down), same.softmax(-1)


def stops_the_gradient_with_a_view(x, gate, up, down):
    return F.linear(F.gelu(F.linear(x, gate).view(x.dtype)), down)


def fills_a_mask_with_a_number(x, gate, up, down):
    h = F.linear(x, gate)
    return F.linear(h.sin() + torch.full_like(h > 0, 0.5, dtype=h.dtype), down)


def counts_a_mask(x, gate, up, down):
    h = F.linear(x, gate)
    return F.linear((1 - (h > 0).to(h.dtype)) * h.exp(), down)


def reads_shapes_and_dtypes(x, gate, up, down):
    h = F.linear(x, gate)
    return F.linear(F.gelu(h), down.to(h)) * h.shape[0], torch.ones_like(h), x.type_as(h)


def scales_by_its_own_mean(x, gate, up, down):
    h = F.linear(x, gate)
    return F.linear(F.gelu(h) * h.mean(), down)


def has_three_inputs(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up) * (x @ down), down)


def is_a_gate_of_something_else(x, gate, up, down):
    return F.linear(F.linear(x, up).cumsum(0) * torch.sigmoid(F.linear(x, gate)), down)


def caps_the_logits(x, gate, up, down):
    return F.log_softmax(30 * torch.tanh(F.linear(x, gate) / 30), -1)


def is_checkpointed(x, gate, up, down):
    return checkpoint(lambda x: F.gelu(x @ gate.T) @ down.T, x, use_reentrant=False)


def is_batched(x, gate, up, down):
    return torch.vmap(lambda row: F.linear(F.gelu(F.linear(row, gate)), down))(x)


def has_our_op_with_a_bias(x, gate, up, down):
    return F.linear(fa.gelu(F.linear(x, gate), bias=up[:, 0]), down)


CASES = {
    returns_a_preactivation: ([], "also goes to output"),
    returns_the_value: (["linear_act"], "its value goes to"),
    returns_a_step: ([], "also goes to output"),
    feeds_two_projections: (["linear_act"], "its value goes to"),
    is_its_own_weight: (["linear_act"], "is also a weight"),
    writes_a_column: ([], "also goes to setitem"),
    writes_through_a_view: ([], "also goes to"),
    writes_an_alias: ([], "also goes to"),
    reads_an_alias_of_what_it_wrote: ([], "also writes to"),
    writes_in_statements: ([], ""),
    writes_one_half: ([], "also writes to"),
    writes_the_value: (["linear_act"], "its value goes to"),
    writes_a_value_that_the_op_would_save: (["linear_act"], ""),
    writes_x_in_between: ([], "comes in between"),
    writes_x_before_the_activation: ([], "comes in between"),
    adds_to_x_afterwards: (["lora_mlp"], ""),
    writes_the_result: (["mlp"], ""),
    transposes_a_weight_afterwards: ([], "reshaped in place"),
    stops_the_gradient_in_between: ([], "comes in between"),
    stops_the_gradient_before_the_last: ([], ""),
    detaches_an_input: ([], "different inputs"),
    detaches_a_half: ([], "passes no gradient"),
    hooks_a_preactivation: ([], ""),
    hooks_a_copy_of_x_afterwards: ([], ""),
    reads_an_idle_cast_of_x: (["mlp"], ""),
    stops_the_gradient_with_a_view: ([], ""),
    fills_a_mask_with_a_number: ([], ""),
    counts_a_mask: ([], "also goes to"),
    reads_shapes_and_dtypes: (["mlp"], ""),
    scales_by_its_own_mean: ([], "also goes to mean"),
    has_three_inputs: ([], "more than two inputs"),
    is_a_gate_of_something_else: ([], "no plain matmul follows"),
    caps_the_logits: ([], "no plain matmul follows"),
    is_checkpointed: (["mlp"], ""),
    is_batched: ([], ""),
    has_our_op_with_a_bias: (["gelu"], ""),
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_an_awkward_use_keeps_its_meaning(function, device):
    ops, reason = CASES[function]
    outcome = compare(function, tensors(*SHAPES, device=device))
    assert outcome.ops == ops
    assert reason in outcome.log


def test_an_input_is_written_in_between_that_only_later_overlaps_x(device):
    def mlp(x, other, gate, down):
        h = F.linear(x, gate)
        other.mul_(2)
        return F.linear(F.gelu(h), down)

    x, other, gate, down = tensors((5, H), (5, H), (N, H), (H, N), device=device)
    assert not compare(mlp, [x.detach(), other.detach(), gate.detach(), down]).ops


def test_a_value_keeps_its_strides(device):
    def first_half(x, gate):
        value = F.gelu(F.linear(x, gate).contiguous(memory_format=torch.channels_last))
        return value, value.permute(0, 2, 3, 1).view(-1)

    outcome = compare(first_half, tensors((2, 3, 5, H), (N, H), device=device))
    assert "not contiguous" in outcome.log


def test_forward_mode_inside_the_graph(device):
    def with_tangent(x, gate, down):
        with forward_ad.dual_level():
            y = F.linear(F.gelu(F.linear(forward_ad.make_dual(x, 2 * x), gate)), down)
            return tuple(forward_ad.unpack_dual(y))

    assert "forward-mode" in compare(with_tangent, tensors(*SHAPES[:2], (H, N), device=device)).log


def test_a_constant_that_depends_on_data(device):
    def mlp(x, gate, down):
        h = F.linear(x, gate)
        return F.linear(torch.maximum(h, torch.full_like(h, x.mean().item())), down)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert not compare(mlp, tensors(*SHAPES[:2], (H, N), device=device)).ops


# Each takes x, an (out, in) weight and a bias.
PROJECTIONS = [
    "F.linear({x}, {w}, {b})",
    "({x} @ {w}.T + {b})",
    "({b} + torch.einsum('...i,oi->...o', {x}, {w}))",
    "torch.addmm({b}, {x}.reshape(-1, {x}.shape[-1]), {w}.t()).view(2, 3, -1)",
    "torch.matmul({x}.contiguous(), {w}.to({x}.dtype).mT).add_({b})",
    "(F.linear({x}, {w}, {b}) + {x} @ {w}[:2].T @ {w}[:, :2].T * 0.5)",
]
SPLITS = ["h.chunk(2, -1)", f"h[..., {N}:], h[..., :{N}]", "h.unflatten(-1, (-1, 2)).unbind(-1)"]
STEPS = ["F.silu(g)", "g * torch.sigmoid(g)", "F.relu(g.clone(), inplace=True)", "g + g.sin()"]
# Each is a statement about the tensor t.
USES = [
    "extra.append({t})",
    "extra.append({t}.sum(-1))",
    "extra.append({t}[..., :2])",
    "extra.append(torch.ones_like({t}))",
    "extra.append({t}.detach())",
    "{t}.mul_(1.5)",
    "{t}[0].add_(0.5)",
    "{t}[..., 0] = 0.25",
    "{t}.view_as({t}).neg_()",
    "{t} = {t}.detach()",
    "{t} = {t}.clone()",
    "{t} = F.dropout({t}, 0.25)",
    "{t} = {t}.flip(-1)",
    "{t} = {t}.transpose(0, 1).reshape({t}.shape)",
]


def random_program(rng, uses):
    def project(x, w, b):
        return rng.choice(PROJECTIONS).format(x=x, w=w, b=b)

    lines = [("x", "x * 1.0")]
    if rng.random() < 0.5:
        lines += [("h", project("x", "w_in", "b_in")), ("g, u", rng.choice(SPLITS))]
    else:
        lines += [("w_gate, w_up", "w_in.chunk(2)"), ("b_gate, b_up", "b_in.chunk(2)")]
        lines += [("g", project("x", "w_gate", "b_gate")), ("u", project("x", "w_up", "b_up"))]
    lines += [("a", rng.choice(STEPS)), ("v", rng.choice(["a * u", "torch.mul(u, a)"]))]
    lines += [("y", project("v", "w_out", "b_out"))]
    body = [[f"{names} = {value}"] for names, value in lines]
    for _ in range(uses):
        position = rng.randrange(len(lines))
        names = [n for known, _ in lines[: position + 1] for n in known.split(", ") if len(n) == 1]
        body[position].append(rng.choice(USES).format(t=rng.choice(names)))
    statements = ["extra = []", *(line for group in body for line in group), "return y, *extra"]
    return "\n    ".join(["def mlp(x, w_in, b_in, w_out, b_out):", *statements])


def runs_in_eager(function, inputs):
    """A write may spoil what autograd has saved."""
    try:
        outputs = function(*(t.detach().requires_grad_() for t in inputs))
        sum(y.sum() for y in outputs).backward()
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("seed", range(48))
def test_one_mlp_in_many_spellings(seed, device):
    rng, uses = random.Random(seed), seed % 4
    inputs = tensors((2, 3, H), (2 * N, H), (2 * N,), (H, N), (H,), device=device)
    while True:
        print(program := random_program(rng, uses))
        exec(program, names := {"torch": torch, "F": F})
        if runs_in_eager(names["mlp"], inputs):
            break
    outcome = compare(names["mlp"], inputs)
    if not uses:
        assert (outcome.ops, outcome.matmuls) in ((["mlp"], 0), (["lora_mlp"], 0))
