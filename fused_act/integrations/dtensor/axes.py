"""How a call's tensors lie along the dimensions of its value: all that sharding needs to know."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fused_act.backends.problems import PointwiseProblem, Role
from fused_act.ops.plans import Executor
from fused_act.ops.pointwise.calls import Arguments

# For each dimension of the value that a tensor varies along, the tensor's own dimension.
Axes = Mapping[int, int]


class Output(NamedTuple):
    axes: Axes
    shape: Sequence[int]
    dtype: torch.dtype
    # Without them it is dense, with its dimensions in the order of its source's, or of x's.
    strides: Sequence[int] | None = None
    gradient_of: int | None = None  # an index into the inputs


class Division(NamedTuple):
    """The ways in which a call divides among ranks."""

    inputs: Sequence[Axes]  # of the tensors that are given, in the op's order
    outputs: Sequence[Output]
    # Dimensions that cannot be cut just anywhere, each with its number of indivisible pieces.
    pieces: Mapping[int, int]
    x: int = 0  # an index into the inputs


# Checks a call, given as the op's tensors in one flat sequence and its options.
Describe = Callable[[Arguments, Mapping[str, Any]], Division]


def axes_of(tensor: torch.Tensor, role: Role, shape: Sequence[int]) -> Axes:
    last = len(shape) - 1
    if role.one_per == "tensor":
        return {}
    if role.one_per == "row":
        return same_axes(last)
    if role.one_per == "column":
        return {last: tensor.ndim - 1}
    if role.one_per == "channel":
        # F.prelu's weight has one dimension, wherever the channels are.
        return {len(shape) + role.channel: max(tensor.ndim + role.channel, 0)}
    offset = len(shape) - tensor.ndim
    return {
        dim + offset: dim
        for dim, size in enumerate(tensor.shape)
        if role.packed or size == shape[dim + offset]
    }


def same_axes(rank: int) -> Axes:
    return {dim: dim for dim in range(rank)}


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def packed_pieces(problem: PointwiseProblem) -> dict[int, int]:
    """A gate and its up must be on one rank."""
    if problem.layout is None:
        return {}
    return {len(problem.shape) - 1: problem.shape[-1] if problem.layout == "interleaved" else 1}


def elementwise(executor: Executor) -> Describe:
    def describe(arguments: Arguments, options: Mapping[str, Any]) -> Division:
        call = executor.describe(arguments, options)
        problem, positions = call.problem, call.positions
        axes = [
            axes_of(t, role, problem.shape) for t, role in zip(call.inputs, problem.input_roles)
        ]

        def output(source: torch.Tensor | None) -> Output:
            if source is None:
                return Output(same_axes(len(problem.shape)), problem.shape, problem.dtype)
            i = next(i for i, tensor in enumerate(call.inputs) if tensor is source)
            return Output(axes[i], source.shape, source.dtype, gradient_of=positions[i])

        return Division(
            [axes[positions.index(position)] for position in range(len(axes))],
            list(map(output, call.gradient_of)),
            packed_pieces(problem),
            x=positions[0],
        )

    return describe
