"""What is known of the nodes of an fx graph that calls PyTorch's functions and tensor methods."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fused_act.formula.primitives import PRIMITIVES

LINEAR = frozenset(("add", "sub", "mul", "neg", "div", "truediv"))
_ELEMENTWISE = {
    *(name for name, row in PRIMITIVES.items() if not row.internal),
    *("truediv", "and_", "or_", "invert", "square", "clip", "clamp_min", "clamp_max", "expit"),
    *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "prelu", "gelu", "silu", "mish"),
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "tanhshrink"),
    *("softsign", "softplus", "logsigmoid", "log_sigmoid", "threshold", "_threshold"),
} - {"nextafter"}  # Its step depends on the dtype.
# These neither write to an operand nor return one.
_READING = {"mean", "sum", "var", "std", "amax", "amin", "norm", "softmax", "size", "dim", "numel"}
METADATA = ("shape", "dtype", "device", "ndim")
SPLITTING = ("chunk", "split", "tensor_split", "narrow", "getitem", "unflatten", "unbind")
CASTS_BACK = ("to", "type_as", "type")
CASTS = ("float", *CASTS_BACK)


def name_of(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return name.removeprefix("special_")


def is_elementwise(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or "out" in node.kwargs:
        return False
    if name_of(node) in ("min", "max"):  # of two tensors, and not along a dimension
        return len(node.args) == 2 and isinstance(node.args[1], Node) and not node.kwargs
    return name_of(node) in _ELEMENTWISE


def is_activation_name(name: str) -> bool:
    """Also true of the forms that are never fused, such as ``relu_`` and ``glu``."""
    return name == "glu" or name.rstrip("_") in _ELEMENTWISE - LINEAR


def attribute_owner(value: Any, name: str) -> Node | None:
    """The node whose attribute of that name the value is, if it is one."""
    if isinstance(value, Node) and value.target is getattr and value.args[1] == name:
        return value.all_input_nodes[0]
    return None


def cast_target(node: Node) -> Any:
    """For a cast with no other option: its dtype, or a node of a dtype or a tensor. Else None."""
    if node.op != "call_method" or node.target not in CASTS or set(node.kwargs) - {"dtype"}:
        return None
    operands = [*node.args[1:], *node.kwargs.values()]
    if node.target == "float":
        return None if operands else torch.float32
    is_known = len(operands) == 1 and isinstance(operands[0], (Node, torch.dtype))
    return operands[0] if is_known else None


def is_upcast(node: Node) -> bool:
    return cast_target(node) is torch.float32


def is_in_place(node: Node) -> bool:
    return bool(node.kwargs.get("inplace"))


def may_return_operand(node: Node) -> bool:
    return name_of(node) in (*CASTS, "detach")


def only_reads(node: Node) -> bool:
    """Whether the node is known neither to write to its operands nor to alias them."""
    if node.target is getattr:
        return node.args[1] in METADATA
    if is_elementwise(node):
        return not is_in_place(node) and not may_return_operand(node)
    return name_of(node) in _READING and "out" not in node.kwargs


def spelling(graph: Graph) -> tuple[tuple[Any, ...], ...]:
    """A key that is equal for two graphs that make the same calls, in any process."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    return tuple(
        (
            node.op,
            getattr(node.target, "__module__", None),
            getattr(node.target, "__name__", node.target),
            repr(map_arg((node.args, node.kwargs), lambda n: {"": numbers[n]})),
        )
        for node in graph.nodes
    )
