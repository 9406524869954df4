"""How many of an MLP's projections are fused with its activation, and the call at each level."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear

from fused_act.backends.problems import Tensors
from fused_act.internals.pytorch import is_untouched, linear_layers_are_watched, weight_and_bias
from fused_act.ops.definition import Bound
from fused_act.ops.gemm.dispatch import run_fused, run_unfused
from fused_act.ops.gemm.operands import MlpOperands

# The fusion levels: the activation alone, with the first projections, and with the last one too.
ALONE, FIRST, BOTH = range(3)


class Decision(NamedTuple):
    level: int
    # Why the level is no higher. It is a template, whose fields describe the layer in the way.
    reason: str | None = None
    layer: Any = None


_ALL_FUSED = Decision(BOTH)


def fusion_level(firsts: Sequence[Any], last: Any) -> Decision:
    """Decides from the layers as they are now. ``firsts`` holds the gate's and then the up's.

    Only a plain nn.Linear is fused. Reading any other layer's weight would bypass LoRA,
    quantisation or offloading, and a hook on a layer must still fire.
    """
    if not firsts:
        return Decision(ALONE)
    if linear_layers_are_watched():
        return Decision(ALONE, "nn.Linear.forward or F.linear is overridden")
    level, gate_shape = ALONE, None
    for position, layer in enumerate((*firsts, last)):
        if position == len(firsts):
            level, gate_shape = FIRST, None
        if type(layer) is not Linear:
            return Decision(level, None if layer is None else "{name} is a {kind}", layer)
        if not is_untouched(layer):
            return Decision(level, "{name} has a hook", layer)
        weight, bias = weight_and_bias(layer)
        shape = weight.shape
        # F.linear also takes a sparse weight or a vector, and a bias or a gate may broadcast.
        is_matrix = weight.layout == torch.strided and len(shape) == 2
        if not is_matrix or (gate_shape or shape) != shape or (bias is not None and bias.shape != shape[:1]):
            return Decision(level, "{name} is sparse or broadcasts", layer)
        gate_shape = shape
    return _ALL_FUSED


def with_gemms(
    x: Tensor,
    firsts: Sequence[Any],
    last: Any,
    level: int,
    bound: Bound | None,
    layout: str,
    recompute: bool,
) -> Tensor:
    """Runs the MLP at level FIRST or BOTH. ``last`` may be None. Only BOTH can recompute."""
    w_in, b_in = weight_and_bias(firsts[0])
    w_up, b_up = weight_and_bias(firsts[1]) if len(firsts) == 2 else (None, None)
    w_out, b_out = weight_and_bias(last) if level == BOTH else (None, None)
    if w_up is not None and (b_in is None) != (b_up is None):
        b_in, b_up = (torch.zeros_like(b_up), b_up) if b_in is None else (b_in, torch.zeros_like(b_in))
    operands = MlpOperands(x, w_in, w_out, b_in, b_out, w_up, b_up)
    recompute = recompute and level == BOTH
    if bound is None:
        value = run_unfused(operands, None, layout, recompute)
    else:
        value = run_fused(operands, bound, layout, recompute)
    return value if level == BOTH or last is None else last(value)


def layer_by_layer(
    inputs: Tensors,
    firsts: Sequence[Any],
    last: Any,
    activation: Callable[..., Tensor] | None,
    up_comes_first: bool = False,
) -> Tensor:
    """Runs the MLP at level ALONE. Without ``firsts``, the inputs are projected already.

    The model's own order decides what its hooks see, and what LoRA's dropout draws.
    """
    if firsts:
        order = -1 if up_comes_first else 1
        inputs = [layer(inputs[0]) for layer in firsts[::order]][::order]
    value = inputs[0] if activation is None else activation(*inputs)
    return value if last is None else last(value)
