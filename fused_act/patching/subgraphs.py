"""Finds the elementwise subgraphs that follow a graph's projections."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, Node

from fused_act.formula.listing import ancestors
from fused_act.matching import nodes
from fused_act.matching.nodes import LINEAR, is_cast, is_elementwise, is_in_place, name_of
from fused_act.ops.layer import Layer
from fused_act.patching import survey
from fused_act.patching.branches import attribute_owner
from fused_act.patching.capture import call_child
from fused_act.patching.guards import Path, fetch, path_of

FUSED = "fused"  # This key of a node's meta marks a call that has replaced a subgraph.
# For a module whose projections lead to no activation, and to one that no op computes.
NOT_AN_MLP = (
    "no activation follows its projections",
    "its activation is no elementwise function of one or two projections",
)
_READING = (*nodes.METADATA, *nodes.REDUCTIONS)  # These neither write to an operand nor return one.


class Subgraph(NamedTuple):
    steps: list[Node]  # in order; the last gives the result
    inputs: list[Node]  # one or two
    tensors: list[Node]  # parameters, and what is computed from them alone
    likes: list[Node]  # the other tensors to whose dtype it casts


def cast_target(node: Node) -> Any:
    """For a cast with no other option: its dtype, or a node of a dtype or a tensor. Else None."""
    operands = [torch.float32] * (node.target == "float") + [*node.args[1:], *node.kwargs.values()]
    is_plain = is_cast(node) and len(operands) == 1 and set(node.kwargs) <= {"dtype"}
    return operands[0] if is_plain and isinstance(operands[0], (Node, torch.dtype)) else None


def is_upcast(node: Node) -> bool:
    return cast_target(node) is torch.float32


def _like_of(cast: Node) -> Node | None:
    """The tensor whose dtype it casts to."""
    target = cast_target(cast)
    return attribute_owner(target, "dtype") or (target if isinstance(target, Node) else None)


def _may_return_operand(node: Node) -> bool:
    return is_cast(node) or name_of(node) == "detach"


def _ends_in_float32(steps: list[Node]) -> bool:
    wide: set[Node] = set()
    for node in steps:
        if is_upcast(node) if is_cast(node) else wide.intersection(node.all_input_nodes):
            wide.add(node)
    return steps[-1] in wide


class Dataflow:
    """With a ``width``, the graph's own input counts as a projection's result."""

    def __init__(self, module: nn.Module, graph: Graph, width: int | None) -> None:
        self._module, self._nodes, self._width = module, list(graph.nodes), width
        self.sources: dict[Node, Node] = {}  # maps a projection's result and its views to it
        self._tensors: set[Node] = set()
        self._members: set[Node] = set()
        for position, node in enumerate(self._nodes):
            if self.projection(node) or (width and position == 1):
                self.sources[node] = node
            elif node.op.startswith("call"):
                self._classify(node)

    def _classify(self, node: Node) -> None:
        operands, values = set(node.all_input_nodes), {*self._members, *self.sources}
        first: Any = next(iter(node.args), None)
        if node.target is fetch:
            if self._is_parameter(path_of(node)):
                self._tensors.add(node)
        elif not isinstance(first, Node) and not is_elementwise(node):
            return
        elif name_of(node) in nodes.SPLITTING and first in self.sources:
            self.sources[node] = self.sources[first]
        elif is_cast(node):
            if first in values and (is_upcast(node) or self._has_float_dtype(_like_of(node))):
                self._members.add(node)
        elif not is_elementwise(node):
            return
        elif is_in_place(node):
            if first in values and operands == {first} and self._is_private(first):
                self._members.add(node)
        elif operands <= self._tensors:
            self._tensors.add(node)
        elif operands <= values | self._tensors:
            self._members.add(node)

    def _is_parameter(self, path: Path) -> bool:
        """Whether it is a float scalar or vector that nothing in the forward can write to."""
        tensor = fetch(self._module, path)
        for node in self._nodes:
            if node.target is call_child and path[: len(path_of(node))] == path_of(node):
                return False
            is_it = node.target is fetch and fetch(self._module, path_of(node)) is tensor
            if is_it and self._possible_writer(node):
                return False
        return bool(tensor.is_floating_point() and tensor.ndim <= 1)

    def _is_private(self, node: Node) -> bool:
        """Whether a write to the node's value would be seen by nothing else."""
        is_new = node in self._members and not _may_return_operand(node)
        return len(node.users) == 1 and (is_new or self.projection(node) is not None)

    def _possible_writer(self, node: Node, but: Collection[Node] = ()) -> Node | None:
        """An op reads its operands later than the steps did, and saves them for the backward."""
        for user in node.users:
            if user in but or FUSED in user.meta or self.projection(user):
                continue
            if name_of(user) in nodes.SPLITTING or _may_return_operand(user):
                if writer := self._possible_writer(user, but):
                    return writer
            elif is_in_place(user) or not (is_elementwise(user) or name_of(user) in _READING):
                return user
        return None

    def _has_float_dtype(self, like: Node | None) -> bool:
        """Whether it is a projection's result, or an input of one or of the module."""
        if like is None or like in self._members:
            return False
        is_input = like.op == "placeholder" or any(map(self.projection, like.users))
        return is_input or like in self.sources

    def width_of(self, source: Node) -> int:
        path = self.projection(source)
        features = survey.features_of(fetch(self._module, path)) if path else None
        return features[1] if features else self._width or 0

    def projection(self, node: Node) -> Path | None:
        """The child's path, if the node is a plain call of one."""
        if node.target is not call_child or len(node.args) != 3 or node.kwargs:
            return None
        is_projection = survey.is_projection(fetch(self._module, path_of(node)))
        return path_of(node) if is_projection and isinstance(node.args[2], Node) else None

    def is_inert(self, node: Node) -> bool:
        return node in self._tensors or node.target in (fetch, getattr)

    def last_subgraph(self) -> Subgraph | None:
        """The last subgraph that has at most two inputs, and one result in their dtype."""
        ends = (node for node in reversed(self._nodes) if node in self._members)
        return next(filter(None, map(self._subgraph_to, ends)), None)

    def why_no_subgraph(self) -> str:
        steps = (n for n in self._nodes if is_elementwise(n) and name_of(n) not in LINEAR)
        activated = ancestors(*steps).intersection(self.sources)
        if activated and any(map(is_upcast, self._members)):
            return "no activation in float32 is fused unless it is cast back to its input's dtype"
        for source in self.sources.values():
            if (user := self._possible_writer(source, self._members)) is None:
                continue
            child = fetch(self._module, path_of(user)) if user.target is call_child else None
            name = name_of(user) or user.name if child is None else ".".join(path_of(user))
            if isinstance(child, Layer):
                return f"{name} is an op of fused_act: fa.nn's MLPs fuse the projections too"
            if name == "glu" or (is_elementwise(user) and name not in LINEAR):
                return f"{name} is not fused: write it out of place, with chunk if it is gated"
            if source in activated:
                return (
                    f"a projection's result goes to {name}, which is not known only to read it: "
                    "give it, or its chunks, straight to the activation"
                )
            if child is not None and not (survey.is_torch_layer(child) or survey.is_norm(child)):
                return f"{name} is not a known activation: write it with PyTorch's own functions"
        return NOT_AN_MLP[bool(activated)]

    def _subgraph_to(self, end: Node) -> Subgraph | None:
        own = ancestors(end, within=self._members)
        steps = sorted(own)
        read = (x for node in steps for x in node.all_input_nodes[: 1 if is_cast(node) else None])
        operands = dict.fromkeys(x for x in read if x not in own)
        tensors = [node for node in operands if node in self._tensors]
        inputs = [node for node in operands if node not in tensors]
        likes = sorted(set(filter(None, map(_like_of, steps))).difference(inputs))
        fits = (
            all(own.issuperset(node.users) for node in steps[:-1])
            and len(inputs) <= 2
            and not _ends_in_float32(steps)
            and not all(is_cast(node) or name_of(node) in LINEAR for node in steps)
            and not any(self._possible_writer(self.sources[x], but=own) for x in inputs)
        )
        return Subgraph(steps, inputs, tensors, likes) if fits else None
