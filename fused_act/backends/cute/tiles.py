"""Which products the GEMM takes, and with what tile. A rule, never tuning. It needs no DSL."""

from typing import NamedTuple

from fused_act.backends.problems import GemmProblem
from fused_act.backends.tiling import VECTOR, ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int  # of the accumulator, which gate and up share in a gated forward
    cluster: int


# Microseconds for a block to advance its tile by a depth of 64, fitted to an H200.
_STEP_TIMES = {Tile(128, 192, 2): 0.52, Tile(128, 128, 2): 0.36, Tile(128, 128, 1): 0.40}
TILES = tuple(_STEP_TIMES)


def fits(problem: GemmProblem) -> bool:
    """The copy engine needs rows of whole 16-byte vectors, and 32-bit coordinates."""
    rows, width = problem.pointwise.shape
    return (
        problem.on_hopper
        and len(problem.segments) == 1
        and problem.pointwise.dtype.itemsize == 2
        and problem.k > 0
        and not (width % VECTOR or problem.k % VECTOR)
        and max(rows, width, problem.k) < 2**30
        and (
            problem.segments[0].b_is_dense_along(0, problem.pointwise.shape[1])
            or problem.segments[0].b_is_dense_along(1, problem.pointwise.shape[1])
        )
    )


def blocks_needed(problem: GemmProblem, tile: Tile) -> int:
    rows, width = problem.pointwise.shape
    row_tiles = ceil_div(rows, tile.rows * tile.cluster) * tile.cluster
    return row_tiles * ceil_div(width * problem.accumulators, tile.columns)


def choose(problem: GemmProblem) -> Tile:
    return min(TILES, key=lambda tile: _time(problem, tile))


def microseconds(problem: GemmProblem) -> float:
    """cuBLAS, whose tiles are finer, wins where ours are too few to fill the GPU evenly."""
    return _time(problem, choose(problem))


def _time(problem: GemmProblem, tile: Tile) -> float:
    """An estimate in microseconds."""
    rows = problem.pointwise.shape[0]
    waves = ceil_div(blocks_needed(problem, tile), problem.processors)
    loop = waves * ceil_div(problem.k, 64) * _STEP_TIMES[tile]
    loop = max(loop, problem.weight_bytes / 3.9e6)
    # The copy engine is slow to fill rows past the edge with zeros.
    loop *= 1 + -rows % tile.rows / (rows + -rows % tile.rows)
    # Besides the launch, the last epilogue has nothing to hide behind.
    return 1.08 * loop + 7.5 if problem.is_backward else loop + 3.4
