"""Replaces each elementwise subgraph, and the projections around it, with one fused call."""

import contextlib

import torch
from torch import nn
from torch.fx import Graph, Node

from fused_act.backends import aten
from fused_act.formula.listing import ancestors
from fused_act.internals import pytorch
from fused_act.matching import LeftAlone, nodes
from fused_act.matching.columns import LAYOUT_OF, columns_of
from fused_act.matching.nodes import extract, is_cast, name_of
from fused_act.matching.recognition import recognise
from fused_act.ops import autocast
from fused_act.patching.branches import attribute_owner
from fused_act.patching.fused_call import Fusion, Request
from fused_act.patching.guards import Path, fetch, path_of
from fused_act.patching.subgraphs import FUSED, Dataflow, Subgraph, cast_target

_HUGE = 2**20  # beyond any bound that a slice would have


def fuse(module: nn.Module, graph: Graph, request: Request, width: int | None) -> list[Fusion]:
    """Rewrites the graph in place. If it has a ``width``, its input is a projection's result."""
    fusions = []
    # The analysis is repeated, since each rewrite takes projections away from the other subgraphs.
    while subgraph := (flow := Dataflow(module, graph, width)).last_subgraph():
        fusions.append(_replace(graph, flow, subgraph, request))
    if not fusions:
        raise LeftAlone(flow.why_no_subgraph())
    return fusions


def _replace(graph: Graph, flow: Dataflow, subgraph: Subgraph, request: Request) -> Fusion:
    steps, inputs, tensors, likes = subgraph
    positions = {node: i for i, node in enumerate([*inputs, *tensors])}
    # It has no casts, since an op widens and rounds by itself.
    match = recognise(nodes.formula_of(positions, steps, is_cast), len(inputs))
    inputs, order, end = inputs[:: -1 if match.swapped else 1], list(graph.nodes), steps[-1]
    replaced = set(steps)
    replaced |= {n for n in order if name_of(n) == "dtype" and replaced.issuperset(n.users)}

    def only_used_here(nodes: set[Node]) -> bool:
        return all(user in replaced or user in nodes for node in nodes for user in node.users)

    def adjoining(first: Node, last: Node, others: list[Node]) -> bool:
        """A projection cannot move past another call, which might write to its input."""
        between = order[order.index(first) + 1 : order.index(last)]
        return all(node in replaced or node in others or flow.is_inert(node) for node in between)

    packed, layout, width = flow.sources[inputs[0]], None, None
    splits = ancestors(*inputs) - ancestors(packed)
    is_split = match.op._signature.default_layout and flow.sources[inputs[-1]] is packed
    if is_split and only_used_here(splits):
        layout, width = _packing(packed, inputs, flow.width_of(packed))
    if layout:
        inputs, likes = [packed], [like for like in likes if like not in {packed, *splits}]
        match = match._replace(options=match.options | {"layout": layout})
        replaced |= splits
    as_written = aten.function_of(extract([*inputs, *tensors, *likes], end))

    user, cast = _sole_user(end), list[Node]()
    if not tensors and (cast := _cast_to_weight(user, flow.projection(_sole_user(user)))):
        user = _sole_user(user)
    last = flow.projection(user) if user is not end and adjoining(end, user, cast) else None

    firsts, up_comes_first = (
        tuple(filter(None, map(flow.projection, inputs))),
        inputs[0] > inputs[-1],
    )
    if (
        len(firsts) == len(inputs)
        and len({node.args[2] for node in inputs}) == 1
        and only_used_here(set(inputs))
        and adjoining(min(inputs), end, inputs)
        # Under autocast, only a last projection hides the dtype to which tensors promote the value.
        and (last or not tensors)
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
        None if tensors else match.bind(()),
        layout,
        width,
        firsts,
        up_comes_first,
        last,
        request,
        sum(not is_cast(step) for step in steps),  # a cast may launch nothing
        any(map(nodes.is_in_place, steps)),
        as_written,
        _recast_on(steps) if flow.projection(packed) else (),  # the experts' last GEMM hides it
        bool(likes),
        bool(last and cast),
    )
    with graph.inserting_after(end):
        arguments = order[0], tuple(inputs), tuple(tensors), tuple(likes)
        call = graph.call_function(fusion.function(), arguments)
    call.meta[FUSED] = True
    end.replace_all_uses_with(call)
    for node in reversed(order):
        if node in replaced:
            graph.erase_node(node)
    return fusion


def _packing(packed: Node, halves: list[Node], width: int) -> tuple[str | None, int | None]:
    """The layout in which those are the tensor's gate and up, and its width if no other will do.

    Code that halves a vector, and keeps every row of a huge tensor, indexes only the columns.
    """

    def layout_at(*widths: int) -> str | None:
        found = set()
        with contextlib.suppress(Exception):  # it needs other sizes, values or tensors
            split = aten.function_of(extract([packed], tuple(halves)))
            for shape in ((*rows, n) for rows in ((), (3, 5), (_HUGE**2,)) for n in widths):
                whole = torch.empty(shape, dtype=torch.uint8, device="meta")
                found.add(LAYOUT_OF.get(tuple(columns_of(view, whole) for view in split(whole))))
                if None in found or len(found) > 1:
                    return None
            return found.pop()
        return None

    return (
        (layout, None) if (layout := layout_at(4, 6, width, _HUGE)) else (layout_at(width), width)
    )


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


def _recast_on(steps: list[Node]) -> tuple[str, ...]:
    """The device types on which autocast changes the dtype of one of the steps."""

    def aten_name(node: Node) -> str:
        if name_of(node) == "truediv" and not isinstance(node.args[0], Node):
            return "reciprocal"
        return "pow" if name_of(node) == "square" else name_of(node)

    return tuple(
        device_type
        for device_type, key in autocast.KEYS.items()
        if any(pytorch.aten_has_kernel(aten_name(step), key) for step in steps)
    )
