"""Float32 special functions, built from the few that a GPU has in hardware.

An H200 has time for about 30 instructions per bf16 element of a one-input op before arithmetic,
not memory, sets the pace. libdevice's erfc and log1p leave no room for the rest; these do, at a
relative error of about 2e-6. The coefficients are minimax fits of relative error, lowest power
first. Subnormal results of exp2 and reciprocal flush to zero.

The arguments are fx proxies, so operators and torch functions record primitives of the same name.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

_LOG2_E = math.log2(math.e)

# (tanh(x) − x) / x³ in powers of x², for |x| ≤ 0.6
_TANH = (-0.33332598, 0.13313127, -0.05221223, 0.015613199)
# (log1p(x) − x) / x² in powers of x, for |x| ≤ 0.125
_LOG1P = (-0.49998727, 0.3333173, -0.25328046, 0.2032004)
# erfc(x)·exp(x²) / t in powers of t = 1 / (1 + 27x/64), for 0 ≤ x ≤ 9.2, where erfc underflows
_ERFC = (
    *(0.23786438, 0.24092375, 0.19375046, 0.2746632),
    *(-0.14182177, 0.4523686, -0.33195207, 0.07420349),
)


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def log2_approx(x: Any) -> Any:
    return x.tracer.create_proxy("call_function", log2_approx, (x,), {})


def tanh_approx(x: Any) -> Any:
    return x.tracer.create_proxy("call_function", tanh_approx, (x,), {})


def sign(x: Any) -> Any:
    return torch.where(x > 0, 1.0, torch.where(x < 0, -1.0, 0.0))


def exp(x: Any) -> Any:
    return torch.exp2(x * _LOG2_E)


def sigmoid(x: Any) -> Any:
    # Through |x|, so that σ(x) and the σ(−x) in its slope share both hardware functions.
    decay = torch.exp2(torch.abs(x) * -_LOG2_E)
    upper_half = torch.reciprocal(1 + decay)
    return torch.where(x < 0, decay * upper_half, upper_half)


def fast_sigmoid(x: Any) -> Any:
    return tanh_approx(x * 0.5) * 0.5 + 0.5


def tanh(x: Any) -> Any:
    square = x * x
    near_zero = x * (square * _polynomial(_TANH, square) + 1)
    far = 1 - 2 * torch.reciprocal(1 + torch.exp2(torch.abs(x) * (2 * _LOG2_E)))
    return torch.where(torch.abs(x) < 0.6, near_zero, torch.where(x < 0, -far, far))


def log1p(x: Any) -> Any:
    near_zero = x * (x * _polynomial(_LOG1P, x) + 1)
    return torch.where(torch.abs(x) < 0.125, near_zero, log2_approx(1 + x) * math.log(2))


def erfc(x: Any) -> Any:
    t = torch.reciprocal(torch.abs(x) * (27 / 64) + 1)
    tail = t * _polynomial(_ERFC, t) * torch.exp(-(x * x))
    return torch.where(x < 0, 2 - tail, tail)
