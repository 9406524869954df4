"""Which problems Hopper's GEMM takes, with which of its tiles, and in what estimated time."""

from fused_act.backends import devices
from fused_act.backends.architectures import (
    H200,
    HOPPER,
    THREE_CONSUMERS,
    GemmTile,
    architecture_of,
)
from fused_act.backends.launches import ceil_div
from fused_act.backends.problems import VECTOR, GemmProblem, Segment

TILE_K = 64  # one step of the K loop, and one 128-byte swizzle
WARPS = 4  # of a warpgroup
TILES = (*(tile for tile in H200.gemm_tiles if not tile.cooperative), THREE_CONSUMERS)


def fits(problem: GemmProblem) -> bool:
    """TMA needs rows of whole 16-byte vectors, and 32-bit coordinates."""
    m, n = problem.pointwise.shape
    return (
        architecture_of(problem.pointwise.device) is HOPPER
        and problem.pointwise.dtype.itemsize == 2
        and all(operand.dtype.itemsize == 2 for operand in problem.saved + problem.outputs)
        and not n % VECTOR
        and max(m, n, problem.k) < 2**30
        and all(_segment_fits(segment, n) for segment in problem.segments)
    )


def _segment_fits(segment: Segment, n: int) -> bool:
    return (
        segment.a.dtype.itemsize == 2
        and all(b.dtype == segment.a.dtype for b in segment.b)
        and segment.k > 0
        and not segment.k % VECTOR
        and (segment.b_is_dense_along(0, n) or segment.b_is_dense_along(1, n))
    )


def depth(problem: GemmProblem, segment: Segment) -> int:
    """How much of a step is multiplied. A low-rank term may fill only a quarter or a half."""
    is_term = segment.k < problem.segments[0].k
    return next((k for k in (16, 32) if is_term and segment.k <= k), TILE_K)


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
    if problem.parameters:
        return False
    if problem.is_backward:
        return problem.k <= (1024 if len(problem.saved) == 1 else 640) and waves >= 8
    # A gated forward runs its math once for two accumulators, and is slower with a third consumer.
    is_plain = problem.accumulators == len(problem.segments) == 1
    return is_plain and problem.k <= 1024 and waves >= 4


def _fastest(problem: GemmProblem) -> GemmTile:
    offered = [
        tile for tile in H200.gemm_tiles if problem.is_sum_of_products or not tile.cooperative
    ]
    return min(offered, key=lambda tile: _microseconds_with(tile, problem))


def raster_group(problem: GemmProblem, tile: GemmTile) -> int:
    """How many clusters' tiles the scheduler walks down, before it moves along N.

    With 2048 rows the tiles in flight form a near square, which reads the least memory. If the
    weights stay in L2 anyway, writing whole rows is up to 5% faster on an H100.
    """
    rows = 256 if problem.weight_bytes <= H200.l2_bytes else 2048
    return rows // (tile.m * tile.cluster)


def column_partials(problem: GemmProblem) -> int:
    """The rows of a buffer of column sums: one for each warp of each tile along M."""
    return WARPS * ceil_div(problem.m_bucket, choose(problem).m)


def row_partials(problem: GemmProblem) -> int:
    """The rows of a buffer of row sums: one for each tile along N."""
    return ceil_div(problem.pointwise.shape[1] * problem.accumulators, choose(problem).n)


def microseconds(problem: GemmProblem) -> float:
    """cuBLAS, whose tiles are finer, wins where ours are too few to fill the GPU evenly."""
    return _microseconds_with(_fastest(problem), problem)


def _microseconds_with(tile: GemmTile, problem: GemmProblem) -> float:
    m = problem.m_bucket
    waves = ceil_div(ctas_needed(problem, tile), devices.processors_of(problem.pointwise.device))
    steps = sum(ceil_div(segment.k, TILE_K) for segment in problem.segments)
    step = H200.gemm_tiles[tile]
    if tile.n == 128 and steps >= 64 and m > 512 and not problem.is_backward:
        step *= 1.1  # an H100 runs such long loops of the smallest tile up to 40% slower
    loop = max(waves * steps * step, problem.weight_bytes / H200.gemm_bandwidth)
    # TMA is slow to fill the rows past M with zeros.
    loop *= 1 + -m % tile.m / (m + -m % tile.m)
    return (1.08 * loop if problem.is_backward else loop) + H200.gemm_overheads[problem.is_backward]
