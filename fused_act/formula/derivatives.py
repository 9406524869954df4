"""Functions that PyTorch does not differentiate, with their derivatives.

Left as they are, a Bessel function's share of a gradient would be zero without any error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, special

_Function = Callable[..., Tensor]
_TRANSFORMS = torch.DispatchKey.FuncTorchDynamicLayerFrontMode


def _with_slope(function: _Function, slope: Callable[[Tensor], Tensor]) -> _Function:
    """``slope`` is the derivative by the first operand. That by any other is zero."""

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
        # Inside an op's kernel torch.func is switched off, and a Function needs it.
        with torch._C._SetExcludeDispatchKeyGuard(_TRANSFORMS, False):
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
