"""A traced graph as plain data, which can be stored and hashed, and its conversion to torch.fx."""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fused_act.formula.primitives import PRIMITIVES, primitive_name

_Value = TypeVar("_Value")


class Listing(NamedTuple):
    """Values are numbered in order: the arguments, then a value for each step.

    A step is ``("constant", number)`` or a primitive's name followed by its operands' numbers.
    """

    arguments: int
    steps: Sequence[Sequence[Any]]
    results: Sequence[int]


def in_range(value: float, dtype: torch.dtype) -> float:
    """A number too large for the dtype becomes infinite, as in a kernel. torch would raise."""
    return value * math.inf if abs(value) > torch.finfo(dtype).max else value


def constant(value: float, like: torch.Tensor) -> torch.Tensor:
    return torch.full((), in_range(value, like.dtype), dtype=like.dtype, device=like.device)


def ancestors(*roots: Any, within: Container[Node] | None = None) -> set[Node]:
    """The roots and the nodes that they depend on. The search stops at any not ``within``."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found and (within is None or node in within):
            found.add(node)
            pending += node.all_input_nodes
    return found


def rewrite(node: Node, function: Callable[..., torch.Tensor], *operands: object) -> None:
    """Replaces the node with what the function computes. It gets a proxy for each other node."""
    tracer = GraphAppendingTracer(node.graph)
    with node.graph.inserting_before(node.next):
        result = function(*(Proxy(x, tracer) if isinstance(x, Node) else x for x in operands))
    node.replace_all_uses_with(cast(Proxy, result).node)


def to_graph(listing: Listing, output_mask: Sequence[bool] | None = None) -> Graph:
    """A graph of torch functions, for any float dtype, with the results set in ``output_mask``."""
    graph = Graph()
    values = [graph.placeholder(f"argument_{i}") for i in range(listing.arguments)]
    for name, *operands in listing.steps:
        if name == "constant":
            values.append(graph.call_function(constant, (operands[0], values[0])))
        else:
            arguments = tuple(values[i] for i in operands)
            function = PRIMITIVES[name].aten or getattr(torch, name)
            values.append(graph.call_function(function, arguments))
    results = itertools.compress(listing.results, output_mask or itertools.repeat(True))
    graph.output(tuple(values[i] for i in results))
    graph.eliminate_dead_code()
    return graph


def interpret(
    graph: Graph,
    arguments: Sequence[_Value],
    number: Callable[[Any], _Value],
    apply: Callable[[str, list[_Value]], _Value],
) -> list[_Value]:
    """Runs a graph on a back end's own values. ``apply`` takes a primitive's name and operands."""
    values: dict[object, _Value] = dict(zip(graph.find_nodes(op="placeholder"), arguments))
    *steps, output = (node for node in graph.nodes if node.op != "placeholder")
    for node in steps:
        if node.target is constant:
            values[node] = number(node.args[0])
        else:
            operands = [values[x] if isinstance(x, Node) else number(x) for x in node.args]
            values[node] = apply(primitive_name(node), operands)
    return [values[result] for result in output.args[0]]
