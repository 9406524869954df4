"""What a mixture of experts asks of a back end: routing, and GEMMs over groups of rows.

A slot is one of a token's top-k choices. Sorted by expert, the slots become rows, and an expert's
rows are its group. Rows past the last group are neither read nor written.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fused_act.backends.launches import ceil_div
from fused_act.backends.operands import Operand
from fused_act.backends.problems import GemmProblem

TILE_M = 128  # the rows of a tile in ``Routing.tiles``
# A forward of at most so many rows need not sort them. Its tiles have fewer rows too.
FEW_ROWS, FEW_TILE_M = 1024, 16
# The routing kernels hold one number for each expert in registers, and count rows in 32 bits.
MAX_GROUPS, MAX_ROWS = 4096, 2**30


class Routing(NamedTuple):
    """For ``expert_ids = [[2, 0], [-1, 2]]`` and three experts, it holds the values shown.

    Rows that come sorted have no ``tokens`` and no ``rows``. Only kernels need the last two fields.
    Kernels find each buffer under its field's name.
    """

    bounds: Operand  # (E + 1,), where each group starts: [0, 1, 1, 3]
    scales: Operand | None = None  # (R,), each row's weight, in the dtype of the arithmetic
    tokens: Operand | None = None  # (R,), each row's token: [0, 0, 1, any]
    rows: Operand | None = None  # (T, K), each slot's row: [[1, 0], [-1, 2]]
    tile_bounds: Operand | None = None  # (E + 1,), where each group's tiles start: [0, 1, 1, 2]
    # A group's tiles are divided into raster groups, whose rows stay in L2. Each tile has its
    # raster group's expert, first tile, first row and number of rows: [[0, 0, 0, 1], [2, 1, 1, 2]]
    tiles: Operand | None = None

    @property
    def groups(self) -> int:
        return self.bounds.shape[0] - 1


class Router(Protocol):
    """Writes the work between the GEMMs into a program. Every operand is dense."""

    def sort(self, ids: Operand, weights: Operand, routing: Routing) -> Routing:
        """Fills the routing, and adds any tiles. The sort is stable, so all backends agree."""

    def from_offsets(self, offsets: Operand, rows: Operand, routing: Routing) -> Routing:
        """The same. It clamps each offset between the one before it and the number of rows."""

    def combine(
        self, results: Operand, rows: Operand, weights: Operand | None, experts: int = 0
    ) -> Operand:
        """Adds up each token's rows, in the order of its slots.

        With ``experts`` nothing was sorted, and ``rows`` are the ids.
        """

    def clear_tail(self, matrices: Sequence[Operand], bounds: Operand) -> None:
        """Zeroes the rows past the last group."""

    def clear_empty_groups(self, stack: Operand, bounds: Operand) -> None:
        """Zeroes the matrix of each group that has no row."""

    def group_sums(self, matrix: Operand, routing: Routing) -> Operand:
        """The (E, N) sums over each group, by any ``tokens`` and ``scales``, before rounding."""


def max_tiles(rows: int, groups: int) -> int:
    return rows // TILE_M + min(rows, groups)


def are_few(rows: int, groups: int) -> bool:
    """An expert with more rows than a tile reads its weights again, so most must have fewer."""
    return rows <= min(FEW_ROWS, max(FEW_TILE_M, groups * FEW_TILE_M // 2))


class Unsorted(NamedTuple):
    """The routing as the caller gave it, in which a GEMM finds its rows. Row r is slot r's."""

    routing: Operand  # (T, K) ids, or (E,) offsets

    @property
    def top_k(self) -> int | None:
        return self.routing.shape[1] if self.routing.shape[1:] else None


@dataclass(frozen=True)
class GroupedGemmProblem(GemmProblem):
    """A GEMM for each group. A stacked operand has the stride of its experts last.

    Usually the groups divide M, and each has its own B and biases. For a weight's gradient they
    divide K, in FP8 by whole tiles, and each has its own output. A kernel finds the routing by the
    names of its fields.
    """

    groups: int = 1
    along_k: bool = False
    gathered: str | None = None  # the operand whose row r is its tensor's row ``tokens[r]``
    unsorted: Unsorted | None = None
    scales: Operand | None = None  # (M,), if the math is scaled
    is_low_rank: bool = False  # M or N is a LoRA's rank, so reading the other operand bounds it
    alpha: float = 1.0  # which multiplies a low-rank gradient
    tf32: bool = False  # whether float32 operands may be rounded to that
    # What ATen could do in its place: call F.grouped_mm, or loop, which no CUDA graph can hold.
    suits_grouped_mm: bool = False
    may_wait: bool = True

    @property
    def flops(self) -> int:
        m, n = self.pointwise.shape
        return 2 * m * n * self.k * self.accumulators

    @property
    def interleaves_b(self) -> bool:
        """Whether gate and up alternate in one weight, which can then be read as a whole."""
        return self.accumulators == 2 and self.pointwise.layout == "interleaved"

    def partials(self, per_tile: int, tile_n: int) -> dict[str, tuple[int, ...]]:
        """The buffers' shapes, for a kernel that writes so many rows of column sums for a tile."""
        m, n = self.pointwise.shape
        tiles, across = max_tiles(m, self.groups), ceil_div(n, tile_n)
        by_column = {sums.name: (tiles, per_tile, sums.strides[0]) for _, sums in self.column_sums}
        return by_column | {sums.name: (across, m) for _, sums in self.row_sums}
