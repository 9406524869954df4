"""Rewrites a graph of primitives into those that a back end spells directly."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fused_act.formula import expansions, shortcuts
from fused_act.formula.expansions import div_rn
from fused_act.formula.listing import ancestors, constant, rewrite
from fused_act.formula.primitives import PRIMITIVES, Primitive, primitive_name

_Expansion = Callable[..., torch.Tensor]
_EXACT: dict[str, _Expansion] = {"div": div_rn, "reciprocal": functools.partial(div_rn, 1.0)}


class Target(NamedTuple):
    capability: int  # NVIDIA's, as 90, or 0 for another device
    fast: bool = False
    fast_16_bit: bool = False
    shortcuts_for: torch.dtype | None = None  # the results' dtype, to take those of shortcuts.py
    on_cpu: bool = False

    @classmethod
    def of(cls, capability: int, precision: str, dtype: torch.dtype) -> "Target":
        fast = precision == "fast"
        return cls(capability, fast, fast and dtype.itemsize == 2)

    def expansion(self, row: Primitive) -> _Expansion | None:
        for form in row.fast:
            allowed = self.fast_16_bit if form.only_16_bit else self.fast
            if allowed and self.capability >= form.capability:
                return form.expansion
        return (self.on_cpu and row.cpu_expansion) or row.expansion


def steps_of(graph: Graph) -> dict[Node, Primitive]:
    calls = (node for node in graph.nodes if node.op == "call_function")
    return {node: PRIMITIVES[primitive_name(node)] for node in calls if node.target is not constant}


def lower(graph: Graph, target: Target, parameters: Collection[Node] = ()) -> None:
    """Inlines every expansion, in place. ``parameters`` are the arguments that elements share."""
    divisions = _divisions(graph, parameters)
    if target.shortcuts_for:
        shortcuts.take(graph, target.shortcuts_for, sigmoids=not target.fast)
    # New nodes go after the one that they replace, so this loop expands them in their turn.
    for node in graph.nodes:
        if node.op != "call_function" or node.target is constant:
            continue
        if expansion := divisions.get(node) or target.expansion(PRIMITIVES[primitive_name(node)]):
            rewrite(node, expansion, *node.args)
    graph.eliminate_dead_code()


def _divisions(graph: Graph, parameters: Collection[Node]) -> dict[Node, _Expansion]:
    """A GPU's usual division is 2 ulps off. Some must be exact, and some can be cheaper.

    The hardware's reciprocal flushes subnormal inputs, which is safe only inside the expansions.
    """
    steps = steps_of(graph)
    # Otherwise floor(x / step) could be one too low where the step divides x.
    exact = ancestors(*(node for node, row in steps.items() if row.stepped))
    varying = set(graph.find_nodes(op="placeholder")).difference(parameters)
    divisions: dict[Node, _Expansion] = {}
    for node in steps:
        if varying.intersection(node.all_input_nodes):
            varying.add(node)
        name = primitive_name(node)
        if name in _EXACT and node in exact:
            divisions[node] = _EXACT[name]
        elif name == "div" and node in varying and node.args[1] not in varying:
            divisions[node] = _by_parameter
        elif name == "reciprocal" and node in varying and _may_be_subnormal(node.args[0]):
            divisions[node] = functools.partial(expansions.div, 1.0)
    return divisions


def _may_be_subnormal(node: Any) -> bool:
    """A sum with an ordinary number is 0, or at least half of that number's last place."""
    terms = node.args if primitive_name(node) in ("add", "sub") else ()
    return not any(term.target is constant and abs(term.args[0]) > 1e-30 for term in terms)


def _by_parameter(x: torch.Tensor, divisor: Any) -> torch.Tensor:
    """Multiplies by an inverse that many elements share, as PyTorch does for a number."""
    if divisor.node.target is constant and divisor.node.args[0]:
        return x * (1 / float(divisor.node.args[0]))
    return x * expansions.div(1.0, divisor)
