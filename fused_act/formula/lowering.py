"""Rewrites a graph of primitives into those that a GPU back end spells directly."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fused_act.formula.listing import constant
from fused_act.formula.primitives import PRIMITIVES


def primitive_name(node: Node) -> str:
    assert callable(node.target)
    return node.target.__name__


def lower(graph: Graph, *, fast: bool, capability: int) -> None:
    """Inlines every expansion, in place. ``capability`` is NVIDIA's (90), or 0 for other GPUs."""
    tracer = GraphAppendingTracer(graph)
    # New nodes go after the one that they replace, so this loop expands them in their turn.
    for node in graph.nodes:
        if node.op != "call_function" or node.target is constant:
            continue
        row = PRIMITIVES[primitive_name(node)]
        expansion: Callable[..., Any] | None = row.expansion
        if fast and row.fast and capability >= row.fast_from:
            expansion = row.fast
        if expansion:
            with graph.inserting_before(node.next):
                result = expansion(*(Proxy(operand, tracer) for operand in node.all_input_nodes))
            node.replace_all_uses_with(result.node)
    graph.eliminate_dead_code()
