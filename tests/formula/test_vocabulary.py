"""Every function that a formula may use, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from tests.formula import vocabulary
from tests.formula.vocabulary import ROWS, formula, lacking, op_of
from tests.support.environment import HAS_GPU
from tests.support.gradients import derivatives
from tests.support.oracle import random

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.0, 3.0, math.inf, -math.inf, math.nan]
# They oscillate about zero, and GPU libraries bound only their absolute error.
ABSOLUTE = {"lgamma": 2e-6, **{f"bessel_{kind}": 3e-6 for kind in ("j0", "j1", "y0", "y1")}}


def operands(device):
    """Both signs and many sizes, whatever the function's domain, and then all special pairs."""
    spread = torch.randn(2, 700) * torch.tensor([1e-4, 0.3, 0.3, 1, 1, 3, 10]).repeat(100)
    spread[1] = spread[1].clamp(-8, 8)
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T
    return torch.cat([spread, pairs], 1).to(device)


def assert_matches(actual, expected, judged, rtol, atol):
    expected = expected.float()
    torch.testing.assert_close(
        actual[judged], expected[judged], rtol=rtol, atol=atol, equal_nan=True
    )


@pytest.mark.parametrize("name", ROWS)
def test_each_row_and_its_derivative(name, backend, device):
    a, b = (x.clone().requires_grad_() for x in operands(device))
    if backend == "cute" and lacking(name, "cute"):
        with pytest.raises(RuntimeError, match=r"CuTe DSL has no \w+\. Use backend='auto'"):
            op_of(name)(a, b)
        return
    value = op_of(name)(a, b)
    gradients = torch.autograd.grad(value, (a, b), torch.ones_like(value))
    a, b = a.detach(), b.detach()

    exact = formula(name)(*((a, b) if name == "nextafter" else (a.double(), b.double())))
    # PyTorch's Bessel functions are NaN at infinity, and libdevice's have their limits.
    judged = ~a.isinf() if name in ("i0", "i1") or "bessel" in name else torch.ones_like(a).bool()
    rtol = 0 if ROWS[name].stepped or name == "nextafter" else 1e-5 if name == "erfc" else 4e-6
    assert_matches(value.detach(), exact, judged, rtol, ABSOLUTE.get(name, 1e-37))

    # Central differences, so that a derivative that PyTorch lacks is judged too.
    for i, gradient in enumerate(gradients):
        slopes = [slope(name, a, b, i, step) for step in (1e-5, 2e-6)]
        smooth = torch.isclose(*slopes, rtol=1e-5, atol=1e-7) & slopes[0].isfinite()
        smooth &= (torch.arange(len(a), device=device) < 700) & exact.float().isfinite()
        assert smooth.sum() > 50
        expected = slopes[1] * (name != "detach")
        assert_matches(gradient, expected, smooth, 3e-4, 2e-5)


def slope(name, a, b, i, step):
    up, down = [a.double(), b.double()], [a.double(), b.double()]
    change = step * up[i].abs()
    up[i], down[i] = up[i] + change, down[i] - change
    return (formula(name)(*up) - formula(name)(*down)) / (2 * change)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.fast])
def test_each_fast_form(name, dtype, kernel_backend, device):
    a, b = operands(device).to(dtype)
    if name in ("sin", "cos") and dtype == torch.float32:
        a = a * 300
    fast, exact = op_of(name)(a, b, precision="fast"), formula(name)(a.double(), b.double())
    judged = (a.isfinite() & b.isfinite()) | a.isnan()
    judged &= ~((a == 0) & (b < 0)) if name == "pow" else True  # the sign of (−0)⁻¹ is lost
    tolerance = 2e-5 if name in ("pow", "tanh", "sigmoid") else 2e-6
    if name == "tan":  # the error of its cosine, over that cosine squared
        judged &= ~(exact.abs() > 4)
        tolerance = 2e-5
    rtol = tolerance + (dtype != torch.float32) * 2**-8
    assert_matches(fast.float(), exact, judged, rtol, tolerance)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_of_every_size_and_next_to_every_zero(name, backend, device):
    zeros = (torch.arange(-3000, 3000, dtype=torch.float64) * (math.pi / 2)).float()
    x = torch.cat([zeros, torch.logspace(-30, 38, 2192), torch.tensor([0.0, -0.0])]).to(device)
    value, exact = op_of(name)(x, x), formula(name)(x.double(), x)
    small = x.abs() <= 4096
    assert ((value - exact).abs() <= torch.where(small, 3e-7 * exact.abs(), 4e-7)).all()
    assert torch.equal(value[small].signbit(), exact[small].signbit())
    assert value.abs().max() == 1
    assert value[-1] == exact[-1]
    # A huge neighbour changes no bit.
    mixed = torch.stack([x, x.flip(0)], -1)
    assert torch.equal(op_of(name)(mixed, mixed)[:, 0], value)
    of_a_parameter = fa.define(
        lambda x, *, p=1.0: x * getattr(torch, name)(p), name="of_a_parameter"
    )
    for angle in (1.0, 1e9):
        expected = pytest.approx(getattr(math, name)(angle), abs=4e-7)
        assert of_a_parameter(torch.ones(1, device=device), p=angle).item() == expected


def test_subnormal_inputs_are_not_zero(backend, device):
    x = torch.tensor([1e-40, 3e-39], device=device)
    positive = [(name, x) for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")]
    for name, a in (*positive, ("floor", -x), ("signbit", -x)):
        torch.testing.assert_close(
            op_of(name)(a, x + 1), formula(name)(a, x + 1), atol=0, rtol=1e-6
        )


@pytest.mark.usefixtures("no_compiled_graphs")
def test_subnormal_inputs_of_logarithms_and_reciprocal_under_inductor(device):
    x = torch.tensor([1.5e-45, 1e-40, 3e-39, 1.1e-38, 1.2e-38, 0.0, -1e-40, 3.0], device=device)
    names = ["log", "log2", "log10", "reciprocal"]
    ops = [op_of(name) for name in names]
    results = torch.compile(lambda x: [op(x, x) for op in ops], fullgraph=True)(x)
    expected = [formula(name)(x.double(), x).float() for name in names]
    torch.testing.assert_close(results, expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_a_division_before_a_step_is_exact(precision, backend, device):
    op = fa.define(lambda x, *, step=1.0: torch.floor(x / step), name="stairs")
    counts = torch.arange(1.0, 2000, device=device)
    for step in (3, 41, 49):
        assert torch.equal(op(counts * step, step=step, precision=precision), counts)


def test_floor_division_agrees_with_the_remainder(backend, device):
    if backend == "cute":
        pytest.skip("CuTe has no fmod")
    op, (a, b) = fa.define(lambda a, b: a // b, name="floored", gated=False), operands(device)
    a[:2], b[:2] = 1, 0.1  # where floor(a / b) is one more
    torch.testing.assert_close(op(a, b), a // b, equal_nan=True)


def test_powers_with_short_forms(backend, device):
    def powers(x):
        return sum(x**n for n in (0.5, -0.5, -1, -2, -3, 0, 1, 2.0, 8)) + 2**x + 3**x

    x = 0.2 + random(99, device, torch.float32, 0.5).abs()
    expected = [t.float() for t in derivatives(powers, x.double(), 1)]
    torch.testing.assert_close(derivatives(fa.define(powers), x, 1), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "lgamma"])
def test_higher_derivatives_of_what_pytorch_does_not_differentiate(name):
    x, op = (torch.rand(5, dtype=torch.float64) * 4 + 0.5).requires_grad_(), op_of(name)
    assert torch.autograd.gradcheck(lambda x: op(x, x), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: op(x, x), x, check_fwd_over_rev=True)
    second = torch.func.vmap(torch.func.grad(torch.func.grad(lambda x: op(x, x))))(x)
    torch.testing.assert_close(second, derivatives(lambda x: op(x, x), x, 2)[2])


def test_lgamma_is_fused_going_forward_only(on_triton, device, monkeypatch):
    from fused_act.backends.triton import pointwise

    prepared, real = [], pointwise.prepare
    monkeypatch.setattr(
        pointwise, "prepare", lambda problem: prepared.append(problem.math.name) or real(problem)
    )
    op, x = fa.define(lambda x: torch.lgamma(x), name="log_gamma"), torch.rand(9, device=device) + 2
    torch.testing.assert_close(derivatives(op, x, 1)[1], torch.digamma(x))
    # The registry, if there is one, asks for a kernel without preparing it.
    assert set(prepared) <= {"fused_act_log_gamma_forward"}
    assert [lacking("lgamma", "triton", backward) for backward in (False, True)] == [
        None,
        "digamma",
    ]


ACTIVATIONS = {
    **{
        name: getattr(F, name)
        for name in (
            *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "rrelu", "gelu", "silu"),
            *("mish", "hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink"),
            *("tanhshrink", "softsign", "softplus", "logsigmoid", "sigmoid", "tanh"),
        )
    },
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "in_place": lambda x: F.hardswish(F.elu(x * 1, 2.0, inplace=True) * 1, inplace=True),
    "layers": torch.nn.Sequential(torch.nn.RReLU(), torch.nn.Softplus(2), torch.nn.CELU(3)).eval(),
}
# With each of its numbers a float parameter.
PARAMETERISED = {
    "leaky_relu": lambda x, *, p=0.7: F.leaky_relu(x, p),
    "rrelu": lambda x, *, p=0.7: F.rrelu(x, 0.1, p),
    "elu": lambda x, *, p=0.7: F.elu(x, alpha=p),
    "celu": lambda x, *, p=0.7: F.celu(x, p),
    "softplus": lambda x, *, p=0.7: F.softplus(x, p, threshold=3 * p),
    "hardtanh": lambda x, *, p=0.7: F.hardtanh(x, -p, 2.0),
    "hardshrink": lambda x, *, p=0.7: F.hardshrink(x, p),
    "softshrink": lambda x, *, p=0.7: F.softshrink(x, p),
    "threshold": lambda x, *, p=0.7: F.threshold(x, p, -p),
    "clamp": lambda x, *, p=0.7: x.clamp(0, p) + torch.clip(x, min=-p, max=5.0),
    "full_like": lambda x, *, p=0.7: torch.maximum(x, torch.full_like(x, p)),
    "addcmul": lambda x, *, p=0.7: x.addcmul(x, x, value=p) + x.addcdiv(x, x * x + 1, value=p),
}


@pytest.mark.parametrize("name", [*ACTIVATIONS, *(f"{name}_p" for name in PARAMETERISED)])
def test_torch_nn_functional(name, backend, device):
    function = ACTIVATIONS.get(name) or PARAMETERISED[name[:-2]]
    op = fa.define(function if name.endswith("_p") else lambda x: function(x), name=f"f_{name}")
    kinks = [-3, -1, -0.5, 0.5, 1, 3, 6, 25, -25, 100] if name in ACTIVATIONS else [100]
    x = torch.cat([random(300, device, torch.float32, 2.0), torch.tensor(kinks, device=device)])
    expected = [t.float() for t in derivatives(function, x.double(), 1)]
    torch.testing.assert_close(derivatives(op, x, 1), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("share", [*range(6), *["fast"] * HAS_GPU])
def test_every_row_under_inductor(share, device):
    a, b = operands(device)[:, :700]
    precision = "fast" if share == "fast" else "accurate"
    names = [n for n, row in ROWS.items() if row.fast] if share == "fast" else [*ROWS][share::6]
    ops = [op_of(name) for name in names]

    def rows(a, b):
        return [op(a, b, precision=precision) for op in ops]

    for name, compiled, eager in zip(names, torch.compile(rows, fullgraph=True)(a, b), rows(a, b)):
        tolerances = {
            "rtol": 1e-5 if name == "erfcx" else 1.3e-6,
            "atol": 1e-5,
        }  # ATen's is less exact
        torch.testing.assert_close({name: compiled}, {name: eager}, equal_nan=True, **tolerances)


def test_the_docs_list_the_table():
    assert vocabulary.PAGE.read_text(encoding="utf-8") == vocabulary.page()
    assert "`special.bessel_j0`" in vocabulary.page()
