"""Runs a formula through ATen: on any device, in float64, and differentiably."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from fused_act.backends import devices
from fused_act.backends.problems import (
    MIN_AMAX,
    Candidate,
    PointwiseProblem,
    Problem,
    QuantizeProblem,
    Tensors,
    pack,
)
from fused_act.formula.listing import constant
from fused_act.formula.variants import Math


def function_of(graph: torch.fx.Graph) -> Callable[..., Tensors]:
    return torch.fx.GraphModule({}, graph).forward


@functools.cache
def _function(math: Math) -> Callable[..., Tensors]:
    return function_of(math.graph())


def evaluate_operands(problem: PointwiseProblem, operands: Tensors) -> list[torch.Tensor]:
    # ATen's strided and vectorised loops round differently, and strides must not change a result.
    operands = [operand.contiguous().to(problem.arithmetic_dtype) for operand in operands]
    operands = [devices.moved(operand, problem.device) for operand in operands]
    scalars = [constant(scalar, operands[0]) for scalar in problem.scalars]
    return [result.expand(problem.shape) for result in _function(problem.math)(*operands, *scalars)]


def evaluate(problem: PointwiseProblem, inputs: Tensors) -> list[torch.Tensor]:
    """The problem's outputs at full size, before rounding."""
    results, layout = iter(evaluate_operands(problem, problem.operands(inputs))), problem.layout
    return [
        pack(next(results), next(results), layout) if layout and role.packed else next(results)
        for role in problem.output_roles
    ]


def candidates(problem: Problem) -> Iterator[Candidate]:
    if isinstance(problem, PointwiseProblem):
        yield Candidate(lambda: functools.partial(_run_pointwise, problem))
    elif isinstance(problem, QuantizeProblem):
        yield Candidate(lambda: functools.partial(_run_quantize, problem))


def _run_pointwise(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> None:
    for output, result in zip(outputs, evaluate(problem, inputs), strict=True):
        output.copy_(result)


def _run_quantize(problem: QuantizeProblem, inputs: Tensors, outputs: Tensors) -> None:
    (value,), (q, scale) = evaluate(problem.pointwise, inputs), outputs
    groups = value.float().unflatten(-1, (problem.groups, problem.group_size or value.shape[-1]))
    if problem.padded_rows > problem.rows:
        scale.as_strided((problem.groups * problem.padded_rows,), (1,)).zero_()
    scale.copy_(inputs[-1] if problem.static else _scales(groups, problem))
    inverse = (scale.reshape(()) if problem.static else scale.unsqueeze(-1)).reciprocal()
    # Only some versions of torch saturate in the cast.
    q.copy_((groups * inverse).clamp(-problem.largest, problem.largest).flatten(-2))


def _scales(groups: torch.Tensor, problem: QuantizeProblem) -> torch.Tensor:
    amax = F.pad(groups.abs(), (0, 1), value=MIN_AMAX).amax(-1)
    # The divisor is a tensor, because CUDA would multiply by a number's reciprocal.
    scales = amax / torch.full_like(amax, problem.largest)
    if not problem.power_of_two:
        return scales
    rounded = ((scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(scales.isnan(), scales, rounded)
