"""Reads the many spellings of a matmul by a weight."""

from typing import Any, NamedTuple

from torch.fx import Node

from fused_act.compiler.dynamo_nodes import (
    arguments,
    call_name,
    example,
    is_float,
    writes_first_operand,
)

_PRODUCTS = ("matmul", "mm", "linalg_matmul")
_GROUPED = ("grouped_mm", "_grouped_mm")
MATMULS = frozenset((*_PRODUCTS, *_GROUPED, "linear", "addmm", "einsum"))


class Weight(NamedTuple):
    node: Node
    transposed: bool = False  # it is (..., in, out), where nn.Linear's is (out, in)

    @property
    def outputs(self) -> Any:
        return example(self.node).shape[-1 if self.transposed else -2]


class Matmul(NamedTuple):
    """``addend + alpha * (x @ weight.T)``"""

    x: Node
    weight: Weight
    addend: Any = None
    alpha: Any = 1
    offsets: Node | None = None  # the ends of x's groups, if the weight is a stack


def matmul_of(node: Node) -> Matmul | None:
    found = _read(node) if call_name(node) in MATMULS else None
    if found is None or not all(map(is_float, (node, found.x, found.weight.node))):
        return None
    x, weight = example(found.x), example(found.weight.node)
    if found.offsets is None:
        return found if weight.ndim == 2 else None
    return found if (x.ndim, weight.ndim) == (2, 3) else None


def _read(node: Node) -> Matmul | None:
    name, operands = call_name(node), list[Any](node.args)
    if name == "linear":
        named = arguments(node, "input", "weight", "bias")
        return Matmul(named["input"], Weight(named["weight"]), named.get("bias"))
    if name in _PRODUCTS and len(operands) == 2 and not node.kwargs:
        return Matmul(operands[0], Weight(operands[1], transposed=True))
    if name == "addmm" and len(operands) == 3 and not writes_first_operand(node):
        addend, x, weight = operands
        options: dict[str, Any] = {"beta": 1, "alpha": 1, **node.kwargs}
        if options["beta"] == 1 and len(options) == 2:
            return Matmul(x, Weight(weight, transposed=True), addend, options["alpha"])
    if name in _GROUPED and len(operands) >= 2:
        named = arguments(node, "x", "weight", "offs", "bias", "out_dtype")
        is_plain = named.get("bias") is None and named.get("out_dtype") is None
        if is_plain and named.get("offs") is not None:
            return Matmul(operands[0], Weight(operands[1], transposed=True), offsets=named["offs"])
    if name == "einsum" and isinstance(operands[0], str):
        tensors = operands[1] if len(operands) == 2 else operands[1:]
        if isinstance(tensors, (tuple, list)) and len(tensors) == 2:
            return _read_einsum(operands[0], list[Any](tensors))
    return None


def _read_einsum(equation: str, tensors: list[Node]) -> Matmul | None:
    left, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:  # the ellipsis, and then the letters that occur once, in their order
        result = "".join(sorted(c for c in set(left) - {","} if c == "." or left.count(c) == 1))
    pairs = list(zip(left.split(","), tensors))
    for (of_x, x), (of_weight, weight) in (pairs, pairs[::-1]):
        rows, inner, outer = of_x[:-1], of_x[-1:], result[-1:]
        if (
            result == rows + outer
            and of_weight in (inner + outer, outer + inner)
            and "." not in of_weight
            and len(set(of_x + outer)) == len(of_x) + 1
            and is_float(x)
            and is_float(weight)
            # einsum would broadcast a size of 1.
            and str(example(x).shape[-1]) == str(example(weight).shape[of_weight.index(inner)])
        ):
            return Matmul(x, Weight(weight, transposed=of_weight[0] == inner))
    return None
