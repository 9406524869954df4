"""A checkpoint's recomputation must save the tensors that its forward saved.

Whether a call is fused depends on hooks and modes, which may come or go between the two.
"""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from fused_act.internals import pytorch
from fused_act.ops.checks import is_wrapper

_Choice = TypeVar("_Choice")
_Key = tuple[int, ...]
# For each checkpoint, the choices of its forward, and for each recomputation, those still to come.
_made = weakref.WeakKeyDictionary[object, dict[_Key, list[Any]]]()
_to_come = weakref.WeakKeyDictionary[object, dict[_Key, Iterator[Any]]]()


def as_in_forward(choice: _Choice, *choosers: object) -> _Choice:
    """Returns the choice. In a recomputation, returns the forward's choice at the same call."""
    if is_dynamo_compiling() or (found := pytorch.current_checkpoint()) is None:
        return choice
    (region, recomputation), key = found, tuple(map(id, choosers))
    made = _made.setdefault(region, collections.defaultdict(list))[key]
    if recomputation is None:
        made.append(choice)
        return choice
    earlier: _Choice = next(
        _to_come.setdefault(recomputation, {}).setdefault(key, iter(made)), choice
    )
    return earlier


def recomputed(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """What ``recompute=True`` means where the GEMM ops cannot be used.

    Only the checkpoint may hold the tensors, or saved-tensor hooks could not move or release them.
    """
    # torch.func's transforms refuse a checkpoint's hooks.
    exempt = not is_dynamo_compiling() and (
        torch.is_inference_mode_enabled() or pytorch.transforms_active()
    )
    if exempt or not torch.is_grad_enabled():
        return function(*tensors)
    # As in F.linear, a view keeps the memory if something assigns to .data.
    x, *weights = (each[...] if _has_views(each) else each for each in tensors)
    held = [None if _has_views(each) else each for each in weights]  # no hook could move these

    def with_held(x: Tensor, *views: Tensor | None) -> Tensor:
        return function(x, *(own if view is None else view for view, own in zip(views, held)))

    views = [each if own is None else None for each, own in zip(weights, held)]
    result: Tensor = checkpoint(with_held, x, *views, use_reentrant=False)
    return result


def _has_views(tensor: object) -> TypeGuard[Tensor]:
    if not isinstance(tensor, Tensor) or is_wrapper(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested
