"""How a call's tensors lie along the dimensions of its value: all that sharding needs to know."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fused_act.backends.problems import PointwiseProblem, Role
from fused_act.ops.checks import given
from fused_act.ops.plans import Arguments
from fused_act.ops.pointwise.calls import PointwiseCall
from fused_act.ops.quantize import QuantizeCall, dense_strides

# For each dimension of the value that a tensor varies along, the tensor's own dimension.
Axes = Mapping[int, int]


class ShardedOutput(NamedTuple):
    axes: Axes
    shape: Sequence[int]
    dtype: torch.dtype
    # Without them it is dense, with its dimensions in the order of its source's, or of x's.
    strides: Sequence[int] | None = None
    gradient_of: int | None = None  # an index into the inputs


class Division(NamedTuple):
    """The ways in which a call divides among ranks."""

    inputs: Sequence[Axes]  # of the tensors that are given, in the op's order
    outputs: Sequence[ShardedOutput]
    # Dimensions that cannot be cut just anywhere, each with its number of indivisible pieces.
    pieces: Mapping[int, int]
    x: int = 0  # an index into the inputs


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


def packed_pieces(problem: PointwiseProblem) -> dict[int, int]:
    """A gate and its up must be on one rank."""
    if problem.layout is None:
        return {}
    return {len(problem.shape) - 1: problem.shape[-1] if problem.layout == "interleaved" else 1}


def pointwise_division(call: PointwiseCall) -> Division:
    problem, positions = call.problem, call.positions
    axes = [axes_of(t, role, problem.shape) for t, role in zip(call.inputs, problem.input_roles)]

    def output(source: torch.Tensor | None) -> ShardedOutput:
        if source is None:
            return ShardedOutput(same_axes(len(problem.shape)), problem.shape, problem.dtype)
        i = next(i for i, tensor in enumerate(call.inputs) if tensor is source)
        return ShardedOutput(axes[i], source.shape, source.dtype, gradient_of=positions[i])

    inputs = [axes[positions.index(position)] for position in range(len(axes))]
    outputs = list(map(output, call.gradient_of))
    return Division(inputs, outputs, packed_pieces(problem), x=positions[0])


def quantize_division(call: QuantizeCall, tensors: Arguments) -> Division:
    (x, up, bias, row_scale, _, *learnable), (fp8, scale_shape) = tensors, call
    value = fp8.pointwise
    # In the problem's order, the activation's tensors come before the bias. In the op's, last.
    roles = zip(given(x, up, *learnable, bias, row_scale), value.input_roles)
    found = [axes_of(tensor, role, value.shape) for tensor, role in roles]
    start = len(given(x, up))
    end = start + len(learnable)
    ordered = [*found[:start], *found[end:], *[{}] * fp8.static, *found[start:end]]

    whole, pieces = same_axes(len(value.shape)), packed_pieces(value)
    if not fp8.static and value.layout in (None, "interleaved"):
        pieces[len(value.shape) - 1] = scale_shape[-1]  # all that shares a scale is on one rank
    q = ShardedOutput(whole, value.shape, fp8.dtype, dense_strides(value.shape))
    scale = ShardedOutput(
        {} if fp8.static else whole, scale_shape, torch.float32, call.scale_strides
    )
    return Division(ordered, [q, scale], pieces)
