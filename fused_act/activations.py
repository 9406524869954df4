"""Every built-in activation and every name for one.

A function added here becomes an op, its kernels and its layer. ``python -m tools.stubs`` then
declares the op and the layer to type checkers.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_act.formula.parameters import Domain, one_of
from fused_act.formula.substitutes import clamp_passes_at_bound
from fused_act.formula.tracing import slope_first
from fused_act.ops import names
from fused_act.ops.definition import Bound, Op, define

_Approximate = Literal["none", "tanh"]
_Limit = Annotated[float, Domain("None or at least 0", lambda limit: limit >= 0)]
_Scale = Annotated[float, Domain("finite and not 0", lambda scale: 0 < abs(scale) < math.inf)]


def _define_slope_first(**options: Any) -> Callable[[Callable[..., Tensor]], Op]:
    """For a formula with a factor that saturates, whose plain backward is NaN at huge inputs."""
    return lambda function: define(function, backward=slope_first(function), **options)


def _at_most(x: Any, bound: float) -> Tensor:
    """Unlike clamp, passes the gradient at the bound itself in every version of PyTorch."""
    return torch.where(x > bound, bound, x)


def _is_clamped(x: Tensor | float, upper: Tensor | float) -> Any:
    """Where torch's clamp has no gradient. To select by it is shorter than clamp, and keeps NaN."""
    return x > upper if clamp_passes_at_bound() else x >= upper


def _limited(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    if limit is None:
        return gate, up
    gate, below = (torch.where(_is_clamped(x, limit), limit, x) for x in (gate, up))
    return gate, torch.where(_is_clamped(-limit, up), -limit, below)


def _gelu(x: Tensor, approximate: _Approximate) -> Tensor:
    # The usual 1 + erf and 1 + tanh cancel to nothing in the negative tail.
    if approximate == "none":
        return x * (0.5 * torch.erfc(x * -math.sqrt(0.5)))
    # The sigmoid is flat long before this bound, which keeps its argument's slope finite.
    square = _at_most(x * x, 1000.0)
    scale = math.sqrt(8 / math.pi)
    return x * torch.sigmoid(x * (scale + scale * 0.044715 * square))


@define(saves="output", backward=lambda grad, y: grad * (y * (1 - y)))
def sigmoid(x: Tensor) -> Tensor:
    """The logistic function σ(x) = 1 / (1 + e⁻ˣ)."""
    return torch.sigmoid(x)


@define(saves="output", backward=lambda grad, y: grad * ((1 - y) * (1 + y)))
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return torch.tanh(x)


@define(saves="output", backward=lambda grad, y: torch.where(y <= 0, 0.0, grad))
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return torch.relu(x)


@define
def relu_sq(x: Tensor) -> Tensor:
    """max(x, 0)·x."""
    positive = torch.relu(x)
    return positive * positive


@_define_slope_first()
def silu(x: Tensor) -> Tensor:
    """x·σ(x)."""
    return x * torch.sigmoid(x)


def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: _Approximate) -> Tensor:
    if approximate != "none":
        return slope_first(_gelu)(grad, x, approximate=approximate)[0]
    # Four instructions shorter than autograd's, and erfc has already computed this exponential.
    z = x * -math.sqrt(0.5)
    return grad * (0.5 * torch.erfc(z) + x * torch.exp(-(z * z)) * math.sqrt(0.5 / math.pi))


@define(backward=_gelu_backward)
def gelu(x: Tensor, *, approximate: _Approximate = "none") -> Tensor:
    """x·Φ(x), or its tanh approximation."""
    return _gelu(x, approximate)


@_define_slope_first()
def quick_gelu(x: Tensor) -> Tensor:
    """x·σ(1.702x)."""
    return x * torch.sigmoid(1.702 * x)


def _softplus_backward(grad: Tensor, x: Tensor, *, beta: float, threshold: float) -> Tensor:
    return torch.where(beta * x > threshold, grad, grad * torch.sigmoid(beta * x))


@define(backward=_softplus_backward)
def softplus(x: Tensor, *, beta: _Scale = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta·x)) / beta, and x itself where beta·x > threshold."""
    # Past 40 the two agree even in float64, and switching there keeps exp finite.
    linear = beta * x > _at_most(threshold, 40.0)
    # Adding zero stops LLVM from choosing after rounding to 16 bits, which converts more slowly.
    return torch.where(linear, x, torch.log1p(torch.exp(beta * x)) * (1 / beta)) + 0.0


def _mish_terms(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With e = eˣ and n = e·(e + 2), tanh(softplus x) is n / (n + 2), which is 1 past x = 20."""
    e = torch.exp(_at_most(x, 20.0))
    n = e * (e + 2)
    return e, n, torch.reciprocal(n + 2)


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    e, n, inverse = _mish_terms(x)
    return grad * (inverse * (n + _at_most(x, 20.0) * (4 * e * (e + 1) * inverse)))


@define(backward=_mish_backward)
def mish(x: Tensor) -> Tensor:
    """x·tanh(softplus x)."""
    _, n, inverse = _mish_terms(x)
    return x * (n * inverse)


@_define_slope_first()
def softcap(x: Tensor, *, cap: _Scale) -> Tensor:
    """cap·tanh(x / cap)."""
    return cap * torch.tanh(x * (1 / cap))


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """a − b, where equal infinities differ by zero."""
    return torch.where((a == b) & (a.abs() == math.inf), 0.0, a - b)


def _logaddexp_backward(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return grad * torch.sigmoid(_gap(a, b)), grad * torch.sigmoid(-_gap(a, b))


@define(gated=False, backward=_logaddexp_backward)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """log(eᵃ + eᵇ) of its two inputs."""
    return torch.maximum(a, b) + torch.log1p(torch.exp(-_gap(a, b).abs()))


@_define_slope_first()
def swiglu(gate: Tensor, up: Tensor, *, limit: _Limit | None = None) -> Tensor:
    """silu(g)·u, with g = clamp(gate, max=limit) and u = clamp(up, −limit, limit)."""
    gate, up = _limited(gate, up, limit)
    return gate * torch.sigmoid(gate) * up


@_define_slope_first()
def swiglu_oai(
    gate: Tensor, up: Tensor, *, alpha: float = 1.702, limit: _Limit | None = None
) -> Tensor:
    """g·σ(alpha·g)·(u + 1), with g and u limited as in swiglu. gpt-oss uses limit=7."""
    gate, up = _limited(gate, up, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


@_define_slope_first()
def geglu(gate: Tensor, up: Tensor, *, approximate: _Approximate = "tanh") -> Tensor:
    """gelu(gate)·up."""
    return _gelu(gate, approximate) * up


@define
def reglu(gate: Tensor, up: Tensor) -> Tensor:
    """max(gate, 0)·up."""
    return torch.relu(gate) * up


@_define_slope_first(layout="up_gate")
def glu(gate: Tensor, up: Tensor) -> Tensor:
    """σ(gate)·up. Packed input has the gate second, as in torch.nn.functional.glu."""
    return torch.sigmoid(gate) * up


# These have no public op. `activation=` reaches them through the tables at the end of this file.


@define
def _identity(x: Tensor) -> Tensor:
    return x


@_define_slope_first()
def _gelu_10(x: Tensor) -> Tensor:
    value = _gelu(x, "none")
    return torch.where(_is_clamped(value, 10.0), 10.0, value)


@define
def _hardswish(x: Tensor) -> Tensor:
    return torch.where(x >= 3, x, x * torch.relu(x + 3) / 6)


@_define_slope_first()
def _laplace(x: Tensor) -> Tensor:
    return 0.5 * torch.erfc((0.707107 - x) / (0.282095 * math.sqrt(2)))


@define
def _leaky_relu(x: Tensor) -> Tensor:
    return F.leaky_relu(x)


@define(backward=lambda grad, x: grad * torch.sigmoid(-x))
def _logsigmoid(x: Tensor) -> Tensor:
    return _at_most(x, 0.0) - torch.log1p(torch.exp(-x.abs()))


@define
def _relu6(x: Tensor) -> Tensor:
    return F.relu6(x)


def _root_of_softplus(x: Tensor) -> Tensor:
    """Below −40 it is e^(x/2), which goes on long after eˣ has underflowed."""
    return torch.where(x < -40, torch.exp(0.5 * x), torch.sqrt(F.softplus(x)))


def _sqrtsoftplus_backward(grad: Tensor, x: Tensor) -> Tensor:
    value = _root_of_softplus(x)
    return grad * (0.5 * torch.where(x < -40, value, torch.sigmoid(x) / value))


@define(backward=_sqrtsoftplus_backward)
def _sqrtsoftplus(x: Tensor) -> Tensor:
    return _root_of_softplus(x)


# The activations of torch.nn whose own formulas are accurate, by their functions' names.
_FUNCTIONAL = {
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "celu": nn.CELU,
    "selu": nn.SELU,
    "softsign": nn.Softsign,
    "threshold": nn.Threshold,
    "hardtanh": nn.Hardtanh,  # and its subclass nn.ReLU6
    "hardsigmoid": nn.Hardsigmoid,
    "hardshrink": nn.Hardshrink,
    "softshrink": nn.Softshrink,
}


@define
def _functional(
    x: Tensor,
    *,
    name: Annotated[str, one_of(*_FUNCTIONAL)],
    alpha: float | None = None,
    negative_slope: float | None = None,
    min_val: float | None = None,
    max_val: float | None = None,
    threshold: float | None = None,
    value: float | None = None,
    lambd: _Limit | None = None,
) -> Any:
    """One op serves them all, since each op adds to the import time."""
    given = {key: argument for key, argument in locals().items() if argument is not None}
    return getattr(F, given.pop("name"))(given.pop("x"), **given)


@define(backward=lambda grad, x: grad * torch.tanh(x) ** 2)
def _tanhshrink(x: Tensor) -> Tensor:
    """Near zero x − tanh x cancels, so there it is the series of x·cosh x − sinh x over cosh x."""
    series: Tensor | float = 0.0
    for n in range(8, 0, -1):
        series = (series + 2 * n / math.factorial(2 * n + 1)) * (x * x)
    return torch.where(x.abs() < 1, x * series / torch.cosh(x), x - torch.tanh(x))


__all__ = [name for name, value in globals().items() if isinstance(value, Op) and name[0] != "_"]

# The names that transformers and QuACK use. Exported programs contain them.
_TANH_GELUS = (
    *("gelu_tanh_approx", "gelu_new", "gelu_fast", "gelu_accurate"),
    *("gelu_pytorch_tanh", "gelu_python_tanh"),
)
_ALIASES = {
    **dict.fromkeys(_TANH_GELUS, gelu.bind(approximate="tanh")),
    "gelu_python": gelu.bind(),
    "relu2": relu_sq.bind(),
    "swish": silu.bind(),
    "linear": None,
    **{
        op.__name__.removeprefix("_"): op.bind()
        for op in (_gelu_10, _hardswish, _laplace, _leaky_relu, _relu6, _sqrtsoftplus)
    },
    **{f"{op.__name__}-tanh": op.bind(precision="fast") for op in (silu, swiglu, swiglu_oai)},
}
# Each op takes its parameters by torch's names for them, and has torch's defaults.
_TORCH_ACTIVATIONS: dict[tuple[object, ...], Op | Bound | None] = {
    (nn.Identity,): None,
    (nn.Sigmoid, F.sigmoid, torch.sigmoid): sigmoid,
    (nn.Tanh, F.tanh, torch.tanh): tanh,
    (nn.ReLU, F.relu, torch.relu): relu,
    (nn.SiLU, F.silu): silu,
    (nn.Mish, F.mish): mish,
    (nn.GELU, F.gelu): gelu,
    (nn.GLU, F.glu): glu.bind(layout="up_gate"),
    (nn.Softplus, F.softplus): softplus,
    (nn.LogSigmoid, F.logsigmoid): _logsigmoid,
    (F.relu6,): _relu6,
    (nn.Hardswish, F.hardswish): _hardswish,
    (nn.Tanhshrink, F.tanhshrink): _tanhshrink,
    **{(cls, getattr(F, name)): _functional.bind(name=name) for name, cls in _FUNCTIONAL.items()},
}
names.register({name: globals()[name] for name in __all__}, _ALIASES, _TORCH_ACTIVATIONS)
