"""One pass over a few (M, N) matrices that does their thin matmuls on the way.

A thin matmul costs what reading its large operand costs. So the pass adds low-rank terms to the
matrices, applies the math, and multiplies the results by thin factors while it holds them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fused_act.backends.problems import Operand, PointwiseProblem


class TermOperands(NamedTuple):
    """Adds ``keep * (thin @ factor.T)`` to a matrix. The sum is rounded to the matrix's dtype."""

    matrix: int
    rank: int
    thin: Operand  # (M, rank)
    factor: Operand  # (N, rank)
    keep: Operand | None  # (M, N), bool


class ProductOperands(NamedTuple):
    """``scale * (keep * result) @ factor``, or the same of the transposed result."""

    result: int
    rank: int
    factor: Operand  # (N, rank), or (M, rank) for the transposed result
    keep: Operand | None
    scale: float
    total: Operand  # (M, rank) or (N, rank). It or its transpose is contiguous.


@dataclass(frozen=True)
class LowRankProblem:
    """The results are the matrices with their terms, and then what the math makes of those."""

    pointwise: PointwiseProblem  # whose shape is (M, N)
    matrices: tuple[Operand, ...]
    terms: tuple[TermOperands, ...]
    stored: tuple[tuple[int, Operand], ...]  # each with the index of its result
    row_products: tuple[ProductOperands, ...]  # which sum over N
    column_products: tuple[ProductOperands, ...]  # which sum over M

    @property
    def matmuls(self) -> list[TermOperands | ProductOperands]:
        return [*self.terms, *self.row_products, *self.column_products]

    @property
    def masks(self) -> list[Operand]:
        return list(dict.fromkeys(each.keep for each in self.matmuls if each.keep))


class CopyOperands(NamedTuple):
    """Fills the target with zeros, and from its ``first`` column on with the scaled source."""

    source: Operand  # (length, rank)
    target: Operand  # (length, width)
    length: int
    rank: int
    width: int
    first: int
    scale: float


class FactorCopiesProblem(NamedTuple):
    pointwise: PointwiseProblem  # of the pass that needs them
    copies: tuple[CopyOperands, ...]
