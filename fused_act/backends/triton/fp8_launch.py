"""Binds a problem that rounds to FP8 to its kernel."""

import functools
import math

from fused_act.backends import tiling
from fused_act.backends.problems import (
    MIN_AMAX,
    Launcher,
    PointwiseProblem,
    QuantizeProblem,
    Role,
    Runner,
    Tensors,
    runner_for,
)
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.driver import Constant, Runtime
from fused_act.backends.triton.fp8 import quantize

# Two vectors a thread: with one, finding the tile and its scales makes narrow rows 6% slower.
_GROUPS_TILE = tiling.Bucket(2048, 128)
# A thread holds a vector of each chunk in registers while its row's maximum is found.
_MAX_CHUNKS = 8
_MAX_COLUMNS = 4096
_WARP_COLUMNS = 256


def prepare(fp8: QuantizeProblem) -> Runner:
    return runner_for(fp8.pointwise, functools.partial(_launcher, fp8))


def _whole_rows(width: int) -> tuple[tiling.Bucket, int, int]:
    """The tile, its columns and the chunks. Narrow rows take a warp each, and need no barrier."""
    needed = max(min(width, _WARP_COLUMNS), tiling.ceil_div(width, _MAX_CHUNKS))
    columns = min(tiling.next_power_of_two(needed), _MAX_COLUMNS)
    threads, chunks = max(128, columns // tiling.VECTOR), tiling.ceil_div(width, columns)
    size = tiling.Bucket(threads * tiling.VECTOR, threads)
    return size, columns, chunks if chunks <= _MAX_CHUNKS else 0


def _launcher(
    fp8: QuantizeProblem,
    problem: PointwiseProblem,
    inputs: Tensors,
    outputs: Tensors,
    aligned: bool,
) -> Launcher:
    width, by_row = problem.shape[-1], not fp8.group_size and not fp8.static
    operands, (q, scales) = inputs[: len(problem.input_roles)], outputs
    if by_row:
        size, columns, chunks = _whole_rows(width)
    else:
        size, chunks = _GROUPS_TILE, 1
        columns = max(tiling.tile_columns(width, size.elements), fp8.group_size or 1)
    tiles = tiling.tile_rows(problem, operands, [q], [Role()], size, columns)
    rows = math.prod(tiles.row_sizes)
    strides = () if fp8.static else scales.view(rows, -1).stride()
    padding = (rows, fp8.padded_rows) if fp8.padded_rows > rows else ()
    constants = chunks, fp8.group_size or columns, fp8.largest, MIN_AMAX, fp8.power_of_two
    arguments = (
        *launch.shared_arguments(problem, tiles, inputs, outputs, aligned),
        tuple(map(launch.offset, strides)),
        tuple(Runtime("i64", 1, row) for row in padding),
        Runtime("fp32", 1, 1.0),
        *map(Constant, constants),
    )
    grid = (1, *tiles.grid[1:]) if by_row else tiles.grid
    return driver.launcher(arguments, driver.Build(quantize, tiles.threads), grid, problem.device)
