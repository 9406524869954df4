"""Runs a forward so that it can reach nothing but what the sandbox lends it.

Its code runs with our own globals, built-ins and closure cells. It gets a copy of any data, and a
proxy for any other object. Each value that it reads adds a guard, and any other use is refused.
"""

import builtins
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn

from fused_act.internals import cpython, nn_modules
from fused_act.matching import LeftAlone
from fused_act.ops.definition import Bound, Op
from fused_act.patching import guards, rules, survey
from fused_act.patching.branches import describes_inputs, refuse_branch
from fused_act.patching.capture import Opaque, Recorder, TensorProxy, call_child, unwrap
from fused_act.patching.guards import ABSENT, ATOMS, SEQUENCES, Path, copy_data, fetch, same
from fused_act.patching.rules import refuse, refuse_call

_CALLABLES = (type, types.FunctionType, types.BuiltinFunctionType, functools.partial)
_FEATURES = ("in_features", "out_features", "nx", "nf")
_Args = tuple[object, ...]
_Kwargs = dict[str, object]
# Whether a child's forward is traced too. Any other child is a leaf.
Inlines = Callable[[nn.Module], bool]


class Sandbox:
    """An object's path leads to it from the module, and is None if it came from elsewhere."""

    def __init__(self, module: nn.Module, recorder: Recorder, training: bool, inlines: Inlines):
        self.module, self.recorder, self.guards = module, recorder, recorder.guards
        self._training, self._inlines = training, inlines
        self.may_test_for_none = False  # whether the forward may compare a traced value with None
        self._copies: list[tuple[object, object]] = []
        self._called: list[Path] = []
        self._namespaces: dict[int, _Globals] = {}

    def proxy(self, target: object, path: Path | None = None) -> "_ObjectProxy":
        return _ObjectProxy((self, target, path))

    def run(self, function: object, inputs: Sequence[TensorProxy]) -> object:
        result = self.lend(function)(self.proxy(self.module, ()), *inputs)
        if not all(same(copy, before) for copy, before in self._copies):
            refuse("changes its state")
        return result

    def lend(self, value: Any) -> Any:
        """What the forward gets for a value that is guarded already, as data or by identity."""
        kind = type(value)
        if kind in ATOMS or rules.is_pure(value) or rules.is_numpy_float(value):
            return value
        if kind in (*SEQUENCES, set, frozenset, dict):
            lent = kind(map(self.lend, value.items() if kind is dict else value))
            self._copies.append((lent, copy_data(lent)))
            return lent
        if isinstance(value, (Tensor, nn.Module)):
            refuse("uses a tensor or a module that is not its own attribute: register it")
        replacement = _BUILTINS.get(id(value))
        return functools.partial(replacement, self) if replacement else self.proxy(value)

    def read(self, owner: "_ObjectProxy", name: str) -> object:
        """Guards and lends an attribute. Returns ``ABSENT`` if there is none."""
        _, target, path = unwrap(owner)
        if name.startswith("__") or name in nn_modules.TENSOR_TABLES:
            refuse(f"reads {name}")
        if isinstance(target, nn.Module) and path is not None:
            if name == "forward":
                refuse("calls a forward directly")
            if name == "training":
                if path:
                    self.guards.require(path, guards.has_value, name, self._training)
                return self._training
            if name == nn_modules.CHILD_TABLE:
                names = tuple(nn_modules.children_of(target))
                self.guards.require(path, nn_modules.has_children, names)
                return {key: self.read(owner, key) for key in names}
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

    def _read_own(self, owner: "_ObjectProxy", target: object, path: Path, name: str) -> object:
        value = getattr(target, name, ABSENT)
        require = functools.partial(self.guards.require, path)
        if isinstance(value, Tensor) and isinstance(target, nn.Module):
            require(nn_modules.has_tensor, name)
            return self.recorder.record(fetch, self.recorder.root, (*path, name))
        if isinstance(value, nn.Module):
            children = nn_modules.children_of(target) if isinstance(target, nn.Module) else {}
            if name not in children or children[name] is not value:
                refuse(f"uses {name}, a module that is not its own child: register it")
            # A wrapper may replace a projection. A layer without weights might alias its input.
            is_projection = survey.is_projection(value)
            require(nn_modules.has_nonempty_child if is_projection else nn_modules.has_child, name)
            return self.proxy(value, (*path, name))
        # Guards are tested before the forward runs, so they would miss such a change.
        if name not in _FEATURES and any(path[: len(child)] == child for child in self._called):
            refuse(f"reads {'.'.join((*path, name))} after a call that may change it")
        if inspect.ismethod(value):
            if value.__self__ is not target:
                refuse_call(value)
            require(guards.has_bound_method, name, value.__func__)
            return functools.partial(self.lend(value.__func__), owner)
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            # Dynamo could not guard on each module's own values, and equal modules share a graph.
            if cpython.variables_of(value) or value.__defaults__ or value.__kwdefaults__:
                refuse(f"calls {name}, a closure: make it a module or a functools.partial")
            require(guards.has_function, name, cpython.code_of(value))
            return self.lend(value)
        is_data = value is ABSENT or type(value) in (*SEQUENCES, set, frozenset, dict)
        if is_data or isinstance(value, (*ATOMS, *_CALLABLES, types.ModuleType, Tensor)):
            require(guards.has_value, name, copy_data(value))
            return value if value is ABSENT else self.lend(value)
        require(guards.has_object, name, type(value))
        return self.proxy(value, (*path, name))

    def _inherited(self, owner: "_ObjectProxy", name: str) -> Any:
        """An attribute of the owner's class, which the instance must not hide."""
        _, target, path = unwrap(owner)
        value = getattr(type(target), name, ABSENT)
        if path is not None:
            self.guards.require(path, guards.inherits, name, value)
        else:
            self.guards.bind(type(target), name)
        return value

    def method(self, owner: "_ObjectProxy", name: str) -> Callable[..., object] | None:
        """The bound method, or None if the owner's class has no such method."""
        function = self._inherited(owner, name)
        if function is not ABSENT and not isinstance(function, types.FunctionType):
            refuse(f"looks into a {type(unwrap(owner)[1]).__name__}: use a dict, or a ModuleList")
        return None if function is ABSENT else functools.partial(self.lend(function), owner)

    def call(self, callee: "_ObjectProxy", args: _Args, kwargs: _Kwargs) -> object:
        _, target, path = unwrap(callee)
        if isinstance(target, nn.Module) and path:
            return self._call_child(callee, target, path, args, kwargs)
        if rules.is_operation(target):
            return self.recorder.operate(target, args, kwargs)
        if type(target) is functools.partial:
            function, first, keywords = self.lend((target.func, target.args, target.keywords))
            return function(*first, *args, **keywords | kwargs)
        if isinstance(target, types.FunctionType) and target.__name__ not in rules.COMPILER_QUERIES:
            return self._call_function(target, args, kwargs)
        if isinstance(target, (Op, Bound)):
            fix = "fa.mlp would fuse the projections too"
            raise LeftAlone(f"its forward calls an op of fused_act already: {fix}")
        refuse_call(target)

    def _call_child(
        self, callee: "_ObjectProxy", child: nn.Module, path: Path, args: _Args, kwargs: _Kwargs
    ) -> object:
        if self._inlines(child):
            self.guards.require(path[:-1], nn_modules.has_plain_child, path[-1], type(child))
            return self.lend(self.guards.bind(type(child), "forward"))(callee, *args, **kwargs)
        if len(args) == 1 and not kwargs and self._is_idle_dropout(child):
            self.guards.require(path[:-1], nn_modules.has_plain_child, path[-1], nn.Dropout)
            self.guards.require(path, guards.has_value, "training", False)
            self.guards.bind(nn.Dropout, "forward")
            self.guards.bind(F, "dropout")
            return args[0]
        if not survey.is_torch_layer(child):
            self._called.append(path)
        return self.recorder.record(call_child, self.recorder.root, path, *args, **kwargs)

    def _is_idle_dropout(self, child: nn.Module) -> bool:
        """Monte Carlo dropout stays on while its module is evaluated."""
        is_off = not self._training and (self.module.training or not child.training)
        return is_off and nn_modules.is_plain_dropout(child)

    def _call_function(self, function: types.FunctionType, args: _Args, kwargs: _Kwargs) -> object:
        self.may_test_for_none |= rules.vet(function)
        bind = self.guards.bind
        bind(function, cpython.CODE)  # Reloading tools replace it.
        cells = [self.lend(bind(*variable)) for variable in cpython.variables_of(function)]
        real = function.__globals__
        namespace = self._namespaces.setdefault(id(real), _Globals(self, real))
        confined = cpython.with_namespace(function, namespace, cells)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                setattr(confined, name, self.lend(bind(function, name)))
        return confined(*args, **kwargs)


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        # Bindings are attributes, so the real globals become an object's dictionary.
        self._sandbox, self._real = sandbox, type("Namespace", (), {})()
        self._real.__dict__ = real

    def __missing__(self, name: str) -> object:
        value = self._sandbox.guards.bind(self._real, name)
        if value is ABSENT and not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        return self._sandbox.lend(getattr(builtins, name) if value is ABSENT else value)


def _special(name: str) -> Callable[..., object]:
    def forwarded(self: "_ObjectProxy", *args: object) -> object:
        if method := unwrap(self)[0].method(self, name):
            return method(*args)
        raise TypeError(f"{type(unwrap(self)[1]).__name__} has no {name}")

    return forwarded


class _ObjectProxy(Opaque[tuple[Sandbox, Any, Path | None]]):
    def __getattribute__(self, name: str) -> object:
        # isinstance asks for the class. The forward cannot catch the error, and so is refused.
        value = ABSENT if name == "__class__" else unwrap(self)[0].read(self, name)
        if value is ABSENT:
            raise AttributeError(f"it reads {name}")
        return value

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return unwrap(self)[0].call(self, args, kwargs)

    def __bool__(self) -> bool:
        sandbox = unwrap(self)[0]
        method = sandbox.method(self, "__bool__") or sandbox.method(self, "__len__")
        return bool(method()) if method else True

    def _changes(self, *_: object) -> NoReturn:
        refuse("changes its state")

    def _identifies(self, *_: object) -> NoReturn:
        refuse(f"compares, hashes or prints a {type(unwrap(self)[1]).__name__}")

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _changes
    __eq__ = __hash__ = __repr__ = __str__ = __format__ = _identifies
    __iter__, __len__ = _special("__iter__"), _special("__len__")
    __contains__, __getitem__ = _special("__contains__"), _special("__getitem__")


def _isinstance(sandbox: Sandbox, value: object, classes: Any) -> bool:
    listed = classes if type(classes) is tuple else (classes,)
    real = tuple(unwrap(each)[1] if type(each) is _ObjectProxy else each for each in listed)
    if type(value) is TensorProxy and unwrap(value)[1].target is fetch and real == (Tensor,):
        return True  # as its guard says
    if type(value) in (TensorProxy, _ObjectProxy, functools.partial):  # as methods are lent
        refuse("tests a type, so a trace could give other numbers")
    return isinstance(value, real)


def _len(sandbox: Sandbox, value: Any) -> object:
    if not isinstance(value, TensorProxy):
        return len(value)
    if not describes_inputs(unwrap(value)[1]):
        refuse_branch()
    return sandbox.recorder.record(len, value)


def _attribute(sandbox: Sandbox, owner: object, name: str) -> object:
    if type(owner) is not _ObjectProxy:
        refuse("looks up an attribute of a tensor or a value by its name")
    return sandbox.read(owner, name)


def _hasattr(sandbox: Sandbox, owner: object, name: str) -> bool:
    return _attribute(sandbox, owner, name) is not ABSENT


def _getattr(sandbox: Sandbox, owner: object, name: str, default: object = ABSENT) -> object:
    value = _attribute(sandbox, owner, name)
    if value is ABSENT and default is ABSENT:
        raise AttributeError(f"it reads {name}")
    return default if value is ABSENT else value


class _Super(Opaque[tuple[Sandbox, _ObjectProxy, tuple[type, ...]]]):
    def __init__(self, sandbox: Sandbox, *arguments: Any) -> None:
        kind, owner = arguments or cpython.implicit_super_arguments()
        classes = type(unwrap(owner)[1]).__mro__
        Opaque.__init__(self, (sandbox, owner, classes[classes.index(unwrap(kind)[1]) + 1 :]))

    def __getattribute__(self, name: str) -> object:
        sandbox, owner, bases = unwrap(self)
        for base in bases:
            function = sandbox.guards.bind(base, name)
            if name in vars(base) and isinstance(vars(base)[name], types.FunctionType):
                return functools.partial(sandbox.lend(function), owner)
            if name in vars(base):
                break
        refuse(f"reads super().{name}")


_BUILTINS: dict[int, Callable[..., object]] = {
    id(isinstance): _isinstance,
    id(hasattr): _hasattr,
    id(getattr): _getattr,
    id(len): _len,
    id(super): _Super,
}
