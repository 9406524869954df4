"""The pointwise kernel: every op, forward and backward, in every layout."""

from functools import partial

import triton
import triton.language as tl

from fused_act.backends import tiling
from fused_act.backends.launches import Recipe, in_order
from fused_act.backends.problems import PointwiseProblem, Runner, Tensors, all_aligned, runner_for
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
    return runner_for(partial(recipe, problem), problem.device)


def recipe(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> Recipe:
    tiles = tiling.tile(problem, inputs, outputs)
    ragged = all_aligned(inputs, outputs) and not tiles.row_sizes and tiles.width % tiles.divisor
    shared = launch.shared_arguments(problem, tiles, inputs, outputs)
    kernel = (*shared, driver.Constant(bool(ragged))), driver.Build(pointwise, tiles.threads)
    return Recipe([driver.step(*kernel, tiles.grid, problem.device, *in_order(inputs, outputs))])
