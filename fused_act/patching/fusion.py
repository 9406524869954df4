"""Puts one call in the place of each stretch and its projections. It picks its depth as it runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fused_act.blocks import is_plain_linear, project, through_layers
from fused_act.ops.definition import Bound
from fused_act.patching.recognition import Match, recognise, tensor_keywords
from fused_act.patching.standins import LeftAlone, Path, fetch
from fused_act.patching.stretches import Dataflow, Stretch


@dataclass(frozen=True)
class Fusion:
    match: Match
    layout: str | None  # if its input is packed
    firsts: tuple[
        Path, ...
    ]  # the projections of its one input, gate's first; none if it has theirs
    up_comes_first: bool
    last: Path | None
    recompute: bool
    steps: int  # of the stretch

    @property
    def built_in(self) -> bool:
        return self.match.op._signature.formula.built_in

    def describe(self, module: nn.Module) -> str:
        plain = [is_plain_linear(fetch(module, path)) for path in self.firsts]
        if not plain or not all(plain):
            return f"{self.match.label}, alone"
        whole = self.last and is_plain_linear(fetch(module, self.last))
        return f"{self.match.label}, with {'both projections' if whole else 'the first projection'}"

    def function(self) -> Any:
        """Of the module, the inputs and the tensor parameters."""
        op, layout = self.match.op, self.layout or "gate_up"
        options = self.match.options | ({"layout": layout} if self.layout else {})
        fixed = None if op._signature.learnable else Bound(op, options)

        def fused(module: nn.Module, inputs: list[Tensor], tensors: list[Tensor]) -> Tensor:
            bound = fixed or Bound(op, {**options, **tensor_keywords(tensors)})
            last: Any = fetch(module, self.last) if self.last else None
            firsts, x = [fetch(module, path) for path in self.firsts], inputs[0]
            # Under autocast only a last projection hides which dtype the value has.
            if not firsts or (tensors and (last is None or _promoted(x, tensors) != x.dtype)):
                inputs = project(x, firsts, self.up_comes_first) if firsts else inputs
                value = bound(*[t.to(_promoted(t, tensors)) for t in inputs] if tensors else inputs)
                return value if last is None else last(value)
            # To call any other layer again would repeat its hooks and its updates of state.
            again = self.recompute and all(map(is_plain_linear, [*firsts, last]))
            return through_layers(x, firsts, last, bound, layout, again, self.up_comes_first)

        return fused


def _promoted(x: Tensor, tensors: list[Tensor]) -> torch.dtype:
    """PyTorch's dtype for the stretch. An op's own is that of its input."""
    dtype = x.dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype) if tensor.ndim else dtype
    return dtype


def fuse(module: nn.Module, graph: Graph, packed_input: bool, recompute: bool) -> list[Fusion]:
    """Rewrites the graph in place."""
    fusions = []
    # One at a time, since a rewrite takes projections away from the others.
    while stretch := (flow := Dataflow(module, graph, packed_input)).last_stretch():
        fusions.append(_replace(graph, flow, stretch, recompute))
    if not fusions:
        raise LeftAlone("no activation follows its projections")
    return fusions


def _replace(graph: Graph, flow: Dataflow, stretch: Stretch, recompute: bool) -> Fusion:
    match = recognise(stretch)
    inputs, layout = stretch.inputs[:: -1 if match.swapped else 1], None
    replaced, order = (
        {*stretch.steps, *(n for n in stretch.dtypes if len(n.users) == 1)},
        list(graph.nodes),
    )

    def only_used_here(nodes: list[Node], also: list[Node]) -> bool:
        return all(user in replaced or user in also for node in nodes for user in node.users)

    def adjoining(first: Node, last: Node, others: list[Node]) -> bool:
        """A projection cannot move past another call, which might write to its input."""
        between = order[order.index(first) + 1 : order.index(last)]
        return all(node in replaced or node in others or flow.is_inert(node) for node in between)

    gated = len(inputs) == 2 and match.op._signature.default_layout
    if gated and (packing := flow.packing(*inputs)) and only_used_here(packing[2], packing[2]):
        inputs, layout = [packing[0]], packing[1]
        replaced.update(packing[2])

    firsts = tuple(filter(None, map(flow.projection, inputs)))
    up_comes_first = order.index(inputs[0]) > order.index(inputs[-1])
    one_source = len(firsts) == len(inputs) and len({node.args[2] for node in inputs}) == 1
    end, start = stretch.steps[-1], min(inputs, key=order.index)
    if one_source and only_used_here(inputs, []) and adjoining(start, end, inputs):
        replaced.update(inputs)
        inputs = inputs[0].all_input_nodes[-1:]
    else:
        firsts = ()

    user = next(iter(end.users), end)
    last = flow.projection(user) if len(end.users) == 1 and adjoining(end, user, []) else None
    if last:
        end = user
        replaced.add(end)

    fusion = Fusion(match, layout, firsts, up_comes_first, last, recompute, len(stretch.steps))
    with graph.inserting_after(end):
        arguments = order[0], inputs, stretch.tensors
        end.replace_all_uses_with(graph.call_function(fusion.function(), arguments))
    for node in reversed(order):
        if node in replaced:
            graph.erase_node(node)
    return fusion
