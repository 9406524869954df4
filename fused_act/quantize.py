"""``fa.act_quant``: an activation that rounds straight to FP8."""

import torch
from torch import Tensor

from fused_act.names import DEFAULT_LAYOUT, Activation, keywords, resolve_with_layout
from fused_act.ops import quantize  # noqa: F401  (which registers the op)
from fused_act.ops.activation import call
from fused_act.ops.onnx import quantize as _exported  # noqa: F401  (and its ONNX form)


def act_quant(
    x: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation,
    layout: str = DEFAULT_LAYOUT,
    bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int | None = None,
    scale: Tensor | None = None,
    power_of_two: bool = False,
    column_major_scales: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns ``(q, scale)``, with ``activation(x, up) ≈ q * scale``. It has no derivative.

    Args:
        activation: An op, ``op.bind(...)``, a layer of ``fa.nn``, a name, or None for the identity.
        layout: How a packed x and its bias divide into gate and up.
        bias: Is added to a single or packed x first.
        row_scale: One value a row, which multiplies the activation.
        dtype: ``float8_e4m3fn``, ``float8_e5m2`` or ``float8_e4m3fnuz``.
        group_size: 32, 64 or 128 columns share a scale. With None, a row does.
        scale: A static scale to use instead, a tensor of one element. Larger values saturate.
        power_of_two: Rounds each scale up to a power of two.
        column_major_scales: Puts the scales of neighbouring rows side by side in memory.
    """
    if isinstance(scale, (int, float)):
        raise TypeError("act_quant: scale must be a tensor. Pass torch.tensor(scale).")
    bound, layout = resolve_with_layout("act_quant", activation, layout, up is None, stacklevel=2)
    options = keywords(bound, layout)
    options.update(dtype=dtype, group_size=group_size)
    options.update(power_of_two=power_of_two, column_major_scales=column_major_scales)
    result: tuple[Tensor, Tensor] = call("act_quant", x, up, bias, row_scale, scale, **options)
    return result
