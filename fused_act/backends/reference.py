"""Runs a formula through ATen: on any device, in float64, and differentiably."""

import functools
from collections.abc import Callable

import torch

from fused_act.backends import devices
from fused_act.backends.job import Job, Runner, Tensors, pack
from fused_act.formula.definition import Math
from fused_act.formula.listing import constant


def function_of(graph: torch.fx.Graph) -> Callable[..., Tensors]:
    return torch.fx.GraphModule({}, graph).forward


@functools.cache
def _function(math: Math) -> Callable[..., Tensors]:
    return function_of(math.graph())


def evaluate_operands(job: Job, operands: Tensors) -> list[torch.Tensor]:
    # ATen's strided and vectorised loops round differently, and strides must not change a result.
    operands = [operand.contiguous().to(job.arithmetic_dtype) for operand in operands]
    operands = [devices.moved(operand, job.device) for operand in operands]
    scalars = [constant(scalar, operands[0]) for scalar in job.scalars]
    return [result.expand(job.shape) for result in _function(job.math)(*operands, *scalars)]


def evaluate(job: Job, inputs: Tensors) -> list[torch.Tensor]:
    """The job's outputs at full size, before rounding."""
    results, layout = iter(evaluate_operands(job, job.operands(inputs))), job.layout
    return [
        pack(next(results), next(results), layout) if layout and role.packed else next(results)
        for role in job.output_roles
    ]


def prepare(job: Job) -> Runner:
    def run(inputs: Tensors, outputs: Tensors) -> None:
        for output, result in zip(outputs, evaluate(job, inputs), strict=True):
            output.copy_(result)

    return run
