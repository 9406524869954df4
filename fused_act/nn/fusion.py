"""An activation between a model's projections, fused with as many of them as is safe."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear

from fused_act.backends.problems import Tensors
from fused_act.functional import linear_act, linear_is_watched, mlp
from fused_act.internals.pytorch import (
    aten_linear,
    has_function_mode,
    has_global_hooks,
    is_untouched,
    saved_tensors_are_hooked,
)
from fused_act.ops.definition import Bound
from fused_act.ops.gemm import eager

# The depths of fusion: the activation alone, with the first projection, and with both.
ALONE, FIRST, BOTH = range(3)
_TORCH_SOURCES = os.path.dirname(torch.__file__) + os.sep


def _is_torchs(function: Any) -> bool:
    """By its file, since an override may be older than this module, and may copy the name."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH_SOURCES)


_CALL, _FORWARD = (f if _is_torchs(f) else None for f in (Linear.__call__, Linear.forward))


def modules_are_watched() -> bool:
    """Whether anything would miss a call of a child, or of a function in its forward."""
    return has_global_hooks() or has_function_mode() or not _is_torchs(nn.Module.__call__)


def linears_are_watched() -> bool:
    """Whether a call of any nn.Linear does more than F.linear's own work."""
    is_stock = _is_torchs(Linear.__call__) and _is_torchs(Linear.forward)
    return not is_stock or linear_is_watched() or has_global_hooks()


def depth_of(firsts: list[Any], last: Any) -> int:
    """Reading any other layer's weight would bypass LoRA, quantisation, offloading or a hook."""
    if linears_are_watched():
        return ALONE
    if not firsts or not all(map(_is_plain, firsts)):
        return ALONE
    if _width(firsts[0]) != _width(firsts[-1]):  # a gate may broadcast
        return ALONE
    return BOTH if _is_plain(last) else FIRST


def _is_plain(layer: Any) -> bool:
    """F.linear also takes a sparse weight, a vector for it, and a bias that broadcasts."""
    if type(layer) is not Linear or not is_untouched(layer):
        return False
    weight, bias = layer.weight, layer.bias
    if not isinstance(weight, Tensor):  # as when torch.fx traces
        return True
    is_matrix = weight.layout == torch.strided and weight.ndim == 2
    return is_matrix and (bias is None or bias.shape == weight.shape[:1])


def _width(layer: Linear) -> int:
    """Pruning may leave ``out_features`` behind."""
    return layer.weight.shape[0] if isinstance(layer.weight, Tensor) else layer.out_features


def eager_mlp(
    module: nn.Module, x: Any, names: Sequence[str], bound: Bound, layout: str, recompute: bool
) -> Tensor | None:
    """What ``with_products`` gives at depth ``BOTH``, if the call is of the commonest kind.

    ``names`` are those of the children, ending in the last projection. They are read from their
    dictionaries, since nn.Module's attributes cost a one-token call all that fusion saves it.
    """
    if (
        is_dynamo_compiling()
        or Linear.forward is not _FORWARD
        or Linear.__call__ is not _CALL
        or F.linear is not aten_linear
        or has_global_hooks()
        or saved_tensors_are_hooked()  # as in a checkpoint, where the caller must note its choice
    ):
        return None
    children = module._modules
    found: list[Any] = []
    for name in names:
        layer = children.get(name)
        if type(layer) is not Linear or not is_untouched(layer):
            return None
        state = layer.__dict__
        if "weight" in state or "bias" in state:
            return None
        own = state["_parameters"]
        try:
            found += own["weight"], own["bias"]
        except KeyError:  # it is a buffer
            return None
    if len(found) == 4:
        tensors = x, found[0], found[2], found[1], found[3], None, None
    else:
        tensors = x, found[0], found[4], found[1], found[5], found[2], found[3]
    return eager.run(tensors, bound, layout, recompute)


def with_products(
    x: Tensor,
    firsts: list[Any],
    last: Any,
    depth: int,
    bound: Bound | None,
    layout: str,
    recompute: bool,
) -> Tensor:
    """``last(bound(*firsts(x)))``, where ``last`` may be None. Only ``BOTH`` can recompute."""
    weight, bias = [layer.weight for layer in firsts], [layer.bias for layer in firsts]
    if len(firsts) == 1:
        weight, bias = weight[0], bias[0]
    options: dict[str, Any] = {"activation": bound, "layout": layout}
    if depth == BOTH:
        return mlp(x, weight, last.weight, bias, last.bias, recompute=recompute, **options)
    value = linear_act(x, weight, bias, **options)
    return value if last is None else last(value)


def one_by_one(
    inputs: Tensors, firsts: list[Any], last: Any, function: Any, up_comes_first: bool = False
) -> Tensor:
    """Without ``firsts``, the inputs are projected already. A ``function`` of None is the identity.

    The model's own order decides what its hooks see, and what LoRA's dropout draws.
    """
    if firsts:
        order = -1 if up_comes_first else 1
        inputs = [layer(inputs[0]) for layer in firsts[::order]][::order]
    value = inputs[0] if function is None else function(*inputs)
    return value if last is None else last(value)
