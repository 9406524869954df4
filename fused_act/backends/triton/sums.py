"""The backward kernel's form that also sums the gradients of tensors that elements share.

Each program writes its own partial sums, so no bit depends on the order in which programs run.
"""

import triton
import triton.language as tl

from fused_act.backends.triton.access import (
    load,
    locate,
    named_after_math,
    row_address,
    row_program,
    store,
    within_width,
)

# mypy: disable-error-code="no-untyped-def, assignment, misc"


@triton.jit(repr=named_after_math("_sums"))
def with_sums(
    inputs,
    outputs,  # those of full size, the partial sums along rows, and those down columns
    input_views,
    output_views,
    scalars,
    row_sizes,
    width,
    MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    column_sum_views,
    rows,
    all_bits,
    steady,  # for each input, whether all rows have the same values
    whole,  # the positions of the math's results that are stored,
    along,  # of those that are summed along each row,
    down,  # and of those that are summed down each column
):
    """The programs of a column take its tiles in turn, so together they read memory in order."""
    program, column_tile = row_program(), tl.program_id(0)
    stored: tl.constexpr = len(output_views) - len(along)
    first = locate(program, column_tile, row_sizes, width, ROWS, COLUMNS)
    held = ()
    for i in tl.static_range(len(steady)):
        if steady[i]:
            held = held + (
                load((inputs[i],), (input_views[i],), first, ROWS, COLUMNS, INTERLEAVED),
            )
        else:
            held = held + ((),)
    column_sums = ()
    for _ in tl.static_range(len(down)):
        column_sums = column_sums + (tl.zeros((ROWS, COLUMNS), tl.float32),)

    programs = tl.num_programs(1).to(tl.int64) * tl.num_programs(2)
    # Few programs run at once, so each loads two tiles ahead.
    for row_tile in tl.range(program, tl.cdiv(rows, ROWS), programs, num_stages=3):
        tile = locate(row_tile, column_tile, row_sizes, width, ROWS, COLUMNS)
        if ROWS == 1:  # the loop's bound is the mask
            tile = (tile[0], tl.full((1, 1), True, tl.int1), tile[2], tile[3])
        operands = ()
        for j in tl.static_range(len(steady)):
            if steady[j]:
                operands = operands + held[j]
            else:
                loaded = load((inputs[j],), (input_views[j],), tile, ROWS, COLUMNS, INTERLEAVED)
                operands = operands + loaded
        results = MATH(operands, scalars)
        store(
            outputs, output_views[:stored], tile, _take(results, whole), ROWS, COLUMNS, INTERLEAVED
        )
        column_sums = _accumulate(column_sums, _take(results, down), tile[1])
        for k in tl.static_range(len(along)):
            # A mask that the compiler cannot see through, or some strides would get fused adds.
            bits = results[along[k]].to(tl.int32, bitcast=True)
            bits &= tl.where(within_width(tile, COLUMNS), all_bits, 0)
            start = outputs[stored + k] + column_tile * rows
            pointers = row_address(start, output_views[stored + k][1], tile[0])
            sums = _sum_in_pairs(bits.to(tl.float32, bitcast=True))
            tl.store(tl.broadcast_to(pointers, (ROWS, 1)), sums, tile[1])

    own = locate(program, column_tile, ((program + 1) * ROWS,), width, ROWS, COLUMNS)
    partials = outputs[len(output_views) :]
    store(partials, column_sum_views, own, column_sums, ROWS, COLUMNS, INTERLEAVED)


@triton.jit
def _take(results, positions):
    taken = ()
    for i in tl.static_range(len(positions)):
        taken = taken + (results[positions[i]],)
    return taken


@triton.jit
def _accumulate(sums, terms, row_mask):
    added = ()
    for i in tl.static_range(len(sums)):
        added = added + (tl.where(row_mask, sums[i] + terms[i], sums[i]),)
    return added


@triton.jit
def _sum_in_pairs(values):
    """Of each row. tl.sum's order depends on how a tile was loaded, and so on strides."""
    # Far columns first, since a thread that has several vectors has them 256 columns apart.
    for _ in tl.static_range(2):
        if values.shape[1] > 256:
            values = tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1)
    for _ in tl.static_range(8):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)
    return values
