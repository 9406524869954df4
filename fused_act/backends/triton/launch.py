"""Binds a job to a compiled kernel, so that a call costs little more than the launch itself."""

import math
from typing import Any

import torch

from fused_act.backends.job import Job, Launcher, Runner, Tensors, runner_by_alignment
from fused_act.backends.tiling import COMPILED_IN, Tiling, tile
from fused_act.backends.triton import driver
from fused_act.backends.triton.driver import POINTER_TYPES, Constant, Runtime
from fused_act.backends.triton.kernel import elementwise
from fused_act.backends.triton.source import math_function


def prepare(job: Job) -> Runner:
    return runner_by_alignment(job, _launcher)


def _launcher(job: Job, inputs: Tensors, outputs: Tensors, aligned: bool) -> Launcher:
    tiling = tile(job, inputs, outputs)
    arguments, build = specialize(job, tiling, inputs, outputs, aligned)
    return driver.launcher(arguments, build, tiling.grid, job.device)


def specialize(
    job: Job, tiling: Tiling, inputs: Tensors, outputs: Tensors, aligned: bool
) -> tuple[tuple[Any, ...], driver.Build]:
    """Sizes and strides stay run-time values with a known divisor, so new shapes reuse kernels."""
    capability = driver.capability_of(job.device)
    function = math_function(job.math, fast=job.precision == "fast", capability=capability)
    width_divisor = math.gcd(tiling.divisor, tiling.width)
    rows_divisor = math.gcd(tiling.divisor, *tiling.row_sizes) if tiling.transposed else 1
    ragged = aligned and not tiling.row_sizes and width_divisor < tiling.divisor

    def pointer(tensor: torch.Tensor) -> Runtime:
        return Runtime(POINTER_TYPES[tensor.dtype], 16 if aligned else 1)

    def offset(value: int) -> Constant | Runtime:
        return Constant(value) if value <= COMPILED_IN else Runtime("i64", tiling.divisor, value)

    views = tuple(tuple(tuple(map(offset, part)) for part in view) for view in tiling.views)
    arguments = (
        tuple(map(pointer, inputs)),
        tuple(map(pointer, outputs)),
        views[: len(inputs)],
        views[len(inputs) :],
        tuple(Runtime("fp32", 1, scalar) for scalar in job.scalars),
        tuple(Runtime("i64", rows_divisor, size) for size in tiling.row_sizes),
        Runtime("i64", 1 if ragged else width_divisor, tiling.width),
        *map(Constant, (function, tiling.rows, tiling.columns, tiling.interleaved, ragged)),
    )
    return arguments, driver.Build(elementwise, tiling.threads)
