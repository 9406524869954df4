"""Binds a problem to a compiled kernel, so that a call costs little more than the launch itself."""

import math
from typing import Any

from fused_act.backends.problems import Launcher, PointwiseProblem, Runner, Tensors, runner_for
from fused_act.backends.tiling import COMPILED_IN, Tiling, View, tile
from fused_act.backends.triton import driver
from fused_act.backends.triton.driver import POINTER_TYPES, Constant, Runtime
from fused_act.backends.triton.kernel import elementwise
from fused_act.backends.triton.source import math_function


def prepare(problem: PointwiseProblem) -> Runner:
    return runner_for(problem, _launcher)


def _launcher(
    problem: PointwiseProblem, inputs: Tensors, outputs: Tensors, aligned: bool
) -> Launcher:
    tiling = tile(problem, inputs, outputs)
    arguments, build = specialize(problem, tiling, inputs, outputs, aligned)
    return driver.launcher(arguments, build, tiling.grid, problem.device)


def specialize(
    problem: PointwiseProblem, tiling: Tiling, inputs: Tensors, outputs: Tensors, aligned: bool
) -> tuple[tuple[Any, ...], driver.Build]:
    ragged = aligned and not tiling.row_sizes and tiling.width % tiling.divisor != 0
    arguments = (*shared_arguments(problem, tiling, inputs, outputs, aligned), Constant(ragged))
    return arguments, driver.Build(elementwise, tiling.threads)


def shared_arguments(
    problem: PointwiseProblem, tiling: Tiling, inputs: Tensors, outputs: Tensors, aligned: bool
) -> tuple[Any, ...]:
    """The first arguments of every kernel that works on tiles. Last tensors may lack a view.

    Sizes and strides stay run-time values with a known divisor, so new shapes reuse kernels.
    """
    rows_divisor = math.gcd(tiling.divisor, *tiling.row_sizes) if tiling.transposed else 1
    width_divisor = math.gcd(tiling.divisor, tiling.width)
    if aligned and not tiling.row_sizes and width_divisor < tiling.divisor:
        width_divisor = 1  # one kernel for all ragged sizes
    views = tuple(view_argument(view, tiling.divisor) for view in tiling.views)
    count = len(problem.input_roles)
    return (
        pointers(inputs, aligned),
        pointers(outputs, aligned),
        views[:count],
        views[count:],
        tuple(Runtime("fp32", 1, scalar) for scalar in problem.scalars),
        tuple(Runtime("i64", rows_divisor, size) for size in tiling.row_sizes),
        Runtime("i64", width_divisor, tiling.width),
        *map(Constant, (function_of(problem), tiling.rows, tiling.columns, tiling.interleaved)),
    )


def function_of(problem: PointwiseProblem) -> Any:
    return math_function(problem.math, problem.target(driver.capability_of(problem.device)))


def pointers(tensors: Tensors, aligned: bool) -> tuple[Runtime, ...]:
    return tuple(Runtime(POINTER_TYPES[tensor.dtype], 16 if aligned else 1) for tensor in tensors)


def view_argument(view: View, divisor: int) -> tuple[Any, ...]:
    if view.strides[-1] == 0:  # one value a row
        view, divisor = View(view.starts, view.strides[:-1]), 1
    return tuple(tuple(offset(value, divisor) for value in part) for part in view)


def offset(value: int, divisor: int = 1) -> Constant | Runtime:
    return Constant(value) if value <= COMPILED_IN else Runtime("i64", divisor, value)
