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
    consumers: int = 2


class Staging(NamedTuple):
    """How a warp moves its part of a tile through shared memory, in chunks."""

    rows: int = 16
    columns: int = 32
    load_slots: int = 2
    store_slots: int = 1
    prefetch: int = 0
    hints: int = 0
    late: bool = False
    band: int = 2048
    strips: int = 1


# Microseconds for one step of a block, fitted to an H200.
_STEP_TIMES = {
    GemmTile(128, 192, 2): 0.52,
    GemmTile(128, 128, 2): 0.36,
    GemmTile(128, 128, 1): 0.40,
}
TILES = tuple(_STEP_TIMES)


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


def blocks_needed(problem: GemmProblem, tile: GemmTile) -> int:
    m, n = problem.m_bucket, problem.pointwise.shape[1]
    m_tiles = ceil_div(m, tile.m * tile.cluster) * tile.cluster
    return m_tiles * ceil_div(n * problem.accumulators, tile.n)


def choose(problem: GemmProblem) -> GemmTile:
    return min(TILES, key=lambda tile: _microseconds_with(tile, problem))


def staging(problem: GemmProblem, tile: GemmTile) -> Staging:
    return Staging()


def column_partials(problem: GemmProblem) -> int:
    """The rows of a buffer of column sums: one for each warp of each tile along M."""
    return WARPS * ceil_div(problem.m_bucket, choose(problem).m)


def row_partials(problem: GemmProblem) -> int:
    """The rows of a buffer of row sums: one for each tile along N."""
    return ceil_div(problem.pointwise.shape[1] * problem.accumulators, choose(problem).n)


def microseconds(problem: GemmProblem) -> float:
    """cuBLAS, whose tiles are finer, wins where ours are too few to fill the GPU evenly."""
    return _microseconds_with(choose(problem), problem)


def _microseconds_with(tile: GemmTile, problem: GemmProblem) -> float:
    m = problem.m_bucket
    waves = ceil_div(blocks_needed(problem, tile), problem.processors)
    steps = sum(ceil_div(segment.k, TILE_K) for segment in problem.segments)
    loop = max(waves * steps * _STEP_TIMES[tile], problem.weight_bytes / 3.9e6)
    # TMA is slow to fill the rows past M with zeros.
    loop *= 1 + -m % tile.m / (m + -m % tile.m)
    # Besides the launch, the last epilogue has nothing to hide behind.
    return 1.08 * loop + 7.5 if problem.is_backward else loop + 3.4
