"""Follows each matmul's result through biases, scales, low-rank terms, casts and reshapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_act.compiler.dynamo_nodes import (
    call_name,
    dropout_rate,
    equal,
    example,
    first_operand,
    holds,
    is_cast,
    is_float,
    is_idle_dropout,
    is_number,
    is_view,
    keeps_rows,
    same_shape,
    writes_first_operand,
)
from fused_act.compiler.matmuls import Weight, matmul_of

_MAX_RANK = 256
# A product of numbers or nodes, each with the exponent 1 or −1.
Scale = tuple[tuple[Any, int], ...]


@dataclass(frozen=True)
class LowRankTerm:
    """``scale * (dropout(x) @ a.T) @ b.T``"""

    x: Node
    a: Weight
    b: Weight
    scale: Scale
    dropout: Node | None = None


@dataclass(frozen=True, eq=False)
class Projected:
    """``scale * (x @ weight.T + bias + term)``"""

    matmul: Node
    x: Node
    weight: Weight
    steps: frozenset[Node]  # from its matmuls on
    bias: Node | None = None
    term: LowRankTerm | None = None
    scale: Scale = ()
    offsets: Node | None = None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = example(self.matmul).dtype
        return dtype

    @property
    def inputs(self) -> list[Node]:
        return [self.x] if self.term is None else [self.x, self.term.x]

    @property
    def tensors(self) -> list[Node]:
        """Its operands but for the inputs."""
        factors = () if self.term is None else (self.term.a.node, self.term.b.node)
        return [t for t in (self.weight.node, self.bias, self.offsets, *factors) if t is not None]

    @property
    def is_fusable(self) -> bool:
        return not self.scale and self.is_exact_in(self.dtype)

    def is_exact_in(self, dtype: torch.dtype) -> bool:
        return all(holds(example(step).dtype, dtype) for step in self.steps)

    def then(self, *steps: Node, **changes: Any) -> "Projected":
        return replace(self, steps=self.steps.union(steps), **changes)


Projections = Mapping[Node, Projected]


def find_projections(graph: Graph) -> Projections:
    found: dict[Node, Projected] = {}
    for node in graph.nodes:
        if is_float(node) and (projection := _projection_at(node, found)):
            found[node] = projection
    return found


def origins(node: Node, dtype: torch.dtype) -> Iterator[Node]:
    """The node, and then each earlier one that gives a matmul in ``dtype`` the same rows."""
    yield node
    while keeps_rows(node) and holds(example(node).dtype, dtype):
        yield (node := first_operand(node))


def common_origin(nodes: Sequence[Node], dtype: torch.dtype) -> tuple[Node, set[Node]] | None:
    """The last origin that all share, and the casts and reshapes that come after it."""
    paths = [list(origins(node, dtype)) for node in nodes]
    for origin in paths[0]:
        if all(origin in path for path in paths):
            return origin, {step for path in paths for step in path[: path.index(origin)]}
    return None


def _projection_at(node: Node, found: Projections) -> Projected | None:
    if matmul := matmul_of(node):
        own = Projected(node, matmul.x, matmul.weight, frozenset([node]), offsets=matmul.offsets)
        scaled = _scaled(own, matmul.alpha)
        if scaled is None or matmul.addend is None:
            return scaled
        return _sum(node, scaled, matmul.addend, found, casts_bias=True)
    if keeps_rows(node):
        earlier = found.get(first_operand(node))
        return earlier and earlier.then(node)
    name, options = call_name(node), dict[str, Any](node.kwargs)
    alpha = options.pop("alpha", 1)
    if name not in ("add", "mul", "div", "truediv") or len(node.args) != 2 or options:
        return None
    commutes = name in ("add", "mul") and not writes_first_operand(node)
    for position in (0, 1)[: 1 + commutes]:
        operand: Any = node.args[position]
        other: Any = node.args[1 - position]
        if not isinstance(operand, Node) or operand not in found:
            continue
        if not same_shape(example(operand).shape, example(node).shape):
            continue
        own = found[operand].then(node)
        if name != "add":
            return _scaled(own, other, 1 if name == "mul" else -1)
        if result := _sum(node, own, other, found, *((alpha, 1), (1, alpha))[1 - position]):
            return result
    return None


def _scaled(projection: Projected | None, factor: Any, exponent: int = 1) -> Projected | None:
    if projection is None or not is_number(factor):
        return None
    if factor == 1:
        return projection
    return replace(projection, scale=(*projection.scale, (factor, exponent)))


def _sum(
    node: Node,
    projection: Projected,
    other: Any,
    found: Projections,
    own_factor: Any = 1,
    other_factor: Any = 1,
    casts_bias: bool = False,
) -> Projected | None:
    own = _scaled(projection, own_factor)
    if own is None or not is_float(other):
        return None
    if same_shape(example(other).shape, example(node).shape) and (
        second := _scaled(found.get(other), other_factor)
    ):
        return _with_term(own, second, found) or _with_term(second, own, found)
    bias, weight = example(other), example(own.weight.node)
    is_vector = bias.ndim and same_shape((bias.shape[-1], bias.numel()), [own.weight.outputs] * 2)
    # Under autocast, it is rounded along with its weight, as F.linear's is.
    may_round = casts_bias or bias.dtype in (own.dtype, weight.dtype)
    is_first = not own.scale and own.bias is None and own.offsets is None
    fits = is_vector and may_round and is_first and other_factor == 1
    return replace(own, bias=other) if fits else None


def _is_upcast(factor: Node, dtype: torch.dtype) -> bool:
    """Whether the code widens it on purpose. ``fa.LoRA`` would multiply it in ``dtype``."""
    while is_view(factor):
        factor = first_operand(factor)
    return is_cast(factor) and example(factor).dtype != dtype


def _with_term(base: Projected, wide: Projected, found: Projections) -> Projected | None:
    """``wide`` is a term if it multiplies a thin projection of the base's own input."""
    thin = found.get(wide.x)
    if thin is None or base.scale or base.term or base.offsets:
        return None
    if any(each.bias or each.term or each.offsets for each in (thin, wide)):
        return None
    if statically_known_true(thin.weight.outputs > _MAX_RANK) or base.matmul is thin.matmul:
        return None
    if not equal(wide.weight.outputs, base.weight.outputs):
        return None
    if any(_is_upcast(each.weight.node, base.dtype) for each in (thin, wide)):
        return None
    term = LowRankTerm(thin.x, thin.weight, wide.weight, thin.scale + wide.scale)
    steps = {*thin.steps, *wide.steps}
    if common_origin([base.x, term.x], base.dtype) is None:
        *after, dropout = origins(term.x, base.dtype)
        drops = dropout_rate(dropout) is not None and not is_idle_dropout(dropout)
        if not drops or writes_first_operand(dropout) or not is_number(dropout_rate(dropout)):
            return None
        term = replace(term, x=first_operand(dropout), dropout=dropout)
        steps |= {*after, dropout}
        if common_origin([base.x, term.x], base.dtype) is None:
            return None
    return base.then(*steps, term=term)
