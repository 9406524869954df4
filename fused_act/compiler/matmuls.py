"""Reads the many spellings of a matmul by a weight."""

from typing import Any, NamedTuple

from torch.fx import Node

from fused_act.compiler.dynamo_nodes import (
    arguments,
    call_name,
    equal,
    example,
    is_float,
    writes_first_operand,
)

_PRODUCTS = ("matmul", "mm", "linalg_matmul")
_GROUPED = ("grouped_mm", "_grouped_mm")
# Autocast leaves these in their operands' dtype, on some devices or for some shapes.
MAY_IGNORE_AUTOCAST = (*_GROUPED, "einsum", "inner", "tensordot")
MATMULS = frozenset((*_PRODUCTS, *MAY_IGNORE_AUTOCAST, "linear", "addmm"))


class Weight(NamedTuple):
    node: Node
    transposed: bool = False  # it is (..., in, out), where nn.Linear's is (out, in)

    @property
    def inputs(self) -> Any:
        return example(self.node).shape[-2 if self.transposed else -1]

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
    # einsum and tensordot would broadcast a size of 1, and inner a scalar.
    if not x.ndim or weight.ndim < 2 or equal(x.shape[-1], 1) != equal(found.weight.inputs, 1):
        return None
    if found.offsets is None:
        return found if weight.ndim == 2 else None
    return found if (x.ndim, weight.ndim) == (2, 3) else None


def _read(node: Node) -> Matmul | None:
    name, operands = call_name(node), list[Any](node.args)
    if name == "linear":
        named = arguments(node, "input", "weight", "bias")
        return Matmul(named["input"], Weight(named["weight"]), named.get("bias"))
    if name in (*_PRODUCTS, "inner"):
        named = arguments(node, "input", "mat2" if name == "mm" else "other", "out_dtype")
        if len(named) == 2 and "input" in named:
            x, weight = named.pop("input"), *named.values()
            return Matmul(x, Weight(weight, transposed=name != "inner"))
    if name == "addmm" and not writes_first_operand(node):
        named = {"beta": 1, "alpha": 1} | arguments(node, "input", "mat1", "mat2", "out_dtype")
        if named["beta"] == 1 and len(named) == 5 and "input" in named:
            weight = Weight(named["mat2"], transposed=True)
            return Matmul(named["mat1"], weight, named["input"], named["alpha"])
    if name == "tensordot" and len(operands) >= 2:
        return _read_tensordot(arguments(node, "a", "b", "dims"))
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


def _read_tensordot(named: dict[str, Any]) -> Matmul | None:
    x, weight, dims = named["a"], named["b"], named.get("dims")
    match ([-1], [0]) if dims == 1 else dims:
        case [[int(of_x)], [int(of_weight)]] if is_float(x) and of_x in (-1, example(x).ndim - 1):
            return Matmul(x, Weight(weight, transposed=of_weight in (0, -2)))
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
        ):
            return Matmul(x, Weight(weight, transposed=of_weight[0] == inner))
    return None
