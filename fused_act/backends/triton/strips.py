"""Which low-rank problems the kernel in ``terms.py`` takes, and in what strips."""

from typing import NamedTuple

from fused_act.backends.architectures import architecture_with
from fused_act.backends.low_rank import LowRankProblem
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import driver

_MAX_ROWS = 2**30
_MAX_STRIDE = 2**22  # so that offsets within a tile fit 32 bits
_MIN_SIDE = 16  # of a dot's operands


class Strip(NamedTuple):
    rows: int  # of one step
    columns: int
    warps: int
    stages: int
    per_processor: int  # programs


# Measured on an H200. With math a tile is small, since its registers limit the occupancy.
_WITH_MATH = Strip(16, 128, 4, 3, 28)
_WITH_MATH_AND_SUMS = Strip(16, 64, 4, 3, 8)
_WITH_HIGH_RANKS = Strip(32, 64, 4, 3, 12)
_FOR_COLUMN_PRODUCTS = Strip(64, 256, 8, 4, 1)
_FOR_ROW_PRODUCTS = Strip(64, 512, 8, 3, 1)  # which write partial sums for each strip
_FOR_MASKED_COLUMN_PRODUCTS = Strip(32, 128, 4, 3, 6)
_FOR_MASKED_ROW_PRODUCTS = Strip(64, 256, 4, 3, 4)


def padded(rank: int) -> int:
    return max(_MIN_SIDE, next_power_of_two(rank))


def fits(problem: LowRankProblem) -> bool:
    operands = *problem.matrices, *(each.factor for each in problem.matmuls)
    return (
        bool(problem.matmuls)
        and all(each.factor.dtype.itemsize == 2 for each in problem.matmuls)
        and problem.pointwise.shape[0] < _MAX_ROWS
        and max(max(operand.strides) for operand in operands) < _MAX_STRIDE
        and _pays(problem)
    )


def _pays(problem: LowRankProblem) -> bool:
    """cuBLAS takes one product as fast as it reads the matrix, whatever the rank."""
    products = problem.row_products + problem.column_products
    rank = max(each.rank for each in problem.matmuls)
    if not products:
        return rank <= 128
    if problem.stored:  # whose sums share the registers with the math
        return rank <= 16 and not problem.masks
    if problem.row_products and not problem.masks:
        # One read for both products takes two thirds of the time of two. At rank 32 it ties.
        return bool(problem.column_products) and rank <= 16
    return rank <= 64


def choose(problem: LowRankProblem) -> Strip:
    strip = _fastest(problem)
    limit = architecture_with(driver.capability_of(problem.pointwise.device)).shared_bytes
    while _shared_bytes(problem, strip) > limit and strip.columns > _MIN_SIDE:
        strip = _smaller(strip)
    return strip


def _fastest(problem: LowRankProblem) -> Strip:
    if not problem.stored and problem.masks:
        return _FOR_MASKED_ROW_PRODUCTS if problem.row_products else _FOR_MASKED_COLUMN_PRODUCTS
    if not problem.stored:
        return _FOR_ROW_PRODUCTS if problem.row_products else _FOR_COLUMN_PRODUCTS
    if problem.column_products:
        return _WITH_MATH_AND_SUMS
    return _WITH_HIGH_RANKS if max(term.rank for term in problem.terms) > 32 else _WITH_MATH


def _smaller(strip: Strip) -> Strip:
    if strip.stages > 3:
        return strip._replace(stages=3)
    if strip.columns > 256:
        return strip._replace(columns=256)
    if strip.rows > 32:
        return strip._replace(rows=32, warps=4, per_processor=max(2, strip.per_processor))
    if strip.columns <= 64 and strip.stages > 2:
        return strip._replace(stages=2)
    return strip._replace(columns=strip.columns // 2)


def _shared_bytes(problem: LowRankProblem, strip: Strip) -> int:
    """An upper bound: the stages, the factors of the strip's columns, and changes of layout."""
    tile = strip.rows * strip.columns
    terms, by_row, by_column = (
        sum(padded(each.rank) * each.factor.dtype.itemsize for each in group)
        for group in (problem.terms, problem.row_products, problem.column_products)
    )
    element = sum(operand.dtype.itemsize for operand in (*problem.matrices, *problem.masks))
    stage = tile * element + strip.rows * (terms + by_column)
    buffers = strip.stages - (strip.rows < 64)  # wgmma keeps one more in flight
    layouts = 2 + len(problem.column_products) if problem.stored else element > 2
    factors = strip.columns * (terms + by_row)
    return buffers * stage + factors + 2 * (layouts * tile + strip.rows * by_row)
