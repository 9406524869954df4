"""From shapes and strides to a pointwise kernel's views, tile and grid, by fixed rules."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fused_act.backends.launches import Grid, Growing
from fused_act.backends.problems import VECTOR, PointwiseProblem, Role, Tensors

_SECTOR = 16  # the elements in the 32 bytes that memory moves at least
# Starts and strides up to this are constants of the kernel: broadcast, dense and interleaved.
COMPILED_IN = 2


class Bucket(NamedTuple):
    elements: int  # of a tile
    threads: int  # not warps, which are twice as wide on AMD


# Work that cannot fill the GPU ends sooner on more threads with less each: 8 bytes of 16-bit input.
_SMALL = Bucket(512, 128)
# One 16-byte vector for each thread and tensor reaches the bandwidth limit; more is no faster.
_MEDIUM = Bucket(1024, 128)
# But a lone 16-bit input needs two, to keep enough loads in flight during its arithmetic.
_DOUBLE = Bucket(2048, 128)
BUCKETS = (_SMALL, _MEDIUM, _DOUBLE)


class View(NamedTuple):
    """In elements. A packed tensor has two starts, gate's and up's."""

    starts: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    views: tuple[View, ...]  # the inputs', then the outputs'
    row_sizes: tuple[int, ...]  # empty when all elements form one row
    width: int
    rows: int
    columns: int
    threads: int
    interleaved: bool
    transposed: bool  # some tensor's memory runs down the tile's rows
    divisor: int  # of every start and stride that is not compiled in, if the columns' is not 0

    @property
    def sizes(self) -> tuple[int, ...]:
        """The row sizes and the width. The first of them holds all of the call's rows."""
        first, *others = *self.row_sizes, self.width
        return Growing(first), *others

    @property
    def grid(self) -> Grid:
        height = Growing(math.prod(self.row_sizes)) if self.row_sizes else 1
        return Grid(self.sizes[-1], height, self.columns, self.rows)


class Merged(NamedTuple):
    """A call's dimensions, joined where all tensors allow it. The last is a row."""

    sizes: list[int]
    views: list[View]
    transposed: bool


def in_memory_order(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> Merged:
    """Follows the first output's order in memory, and makes rows as long as it can."""
    views = _views(problem, inputs, outputs, [Role(role.packed) for role in problem.output_roles])
    order = _memory_order(views[len(inputs)], len(problem.shape))
    sizes, views = _merge_dimensions(problem.shape, views, order)
    return Merged(sizes, views, any(map(_is_transposed, views)))


def in_rows(
    problem: PointwiseProblem,
    inputs: Tensors,
    outputs: Tensors,
    roles: Sequence[Role],
    in_order: bool = True,
) -> Merged:
    """Keeps the rows as they are, for a kernel that reduces along or across them.

    Unless they must be ``in_order``, it takes them as the first input has them in memory.
    """
    views, dims = _views(problem, inputs, outputs, roles), len(problem.shape) - 1
    transposed = not in_order and _is_transposed(views[0])
    order = _memory_order(views[0], dims) if transposed else range(dims)
    row_sizes, merged = _merge_dimensions(problem.shape, views, order)
    steps = [view.strides[-1] if problem.shape[-1] > 1 else 1 for view in views]
    views = [View(view.starts, (*view.strides, step)) for view, step in zip(merged, steps)]
    return Merged([*row_sizes, problem.shape[-1]], views, transposed)


def tile(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> Tiling:
    sizes, _, transposed = merged = in_memory_order(problem, inputs, outputs)
    size = _bucket(math.prod(sizes), _bytes_read(problem, inputs))
    if len(sizes) == 1:
        return _tiling(merged, size, size.elements)
    if transposed:
        return _tiling(merged, size, min(32, next_power_of_two(sizes[-1])))
    return _tiling(merged, size, tile_columns(sizes[-1], size.elements))


def tile_rows(rows: Merged, size: Bucket, columns: int) -> Tiling:
    if rows.transposed:
        size = Bucket(_SECTOR * columns, min(256, max(size.threads, columns)))
    return _tiling(rows, size, columns)


def _memory_order(view: View, dims: int) -> list[int]:
    return sorted(range(dims), key=lambda dim: -view.strides[dim])


def _is_transposed(view: View) -> bool:
    return view.strides[-1] > 2 and 1 in view.strides[:-1]


def _tiling(merged: Merged, size: Bucket, columns: int) -> Tiling:
    sizes, views, transposed = merged
    pairs = [view for view in views if len(view.starts) == 2]
    offsets = [n for view in views if view.strides[-1] for n in (*view.starts, *view.strides)]
    return Tiling(
        tuple(views),
        tuple(sizes[:-1]),
        sizes[-1],
        size.elements // columns,
        columns,
        size.threads,
        bool(pairs) and all(v.starts == (0, 1) and v.strides[-1] == 2 for v in pairs),
        transposed,
        math.gcd(VECTOR, *(n for n in offsets if n > COMPILED_IN)),
    )


def _views(
    problem: PointwiseProblem, inputs: Tensors, outputs: Tensors, roles: Sequence[Role]
) -> list[View]:
    views = []
    for tensor, role in zip((*inputs, *outputs), (*problem.input_roles, *roles), strict=True):
        parts = problem.parts(tensor, role)
        starts = tuple(int(part.storage_offset() - tensor.storage_offset()) for part in parts)
        views.append(View(starts, parts[0].expand(problem.shape).stride()))
    return views


def _merge_dimensions(
    shape: torch.Size, views: list[View], order: Iterable[int]
) -> tuple[list[int], list[View]]:
    """Takes those dimensions in that order, and joins the neighbours that all views can."""
    sizes: list[int] = []
    strides: list[list[int]] = []  # for each merged dimension, every view's
    for dim in (dim for dim in order if shape[dim] != 1):
        steps = [view.strides[dim] for view in views]
        if sizes and strides[-1] == [step * shape[dim] for step in steps]:
            sizes[-1] *= shape[dim]
            strides[-1] = steps
        else:
            sizes.append(shape[dim])
            strides.append(steps)
    if not sizes:
        sizes, strides = [1], [[1] * len(views)]
    return sizes, [View(view.starts, own) for view, own in zip(views, zip(*strides))]


def _bytes_read(problem: PointwiseProblem, inputs: Tensors) -> int:
    streamed = [pair for pair in zip(inputs, problem.input_roles) if not pair[1].one_per]
    return sum(tensor.element_size() * (1 + role.packed) for tensor, role in streamed)


def _bucket(total: int, bytes_read: int) -> Bucket:
    """The C++ registry shares a kernel between totals that round up to the same power of two."""
    if total <= 2**18:
        return _SMALL
    return _DOUBLE if total > 2**21 and bytes_read <= 2 else _MEDIUM


def tile_columns(width: int, elements: int) -> int:
    """The widest tile that leaves at most a sixteenth of its lanes idle past the end of a row."""
    columns = min(elements, next_power_of_two(width))
    while columns > 64 and -width % columns > width / 16:
        columns //= 2
    return columns


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
