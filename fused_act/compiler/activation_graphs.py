"""Finds the elementwise subgraphs that start from projections, and the op that computes each."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.dynamo_nodes import example, is_float
from fused_act.compiler.projections import Projected, Projections
from fused_act.formula.isolation import in_clean_state
from fused_act.matching import nodes
from fused_act.matching.columns import NO_COLUMNS, WHOLE, columns_of
from fused_act.matching.nodes import LINEAR, first_operand, name_of
from fused_act.matching.recognition import Match, recognise


class Part(NamedTuple):
    """Some columns of a projection, with all of its rows in their order."""

    projection: Projected
    columns: int = WHOLE


# Maps each node that holds a part to it, and to the steps from its matmuls on.
Parts = Mapping[Node, tuple[Part, frozenset[Node]]]


class ActivationGraph(NamedTuple):
    inputs: tuple[Part, ...]
    steps: frozenset[Node]  # from the matmuls on
    end: Node
    tensors: tuple[Node, ...]  # the activation's parameters, and the numbers that may change
    identify: Callable[[], Match]  # whose options have a node for each of those

    @property
    def projections(self) -> list[Projected]:
        return list({part.projection.matmul: part.projection for part in self.inputs}.values())


def find_parts(graph: Graph, projections: Projections) -> Parts:
    parts: dict[Node, tuple[Part, frozenset[Node]]] = {}
    views: dict[Node, tuple[Node, frozenset[Node]]] = {}
    # One for each value, since a projection's casts and reshapes must give the same part.
    distinct: dict[object, Projected] = {}
    for node in graph.nodes:
        if (own := projections.get(node)) and own.is_fusable:
            first = distinct.setdefault((own.matmul, own.bias, own.term), own)
            parts[node], views[node] = (Part(first), own.steps), (node, own.steps)
        elif dn.is_view(node) and first_operand(node) in views:
            whole, steps = views[first_operand(node)]
            views[node] = whole, steps | {node}
            if dn.is_tensor(node):
                columns = columns_of(example(node), example(whole), dn.equal)
                if columns != NO_COLUMNS:
                    parts[node] = Part(parts[whole][0].projection, columns), steps | {node}
    return parts


class ElementwiseFlow:
    """A **member** is a node whose elements depend only on the same elements of some parts."""

    def __init__(self, graph: Graph, parts: Parts) -> None:
        self._parts = parts
        self._inputs = {node: {part} for node, (part, _) in parts.items()}  # members' too
        for node in graph.nodes:
            if node not in parts and (inputs := self._inputs_of(node)):
                self._inputs[node] = inputs
        self._members = self._inputs.keys() - parts.keys()

    def subgraphs(self) -> Iterator[ActivationGraph]:
        """One for each nonlinear function of projections that anything but a member reads."""
        for end in sorted(self._members):
            if is_float(end) and not dn.keeps_rows(end) and self._escapes(end):
                members = sorted(self._members_for(end))
                if any(name_of(n) not in LINEAR and not dn.keeps_rows(n) for n in members):
                    yield self._subgraph(members)

    def _escapes(self, node: Node) -> bool:
        return any(
            user not in self._members or (dn.keeps_rows(user) and self._escapes(user))
            for user in dn.readers(node)
        )

    def _inputs_of(self, node: Node) -> set[Part] | None:
        if not dn.is_tensor(node) or self._inputs.keys().isdisjoint(node.all_input_nodes):
            return None
        if not dn.keeps_rows(node) and not self._is_elementwise(node):
            return None
        inputs = {part for x in _value_operands(node) for part in self._inputs.get(x, ())}
        # Any other dtype is a rounding or a precision that the code has asked for.
        dtype = example(node).dtype
        exact = dtype == torch.bool or all(dn.holds(dtype, p.projection.dtype) for p in inputs)
        # The limit keeps a residual stream from counting. It lets a third input be reported.
        return inputs if exact and len(inputs) <= 3 else None

    def _is_elementwise(self, node: Node) -> bool:
        """Only numbers and vectors along the last dimension may be broadcast."""
        first, width = first_operand(node), example(node).shape[-1:]
        # The formula drops a constant's dtype, which must therefore not tell a mask from a number.
        is_constant = name_of(node) in dn.CONSTANTS_LIKE and is_float(node) and is_float(first)
        if not (nodes.is_elementwise(node) or is_constant):
            return False
        if nodes.is_in_place(node) and first not in self._inputs:
            return False
        for operand in node.all_input_nodes:
            if operand in self._inputs:
                fits = dn.same_shape(operand, node)
            elif is_float(operand):
                tensor = example(operand)
                # PReLU's weight lies along dimension 1.
                is_vector = name_of(node) != "prelu" and tensor.ndim > 0
                is_vector = is_vector and dn.equal(tensor.shape[-1], *width)
                fits = dn.equal(tensor.numel(), width[0] if is_vector else 1)
            else:
                fits = dn.is_number(operand)
            if not fits:
                return False
        return True

    def _members_for(self, end: Node) -> set[Node]:
        """The members that it is computed from, without any that only lend a dtype."""
        found, pending = set(), [end]
        while pending:
            if (node := pending.pop()) in self._members and node not in found:
                found.add(node)
                pending += _value_operands(node)
        return found

    def _subgraph(self, members: list[Node]) -> ActivationGraph:
        inputs = sorted(self._inputs[members[-1]], key=lambda p: (p.projection.matmul, p.columns))
        operands = dict.fromkeys(x for node in members for x in _value_operands(node))
        parts = {node: self._parts[node] for node in operands if node in self._parts}
        # A number that is only added or multiplied may become a tensor.
        others = (node for node in members if name_of(node) not in LINEAR or node.kwargs)
        fixed = {x for node in others for x in node.all_input_nodes}
        tensors = tuple(
            x
            for x in operands
            if (is_float(x) and x not in self._inputs) or (dn.is_variable(x) and x not in fixed)
        )
        positions = {node: inputs.index(part) for node, (part, _) in parts.items()}
        positions |= {node: i for i, node in enumerate(tensors, len(inputs))}

        def identify() -> Match:
            formula = nodes.formula_of(positions, members, dn.keeps_rows, dn.constant)
            match = in_clean_state(lambda: recognise(formula, len(inputs)))
            return match._replace(options=match.with_tensors(tensors))

        steps = frozenset(members).union(*(steps for _, steps in parts.values()))
        return ActivationGraph(tuple(inputs), steps, members[-1], tensors, identify)


def _value_operands(node: Node) -> list[Node]:
    return [first_operand(node)] if dn.keeps_rows(node) else node.all_input_nodes
