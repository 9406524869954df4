"""Puts one call in the place of each stretch and its projections. It picks its depth as it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fused_act.backends.job import Tensors
from fused_act.ops.definition import Bound
from fused_act.patching.recognition import Match, recognise, tensor_keywords
from fused_act.patching.standins import LeftAlone, Path, fetch
from fused_act.patching.stretches import Dataflow, Stretch
from fused_act.projections import ALONE, depth_of, eager_mlp, one_by_one, with_products

_DEPTHS = ("alone", "with the first projection", "with both projections")

# What ``eager_mlp`` takes after the module and its input.
Shortcut = tuple[tuple[str, ...], Bound, str, bool]


@dataclass(frozen=True)
class Fusion:
    match: Match
    layout: str | None  # if its input is packed
    # The projections of its one input, the gate's first. Without any, it is given their results.
    firsts: tuple[Path, ...]
    up_comes_first: bool
    last: Path | None
    recompute: bool
    steps: int  # of the stretch

    @property
    def built_in(self) -> bool:
        return self.match.op._signature.formula.built_in

    def depth(self, module: nn.Module) -> int:
        firsts = [fetch(module, path) for path in self.firsts]
        return depth_of(firsts, self.last and fetch(module, self.last))

    def describe(self, module: nn.Module) -> str:
        return f"{self.match.label}, {_DEPTHS[self.depth(module)]}"

    @property
    def options(self) -> dict[str, Any]:
        return self.match.options | ({"layout": self.layout} if self.layout else {})

    def shortcut(self) -> Shortcut | None:
        """None unless it is an MLP of the module's own children."""
        op, paths = self.match.op, [*self.firsts, self.last or ()]
        if op._signature.learnable or not self.firsts or any(len(path) != 1 for path in paths):
            return None
        names, bound = tuple(name for (name,) in paths), Bound(op, self.options)
        return names, bound, self.layout or "gate_up", self.recompute

    def function(self, arity: int) -> Any:
        """Of the module, that many inputs, and the tensor parameters."""
        op, options, layout = self.match.op, self.options, self.layout or "gate_up"
        fixed, shortcut = None if op._signature.learnable else Bound(op, options), self.shortcut()

        def fused(module: nn.Module, *operands: Tensor) -> Tensor:
            x = operands[0]
            if shortcut and (value := eager_mlp(module, x, *shortcut)) is not None:
                return value
            tensors = operands[arity:]
            bound = fixed or Bound(op, {**options, **tensor_keywords(tensors)})
            firsts = [fetch(module, path) for path in self.firsts]
            last = self.last and fetch(module, self.last)
            depth = depth_of(firsts, last)
            if depth != ALONE and not (tensors and _promoted(x, tensors) != x.dtype):
                return with_products(x, firsts, last, depth, bound, layout, self.recompute)
            function = _promoting(bound, tensors) if tensors else bound
            return one_by_one(operands[:arity], firsts, last, function, self.up_comes_first)

        return fused


def _promoting(bound: Bound, tensors: Tensors) -> Callable[..., Tensor]:
    return lambda *inputs: bound(*[x.to(_promoted(x, tensors)) for x in inputs])


def _promoted(x: Tensor, tensors: Tensors) -> torch.dtype:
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
    replaced = {*stretch.steps, *(node for node in stretch.dtypes if len(node.users) == 1)}
    order = list(graph.nodes)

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

    end = stretch.steps[-1]
    user = next(iter(end.users), end)
    last = flow.projection(user) if len(end.users) == 1 and adjoining(end, user, []) else None

    firsts = tuple(filter(None, map(flow.projection, inputs)))
    up_comes_first = order.index(inputs[0]) > order.index(inputs[-1])
    if (
        len(firsts) == len(inputs)
        and len({node.args[2] for node in inputs}) == 1
        and only_used_here(inputs, [])
        and adjoining(min(inputs, key=order.index), end, inputs)
        # Under autocast, only a last projection hides the dtype to which tensors promote the value.
        and (last or not stretch.tensors)
    ):
        replaced.update(inputs)
        inputs = inputs[0].all_input_nodes[-1:]
    else:
        firsts = ()
    if last:
        end = user
        replaced.add(end)

    fusion = Fusion(match, layout, firsts, up_comes_first, last, recompute, len(stretch.steps))
    with graph.inserting_after(end):
        arguments = order[0], *inputs, *stretch.tensors
        end.replace_all_uses_with(graph.call_function(fusion.function(len(inputs)), arguments))
    for node in reversed(order):
        if node in replaced:
            graph.erase_node(node)
    return fusion
