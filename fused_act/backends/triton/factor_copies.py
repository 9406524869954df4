"""The kernel that casts, scales and pads a pass's factors. Each alone is not worth a launch."""

import triton
import triton.language as tl

from fused_act.backends.launches import Grid, Recipe, ceil_div
from fused_act.backends.low_rank import FactorCopiesProblem
from fused_act.backends.triton import launch
from fused_act.backends.triton.driver import Build, Constant, Dynamic
from fused_act.backends.triton.launch import count

# mypy: disable-error-code="no-untyped-def"

_ROWS, _COLUMNS, _THREADS = 64, 32, 128


@triton.jit(repr=lambda _: "fused_act_factor_copies")
def _copy_factors(
    sources, targets, strides, sizes, scales, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    for i in tl.static_range(len(sources)):
        if tl.program_id(1) == i:
            _copy_rows(sources[i], targets[i], strides[i], sizes[i], scales[i], row, COLUMNS)


@triton.jit
def _copy_rows(source, target, strides, sizes, scale, row, COLUMNS: tl.constexpr):
    first, length, rank, width = sizes
    source, target = source + row * strides[0], target + row * strides[2]
    for start in range(0, width, COLUMNS):
        column = (start + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        inside = (row < length) & (column >= first) & (column < first + rank)
        values = tl.load(source + (column - first) * strides[1], inside, 0.0)
        values = tl.where(inside, values.to(tl.float32) * scale, 0.0)
        tl.store(target + column * strides[3], values, (row < length) & (column < width))


def prepare(problem: FactorCopiesProblem) -> Recipe:
    copies = problem.copies
    arguments = (
        tuple(
            tuple(Constant(1) if s == 1 else Dynamic("i64", 1, s) for s in strides)
            for strides in (each.source.strides + each.target.strides for each in copies)
        ),
        tuple(tuple(map(count, (c.first, *c.source.shape, c.target.shape[1]))) for c in copies),
        tuple(Dynamic("fp32", 1, each.scale) for each in copies),
        Constant(_ROWS),
        Constant(_COLUMNS),
    )
    grid = Grid(ceil_div(max(each.source.shape[0] for each in copies), _ROWS), len(copies))
    sides = [each.source for each in copies], [each.target for each in copies]
    build, device = Build(_copy_factors, _THREADS), problem.pointwise.device
    return Recipe([launch.step_over(build, grid, device, *sides, *arguments)])
