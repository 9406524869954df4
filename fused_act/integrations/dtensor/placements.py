"""Chooses where a call's tensors lie on a mesh, so that as little as possible moves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from fused_act.integrations.dtensor.axes import Axes, Division, ShardedOutput

Placements = tuple[Placement, ...]


class Input(NamedTuple):
    placements: Placements
    size: int


class Choice(NamedTuple):
    inputs: list[Placements]
    outputs: list[Placements]


def choose(division: Division, inputs: Sequence[Input], mesh_shape: Sequence[int]) -> Choice:
    """No input stays partial: an activation is not linear, nor need a user's backward be."""
    if choice := _as_they_are(division, inputs):
        return choice
    cuts = _cuts(division, inputs, mesh_shape)
    return Choice(
        [_placed(axes, cuts, Replicate()) for axes in division.inputs],
        [_placed(output.axes, cuts, _where_shared(output)) for output in division.outputs],
    )


def like_source(gradient: Placements, source: Placements) -> Placements:
    """A whole gradient is cut as its input is, which is free and what an optimizer expects."""
    return tuple(
        theirs if ours.is_replicate() and type(theirs) is Shard else ours
        for ours, theirs in zip(gradient, source)
    )


def _as_they_are(division: Division, inputs: Sequence[Input]) -> Choice | None:
    """If no input has to change, it does not matter how a dimension is cut.

    So this alone keeps strided shards, which FSDP over TP and flattened sequence shards have.
    """
    model = inputs[division.x].placements
    cuts = [getattr(placement, "dim", None) for placement in model]
    if any(cut is None and not placement.is_replicate() for placement, cut in zip(model, cuts)):
        return None
    every_axes = [*division.inputs, *(output.axes for output in division.outputs)]
    for cut in (cut for cut in cuts if cut is not None):
        if cut in division.pieces or any(axes.get(cut, cut) != cut for axes in every_axes):
            return None

    def placed(axes: Axes, shared: Placement) -> Placements:
        return tuple(own if cut is None or cut in axes else shared for own, cut in zip(model, cuts))

    targets = [placed(axes, Replicate()) for axes in division.inputs]
    if targets != [each.placements for each in inputs]:
        return None
    return Choice(targets, [placed(each.axes, _where_shared(each)) for each in division.outputs])


def _cuts(
    division: Division, inputs: Sequence[Input], mesh_shape: Sequence[int]
) -> list[int | None]:
    """For each dimension of the mesh, the dimension of the value that it cuts, if any."""
    cuts: list[int | None] = []
    for mesh_dim, ranks in enumerate(mesh_shape):
        # How many elements stay where they are. With a tie, x does.
        staying: dict[int, int] = {}
        for i in sorted(range(len(inputs)), key=lambda i: i != division.x):
            placement = inputs[i].placements[mesh_dim]
            for dim, own in division.inputs[i].items():
                if type(placement) is Shard and placement.dim == own:
                    staying[dim] = staying.get(dim, 0) + inputs[i].size
        for dim, pieces in division.pieces.items():
            shards = ranks * math.prod(n for n, cut in zip(mesh_shape, cuts) if cut == dim)
            # Uneven shards of tensors with different widths would end at different pieces.
            if dim in staying and pieces % shards:
                del staying[dim]
        cuts.append(max(staying, key=staying.__getitem__, default=None))
    return cuts


def _where_shared(output: ShardedOutput) -> Placement:
    """Each rank sums its own terms of the gradient of a tensor that all of them have."""
    return Replicate() if output.gradient_of is None else Partial()


def _placed(axes: Axes, cuts: Sequence[int | None], shared: Placement) -> Placements:
    return tuple(
        Replicate() if cut is None else Shard(axes[cut]) if cut in axes else shared for cut in cuts
    )
