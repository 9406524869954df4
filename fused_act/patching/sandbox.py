"""Runs a forward so that it can reach nothing but what it is lent.

Its code runs with our own globals, built-ins and closure cells. Data is lent as a copy, and any
other object as a stand-in. Each loan adds a guard, and any use not written here is refused.
"""

import builtins
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn

from fused_act.matching import LeftAlone
from fused_act.ops.definition import Bound, Op
from fused_act.patching import bytecode, guards, rules, survey
from fused_act.patching.guards import ABSENT, ATOMS, SEQUENCES, Guards, Path, same, snapshot

_CALLABLES = (type, types.FunctionType, types.BuiltinFunctionType, functools.partial)
_FEATURES = ("in_features", "out_features", "nx", "nf")
# Dynamo answers these itself, whatever their code says.
_COMPILER_QUERIES = ("is_compiling", "is_dynamo_compiling", "is_exporting")
_REASONS = {
    ("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast"): (
        "switches autograd or autocast"
    ),
    ("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"): (
        "depends on whether autograd or autocast is on"
    ),
    _COMPILER_QUERIES: "depends on whether it is being compiled",
    ("random", "rand", "randn", "randint", "uniform", "choice"): "draws random numbers in Python",
}


class Runtime(Protocol):
    """What the module's tensors, its children and PyTorch's functions are in one run."""

    def tensor(self, path: Path, real: Tensor) -> Any: ...
    def child(self, path: Path, real: nn.Module, args: Any, kwargs: Any) -> Any: ...
    def operate(self, function: Any, args: Any, kwargs: Any) -> Any: ...
    def inlines(self, child: nn.Module) -> bool: ...
    def is_traced(self, value: Any) -> bool: ...


def refuse(reason: str) -> NoReturn:
    raise LeftAlone(f"its forward {reason}")


def refuse_call(function: Any, otherwise: str | None = None) -> NoReturn:
    name = getattr(function, "__name__", type(function).__name__)
    reason = next((reason for names, reason in _REASONS.items() if name in names), otherwise)
    refuse(reason or f"calls {name}, whose effect a trace cannot know")


class Sandbox:
    """A path leads from the module to an object. Objects from elsewhere have None for it."""

    def __init__(self, runtime: Runtime, training: bool) -> None:
        self.guards, self.runtime, self._training = Guards(), runtime, training
        self.may_test_for_none = False  # a traced value
        self._copies: list[tuple[Any, Any]] = []
        self._called: list[Path] = []
        self._operations: dict[int, _StandIn] = {}
        self._namespaces: dict[int, _Globals] = {}

    def stand_in(self, module: nn.Module) -> Any:
        return _StandIn(self, module, ())

    def run(self, function: Any, module: nn.Module, *inputs: Any) -> Any:
        result = self.lend(function)(self.stand_in(module), *inputs)
        if not all(same(copy, before) for copy, before in self._copies):
            refuse("changes its state")
        return result

    def lend(self, value: Any) -> Any:
        """For a value that is guarded already, as data or by its identity."""
        kind = type(value)
        if kind in ATOMS or _is_plain_member(value) or rules.is_pure(value):
            return value
        if kind.__module__ == "numpy" and isinstance(value, float):
            return float(value)
        if kind in (*SEQUENCES, set, frozenset, dict):
            lent = kind(map(self.lend, value.items() if kind is dict else value))
            self._copies.append((lent, snapshot(lent)))
            return lent
        if isinstance(value, (Tensor, nn.Module)):
            refuse("uses a tensor or a module that is not its own attribute: register it")
        if rules.is_operation(value):  # one stand-in for each, so that `is` holds
            return self._operations.setdefault(id(value), _StandIn(self, value, None))
        replacement = _BUILTINS.get(id(value))
        return functools.partial(replacement, self) if replacement else _StandIn(self, value, None)

    def read(self, owner: "_StandIn", name: str) -> Any:
        """An attribute, or ``ABSENT``."""
        _, target, path = _unwrap(owner)
        if name.startswith("__") or name in ("_parameters", "_buffers"):
            refuse(f"reads {name}")
        if isinstance(target, nn.Module) and path is not None:
            if name == "forward":
                refuse("calls a forward directly")
            if name == "training":
                if path:
                    self.guards.require(path, guards.has_value, name, self._training)
                return self._training
            if name == "_modules":
                self.guards.require(path, guards.has_children, tuple(target._modules))
                return {key: self.read(owner, key) for key in target._modules}
        static = inspect.getattr_static(target, name, None)
        if not isinstance(target, type) and name not in getattr(target, "__dict__", ()):
            if isinstance(static, types.FunctionType):
                return self.method(owner, name)
            if isinstance(static, property):
                return self.lend(self._inherited(owner, name).fget)(owner)
        if inspect.isfunction(getattr(type(static), "__get__", None)):
            refuse(f"reads {name}, a {type(static).__name__}")
        if path is not None:
            return self._read_own(owner, target, path, name)
        if inspect.ismethod(value := getattr(target, name, None)):  # a new object at each reading
            refuse_call(value)
        value = self.guards.bind(target, name)
        return value if value is ABSENT else self.lend(value)

    def _read_own(self, owner: "_StandIn", target: Any, path: Path, name: str) -> Any:
        value = getattr(target, name, ABSENT)
        require = functools.partial(self.guards.require, path)
        if isinstance(value, Tensor):
            require(guards.has_tensor, name)
            return self.runtime.tensor((*path, name), value)
        if isinstance(value, nn.Module):
            if not isinstance(target, nn.Module) or target._modules.get(name) is not value:
                refuse(f"uses {name}, a module that is not its own child: register it")
            is_projection = survey.is_projection(value)
            require(guards.has_projection if is_projection else guards.has_child, name)
            return _StandIn(self, value, (*path, name))
        # Guards are tested before the call.
        if name not in _FEATURES and any(path[: len(child)] == child for child in self._called):
            refuse(f"reads {'.'.join((*path, name))} after a call that may change it")
        if inspect.ismethod(value):
            if value.__self__ is not target:
                refuse_call(value)
            require(guards.has_bound_method, name, value.__func__)
            return functools.partial(self.lend(value.__func__), owner)
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            require(guards.has_function, name, *guards.parts_of(value))
            return self.lend(value)
        is_data = isinstance(value, (*ATOMS, enum.Enum)) or type(value) in (*SEQUENCES, set, dict)
        if is_data or isinstance(value, (*_CALLABLES, types.ModuleType, frozenset)):
            require(guards.has_value, name, snapshot(value))
            return value if value is ABSENT else self.lend(value)
        require(guards.has_object, name, type(value))
        return _StandIn(self, value, (*path, name))

    def _inherited(self, owner: "_StandIn", name: str) -> Any:
        """An attribute of its class, which the instance must not hide."""
        _, target, path = _unwrap(owner)
        value = getattr(type(target), name, ABSENT)
        if path is not None:
            self.guards.require(path, guards.inherits, name, value)
        else:
            self.guards.bind(type(target), name)
        return value

    def method(self, owner: "_StandIn", name: str) -> Any:
        """None if its class has no such method."""
        function = self._inherited(owner, name)
        if function is not ABSENT and not isinstance(function, types.FunctionType):
            refuse(f"looks into a {type(_unwrap(owner)[1]).__name__}: use a dict, or a ModuleList")
        return None if function is ABSENT else functools.partial(self.lend(function), owner)

    def call(self, callee: "_StandIn", args: Any, kwargs: Any) -> Any:
        _, target, path = _unwrap(callee)
        if isinstance(target, nn.Module) and path:
            return self._call_child(callee, target, path, args, kwargs)
        if rules.is_operation(target):
            return self.runtime.operate(target, args, kwargs)
        if type(target) is functools.partial:
            function, first, keywords = self.lend((target.func, target.args, target.keywords))
            return function(*first, *args, **keywords | kwargs)
        if isinstance(target, types.FunctionType) and target.__name__ not in _COMPILER_QUERIES:
            return self._call_function(target, args, kwargs)
        if isinstance(target, (Op, Bound)):
            refuse("calls an op of fused_act already: fa.mlp would fuse the projections too")
        if rules.is_activation_class(target) and all(
            type(argument) in ATOMS for argument in (*args, *kwargs.values())
        ):
            layer, forward = target(*args, **kwargs), self.guards.bind(target, "forward")
            return functools.partial(self.lend(forward), _StandIn(self, layer, None))
        refuse_call(target)

    def _call_child(
        self, callee: "_StandIn", child: nn.Module, path: Path, args: Any, kwargs: Any
    ) -> Any:
        if self.runtime.inlines(child):
            self.guards.require(path[:-1], guards.has_plain_child, path[-1], type(child))
            return self.lend(self.guards.bind(type(child), "forward"))(callee, *args, **kwargs)
        if not survey.is_torch_layer(child):
            self._called.append(path)
        return self.runtime.child(path, child, args, kwargs)

    def _call_function(self, function: types.FunctionType, args: Any, kwargs: Any) -> Any:
        bind, tested = self.guards.bind, bytecode.vet(function)
        bind(function, "__code__")  # which reloading tools replace
        cells = [self.lend(bind(cell, "cell_contents")) for cell in function.__closure__ or ()]
        namespace = self._namespaces.setdefault(
            id(function.__globals__), _Globals(self, function.__globals__)
        )
        confined = bytecode.with_namespace(function, namespace, cells)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                setattr(confined, name, self.lend(bind(function, name)))
        if tested:
            given = inspect.signature(confined).bind(*args, **kwargs).arguments
            self.may_test_for_none |= bytecode.ANY_VALUE in tested or any(
                self.runtime.is_traced(given.get(name)) for name in tested
            )
        return confined(*args, **kwargs)


def _is_plain_member(value: Any) -> bool:
    """Of an enum without code of its own."""
    return isinstance(value, enum.Enum) and not any(
        isinstance(item, (types.FunctionType, property)) and not name.startswith("_")
        for name, item in vars(type(value)).items()
    )


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        # As attributes, like all that is bound.
        self._sandbox, self._real = sandbox, type("Namespace", (), {})()
        self._real.__dict__ = real

    def __missing__(self, name: str) -> Any:
        value = self._sandbox.guards.bind(self._real, name)
        if value is ABSENT and not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        return self._sandbox.lend(getattr(builtins, name) if value is ABSENT else value)


def _special(name: str) -> Callable[..., Any]:
    def forwarded(self: "_StandIn", *args: Any) -> Any:
        if method := _unwrap(self)[0].method(self, name):
            return method(*args)
        raise TypeError(f"{type(_unwrap(self)[1]).__name__} has no {name}")

    return forwarded


class _StandIn:
    __slots__ = ("_of",)

    def __init__(self, sandbox: Sandbox, target: Any, path: Path | None) -> None:
        object.__setattr__(self, "_of", (sandbox, target, path))

    def __getattribute__(self, name: str) -> Any:
        # isinstance asks for the class. The forward cannot catch the error, and so is refused.
        value = ABSENT if name == "__class__" else _unwrap(self)[0].read(self, name)
        if value is ABSENT:
            raise AttributeError(f"it reads {name}")
        return value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(self)[0].call(self, args, kwargs)

    def __bool__(self) -> bool:
        sandbox = _unwrap(self)[0]
        method = sandbox.method(self, "__bool__") or sandbox.method(self, "__len__")
        return bool(method()) if method else True

    def _changes(self, *_: Any) -> NoReturn:
        refuse("changes its state")

    def _identifies(self, *_: Any) -> NoReturn:
        refuse(f"compares, hashes or prints a {type(_unwrap(self)[1]).__name__}")

    def __eq__(self, other: object) -> bool:
        """As in ``self.activation == F.silu``."""
        sides = (_unwrap(side)[1] for side in (self, other) if type(side) is _StandIn)
        if not any(map(rules.is_operation, sides)):
            _StandIn._identifies(self)
        return self is other

    def __getitem__(self, key: Any) -> Any:
        sandbox, target, path = _unwrap(self)
        if type(key) is slice and type(target) is nn.ModuleList and path:
            sandbox.guards.require(path[:-1], guards.has_object, path[-1], nn.ModuleList)
            return list(self)[key]
        return _special("__getitem__")(self, key)

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _changes
    __hash__ = __repr__ = __str__ = __format__ = _identifies
    __iter__, __len__ = _special("__iter__"), _special("__len__")
    __contains__ = _special("__contains__")


def _unwrap(stand_in: _StandIn) -> tuple[Sandbox, Any, Path | None]:
    found: tuple[Sandbox, Any, Path | None] = object.__getattribute__(stand_in, "_of")
    return found


def _real_classes(classes: Any) -> Any:
    if type(classes) is tuple:
        return tuple(map(_real_classes, classes))
    return _unwrap(classes)[1] if type(classes) is _StandIn else classes


def _isinstance(sandbox: Sandbox, value: Any, classes: Any) -> bool:
    classes = _real_classes(classes)
    if sandbox.runtime.is_traced(value):
        refuse("tests a tensor's type, so a trace could give other numbers")
    if type(value) is functools.partial:  # which stands for a method or a built-in
        refuse("tests a function's type")
    if type(value) is not _StandIn:
        return isinstance(value, classes)
    _, target, path = _unwrap(value)
    if path is not None:
        sandbox.guards.require(path, guards.is_instance, classes, isinstance(target, classes))
    return isinstance(target, classes)


def _attribute(sandbox: Sandbox, owner: Any, name: str) -> Any:
    if type(owner) is not _StandIn:
        refuse("looks up an attribute of a tensor or a value by its name")
    return sandbox.read(owner, name)


def _hasattr(sandbox: Sandbox, owner: Any, name: str) -> bool:
    return _attribute(sandbox, owner, name) is not ABSENT


def _getattr(sandbox: Sandbox, owner: Any, name: str, default: Any = ABSENT) -> Any:
    value = _attribute(sandbox, owner, name)
    if value is ABSENT and default is ABSENT:
        raise AttributeError(f"it reads {name}")
    return default if value is ABSENT else value


class _Super:
    def __init__(self, sandbox: Sandbox, *arguments: Any) -> None:
        kind, owner = arguments or bytecode.implicit_super_arguments(sys._getframe(1))
        classes = type(_unwrap(owner)[1]).__mro__
        self._of = sandbox, owner, classes[classes.index(_real_classes(kind)) + 1 :]

    def __getattribute__(self, name: str) -> Any:
        sandbox, owner, bases = object.__getattribute__(self, "_of")
        for base in bases:
            function = sandbox.guards.bind(base, name)
            if name in vars(base) and isinstance(vars(base)[name], types.FunctionType):
                return functools.partial(sandbox.lend(function), owner)
            if name in vars(base):
                break
        refuse(f"reads super().{name}")


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(isinstance): _isinstance,
    id(hasattr): _hasattr,
    id(getattr): _getattr,
    id(super): _Super,
}
