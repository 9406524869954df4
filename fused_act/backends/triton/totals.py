"""Adds up the partial sums of a backward kernel, in an order that only their shapes decide."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fused_act.backends.problems import Launcher, PointwiseProblem, Runner, Tensors, runner_for
from fused_act.backends.tiling import Bucket, ceil_div, next_power_of_two
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.driver import Constant, Dynamic

# mypy: disable-error-code="no-untyped-def"

Shapes = Sequence[tuple[int, int]]

_TILE = Bucket(4096, 256)
# A program's tiles. A taller matrix is added up in slabs, whose sums take another launch.
_STEPS = 4


@triton.jit(repr=launch.named_after_math("_totals"))
def _add_up(partials, totals, shapes, MATH: tl.constexpr, tiles, STEPS: tl.constexpr):
    """Sums each slab of each matrix over its rows. One launch for all, since it is short."""
    for i in tl.static_range(len(partials)):
        height, width = shapes[i]
        if tl.program_id(1) == i:
            _add_up_slab(partials[i], totals[i], height, width, tiles[i][0], tiles[i][1], STEPS)


@triton.jit
def _add_up_slab(
    partial, total, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr
):
    column_tiles = tl.cdiv(width, COLUMNS).to(tl.int32)
    slab = (tl.program_id(0) // column_tiles).to(tl.int64)
    start = slab * (STEPS * ROWS)
    if start < height:
        column = (tl.program_id(0) % column_tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in tl.static_range(STEPS):
            row = start + step * ROWS + tl.arange(0, ROWS)[:, None]
            inside = (row < height) & (column < width)
            sums += tl.load(partial + row * width + column, inside, 0.0)
        tl.store(total + slab * width + column, tl.sum(sums, 0), column < width)


def _tile(height: int, width: int) -> tuple[int, int]:
    rows = 8 if height <= 8 else 64 if height <= 256 else 512
    columns = min(_TILE.elements // rows, next_power_of_two(width))
    return _TILE.elements // columns, columns


def allocate(shapes: Shapes, device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=torch.float32, device=device) for shape in shapes]


def prepare(problem: PointwiseProblem, shapes: Shapes) -> Runner:
    """The runner takes a matrix of each shape, and writes the sums of its columns."""
    tiles = [_tile(*shape) for shape in shapes]
    shorter = [(ceil_div(h, _STEPS * rows), w) for (h, w), (rows, _) in zip(shapes, tiles)]

    def launcher(_: object, partials: Tensors, totals: Tensors, aligned: bool) -> Launcher:
        arguments = (
            launch.pointers(partials, aligned),
            launch.pointers(totals, aligned),
            tuple((Dynamic("i64", 1, h), Dynamic("i64", 1 if w % 4 else 4, w)) for h, w in shapes),
            Constant(launch.function_of(problem)),
            tuple(tuple(map(Constant, tile)) for tile in tiles),
            Constant(_STEPS),
        )
        programs = max(n * ceil_div(width, tile[1]) for (n, width), tile in zip(shorter, tiles))
        build = driver.Build(_add_up, _TILE.threads)
        return driver.launcher(arguments, build, (programs, len(shapes), 1), problem.device)

    add_slabs = runner_for(problem, launcher)
    if all(height == 1 for height, _ in shorter):
        return add_slabs
    add_rest = prepare(problem, shorter)

    def run(partials: Tensors, totals: Tensors) -> None:
        sums = allocate(shorter, problem.device)
        add_slabs(partials, sums)
        add_rest(sums, totals)

    return run
