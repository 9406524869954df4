"""Finds the elementwise subgraphs that start from projections, and the op that computes each."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.columns import Part, find_parts, halves_of
from fused_act.compiler.dynamo_nodes import call_name, example, first_operand, is_float
from fused_act.compiler.projections import Projected, Projections
from fused_act.formula.isolation import in_clean_state
from fused_act.matching import LeftAlone, first_line
from fused_act.matching.nodes import LINEAR
from fused_act.matching.recognition import recognise, tensor_keywords
from fused_act.ops.definition import Op


class NamedOp(NamedTuple):
    op: Op
    options: dict[str, Any]  # with a node for each tensor parameter
    label: str
    swapped: bool = False  # the subgraph's first input is the op's second


@dataclass(frozen=True)
class ActivationGraph:
    inputs: tuple[Part, ...]
    steps: frozenset[Node]  # from the matmuls on
    end: Node
    tensors: tuple[Node, ...]  # the activation's parameters, and the numbers that may change
    identify: Callable[[], NamedOp]

    @property
    def projections(self) -> list[Projected]:
        return list({part.projection.matmul: part.projection for part in self.inputs}.values())


class ElementwiseFlow:
    """A **member** is a node whose elements depend only on the same elements of some parts."""

    def __init__(self, graph: Graph, projections: Projections) -> None:
        self.parts = find_parts(graph, projections)
        self._inputs: dict[Node, frozenset[Part]] = {}
        for node in graph.nodes:
            if node not in self.parts and (inputs := self._inputs_of(node)):
                self._inputs[node] = inputs

    def subgraphs(self) -> Iterator[ActivationGraph]:
        """One for each nonlinear function of projections that anything but a member reads."""
        for end, inputs in self._inputs.items():
            if is_float(end) and not dn.keeps_rows(end) and self._escapes(end):
                members = sorted(self._members_for(end))
                if any(call_name(n) not in LINEAR and not dn.keeps_rows(n) for n in members):
                    yield self._subgraph(members, sorted(inputs, key=Part.order))

    def _escapes(self, node: Node) -> bool:
        return any(
            user not in self._inputs or (dn.keeps_rows(user) and self._escapes(user))
            for user in dn.readers(node)
        )

    def _parts_in(self, node: Any) -> frozenset[Part]:
        if not isinstance(node, Node):
            return frozenset()
        found = self.parts.get(node)
        return frozenset([found[0]]) if found else self._inputs.get(node, frozenset())

    def _inputs_of(self, node: Node) -> frozenset[Part] | None:
        value, first, name = dn.tensor_of(node), first_operand(node), call_name(node)
        if value is None or not any(map(self._parts_in, node.all_input_nodes)):
            return None
        if name == "glu":
            dim = dn.arguments(node, "input", "dim").get("dim", -1)
            is_last = first in self.parts and dim in (-1, value.ndim - 1)
            inputs = frozenset(halves_of(self.parts[first][0]) if is_last else ())
        elif dn.keeps_rows(node) or _counts_booleans(node):
            inputs = self._parts_in(first)
        elif (dn.is_arithmetic(node) or _is_float_constant(node)) and self._is_elementwise(node):
            inputs = frozenset().union(*map(self._parts_in, node.all_input_nodes))
        else:
            return None
        # Any other dtype is a rounding or a precision that the code has asked for.
        exact = value.dtype == torch.bool or all(
            dn.holds(value.dtype, part.projection.dtype) for part in inputs
        )
        # The limit keeps a residual stream from counting. It lets a third input be reported.
        return inputs if exact and len(inputs) <= 3 else None

    def _is_elementwise(self, node: Node) -> bool:
        """Whether only numbers and vectors along the last dimension are broadcast."""
        shape = example(node).shape
        if dn.writes_first_operand(node) and not self._parts_in(first_operand(node)):
            return False
        for operand in node.all_input_nodes:
            if self._parts_in(operand):
                fits = dn.same_shape(example(operand).shape, shape)
            elif is_float(operand):
                tensor = example(operand)
                is_vector = tensor.ndim and dn.equal(tensor.shape[-1], shape[-1])
                # PReLU's weight lies along dimension 1.
                may_be_vector = is_vector and call_name(node) != "prelu"
                fits = dn.equal(tensor.numel(), shape[-1] if may_be_vector else 1)
            else:
                fits = dn.is_number(operand)
            if not fits:
                return False
        return True

    def _subgraph(self, members: list[Node], inputs: list[Part]) -> ActivationGraph:
        operands = dict.fromkeys(x for node in members for x in _value_operands(node))
        parts = {node: self.parts[node] for node in operands if node in self.parts}
        fixed = {x for node in members if not _takes_variables(node) for x in node.all_input_nodes}
        tensors = tuple(
            x
            for x in operands
            if (is_float(x) and not self._parts_in(x)) or (dn.is_variable(x) and x not in fixed)
        )
        steps = frozenset(members).union(*(steps for _, steps in parts.values()))

        def identify() -> NamedOp:
            sources = {node: part for node, (part, _) in parts.items()}
            formula = _formula(members, inputs, sources, tensors)
            try:
                match = in_clean_state(lambda: recognise(formula, len(inputs)))
            except (RuntimeError, TypeError, ValueError) as error:
                raise LeftAlone(f"its activation cannot be fused ({first_line(error)})") from None
            options = match.options | tensor_keywords(tensors)
            return NamedOp(match.op, options, match.label, match.swapped)

        return ActivationGraph(tuple(inputs), steps, members[-1], tensors, identify)

    def _members_for(self, end: Node) -> set[Node]:
        """The members that it is computed from, without any that only lend a dtype."""
        found, pending = set(), [end]
        while pending:
            if (node := pending.pop()) in self._inputs and node not in found:
                found.add(node)
                pending += _value_operands(node)
        return found


def _takes_variables(node: Node) -> bool:
    return call_name(node) in LINEAR and not node.kwargs


def _counts_booleans(node: Node) -> bool:
    operand = dn.tensor_of(first_operand(node))
    is_mask = operand is not None and operand.dtype == torch.bool
    return is_mask and dn.is_cast(node) and operand.device == example(node).device


def _is_float_constant(node: Node) -> bool:
    """The formula drops its dtype, which must therefore not tell a mask from a number."""
    return call_name(node) in dn.CONSTANTS_LIKE and is_float(node) and is_float(first_operand(node))


def _value_operands(node: Node) -> list[Node]:
    takes_one = dn.keeps_rows(node) or dn.is_cast(node)
    return [first_operand(node)] if takes_one else node.all_input_nodes


def _formula(
    members: list[Node],
    inputs: list[Part],
    sources: Mapping[Node, Part],
    tensors: tuple[Node, ...],
) -> Graph:
    """The subgraph as ``matching`` takes it: without casts, reshapes, writes or symbols."""
    graph = Graph()
    copies: dict[Any, Node] = {
        key: graph.placeholder(f"input_{i}") for i, key in enumerate([*inputs, *tensors])
    }

    def copy(node: Node) -> Any:
        key = sources.get(node, node)
        return copies[key] if key in copies else dn.constant(node)

    for node in members:
        name, first = call_name(node), first_operand(node)
        if name == "glu":
            value, gate = (copies[half] for half in halves_of(sources[first]))
            copies[node] = graph.call_method("mul", (value, graph.call_method("sigmoid", (gate,))))
        elif dn.keeps_rows(node):
            copies[node] = copy(first)
        elif dn.is_cast(node):
            is_mask = example(node).dtype == torch.bool
            cast = graph.call_method("type_as", (copy(first), copies[inputs[0]]))
            copies[node] = copy(first) if is_mask else cast
        else:
            args, kwargs = map_arg(dn.functional_arguments(node), copy)
            dropped = ("inplace", "dtype", "device")
            kwargs = {key: value for key, value in kwargs.items() if key not in dropped}
            copies[node] = graph.create_node(*_out_of_place(node), tuple(args), kwargs)
    graph.output((copies[members[-1]],))
    return graph


def _out_of_place(node: Node) -> tuple[str, Any]:
    name, target = call_name(node), node.target
    if isinstance(target, str):
        return node.op, name
    if getattr(operator, target.__name__, None) is target:
        return node.op, getattr(operator, name)
    if target.__name__.partition(".")[0] == f"{name}_":
        return node.op, getattr(torch.ops.aten, name)
    return node.op, getattr(target, "overloadpacket", target)
