"""Tells which of a projection's columns a view holds, from its strides and not its spelling."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from fused_act.compiler.dynamo_nodes import (
    equal,
    example,
    first_operand,
    is_view,
    memory_of,
    tensor_of,
    tensors_in,
)
from fused_act.compiler.projections import Projected, Projections

WHOLE, FIRST_HALF, SECOND_HALF, EVEN, ODD, OTHER = range(6)
LAYOUT_OF = {
    (FIRST_HALF, SECOND_HALF): "gate_up",
    (SECOND_HALF, FIRST_HALF): "up_gate",
    (EVEN, ODD): "interleaved",
}


class Part(NamedTuple):
    """Some columns of a projection, with all of its rows in their order."""

    projection: Projected
    columns: int = WHOLE

    def order(self) -> tuple[Node, int]:
        return self.projection.matmul, self.columns


def halves_of(part: Part) -> list[Part]:
    halves = (FIRST_HALF, SECOND_HALF) if part.columns == WHOLE else ()
    return [Part(part.projection, half) for half in halves]


def find_parts(graph: Graph, projections: Projections) -> dict[Node, tuple[Part, frozenset[Node]]]:
    """Maps each node that holds a part to it, and to the steps from its matmuls on."""
    parts: dict[Node, tuple[Part, frozenset[Node]]] = {}
    views: dict[Node, tuple[Node, frozenset[Node]]] = {}
    # One for each value, since a projection's casts and reshapes must give the same part.
    distinct: dict[object, Projected] = {}
    for node in graph.nodes:
        if (own := projections.get(node)) and own.is_fusable:
            first = distinct.setdefault((own.matmul, own.bias, own.term), own)
            parts[node], views[node] = (Part(first), own.steps), (node, own.steps)
        elif is_view(node) and isinstance(operand := first_operand(node), Node):
            whole, steps = views.get(operand, (None, frozenset()))
            if whole is None or not all(_aliases(t, example(whole)) for t in tensors_in(node)):
                continue
            views[node] = whole, steps | {node}
            if (view := tensor_of(node)) is not None:
                columns = _columns_of(view, example(whole))
                if columns is not None:
                    parts[node] = Part(parts[whole][0].projection, columns), steps | {node}
    return parts


def _aliases(view: Tensor, whole: Tensor) -> bool:
    return view.dtype == whole.dtype and memory_of(view) == memory_of(whole)


def _columns_of(view: Tensor, whole: Tensor) -> int | None:
    """None unless the view has all rows in their order."""
    width = whole.shape[-1]
    if not (view.ndim and equal(whole.stride(-1), 1) and _has_rows_of(whole, whole)):
        return None
    if not _has_rows_of(view, whole):
        return None
    start, step = view.storage_offset() - whole.storage_offset(), view.stride(-1)
    count = view.shape[-1]
    if equal(count, width) and equal(step, 1):
        return WHOLE
    choices = {FIRST_HALF: (0, 1), SECOND_HALF: (count, 1), EVEN: (0, 2), ODD: (1, 2)}
    found = (key for key, (at, by) in choices.items() if equal(step, by) and equal(start, at))
    columns = next(found, OTHER)
    return columns if columns != OTHER and equal(2 * count, width) else OTHER


def _has_rows_of(view: Tensor, whole: Tensor) -> bool:
    span = whole.shape[-1]
    dimensions: Sequence[tuple[int, int]] = list(zip(view.shape[:-1], view.stride()))
    for size, stride in reversed(dimensions):
        if not equal(size, 1) and not equal(stride, span):
            return False
        span = span * size
    return equal(span, whole.numel())
