"""Runs a formula through ATen: on any device, in float64, and differentiably."""

import functools
from collections.abc import Callable

import torch

from fused_act.backends.job import Job, Runner, Tensors, pack, split
from fused_act.formula.definition import Math
from fused_act.formula.listing import constant


def function_of(graph: torch.fx.Graph) -> Callable[..., Tensors]:
    return torch.fx.GraphModule({}, graph).forward


@functools.cache
def _function(math: Math) -> Callable[..., Tensors]:
    return function_of(math.graph())


def evaluate(job: Job, inputs: Tensors) -> list[torch.Tensor]:
    """The job's outputs before rounding."""
    operands = [*split(inputs[0], job.layout), *inputs[1:]] if job.layout else inputs
    # ATen's strided and vectorised loops round differently, and strides must not change a result.
    operands = [operand.contiguous().to(job.device, job.arithmetic_dtype) for operand in operands]
    scalars = [constant(scalar, operands[0]) for scalar in job.scalars]
    results = [result.expand(job.shape) for result in _function(job.math)(*operands, *scalars)]
    if job.layout and job.packs_output:
        results[:2] = [pack(results[0], results[1], job.layout)]
    return results


def prepare(job: Job) -> Runner:
    def run(inputs: Tensors, outputs: Tensors) -> None:
        for output, result in zip(outputs, evaluate(job, inputs), strict=True):
            output.copy_(result)

    return run
