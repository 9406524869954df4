"""Tells which of a projection's columns a view holds, from its strides and not its spelling."""

import operator
from collections.abc import Callable

from torch import SymInt, Tensor
from torch.multiprocessing.reductions import StorageWeakRef

WHOLE, FIRST_HALF, SECOND_HALF, EVEN, ODD, OTHER, NO_COLUMNS = range(7)
# The layout in which the gate and the up have those columns.
LAYOUT_OF: dict[tuple[int, ...], str] = {
    (FIRST_HALF, SECOND_HALF): "gate_up",
    (SECOND_HALF, FIRST_HALF): "up_gate",
    (EVEN, ODD): "interleaved",
}
Size = int | SymInt
_Equal = Callable[[Size, Size], bool]


def memory_of(tensor: Tensor) -> StorageWeakRef:
    """Equal for a tensor and its views, even if they are fake."""
    return StorageWeakRef(tensor.untyped_storage())


def columns_of(view: Tensor, whole: Tensor, equal: _Equal = operator.eq) -> int:
    """NO_COLUMNS unless it is a view with all rows in order. ``equal`` compares two sizes."""
    if view.dtype != whole.dtype or memory_of(view) != memory_of(whole) or not view.ndim:
        return NO_COLUMNS
    if not equal(whole.stride(-1), 1) or not all(_has_rows(t, whole, equal) for t in (whole, view)):
        return NO_COLUMNS
    start, step = view.storage_offset() - whole.storage_offset(), view.stride(-1)
    count, width = view.shape[-1], whole.shape[-1]
    if equal(count, width) and equal(step, 1):
        return WHOLE
    choices = {FIRST_HALF: (0, 1), SECOND_HALF: (count, 1), EVEN: (0, 2), ODD: (1, 2)}
    found = (key for key, (at, by) in choices.items() if equal(step, by) and equal(start, at))
    columns = next(found, OTHER)
    return columns if columns != OTHER and equal(2 * count, width) else OTHER


def _has_rows(view: Tensor, whole: Tensor, equal: _Equal) -> bool:
    span = whole.shape[-1]
    for size, stride in reversed(list(zip(view.shape[:-1], view.stride()))):
        if not equal(size, 1) and not equal(stride, span):
            return False
        span = span * size
    return equal(span, whole.numel())
