"""The shorter arithmetic of the GEMM's epilogue keeps the accuracy promise."""

import collections
import math

import pytest
import torch

import fused_act as fa
from fused_act.backends import tiling
from fused_act.backends.problems import GemmProblem, Operand, PointwiseProblem
from fused_act.formula.lowering import Target, steps_of
from fused_act.formula.primitives import primitive_name
from fused_act.formula.variants import Math
from fused_act.ops.encoding import encode
from tests.support import learnable
from tests.support.oracle import CASES, Case, every_finite_value, random
from tests.support.plans import own_plans

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def primitives(case, dtype):
    """Counts those of the backward, with its value."""
    variant, _ = getattr(fa, case.name)._signature.formula.select(case.parameters)
    graph = Math(variant, (True,) * (case.arity + 1)).lowered(Target(90, shortcuts_for=dtype))
    return collections.Counter(map(primitive_name, steps_of(graph)))


def inputs_of(case, dtype, device):
    """Each input takes every finite value, and then all take extremes. The grad is last."""
    values = every_finite_value(dtype, device)
    ordinary = random(values.shape, device, dtype)
    pairs = [torch.cat([values, ordinary]), torch.cat([ordinary, values])]
    tensors = [*pairs[: case.arity], random(pairs[0].shape, device, dtype, scale=1.0)]
    largest = torch.finfo(dtype).max
    sizes = torch.tensor([0, 1e-3, 0.5, 1, 2.5, 7, 30, 100, largest**0.5, largest / 50, largest])
    extremes = torch.cartesian_prod(*[torch.cat([sizes, -sizes]).to(values)] * len(tensors)).T
    return [torch.cat(pair) for pair in zip(extremes, tensors)]


@pytest.mark.parametrize("case", [Case("gelu"), Case("geglu", approximate="none"), Case("swiglu")])
def test_the_patterns_are_found(case):
    short, usual = primitives(case, torch.bfloat16), primitives(case, None)
    assert short.total() <= usual.total() - 8
    assert short["reciprocal"] == 1


def test_a_users_formula_takes_none(monkeypatch):
    gemm = pytest.importorskip("fused_act.backends.cute.gemm.declaration", reason="needs the DSL")
    monkeypatch.setattr("fused_act.backends.devices.capability_of", lambda device: 90)
    for op, expected in ((fa.silu, torch.float16), (learnable.swish, None)):
        forward = Math(op._signature.formula.select({"alpha": 0})[0])
        pointwise = PointwiseProblem(forward, (), None, "accurate", (8, 8), torch.float16, None)
        output = Operand("value", 0, (8, 1), True, torch.float16)
        problem = GemmProblem(pointwise, (), (), (), (), (output,))
        assert gemm._arithmetic_of(problem).target.shortcuts_for == expected


@pytest.mark.parametrize("case", CASES, ids=repr)
@each_dtype
def test_every_finite_value_in_a_pointwise_kernel(case, dtype, on_triton, monkeypatch, device):
    if primitives(case, dtype) == primitives(case, None):
        pytest.skip("takes no shortcut")
    if device.type == "cpu":
        monkeypatch.setattr(tiling, "_bucket", lambda *_: tiling.Bucket(2**15, 128))
    monkeypatch.setattr(
        PointwiseProblem, "target", lambda _, capability: Target(capability, shortcuts_for=dtype)
    )
    *inputs, grad = inputs_of(case, dtype, device)
    with own_plans(getattr(fa, case.name)):
        case.check(inputs, grad)
        assert case(*[torch.full_like(grad[:8], math.nan)] * case.arity).isnan().all()


@pytest.mark.hopper
@pytest.mark.parametrize(
    "case",
    [
        Case("gelu"),
        Case("gelu", approximate="tanh"),
        Case("geglu", approximate="none"),
        Case("swiglu"),
    ],
    ids=repr,
)
@each_dtype
def test_every_finite_value_in_the_gemm(case, dtype, cute_runs, device):
    *inputs, grad = (t[: len(t) // 64 * 64].view(-1, 64) for t in inputs_of(case, dtype, device))
    options = encode(getattr(fa, case.name), case.parameters) | {"backend": "cute"}
    # These weights only select, so every accumulator is exactly one of the inputs.
    first, second = torch.eye(128).to(grad).chunk(2)
    weights = (first, None, second) if case.arity == 2 else (first,)
    value = torch.ops.fused_act.linear_act(
        torch.cat([inputs[0], inputs[-1]], 1), *weights, **options
    )
    *gradients, again = torch.ops.fused_act._mlp_backward(
        grad, torch.eye(64).to(grad), *inputs, return_value=True, **options
    )
    case.check(inputs, grad, [value, *gradients])
    case.check(inputs, grad, [again, *gradients])
