"""A grouped GEMM for a few tokens, with nothing sorted.

The time is that of reading the chosen experts' weights once. A program streams a tile of one
expert's weights through all of K, and finds that expert's rows in the routing by itself.
"""

import triton
import triton.language as tl

from fused_act.backends import devices
from fused_act.backends.architectures import architecture_of
from fused_act.backends.grouping import FEW_ROWS, FEW_TILE_M, GroupedGemmProblem, Unsorted
from fused_act.backends.launches import Grid, Recipe, ceil_div, largest
from fused_act.backends.problems import SCALE_BLOCK
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import grouped, launch
from fused_act.backends.triton.driver import Constant
from fused_act.backends.triton.fp8_weights import uses_fp8_cores
from fused_act.backends.triton.grouped import GroupedTile, work_on_tile
from fused_act.backends.triton.launch import count
from fused_act.backends.triton.overlap import let_next_start, overlapped_build, wait_for_previous

# mypy: disable-error-code="no-untyped-def, assignment"

_THREADS = 128
_RUN = tl.constexpr(32)  # slots
# The best of ten, for both GEMMs and from 1 to 64 tokens. Three programs are resident on Hopper.
_TILE, _STAGES = GroupedTile(FEW_TILE_M, 64, 128), 4
_FP8_TILE, _FP8_STAGES = GroupedTile(FEW_TILE_M, 128, SCALE_BLOCK), 3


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
    # The routing is complete once a GEMM of x has started, so a later one reads it early.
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


def _tile_and_stages(problem: GroupedGemmProblem) -> tuple[GroupedTile, int]:
    if not uses_fp8_cores(problem):  # It takes as many bytes in any dtype.
        return _TILE._replace(k=_TILE.k * 2 // grouped.element_bytes(problem.segments[0])), _STAGES
    # A wider tile quantises the rows half as often, if the experts in use give it enough programs.
    device, wide = problem.pointwise.device, _FP8_TILE._replace(n=2 * _FP8_TILE.n)
    in_use = min(problem.groups, largest(problem.pointwise.shape[0]) // 2)
    is_full = in_use * grouped.column_tiles(problem, wide) >= 5 * devices.processors_of(device)
    return wide if is_full and architecture_of(device).tuning else _FP8_TILE, _FP8_STAGES


def prepare(problem: GroupedGemmProblem, unsorted: Unsorted) -> Recipe:
    pointwise, experts, from_offsets = problem.pointwise, problem.groups, unsorted.top_k is None
    tile, stages = _tile_and_stages(problem)
    rows, is_first = pointwise.shape[0], problem.gathered is not None
    build = overlapped_build(few_tokens, _THREADS, stages, pointwise.device)
    # With fewer slots than experts, a slot's programs serve its expert if no earlier one's do.
    by_slot = not from_offsets and largest(rows) < experts
    grid = Grid(grouped.column_tiles(problem, tile), rows if by_slot else experts)
    runs = ceil_div(min(FEW_ROWS, experts * tile.m), _RUN.value)
    lanes = next_power_of_two(experts if from_offsets else runs)
    constants = map(Constant, (from_offsets, lanes, tile.m, is_first, build.overlapped))
    others = *map(count, (rows, experts, unsorted.top_k or 1, int(by_slot))), *constants
    return Recipe([grouped.tile_step(problem, tile, build, grid, [unsorted.routing], *others)])
