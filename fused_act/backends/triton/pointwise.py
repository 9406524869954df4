"""The pointwise kernel: every op, forward and backward, in every layout.

It is launched from Python, or by the C++ registry from an ``Entry``.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fused_act.backends import tiling
from fused_act.backends.problems import (
    Launcher,
    PointwiseProblem,
    Runner,
    Tensors,
    is_aligned,
    runner_for,
)
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.access import load, locate, row_program, store

# mypy: disable-error-code="no-untyped-def"


@triton.jit(repr=launch.named_after_math())
def pointwise(
    inputs,
    outputs,
    input_views,
    output_views,
    scalars,
    row_sizes,
    width,
    MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """Each program maps a tile of ROWS × COLUMNS elements through ``MATH(operands, scalars)``."""
    tile = locate(row_program(), tl.program_id(0), row_sizes, width, ROWS, COLUMNS)
    row_indices, row_mask, first_column, columns = tile
    # A mask that may end inside a vector makes every access scalar, so keep it to the last tile.
    whole_tile = (row_indices, row_mask, first_column, COLUMNS)

    if RAGGED and columns == COLUMNS:
        operands = load(inputs, input_views, whole_tile, COLUMNS, INTERLEAVED)
    else:
        operands = load(inputs, input_views, tile, COLUMNS, INTERLEAVED)

    # ptxas delays a load until its use to save registers, so a thread would wait for memory once
    # for each input. The barrier keeps loads above it; the return, never taken, keeps math below.
    tl.debug_barrier()
    if tl.program_id(0) >= tl.num_programs(0):
        return
    results = MATH(operands, scalars)

    if RAGGED and columns == COLUMNS:
        store(outputs, output_views, whole_tile, results, COLUMNS, INTERLEAVED)
    else:
        store(outputs, output_views, tile, results, COLUMNS, INTERLEAVED)


def prepare(problem: PointwiseProblem) -> Runner:
    return runner_for(problem, _launcher)


def _launcher(
    problem: PointwiseProblem, inputs: Tensors, outputs: Tensors, aligned: bool
) -> Launcher:
    tiles = tiling.tile(problem, inputs, outputs)
    arguments, build = specialize(problem, tiles, inputs, outputs, aligned)
    return driver.launcher(arguments, build, tiles.grid, problem.device)


def specialize(
    problem: PointwiseProblem,
    tiles: tiling.Tiling,
    inputs: Tensors,
    outputs: Tensors,
    aligned: bool,
) -> tuple[tuple[Any, ...], driver.Build]:
    ragged = aligned and not tiles.row_sizes and tiles.width % tiles.divisor != 0
    shared = launch.shared_arguments(problem, tiles, inputs, outputs, aligned)
    return (*shared, driver.Constant(ragged)), driver.Build(pointwise, tiles.threads)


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
    arguments, build = specialize(problem, tiles, inputs, outputs, aligned)
    kernel = driver.raw_kernel(arguments, build, problem.device)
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
