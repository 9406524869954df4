"""Finds the elementwise stretches that follow a graph's projections."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import Graph, Node

from fused_act.backends import reference
from fused_act.backends.job import LAYOUTS, split
from fused_act.formula.listing import ancestors
from fused_act.patching.standins import Path, features_of, fetch
from fused_act.patching.tracing import LINEAR, call_child, is_elementwise, name_of

# What takes a packed tensor apart, and what works out where.
_SPLITTING = ("chunk", "split", "tensor_split", "narrow", "getitem", "getattr", "size", "floordiv")
_CASTS_BACK = ("to", "type_as")
_CASTS = ("float", *_CASTS_BACK)


@dataclass
class Stretch:
    steps: list[Node]  # the last gives its value
    inputs: list[Node]  # one or two
    tensors: list[Node]  # parameters, and what is computed from them alone
    dtypes: list[Node]  # of the inputs, which it casts back to

    def graph(self) -> Graph:
        return _extracted([*self.inputs, *self.tensors], self.steps, self.steps[-1:])


def _extracted(inputs: list[Node], steps: list[Node], results: list[Node]) -> Graph:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in steps:
        if name_of(node) in _CASTS:  # an op widens and rounds by itself
            copies[node] = copies[node.all_input_nodes[0]]
            continue
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # In place, it would write to the op's input.
        copies[node].kwargs = {k: v for k, v in copies[node].kwargs.items() if k != "inplace"}
    graph.output(tuple(copies[node] for node in results))
    return graph


class Dataflow:
    """``packed_input`` makes the graph's own input count as a projection's result."""

    def __init__(self, module: nn.Module, graph: Graph, packed_input: bool) -> None:
        self._module, self._nodes = module, list(graph.nodes)
        self._projected: dict[Node, Node] = {}  # a projection's result or a part of it, to that
        self._tensors: set[Node] = set()
        self._members: set[Node] = set()
        for position, node in enumerate(self._nodes):
            if self.projection(node) or (packed_input and position == 1):
                self._projected[node] = node
            elif node.op.startswith("call"):
                self._classify(node)

    def _classify(self, node: Node) -> None:
        operands = set(node.all_input_nodes)
        sources = {self._projected.get(operand) for operand in operands}
        if node.target is fetch:
            tensor = fetch(self._module, _path(node))
            if tensor.is_floating_point() and (tensor.ndim == 1 or tensor.shape in ((), (1,))):
                self._tensors.add(node)
        elif name_of(node) in _SPLITTING and len(sources) == 1 and (source := sources.pop()):
            self._projected[node] = source
        elif node.op == "call_method" and node.target in _CASTS:
            x, *others = node.args
            like = [n for n in others if isinstance(n, Node) and n in self._projected]
            if (x in self._members or x in self._projected) and like == others and not node.kwargs:
                self._members.add(node)
        elif is_elementwise(node) and operands <= self._tensors:
            self._tensors.add(node)
        elif is_elementwise(node) and operands <= {
            *self._tensors,
            *self._members,
            *self._projected,
        }:
            self._members.add(node)

    def projection(self, node: Node) -> Path | None:
        """The child's name, if the node is a plain call of one."""
        if node.target is not call_child or len(node.args) != 3 or node.kwargs:
            return None
        return _path(node) if features_of(fetch(self._module, _path(node))) else None

    def is_inert(self, node: Node) -> bool:
        return node in self._tensors or node.target in (fetch, getattr)

    def last_stretch(self) -> Stretch | None:
        """The longest that has one result, at most two inputs, and their dtype."""
        for end in (node for node in reversed(self._nodes) if node in self._members):
            own = _reached(end, self._members)
            steps = [node for node in self._nodes if node in own]
            operands = dict.fromkeys(x for n in steps for x in n.all_input_nodes if x not in own)
            tensors = [node for node in operands if node in self._tensors]
            dtypes = [node for node in operands if _is_dtype(node)]
            inputs = [node for node in operands if node not in tensors and node not in dtypes]
            names = [name_of(node) for node in steps]
            if (
                all(own.issuperset(node.users) for node in steps[:-1])
                and len(inputs) <= 2
                and ("float" not in names or names[-1] in _CASTS_BACK)
                and not LINEAR.union(_CASTS).issuperset(names)
            ):
                return Stretch(steps, inputs, tensors, dtypes)
        return None

    def packing(self, gate: Node, up: Node) -> tuple[Node, str, list[Node]] | None:
        """The tensor whose halves they are, its layout, and the steps that take it apart."""
        packed = self._projected.get(gate)
        if packed is None or packed is not self._projected.get(up) or packed in (gate, up):
            return None
        between = ancestors(gate, up) - ancestors(packed)
        steps = [node for node in self._nodes if node in between]
        halves = reference.function_of(_extracted([packed], steps, [gate, up]))
        path = self.projection(packed)
        features = path and features_of(fetch(self._module, path))
        # At several ranks, since dimension 2 is only sometimes the last.
        shapes = [(1,) * (1 + i) + (features[1] if features else 8 + 4 * i,) for i in range(3)]
        probes = [torch.arange(shape[-1]).view(shape) for shape in shapes]
        for layout in LAYOUTS:
            try:
                if all(all(map(torch.equal, halves(x), split(x, layout))) for x in probes):
                    return packed, layout, steps
            except (RuntimeError, IndexError, TypeError):
                break
        return None


def _is_dtype(node: Node) -> bool:
    return node.target is getattr and "dtype" in node.args[1:]


def _path(node: Node) -> Path:
    path: Path = node.args[1]  # type: ignore[assignment]
    return path


def _reached(end: Node, allowed: set[Node]) -> set[Node]:
    found, pending = set(), [end]
    while pending:
        if (node := pending.pop()) in allowed and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
