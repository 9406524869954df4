"""Replaces each elementwise subgraph, and the projections around it, with one fused call."""

from torch import nn
from torch.fx import Graph, Node

from fused_act.backends import aten
from fused_act.internals import pytorch
from fused_act.matching import LeftAlone
from fused_act.matching.nodes import CASTS, attribute_owner, cast_target, is_in_place, name_of
from fused_act.matching.packing import packing_of
from fused_act.matching.recognition import recognise
from fused_act.ops import autocast
from fused_act.patching.capture import path_of
from fused_act.patching.fused_call import Fusion
from fused_act.patching.guards import Path, fetch
from fused_act.patching.subgraphs import FUSED, Dataflow, Subgraph


def fuse(module: nn.Module, graph: Graph, packed_input: bool, recompute: bool) -> list[Fusion]:
    """Rewrites the graph in place."""
    fusions = []
    # The analysis is repeated, since each rewrite takes projections away from the other subgraphs.
    while subgraph := (flow := Dataflow(module, graph, packed_input)).last_subgraph():
        fusions.append(_replace(graph, flow, subgraph, recompute))
    if not fusions:
        raise LeftAlone(flow.why_no_subgraph())
    return fusions


def _replace(graph: Graph, flow: Dataflow, subgraph: Subgraph, recompute: bool) -> Fusion:
    match = recognise(subgraph.formula(), len(subgraph.inputs))
    inputs, order = subgraph.inputs[:: -1 if match.swapped else 1], list(graph.nodes)
    replaced = set(subgraph.steps)
    replaced |= {n for n in subgraph.dtypes if n.target is getattr and replaced.issuperset(n.users)}

    def only_used_here(nodes: set[Node]) -> bool:
        return all(user in replaced or user in nodes for node in nodes for user in node.users)

    def adjoining(first: Node, last: Node, others: list[Node]) -> bool:
        """A projection cannot move past another call, which might write to its input."""
        between = order[order.index(first) + 1 : order.index(last)]
        return all(node in replaced or node in others or flow.is_inert(node) for node in between)

    packed, packing = flow.sources[inputs[0]], None
    if len(inputs) == 2 and match.op._signature.default_layout:
        packing = packing_of(packed, *inputs)
    if packing and only_used_here(packing.steps):
        inputs = [packed]
        replaced |= packing.steps
    else:
        packing = None
    as_written = subgraph.as_written(inputs, packing.steps if packing else ())

    end = subgraph.steps[-1]
    user, cast = _sole_user(end), list[Node]()
    if not subgraph.tensors and (cast := _cast_to_weight(user, flow.projection(_sole_user(user)))):
        user = _sole_user(user)
    last = flow.projection(user) if user is not end and adjoining(end, user, cast) else None

    firsts = tuple(filter(None, map(flow.projection, inputs)))
    up_comes_first = inputs[0] > inputs[-1]
    if (
        len(firsts) == len(inputs)
        and len({node.args[2] for node in inputs}) == 1
        and only_used_here(set(inputs))
        and adjoining(min(inputs), end, inputs)
        # Under autocast, only a last projection hides the dtype to which tensors promote the value.
        and (last or not subgraph.tensors)
    ):
        replaced.update(inputs)
        inputs = inputs[0].all_input_nodes[-1:]
    else:
        firsts, last = (), None if cast else last
    if last:
        end = user
        replaced |= {end, *cast}

    fusion = Fusion(
        match,
        packing.layout if packing else None,
        packing.width if packing else None,
        firsts,
        up_comes_first,
        last,
        recompute,
        sum(name_of(step) not in CASTS for step in subgraph.steps),  # a cast may launch nothing
        any(map(is_in_place, subgraph.steps)),
        aten.function_of(as_written),
        _recast_on(subgraph),
        len(subgraph.likes),
        bool(last and cast),
    )
    with graph.inserting_after(end):
        arguments = order[0], *inputs, *subgraph.tensors, *subgraph.likes
        call = graph.call_function(fusion.function(len(inputs)), arguments)
    call.meta[FUSED] = True
    end.replace_all_uses_with(call)
    for node in reversed(order):
        if node in replaced:
            graph.erase_node(node)
    return fusion


def _sole_user(node: Node) -> Node:
    """The node itself, if it has none or several."""
    return next(iter(node.users)) if len(node.users) == 1 else node


def _cast_to_weight(node: Node, layer: Path | None) -> list[Node]:
    """The nodes of ``.to(layer.weight.dtype)``, if the node is that and nothing else uses them."""
    dtype = cast_target(node)
    weight = attribute_owner(dtype, "dtype")
    if not layer or weight is None or weight.target is not fetch:
        return []
    is_private = len(weight.users) == len(dtype.users) == 1
    return [weight, dtype, node] if is_private and path_of(weight) == (*layer, "weight") else []


def _recast_on(subgraph: Subgraph) -> tuple[str, ...]:
    """The device types on which autocast changes the dtype of one of the steps."""

    def aten_name(node: Node) -> str:
        if name_of(node) == "truediv" and not isinstance(node.args[0], Node):
            return "reciprocal"
        return "pow" if name_of(node) == "square" else name_of(node)

    names = set(map(aten_name, subgraph.steps))
    return tuple(
        device_type
        for device_type, key in autocast.KEYS.items()
        if any(pytorch.aten_has_kernel(name, key) for name in names)
    )
