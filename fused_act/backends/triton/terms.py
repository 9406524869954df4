"""The kernel that adds low-rank terms, applies the math and takes thin products in one pass.

A program walks down a strip of columns. It holds the factors of those columns and its sums over
rows, and writes each tile's sums over columns. ``totals`` adds both kinds up, in a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fused_act.backends import devices
from fused_act.backends.launches import Grid, Recipe, ceil_div, largest, times
from fused_act.backends.low_rank import LowRankProblem, Product
from fused_act.backends.problems import Operand
from fused_act.backends.triton import driver, launch, strips, totals
from fused_act.backends.triton.driver import Build, Constant, Dynamic
from fused_act.backends.triton.launch import count, extent

# mypy: disable-error-code="no-untyped-def, assignment, misc"
# ruff: noqa: RUF005


@triton.jit
def _tile(inputs, strides, SLOT: tl.constexpr, first_row, row, column):
    start = inputs[SLOT] + first_row.to(tl.int64) * strides[SLOT][0]
    return start + (row[:, None] * strides[SLOT][0] + column[None, :] * strides[SLOT][1])


@triton.jit
def _thin(inputs, strides, SLOT: tl.constexpr, RANK, first_row, row, rows):
    """RANK has the rank, and the power of two to which zeros pad it."""
    column = tl.arange(0, RANK[1])
    inside = (row < rows - first_row)[:, None] & (column < RANK[0])[None, :]
    return tl.load(_tile(inputs, strides, SLOT, first_row, row, column), inside, 0.0)


@triton.jit
def _kept(values, keeps, WHICH: tl.constexpr):
    if WHICH >= 0:
        values = tl.where(keeps[WHICH], values, 0.0).to(values.dtype)
    return values


@triton.jit
def _write_sums(outputs, strides, SLOT: tl.constexpr, RANK, sums, number, first_row, row, rows):
    column = tl.arange(0, RANK[1])
    inside = (row < rows - first_row)[:, None] & (column < RANK[0])[None, :]
    pointers = _tile(outputs, strides, SLOT, first_row, row, column)
    tl.store(pointers + number.to(tl.int64) * rows * RANK[0], sums, inside)


@triton.jit(repr=launch.named_after_math("_low_rank"))
def low_rank(
    inputs,
    outputs,  # the stored results, then the partial sums of each product
    strides,
    output_strides,
    scalars,
    scales,  # of the products
    m,
    n,
    MATH: tl.constexpr,
    MATRICES: tl.constexpr,  # the first inputs, which the masks follow
    MASKS: tl.constexpr,
    terms,  # each is (matrix, rank, thin's slot, factor's slot, mask)
    stored,
    by_row,  # each is (result, rank, factor's slot, mask)
    by_column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    strip, turn = tl.program_id(0), tl.program_id(1)
    first_column, row, across = strip * COLUMNS, tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    column = first_column + across
    term_factors, row_factors, sums = (), (), ()
    for i in tl.static_range(len(terms)):
        factor = _thin(inputs, strides, terms[i][3], terms[i][1], first_column, across, n)
        term_factors = term_factors + (tl.trans(factor),)
    for i in tl.static_range(len(by_row)):
        factor = _thin(inputs, strides, by_row[i][2], by_row[i][1], first_column, across, n)
        row_factors = row_factors + (factor,)
    for i in tl.static_range(len(by_column)):
        sums = sums + (tl.zeros((COLUMNS, by_column[i][1][1]), tl.float32),)

    # The programs of a strip take its tiles in turn, so together they read memory in order.
    for top in tl.range(turn * ROWS, m, tl.num_programs(1) * ROWS, num_stages=STAGES):
        top = tl.cast(top, tl.int32)
        inside = (row < m - top)[:, None] & (column < n)[None, :]
        results, operands, keeps = (), (), ()
        for j in tl.static_range(MATRICES, MATRICES + MASKS):
            keeps = keeps + (tl.load(_tile(inputs, strides, j, top, row, column), inside, 0) != 0,)
        for j in tl.static_range(MATRICES):
            matrix = tl.load(_tile(inputs, strides, j, top, row, column), inside, 0.0)
            matrix = _with_terms(
                matrix, j, terms, term_factors, keeps, inputs, strides, top, row, m
            )
            results, operands = results + (matrix,), operands + (matrix.to(tl.float32),)
        computed = MATH(operands, scalars)
        for j in tl.static_range(len(computed)):
            # The math need not keep the zeros outside the matrices.
            results = results + (tl.where(inside, computed[j], 0.0).to(results[0].dtype),)
        for j in tl.static_range(len(stored)):
            pointers = _tile(outputs, output_strides, j, top, row, column)
            tl.store(pointers, results[stored[j]], inside)
        for j in tl.static_range(len(by_row)):
            result = _kept(results[by_row[j][0]], keeps, by_row[j][3])
            partial = tl.dot(result.to(row_factors[j].dtype), row_factors[j]) * scales[j]
            _write_sums(
                outputs, output_strides, len(stored) + j, by_row[j][1], partial, strip, top, row, m
            )
        added = ()
        for j in tl.static_range(len(by_column)):
            thin = _thin(inputs, strides, by_column[j][2], by_column[j][1], top, row, m)
            result = _kept(results[by_column[j][0]], keeps, by_column[j][3])
            added = added + (tl.dot(tl.trans(result.to(thin.dtype)), thin, sums[j]),)
        sums = added

    FIRST: tl.constexpr = len(stored) + len(by_row)
    for i in tl.static_range(len(by_column)):
        total = sums[i] * scales[len(by_row) + i]
        _write_sums(
            outputs,
            output_strides,
            FIRST + i,
            by_column[i][1],
            total,
            turn,
            first_column,
            across,
            n,
        )


@triton.jit
def _with_terms(matrix, MATRIX: tl.constexpr, terms, factors, keeps, inputs, strides, top, row, m):
    total = matrix
    for i in tl.static_range(len(terms)):
        if terms[i][0] == MATRIX:
            term = tl.dot(_thin(inputs, strides, terms[i][2], terms[i][1], top, row, m), factors[i])
            total = total.to(tl.float32) + _kept(term, keeps, terms[i][4])
    return total.to(matrix.dtype)


def _constants(value: Any) -> Any:
    return tuple(map(_constants, value)) if isinstance(value, tuple) else Constant(value)


def prepare(problem: LowRankProblem) -> Recipe:
    pointwise, strip = problem.pointwise, strips.choose(problem)
    (m, n), device = pointwise.shape, pointwise.device
    across = ceil_div(n, strip.columns)
    resident = strip.per_processor * devices.processors_of(device)
    turns = min(ceil_div(largest(m), strip.rows), max(1, resident // across))

    products = problem.row_products + problem.column_products
    masks = problem.masks
    sources = [*problem.matrices, *masks]

    def describe(index: int, rank: int, keep: Operand | None, *thin: Operand) -> tuple[Any, ...]:
        slots = range(len(sources), len(sources) + len(thin))
        sources.extend(thin)
        return index, (rank, strips.padded(rank)), *slots, masks.index(keep) if keep else -1

    def product(each: Product) -> tuple[Any, ...]:
        return describe(each.result, each.rank, each.keep, each.factor)

    terms = tuple(describe(t.matrix, t.rank, t.keep, t.ranks, t.factor) for t in problem.terms)
    by_row = tuple(map(product, problem.row_products))
    by_column = tuple(map(product, problem.column_products))
    sizes = [(across, m)] * len(by_row) + [(turns, n)] * len(by_column)
    partials = [
        totals.Partials(f"partials {i}", height, times(size, p.rank), p.total.name, p.total.dtype)
        for i, ((height, size), p) in enumerate(zip(sizes, products))
    ]
    targets = [operand for _, operand in problem.stored]
    targets += [
        Operand(buffer.name, 0, each.total.strides, True, torch.float32)
        for buffer, each in zip(partials, products)
    ]
    arguments = (
        *(tuple(launch.strides(each, "i32") for each in side) for side in (sources, targets)),
        tuple(Dynamic("fp32", 1, scalar) for scalar in pointwise.scalars),
        tuple(Dynamic("fp32", 1, each.scale) for each in products),
        count(m),
        extent(n),
        Constant(launch.function_of(pointwise)),
        *_constants((len(problem.matrices), len(masks), terms)),
        *_constants((tuple(i for i, _ in problem.stored), by_row, by_column)),
        *_constants((strip.rows, strip.columns, strip.stages)),
    )
    build = Build(low_rank, strip.warps * driver.target_of(device).warp_size, strip.stages)
    step = launch.step_over(build, Grid(across, turns), device, sources, targets, *arguments)
    rest = totals.recipe(pointwise, partials) if partials else Recipe([])
    return Recipe([step, *rest.steps], rest.scratch)
