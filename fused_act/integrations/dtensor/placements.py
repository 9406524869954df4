"""Chooses where a call's tensors lie on a mesh, so that as little as possible moves.

It places the value first. Every other tensor follows from its axes.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import Placement, Replicate, Shard

from fused_act.backends.problems import Role

Placements = tuple[Placement, ...]
# For each dimension of the value that a tensor varies along, the tensor's own dimension.
Axes = Mapping[int, int]


class Input(NamedTuple):
    axes: Axes
    placements: Placements
    size: int


def axes_of(tensor: Tensor, role: Role, shape: Sequence[int]) -> Axes:
    last = len(shape) - 1
    if role.one_per == "tensor":
        return {}
    if role.one_per == "row":
        return {dim: dim for dim in range(last)}
    if role.one_per == "column":
        return {last: tensor.ndim - 1}
    if role.one_per == "channel":
        # F.prelu's weight has one dimension, wherever the channels are.
        return {len(shape) + role.channel: max(tensor.ndim + role.channel, 0)}
    sizes = enumerate(tensor.shape, len(shape) - tensor.ndim)
    return {dim: own for own, (dim, size) in enumerate(sizes) if role.packed or size == shape[dim]}


def following(value: Placements, axes: Axes, shared: Placement) -> Placements:
    """Where a tensor lies. It is ``shared`` where the value is cut, but it does not vary."""

    def place(cut: Any) -> Any:
        if cut.is_replicate() or axes.get(cut.dim) == cut.dim:
            return cut
        return Shard(axes[cut.dim]) if cut.dim in axes else shared

    return tuple(map(place, value))


def place_value(
    inputs: Sequence[Input], pieces: Mapping[int, int], mesh_shape: Sequence[int]
) -> Placements:
    """No input stays partial: an activation is not linear, nor need a user's backward be.

    x is the first input. ``pieces`` has the dimensions that cannot be cut just anywhere, each with
    its number of indivisible pieces.
    """
    if _all_follow_x(inputs, pieces):
        return inputs[0].placements
    cuts: list[int | None] = []
    for mesh_dim, ranks in enumerate(mesh_shape):
        staying = collections.Counter[int]()  # elements, for each cut. With a tie, x's stay.
        for axes, placements, size in inputs:
            own = placements[mesh_dim]
            staying.update(
                {dim: size for dim in axes if type(own) is Shard and own.dim == axes[dim]}
            )
        for dim, count in pieces.items():
            # Uneven shards of tensors with different widths would end at different pieces.
            if count % (ranks * math.prod(n for n, cut in zip(mesh_shape, cuts) if cut == dim)):
                del staying[dim]
        cuts.append(max(staying, key=staying.__getitem__, default=None))
    return tuple(Replicate() if cut is None else Shard(cut) for cut in cuts)


def _all_follow_x(inputs: Sequence[Input], pieces: Mapping[int, int]) -> bool:
    """If no input has to change, it does not matter how a dimension is cut.

    So this alone keeps strided shards, which FSDP over TP and flattened sequence shards have.
    """
    value = inputs[0].placements
    for cut in (getattr(each, "dim", None) for each in value if not each.is_replicate()):
        if cut is None or cut in pieces or any(i.axes.get(cut, cut) != cut for i in inputs):
            return False
    return all(following(value, axes, Replicate()) == placements for axes, placements, _ in inputs)
