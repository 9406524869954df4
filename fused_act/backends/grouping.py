"""What a mixture of experts asks of a back end: routing, and GEMMs over groups of rows.

A slot is one of a token's top-k choices. Sorted by expert, the slots become rows, and an expert's
rows are its group. Rows past the last group are neither read nor written.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fused_act.backends.launches import ceil_div
from fused_act.backends.problems import GemmProblem, Operand, PointwiseProblem

TILE_M = 128  # the rows of a tile in ``Routing.tiles``
FEW_ROWS = 1024  # the most that a forward takes without sorting
# The routing kernels hold one number for each expert in registers, and count rows in 32 bits.
MAX_GROUPS, MAX_ROWS = 4096, 2**30


class Routing(NamedTuple):
    """For ``expert_ids = [[2, 0], [-1, 2]]`` and three experts, it holds the values shown.

    Rows that come sorted have no ``tokens`` and no ``rows``. Only kernels need the last two fields.
    """

    bounds: Tensor  # (E + 1,), where each group starts: [0, 1, 1, 3]
    scales: Tensor | None = None  # (R,), each row's weight, in the dtype of the arithmetic
    tokens: Tensor | None = None  # (R,), each row's token: [0, 0, 1, any]
    rows: Tensor | None = None  # (T, K), each slot's row: [[1, 0], [-1, 2]]
    tile_bounds: Tensor | None = None  # (E + 1,), where each group's tiles start: [0, 1, 1, 2]
    # A group's tiles are divided into bands, whose rows stay in L2. Each tile has its band's
    # expert, first tile, first row and number of rows: [[0, 0, 0, 1], [2, 1, 1, 2]]
    tiles: Tensor | None = None


class Router(Protocol):
    """The work between the GEMMs. Every tensor is contiguous and aligned."""

    def sort(self, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        """A stable sort, so that every back end gives a slot the same row."""

    def from_offsets(self, offsets: Tensor, rows: int) -> Routing:
        """Clamps each offset between the one before it and ``rows``."""

    def combine(self, results: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        """Adds up each token's rows, in the order of its slots."""

    def clear_tail(self, matrix: Tensor, bounds: Tensor) -> None:
        """Zeroes the rows past the last group."""

    def group_sums(self, matrix: Tensor, routing: Routing) -> Tensor:
        """The (E, N) sums over each group, by any ``tokens`` and ``scales``, before rounding."""


def max_tiles(rows: int, groups: int) -> int:
    return rows // TILE_M + min(rows, groups)


@dataclass(frozen=True)
class GroupedGemmProblem(GemmProblem):
    """A GEMM for each group. A stacked operand has the stride of its experts last.

    Usually the groups divide M, and each has its own B and biases. For a weight's gradient they
    divide K, and each has its own output. A kernel finds the routing by the names of its fields.
    """

    groups: int = 1
    along_k: bool = False
    gathered: str | None = None  # the operand whose row r is its tensor's row ``tokens[r]``
    scales: Operand | None = None  # (M,), if the math is scaled
    tf32: bool = False  # whether float32 operands may be rounded to that

    @property
    def interleaves_b(self) -> bool:
        """Whether gate and up alternate in one weight, which can then be read as a whole."""
        return self.accumulators == 2 and self.pointwise.layout == "interleaved"

    @property
    def is_plain(self) -> bool:
        """Whether the epilogue only rounds and stores."""
        math = self.pointwise.math
        return math.variant.formula.name == "_identity" and not (math.scaled or self.is_backward)

    def partials(self, per_tile: int, tile_n: int) -> dict[str, tuple[int, ...]]:
        """The buffers' shapes, for a kernel that writes so many rows of column sums for a tile."""
        m, n = self.pointwise.shape
        tiles, across = max_tiles(m, self.groups), ceil_div(n, tile_n)
        by_column = {sums.name: (tiles, per_tile, sums.strides[0]) for _, sums in self.column_sums}
        return by_column | {sums.name: (across, m) for _, sums in self.row_sums}


class FewTokensProblem(NamedTuple):
    """A whole forward, whose GEMMs find their rows in the unsorted routing.

    Its recipe has the scratch "value", which ``first`` writes and ``last`` reads, and for unsorted
    tokens "results", which ``last`` writes. The output is "y".
    """

    first: GroupedGemmProblem
    last: GroupedGemmProblem
    routing: Operand  # expert ids, or offsets
    weights: Operand | None  # of the slots. Sorted rows have none.
    top_k: int

    @property
    def pointwise(self) -> PointwiseProblem:
        return self.first.pointwise
