"""``act_quant`` as plain PyTorch code. ONNX has FP8 from opset 19."""

import math
from typing import Any

import torch
from torch import Tensor

from fused_act.backends.problems import FP8_DTYPES, MIN_AMAX
from fused_act.integrations.onnx.plain_pointwise import cast
from fused_act.internals.pytorch import is_tracing
from fused_act.ops.plans import Options
from fused_act.ops.quantize import decode_activation


def plain(tensors: Any, options: Options) -> list[Tensor]:
    x, up, bias, row_scale, scale, *learnable = tensors
    if is_tracing():
        raise NotImplementedError(
            "act_quant: the TorchScript exporter cannot cast to FP8. Export with dynamo=True."
        )
    activation = decode_activation(options, learnable)
    # Widened, so that the value is rounded only once.
    inputs = [
        cast(t, torch.promote_types(t.dtype, torch.float32)) for t in (x, up) if t is not None
    ]
    value = activation.op(*inputs, bias=bias, row_scale=row_scale, **activation.options)
    value, dtype = cast(value, torch.float32), options.get("dtype") or FP8_DTYPES[0]
    largest = torch.finfo(dtype).max
    if scale is not None:
        scale = scale.to(value.device, torch.float32, copy=True)
        scaled = value * scale.reshape(()).reciprocal()
    else:
        groups = value.reshape(*value.shape[:-1], -1, options.get("group_size") or value.shape[-1])
        scale = groups.abs().amax(groups.ndim - 1).clamp(min=MIN_AMAX) / largest
        if options.get("power_of_two"):
            nearest = torch.pow(2.0, torch.round(scale.log() / math.log(2)))
            scale = torch.where(nearest < scale, 2 * nearest, nearest)
        scaled = (groups * scale.unsqueeze(-1).reciprocal()).reshape(value.shape)
    return [scaled.clamp(-largest, largest).to(dtype), scale]
