"""What a node of an fx graph calls, however that is spelled. Both front ends read graphs so."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg

from fused_act.formula.listing import ancestors
from fused_act.formula.primitives import PRIMITIVES
from fused_act.internals import pytorch

LINEAR = frozenset(("add", "sub", "mul", "neg", "div", "truediv"))
ACTIVATIONS = {
    *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "prelu", "gelu", "silu", "mish"),
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "tanhshrink"),
    *("softsign", "softplus", "logsigmoid", "log_sigmoid", "sigmoid", "tanh", "erf", "glu"),
}
_ELEMENTWISE = {
    *(name for name, row in PRIMITIVES.items() if not row.internal),
    *("truediv", "rsub", "and_", "or_", "invert", "masked_fill"),
    *("square", "clip", "clamp_min", "clamp_max", "expit", "threshold", "_threshold"),
    *ACTIVATIONS - {"glu"},
} - {"nextafter"}  # Its step depends on the dtype.
ATTRIBUTES = ("shape", "dtype", "device", "ndim")
METADATA = (*ATTRIBUTES, "size", "dim", "ndimension", "numel")
REDUCTIONS = ("mean", "sum", "var", "std", "amax", "amin", "norm", "softmax")
SPLITTING = ("chunk", "split", "tensor_split", "narrow", "getitem", "unflatten", "unbind")
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_OPERATORS = {f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow")}
_SYNONYMS = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
_SYNONYMS |= {"negative": "neg"}


def _spelled_name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    if node.op != "call_function" or not pytorch.is_torch_function(node.target):
        return ""
    return str(getattr(node.target, "__name__", "")).partition(".")[0].removeprefix("special_")


def _has_write_suffix(name: str) -> bool:
    return name.endswith("_") and name not in ("and_", "or_")


def name_of(node: Node) -> str:
    """The out-of-place name of the torch function, method or attribute. Any other has none."""
    name = _spelled_name(node)
    if _has_write_suffix(name):
        name = name[:-1]
    if name == "view" and torch.dtype in map(type, (*node.args, *node.kwargs.values())):
        return ""  # it passes no gradient, even if the dtype is the same
    return "" if "out" in node.kwargs else _OPERATORS.get(name) or _SYNONYMS.get(name, name)


def arguments(node: Node, *names: str) -> dict[str, Any]:
    """Its arguments by name. ``names`` must cover the positional ones."""
    return dict(zip(names, node.args)) | dict(node.kwargs)


def _functional_arguments(node: Node) -> tuple[Sequence[Any], dict[str, Any]]:
    """Its arguments, with all but the first by keyword if it is one of F's Python functions."""
    if not (inspect.isfunction(node.target) and node.target.__module__ == F.__name__):
        return node.args, dict(node.kwargs)
    named = arguments(node, *inspect.signature(node.target).parameters)
    return [named.pop("input")] if "input" in named else [], named


def first_operand(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def is_in_place(node: Node) -> bool:
    """Whether it writes to its first operand."""
    name = _spelled_name(node)
    by_name = name in _OPERATORS or _has_write_suffix(name)
    return by_name or bool(name and _functional_arguments(node)[1].get("inplace"))


def is_elementwise(node: Node) -> bool:
    """It may broadcast, and may be in place."""
    if (name := name_of(node)) in ("min", "max"):  # of two tensors, and not along a dimension
        return len(node.args) == 2 and isinstance(node.args[1], Node) and not node.kwargs
    return name in _ELEMENTWISE


def is_cast(node: Node) -> bool:
    return node.op == "call_method" and node.target in _CASTS


def formula_of(
    positions: Mapping[Node, int],
    steps: Sequence[Node],
    is_idle: Callable[[Node], bool],
    constant: Callable[[Node], object] = lambda node: node,
) -> Graph:
    """The steps as ``recognise`` takes them: without writes, and without those that are idle.

    ``positions`` numbers their operands, and any other node that they read has a ``constant``.
    """
    graph = Graph()
    inputs = [graph.placeholder(f"input_{i}") for i in range(max(positions.values()) + 1)]
    copies = {node: inputs[position] for node, position in positions.items()}

    def copy(node: Node) -> Any:
        return copies[node] if node in copies else constant(node)

    for node in steps:
        if is_idle(node):
            copies[node] = copy(first_operand(node))
            continue
        args, kwargs = map_arg(_functional_arguments(node), copy)
        kwargs = {key: x for key, x in kwargs.items() if key not in ("inplace", "dtype", "device")}
        copies[node] = graph.create_node(node.op, _out_of_place(node), tuple(args), kwargs)
    graph.output((copies[steps[-1]],))
    return graph


def _out_of_place(node: Node) -> Any:
    name, target = name_of(node), node.target
    if isinstance(target, str):
        return name
    if getattr(operator, target.__name__, None) is target:
        return getattr(operator, name)
    if target.__name__.partition(".")[0] == f"{name}_":
        return getattr(torch.ops.aten, name)
    return getattr(target, "overloadpacket", target)


def extract(inputs: Sequence[Node], result: Node | tuple[Node, ...]) -> Graph:
    """The part of a graph that leads from those nodes to the result, as a graph of its own."""
    graph, roots = Graph(), result if isinstance(result, tuple) else (result,)
    copies = {node: graph.placeholder(f"argument_{i}") for i, node in enumerate(inputs)}
    for node in sorted(ancestors(*roots, within=set(inputs[0].graph.nodes).difference(inputs))):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(result, copies.__getitem__))
    return graph


def spelling(graph: Graph) -> tuple[tuple[object, ...], ...]:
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
