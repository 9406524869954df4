"""A user's own function takes the same road as a built-in."""

import math
from typing import Literal

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from fused_act.formula.primitives import PRIMITIVES
from tests.oracle import packed, random

# Between them, these use every primitive.
FORMULAS = {
    "snake": lambda x: x + torch.sin(1.5 * x) ** 2 / (1.5 + 1e-9),
    "roots": lambda x: torch.sqrt(x * x + 1) + torch.rsqrt(x**4 + 2) + (x * x + 1) ** -0.3,
    "logs": lambda x: torch.log(1 + x.abs()) + torch.log1p(torch.exp2(-x * x) - 0.5) + x.sign(),
    "errors": lambda x: torch.erf(x) + 1 / (1 + torch.erfc(x)) + torch.tanh(x) * torch.sigmoid(x),
    "extremes": lambda x: torch.maximum(x, x * x) - torch.minimum(x, torch.tensor(0.3)),
    "logic": lambda x: torch.where((x > 1) & ~(x >= 2) | (x < -3) | x.isnan(), x, 0.1 * x),
    "masks": lambda x: (x != 0).float() * x + (x <= 0) * 2 * x + (x == 1) * (x > 0) * x,
    "functional": lambda x: F.elu(x) + F.gelu(x) + F.silu(x) + F.leaky_relu(x) + F.softplus(x),
    "clamps": lambda x: x.clamp(-1, 2) * F.hardswish(x) + F.relu6(x),
    "scaled": lambda x: torch.add(1 - x, x * x, alpha=3).mul_(2),
    "masked_root": lambda x: torch.sqrt(torch.relu(x)),
    "straight_through": lambda x: x * x.detach(),
    "identity": lambda x: x,
    "step": lambda x: (x > 0).to(x.dtype) + 0 * x,
}


def derivatives(function, x, order):
    """The value, and then each derivative in turn."""
    x = x.detach().requires_grad_()
    results = [function(x)]
    for taken in range(1, order + 1):
        total = (results[-1] + 0 * x).sum()
        results += torch.autograd.grad(total, x, create_graph=taken < order)
    return results


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_equals_itself_unfused(name, backend, device):
    op, x = fa.define(FORMULAS[name], name=name), random(300, device, torch.float32, scale=2.0)
    for order in (1, 2):
        expected = [t.float() for t in derivatives(FORMULAS[name], x.double(), order)]
        torch.testing.assert_close(derivatives(op, x, order), expected, rtol=1e-5, atol=1e-5)


def test_the_formulas_above_cover_the_table():
    from fused_act.formula.definition import Math

    used = set()
    for name, function in FORMULAS.items():
        variant, _ = fa.define(function, name=name)._signature.formula.select({})
        used |= {step[0] for step in Math(variant, wanted=()).steps.steps}
    assert {name for name, row in PRIMITIVES.items() if not row.internal} - used == set()


def test_parameters_of_each_kind(backend, device):
    def shaped(
        gate,
        up,
        *,
        gain: float,
        shift: float | None = None,
        curve: Literal["sin", "cos"] = "sin",
        flip=False,
    ):
        value = gain * getattr(torch, curve)(gate if shift is None else gate + shift) * up
        return -value if flip else value

    op = fa.define(shaped, layout="interleaved")
    gate, up = random((2, 3, 8), device, torch.float32)
    for options in ({"gain": 2.0}, {"gain": 3, "shift": 0.5, "curve": "cos", "flip": True}):
        result = torch.ops.fused_act_user.shaped(packed(gate, up, "interleaved"), **options)
        torch.testing.assert_close(result, shaped(gate, up, **options))
        assert torch.equal(op(gate, up, **options), result)


def test_own_backward_from_the_output(backend, device):
    @fa.define(saves="output", backward=lambda grad, y: -grad * torch.expm1(-y))
    def lean_softplus(x):
        return torch.log1p(torch.exp(x))

    x = random(40, device, torch.float32)
    torch.testing.assert_close(derivatives(lean_softplus, x, 1), derivatives(F.softplus, x, 1))


def test_an_unused_input_and_a_constant_result(backend, device):
    op = fa.define(lambda a, b: torch.ones_like(a), name="one", gated=False)
    inputs = [random(5, device).requires_grad_() for _ in range(2)]
    value = op(*inputs)
    gradients = torch.autograd.grad(value.sum(), inputs)
    assert [t.tolist() for t in (value, *gradients)] == [[1] * 5, [0] * 5, [0] * 5]


def test_a_built_in_name_leaves_the_built_in_alone(device):
    x = -torch.ones(2, device=device)
    assert fa.define(lambda x: x * 2, name="relu")(x).tolist() == [-2, -2]
    assert fa.relu(x).tolist() == [0, 0]


def test_defining_again_takes_effect(backend, device):
    x = torch.ones(2, device=device)
    for factor in (2, 3):
        op = fa.define(lambda x: x * factor, name="again")  # noqa: B023
        assert [t.tolist() for t in derivatives(op, x, 1)] == [[factor] * 2] * 2
    with pytest.raises(ValueError, match="already defined with other arguments"):
        fa.define(lambda x, y: x * y, name="again")


@pytest.mark.parametrize("name", ["snake", "clamps"])
def test_autocast_gives_the_unfused_dtype(name, device):
    x = random(8, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert fa.define(FORMULAS[name], name=name)(x).dtype == FORMULAS[name](x).dtype


WEIGHT = torch.tensor(2.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(), "aten.mean"),
        (lambda x: x * torch.rand_like(x), "aten.rand"),
        (lambda x: torch.digamma(x), "aten.digamma"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "aten.div"),
        (lambda x: x.half() * 2, "casts to torch.float16"),
        (lambda x: x if x > 0 else -x, "torch.where instead of `if`"),
        (lambda x: math.exp(x) * x, "instead of `math`"),
        (lambda x: x / x.shape[-1], "no shapes"),
        (lambda x: x * WEIGHT, "not one of its inputs"),
        (lambda x: x.mul_(2), "writes to an input"),
        (lambda x: x * torch.no_grad()(torch.sigmoid)(x), "no_grad.*detach"),
        (lambda x: (x, x), "must return a tensor"),
        (lambda x: fa.mish(x) * 2, "fused_act.mish"),
    ],
)
def test_what_is_not_an_elementwise_formula(function, message):
    with pytest.raises(RuntimeError, match=f"(?s)mistaken.*{message}"):
        fa.define(function, name="mistaken")(torch.ones(4))
    corrected = fa.define(lambda x: x * x, name="mistaken")
    assert [t.item() for t in derivatives(corrected, torch.tensor(3.0), 1)] == [9, 6]


def learnable(x, *, alpha: torch.Tensor):
    return x * alpha


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x, {"name": None}, "'<lambda>' cannot be the name"),
        (lambda x: x, {"name": "a(); b"}, "cannot be the name"),
        (lambda x: x, {"name": "_silu_backward"}, "starting with a letter"),
        (lambda x, alpha=1.0: x, {}, "keyword-only parameters"),
        (lambda a, b, c: a, {}, "one or two tensors"),
        (lambda x, *, bias=1.0: x, {}, "every op has an argument 'bias'"),
        (lambda x, *, mode='"); x': x, {}, "cannot hold mode's default"),
        (lambda x, *, sizes=(1, 2): x, {}, "must be a float, bool or str"),
        (learnable, {}, "tensor parameters are not supported"),
        (lambda x: x, {"saves": "output"}, "needs one input and a backward"),
        (lambda x: x, {"saves": "both"}, "saves must be"),
        (lambda x: x, {"gated": True}, "takes two tensors"),
        (lambda a, b: a, {"layout": "mixed"}, "layout must be"),
    ],
)
def test_bad_definitions(function, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        fa.define(function, **{"name": "bad"} | options)
    assert not hasattr(torch.ops.fused_act_user, "bad")
