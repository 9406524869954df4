"""Tells a changed definition from one that is run again, without tracing either."""

import collections
import enum
import functools
import numbers
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from fused_act.internals import cpython
from fused_act.ops.pointwise.signature import Signature

# A closure may reach a whole model. What lies nearest to the formula is read first.
_MAX_VALUES = 500
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_BUILT_IN_FUNCTIONS = types.BuiltinFunctionType, types.MethodDescriptorType

_Names = frozenset[str]


class Snapshot:
    """A formula's code and the values that it refers to, at the time of its definition."""

    def __init__(self, signature: Signature) -> None:
        formula = signature.formula
        self._declared = signature.schemas(), formula.saves_output
        self._values: dict[tuple[Any, ...], Any] = {}  # by the path that leads to each
        pending = collections.deque[tuple[tuple[Any, ...], Any, _Names]]()
        pending += [
            ((i,), f, frozenset()) for i, f in enumerate((formula.function, formula.backward))
        ]
        seen: dict[tuple[int, _Names], Any] = {}
        while pending and len(self._values) < _MAX_VALUES:
            path, value, names = pending.popleft()
            self._values[path] = _summary(value)
            if _is_users_function(value):
                names = cpython.attributes_read(value)
            if (id(value), names) not in seen:
                seen[id(value), names] = value  # A freed value's id could be used again.
                parts = zip(range(_MAX_VALUES), _parts(value, names))
                pending += [((*path, key), part, names) for _, (key, part) in parts]

    def differs_from(self, other: "Snapshot") -> bool:
        """Ignores a name that only one has, since a notebook may define a helper further down."""
        return self._declared != other._declared or any(
            cpython.comparable(value) != cpython.comparable(other._values[path])
            for path, value in self._values.items()
            if path in other._values
        )


def _is_users_function(value: Any) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES


def _summary(value: Any) -> Any:
    """A description that is the same in every run of a definition, so it has no address."""
    if _is_users_function(value):
        return cpython.code_of(value)
    if value is None or isinstance(value, (numbers.Number, str, enum.Enum, torch.dtype)):
        return repr(value)
    if isinstance(value, (tuple, list, dict)):
        return len(value)
    if isinstance(value, (type, types.FunctionType, *_BUILT_IN_FUNCTIONS)):
        return value.__qualname__
    return type(value).__qualname__


def _parts(value: Any, names: _Names) -> Iterator[tuple[Any, Any]]:
    """What a value refers to. ``names`` are the attributes that the code which uses it reads."""
    if isinstance(value, types.FunctionType):
        yield from cpython.closure_of(value).items()
        if _is_users_function(value):
            for name in sorted(cpython.globals_read(value) & value.__globals__.keys()):
                yield name, value.__globals__[name]
            yield "<defaults>", (value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, types.MethodType):
        yield "<function>", value.__func__
        yield from _attributes(value.__self__, cpython.attributes_read(value))
    elif isinstance(value, (tuple, list, torch.nn.Sequential)):
        yield from enumerate(value)
    elif isinstance(value, dict):
        yield from ((key, part) for key, part in value.items() if isinstance(key, (str, int)))
    elif isinstance(value, (type, types.ModuleType)):
        yield from _attributes(value, names)
    elif not isinstance(value, (torch.Tensor, numbers.Number, str, types.NoneType)):
        yield from _attributes(value, names)
        method = "forward" if isinstance(value, torch.nn.Module) else "__call__"
        if isinstance(call := getattr(type(value), method, None), types.FunctionType):
            yield "<call>", types.MethodType(call, value)


def _attributes(owner: Any, names: _Names) -> Iterator[tuple[str, Any]]:
    """Reads dictionaries, so that no property runs and no module is imported."""
    children = dict(owner.named_children()) if isinstance(owner, torch.nn.Module) else {}
    own = collections.ChainMap(getattr(owner, "__dict__", {}), children)
    for name in sorted(names):
        if name in own:
            yield name, own[name]
        elif found := [vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)]:
            is_method = isinstance(found[0], types.FunctionType)
            yield name, types.MethodType(found[0], owner) if is_method else found[0]
