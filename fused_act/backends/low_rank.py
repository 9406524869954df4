"""One pass over a few (M, N) matrices that does their thin matmuls on the way.

A thin matmul costs what reading its large operand costs. So the pass adds low-rank terms to the
matrices, applies the math, and multiplies the results by thin factors while it holds them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fused_act.backends.problems import Operand, PointwiseProblem


class Term(NamedTuple):
    """Adds ``keep * (ranks @ factor.T)`` to a matrix. The sum is rounded to the matrix's dtype."""

    matrix: int
    ranks: Operand  # (M, rank)
    factor: Operand  # (N, rank)
    keep: Operand | None = None  # (M, N), bool

    @property
    def rank(self) -> int:
        return self.factor.shape[1]


class Product(NamedTuple):
    """Writes ``scale * (keep * result) @ factor``, or the same of the transposed result."""

    result: int
    transposed: bool
    factor: Operand  # (N, rank), or (M, rank) for the transposed result
    total: Operand  # (M, rank) or (N, rank). It or its transpose is a whole buffer.
    keep: Operand | None = None
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.factor.shape[-1]


@dataclass(frozen=True)
class LowRankProblem:
    """The results are the matrices with their terms, and then what the math makes of those."""

    pointwise: PointwiseProblem  # whose shape is (M, N)
    matrices: tuple[Operand, ...]
    terms: tuple[Term, ...]
    stored: tuple[tuple[int, Operand], ...]  # each with the index of its result
    row_products: tuple[Product, ...]  # which sum over N
    column_products: tuple[Product, ...]  # which sum over M

    @property
    def matmuls(self) -> list[Term | Product]:
        return [*self.terms, *self.row_products, *self.column_products]

    @property
    def masks(self) -> list[Operand]:
        return list(dict.fromkeys(each.keep for each in self.matmuls if each.keep))


class FactorCopy(NamedTuple):
    """Fills the target with zeros, and from its ``first`` column on with the scaled source."""

    source: Operand  # (length, rank), or a stack of those
    target: Operand  # (length, width)
    first: int = 0
    scale: float = 1.0


class FactorCopiesProblem(NamedTuple):
    pointwise: PointwiseProblem  # of the pass that needs them
    copies: tuple[FactorCopy, ...]
