"""The CPU's kernel: C++ that the system's compiler builds at an op's first call.

ATen's ``Vectorized`` and Inductor's generator compile several times slower, run slower, and would
not share the GPU's special functions, on which the accuracy promise rests.
"""

from collections.abc import Iterator
from functools import partial

from fused_act.backends.cpp import cpu_launch
from fused_act.backends.problems import Candidate, PointwiseProblem, runner_for

# The C library lacks these, so a formula with one of them is left to ATen.
_LACKING = frozenset({"erfcx", "erfinv", "i0", "i1", "digamma"})


def candidates(problem: object) -> Iterator[Candidate]:
    if isinstance(problem, PointwiseProblem) and _LACKING.isdisjoint(problem.math.primitives):
        recipe = partial(cpu_launch.recipe, problem)
        prepare = partial(runner_for, recipe, problem.device)
        sums, why_not = cpu_launch.has_sums(problem), partial(cpu_launch.why_not, problem)
        yield Candidate(prepare, sums_gradients=sums, recipe=recipe, why_not=why_not)
