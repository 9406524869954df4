"""Grouped GEMMs for any GPU, dtype, size and stride. They have the epilogues of Hopper's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fused_act.backends.grouping import TILE_M, GroupedGemmProblem, max_tiles
from fused_act.backends.launches import Grid, Recipe, Step, ceil_div
from fused_act.backends.problems import Operand, Scale, Segment
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.driver import Build, Constant, Dynamic
from fused_act.backends.triton.fp8_weights import (
    as_loaded,
    dequantized,
    layout_of,
    quantized,
    scaled_product,
    scales_at,
    uses_fp8_cores,
)
from fused_act.backends.triton.launch import count, extent

# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005

_THREADS, _STAGES = 256, 3
_LOW_RANK_THREADS, _LOW_RANK_STAGES = 128, 3


class GroupedTile(NamedTuple):
    m: int
    n: int  # gate's and up's columns together
    k: int


@dataclass(frozen=True)
class TileForm:
    """What is compiled into ``work_on_tile``. Most fields count operands."""

    parts: int  # the Bs of each segment
    interleaved: int  # 1 if one B has the columns of both gate and up
    biases: int
    scaled: int
    columns: int
    fp8_cores: bool  # for the first segment
    depths: tuple[int, ...]  # of each segment's steps
    precision: str
    saved: int
    matrices: int
    column_sums: int
    results: tuple[int, ...]  # which one each output gets


@triton.jit
def work_on_tile(
    inputs, outputs, layout, MATH: tl.constexpr, FORM: tl.constexpr, place, sources, targets, inside
):
    """Multiplies the ``sources`` rows by an expert's weights, and writes the ``targets`` rows.

    Only the first segment has its own ``sources``. A low-rank one's B may be wider than its A.
    After FIRST others, which end with any FP8 weights' scales, the inputs are each segment's A and
    its PARTS B, the biases, what the forward saved, the activation's tensor parameters and any
    rows' scales. The outputs are matrices, then partial column sums, then partial row sums.
    """
    expert, row_tile, column_tile = place
    strides, output_strides, scalars, n, ks, _ = layout
    FIRST: tl.constexpr = len(inputs) - len(strides)
    PARTS: tl.constexpr = FORM.parts
    INTERLEAVED: tl.constexpr = FORM.interleaved
    BIASES: tl.constexpr = FORM.biases
    SCALED: tl.constexpr = FORM.scaled
    COLUMNS: tl.constexpr = FORM.columns
    PRECISION: tl.constexpr = FORM.precision
    SAVED: tl.constexpr = FORM.saved
    MATRICES: tl.constexpr = FORM.matrices
    COLUMN_SUMS: tl.constexpr = FORM.column_sums
    WIDTH: tl.constexpr = COLUMNS * (1 + INTERLEAVED)
    dtype: tl.constexpr = outputs[0].dtype.element_ty
    expert = expert.to(tl.int64)
    b_column = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    first = tl.zeros((sources.shape[0], WIDTH), tl.float32)
    second = first
    for at in tl.static_range(0, len(ks) * (1 + PARTS), 1 + PARTS):
        k, step = ks[at // (1 + PARTS)], tl.arange(0, FORM.depths[at // (1 + PARTS)])
        a_row = (targets if at else sources).to(tl.int64)[:, None]
        a = inputs[FIRST + at] + a_row * strides[at][0] + step[None, :]
        columns = expert, b_column, n * (1 + INTERLEAVED), k
        if FORM.fp8_cores and at == 0:
            first, second = _on_fp8_cores(inputs, layout, a, inside, columns, step, PARTS)
        else:
            for start in range(0, k, step.shape[0]):
                a_tile = tl.load(a + start, inside[:, None] & (step < k - start)[None, :], 0.0)
                where = columns, start, step[:, None]
                b_tile = _as_multiplied(inputs, layout, at + 1, at // (1 + PARTS) * PARTS, where)
                a_tile = a_tile.to(b_tile.dtype)
                first = tl.dot(a_tile, b_tile, first, PRECISION)
                if PARTS == 2:
                    b_tile = _as_multiplied(
                        inputs, layout, at + 2, at // (1 + PARTS) * PARTS + 1, where
                    )
                    second = tl.dot(a_tile, b_tile, second, PRECISION)
    if INTERLEAVED:
        parts = tl.split(tl.reshape(first, (sources.shape[0], COLUMNS, 2)))
    else:
        parts = (first, second) if PARTS == 2 else (first,)

    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wanted, column = column < n, column.to(tl.int64)
    row, operands = targets.to(tl.int64)[:, None], ()
    VECTORS: tl.constexpr = len(ks) * (1 + PARTS)
    for i in tl.static_range(len(parts)):
        total = parts[i]
        if BIASES:
            bias = inputs[FIRST + VECTORS + i] + expert * strides[VECTORS + i][1]
            total += tl.load(bias + column * strides[VECTORS + i][0], wanted).to(tl.float32)
        # In float16, a gradient may overflow that is in range once its row's scale applies.
        if not (SAVED and SCALED and dtype == tl.float16):
            total = total.to(dtype).to(tl.float32)
        operands = operands + (total,)
    others, valid = (), inside[:, None] & wanted
    for i in tl.static_range(VECTORS + BIASES, len(strides) - SCALED):
        if i < VECTORS + BIASES + SAVED:
            other = tl.load(inputs[FIRST + i] + row * strides[i][0] + column * strides[i][1], valid)
        else:
            other = tl.load(inputs[FIRST + i] + column * strides[i][0], wanted)
        others = others + (other.to(tl.float32),)
    if SCALED:
        others = others + (tl.load(inputs[len(inputs) - 1] + row, inside[:, None]).to(tl.float32),)
    # In a backward the accumulator is the incoming gradient, which the math takes last.
    results = operands + MATH(others + operands if SAVED else operands + others, scalars)
    for i in tl.static_range(len(outputs)):
        result = results[FORM.results[i]]
        if i < MATRICES:
            offset = row * output_strides[i][0] + column * output_strides[i][1]
            tl.store(outputs[i] + offset, result.to(dtype), valid)
        elif i < MATRICES + COLUMN_SUMS:
            by_column = outputs[i] + row_tile * output_strides[i][0] + column * output_strides[i][1]
            tl.store(by_column, tl.sum(tl.where(inside[:, None], result, 0.0), 0)[None, :], wanted)
        else:
            by_row = outputs[i] + column_tile * output_strides[i][0] + row
            tl.store(by_row, tl.sum(tl.where(wanted, result, 0.0), 1)[:, None], inside[:, None])


@triton.jit
def _weights(inputs, layout, PLACE: tl.constexpr, NUMBER: tl.constexpr, where):
    """A tile of the B with that place among the operands and that number, and any scales of it."""
    columns, start, step = where
    expert, column, n, k = columns
    FIRST: tl.constexpr = len(inputs) - len(layout[0])
    SCALES: tl.constexpr = len(layout[5])
    strides, scales = layout[0][PLACE], 1.0
    offset = column.to(tl.int64) * strides[0] + (start + step).to(tl.int64) * strides[1]
    needed = (start + step < k) & (column < n)
    tile = tl.load(inputs[FIRST + PLACE] + expert * strides[2] + offset, needed, 0.0)
    if NUMBER < SCALES:
        values = inputs[FIRST - SCALES + NUMBER]
        scales = scales_at(values, layout[5][NUMBER], expert, column, start, step)
    return tile, scales


@triton.jit
def _as_multiplied(inputs, layout, PLACE: tl.constexpr, NUMBER: tl.constexpr, where):
    tile, scales = _weights(inputs, layout, PLACE, NUMBER, where)
    if tile.dtype.primitive_bitwidth == 8:
        tile = dequantized(tile, scales, inputs[len(inputs) - len(layout[0])].dtype.element_ty)
    return tile


@triton.jit
def _on_fp8_cores(inputs, layout, a, inside, columns, step, PARTS: tl.constexpr):
    """The first segment's two accumulators, which are transposed until the loop ends."""
    expert, column, n, k = columns
    first = tl.zeros((column.shape[1], a.shape[0]), tl.float32)
    second, column = first, tl.reshape(column, (column.shape[1], 1))
    for start in range(0, k, step.shape[0]):
        rows, scales = quantized(tl.load(a + start, inside[:, None] & (step < k - start), 0.0))
        where = (expert, column, n, k), start, step[None, :]
        tile, own = _weights(inputs, layout, 1, 0, where)
        first += scaled_product(tile, own, rows, scales)
        if PARTS == 2:
            tile, own = _weights(inputs, layout, 2, 1, where)
            second += scaled_product(tile, own, rows, scales)
    return first.T, second.T


@triton.jit(repr=launch.named_after_math("_grouped"))
def grouped_gemm(
    inputs,
    outputs,
    layout,
    MATH: tl.constexpr,
    FORM: tl.constexpr,
    groups,
    across,
    GATHERED: tl.constexpr,
    TILE: tl.constexpr,
):
    """The first inputs are the routing's tile bounds, its tiles and any tokens."""
    tile = tl.program_id(0) // across
    if tile < tl.load(inputs[0] + groups):
        entry = inputs[1] + 4 * tile
        size = tl.load(entry + 3)
        within, height = tl.program_id(0) - tl.load(entry + 1) * across, tl.cdiv(size, TILE)
        row = within % height * TILE + tl.arange(0, TILE)
        inside = row < size
        row += tl.load(entry + 2)
        sources = tl.load(inputs[2] + row, inside, 0) if GATHERED else row
        place = tl.load(entry), tl.load(entry + 1) + within % height, within // height
        work_on_tile(inputs, outputs, layout, MATH, FORM, place, sources, row, inside)


@triton.jit
def fused_act_weight_gradient(
    inputs,
    outputs,
    m,
    n,
    strides,
    alpha,
    GATHERED: tl.constexpr,
    ACCUMULATES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """``a.T @ b`` over a group. The inputs are a, b, the bounds, and any tokens of a or b."""
    group, across = tl.program_id(1), tl.cdiv(n, TILE_N)
    i = (tl.program_id(0) // across * TILE_M + tl.arange(0, TILE_M))[:, None]
    j = (tl.program_id(0) % across * TILE_N + tl.arange(0, TILE_N))[None, :]
    start, end = tl.load(inputs[2] + group), tl.load(inputs[2] + group + 1)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(start, end, TILE_K):
        row = first + tl.arange(0, TILE_K)
        token = row if GATHERED is None else tl.load(inputs[3] + row, row < end, 0)
        a = inputs[0] + (token if GATHERED == 0 else row).to(tl.int64)[None, :] * strides[0] + i
        b = inputs[1] + (token if GATHERED == 1 else row).to(tl.int64)[:, None] * strides[1] + j
        a_tile = tl.load(a, (row < end)[None, :] & (i < m), 0.0)
        b_tile = tl.load(b, (row < end)[:, None] & (j < n), 0.0)
        if a_tile.dtype != b_tile.dtype:
            a_tile, b_tile = a_tile.to(tl.float32), b_tile.to(tl.float32)
        total = tl.dot(a_tile, b_tile, total, PRECISION)
    pointers, inside = outputs[0] + (group.to(tl.int64) * m + i) * n + j, (i < m) & (j < n)
    total *= alpha
    if ACCUMULATES:
        inside &= start < end
        total += tl.load(pointers, inside)
    tl.store(pointers, total.to(outputs[0].dtype.element_ty), inside)


def _tile(problem: GroupedGemmProblem) -> GroupedTile:
    """A backward's epilogue needs the registers of half the accumulators."""
    pointwise = problem.pointwise
    # The longest step whose stages fit 99 KiB of shared memory, or 64 KiB before Ampere and on AMD.
    size = 128 if driver.capability_of(pointwise.device) >= 80 else 64
    k = size // element_bytes(problem.segments[0])
    if problem.is_low_rank:
        m, n = (_covering(each, TILE_M) for each in pointwise.shape)
        return GroupedTile(m if problem.along_k else TILE_M, n, k)
    return GroupedTile(TILE_M, TILE_M // 2 if problem.is_backward else TILE_M, k)


def element_bytes(segment: Segment) -> int:
    return max(segment.a.dtype.itemsize, segment.b[0].dtype.itemsize)


def _covering(size: int, most: int) -> int:
    return max(16, min(next_power_of_two(size), most))


def _depth(problem: GroupedGemmProblem, tile: GroupedTile, segment: Segment) -> int:
    """A low-rank term takes short steps, each of no more bytes than the first segment's."""
    widening = element_bytes(segment) // element_bytes(problem.segments[0])
    is_term = widening > 1 or segment.k < problem.segments[0].k
    return _covering(segment.k, tile.k // widening) if is_term else tile.k


def partials(problem: GroupedGemmProblem) -> dict[str, tuple[int, ...]]:
    return problem.partials(1, _tile(problem).n)


def column_tiles(problem: GroupedGemmProblem, tile: GroupedTile) -> int:
    return ceil_div(problem.pointwise.shape[1] * problem.accumulators, tile.n)


def _precision(problem: GroupedGemmProblem) -> str:
    """Beside float16, a rank-r activation is float32 only for its range."""
    rounds = problem.tf32 or problem.pointwise.dtype == torch.float16
    return "tf32" if rounds and driver.capability_of(problem.pointwise.device) >= 80 else "ieee"


def tile_step(
    problem: GroupedGemmProblem,
    tile: GroupedTile,
    build: Build,
    grid: Grid,
    routing: Sequence[Operand],
    *others: Any,
) -> Step:
    """For a kernel that takes the first five arguments of ``work_on_tile``, and then others."""
    pointwise, interleaved = problem.pointwise, problem.interleaves_b
    sources, scales = list[Operand](), list[Scale]()
    for each in problem.segments:
        sources += each.a, *([each.interleaved_b] if interleaved else each.b)
        scales += [s._replace(step=1) for s in each.b_scales[:1]] if interleaved else each.b_scales
    sources += [*problem.biases, *problem.saved, *problem.parameters]
    sources += filter(None, [problem.scales])
    sums, own = problem.column_sums + problem.row_sums, problem.accumulators
    outputs = [*problem.outputs, *(operand for _, operand in sums)]
    results = [*range(own)] * problem.stores_preactivations
    results += [own + i for i in (*problem.stored_results, *(i for i, _ in sums))]
    output_strides = [*map(launch.strides, outputs[: len(outputs) - len(problem.row_sums)])]
    output_strides += [(Dynamic("i64", 1, each.strides[0]),) for _, each in problem.row_sums]
    layout = (
        tuple(map(launch.strides, sources)),
        tuple(output_strides),
        tuple(Dynamic("fp32", 1, scalar) for scalar in pointwise.scalars),
        extent(pointwise.shape[1], dtype=problem.segments[0].b[0].dtype),
        tuple(extent(each.k, dtype=each.b[0].dtype) for each in problem.segments),
        tuple(map(layout_of, scales)),
    )
    form = TileForm(
        parts=1 if interleaved else problem.accumulators,
        interleaved=int(interleaved),
        biases=len(problem.biases),
        scaled=int(bool(problem.scales)),
        columns=tile.n // problem.accumulators,
        fp8_cores=problem.unsorted is not None and uses_fp8_cores(problem),
        depths=tuple(_depth(problem, tile, each) for each in problem.segments),
        precision=_precision(problem),
        saved=len(problem.saved),
        matrices=len(problem.outputs),
        column_sums=len(problem.column_sums),
        results=tuple(results),
    )
    math = Constant(launch.function_of(pointwise))
    inputs = *routing, *(each.values for each in scales), *sources
    operands = [as_loaded(each, pointwise.device) for each in inputs], outputs
    arguments = layout, math, Constant(form), *others
    return launch.step_over(build, grid, pointwise.device, *operands, *arguments)


def _integers(*names: str) -> list[Operand]:
    return [Operand(name, 0, (1,), True, torch.int32) for name in names]


def prepare(problem: GroupedGemmProblem) -> Recipe:
    (m, n), device = problem.pointwise.shape, problem.pointwise.device
    tile, resources = _tile(problem), (_THREADS, _STAGES)
    if problem.is_low_rank and min(tile.m, tile.n) <= 32:
        resources = _LOW_RANK_THREADS, _LOW_RANK_STAGES
    tokens, across = ["tokens"] * bool(problem.gathered), column_tiles(problem, tile)
    if not problem.along_k:
        build = Build(grouped_gemm, *resources)
        grid = Grid(max_tiles(m, problem.groups) * across)
        others = count(problem.groups), count(across), Constant(bool(tokens)), Constant(tile.m)
        routing = _integers("tile_bounds", "tiles", *tokens)
        return Recipe([tile_step(problem, tile, build, grid, routing, *others)])
    ((a, (b,), *_),) = problem.segments
    gathered = {a.name: 0, b.name: 1}.get(problem.gathered or "")
    build = Build(fused_act_weight_gradient, *resources)
    grid = Grid(ceil_div(m, tile.m) * across, problem.groups)
    constants = map(Constant, (gathered, problem.accumulates, *tile, _precision(problem)))
    operands = [a, b, *_integers("bounds", *tokens)], problem.outputs
    sizes = extent(m), extent(n), (extent(a.strides[1]), extent(b.strides[1]))
    others = *sizes, Dynamic("fp32", 1, problem.alpha), *constants
    return Recipe([launch.step_over(build, grid, device, *operands, *others)])
