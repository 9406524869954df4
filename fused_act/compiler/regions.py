"""Decides which nodes one fused call replaces."""

from typing import NamedTuple

from torch.fx import Node

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.activation_graphs import ActivationGraph
from fused_act.compiler.dynamo_nodes import example, readers
from fused_act.compiler.projections import Projected, Projections, common_origin, origins
from fused_act.matching import LeftAlone
from fused_act.matching.columns import LAYOUT_OF, WHOLE


class Region(NamedTuple):
    activation: ActivationGraph
    last: Projected | None
    x: Node
    # The nodes that go. Nothing else reads any of them but the result.
    steps: frozenset[Node]
    result: Node
    # The casts and reshapes of x that the call does without, and others may still read.
    bypassed: set[Node]

    @property
    def projections(self) -> list[Projected]:
        return self.activation.projections + ([self.last] if self.last else [])

    @property
    def operands(self) -> list[Node]:
        weights = (tensor for projection in self.projections for tensor in projection.tensors)
        return [self.x, *weights, *self.activation.tensors]


def first_region(activation: ActivationGraph) -> Region:
    """The first projections and the activation. Its result may still be in float32."""
    firsts, projections = activation.projections, {part.projection for part in activation.inputs}
    columns = tuple(sorted(part.columns for part in activation.inputs))
    if len(columns) > 2:
        raise LeftAlone("its activation has more than two inputs")
    if len({(p.matmul, p.weight) for p in projections}) != len(projections):
        raise LeftAlone("its activation reads a projection both with a bias or term and without")
    if set(columns) != {WHOLE} and (len(projections) > 1 or columns not in LAYOUT_OF):
        raise LeftAlone("its activation takes neither whole projections nor one's two halves")
    origin = common_origin([x for first in firsts for x in first.inputs], firsts[0].dtype)
    if origin is None or len({(first.dtype, first.offsets) for first in firsts}) > 1:
        raise LeftAlone("its two projections have different inputs or dtypes")
    region = Region(activation, None, origin[0], activation.steps, activation.end, origin[1])
    if reason := _outside_use(region):
        raise LeftAlone(reason)
    return region


def rounded(region: Region) -> Region | None:
    """The region up to where its result is cast back to the matmuls' dtype, if it ever is."""
    dtype, result, steps = region.projections[0].dtype, region.result, region.steps
    while example(result).dtype != dtype:
        following = readers(result)
        if len(following) != 1 or not dn.keeps_rows(result := following[0]):
            return None
        if not dn.holds(example(result).dtype, dtype):
            return None
        steps |= {result}
    return region._replace(steps=steps, result=result)


def with_last_projection(first: Region, projections: Projections) -> Region:
    """Adds the earliest projection that accounts for every use of the activation's value."""
    value, like = first.result, first.projections[0]
    problem = f"its value goes to {', '.join(user.name for user in readers(value))}"
    copies = _copies_of(value)
    for node, last in projections.items():
        if last.x not in copies or not last.is_fusable:
            continue
        paths = [list(origins(x, like.dtype)) for x in last.inputs]
        if not all(value in path for path in paths):
            continue
        if (last.dtype, last.offsets) != (like.dtype, like.offsets):
            problem = f"{last.matmul.name} has another dtype or other groups"
            continue
        steps = first.steps.union(last.steps, *(path[: path.index(value)] for path in paths))
        region = rounded(first._replace(last=last, steps=steps, result=node))
        if region and not _outside_use(region):
            return region
    raise LeftAlone(problem)


def _copies_of(node: Node) -> set[Node]:
    return {node}.union(*map(_copies_of, filter(dn.keeps_rows, readers(node))))


def _outside_use(region: Region) -> str | None:
    """Names a step that is not private to the region, and what reads it."""
    for node in sorted(region.steps - {region.result}):
        for user in readers(node):
            if user not in region.steps and not _is_unused(user):
                return f"{node.name} also goes to {user.name}"
    return None


def _is_unused(node: Node) -> bool:
    """Whether it is a view or a cast that only has its shape or dtype read."""
    return (dn.is_view(node) or dn.keeps_rows(node)) and all(map(_is_unused, readers(node)))
