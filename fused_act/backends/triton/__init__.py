"""Triton's kernels, and the problems for which each is offered."""

from collections.abc import Iterator
from functools import partial

from fused_act.backends.problems import Candidate, GemmProblem, Problem, QuantizeProblem
from fused_act.backends.triton import decode_launch, driver, entry, fp8_launch, launch, sums_launch


def candidates(problem: Problem) -> Iterator[Candidate]:
    if isinstance(problem, GemmProblem):
        if decode_launch.fits(problem):
            microseconds = decode_launch.microseconds(problem)
            yield Candidate(partial(decode_launch.prepare, problem), microseconds)
    elif isinstance(problem, QuantizeProblem):
        if driver.converts_to(problem.dtype, problem.pointwise.device):
            yield Candidate(partial(fp8_launch.prepare, problem))
    elif problem.shape and any(role.one_per for role in problem.output_roles):
        yield Candidate(partial(sums_launch.prepare, problem), sums_gradients=True)
    else:
        describe = partial(entry.describe, problem)
        yield Candidate(partial(launch.prepare, problem), registry_entry=describe)
