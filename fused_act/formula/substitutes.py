"""Stand-ins, while a formula is traced, for the PyTorch functions that a trace would get wrong."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.formula import derivatives

# The arguments have PyTorch's names, since callers use them as keywords.


def _ldexp(input: Tensor, other: Tensor) -> Tensor:
    # In two steps, since 2ⁿ may be out of range where the product is not.
    first = other.detach().float().clamp(-126, 126)
    return input * torch.exp2(first) * torch.exp2(other - first)


def _rrelu(input: Tensor, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False) -> Tensor:
    if training:
        return F.rrelu(input, training=True)  # to be refused as random
    return _leaky_relu(input, (lower + upper) / 2)


def _leaky_relu(input: Tensor, negative_slope: Any) -> Tensor:
    return torch.where(input > 0, input, input * negative_slope)


def _elu(input: Tensor, alpha: Any, rate: Any = 1.0) -> Tensor:
    # Masked twice, or the unused branch's infinite slope would make the gradient NaN.
    return torch.where(
        input > 0, input, alpha * (torch.where(input > 0, 0.0, input) * rate).expm1()
    )


def _softplus(input: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    linear = input * beta > threshold
    return torch.where(linear, input, torch.where(linear, 0.0, input * beta).exp().log1p() / beta)


def _hardtanh(input: Tensor, min_val: Any = -1.0, max_val: Any = 1.0) -> Tensor:
    return torch.where(input <= min_val, min_val, torch.where(input >= max_val, max_val, input))


def _softshrink(input: Tensor, lambd: Any) -> Tensor:
    return torch.where(input.abs() <= lambd, 0.0, input - input.sign() * lambd)


def _threshold(input: Tensor, threshold: Any, value: Any) -> Tensor:
    return torch.where(input <= threshold, value, input)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return torch.clamp(input, *(b if b is None else torch.as_tensor(b) for b in (min, max)))


_ALWAYS: dict[str, Callable[..., Tensor]] = {
    "special_bessel_j0": derivatives.bessel_j0,
    "special_bessel_j1": derivatives.bessel_j1,
    "special_bessel_y0": derivatives.bessel_y0,
    "special_bessel_y1": derivatives.bessel_y1,
    "special_modified_bessel_i0": torch.special.i0,
    "special_modified_bessel_i1": torch.special.i1,
    "nextafter": derivatives.nextafter,
    "ldexp": _ldexp,
    **dict.fromkeys(
        ("floor_divide", "__floordiv__"), functools.partial(torch.div, rounding_mode="floor")
    ),
    "rrelu": _rrelu,
}
# PyTorch's take numbers after this many tensors, but a traced float parameter is a tensor too.
_WITH_PARAMETERS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "leaky_relu": (1, _leaky_relu),
    "elu": (1, _elu),
    "celu": (1, lambda input, alpha: _elu(input, alpha, 1 / alpha)),
    "softplus": (1, _softplus),
    "hardtanh": (1, _hardtanh),
    "hardshrink": (1, lambda input, lambd: torch.where(input.abs() <= lambd, 0.0, input)),
    "softshrink": (1, _softshrink),
    "threshold": (1, _threshold),
    "_threshold": (1, _threshold),
    "clamp": (1, _clamp),
    "clip": (1, _clamp),
    "full_like": (1, lambda input, fill_value: fill_value * 1),
    "addcmul": (3, lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2),
    "addcdiv": (3, lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2),
}


class Substitutes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = func.__name__, dict(kwargs or {})
        substitute = _ALWAYS.get(name)
        if name in _WITH_PARAMETERS:
            tensors, candidate = _WITH_PARAMETERS[name]
            if any(isinstance(value, Tensor) for value in (*args[tensors:], *options.values())):
                substitute = candidate
        if substitute is None or options.pop("inplace", False):
            return func(*args, **(kwargs or {}))
        return substitute(*args, **options)
