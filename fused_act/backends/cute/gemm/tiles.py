"""Which problems the GEMM takes, and with what tile. These are fixed rules, and need no DSL."""

from typing import NamedTuple

from fused_act.backends.launches import ceil_div
from fused_act.backends.problems import VECTOR, GemmProblem, Segment

TILE_K = 64  # one step of the K loop, and one 128-byte swizzle
WARPS = 4  # of a warpgroup


class GemmTile(NamedTuple):
    m: int
    n: int  # gate and up each have half of it in a gated forward
    cluster: int  # blocks that are neighbours along M, and share their loads of B
    consumers: int = 2  # warpgroups
    cooperative: bool = False  # they split each tile's rows, instead of taking turns

    @property
    def sharers(self) -> int:
        """How many consumers work on one tile."""
        return self.consumers if self.cooperative else 1

    @property
    def turns(self) -> int:
        """How many tiles a block works on at once."""
        return self.consumers // self.sharers


# For a GEMM whose epilogue takes longer than its K loop. Two epilogues then run at once.
THREE_CONSUMERS = GemmTile(128, 128, 2, consumers=3)
# Only for a sum of products: it reads the least memory for its work, but hides no epilogue.
COOPERATIVE = GemmTile(128, 256, 2, cooperative=True)
# Microseconds for one step of a block, fitted to an H200 and checked on an H100.
_STEP_TIMES = {
    GemmTile(128, 192, 2): 0.52,
    GemmTile(128, 128, 2): 0.36,
    GemmTile(128, 128, 1): 0.40,
    COOPERATIVE: 0.685,
}
TILES = (*(tile for tile in _STEP_TIMES if not tile.cooperative), THREE_CONSUMERS)


def fits(problem: GemmProblem) -> bool:
    """TMA needs rows of whole 16-byte vectors, and 32-bit coordinates."""
    m, n = problem.pointwise.shape
    return (
        problem.on_hopper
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


def blocks_needed(problem: GemmProblem, tile: GemmTile) -> int:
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
    waves = blocks_needed(problem, THREE_CONSUMERS) / problem.processors
    if problem.parameters:
        return False
    if problem.is_backward:
        return problem.k <= (1024 if len(problem.saved) == 1 else 640) and waves >= 8
    # A gated forward runs its math once for two accumulators, and is slower with a third consumer.
    is_plain = problem.accumulators == len(problem.segments) == 1
    return is_plain and problem.k <= 1024 and waves >= 4


def _fastest(problem: GemmProblem) -> GemmTile:
    offered = [tile for tile in _STEP_TIMES if problem.is_sum_of_products or not tile.cooperative]
    return min(offered, key=lambda tile: _microseconds_with(tile, problem))


def band(problem: GemmProblem, tile: GemmTile) -> int:
    """How many clusters' tiles the scheduler walks down, before it moves along N.

    With 2048 rows the tiles in flight form a near square, which reads the least memory. If the
    weights stay in L2 anyway, writing whole rows is up to 5% faster on an H100.
    """
    rows = 256 if problem.weight_bytes <= 13e6 else 2048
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
    waves = ceil_div(blocks_needed(problem, tile), problem.processors)
    steps = sum(ceil_div(segment.k, TILE_K) for segment in problem.segments)
    step = _STEP_TIMES[tile]
    if tile.n == 128 and steps >= 64 and m > 512 and not problem.is_backward:
        step *= 1.1  # an H100 runs such long loops of the smallest tile up to 40% slower
    loop = max(waves * steps * step, problem.weight_bytes / 3.9e6)
    # TMA is slow to fill the rows past M with zeros.
    loop *= 1 + -m % tile.m / (m + -m % tile.m)
    # Besides the launch, the last epilogue has nothing to hide behind.
    return 1.08 * loop + 7.5 if problem.is_backward else loop + 3.4
