"""CuTe's kernels, and the problems for which each is offered."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fused_act.backends.cute.gemm import grouped_tiles, tiles
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.problems import Candidate, GemmProblem, PointwiseProblem, Problem
from fused_act.formula.isolation import import_apart


def candidates(problem: Problem) -> Iterator[Candidate]:
    if isinstance(problem, PointwiseProblem):
        yield Candidate(partial(_prepare, "elementwise", problem))
    elif isinstance(problem, GroupedGemmProblem):
        if grouped_tiles.fits(problem):
            prepare = partial(_prepare, "gemm.declaration", problem)
            yield Candidate(prepare, partials=grouped_tiles.partials(problem))
    elif isinstance(problem, GemmProblem) and tiles.fits(problem):
        module = "gemm.gradient_totals" if problem.totals else "gemm.declaration"
        yield Candidate(partial(_prepare, module, problem), tiles.microseconds(problem))


def _prepare(module: str, problem: Problem) -> Any:
    return import_apart(f"{__package__}.{module}").prepare(problem)
