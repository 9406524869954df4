"""Reads the quantised linear layers that ``fa.patch`` has taken, as ``QuantizedWeight``s."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.internals import nn_modules, quantizers
from fused_act.ops.mlp.operands import BlockScale, Projection
from fused_act.ops.mlp.quantized_weight import QuantizedWeight, check_quantized

# Where a patched module keeps what replaces its forward. Pickles hold this attribute.
PLAN = "_fused_act_plan"


@dataclass(frozen=True)
class PatchedLinear:
    base: type[nn.Module]
    original: Callable[..., object]
    read: quantizers.Reader

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle keeps only the request, and its layer is recognised anew."""
        return dict, ({"recompute": False},)


def is_taken(layer: object) -> bool:
    return isinstance(layer, nn.Module) and isinstance(layer.__dict__.get(PLAN), PatchedLinear)


def fp8_weight(layer: nn.Module) -> QuantizedWeight | None:
    """That by which its class's forward would multiply now. None if that would be the stock one."""
    plan = layer.__dict__.get(PLAN)
    if not isinstance(plan, PatchedLinear) or plan.base.forward is not plan.original:
        return None
    return frozen(plan.read(layer))


def plain_fp8_weight(layer: Any) -> QuantizedWeight | None:
    """The same, if a call of the layer would do no more than that."""
    if not is_taken(layer) or type(layer).__base__ is not layer.__dict__[PLAN].base:
        return None
    is_untouched = nn_modules.is_untouched(layer, quantizers.has_rounding_forward(layer))
    return fp8_weight(layer) if is_untouched else None


def frozen(found: quantizers.Found) -> QuantizedWeight | None:
    """transformers' FP8 parameters require grad, though its own layers give them none."""
    if isinstance(found, str) and found == quantizers.WIDENED:
        raise TypeError(
            "A patched layer's FP8 weights have been cast, and its own forward would ignore their "
            "scales. Do not use model.to(dtype) or FSDP's param_dtype on FP8 layers. If they hold "
            "the dequantised values, call fa.patch again."
        )
    if isinstance(found, str):
        return None
    data, scale, block = found
    if torch.is_grad_enabled() and (data.requires_grad or scale.requires_grad):
        data, scale = data.detach(), scale.detach()
    return QuantizedWeight(data, scale, block)


def why_unreadable(found: quantizers.Found) -> str | None:
    if isinstance(found, str):
        return found
    try:
        check_quantized("", "its weight", *found)
    except (TypeError, ValueError) as error:
        return str(error).removeprefix(": ").partition(". ")[0].removesuffix(".")
    return None


def projection_of(weight: Any, bias: Tensor | None, x: Any) -> Projection[Tensor]:
    if type(weight) is not QuantizedWeight:
        return Projection(weight, bias)
    # Such a layer has no dtype of its own, and its bias may have been made in another.
    if bias is not None and isinstance(x, Tensor) and bias.dtype != x.dtype:
        bias = bias.to(x.dtype)
    return Projection(weight.data, bias, None, None, BlockScale(weight.scale, weight.block))
