"""A few tokens through their experts: two GEMMs and the sum over top-k, with nothing sorted.

The time is that of reading the chosen experts' weights once. A program streams a tile of one
expert's weights through all of K, and finds that expert's rows in the routing by itself.
"""

import triton
import triton.language as tl

from fused_act.backends.grouping import FEW_ROWS, FewTokensProblem, GroupedGemmProblem
from fused_act.backends.launches import Grid, Recipe, Step, ceil_div, largest
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import combine, grouped, launch
from fused_act.backends.triton.driver import Constant
from fused_act.backends.triton.grouped import GroupedTile, work_on_tile
from fused_act.backends.triton.launch import count
from fused_act.backends.triton.overlap import let_next_start, overlapped_build, wait_for_previous

# mypy: disable-error-code="no-untyped-def, assignment"

_THREADS = 128
_RUN = tl.constexpr(32)  # slots
# The best of ten, for both GEMMs and from 1 to 64 tokens. Three programs are resident on Hopper.
_TILE, _STAGES = GroupedTile(16, 64, 128), 4


@triton.jit
def _matches(ids, rows, expert, runs):
    """1 for each slot of those runs that goes to the expert, and the slots."""
    slot = runs[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    return ((tl.load(ids + slot, slot < rows, -1) == expert) & (expert >= 0)).to(tl.int32), slot


@triton.jit(repr=launch.named_after_math("_few_tokens"))
def few_tokens(
    inputs,
    outputs,
    layout,
    MATH: tl.constexpr,
    FORM: tl.constexpr,
    rows,
    experts,
    top_k,
    by_slot,
    FROM_OFFSETS: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    IS_FIRST: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):
    """The first input is the ids or the offsets. Row r of the result is slot r's."""
    # The routing is complete once the first GEMM has started, so the last reads it early.
    if IS_FIRST:
        wait_for_previous(OVERLAPPED)
    let_next_start(OVERLAPPED)
    expert, lane = tl.program_id(1), tl.arange(0, LANES)
    if FROM_OFFSETS:
        ends = tl.load(inputs[0] + lane, lane <= expert, 0)
        ends = tl.minimum(tl.maximum(ends, 0), rows).to(tl.int32)
        start = tl.max(tl.where(lane < expert, ends, 0), 0)
        size = tl.max(ends, 0) - start
    else:
        by_slot, own = by_slot != 0, expert
        chosen = tl.where(by_slot, tl.load(inputs[0] + own, by_slot, 0), own)
        expert = tl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(tl.int32)
        matches, slot = _matches(inputs[0], rows, expert, lane)
        # Both sums in one, each in its own half of the word.
        counts = tl.sum(tl.where(by_slot & (slot < own), matches << 16, matches), 1)
        size = tl.sum(counts, 0)
        size, ends = tl.where(size >> 16 > 0, 0, size), tl.cumsum(counts, 0)
    for first in range(0, size, TILE):
        rank = first + tl.arange(0, TILE)
        if FROM_OFFSETS:
            row = start + rank
        else:
            # In two levels: first the run of slots in which each row lies, and then its place.
            passed = ends[None, :] <= rank[:, None]
            found = tl.sum(tl.where(passed, counts[None, :] + (1 << 16), 0), 1)
            run, left = found >> 16, rank - (found & 0xFFFF)
            ranks = tl.cumsum(_matches(inputs[0], rows, expert, run)[0], 1)
            row = run * _RUN + tl.sum((ranks <= left[:, None]).to(tl.int32), 1)
        if not IS_FIRST:
            wait_for_previous(OVERLAPPED)
        sources, place = row // top_k if IS_FIRST else row, (expert, 0, tl.program_id(0))
        work_on_tile(inputs, outputs, layout, MATH, FORM, place, sources, row, rank < size)
    # Or this launch could end before the first, and the next kernel would overtake that.
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_previous(OVERLAPPED and not IS_FIRST)


def fits(problem: FewTokensProblem) -> bool:
    """An expert with more rows than a tile reads its weights again, so most must have fewer."""
    rows, tile = largest(problem.pointwise.shape[0]), _TILE.m
    limit = min(FEW_ROWS, max(tile, problem.first.groups * tile // 2))
    return rows <= limit


def _gemm_step(problem: FewTokensProblem, gemm: GroupedGemmProblem) -> Step:
    is_first, from_offsets = gemm is problem.first, problem.weights is None
    tile = _TILE._replace(k=_TILE.k * 2 // gemm.pointwise.dtype.itemsize)  # as many bytes
    rows, experts = gemm.pointwise.shape[0], gemm.groups
    build = overlapped_build(few_tokens, _THREADS, _STAGES, gemm.pointwise.device)
    # With fewer slots than experts, a slot's programs serve its expert if no earlier one's do.
    by_slot = not from_offsets and largest(rows) < experts
    grid = Grid(grouped.column_tiles(gemm, tile), rows if by_slot else experts)
    runs = ceil_div(min(FEW_ROWS, experts * tile.m), _RUN.value)
    lanes = next_power_of_two(experts if from_offsets else runs)
    constants = map(Constant, (from_offsets, lanes, tile.m, is_first, build.overlapped))
    sizes = map(count, (rows, experts, problem.top_k, int(by_slot)))
    return grouped.tile_step(gemm, tile, build, grid, [problem.routing], *sizes, *constants)


def prepare(problem: FewTokensProblem) -> Recipe:
    first, last, routing, weights, y, _ = problem
    if weights is None:
        final = combine.cleared_tail(first.pointwise.device, y, routing)
    else:
        operands = last.outputs[0], routing, weights, y
        final = combine.token_sums(first.pointwise.device, *operands, first.groups)
    return Recipe([_gemm_step(problem, first), _gemm_step(problem, last), final])
