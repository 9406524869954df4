"""Follows each matmul by a weight through biases, scales, low-rank terms, casts and reshapes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.dynamo_nodes import equal, example, is_float, same_shape
from fused_act.matching.nodes import arguments, first_operand, is_cast, is_in_place, name_of

_PRODUCTS = ("matmul", "mm", "linalg_matmul")
_GROUPED = ("grouped_mm", "_grouped_mm")
# Autocast leaves these in their operands' dtype, on some devices or for some shapes.
MAY_IGNORE_AUTOCAST = (*_GROUPED, "einsum")
MATMULS = frozenset((*_PRODUCTS, *MAY_IGNORE_AUTOCAST, "linear", "addmm"))
# The rows and the inner dimension, the weight's two dimensions, and the rows and the outer one.
_EINSUM = re.compile(r"(.*)(\w),(\w\w)->\1(\w)")
_MAX_RANK = 256
# A product of numbers or nodes, each with the exponent 1 or −1.
Scale = tuple[tuple[Node | float, int], ...]


class Weight(NamedTuple):
    node: Node
    transposed: bool = False  # it is (..., in, out), where nn.Linear's is (out, in)

    @property
    def outputs(self) -> int:
        size: int = example(self.node).shape[-1 if self.transposed else -2]
        return size


class LowRankTerm(NamedTuple):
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
    offsets: Node | None = None  # the ends of x's groups, if the weight is a stack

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
        is_exact = all(dn.holds(example(step).dtype, self.dtype) for step in self.steps)
        return is_exact and not self.scale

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
    while dn.keeps_rows(node) and dn.holds(example(node).dtype, dtype):
        yield (node := first_operand(node))


def common_origin(nodes: Sequence[Node], dtype: torch.dtype) -> tuple[Node, set[Node]] | None:
    """The last origin that all share, and the casts and reshapes that come after it."""
    paths = [list(origins(node, dtype)) for node in nodes]
    for origin in paths[0]:
        if all(origin in path for path in paths):
            return origin, {step for path in paths for step in path[: path.index(origin)]}
    return None


def _projection_at(node: Node, found: Projections) -> Projected | None:
    if (name := name_of(node)) in MATMULS:
        return _matmul(node, found)
    if dn.keeps_rows(node):
        earlier = found.get(first_operand(node))
        return earlier and earlier.then(node)
    if name not in ("add", "mul", "div", "truediv") or len(node.args) != 2 or node.kwargs:
        return None
    commutes = name in ("add", "mul") and not is_in_place(node)
    for operand, other in list[Any]([node.args, node.args[::-1]])[: 1 + commutes]:
        if operand not in found or not same_shape(operand, node):
            continue
        own = found[operand].then(node)
        if name == "add" and (total := _sum(node, own, other, found)):
            return total
        if name != "add" and dn.is_number(other):
            factor = [(other, 1 if name == "mul" else -1)] * (other != 1)
            return replace(own, scale=(*own.scale, *factor))
    return None


def _matmul(node: Node, found: Projections) -> Projected | None:
    if (operands := _operands_of(node)) is None:
        return None
    x, weight, addend, offsets = operands
    if not is_float(x) or not is_float(weight.node) or not example(x).ndim:
        return None
    ranks = example(x).ndim, example(weight.node).ndim
    if not (ranks == (2, 3) if offsets else ranks[1] == 2):
        return None
    # einsum would broadcast a size of 1.
    inputs = example(weight.node).shape[-2 if weight.transposed else -1]
    if equal(example(x).shape[-1], 1) != equal(inputs, 1):
        return None
    own = Projected(node, x, weight, frozenset([node]), offsets=offsets)
    return own if addend is None else _sum(node, own, addend, found)


def _operands_of(node: Node) -> tuple[Node, Weight, Node | None, Node | None] | None:
    """x, the weight, any addend and any offsets, if the matmul has no other argument."""
    match name_of(node), list[Any](node.args), dict[str, Any](node.kwargs):
        case "linear", _, _:
            named = arguments(node, "input", "weight", "bias")
            return named["input"], Weight(named["weight"]), named.get("bias"), None
        case name, [x, weight], options if name in _PRODUCTS and not options:
            return x, Weight(weight, transposed=True), None, None
        case "addmm", [addend, x, weight], options if not options and not is_in_place(node):
            return x, Weight(weight, transposed=True), addend, None
        case name, [x, weight, *_], _ if name in _GROUPED:
            named = arguments(node, "x", "weight", "offs", "bias", "out_dtype")
            if named.get("offs") and not named.get("bias") and not named.get("out_dtype"):
                return x, Weight(weight, transposed=True), None, named["offs"]
        case "einsum", [str(equation), x, weight], _:
            if parts := _EINSUM.fullmatch(equation.replace(" ", "").replace("...", ".")):
                rows, inner, of_weight, outer = parts.groups()
                is_distinct = len({*rows, inner, outer}) == len(rows) + 2 and "," not in rows
                if is_distinct and {*of_weight} == {inner, outer}:
                    return x, Weight(weight, transposed=of_weight[0] == inner), None, None
    return None


def _sum(node: Node, own: Projected, other: Node, found: Projections) -> Projected | None:
    """The node adds a low-rank term or a bias to the projection."""
    if not is_float(other):
        return None
    if other in found and same_shape(other, node):
        return _with_term(own, found[other], found) or _with_term(found[other], own, found)
    bias, width = example(other), own.weight.outputs
    is_vector = bias.ndim and equal(bias.shape[-1], width) and equal(bias.numel(), width)
    # Under autocast, it is rounded along with its weight, as F.linear's is.
    may_round = node is own.matmul or bias.dtype in (own.dtype, example(own.weight.node).dtype)
    is_first = not own.scale and own.bias is None and own.offsets is None
    return replace(own, bias=other) if is_vector and may_round and is_first else None


def _is_upcast(factor: Node, dtype: torch.dtype) -> bool:
    """Whether the code widens it on purpose. ``fa.LoRA`` would multiply it in ``dtype``."""
    while dn.is_view(factor):
        factor = first_operand(factor)
    return is_cast(factor) and example(factor).dtype != dtype


def _with_term(base: Projected, wide: Projected, found: Projections) -> Projected | None:
    """``wide`` is a term if it multiplies a thin projection of the base's own input."""
    thin = found.get(wide.x)
    if thin is None or base.scale or base.term or base.offsets or base.matmul is thin.matmul:
        return None
    for each in (thin, wide):
        if each.bias or each.term or each.offsets or _is_upcast(each.weight.node, base.dtype):
            return None
    is_thin = not statically_known_true(thin.weight.outputs > _MAX_RANK)
    if not is_thin or not equal(wide.weight.outputs, base.weight.outputs):
        return None
    term = LowRankTerm(thin.x, thin.weight, wide.weight, thin.scale + wide.scale)
    steps = {*thin.steps, *wide.steps}
    if common_origin([base.x, term.x], base.dtype) is None:
        *after, dropout = origins(term.x, base.dtype)
        if not dn.is_number(dn.dropout_rate(dropout)) or is_in_place(dropout):
            return None
        term = term._replace(x=first_operand(dropout), dropout=dropout)
        steps |= {*after, dropout}
    return common_origin([base.x, term.x], base.dtype) and base.then(*steps, term=term)
