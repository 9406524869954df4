"""The primitives in terms of the functions that both ONNX exporters translate correctly."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fused_act.formula import expansions

_DIRECT = (
    *("add", "sub", "mul", "div", "neg", "abs", "reciprocal", "sqrt", "rsqrt", "pow", "fmod"),
    *("exp", "log", "sin", "cos", "tan", "asin", "acos", "atan", "sigmoid", "tanh", "erf"),
    *("floor", "ceil", "round", "maximum", "minimum", "where", "eq", "ne", "lt", "le", "gt", "ge"),
    *("isnan", "logical_and", "logical_or", "logical_xor", "logical_not"),
)


def _signbit(x: Tensor) -> Tensor:
    return torch.logical_or(x < 0, x.reciprocal() < 0)  # the second finds −0


def _copysign(x: Tensor, sign: Tensor) -> Tensor:
    # A product, because onnxruntime's Where turns −0 into 0.
    return x.abs() * (1 - 2 * _signbit(sign).to(x.dtype))


def _log1p(x: Tensor) -> Tensor:
    """The second term is what the sum lost to rounding."""
    total = 1 + x
    return torch.where(x.abs() < 0.5, total.log() + (x - (total - 1)) / total, total.log())


def _expm1(x: Tensor) -> Tensor:
    half = torch.tanh(0.5 * x)
    return torch.where(x.abs() < 0.5, 2 * half / (1 - half), x.exp() - 1)


def _cosh(x: Tensor) -> Tensor:
    root = torch.exp(0.5 * x.abs())  # eˣ would overflow before the result does
    return 0.5 * root * root + 0.5 / root / root


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    ratio = torch.where(large == small, 1.0, small / large)
    infinite = torch.logical_or(expansions.isinf(a), expansions.isinf(b))  # which outranks NaN
    return torch.where(infinite, math.inf, large * torch.sqrt(1 + ratio * ratio))


def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = _log1p(size + size * size / (1 + torch.sqrt(1 + size * size)))
    return _copysign(torch.where(size > 1e8, size.log() + math.log(2), near), x)


def _acosh(x: Tensor) -> Tensor:
    near = _log1p(x - 1 + torch.sqrt(x - 1) * torch.sqrt(x + 1))
    return torch.where(x > 1e8, x.log() + math.log(2), near)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    # The quotient is NaN for two zeros, and for two infinities.
    slope = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), (y / x).abs())
    return _copysign(torch.where(_signbit(x), math.pi - slope.atan(), slope.atan()), y)


SPELLINGS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _DIRECT},
    "detach": lambda x: x,
    "per_channel": lambda x: x,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "signbit": _signbit,
    "copysign": _copysign,
    "isinf": expansions.isinf,
    "trunc": lambda x: _copysign(x.abs().floor(), x),
    "remainder": expansions.remainder,
    "exp2": lambda x: torch.pow(2.0, x),
    "expm1": _expm1,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "log1p": _log1p,
    "erfc": lambda x: 1 - x.erf(),
    "hypot": _hypot,
    "atan2": _atan2,
    "sinh": lambda x: x.tanh() * _cosh(x),
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: 0.5 * (_log1p(x) - _log1p(-x)),
}
