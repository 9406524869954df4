"""The kernel that casts, scales and pads a pass's factors. Each alone is not worth a launch."""

import math

import triton
import triton.language as tl

from fused_act.backends.launches import Grid, Recipe, ceil_div
from fused_act.backends.low_rank import FactorCopiesProblem
from fused_act.backends.triton import launch
from fused_act.backends.triton.driver import Build, Constant, Dynamic
from fused_act.backends.triton.launch import extent

# mypy: disable-error-code="no-untyped-def"

_THREADS = 128
# Experts, rows and columns. In PEFT's b, the experts are the dimension that is dense in memory.
_TILE, _ACROSS_EXPERTS = (1, 128, 16), (32, 4, 16)


@triton.jit(repr=lambda _: "fused_act_factor_copies")
def _copy_factors(sources, targets, strides, sizes, scales, tiles):
    for i in tl.static_range(len(sources)):
        if tl.program_id(1) == i:
            _copy_rows(sources[i], targets[i], strides[i], sizes[i], scales[i], tiles[i])


@triton.jit
def _copy_rows(source, target, strides, sizes, scale, TILE):
    first, experts, length, rank, width = sizes
    number, down = tl.program_id(0).to(tl.int64), tl.maximum(tl.cdiv(length, TILE[1]), 1)
    expert = (number // down * TILE[0] + tl.arange(0, TILE[0]))[:, None, None]
    row = (number % down * TILE[1] + tl.arange(0, TILE[1]))[None, :, None]
    source += expert * strides[0] + row * strides[1]
    target += expert * strides[3] + row * strides[4]
    exists = (expert < experts) & (row < length)
    for start in range(0, width, TILE[2]):
        column = (start + tl.arange(0, TILE[2])).to(tl.int64)[None, None, :]
        inside = exists & (column >= first) & (column < first + rank)
        values = tl.load(source + (column - first) * strides[2], inside, 0.0)
        values = tl.where(inside, values.to(tl.float32) * scale, 0.0)
        tl.store(target + column * strides[5], values, exists & (column < width))


def prepare(problem: FactorCopiesProblem) -> Recipe:
    copies = problem.copies
    sources = [each.source.as_stack() for each in copies]
    targets = [each.target.as_stack() for each in copies]
    tiles = [_ACROSS_EXPERTS if each.strides[0] == 1 else _TILE for each in sources]
    arguments = (
        tuple(launch.strides(s) + launch.strides(t) for s, t in zip(sources, targets)),
        tuple(
            tuple(map(extent, (copy.first, *source.shape, copy.target.shape[-1])))
            for copy, source in zip(copies, sources)
        ),
        tuple(Dynamic("fp32", 1, each.scale) for each in copies),
        tuple(tuple(map(Constant, tile)) for tile in tiles),
    )
    programs = (math.prod(map(ceil_div, s.shape[:2], tile)) for s, tile in zip(sources, tiles))
    build, grid = Build(_copy_factors, _THREADS), Grid(max(1, *programs), len(copies))
    device = problem.pointwise.device
    return Recipe([launch.step_over(build, grid, device, sources, targets, *arguments)])
