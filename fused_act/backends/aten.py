"""Runs a formula through ATen: on any device, in float64, and differentiably."""

import dataclasses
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


def packed(problem: PointwiseProblem, results: Tensors) -> list[torch.Tensor]:
    """Joins the gradients of a gate and an up that are one tensor."""
    parts, layout = iter(results), problem.layout
    return [
        pack(next(parts), next(parts), layout) if layout and role.packed else next(parts)
        for role in problem.output_roles
    ]


def evaluate(problem: PointwiseProblem, inputs: Tensors) -> list[torch.Tensor]:
    """The problem's outputs at full size, before rounding."""
    return packed(problem, evaluate_operands(problem, problem.operands(inputs)))


def candidates(problem: Problem) -> Iterator[Candidate]:
    if isinstance(problem, PointwiseProblem):
        yield Candidate(lambda: functools.partial(_run_pointwise, problem))
    elif isinstance(problem, QuantizeProblem):
        yield Candidate(lambda: functools.partial(_run_quantize, problem))


def _run_pointwise(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> None:
    for output, result in zip(outputs, evaluate(problem, inputs), strict=True):
        output.copy_(result)


def _run_quantize(problem: QuantizeProblem, inputs: Tensors, outputs: Tensors) -> None:
    (q, scale), pointwise = outputs, problem.pointwise
    (value,) = evaluate(dataclasses.replace(pointwise, shape=q.shape), inputs)  # of any bucket
    if problem.padded_rows > problem.rows:
        scale.as_strided((problem.groups * problem.padded_rows,), (1,)).zero_()
    for output, result in zip(outputs, quantize(problem, value, inputs, _next_power_of_two)):
        output.copy_(result)


def quantize(
    problem: QuantizeProblem,
    value: torch.Tensor,
    inputs: Tensors,
    next_power_of_two: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaled value, which is yet to be rounded, and the scales."""
    width = problem.pointwise.shape[-1]
    if padding := problem.group_size and -width % problem.group_size:  # only inside an MLP
        value = F.pad(value, (0, padding))
    groups = value.float().unflatten(-1, (problem.groups, problem.group_size or value.shape[-1]))
    if problem.static:
        scales = inputs[-1].float()
    else:
        amax = F.pad(groups.abs(), (0, 1), value=MIN_AMAX).amax(groups.ndim - 1)
        # The divisor is a tensor, because CUDA would multiply by a number's reciprocal.
        scales = amax / torch.full_like(amax, problem.largest)
        scales = next_power_of_two(scales) if problem.power_of_two else scales
    inverse = (scales.reshape(()) if problem.static else scales.unsqueeze(-1)).reciprocal()
    # Only some versions of torch saturate in the cast.
    scaled = (groups * inverse).clamp(-problem.largest, problem.largest).flatten(-2)
    return scaled[..., :width] if padding else scaled, scales


def _next_power_of_two(scales: torch.Tensor) -> torch.Tensor:
    rounded = ((scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(scales.isnan(), scales, rounded)
