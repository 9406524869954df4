"""What the kernels' launches share: pointers, views, sizes, the math and a name."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fused_act.backends.launches import Grid, Step
from fused_act.backends.problems import VECTOR, Operand, PointwiseProblem, Tensors, all_aligned
from fused_act.backends.tiling import COMPILED_IN, Tiling, View
from fused_act.backends.triton import driver
from fused_act.backends.triton.driver import POINTER_TYPES, Constant, Dynamic
from fused_act.backends.triton.source import math_function


def named_after_math(suffix: str = "") -> Callable[[Any], str]:
    """A kernel's name in profiles."""
    return lambda specialization: specialization.constants["MATH"].__name__ + suffix


def shared_arguments(
    problem: PointwiseProblem, tiling: Tiling, inputs: Tensors, outputs: Tensors
) -> driver.Arguments:
    """The first arguments of every kernel that works on tiles. The last tensors need no view.

    Sizes and strides stay run-time values with a known divisor, so new shapes reuse kernels.
    """
    aligned = all_aligned(inputs, outputs)
    rows_divisor = math.gcd(tiling.divisor, *tiling.row_sizes) if tiling.transposed else 1
    width_divisor = math.gcd(tiling.divisor, tiling.width)
    if aligned and not tiling.row_sizes and width_divisor < tiling.divisor:
        width_divisor = 1  # one kernel for all ragged sizes
    views = tuple(view_argument(view, tiling.divisor) for view in tiling.views)
    count = len(problem.input_roles)
    return (
        tuple(_pointer(tensor.dtype, aligned) for tensor in inputs),
        tuple(_pointer(tensor.dtype, aligned) for tensor in outputs),
        views[:count],
        views[count:],
        tuple(Dynamic("fp32", 1, scalar) for scalar in problem.scalars),
        tuple(Dynamic("i64", rows_divisor, size) for size in tiling.sizes[:-1]),
        Dynamic("i64", width_divisor, tiling.sizes[-1]),
        *map(Constant, (function_of(problem), tiling.rows, tiling.columns, tiling.interleaved)),
    )


def function_of(problem: PointwiseProblem) -> Any:
    return math_function(problem.math, problem.target(driver.capability_of(problem.device)))


def _pointer(dtype: torch.dtype, aligned: bool) -> Dynamic:
    return Dynamic(POINTER_TYPES[dtype], 16 if aligned else 1)


def view_argument(view: View, divisor: int) -> driver.Arguments:
    if view.strides[-1] == 0:  # one value a row
        view, divisor = View(view.starts, view.strides[:-1]), 1
    return tuple(tuple(offset(value, divisor) for value in part) for part in view)


def offset(value: int, divisor: int = 1) -> Constant | Dynamic:
    return Constant(value) if value <= COMPILED_IN else Dynamic("i64", divisor, value)


def count(value: int) -> Dynamic:
    """A number on which the kernel is not specialised at all."""
    return Dynamic("i32", 1, value)


def extent(value: int, kind: str = "i32", dtype: torch.dtype = torch.bfloat16) -> Dynamic:
    """A size or stride of which the compiler knows whether it makes whole vectors."""
    return Dynamic(kind, math.gcd(VECTOR * (1 + (dtype.itemsize == 1)), value), value)


def strides(operand: Operand, kind: str = "i64") -> tuple[Constant | Dynamic, ...]:
    return tuple(Constant(1) if s == 1 else extent(s, kind, operand.dtype) for s in operand.strides)


def step_over(
    build: driver.Build,
    grid: Grid,
    device: torch.device,
    sources: Sequence[Operand],
    targets: Sequence[Operand],
    *others: Any,
) -> Step:
    sides = sources, targets
    addresses = (tuple(_pointer(each.dtype, each.aligned) for each in side) for side in sides)
    places = ([each.place for each in side] for side in sides)
    return driver.step((*addresses, *others), build, grid, device, *places)
