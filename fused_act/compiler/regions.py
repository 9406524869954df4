"""Decides which nodes one fused call replaces."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.activation_graphs import ActivationGraph
from fused_act.compiler.columns import EVEN, FIRST_HALF, ODD, SECOND_HALF, WHOLE
from fused_act.compiler.dynamo_nodes import example, readers
from fused_act.compiler.projections import Projected, Projections, common_origin, origins
from fused_act.matching import LeftAlone


@dataclass(frozen=True)
class Region:
    activation: ActivationGraph
    last: Projected | None
    x: Node
    # The nodes that go. Nothing else reads any of them but the result.
    steps: frozenset[Node]
    result: Node
    # The casts and reshapes of x that the call does without, and others may still read.
    bypassed: frozenset[Node]

    @property
    def projections(self) -> list[Projected]:
        return self.activation.projections + ([self.last] if self.last else [])

    @property
    def operands(self) -> list[Node]:
        weights = (tensor for projection in self.projections for tensor in projection.tensors)
        return [self.x, *weights, *self.activation.tensors]


def first_region(activation: ActivationGraph) -> Region:
    """The first projections and the activation. Its result may still be in float32."""
    firsts = activation.projections
    _check_inputs(activation)
    origin = common_origin([x for first in firsts for x in first.inputs], firsts[0].dtype)
    if origin is None or len({(first.dtype, first.offsets) for first in firsts}) > 1:
        raise LeftAlone("its two projections have different inputs or dtypes")
    x, bypassed = origin
    return Region(activation, None, x, activation.steps, activation.end, frozenset(bypassed))


def _check_inputs(activation: ActivationGraph) -> None:
    projections = {part.projection for part in activation.inputs}
    columns = sorted(part.columns for part in activation.inputs)
    if len(columns) > 2:
        raise LeftAlone("its activation has more than two inputs")
    if len({(p.matmul, p.weight) for p in projections}) != len(projections):
        raise LeftAlone("its activation reads a projection both with a bias or term and without")
    halves = [FIRST_HALF, SECOND_HALF], [EVEN, ODD]
    if set(columns) != {WHOLE} and (len(projections) > 1 or columns not in halves):
        raise LeftAlone("its activation takes neither whole projections nor one's two halves")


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
    return Region(region.activation, region.last, region.x, steps, result, region.bypassed)


def with_last_projection(first: Region, projections: Projections) -> Region:
    """Adds the earliest projection that accounts for every use of the activation's value."""
    value, like = first.result, first.projections[0]
    problem = None
    for node in _following(value, projections):
        last = projections.get(node)
        if last is None or not last.is_fusable:
            continue
        paths = [list(origins(x, like.dtype)) for x in last.inputs]
        if not all(value in path for path in paths):
            continue
        if (last.dtype, last.offsets) != (like.dtype, like.offsets):
            problem = f"{last.matmul.name} has another dtype or other groups"
            continue
        steps = first.steps.union(last.steps, *(path[: path.index(value)] for path in paths))
        region = rounded(Region(first.activation, last, first.x, steps, node, first.bypassed))
        if region and not outside_reader(region):
            return region
    others = ", ".join(user.name for user in readers(value))
    raise LeftAlone(problem or f"its value goes to {others}")


def _following(value: Node, projections: Projections) -> list[Node]:
    """The nodes after the value that may belong to a projection of it, in order."""
    found: set[Node] = set()
    pending = [(user, 0) for user in readers(value)]
    while pending:
        node, matmuls = pending.pop()
        matmuls += node in projections and projections[node].matmul is node
        passes = node in projections or dn.keeps_rows(node) or dn.dropout_rate(node) is not None
        if node not in found and passes and matmuls <= 1:
            found.add(node)
            pending += [(user, matmuls) for user in readers(node)]
    return sorted(found)


def outside_reader(region: Region) -> tuple[Node, Node] | None:
    """A step that is not private to the region, and what reads it."""
    return next(_outside_readers(sorted(region.steps - {region.result}), region.steps), None)


def _outside_readers(nodes: Sequence[Node], steps: Collection[Node]) -> Iterator[tuple[Node, Node]]:
    for node in nodes:
        for user in readers(node):
            if user not in steps and not _is_unused(user):
                yield node, user


def _is_unused(node: Node) -> bool:
    """Whether it is a view or a cast that only has its shape or dtype read."""
    is_pure = dn.is_view(node) or dn.keeps_rows(node)
    return is_pure and all(map(_is_unused, readers(node)))
