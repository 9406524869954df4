"""Replaces the PyTorch functions that a trace would get wrong, while a formula is traced."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, special

from fused_act.formula.isolation import in_clean_state
from fused_act.internals import pytorch

_Function = Callable[..., Tensor]
_Float = Tensor | float  # a float parameter is traced as a tensor


def _with_slope(function: _Function, slope: Callable[[Tensor], Tensor]) -> _Function:
    """Adds a derivative that PyTorch lacks. A Bessel function's would be zero without any error.

    ``slope`` is the derivative by the first operand, and that by the other is zero.
    """

    class Differentiable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x: Tensor, other: Tensor | None) -> Tensor:
            return function(x) if other is None else function(x, other)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
            ctx.save_for_backward(inputs[0])
            ctx.save_for_forward(inputs[0])

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
            return grad * slope(*ctx.saved_tensors), None

        @staticmethod
        def jvp(ctx: Any, tangent: Tensor, _other: Any) -> Tensor:
            return tangent * slope(*ctx.saved_tensors)

    def differentiable(input: Tensor, other: Tensor | None = None) -> Tensor:
        operands = (input, None) if other is None else torch.broadcast_tensors(input, other)
        with pytorch.with_transforms():
            result: Tensor = Differentiable.apply(*operands)
        return result

    differentiable.__name__ = differentiable.__qualname__ = function.__name__
    return differentiable


def _j1_slope(x: Tensor) -> Tensor:
    tiny = x.abs() < 1e-18
    return bessel_j0(x) - torch.where(tiny, 0.5, bessel_j1(x) / torch.where(tiny, 1.0, x))


bessel_j0: _Function = _with_slope(special.bessel_j0, lambda x: -bessel_j1(x))
bessel_j1: _Function = _with_slope(special.bessel_j1, _j1_slope)
bessel_y0: _Function = _with_slope(special.bessel_y0, lambda x: -bessel_y1(x))
bessel_y1: _Function = _with_slope(special.bessel_y1, lambda x: bessel_y0(x) - bessel_y1(x) / x)
nextafter = _with_slope(torch.nextafter, torch.ones_like)


@functools.cache
def clamp_passes_at_bound() -> bool:
    """Whether a clamp by a number has a gradient at that number: in torch 2.11, but not in 2.16."""

    def ask() -> bool:
        x = torch.zeros((), requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(max=0), x)[0])

    return in_clean_state(ask)


# The arguments have PyTorch's names, since callers use them as keywords.


def _ldexp(input: Tensor, other: Tensor) -> Tensor:
    # In two steps, since 2ⁿ may be out of range where the result is not.
    first = other.detach().float().clamp(-126, 126)
    return input * torch.exp2(first) * torch.exp2(other - first)


def _rrelu(
    input: Tensor, lower: _Float = 1 / 8, upper: _Float = 1 / 3, training: bool = False
) -> Tensor:
    if training:
        return F.rrelu(input, training=True)  # to be refused as random
    return _leaky_relu(input, (lower + upper) / 2)


def _leaky_relu(input: Tensor, negative_slope: _Float) -> Tensor:
    return torch.where(input > 0, input, input * negative_slope)


def _elu(input: Tensor, alpha: _Float, rate: _Float = 1.0) -> Tensor:
    # Masked twice, or the unused branch's infinite slope would make the gradient NaN.
    return torch.where(
        input > 0, input, alpha * (torch.where(input > 0, 0.0, input) * rate).expm1()
    )


def _softplus(input: Tensor, beta: _Float = 1.0, threshold: _Float = 20.0) -> Tensor:
    linear = input * beta > threshold
    return torch.where(linear, input, torch.where(linear, 0.0, input * beta).exp().log1p() / beta)


def _hardtanh(input: Tensor, min_val: _Float = -1.0, max_val: _Float = 1.0) -> Tensor:
    return torch.where(input <= min_val, min_val, torch.where(input >= max_val, max_val, input))


def _softshrink(input: Tensor, lambd: _Float) -> Tensor:
    return torch.where(input.abs() <= lambd, 0.0, input - input.sign() * lambd)


def _threshold(input: Tensor, threshold: _Float, value: _Float) -> Tensor:
    return torch.where(input <= threshold, value, input)


def _clamp(input: Tensor, min: _Float | None = None, max: _Float | None = None) -> Tensor:
    return torch.clamp(input, *(b if b is None else torch.as_tensor(b) for b in (min, max)))


def _clamp_by_numbers(
    input: Tensor, min: _Float | None = None, max: _Float | None = None
) -> Tensor:
    """At a bound that is a tensor, torch may give the input another gradient."""
    passes = clamp_passes_at_bound()
    if min is not None:
        outside = torch.where(input <= min, min, math.nan)
        input = torch.where(input >= min if passes else input > min, input, outside)
    if max is not None:
        outside = torch.where(input >= max, max, math.nan)
        input = torch.where(input <= max if passes else input < max, input, outside)
    return input


_ALWAYS: dict[str, _Function] = {
    "special_bessel_j0": bessel_j0,
    "special_bessel_j1": bessel_j1,
    "special_bessel_y0": bessel_y0,
    "special_bessel_y1": bessel_y1,
    "special_modified_bessel_i0": special.i0,
    "special_modified_bessel_i1": special.i1,
    "nextafter": nextafter,
    "ldexp": _ldexp,
    **dict.fromkeys(
        ("floor_divide", "__floordiv__"), functools.partial(torch.div, rounding_mode="floor")
    ),
    "rrelu": _rrelu,
}
# PyTorch's functions take only numbers after this many tensors, but a traced float is a tensor.
_WITH_PARAMETERS: dict[str, tuple[int, _Function]] = {
    "leaky_relu": (1, _leaky_relu),
    "elu": (1, _elu),
    "celu": (1, lambda input, alpha: _elu(input, alpha, 1 / alpha)),
    "softplus": (1, _softplus),
    "hardtanh": (1, _hardtanh),
    "hardshrink": (1, lambda input, lambd: torch.where(input.abs() <= lambd, 0.0, input)),
    "softshrink": (1, _softshrink),
    "threshold": (1, _threshold),
    "_threshold": (1, _threshold),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), (1, _clamp)),
    "clamp_max": (1, torch.clamp_max),
    "full_like": (1, lambda input, fill_value: fill_value * 1),
    "addcmul": (3, lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2),
    "addcdiv": (3, lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2),
}
# These come first, if all those tensors are traced floats.
_WITH_FLOATS: dict[str, _Function] = {
    "clamp": _clamp_by_numbers,
    "clip": _clamp_by_numbers,
    "clamp_min": _clamp_by_numbers,
    "clamp_max": lambda input, max: _clamp_by_numbers(input, max=max),
}


class Substitutes(torch.overrides.TorchFunctionMode):
    def __init__(self, floats: Sequence[Tensor] = ()) -> None:
        """``floats`` stand for Python's, and so does whatever is computed from them alone."""
        super().__init__()
        self._floats = {id(each): each for each in floats}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = func.__name__, dict(kwargs or {})
        substitute = _ALWAYS.get(name)
        if name in _WITH_PARAMETERS:
            tensors, candidate = _WITH_PARAMETERS[name]
            if kinds := self._are_floats(*args[tensors:], *options.values()):
                substitute = _WITH_FLOATS.get(name, candidate) if all(kinds) else candidate
        if substitute is not None and not options.pop("inplace", False):
            return substitute(*args, **options)
        result = func(*args, **(kwargs or {}))
        if self._are_floats(*args, *options.values()) == {True}:
            self._floats[id(result)] = result
        return result

    def _are_floats(self, *values: object) -> set[bool]:
        return {id(value) in self._floats for value in values if isinstance(value, Tensor)}
