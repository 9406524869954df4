"""One group's part of an operand of a grouped GEMM, as a view that the dense code can use.

TMA clips a box only at the edge of its tensor. So a matrix of sorted rows is declared as a window
of 2³⁰ rows, with two more dimensions that slide it until its edge is the group's end. Their strides
add 2⁶⁴ to the address, which wraps around. Triton's ragged tensor descriptors work in the same way.
"""

from typing import Any, NamedTuple

from cutlass import Int64, cute

from fused_act.backends.cute.gemm.declaration import Grouping

_WINDOW = 2**30
_UNBOUNDED = 2**31 - 1


class Group(NamedTuple):
    """An expert's rows, or one raster group of them."""

    expert: Any
    start: Any
    size: Any
    first_tile: Any  # among those of all groups along M


def windowed(grouping: Grouping, width: Any, stride: Any, vector: int) -> Any:
    """Runs on the host, and gives the layout of a matrix whose sorted rows have that width."""
    order = 1 if grouping == "rows" else -1
    back = cute.assume(Int64(2**64 // _WINDOW) - stride, vector)
    shape, strides = (_WINDOW, width)[::order], (stride, 1)[::order]
    return cute.make_layout((*shape, _UNBOUNDED, _UNBOUNDED), stride=(*strides, back, stride))


def part_of(grouping: Grouping | None, tensor: Any, group: Any) -> Any:
    if grouping is None:
        return tensor
    if grouping == "stacked":
        return tensor[(*[None] * (cute.rank(tensor) - 1), group.expert)]
    if grouping == "tiles":
        return cute.domain_offset((0, group.start), tensor)
    window, skipped = tensor[None, None, _WINDOW, group.start + group.size], _WINDOW - group.size
    return cute.domain_offset((skipped, 0) if grouping == "rows" else (0, skipped), window)


def part_of_map(grouping: Grouping | None, tensor_map: Any, group: Any) -> Any:
    atom, coordinates = tensor_map
    return atom, part_of(grouping, coordinates, group)


def moved(tensor: Any, offset: Any, shape: Any) -> Any:
    """The part of that shape, of a tensor that is read or written without TMA."""
    layout = cute.make_layout(shape, stride=tensor.stride)
    return cute.make_tensor(cute.domain_offset(offset, tensor).iterator, layout)
