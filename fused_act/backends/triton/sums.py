"""The backward kernel's form that also sums the gradients of a bias and of the rows' scales.

Each program writes its own partial sums, so no bit depends on the order in which programs run.
"""

import triton
import triton.language as tl

from fused_act.backends.triton.access import (
    load,
    locate,
    named_after_math,
    row_program,
    store,
    within_width,
)

# mypy: disable-error-code="no-untyped-def"


@triton.jit(repr=named_after_math("_sums"))
def with_sums(
    inputs,
    outputs,  # those of full size, then the partial sums
    input_views,
    output_views,
    scalars,
    row_sizes,
    width,
    MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    bias_view,
    rows,
    all_bits,
    BIASED: tl.constexpr,
    FIRST_SUM: tl.constexpr,  # among the results
    BIAS_PARTS: tl.constexpr,
    ROW_SUMS: tl.constexpr,
):
    """The programs of a column take its tiles in turn, so together they read memory in order."""
    program, column_tile = row_program(), tl.program_id(0)
    first = locate(program, column_tile, row_sizes, width, ROWS, COLUMNS)
    end: tl.constexpr = 1 + BIASED
    bias = load(inputs[1:end], input_views[1:end], first, ROWS, COLUMNS, INTERLEAVED)
    gate_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    up_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    programs = tl.num_programs(1).to(tl.int64) * tl.num_programs(2)
    # Few programs run at once, so each loads two tiles ahead.
    for row_tile in tl.range(program, tl.cdiv(rows, ROWS), programs, num_stages=3):
        tile = locate(row_tile, column_tile, row_sizes, width, ROWS, COLUMNS)
        if ROWS == 1:  # the loop's bound is the mask
            tile = (tile[0], tl.full((1, 1), True, tl.int1), tile[2], tile[3])
        x = load(inputs[:1], input_views[:1], tile, ROWS, COLUMNS, INTERLEAVED)
        rest = load(inputs[end:], input_views[end:], tile, ROWS, COLUMNS, INTERLEAVED)
        results = MATH(x + bias + rest, scalars)
        whole = results[:FIRST_SUM] + results[FIRST_SUM + BIAS_PARTS + ROW_SUMS :]
        store(outputs, output_views, tile, whole, ROWS, COLUMNS, INTERLEAVED)

        if BIAS_PARTS > 0:
            gate_sums = tl.where(tile[1], gate_sums + results[FIRST_SUM], gate_sums)
        if BIAS_PARTS > 1:
            up_sums = tl.where(tile[1], up_sums + results[FIRST_SUM + 1], up_sums)
        if ROW_SUMS:
            # A mask that the compiler cannot see through, or some strides would get fused adds.
            bits = results[FIRST_SUM + BIAS_PARTS].to(tl.int32, bitcast=True)
            bits &= tl.where(within_width(tile, COLUMNS), all_bits, 0)
            row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
            sums = _sum_in_pairs(bits.to(tl.float32, bitcast=True))
            tl.store(outputs[len(outputs) - 1] + column_tile * rows + row, sums, tile[1])

    if BIAS_PARTS > 0:
        own = locate(program, column_tile, ((program + 1) * ROWS,), width, ROWS, COLUMNS)
        partial, totals = (outputs[len(output_views)],), (gate_sums, up_sums)
        store(partial, (bias_view,), own, totals, ROWS, COLUMNS, INTERLEAVED)


@triton.jit
def _sum_in_pairs(values):
    """Of each row. tl.sum's order depends on how a tile was loaded, and so on strides."""
    for _ in tl.static_range(10):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)
    return values


@triton.jit(repr=named_after_math("_totals"))
def add_up(partials, totals, shapes, MATH: tl.constexpr, tiles):
    """Sums each matrix of partial sums over its rows. One launch for both, since it is short."""
    for i in tl.static_range(len(partials)):
        height, width = shapes[i]
        if tl.program_id(1) == i:
            _add_up_columns(partials[i], totals[i], height, width, tiles[i][0], tiles[i][1])


@triton.jit
def _add_up_columns(partial, total, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    first_column = tl.program_id(0).to(tl.int64) * COLUMNS
    if first_column < width:
        column = first_column + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first_row in range(0, height, ROWS):
            row = first_row + tl.arange(0, ROWS)[:, None]
            inside = (row < height) & (column < width)
            sums += tl.load(partial + row * width + column, inside, 0.0)
        tl.store(total + column, tl.sum(sums, 0), column < width)
