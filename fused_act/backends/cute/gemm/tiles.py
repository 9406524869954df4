"""Which problems Hopper's GEMM takes, with which of its tiles, and in what estimated time."""

from collections.abc import Mapping

import torch

from fused_act.backends import devices
from fused_act.backends.architectures import (
    H200,
    HOPPER,
    THREE_CONSUMERS,
    GemmTile,
    architecture_of,
)
from fused_act.backends.cute.gemm import scaling
from fused_act.backends.launches import ceil_div
from fused_act.backends.problems import SCALE_BLOCK, VECTOR, GemmProblem, Segment

STEP_BYTES = 128  # of a row in one step of the K loop, which is one swizzle
TILE_K = STEP_BYTES // 2  # a step in 16 bits
WARPS = 4  # of a warpgroup
TILES = (*(tile for tile in H200.gemm_tiles if not tile.cooperative), THREE_CONSUMERS)


def fits(problem: GemmProblem) -> bool:
    """TMA needs rows of whole 16-byte vectors, and 32-bit coordinates."""
    m, n = problem.pointwise.shape
    return (
        architecture_of(problem.pointwise.device) is HOPPER
        and problem.pointwise.dtype.itemsize == 2
        and all(operand.dtype.itemsize == 2 for operand in problem.saved)
        and all(output.dtype.itemsize == 2 or problem.accumulates for output in problem.outputs)
        and scaling.fits(problem)
        and not n % VECTOR
        and max(m, n, problem.k) < 2**30
        and all(scaling.is_fp8(each) or _segment_fits(each, n) for each in problem.segments)
    )


def _segment_fits(segment: Segment, n: int) -> bool:
    return (
        segment.a.dtype.itemsize == 2
        and all(b.dtype == segment.a.dtype for b in segment.b)
        and segment.k > 0
        and not segment.k % VECTOR
        and (segment.b_is_dense_along(0, n) or segment.b_is_dense_along(1, n))
    )


def step_of(dtype: torch.dtype) -> int:
    return STEP_BYTES // dtype.itemsize


def depth(problem: GemmProblem, segment: Segment) -> int:
    """How much of a step is multiplied. A low-rank term may fill only a quarter or a half."""
    is_term = segment.k < problem.segments[0].k and not scaling.is_fp8(segment)
    return next((k for k in (16, 32) if is_term and segment.k <= k), step_of(segment.a.dtype))


def ctas_needed(problem: GemmProblem, tile: GemmTile) -> int:
    m, n = problem.m_bucket, problem.pointwise.shape[1]
    m_tiles = ceil_div(m, tile.m * tile.cluster) * tile.cluster
    return m_tiles * ceil_div(n * problem.accumulators, tile.n)


def choose(problem: GemmProblem) -> GemmTile:
    if not _waits_for_epilogues(problem):
        return _fastest(problem)
    # With more sums they would spill. The tile's size must stay, since it shapes the sums' buffers.
    several_sums = len(problem.column_sums + problem.row_sums) > 1
    return THREE_CONSUMERS._replace(consumers=2) if several_sums else THREE_CONSUMERS


def _waits_for_epilogues(problem: GemmProblem) -> bool:
    """Whether a third consumer is worth its shared memory, and 80 of each consumer's registers."""
    waves = ctas_needed(problem, THREE_CONSUMERS) / devices.processors_of(problem.pointwise.device)
    if problem.parameters or scaling.is_fp8(problem.segments[0]):
        return False
    if problem.is_backward:
        return problem.k <= (1024 if len(problem.saved) == 1 else 640) and waves >= 8
    # A gated forward runs its math once for two accumulators, and is slower with a third consumer.
    is_plain = problem.accumulators == len(problem.segments) == 1
    return is_plain and problem.k <= 1024 and waves >= 4


def offered(problem: GemmProblem) -> Mapping[GemmTile, float]:
    """The tiles that can serve, each with its time for one step."""
    if not scaling.is_fp8(problem.segments[0]):
        times = H200.gemm_tiles.items()
        return {t: time for t, time in times if problem.is_sum_of_products or not t.cooperative}
    # A tile must hold all the columns that share an output's scale.
    columns = problem.accumulators * (SCALE_BLOCK if problem.casts else 32)
    times = (H200.promoted_tiles if scaling.promotes(problem) else H200.gemm_tiles).items()
    return {tile: time for tile, time in times if not tile.n % columns}


def _fastest(problem: GemmProblem) -> GemmTile:
    return min(offered(problem), key=lambda tile: _microseconds_with(tile, problem))


def raster_group(problem: GemmProblem, tile: GemmTile) -> int:
    """How many clusters' tiles the scheduler walks down, before it moves along N.

    With 2048 rows the tiles in flight form a near square, which reads the least memory. If the
    weights stay in L2 anyway, writing whole rows is up to 5% faster on an H100.
    """
    rows = 256 if problem.weight_bytes <= H200.l2_bytes else 2048
    return rows // (tile.m * tile.cluster)


def column_partials(problem: GemmProblem) -> int:
    """The rows of a buffer of column sums: one for each warp of each tile along M."""
    tile = choose(problem)
    return WARPS * tile.sharers * ceil_div(problem.m_bucket, tile.m)


def row_partials(problem: GemmProblem) -> int:
    """The rows of a buffer of row sums: one for each tile along N."""
    return ceil_div(problem.pointwise.shape[1] * problem.accumulators, choose(problem).n)


def microseconds(problem: GemmProblem) -> float:
    """cuBLAS, whose tiles are finer, wins where ours are too few to fill the GPU evenly."""
    return _microseconds_with(_fastest(problem), problem)


def _microseconds_with(tile: GemmTile, problem: GemmProblem) -> float:
    m = problem.m_bucket
    waves = ceil_div(ctas_needed(problem, tile), devices.processors_of(problem.pointwise.device))
    steps = sum(ceil_div(segment.k, step_of(segment.a.dtype)) for segment in problem.segments)
    step = offered(problem)[tile]
    if tile.n == 128 and steps >= 64 and m > 512 and not problem.is_backward:
        step *= 1.1  # an H100 runs such long loops of the smallest tile up to 40% slower
    loop = max(waves * steps * step, problem.weight_bytes / H200.gemm_bandwidth)
    # TMA is slow to fill the rows past M with zeros. Promotion hides most of that.
    loop *= 1 + -m % tile.m / (m + -m % tile.m) / (3 if scaling.promotes(problem) else 1)
    if tile.cooperative and scaling.is_fp8(problem.segments[0]):
        work = 2 if problem.is_backward else 0 if problem.is_plain else 1
        loop += waves * H200.open_epilogues[work] * tile.n / 256
    return (1.08 * loop if problem.is_backward else loop) + H200.gemm_overheads[problem.is_backward]
