"""Traces a module's forward to a graph, with its children as leaves and its activations inlined.

The graph's first argument is the module. The graph looks children and tensors up by name at each
call, so it finds any wrapper that has replaced one.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from fused_act.internals import cpython, nn_modules
from fused_act.matching import LeftAlone, first_line
from fused_act.matching.nodes import (
    METADATA,
    attribute_owner,
    cast_target,
    is_elementwise,
    spelling,
)
from fused_act.patching import guards, rules
from fused_act.patching.branches import Branch, Rejected, describes_inputs, refuse_branch
from fused_act.patching.guards import ATOMS, SEQUENCES, Guards, Path, fetch
from fused_act.patching.rejections import Rejection
from fused_act.patching.rules import Untraceable, refuse, refuse_call
from fused_act.patching.sandbox import Opaque, Sandbox, comes_from_a_raise, unwrap
from fused_act.patching.survey import is_projection, is_torch_layer

_ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"),
)
_OTHER_OPERATORS = (
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "setitem"),
)
_MOST_BRANCHES = 64
_CONVERSIONS = ("index", "int", "float", "len", "contains", "hash", "repr", "str", "format")
# Whether a child's forward is traced too. Any other child is a leaf.
Inlines = Callable[[nn.Module], bool]


class Trace(NamedTuple):
    graph: Graph
    guards: Guards
    rejections: list[Rejection]

    def spelling(self) -> tuple[Any, ...]:
        tests = ([(spelling(test), outcome) for test, outcome in way] for way in self.rejections)
        return spelling(self.graph), *tests


def required_arguments(function: Any) -> tuple[str, ...]:
    """A method's required arguments after ``self``. A call with any other skips the graph."""
    declared = list(inspect.signature(function).parameters.values())[1:]
    positional = (p for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return tuple(p.name for p in positional if p.default is p.empty)


def call_child(module: nn.Module, path: Path, /, *args: Any, **kwargs: Any) -> Any:
    return fetch(module, path)(*args, **kwargs)


def path_of(node: Node) -> Path:
    """The path of the tensor that the node fetches, or of the child that it calls."""
    path: Path = node.args[1]  # type: ignore[assignment]
    return path


class _TensorProxy(Opaque[tuple["_Tracer", Node]]):
    """A tensor, or a value computed from one. A ``Branch`` answers or refuses each test."""

    __array_ufunc__ = None

    def __getattribute__(self, name: str) -> Any:
        tracer, node = unwrap(self)
        if name in (*METADATA, "T", "mT") or (name == "type" and attribute_owner(node, "device")):
            return tracer.record(getattr, (self, name), {})
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"it reads a tensor's {name}")
        return functools.partial(tracer.method, name, self)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        refuse(f"sets a tensor's {name}")

    def __bool__(self) -> bool:
        tracer, node = unwrap(self)
        return tracer.branch.decide(node)

    def __iter__(self) -> Iterator["_TensorProxy"]:
        tracer, node = unwrap(self)
        if (count := cpython.unpacked_count()) is None:
            refuse_branch()
        items = [tracer.record(operator.getitem, (self, i), {}) for i in range(count)]
        if describes_inputs(node):
            fits = tracer.record(operator.eq, (tracer.length(self), count), {})
            tracer.branch.require(*(unwrap(each)[1] for each in (fits, *items)))
        return iter(items)


def _operator(name: str, reflected: bool = False) -> Callable[..., _TensorProxy]:
    def record(self: _TensorProxy, *others: Any) -> _TensorProxy:
        tracer, operands = unwrap(self)[0], (*others, self) if reflected else (self, *others)
        tracer.sandbox.guards.bind(Tensor, f"__{'r' * reflected}{name}__")
        return tracer.record(getattr(operator, f"__{name}__"), operands, {})

    return record


for _name in _ARITHMETIC:
    setattr(_TensorProxy, f"__r{_name}__", _operator(_name, reflected=True))
for _name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_OTHER_OPERATORS):
    setattr(_TensorProxy, f"__{_name}__", _operator(_name))
for _name in _CONVERSIONS:
    setattr(_TensorProxy, f"__{_name}__", refuse_branch)


class _Tracer:
    """The sandbox's evaluator that records a graph."""

    tensor_type: type = _TensorProxy

    def __init__(
        self, module: nn.Module, training: bool, inlines: Inlines, script: Sequence[bool]
    ) -> None:
        self.graph, self.sandbox, self._inlines = Graph(), Sandbox(self, training), inlines
        self.branch = Branch(module, self.graph, self.sandbox.guards, script)
        self._root = self.placeholder()

    def placeholder(self) -> _TensorProxy:
        return _TensorProxy((self, self.graph.placeholder(f"input_{len(self.graph.nodes)}")))

    def argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is _TensorProxy:
            node = unwrap(value)[1]
            while node in self.branch.idle_casts:
                node = self.branch.idle_casts[node]
            return node
        if kind in SEQUENCES:
            return (list if kind is list else tuple)(map(self.argument, value))
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if kind in ATOMS:
            return value
        if kind.__module__ == "numpy" and isinstance(value, float):
            return float(value)
        refuse("passes on an object that is neither a tensor nor a number")

    def record(self, target: Any, args: Any, kwargs: Any) -> _TensorProxy:
        if not all(key.isidentifier() for key in kwargs):  # they are written into the graph's code
            refuse("passes a keyword that is not a name")
        kind = "call_method" if isinstance(target, str) else "call_function"
        keywords = {key: self.argument(value) for key, value in kwargs.items()}
        return _TensorProxy(
            (self, self.graph.create_node(kind, target, self.argument(args), keywords))
        )

    def method(self, name: str, /, *args: Any, **kwargs: Any) -> _TensorProxy:
        self._admit(name)
        return self.record(name, args, kwargs)

    def operate(self, function: Any, args: Any, kwargs: Any) -> _TensorProxy:
        if not _holds_value((*args, *kwargs.values())):
            refuse_call(function, "makes a tensor that is not its own: register it as a buffer")
        self._admit(function.__name__)
        if getattr(function, "__globals__", None) is vars(F):  # so that `inplace` has its name
            named = inspect.signature(function).bind(*args, **kwargs)
            named.apply_defaults()
            (_, first), *others = named.arguments.items()
            args, kwargs = (first,), dict(others)
            if rules.is_idle_dropout(function.__name__, kwargs):
                return first  # type: ignore[no-any-return]
        return self.record(function, args, kwargs)

    def _admit(self, name: str) -> None:
        if rules.is_random(name) and not rules.is_dropout(name):
            refuse(f"calls {name}, which can draw random numbers")
        # These call one another, and an override of any of them must still run.
        for space in (torch, F, Tensor):
            if hasattr(space, name):
                self.sandbox.guards.bind(space, name)

    def tensor(self, path: Path, real: Tensor) -> _TensorProxy:
        return self.record(fetch, (self._root, path), {})

    def child(self, path: Path, real: nn.Module, args: Any, kwargs: Any) -> _TensorProxy:
        return self.record(call_child, (self._root, path, *args), kwargs)

    def inlines(self, child: nn.Module) -> bool:
        return self._inlines(child)

    def is_stored(self, value: _TensorProxy) -> bool:
        return unwrap(value)[1].target is fetch

    def length(self, value: _TensorProxy) -> _TensorProxy:
        if not describes_inputs(unwrap(value)[1]):
            refuse_branch()
        return self.record(len, (value,), {})


def _holds_value(argument: Any) -> bool:
    if type(argument) in SEQUENCES:
        return any(map(_holds_value, argument))
    return type(argument) is _TensorProxy


def trace(module: nn.Module, function: Any, training: bool, inlines: Inlines) -> Trace:
    """Runs the forward once for each of its branches."""
    scripts: list[list[bool]] = [[]]
    found, rejections = None, []
    for count, script in enumerate(scripts):
        if count == _MOST_BRANCHES:
            refuse_branch()
        tracer = _Tracer(module, training, inlines, script)
        rejection = _run(tracer, module, function)
        scripts += tracer.branch.other_scripts()
        if rejection:
            rejections.append(rejection)
        elif found is None:
            found = Trace(tracer.graph, tracer.sandbox.guards, rejections)
        else:
            if spelling(tracer.graph) != spelling(found.graph):
                tracer.branch.erase_idle_casts()
            if spelling(tracer.graph) != spelling(found.graph):
                refuse_branch()
            found.guards.include(tracer.sandbox.guards)
    if found is None:
        refuse("raises on any input")
    return found


def _run(tracer: _Tracer, module: nn.Module, function: Any) -> Rejection | None:
    """Completes the tracer's graph, or says for which inputs the forward raises instead."""
    graph, sandbox = tracer.graph, tracer.sandbox
    try:
        inputs = [tracer.placeholder() for _ in required_arguments(function)]
        result = sandbox.run(function, module, *inputs)
        if type(result) not in (_TensorProxy, tuple):
            refuse(f"returns a {type(result).__name__}")
        graph.output(tracer.argument(result))
    except Exception as error:  # a forward can raise anything on what is not a tensor
        raises = isinstance(error, Rejected) or comes_from_a_raise(error)
        if raises and (rejection := tracer.branch.rejection()):
            return rejection
        if isinstance(error, LeftAlone):
            raise
        raise Untraceable(f"its forward cannot be traced ({first_line(error)})") from None
    tracer.branch.erase_tests()
    if sandbox.may_test_for_none:
        _require_tensors_from_children(module, graph, sandbox.guards)
    return None


def _require_tensors_from_children(module: nn.Module, graph: Graph, required: Guards) -> None:
    """A proxy is never None, but a child's real result, or a part of it, may be."""
    for node in graph.find_nodes(op="call_function", target=call_child):
        child, path = fetch(module, path_of(node)), path_of(node)
        indices = (user.args[1] for user in node.users if user.target is operator.getitem)
        if any(type(index) in (int, str) for index in indices) or not (
            is_projection(child) or is_torch_layer(child)
        ):
            refuse(f"tests for None, which {'.'.join(path)} might return")
        if not is_projection(child):
            required.require(path[:-1], guards.has_object, path[-1], type(child))


def has_usual_call(child: nn.Module) -> bool:
    return type(child).__call__ is nn.Module.__call__


def is_activation(child: nn.Module) -> bool:
    """Whether it is the same elementwise function in training and in evaluation."""
    is_leaf = not nn_modules.children_of(child) and not is_projection(child)
    if not is_leaf or not has_usual_call(child):
        return False
    try:
        traces = [trace(child, type(child).forward, mode, is_activation) for mode in (False, True)]
    except LeftAlone:
        return False
    same = traces[0].spelling() == traces[1].spelling() and not traces[0].rejections
    return same and all(
        node.target is fetch
        or is_elementwise(node)
        or cast_target(node)
        or attribute_owner(node, "dtype")
        for node in traces[0].graph.nodes
        if node.op.startswith("call")
    )
