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
from torch.fx import Node

from fused_act.internals import cpython, dynamo, nn_modules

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


def path_of(node: Node) -> Path:
    """The path of the tensor that the node fetches, or of the child that it calls."""
    return node.args[1]  # type: ignore[return-value]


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


def has_value(owner: object, name: str, expected: object) -> bool:
    return same(getattr(owner, name, ABSENT), expected)


def has_dtype(owner: nn.Module, name: str, dtype: torch.dtype, expected: bool) -> bool:
    """For a stored tensor, which has a guard of its own before this one."""
    return bool(getattr(owner, name).dtype == dtype) == expected


def has_function(owner: object, name: str, code: types.CodeType) -> bool:
    """For a function that each instance makes for itself, without free variables or defaults."""
    function = getattr(owner, name, None)
    return cpython.code_of(function) is code and not isinstance(function, types.MethodType)


def has_object(owner: object, name: str, kind: type) -> bool:
    return type(getattr(owner, name, None)) is kind


def inherits(owner: object, name: str, expected: object) -> bool:
    is_hidden = hasattr(owner, "__dict__") and name in owner.__dict__
    return getattr(type(owner), name, ABSENT) is expected and not is_hidden


def has_bound_method(owner: object, name: str, function: object) -> bool:
    method = getattr(owner, name, None)
    return (
        isinstance(method, types.MethodType)
        and method.__self__ is owner
        and method.__func__ is function
    )


def all_hold(guards: list[Guard], module: nn.Module) -> bool:
    for path, test, facts in guards:
        if not test(fetch(module, path) if path else module, *facts):
            return False
    return True


class Guards:
    def __init__(self) -> None:
        # An owner's own guard comes before those on its attributes.
        self.on_module: list[Guard] = []
        self.bindings: list[tuple[object, str, object]] = []
        self._name = str(id(self))
        _by_name[self._name] = self

    def require(self, path: Path, test: Callable[..., bool], *facts: object) -> None:
        """``test(what is at the path, *facts)`` must stay true."""
        guard = path, test, facts
        if any(same(guard, other) for other in self.on_module):
            return
        weaker = path, nn_modules.has_child, facts[:1]
        if test is nn_modules.has_plain_child and weaker in self.on_module:
            self.on_module[self.on_module.index(weaker)] = guard
        else:
            self.on_module.append(guard)

    def bind(self, owner: object, name: str) -> Any:
        """Returns the attribute of an object outside the module, which must stay as it is."""
        value = getattr(owner, name, ABSENT)
        if not any(other is owner and key == name for other, key, _ in self.bindings):
            self.bindings.append((owner, name, copy_data(value)))
        return value

    def hold(self, module: nn.Module) -> bool:
        bound = _hold_when_compiled(self._name) if is_dynamo_compiling() else self.bindings_hold()
        return bound and all_hold(self.on_module, module)

    def bindings_hold(self) -> bool:
        for owner, name, expected in self.bindings:
            value = getattr(owner, name, ABSENT)
            if value is not expected and not same(value, expected):
                return False
        return True


_by_name = weakref.WeakValueDictionary[str, Guards]()


@dynamo.constant_under_dynamo
def _hold_when_compiled(name: str) -> bool:
    """Dynamo cannot trace a walk through namespaces and cells."""
    return dynamo.stays_true(Guards.bindings_hold, _by_name[name])
