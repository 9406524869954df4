"""Records what a forward does with tensors as a graph, with the module's children as leaves.

The graph's first argument is the module. The graph looks children and tensors up by name at each
call, so it finds any wrapper that has replaced one.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from fused_act.internals import cpython
from fused_act.matching.nodes import ATTRIBUTES
from fused_act.patching import rules
from fused_act.patching.branches import Branch, describes_inputs, refuse_branch
from fused_act.patching.guards import ATOMS, SEQUENCES, Guards, Path, fetch
from fused_act.patching.rules import refuse, refuse_call

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
_OTHER_OPERATORS = ["neg", "pos", "abs", "invert", "getitem", "setitem"]
_State = TypeVar("_State")


def call_child(module: nn.Module, path: Path, /, *args: object, **kwargs: object) -> object:
    return fetch(module, path)(*args, **kwargs)


class Opaque(Generic[_State]):
    """The base of the proxies. They intercept every attribute, so ``unwrap`` reads their state."""

    def __init__(self, state: _State) -> None:
        object.__setattr__(self, "_state", state)


def unwrap(proxy: Opaque[_State]) -> _State:
    return object.__getattribute__(proxy, "_state")  # type: ignore[no-any-return]


class TensorProxy(Opaque[tuple["Recorder", Node]]):
    """A tensor, or a value computed from one. A ``Branch`` answers or refuses each test."""

    __array_ufunc__ = None

    def __getattribute__(self, name: str) -> object:
        recorder, node = unwrap(self)
        if name in (*ATTRIBUTES, "T", "mT") or (name == "type" and node.args[1:] == ("device",)):
            return recorder.record(getattr, self, name)
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"it reads a tensor's {name}")
        recorder.admit(name)
        return functools.partial(recorder.record, name, self)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        refuse(f"sets a tensor's {name}")

    def __bool__(self) -> bool:
        recorder, node = unwrap(self)
        return recorder.branch.decide(node)

    def __iter__(self) -> Iterator["TensorProxy"]:
        recorder, node = unwrap(self)
        if (count := cpython.unpacked_count()) is None:
            refuse_branch()
        items = [recorder.record(operator.getitem, self, i) for i in range(count)]
        if describes_inputs(node):
            fits = recorder.record(operator.eq, recorder.record(len, self), count)
            recorder.branch.require(*(unwrap(each)[1] for each in (fits, *items)))
        return iter(items)

    def __format__(self, _: str = "") -> str:
        unwrap(self)[0].has_printed = True
        return "a tensor"

    __str__ = __repr__ = __format__
    __index__ = __int__ = __float__ = __len__ = __contains__ = __hash__ = refuse_branch


def _operator(name: str, reflected: bool = False) -> Callable[..., TensorProxy]:
    def record(self: TensorProxy, *others: object) -> TensorProxy:
        recorder, operands = unwrap(self)[0], (*others, self) if reflected else (self, *others)
        recorder.guards.bind(Tensor, f"__{'r' * reflected}{name}__")
        return recorder.record(getattr(operator, f"__{name}__"), *operands)

    return record


for _name in _ARITHMETIC:
    setattr(TensorProxy, f"__r{_name}__", _operator(_name, reflected=True))
for _name in (
    *_ARITHMETIC,
    *(f"i{name}" for name in _ARITHMETIC),
    *_COMPARISONS,
    *_OTHER_OPERATORS,
):
    setattr(TensorProxy, f"__{_name}__", _operator(_name))


class Recorder:
    """The graph of one run, whose first tests have the outcomes in ``script``."""

    def __init__(self, module: nn.Module, guards: Guards, script: Sequence[bool]) -> None:
        self.graph, self.guards = Graph(), guards
        self.branch = Branch(module, self.graph, self.guards, script)
        self.root = self.placeholder()
        self.has_printed = False  # a traced value, which is right only for an error's message

    def placeholder(self) -> TensorProxy:
        return TensorProxy((self, self.graph.placeholder(f"input_{len(self.graph.nodes)}")))

    def argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is TensorProxy:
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
        if rules.is_numpy_float(value):
            return float(value)
        refuse("passes on an object that is neither a tensor nor a number")

    def record(
        self, target: Callable[..., object] | str, /, *args: Any, **kwargs: Any
    ) -> TensorProxy:
        if not all(key.isidentifier() for key in kwargs):  # they are written into the graph's code
            refuse("passes a keyword that is not a name")
        kind = "call_method" if isinstance(target, str) else "call_function"
        keywords = {key: self.argument(value) for key, value in kwargs.items()}
        node = self.graph.create_node(kind, target, self.argument(args), keywords)
        return TensorProxy((self, node))

    def operate(self, function: Callable[..., object], args: Any, kwargs: Any) -> object:
        """Records a call of one of PyTorch's functions."""
        if not _holds_value((*args, *kwargs.values())):
            if args and args[0] is None:  # A trace leaves optional arguments at their defaults.
                refuse("needs an argument that it declares as optional")
            refuse_call(function, "makes a tensor that is not its own: register it as a buffer")
        self.admit(function.__name__)
        if function is F.dropout:
            named = inspect.signature(function).bind(*args, **kwargs).arguments
            if rules.is_idle_dropout(named):
                return named["input"]
        return self.record(function, *args, **kwargs)

    def admit(self, name: str) -> None:
        if rules.is_random(name) and "dropout" not in name:
            refuse(f"calls {name}, which can draw random numbers")
        # These call one another, and an override of any of them must still run.
        for space in (torch, F, Tensor):
            if hasattr(space, name):
                self.guards.bind(space, name)


def _holds_value(argument: Any) -> bool:
    if type(argument) in SEQUENCES:
        return any(map(_holds_value, argument))
    return type(argument) is TensorProxy
