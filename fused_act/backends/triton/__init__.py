"""Triton's kernels, and the problems for which each is offered."""

from collections.abc import Iterator
from functools import partial

from fused_act.backends.fp8_weights import Fp8CopyProblem
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.low_rank import FactorCopiesProblem, LowRankProblem
from fused_act.backends.problems import Candidate, GemmProblem, Problem, QuantizeProblem
from fused_act.backends.triton import (
    decode,
    driver,
    factor_copies,
    few_tokens,
    fp8,
    fp8_copies,
    grouped,
    pointwise,
    strips,
    sums,
    terms,
)


def candidates(
    problem: Problem | LowRankProblem | FactorCopiesProblem | Fp8CopyProblem,
) -> Iterator[Candidate]:
    if isinstance(problem, LowRankProblem):
        if strips.fits(problem):
            yield Candidate(partial(terms.prepare, problem))
    elif isinstance(problem, FactorCopiesProblem):
        if all(each.source.dtype.itemsize <= 4 for each in problem.copies):
            yield Candidate(partial(factor_copies.prepare, problem))
    elif isinstance(problem, Fp8CopyProblem):
        if fp8_copies.fits(problem):
            yield Candidate(partial(fp8_copies.prepare, problem))
    elif isinstance(problem, GroupedGemmProblem) and problem.segments[0].a_scale:
        return  # Its grouped GEMMs take the rows as they come.
    elif isinstance(problem, GroupedGemmProblem) and problem.unsorted:
        yield Candidate(partial(few_tokens.prepare, problem, problem.unsorted))
    elif isinstance(problem, GroupedGemmProblem):
        yield Candidate(partial(grouped.prepare, problem), partials=grouped.partials(problem))
    elif isinstance(problem, GemmProblem):
        if decode.fits(problem):
            microseconds = decode.microseconds(problem)
            yield Candidate(partial(decode.prepare, problem), microseconds)
    elif isinstance(problem, QuantizeProblem):
        if driver.converts_to(problem.dtype, problem.pointwise.device):
            yield Candidate(partial(fp8.prepare, problem), recipe=partial(fp8.recipe, problem))
    elif problem.shape and any(role.one_per for role in problem.output_roles):
        direct = partial(sums.recipe_if_direct, problem)
        yield Candidate(partial(sums.prepare, problem), sums_gradients=True, recipe=direct)
    else:
        recipe = partial(pointwise.recipe, problem)
        yield Candidate(partial(pointwise.prepare, problem), recipe=recipe)
