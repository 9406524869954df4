"""The one elementwise kernel: every op, forward and backward, in every layout."""

import triton
import triton.language as tl

from fused_act.backends.triton.access import load, locate, named_after_math, row_program, store

# mypy: disable-error-code="no-untyped-def"


@triton.jit(repr=named_after_math())
def elementwise(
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
        operands = load(inputs, input_views, whole_tile, ROWS, COLUMNS, INTERLEAVED)
    else:
        operands = load(inputs, input_views, tile, ROWS, COLUMNS, INTERLEAVED)

    # ptxas delays a load until its use to save registers, so a thread would wait for memory once
    # for each input. The barrier keeps loads above it; the return, never taken, keeps math below.
    tl.debug_barrier()
    if tl.program_id(0) >= tl.num_programs(0):
        return
    results = MATH(operands, scalars)

    if RAGGED and columns == COLUMNS:
        store(outputs, output_views, whole_tile, results, ROWS, COLUMNS, INTERLEAVED)
    else:
        store(outputs, output_views, tile, results, ROWS, COLUMNS, INTERLEAVED)
