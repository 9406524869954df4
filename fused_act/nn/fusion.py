"""Decides how many of an MLP's projections are fused with its activation.

``layers`` lists the first projections, the gate's before the up's, and then the last one or None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends.problems import Tensors
from fused_act.internals.nn_modules import plain_linear_tensors
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.gemm.operands import MlpOperands

# The fusion levels: the activation alone, with the first projections, and with the last one too.
ALONE, FIRST, BOTH = range(3)


def fusion_level(layers: Sequence[Any], x: Any = None) -> tuple[int, Any]:
    """Returns the level that the layers allow now, and unless it is ALONE, the GEMMs' operands.

    Only a plain nn.Linear is fused. Reading any other layer's weight would bypass LoRA,
    quantisation or offloading, and a hook on a layer must still fire.
    """
    tensors = plain_linear_tensors(layers)
    unfused = len(layers) - len(tensors) // 2
    if unfused > 1 or len(layers) == 1:
        return ALONE, None
    return FIRST if unfused else BOTH, _operands(x, tensors, len(layers) == 3)


def level_of_call(layers: Sequence[Any], x: Any, *callers: object) -> tuple[int, Any]:
    """As ``fusion_level``, except that a checkpoint's recomputation keeps its forward's level."""
    level, operands = fusion_level(layers, x)
    if (earlier := as_in_forward(level, *callers)) in (level, ALONE):
        return earlier, operands
    fused = layers if earlier == BOTH else layers[:-1]
    tensors = [t for layer in fused for t in (layer.weight, layer.bias)]
    return earlier, _operands(x, tensors, len(layers) == 3)


def _operands(x: Any, tensors: list[Any], paired: bool) -> MlpOperands:
    """``tensors`` has a weight and a bias for each layer that is fused."""
    if not paired:
        return MlpOperands(x, tensors[0], tensors[1], None, None, *tensors[2:])
    operands = MlpOperands(x, *tensors)
    if operands.b_in is None and operands.b_up is not None:
        return operands._replace(b_in=torch.zeros_like(operands.b_up))
    if operands.b_up is None and operands.b_in is not None:
        return operands._replace(b_up=torch.zeros_like(operands.b_in))
    return operands


def has_regular_weights(operands: MlpOperands) -> bool:
    """F.linear also takes a sparse weight or a vector, and a bias or a gate may broadcast."""
    last = [] if operands.w_out is None else [(operands.w_out, operands.b_out)]
    return all(
        weight.layout == torch.strided
        and weight.ndim == 2
        and (bias is None or bias.shape == weight.shape[:1])
        for weight, bias in operands.projections + last
    ) and (operands.w_up is None or operands.w_up.shape == operands.w_in.shape)


def regular_level(layers: Sequence[Any]) -> int:
    """The level at which a call would run, once its weights' shapes are considered too."""
    level, operands = fusion_level(layers)
    return level if level != ALONE and has_regular_weights(operands) else ALONE


def layer_by_layer(
    inputs: Tensors,
    layers: Sequence[Any],
    activation: Callable[..., Tensor] | None,
    up_comes_first: bool = False,
) -> Tensor:
    """Runs the MLP at level ALONE. Without first projections, the inputs are projected already.

    The model's own order decides what its hooks see, and what LoRA's dropout draws.
    """
    *firsts, last = layers
    if firsts:
        order = -1 if up_comes_first else 1
        inputs = [layer(inputs[0]) for layer in firsts[::order]][::order]
    value = inputs[0] if activation is None else activation(*inputs)
    return value if last is None else last(value)
