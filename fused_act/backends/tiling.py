"""From shapes and strides to an elementwise kernel's views, tile and grid. A rule, not tuning."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fused_act.backends.job import Job, Tensors, split

# 16 bytes of the narrowest dtype.
VECTOR = 8
MAX_GRID_HEIGHT = 65535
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
    divisor: int  # of every start and stride that is not compiled in

    @property
    def grid(self) -> tuple[int, int, int]:
        row_tiles = ceil_div(math.prod(self.row_sizes), self.rows)
        depth = ceil_div(row_tiles, MAX_GRID_HEIGHT)
        return ceil_div(self.width, self.columns), ceil_div(row_tiles, depth), depth


def tile(job: Job, inputs: Tensors, outputs: Tensors) -> Tiling:
    packed = [job.layout is not None, *[False] * (len(inputs) - 1)]
    packed += [job.packs_output, *[False] * (len(outputs) - 1)]
    views = [_view(job, *pair) for pair in zip((*inputs, *outputs), packed, strict=True)]
    sizes, views = _merge_dimensions(job.shape, views, leader=views[len(inputs)])
    *row_sizes, width = sizes

    pairs = [view for view in views if len(view.starts) == 2]
    interleaved = bool(pairs) and all(v.starts == (0, 1) and v.strides[-1] == 2 for v in pairs)
    transposed = any(view.strides[-1] > 2 and 1 in view.strides[:-1] for view in views)
    offsets = [n for view in views for n in (*view.starts, *view.strides) if n > COMPILED_IN]
    divisor = math.gcd(VECTOR, *offsets)
    elements, threads = _bucket(math.prod(sizes), sum(map(_bytes_read, inputs, views)))
    if not row_sizes:
        columns = elements
    elif transposed:
        columns = min(32, next_power_of_two(width))
    else:
        columns = _tile_columns(width, elements)
    rows = elements // columns
    return Tiling(
        tuple(views),
        tuple(row_sizes),
        width,
        rows,
        columns,
        threads,
        interleaved,
        transposed,
        divisor,
    )


def _view(job: Job, tensor: torch.Tensor, packed: bool) -> View:
    parts = split(tensor, job.layout) if job.layout and packed else (tensor,)
    starts = tuple(int(part.storage_offset() - tensor.storage_offset()) for part in parts)
    return View(starts, parts[0].expand(job.shape).stride())


def _merge_dimensions(
    shape: torch.Size, views: list[View], leader: View
) -> tuple[list[int], list[View]]:
    """Orders dimensions as the leader has them in memory, and joins those that all views can."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    sizes: list[int] = []
    strides: list[list[int]] = []  # for each merged dimension, every view's
    for dim in sorted(dims, key=lambda dim: -leader.strides[dim]):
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


def _bytes_read(tensor: torch.Tensor, view: View) -> int:
    return tensor.element_size() * len(view.starts)


def _bucket(total: int, bytes_read: int) -> Bucket:
    """The C++ registry shares a kernel between totals that round up to the same power of two."""
    if total <= 2**18:
        return _SMALL
    return _DOUBLE if total > 2**21 and bytes_read <= 2 else _MEDIUM


def _tile_columns(width: int, elements: int) -> int:
    """The widest tile that leaves at most a sixteenth of its lanes idle past the end of a row."""
    columns = min(elements, next_power_of_two(width))
    while columns > 64 and -width % columns > width / 16:
        columns //= 2
    return columns


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
