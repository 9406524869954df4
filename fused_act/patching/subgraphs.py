"""Finds the elementwise subgraphs that follow a graph's projections."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from fused_act.formula.listing import ancestors
from fused_act.matching import nodes
from fused_act.matching.nodes import CASTS, attribute_owner, is_elementwise, is_upcast, name_of
from fused_act.ops.layer import Layer
from fused_act.patching import survey
from fused_act.patching.capture import call_child, path_of
from fused_act.patching.guards import Path, fetch

FUSED = "fused"  # This key of a node's meta marks a call that has replaced a subgraph.


@dataclass
class Subgraph:
    steps: list[Node]  # in order; the last gives the result
    inputs: list[Node]  # one or two
    tensors: list[Node]  # parameters, and what is computed from them alone
    # Maps each node that gives a cast its dtype to the input, or the other tensor, that has it.
    dtypes: Mapping[Node, Node]

    @property
    def likes(self) -> list[Node]:
        """The tensors other than its inputs to whose dtype it casts."""
        return sorted(set(self.dtypes.values()).difference(self.inputs))

    def formula(self) -> Graph:
        """The graph without casts or in-place flags, since an op widens and rounds by itself."""
        graph, copies = _with_placeholders([*self.inputs, *self.tensors])
        for node in self.steps:
            if name_of(node) in CASTS:
                copies[node] = copies[node.all_input_nodes[0]]
                continue
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].kwargs = {k: v for k, v in copies[node].kwargs.items() if k != "inplace"}
        graph.output((copies[self.steps[-1]],))
        return graph

    def as_written(self, inputs: list[Node], before: Collection[Node]) -> Graph:
        """The unchanged graph, from ``inputs``, its tensors and likes, with steps ``before``."""
        graph, copies = _with_placeholders([*inputs, *self.tensors, *self.likes])
        for node in sorted(before):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        for node, like in self.dtypes.items():
            is_tensor = node.target is not getattr
            copies[node] = (
                copies[like] if is_tensor else graph.call_function(getattr, (copies[like], "dtype"))
            )
        for node in self.steps:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[self.steps[-1]])
        return graph


def _ends_in_float32(steps: list[Node]) -> bool:
    wide: set[Node] = set()
    for node in steps:
        if is_upcast(node) if name_of(node) in CASTS else wide.intersection(node.all_input_nodes):
            wide.add(node)
    return steps[-1] in wide


def _with_placeholders(inputs: list[Node]) -> tuple[Graph, dict[Node, Node]]:
    graph = Graph()
    return graph, {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}


class Dataflow:
    """``packed_input`` makes the graph's own input count as a projection's result."""

    def __init__(self, module: nn.Module, graph: Graph, packed_input: bool) -> None:
        self._module, self._nodes = module, list(graph.nodes)
        self.sources: dict[Node, Node] = {}  # maps a projection's result and its views to it
        self._tensors: set[Node] = set()
        self._members: set[Node] = set()
        for position, node in enumerate(self._nodes):
            if self.projection(node) or (packed_input and position == 1):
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
        elif node.op == "call_method" and node.target in CASTS:
            if first in values and (is_upcast(node) or self._dtype_source(nodes.cast_target(node))):
                self._members.add(node)
        elif not is_elementwise(node):
            return
        elif nodes.is_in_place(node):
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
        is_new = node in self._members and not nodes.may_return_operand(node)
        return len(node.users) == 1 and (is_new or self.projection(node) is not None)

    def _possible_writer(self, node: Node, but: Collection[Node] = ()) -> Node | None:
        """An op reads its operands later than the steps did, and saves them for the backward."""
        for user in node.users:
            if user in but or FUSED in user.meta or self.projection(user):
                continue
            if name_of(user) in nodes.SPLITTING or nodes.may_return_operand(user):
                if writer := self._possible_writer(user, but):
                    return writer
            elif not nodes.only_reads(user):
                return user
        return None

    def _dtype_source(self, like: object) -> Node | None:
        """The projection's result that has that dtype, or an input of one or of the module."""
        like = attribute_owner(like, "dtype") or like
        if not isinstance(like, Node) or like in self._members:
            return None
        is_input = like.op == "placeholder" or any(map(self.projection, like.users))
        return self.sources.get(like, like if is_input else None)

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
        names = {name_of(node) for node in self._nodes if is_elementwise(node)}
        has_activation = not nodes.LINEAR.issuperset(names)
        if has_activation and any(map(is_upcast, self._members)):
            return "no activation in float32 is fused unless it is cast back to its input's dtype"
        for source in self.sources.values():
            if (user := self._possible_writer(source, self._members)) is None:
                continue
            child = fetch(self._module, path_of(user)) if user.target is call_child else None
            name = name_of(user) if child is None else ".".join(path_of(user))
            if isinstance(child, Layer):
                return f"{name} is an op of fused_act: fa.nn's MLPs fuse the projections too"
            if nodes.is_activation_name(name_of(user)):
                return f"{name} is not fused: write it out of place, with chunk if it is gated"
            if has_activation:
                return (
                    f"a projection's result goes to {name}, which is not known only to read it: "
                    "give it, or its chunks, straight to the activation"
                )
            if child is not None and not survey.is_torch_layer(child):
                return f"{name} is not a known activation: write it with PyTorch's own functions"
        return "no activation follows its projections"

    def _subgraph_to(self, end: Node) -> Subgraph | None:
        own = ancestors(end, within=self._members)
        steps, names = sorted(own), [name_of(node) for node in sorted(own)]
        operands = dict.fromkeys(
            x
            for node in steps
            for x in node.all_input_nodes[: 1 if name_of(node) in CASTS else None]
            if x not in own
        )
        tensors = [node for node in operands if node in self._tensors]
        inputs = [node for node in operands if node not in tensors]
        by_source = {self.sources[node]: node for node in inputs}
        likes = {x for n in steps if name_of(n) in CASTS for x in n.all_input_nodes[1:]}
        sources = {like: self._dtype_source(like) for like in likes.difference(inputs)}
        dtypes = {like: by_source.get(source, source) for like, source in sources.items() if source}
        fits = (
            all(own.issuperset(node.users) for node in steps[:-1])
            and len(inputs) <= 2
            and len(dtypes) == len(sources)
            and not _ends_in_float32(steps)
            and not nodes.LINEAR.union(CASTS).issuperset(names)
            and not any(self._possible_writer(source, but=own) for source in by_source)
        )
        return Subgraph(steps, inputs, tensors, dtypes) if fits else None
