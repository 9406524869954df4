"""Tells a changed definition from one that is run again, without tracing either."""

import enum
import functools
import inspect
import itertools
import numbers
import sys
from collections.abc import Hashable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType

import torch
from torch import nn

from fused_act.internals import cpython

# A closure may reach a whole model. What lies nearest to the formula is read first.
_MAX_VALUES = 500
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}

# For each path to a value, a description that is the same in every run, and so has no address.
Snapshot = dict[tuple[Hashable, ...], object]


def snapshot_of(*roots: object) -> Snapshot:
    """These values, and all that they refer to just now."""
    found: Snapshot = {}
    queue: list[tuple[tuple[Hashable, ...], object, frozenset[str]]] = [((), roots, frozenset())]
    for path, value, names in itertools.islice(queue, _MAX_VALUES):
        found[path] = _summary(value)
        names = cpython.attributes_read(value) if _is_users_function(value) else names
        parts = itertools.islice(_parts(value, names), _MAX_VALUES)
        queue += [((*path, key), part, names) for key, part in parts]
    return found


def differ(old: Snapshot, new: Snapshot) -> bool:
    """Ignores a name that only one has, since a notebook may define a helper further down."""
    return any(cpython.comparable(old[p]) != cpython.comparable(new[p]) for p in old.keys() & new)


def _is_users_function(value: object) -> bool:
    if not isinstance(value, FunctionType):
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES


def _summary(value: object) -> object:
    if _is_users_function(value):
        return cpython.code_of(value)
    if value is None or isinstance(value, (numbers.Number, str, enum.Enum, torch.dtype)):
        return repr(value)
    if isinstance(value, (tuple, list, dict)):
        return len(value)
    is_named = isinstance(value, (type, FunctionType, BuiltinFunctionType, MethodDescriptorType))
    return getattr(value, "__qualname__", None) if is_named else type(value).__qualname__


def _parts(value: object, names: frozenset[str]) -> Iterable[tuple[Hashable, object]]:
    """What a value refers to. ``names`` are the attributes that the code which uses it reads."""
    if isinstance(value, FunctionType):
        yield from cpython.closure_of(value).items()
        if _is_users_function(value):
            yield "<defaults>", (value.__defaults__, value.__kwdefaults__)
            for name in sorted(cpython.globals_read(value) & value.__globals__.keys()):
                yield name, value.__globals__[name]
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, MethodType):
        yield "<function>", value.__func__
        yield from _attributes(value.__self__, cpython.attributes_read(value))
    elif isinstance(value, (tuple, list, nn.Sequential)):
        yield from enumerate(value)
    elif isinstance(value, dict):
        yield from ((key, part) for key, part in value.items() if isinstance(key, (str, int)))
    elif not isinstance(value, (torch.Tensor, numbers.Number, str)):
        call = "forward" if isinstance(value, nn.Module) else "__call__"
        is_in_python = isinstance(getattr(type(value), call, None), FunctionType)
        yield from _attributes(value, names | {call} if is_in_python else names)


def _attributes(owner: object, names: frozenset[str]) -> Iterable[tuple[str, object]]:
    """No property runs, and no module is imported."""
    children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
    for name in sorted(names):
        if (part := inspect.getattr_static(owner, name, children.get(name, ...))) is not ...:
            is_method = isinstance(part, FunctionType) and part is getattr(type(owner), name, None)
            yield name, MethodType(part, owner) if is_method else part
