"""The facts that a trace relied on, and the test of them that each call makes.

Guards on the module refer to its parts by path, so equal modules share them and Dynamo can trace
them. Bindings are the globals, class attributes and closure cells that the forward's code read.
"""

import enum
import functools
import math
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fused_act.internals import cpython, nn_modules, pytorch

Path = tuple[str, ...]
Guard = tuple[Path, Callable[..., bool], tuple[Any, ...]]

ATOMS = (type(None), bool, int, float, str, type(...), torch.dtype, torch.device)
SEQUENCES = (tuple, list, torch.Size)


class _Missing(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Missing.ABSENT


def fetch(module: Any, path: Path) -> Any:
    for name in path:
        module = getattr(module, name)
    return module


def copy_data(value: Any) -> Any:
    """Copies nested containers, but not the objects in them."""
    kind = type(value)
    if kind is dict:
        return {key: copy_data(item) for key, item in value.items()}
    if kind is functools.partial:
        return kind(value.func, *copy_data(value.args), **copy_data(value.keywords))
    if kind in SEQUENCES:
        return kind(map(copy_data, value))
    return set(value) if kind is set else value


def same(value: Any, expected: Any) -> bool:
    """Compares data by value, and other objects by identity."""
    kind = type(expected)
    if type(value) is not kind:
        return False
    if kind is float:
        return bool(value == expected) and (
            expected != 0 or math.copysign(1, value) == math.copysign(1, expected)
        )
    if kind in ATOMS or kind in (set, frozenset):
        return bool(value == expected)
    if kind in SEQUENCES:
        pairs = zip(value, expected)
        return len(value) == len(expected) and all(same(a, b) for a, b in pairs)
    if kind is dict:
        return same(list(value.items()), list(expected.items()))
    if kind is functools.partial:
        return same(*([each.func, each.args, each.keywords] for each in (value, expected)))
    return value is expected


# The tests, with those of nn.Module's tables in internals.nn_modules. None of them runs a property
# or a parametrization, which may change state.


def has_value(owner: Any, name: str, expected: Any) -> bool:
    return same(getattr(owner, name, ABSENT), expected)


def has_dtype(owner: Any, name: str, dtype: torch.dtype, expected: bool) -> bool:
    """For a stored tensor, which has a guard of its own before this one."""
    return bool(getattr(owner, name).dtype == dtype) == expected


def parts_of(function: types.FunctionType) -> tuple[Any, ...]:
    """The facts that ``has_function`` takes after the name."""
    defaults = [*(function.__defaults__ or ())], function.__kwdefaults__ or {}
    return cpython.code_of(function), *copy_data(
        (*defaults, [*cpython.closure_of(function).values()])
    )


def has_function(
    owner: Any, name: str, code: Any, defaults: list[Any], keywords: Any, cells: list[Any]
) -> bool:
    """For a function that each instance makes for itself. Dynamo can only index its defaults."""
    function: Any = getattr(owner, name, None)
    return (
        cpython.code_of(function) is code
        and not isinstance(function, types.MethodType)
        and all(same(function.__defaults__[i], value) for i, value in enumerate(defaults))
        and all(same(function.__kwdefaults__[key], value) for key, value in keywords.items())
        # Once Dynamo has read a cell this way, it cannot call the function. See ``_unseen_hold``.
        and (is_dynamo_compiling() or same([*cpython.closure_of(function).values()], cells))
    )


def has_object(owner: Any, name: str, kind: type) -> bool:
    return type(getattr(owner, name, None)) is kind


def inherits(owner: Any, name: str, expected: Any) -> bool:
    is_hidden = hasattr(owner, "__dict__") and name in owner.__dict__
    return getattr(type(owner), name, ABSENT) is expected and not is_hidden


def has_bound_method(owner: Any, name: str, function: Any) -> bool:
    method = getattr(owner, name, None)
    return (
        isinstance(method, types.MethodType)
        and method.__self__ is owner
        and method.__func__ is function
    )


def is_instance(owner: Any, classes: Any, expected: bool) -> bool:
    return isinstance(owner, classes) == expected


def all_hold(guards: list[Guard], module: nn.Module) -> bool:
    for path, test, facts in guards:
        if not test(fetch(module, path) if path else module, *facts):
            return False
    return True


class Guards:
    def __init__(self) -> None:
        # An owner's own guard comes before those on its attributes.
        self.on_module: list[Guard] = []
        self.bindings: list[tuple[Any, str, Any]] = []
        self.modules = weakref.WeakSet[nn.Module]()  # the modules that share these guards
        self._name = str(id(self))
        _by_name[self._name] = self

    def require(self, path: Path, test: Callable[..., bool], *facts: Any) -> None:
        """``test(what is at the path, *facts)`` must stay true."""
        guard = path, test, facts
        if any(same(guard, other) for other in self.on_module):
            return
        weaker = path, nn_modules.has_child, facts[:1]
        if test is nn_modules.has_plain_child and weaker in self.on_module:
            self.on_module[self.on_module.index(weaker)] = guard
        else:
            self.on_module.append(guard)

    def bind(self, owner: Any, name: str) -> Any:
        """Returns the attribute of an object outside the module, which must stay as it is."""
        value = getattr(owner, name, ABSENT)
        if not any(other is owner and key == name for other, key, _ in self.bindings):
            self.bindings.append((owner, name, copy_data(value)))
        return value

    def include(self, other: "Guards") -> None:
        for path, test, facts in other.on_module:
            self.require(path, test, *facts)
        for owner, name, _ in other.bindings:
            self.bind(owner, name)

    def hold(self, module: nn.Module) -> bool:
        bound = _hold_when_compiled(self._name) if is_dynamo_compiling() else self.bindings_hold()
        return bound and all_hold(self.on_module, module)

    def bindings_hold(self) -> bool:
        for owner, name, expected in self.bindings:
            value = getattr(owner, name, ABSENT)
            if value is not expected and not same(value, expected):
                return False
        return True

    @property
    def closures(self) -> list[tuple[Path, tuple[Any, ...]]]:
        """The guards on a module's own functions that have free variables."""
        return [
            (p, facts) for p, test, facts in self.on_module if test is has_function and facts[-1]
        ]

    def _unseen_hold(self) -> bool:
        """Tests what Dynamo does not trace: the bindings, and every module's own closures."""
        try:
            return self.bindings_hold() and all(
                has_function(fetch(module, path), *facts)
                for path, facts in self.closures
                for module in self.modules
            )
        except AttributeError:
            return False


_by_name = weakref.WeakValueDictionary[str, Guards]()
_compiled = weakref.WeakValueDictionary[str, Guards]()


@pytorch.constant_under_dynamo
def _hold_when_compiled(name: str) -> bool:
    """Dynamo cannot trace a walk through namespaces and cells, so it guards on the outcome."""
    _compiled[name] = _by_name[name]
    pytorch.guard_on(broken_bindings)
    return pytorch.GUARDS.active and _compiled[name]._unseen_hold()


def broken_bindings() -> str:
    return " ".join(name for name, guards in _compiled.items() if not guards._unseen_hold())
