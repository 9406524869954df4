"""A module's forward as a graph, with its children as leaves and its activations spelled out.

The graph's first argument is the module. It looks children and tensors up by name at each call, so
it finds the wrappers that replace them.
"""

import contextlib
import inspect
import operator
import random
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fused_act.formula.primitives import PRIMITIVES
from fused_act.patching.standins import LeftAlone, Path, StandIns, fetch, first_line, is_projection

_DEVICE_TYPES = ("cpu", "cuda")
LINEAR = frozenset(("add", "sub", "mul", "neg", "div", "truediv"))
_ELEMENTWISE = {
    *(name for name, row in PRIMITIVES.items() if not row.internal),
    *("truediv", "and_", "or_", "invert", "square", "clip", "clamp_min", "clamp_max", "expit"),
    *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "prelu", "gelu", "silu", "mish"),
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "tanhshrink"),
    *("softsign", "softplus", "logsigmoid", "threshold"),
}
_FUNCTIONS = {
    getattr(space, name)
    for space in (operator, torch, torch.special, F)
    for name in _ELEMENTWISE
    if hasattr(space, name)
}


class Trace(NamedTuple):
    graph: Graph
    settings: dict[Path, Any]


def call_child(module: nn.Module, path: Path, /, *args: Any, **kwargs: Any) -> Any:
    return fetch(module, path)(*args, **kwargs)


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else node.target.__name__


def is_elementwise(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or "out" in node.kwargs:
        return False
    if name_of(node) in ("min", "max"):  # of two tensors, and not along a dimension
        return len(node.args) == 2 and isinstance(node.args[1], Node) and not node.kwargs
    return node.target in (_ELEMENTWISE if node.op == "call_method" else _FUNCTIONS)


def required_arguments(function: Any) -> tuple[str, ...]:
    """Of a method. Only a call with just these takes the graph."""
    declared = list(inspect.signature(function).parameters.values())[1:]
    positional = (p for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return tuple(p.name for p in positional if p.default is p.empty)


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _DEVICE_TYPES)


@contextlib.contextmanager
def in_other_modes() -> Iterator[None]:
    """Autograd off and autocast on, in a thread that had them the other way. It needs no GPU."""
    try:
        for device_type in _DEVICE_TYPES:
            torch.set_autocast_enabled(device_type, True)
        with torch.no_grad():
            yield
    finally:
        for device_type in _DEVICE_TYPES:
            torch.set_autocast_enabled(device_type, False)


def _random_state() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    return [random.getstate(), torch.get_rng_state()[:64].tolist(), numpy and numpy.get_state()[2]]


def _in_place(function: Any) -> Callable[..., Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


class _Value(Proxy):
    # Proxy would make `+` of `+=`, which has another dtype and other effects.
    __iadd__, __isub__ = _in_place(operator.iadd), _in_place(operator.isub)
    __imul__, __itruediv__ = _in_place(operator.imul), _in_place(operator.itruediv)

    @property
    def dtype(self) -> Proxy:
        """Recorded at once, so that a test with `is` leaves a trace."""
        return self.tracer.create_proxy("call_function", getattr, (self, "dtype"), {})


class _Tracer(GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(Graph())
        self._modes = _modes()

    def proxy(self, node: Node) -> Proxy:
        return _Value(node, self)

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # a global one could change later
            raise LeftAlone("its forward uses a tensor that is not its own")
        return super().create_arg(value)

    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        if _modes() != self._modes:
            raise LeftAlone("its forward switches autograd or autocast")
        # Not the base class's, which spends most of a trace's time on metadata.
        return self.graph.create_node(*args, **kwargs)


def trace(module: nn.Module, function: Any, inlined: Collection[Path], training: bool) -> Trace:
    tracer = _Tracer()
    count = 1 + len(required_arguments(function))
    root, *inputs = (tracer.proxy(tracer.graph.placeholder(f"input_{i}")) for i in range(count))

    def record(target: Any, path: Path, *args: Any, **kwargs: Any) -> Proxy:
        return tracer.create_proxy("call_function", target, (root, path, *args), kwargs)

    stand_ins = StandIns(
        lambda path, _: lambda *args, **kwargs: record(call_child, path, *args, **kwargs),
        lambda path, _: record(fetch, path),
        inlined,
        training,
    )
    random_state = _random_state()
    try:
        result = function(stand_ins.of(module), *inputs)
        if not isinstance(result, (Proxy, tuple)):
            raise LeftAlone(f"its forward returns a {type(result).__name__}")
        tracer.graph.output(tracer.create_arg(result))
    except LeftAlone:
        raise
    except torch.fx.proxy.TraceError:
        raise LeftAlone("its forward branches or loops on tensors or their shapes") from None
    except Exception as error:  # a forward can raise anything on what is not a tensor
        raise LeftAlone(f"its forward cannot be traced ({first_line(error)})") from None
    stand_ins.check_unchanged()
    if _random_state() != random_state:
        raise LeftAlone("its forward draws random numbers in Python")
    for node in tracer.graph.nodes:
        if node.target is getattr and not node.users:
            raise LeftAlone("its forward depends on a dtype")
        if node.target is F.dropout and node.kwargs.get("p") == 0:
            node.replace_all_uses_with(node.all_input_nodes[0])
            tracer.graph.erase_node(node)
        elif node.target is fetch and not node.users:
            tracer.graph.erase_node(node)
    return Trace(tracer.graph, stand_ins.settings)


def spelling(graph: Graph) -> list[tuple[Any, ...]]:
    """Equal for two graphs that compute the same."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    return [
        (node.target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda n: {"": numbers[n]})))
        for node in graph.nodes
    ]


def elementwise_children(module: nn.Module) -> list[Path]:
    """Those that are the same elementwise function in training and out of it."""
    return [
        (name,)
        for name, child in module._modules.items()
        if child is not None and not is_projection(child) and _is_activation(child)
    ]


def _is_activation(child: nn.Module) -> bool:
    if any(True for _ in child.children()):
        return False
    try:
        graphs = [trace(child, type(child).forward, (), mode).graph for mode in (False, True)]
    except LeftAlone:
        return False
    steps = (node for node in graphs[0].nodes if node.op.startswith("call"))
    same = spelling(graphs[0]) == spelling(graphs[1])
    return same and all(node.target is fetch or is_elementwise(node) for node in steps)
