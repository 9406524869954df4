"""Decides how many of an MLP's projections are fused with its activation.

``layers`` lists the first projections, the gate's before the up's, and then the last one or None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fused_act.backends.problems import Tensors
from fused_act.internals.nn_modules import modules_are_watched, plain_linear_tensors
from fused_act.internals.peft import is_lora
from fused_act.nn.fp8_layers import fp8_weight, plain_fp8_weight, projection_of
from fused_act.nn.lora_layers import Terms, factors_of, is_opaque, take_apart, with_factors
from fused_act.ops.autocast import cast_for_matmul
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.checks import FLOAT_DTYPES, ORDINARY, any_dtensor, is_wrapper
from fused_act.ops.mlp.operands import Mlp, Projection, with_both_biases

# The fusion levels: the activation alone, with the first projections, and with the last one too.
# They speak of a LoRA layer's base. Its term is fused at each of them.
ALONE, FIRST, BOTH = range(3)
# The level; unless that is ALONE, the GEMMs' operands; the layers, with a base in the place of each
# LoRA layer that is taken apart; and None, or the term to add to each.
Choice = tuple[int, Any, Sequence[Any], Terms | None]


def fusion_level(layers: Sequence[Any], x: Any = None) -> Choice:
    """Returns what the layers allow now.

    Only a layer that is one plain GEMM is fused. Reading any other layer's weight would bypass
    quantisation or offloading, and a hook on a layer must still fire.
    """
    tensors, terms = plain_linear_tensors(layers, _transposed, plain_fp8_weight), None
    unfused = len(layers) - len(tensors) // 2
    if unfused and _has_lora_to_fuse(layers, unfused, x):
        layers, terms = take_apart(layers, x)
        tensors = plain_linear_tensors(layers, _transposed, plain_fp8_weight)
        unfused = len(layers) - len(tensors) // 2
    if unfused > 1 or len(layers) == 1:
        return ALONE, None, layers, terms
    operands = _operands(x, tensors, len(layers) == 3)
    if terms is not None and (
        (unfused and terms[-1] is not None)
        or any(is_opaque(tensor, x) for tensor in tensors if isinstance(tensor, Tensor))
        or not has_regular_weights(operands)
    ):
        return ALONE, None, layers, terms
    return FIRST if unfused else BOTH, operands, layers, terms


def is_plain(layer: Any) -> bool:
    """Whether its call is one GEMM, which may be fused."""
    return bool(plain_linear_tensors([layer], _transposed, plain_fp8_weight))


def _transposed(weight: Tensor) -> Tensor | None:
    """A Conv1D's weight in nn.Linear's shape. None if only that layer's own call can use it."""
    if weight.layout != torch.strided or is_opaque(weight, None):
        return None
    if not is_dynamo_compiling() and type(weight) in ORDINARY and weight.requires_grad:
        device = "cuda" if weight.is_cuda else "cpu"
        # Autocast's cache takes no view.
        if torch.is_autocast_enabled(device) and weight.is_leaf:
            (weight,) = cast_for_matmul([weight], device)
    return weight.t()


def _has_lora_to_fuse(layers: Sequence[Any], unfused: int, x: Any) -> bool:
    for layer in layers[-unfused:]:
        if layer is not None and is_lora(layer):
            takes_x = x is None or is_plain_float(x)
            return len(layers) > 1 and takes_x and not modules_are_watched()
    return False


def level_of_call(layers: Sequence[Any], x: Any, *callers: object) -> Choice:
    """As ``fusion_level``, except that a checkpoint's recomputation keeps its forward's choice."""
    level, operands, layers, terms = fusion_level(layers, x)
    bare = terms and with_factors(terms)
    earlier, layers, then = as_in_forward((level, layers, bare), *callers)
    if then is not bare:
        terms = then and with_factors(then, factors_of(then))
    if earlier not in (level, ALONE):
        fused = layers if earlier == BOTH else layers[:-1]
        tensors: list[Any] = []
        for layer in fused:
            weight = layer.weight if isinstance(layer, nn.Linear) else _transposed(layer.weight)
            tensors += fp8_weight(layer) or weight, layer.bias
        operands = _operands(x, tensors, len(layers) == 3)
    return earlier, operands, layers, terms


def _operands(x: Any, tensors: list[Any], paired: bool) -> Mlp[Tensor]:
    """``tensors`` has a weight and a bias for each layer that is fused."""
    return mlp_of(x, [*map(projection_of, tensors[::2], tensors[1::2], (x, x, x))], paired)


def mlp_of(x: Any, projections: list[Projection[Any]], paired: bool) -> Mlp[Any]:
    """They are in the order of ``layers``, and are ``paired`` if gate and up are apart."""
    gate, up, others = projections[0], projections[1] if paired else None, projections[1 + paired :]
    return with_both_biases(Mlp(x, gate, up, others[0] if others else None))


def has_regular_weights(mlp: Mlp[Any]) -> bool:
    """F.linear also takes a sparse weight or a vector, and a bias or a gate may broadcast."""
    if mlp.up is not None and (mlp.up.fp8 is None) != (mlp.gate.fp8 is None):
        return False
    weights: list[Any] = [each.weight for each in mlp.projections]
    return all(
        weight.layout == torch.strided
        and weight.ndim == 2
        and (each.bias is None or each.bias.shape == weight.shape[:1])
        for weight, each in zip(weights, mlp.projections)
    ) and (mlp.up is None or weights[1].shape == weights[0].shape)


def regular_level(layers: Sequence[Any]) -> int:
    """The level at which a call would run, once its weights' shapes are considered too."""
    level, operands, _, _ = fusion_level(layers)
    return level if level != ALONE and has_regular_weights(operands) else ALONE


def is_dense_float(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in FLOAT_DTYPES
        and x.layout == torch.strided
        and not x.is_nested
        and x.ndim > 0
        and (type(x) in ORDINARY or not is_wrapper(x) or any_dtensor([x]))
    )


def is_plain_float(x: Any) -> bool:
    return is_dense_float(x) and not is_wrapper(x)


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
