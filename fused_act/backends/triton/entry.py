"""Describes a compiled elementwise kernel to the C++ registry, which launches it without Python."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fused_act.backends import tiling
from fused_act.backends.problems import PointwiseProblem, Tensors, is_aligned
from fused_act.backends.triton import driver, launch


class Extent(NamedTuple):
    """``fixed + per_row * rows``. An entry serves other numbers of rows than it was made for."""

    fixed: int
    per_row: int = 0


class Entry(NamedTuple):
    kernel: driver.RawKernel
    inputs: Sequence[int]  # the position of each among the call's tensors
    outputs: Sequence[tuple[torch.dtype, Sequence[int], Sequence[int]]]  # a row's sizes and strides
    parameters: Sequence[Extent]  # those after the pointers, each in 64 bits
    # The grid, as `Tiling.grid` has it.
    width: Extent
    height: Extent
    tile_width: int
    tile_height: int
    max_grid_height: int


def describe(
    problem: PointwiseProblem,
    inputs: Tensors,
    outputs: Tensors,
    positions: Sequence[int],
    row_dims: int,
) -> Entry | None:
    """The first ``row_dims`` dimensions are the rows, which are outermost in every tensor."""
    aligned = all(map(is_aligned, (*inputs, *outputs)))
    tiles = tiling.tile(problem, inputs, outputs)
    kernel = driver.raw_kernel(
        *launch.specialize(problem, tiles, inputs, outputs, aligned), problem.device
    )
    if kernel is None:
        return None

    def growing(size: int) -> Extent:
        return Extent(0, size // math.prod(problem.shape[:row_dims]))

    # The kernel's last arguments are its sizes, of which the first holds all of the rows.
    sizes = (*tiles.row_sizes, tiles.width)
    extents = [growing(sizes[0]), *map(Extent, sizes[1:])]
    parameters, hidden = [*map(Extent, kernel.words)], len(driver.HIDDEN_WORDS)
    parameters[-len(sizes) - hidden : -hidden] = extents
    return Entry(
        kernel,
        positions,
        [(t.dtype, t.shape[row_dims:], t.stride()[row_dims:]) for t in outputs],
        parameters,
        extents[-1],
        growing(math.prod(tiles.row_sizes)) if tiles.row_sizes else Extent(1),
        tiles.columns,
        tiles.rows,
        tiling.MAX_GRID_HEIGHT,
    )
