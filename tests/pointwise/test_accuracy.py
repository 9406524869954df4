"""The accuracy promise, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from fused_act.backends import tiling
from tests.support.oracle import (
    CASES,
    OPS,
    REAL_ACTIVATIONS,
    Case,
    every_finite_value,
    fast_errors,
    random,
    ulps,
)

HALVES = [torch.bfloat16, torch.float16]
each_case = pytest.mark.parametrize("case", CASES, ids=repr)


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch, device):
    """The interpreter's time goes by programs, and these tests are of the math, not the tiles."""
    if device.type == "cpu":
        monkeypatch.setattr(tiling, "_bucket", lambda *_: tiling.Bucket(2**15, 128))


def test_every_op_has_a_case():
    assert sorted(case.name for case in OPS) == sorted(fa.activations.__all__)


@each_case
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_finite_value(case, dtype, backend, device):
    values = every_finite_value(dtype, device)
    grad = random(values.shape, device, dtype, scale=1.0)
    if case.arity == 1:
        case.check([values], grad)
        return
    # Each input in turn takes every value, beside an ordinary other one.
    ordinary = random(values.shape, device, dtype)
    case.check([torch.cat([values, ordinary]), torch.cat([ordinary, values])], grad.repeat(2))


@each_case
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_extremes_together_overflow_only_in_the_result(case, dtype, backend, device):
    largest = torch.finfo(dtype).max
    sizes = torch.tensor([0, 1e-3, 0.5, 1, 2.5, 7, 30, 100, largest**0.5, largest / 50, largest])
    values = torch.cat([sizes, -sizes]).to(device, dtype)
    grad, *inputs = torch.cartesian_prod(*[values] * (case.arity + 1)).T.contiguous()
    case.check(inputs, grad)


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes(case, dtype, backend, device):
    tails = torch.logspace(-12, 4, 4096)
    x = torch.cat([torch.linspace(-12, 12, 16384), torch.linspace(-120, 120, 8192), tails, -tails])
    x = x.to(device, dtype)
    inputs = [x, random(x.shape, device, dtype, scale=2.0)][: case.arity]
    case.check(inputs, random(x.shape, device, dtype, scale=1.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_real_activations(dtype, backend, device):
    real = {k: v.to(device, dtype) for k, v in torch.load(REAL_ACTIVATIONS).items()}
    Case("swiglu").check([real["gate"], real["up"]], real["grad"])
    Case("gelu", approximate="tanh").check([real["gpt2_x"]], real["gpt2_grad"])


@each_case
@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_nan_in_gives_nan_out(case, precision, backend, device):
    others = torch.tensor([-100.0, -1, 0, 1, 100], device=device)
    for position in range(case.arity):
        inputs = [others] * case.arity
        inputs[position] = torch.full_like(others, math.nan)
        assert case(*inputs, precision=precision).isnan().all()


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "relu", "silu", "softplus", "mish"])
def test_infinities_are_as_in_pytorch(name, backend, device):
    x = torch.tensor([-math.inf, math.inf], device=device)
    torch.testing.assert_close(getattr(fa, name)(x), getattr(F, name)(x), equal_nan=True)


def test_logaddexp_of_infinities(backend, device):
    values = torch.tensor([-math.inf, 1.0, math.inf], device=device)
    a, b = torch.cartesian_prod(values, values).T
    value, grad_a, grad_b = Case("logaddexp").run([a, b], torch.ones_like(a))
    torch.testing.assert_close(value, torch.logaddexp(a, b))
    assert grad_a.tolist() == pytest.approx([0.5, 0, 0, 1, 0.5, 0, 1, 1, 0.5])
    torch.testing.assert_close(grad_b, 1 - grad_a)


@pytest.mark.parametrize("name", ["swiglu", "swiglu_oai"])
def test_the_gradient_at_the_limit_itself_is_clamps(name, backend, device):
    gate = torch.tensor([7, 7.03125, 7, 7], device=device, dtype=torch.bfloat16)
    up = torch.tensor([7, -7, 7.03125, -7.03125], device=device, dtype=torch.bfloat16)
    _, grad_gate, grad_up = Case(name, limit=7.0).check([gate, up], torch.ones_like(gate))
    (gate.requires_grad_().clamp(max=7) + up.requires_grad_().clamp(-7, 7)).sum().backward()
    assert torch.equal(grad_gate != 0, gate.grad != 0)
    assert torch.equal(grad_up != 0, up.grad != 0)


@pytest.mark.parametrize("limit", [1e39, math.inf])
def test_a_limit_beyond_float32_is_no_limit(limit, backend, device):
    x = random(16, device)
    assert torch.equal(fa.swiglu(x, limit=limit), fa.swiglu(x))


@pytest.mark.parametrize("name", ["relu", "relu_sq", "reglu"])
def test_relu_blocks_an_infinite_gradient_as_pytorch_does(name, backend, device):
    case, x = Case(name), -torch.ones(3, device=device)
    assert case.run([x] * case.arity, torch.full_like(x, math.inf))[1].tolist() == [0, 0, 0]


@each_case
def test_fast_precision_keeps_its_stated_bound(case, kernel_backend, device):
    value_error, gradient_error = fast_errors(case, device, step=3)
    assert value_error <= 2e-5
    assert gradient_error <= 2e-5


def test_fast_precision_is_another_form_only_where_the_hardware_has_one(backend, device):
    x = torch.linspace(-20, -10, 64, device=device)
    same = torch.equal(fa.silu(x), fa.silu(x, precision="fast"))
    assert same == (backend in ("torch", "cpp") or torch.version.hip is not None)


def test_the_comparison_fails_eager_which_rounds_twice(device):
    gate, up = random((2, 4096), device)
    exact = Case("swiglu").exact([gate, up], up, None)[0]
    assert ulps(F.silu(gate) * up, exact).max() > 1
