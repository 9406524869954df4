"""The backward GEMM, followed by the launch that adds up its epilogue's partial sums."""

from fused_act.backends.cute.gemm import declaration, tiles
from fused_act.backends.launches import Growing, Recipe
from fused_act.backends.problems import GemmProblem
from fused_act.backends.triton import totals


def prepare(problem: GemmProblem) -> Recipe:
    height, count = tiles.column_partials(problem), tiles.row_partials(problem)
    every_row = Growing.of(count * problem.pointwise.shape[0], count * problem.m_bucket)
    # The gate's and the up's half of a packed buffer have one name.
    shapes = {sums.name: (height, sums.strides[0]) for _, sums in problem.column_sums}
    shapes |= {sums.name: (every_row, 1) for _, sums in problem.row_sums}
    matrices = [totals.Partials(name, *shapes[name], *problem.totals[name]) for name in shapes]
    rest = totals.recipe(problem.pointwise, matrices)
    return Recipe([*declaration.prepare(problem).steps, *rest.steps], rest.scratch)
