"""The forward kernel's form that rounds to FP8, by a scale for each group, each row or all."""

from functools import partial

import triton
import triton.language as tl

from fused_act.backends import tiling
from fused_act.backends.launches import Recipe, ceil_div, in_order
from fused_act.backends.problems import MIN_AMAX, QuantizeProblem, Role, Runner, Tensors, runner_for
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.access import load, locate, row_program, store, within_width
from fused_act.backends.triton.driver import Constant, Dynamic

# mypy: disable-error-code="no-untyped-def, assignment, misc"
# ruff: noqa: RUF005

# Two vectors a thread: with one, finding the tile and its scales makes narrow rows 6% slower.
_GROUPS_TILE = tiling.Bucket(2048, 128)
# A thread holds a vector of each chunk in registers while its row's maximum is found.
_MAX_CHUNKS = 8
_MAX_COLUMNS = 4096
_WARP_COLUMNS = 256


@triton.jit(repr=launch.named_after_math("_fp8"))
def quantize(
    inputs,  # the math's, then any static scale
    outputs,  # q and the scales
    input_views,
    output_views,
    scalars,
    row_sizes,
    width,
    MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    scale_strides,
    padding,  # the range of rows that a column of scales has besides, if any
    one,
    CHUNKS: tl.constexpr,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):
    """A program holds CHUNKS tiles side by side. With several, they are its rows' whole width.

    Rows too wide to hold have CHUNKS 0, and are computed twice.
    """
    row_tile = row_program()
    tiles = ()
    operands = ()
    for chunk in tl.static_range(CHUNKS):
        tile = locate(row_tile, tl.program_id(0) + chunk, row_sizes, width, ROWS, COLUMNS)
        tiles = tiles + (tile,)
        operands = operands + (load(inputs, input_views, tile, COLUMNS, INTERLEAVED),)
    # As in the pointwise kernel, this keeps every load above the math: wide rows take 40% less.
    tl.debug_barrier()
    if tl.program_id(0) >= tl.num_programs(0):
        return
    values = ()
    for chunk in tl.static_range(CHUNKS):
        values = values + MATH(operands[chunk], scalars)

    if len(inputs) > len(input_views):
        static = tl.load(inputs[len(input_views)]).to(tl.float32)
        tl.store(outputs[1], static, (row_tile == 0) & (tl.program_id(0) == 0))
        scaled = values[0] * _distinct_pairs(1.0 / static, one, COLUMNS)
        clamped = tl.clamp(scaled, -LARGEST, LARGEST, tl.PropagateNan.ALL)
        store(outputs, output_views, tiles[0], (clamped,), COLUMNS, False)
    else:
        amax = _magnitude(tl.full((ROWS, COLUMNS), MIN_AMAX, tl.float32))
        for chunk in tl.static_range(CHUNKS):
            amax = _include(amax, values[chunk], tiles[chunk], chunk + 1 == CHUNKS)
        if CHUNKS == 0:
            for column_tile in range(tl.cdiv(width, COLUMNS)):
                part = locate(row_tile, column_tile, row_sizes, width, ROWS, COLUMNS)
                loaded = load(inputs, input_views, part, COLUMNS, INTERLEAVED)
                amax = _include(amax, MATH(loaded, scalars)[0], part, True)

        scales = _scales(amax, GROUP, LARGEST, POWER_OF_TWO)
        inverse = (1.0 / scales)[:, :, None]
        inverse = tl.broadcast_to(inverse, (ROWS, COLUMNS // GROUP, GROUP)).reshape(ROWS, COLUMNS)
        inverse = _distinct_pairs(inverse, one, COLUMNS)
        for chunk in tl.static_range(CHUNKS):
            scaled = (values[chunk] * inverse,)
            store(outputs, output_views, tiles[chunk], scaled, COLUMNS, False)
        if CHUNKS == 0:
            for column_tile in range(tl.cdiv(width, COLUMNS)):
                part = locate(row_tile, column_tile, row_sizes, width, ROWS, COLUMNS)
                loaded = load(inputs, input_views, part, COLUMNS, INTERLEAVED)
                again = (MATH(loaded, scalars)[0] * inverse,)
                store(outputs, output_views, part, again, COLUMNS, False)

        _, row_mask, first_column, columns = locate(
            row_tile, tl.program_id(0), row_sizes, width, ROWS, COLUMNS
        )
        row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
        group = tl.arange(0, COLUMNS // GROUP)[None, :]
        offsets = row * scale_strides[0] + (first_column // GROUP + group) * scale_strides[1]
        mask = row_mask & (group * GROUP < columns)
        tl.store(outputs[1] + offsets, scales, mask)
        if len(padding) > 0:
            for extra in range(padding[1] - padding[0]):
                tl.store(outputs[1] + offsets + 1 + extra, 0.0, mask & (row + 1 == padding[0]))


@triton.jit
def _distinct_pairs(factor, one, COLUMNS: tl.constexpr):
    """The same factor, but the compiler cannot tell that neighbouring pairs of columns share it.

    Where it can tell that two converted pairs are equal, as with broadcast input, ptxas 12.8 and
    12.9 convert one pair and fill the word's other half from an unrelated register.
    """
    return factor * tl.where(tl.arange(0, COLUMNS)[None, :] & 2 == 0, 1.0, one)


@triton.jit
def _magnitude(values):
    """As integers, which have the same order and put NaN last, so that a maximum keeps it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _include(amax, values, tile, MAY_END: tl.constexpr):
    if MAY_END:
        values = tl.where(within_width(tile, values.shape[1]), values, 0.0)
    return tl.maximum(amax, _magnitude(values))


@triton.jit
def _scales(amax, GROUP: tl.constexpr, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    amax = tl.max(tl.reshape(amax, (amax.shape[0], amax.shape[1] // GROUP, GROUP)), 2)
    scales = tl.div_rn(amax.to(tl.float32, bitcast=True), LARGEST)
    if POWER_OF_TWO:
        rounded = (scales.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
        scales = tl.where(scales == scales, rounded.to(tl.float32, bitcast=True), scales)
    return scales


def _whole_rows(width: int) -> tuple[tiling.Bucket, int, int]:
    """Returns the tile, its columns and the chunks. A narrow row takes a warp, and no barrier."""
    needed = max(min(width, _WARP_COLUMNS), ceil_div(width, _MAX_CHUNKS))
    columns = min(tiling.next_power_of_two(needed), _MAX_COLUMNS)
    threads, chunks = max(128, columns // tiling.VECTOR), ceil_div(width, columns)
    size = tiling.Bucket(threads * tiling.VECTOR, threads)
    return size, columns, chunks if chunks <= _MAX_CHUNKS else 0


def prepare(fp8: QuantizeProblem) -> Runner:
    return runner_for(partial(recipe, fp8), fp8.pointwise.device)


def recipe(fp8: QuantizeProblem, inputs: Tensors, outputs: Tensors) -> Recipe:
    problem, width = fp8.pointwise, fp8.pointwise.shape[-1]
    by_row = not fp8.group_size and not fp8.static
    if by_row:
        size, columns, chunks = _whole_rows(width)
    else:
        size, chunks = _GROUPS_TILE, 1
        columns = max(tiling.tile_columns(width, size.elements), fp8.group_size or 1)
    padding = (fp8.rows, fp8.padded_rows) if fp8.padded_rows > fp8.rows else ()
    constants = chunks, fp8.group_size or columns, fp8.largest, MIN_AMAX, fp8.power_of_two

    operands, (q, scales) = inputs[: len(problem.input_roles)], outputs
    tiles = tiling.tile_rows(tiling.in_rows(problem, operands, [q], [Role()]), size, columns)
    arguments = (
        *launch.shared_arguments(problem, tiles, inputs, outputs),
        () if fp8.static else tuple(map(launch.offset, scales.view(fp8.rows, -1).stride())),
        tuple(Dynamic("i64", 1, row) for row in padding),
        Dynamic("fp32", 1, 1.0),
        *map(Constant, constants),
    )
    grid = tiles.grid._replace(width=1) if by_row else tiles.grid
    build, places = driver.Build(quantize, tiles.threads), in_order(inputs, outputs)
    return Recipe([driver.step(arguments, build, grid, problem.device, *places)])
