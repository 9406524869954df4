"""A few tokens through both projections and the activation, in one launch.

The time is that of reading the weights once. A program streams a tile of their rows, in which
gate's and up's alternate, through the whole depth.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fused_act.backends.triton.access import named_after_math

# Triton reads an annotation as a type in the kernel and has none for a tuple. Nor has it (*a, b).
# mypy: disable-error-code="no-untyped-def, assignment"


@triton.jit(repr=named_after_math("_decode"))
def decode(
    inputs,
    outputs,
    input_strides,
    output_strides,
    scalars,
    tokens,
    width,
    depth,
    MATH: tl.constexpr,
    PARTS: tl.constexpr,
    BIASES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):
    """The inputs are x, PARTS weights, the biases and the activation's tensor parameters.

    The outputs are any sums, then the value.
    """
    COLUMNS: tl.constexpr = ROWS // PARTS
    first_column = tl.program_id(0).to(tl.int64) * COLUMNS
    token, step, row = (
        tl.arange(0, TOKENS)[:, None],
        tl.arange(0, DEPTH)[None, :],
        tl.arange(0, ROWS),
    )
    # Past the last column it reads that one again, which needs no mask.
    source = tl.minimum(first_column + row // PARTS, width - 1)
    weights = inputs[1] + source * input_strides[1]
    if PARTS == 2:
        weights = tl.where(row % 2 == 0, weights, inputs[2] + source * input_strides[2])
        # Triton 3.8 loses the alignment here, and would load each weight alone and unpipelined.
        weights = tl.multiple_of(weights, 16)
    weights = weights[:, None] + step
    x = inputs[0] + token * input_strides[0] + step

    if OVERLAPPED:  # with the end of the stream's previous kernel, up to here
        gdc_wait()
    # Hopper's fast instruction needs 64 rows on its left: with fewer tokens, the weights go there.
    SWAPPED: tl.constexpr = TOKENS < 64
    sums = tl.full((ROWS, TOKENS) if SWAPPED else (TOKENS, ROWS), 0, tl.float32)
    for start in range(0, depth, DEPTH):
        inside = step < depth - start
        x_tile = tl.load(x + start, (token < tokens) & inside, 0.0)
        w_tile = tl.load(weights + start, inside, 0.0)
        sums = tl.dot(w_tile, x_tile.T, sums) if SWAPPED else tl.dot(x_tile, w_tile.T, sums)
    if SWAPPED:
        sums = sums.T
    parts = tl.split(tl.reshape(sums, (TOKENS, COLUMNS, 2))) if PARTS == 2 else (sums,)

    column = first_column + tl.arange(0, COLUMNS)[None, :]
    vectors = ()
    for i in tl.static_range(1 + PARTS, len(inputs)):
        vector = tl.load(inputs[i] + column * input_strides[i], column < width)
        vectors = vectors + (vector.to(tl.float32),)
    operands = ()
    for i in tl.static_range(PARTS):
        total = parts[i] + vectors[i] if BIASES else parts[i]
        operands = operands + (total.to(x.dtype.element_ty).to(tl.float32),)
    results = MATH(operands + vectors[BIASES:], scalars)
    if len(outputs) > 1:
        results = operands + results
    for i in tl.static_range(len(outputs)):
        pointers = outputs[i] + token * output_strides[i][0] + column * output_strides[i][1]
        tl.store(pointers, results[i].to(x.dtype.element_ty), (token < tokens) & (column < width))
