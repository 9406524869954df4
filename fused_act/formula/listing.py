"""A traced graph as plain data, which can be stored and hashed, and its conversion to torch.fx."""

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fused_act.formula.primitives import PRIMITIVES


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
