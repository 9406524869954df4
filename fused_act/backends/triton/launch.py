"""Binds a job to a compiled kernel, so that a call costs little more than the launch itself."""

import math
from typing import Any

from fused_act.backends.job import Job, Runner, Tensors
from fused_act.backends.triton import driver
from fused_act.backends.triton.driver import Constant, Runtime
from fused_act.backends.triton.source import math_function
from fused_act.backends.triton.tiling import VECTOR, Tiling, tile

_POINTER_TYPES = {
    "torch.float16": "*fp16",
    "torch.bfloat16": "*bf16",
    "torch.float32": "*fp32",
    "torch.float64": "*fp64",  # a 0-d tensor does not promote the other input
}


def prepare(job: Job, inputs: Tensors, outputs: Tensors) -> Runner:
    tiling = tile(job, inputs, outputs)
    capability = driver.capability_of(job.device)
    function = math_function(job.math, fast=job.precision == "fast", capability=capability)
    types = [[_POINTER_TYPES[str(t.dtype)] for t in group] for group in (inputs, outputs)]
    launchers: list[driver.Launcher | None] = [None, None]

    def run(inputs: Tensors, outputs: Tensors) -> None:
        sources = tuple([tensor.data_ptr() for tensor in inputs])
        targets = tuple([tensor.data_ptr() for tensor in outputs])
        aligned = math.gcd(16, *sources, *targets) == 16
        launch = launchers[aligned]
        if launch is None:
            pointers = [tuple(Runtime(name, 16 if aligned else 1) for name in g) for g in types]
            arguments = (*pointers, *_fixed_arguments(job, tiling, len(inputs), function))
            launch = driver.launcher(arguments, tiling.threads, tiling.grid, job.device)
            launchers[aligned] = launch
        launch(sources, targets)

    return run


def _fixed_arguments(job: Job, tiling: Tiling, inputs: int, function: Any) -> tuple[Any, ...]:
    """The kernel's arguments after its pointers.

    Few facts are compiled in, so that new shapes reuse kernels: strides of 0, 1 and 2, and one
    divisor that all offsets share.
    """
    offsets = [n for view in tiling.views for n in (*view.starts, *view.strides) if n > 2]
    divisor = math.gcd(VECTOR, *offsets)
    width_divisor = math.gcd(divisor, tiling.width)
    rows_divisor = math.gcd(divisor, *tiling.row_sizes) if tiling.transposed else 1
    ragged = not tiling.row_sizes and width_divisor < divisor

    def offset(value: int) -> Constant | Runtime:
        return Constant(value) if value <= 2 else Runtime("i64", divisor, value)

    views = tuple(tuple(tuple(map(offset, part)) for part in view) for view in tiling.views)
    return (
        views[:inputs],
        views[inputs:],
        tuple(Runtime("fp32", 1, scalar) for scalar in job.scalars),
        tuple(Runtime("i64", rows_divisor, size) for size in tiling.row_sizes),
        Runtime("i64", 1 if ragged else width_divisor, tiling.width),
        *map(Constant, (function, tiling.rows, tiling.columns, tiling.interleaved, ragged)),
    )
