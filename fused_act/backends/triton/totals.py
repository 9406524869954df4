"""Adds up the partial sums of a backward kernel, in an order that only their shapes decide."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fused_act.backends.launches import Grid, Recipe, ceil_div, largest, whole
from fused_act.backends.problems import PointwiseProblem
from fused_act.backends.tiling import Bucket, next_power_of_two
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.driver import POINTER_TYPES, Constant, Dynamic

# mypy: disable-error-code="no-untyped-def"

_TILE = Bucket(4096, 256)
# A program's tiles. A taller matrix is added up in slabs, whose sums take another launch.
_STEPS = 4
# From this width on the columns alone fill the GPU, and rows that a tile lacks cost time.
_WIDE = 2**16


class Partials(NamedTuple):
    """A float32 matrix in a recipe's scratch, and the new tensor that gets its columns' sums."""

    name: str
    height: int
    width: int
    total: Hashable
    dtype: torch.dtype  # of the total

    @property
    def tile(self) -> tuple[int, int]:
        height = largest(self.height)
        rows = 8 if height <= 8 else 64 if height <= 256 else 512
        if largest(self.width) >= _WIDE:
            rows = min(rows, next_power_of_two(ceil_div(height, _STEPS)))
        columns = min(_TILE.elements // rows, next_power_of_two(largest(self.width)))
        return _TILE.elements // columns, columns

    @property
    def slabs(self) -> int:
        return ceil_div(largest(self.height), _STEPS * self.tile[0])


@triton.jit(repr=launch.named_after_math("_totals"))
def _add_up(partials, totals, shapes, MATH: tl.constexpr, tiles, STEPS: tl.constexpr):
    """Sums each slab of each matrix over its rows. One launch for all, since it is short."""
    for i in tl.static_range(len(partials)):
        if tl.program_id(1) == i:
            _add_up_slab(partials[i], totals[i], shapes[i], tiles[i][0], tiles[i][1], STEPS)


@triton.jit
def _add_up_slab(
    partial, total, shape, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr
):
    height, width, slabs = shape
    column_tiles = tl.cdiv(width, COLUMNS).to(tl.int32)
    slab = (tl.program_id(0) // column_tiles).to(tl.int64)
    start = slab * (STEPS * ROWS)
    if slab < slabs:
        column = (tl.program_id(0) % column_tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in tl.static_range(STEPS):
            row = start + step * ROWS + tl.arange(0, ROWS)[:, None]
            inside = (row < height) & (column < width)
            sums += tl.load(partial + row * width + column, inside, 0.0)
        tl.store(total + slab * width + column, tl.sum(sums, 0), column < width)


def recipe(problem: PointwiseProblem, matrices: Sequence[Partials]) -> Recipe:
    """Its scratch includes the matrices, which an earlier step must fill."""
    scratch = {each.name: largest(each.height) * largest(each.width) for each in matrices}
    rest = Recipe([])
    if any(each.slabs > 1 for each in matrices):
        shorter = [each._replace(name=f"{each.name}+", height=each.slabs) for each in matrices]
        rest = recipe(problem, shorter)
        matrices = [
            a._replace(total=b.name, dtype=torch.float32) for a, b in zip(matrices, shorter)
        ]
    arguments = (
        tuple(Dynamic("*fp32", 16) for _ in matrices),
        tuple(Dynamic(POINTER_TYPES[each.dtype], 16) for each in matrices),
        tuple(map(_shape_argument, matrices)),
        Constant(launch.function_of(problem)),
        tuple(tuple(map(Constant, each.tile)) for each in matrices),
        Constant(_STEPS),
    )
    programs = max(each.slabs * ceil_div(largest(each.width), each.tile[1]) for each in matrices)
    build, grid = driver.Build(_add_up, _TILE.threads), Grid(programs, len(matrices))
    places = whole(list(scratch)), whole([each.total for each in matrices])
    step = driver.step(arguments, build, grid, problem.device, *places)
    return Recipe([step, *rest.steps], {**scratch, **rest.scratch})


def _shape_argument(matrix: Partials) -> tuple[Dynamic, ...]:
    width = Dynamic("i64", 1 if matrix.width % 4 else 4, matrix.width)
    return Dynamic("i64", 1, matrix.height), width, Dynamic("i64", 1, matrix.slabs)
