"""Float32 special functions, built from the few that a GPU has in hardware.

An H200 has time for about 30 instructions per bf16 element of a one-input op before arithmetic,
not memory, sets the pace. libdevice's erfc, expm1 and log1p leave no room for the rest; these do,
at a relative error of about 2e-6. The coefficients are minimax fits of relative error, lowest power
first. Subnormal results of exp2 and reciprocal flush to zero.

Proxies stand for the tensors, so operators and torch functions record primitives of the same name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)

# (tanh(x) − x) / x³ in powers of x², for |x| ≤ 0.6
_TANH = (-0.33332598, 0.13313127, -0.05221223, 0.015613199)
# (expm1(x) − x) / x² in powers of x, for |x| ≤ 0.25
_EXPM1 = (0.49999836, 0.1666671, 0.041774195, 0.00833594)
# (log1p(x) − x) / x² in powers of x, for |x| ≤ 0.125
_LOG1P = (-0.49998727, 0.3333173, -0.25328046, 0.2032004)
# erf(x) / x in powers of x², for |x| ≤ 1
_ERF = (1.12837911, -0.37612325, 0.112801798, -0.0267113112, 0.0049175513, -0.000563142239)
# erfc(x)·exp(x²) / t in powers of t = 1 / (1 + 27x/64), for 0 ≤ x ≤ 9.2, where erfc underflows
_ERFC = (
    *(0.23786438, 0.24092375, 0.19375046, 0.2746632),
    *(-0.14182177, 0.4523686, -0.33195207, 0.07420349),
)


def polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    lowest, *higher = coefficients
    return x * (polynomial(higher, x) if higher[1:] else higher[0]) + lowest


def _recorded(name: str) -> Callable[..., Tensor]:
    """Records a primitive that PyTorch lacks, or whose first operand it wants as a tensor."""

    def primitive(*operands: Any) -> Any:
        return operands[-1].tracer.create_proxy("call_function", primitive, operands, {})

    primitive.__name__ = primitive.__qualname__ = name
    return primitive


div_rn, log2_approx = _recorded("div_rn"), _recorded("log2_approx")
sin_approx, cos_approx = _recorded("sin_approx"), _recorded("cos_approx")
tanh_approx, div, _copysign = _recorded("tanh_approx"), _recorded("div"), _recorded("copysign")


def fast_div(x: Tensor, divisor: Tensor) -> Tensor:
    return x * torch.reciprocal(divisor)


def remainder(x: Tensor, divisor: Tensor) -> Tensor:
    rest = torch.fmod(x, divisor)
    wrong_sign = torch.logical_and(rest != 0, torch.logical_xor(rest < 0, divisor < 0))
    return torch.where(wrong_sign, rest + divisor, rest)


def isinf(x: Tensor) -> Tensor:
    return torch.abs(x) == math.inf


def signbit(x: Tensor) -> Tensor:
    return _copysign(1.0, x) < 0


def sign(x: Tensor) -> Tensor:
    return torch.where(x > 0, 1.0, torch.where(x < 0, -1.0, 0.0))


def exp(x: Tensor) -> Tensor:
    return torch.exp2(x * LOG2_E)


def expm1(x: Tensor) -> Tensor:
    near_zero = x * (x * polynomial(_EXPM1, x) + 1)
    return torch.where(torch.abs(x) < 0.25, near_zero, torch.exp(x) - 1)


def fast_log(x: Tensor) -> Tensor:
    return log2_approx(x) * math.log(2)


def fast_log10(x: Tensor) -> Tensor:
    return log2_approx(x) * math.log10(2)


def fast_pow(x: Tensor, exponent: Tensor) -> Tensor:
    is_one = torch.logical_or(exponent == 0, torch.abs(x) == 1)  # or it could be 0 × ∞
    size = torch.where(is_one, 1.0, torch.exp2(exponent * log2_approx(torch.abs(x))))
    even = torch.floor(exponent * 0.5) * 2 == exponent
    sign_below_zero = torch.where(torch.floor(exponent) == exponent, -1.0, math.nan)
    return torch.where(x < 0, size * torch.where(even, 1.0, sign_below_zero), size)


def fast_tan(x: Tensor) -> Tensor:
    return sin_approx(x) * torch.reciprocal(cos_approx(x))


def within_one_turn(periodic: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The hardware's own reduction of an angle is off by about 1e-7 of it."""

    def reduced(x: Tensor) -> Tensor:
        turns = torch.round(x * (1 / math.tau))
        # The first part of 2π is so short that multiplying by it is exact.
        return periodic(x - turns * 6.28125 - turns * (math.tau - 6.28125))

    return reduced


def sigmoid(x: Tensor) -> Tensor:
    # Through |x|, so that σ(x) and the σ(−x) in its slope share both hardware functions.
    decay = torch.exp2(torch.abs(x) * -LOG2_E)
    upper_half = torch.reciprocal(1 + decay)
    return torch.where(x < 0, decay * upper_half, upper_half)


def fast_sigmoid(x: Tensor) -> Tensor:
    return tanh_approx(x * 0.5) * 0.5 + 0.5


def tanh(x: Tensor) -> Tensor:
    square = x * x
    near_zero = x * (square * polynomial(_TANH, square) + 1)
    # With copysign for its sign, a capped GLU's backward takes 3% longer.
    far = 1 - 2 * torch.reciprocal(1 + torch.exp2(torch.abs(x) * (2 * LOG2_E)))
    return torch.where(torch.abs(x) < 0.6, near_zero, torch.where(x < 0, -far, far))


def log1p(x: Tensor) -> Tensor:
    near_zero = x * (x * polynomial(_LOG1P, x) + 1)
    return torch.where(torch.abs(x) < 0.125, near_zero, log2_approx(1 + x) * math.log(2))


def erf(x: Tensor) -> Tensor:
    far = _copysign(1 - torch.erfc(torch.abs(x)), x)
    return torch.where(torch.abs(x) < 1, x * polynomial(_ERF, x * x), far)


def erfc(x: Tensor) -> Tensor:
    t = torch.reciprocal(torch.abs(x) * (27 / 64) + 1)
    tail = t * polynomial(_ERFC, t) * torch.exp(-(x * x))
    return torch.where(x < 0, 2 - tail, tail)
