"""Tells a changed definition from one that is run again, without tracing either."""

import collections
import dis
import enum
import functools
import numbers
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from fused_act.ops.pointwise.signature import Signature

# A closure may reach a whole model. What lies nearest to the formula is read first.
_MAX_VALUES = 500
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_BUILT_IN_FUNCTIONS = types.BuiltinFunctionType, types.MethodDescriptorType
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"

_Names = frozenset[str]


class Snapshot:
    """A formula's code and the values that it refers to, at the time of its definition."""

    def __init__(self, signature: Signature) -> None:
        formula = signature.formula
        self._declared = signature.schemas(), formula.saves_output
        # Each under the path that leads to it.
        self._values: dict[tuple[Any, ...], Any] = {}
        pending = collections.deque[tuple[tuple[Any, ...], Any, _Names]]()
        pending += [
            ((i,), f, frozenset()) for i, f in enumerate((formula.function, formula.backward))
        ]
        seen: dict[tuple[int, _Names], Any] = {}
        while pending and len(self._values) < _MAX_VALUES:
            path, value, names = pending.popleft()
            self._values[path] = _summary(value)
            if _is_users_function(value):
                names = _names(value.__code__, *_ATTRIBUTE_LOADS)
            if (id(value), names) not in seen:
                seen[id(value), names] = value  # kept, or its id could be used again
                parts = zip(range(_MAX_VALUES), _parts(value, names))
                pending += [((*path, key), part, names) for _, (key, part) in parts]

    def differs_from(self, other: "Snapshot") -> bool:
        """A name that either lacks is no difference: a cell may define a helper further down."""
        return self._declared != other._declared or any(
            _comparable(value) != _comparable(other._values[path])
            for path, value in self._values.items()
            if path in other._values
        )


def _is_users_function(value: Any) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES


def _summary(value: Any) -> Any:
    """What is the same in every run of a definition, so never an address."""
    if _is_users_function(value):
        return value.__code__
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
        for i, cell in enumerate(value.__closure__ or ()):
            try:
                yield i, cell.cell_contents
            except ValueError:  # it is not bound yet
                continue
        if _is_users_function(value):
            for name in sorted(_names(value.__code__, "LOAD_GLOBAL") & value.__globals__.keys()):
                yield name, value.__globals__[name]
            yield "<defaults>", (value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, types.MethodType):
        code = getattr(value, "__code__", None)
        yield "<function>", value.__func__
        yield from _attributes(value.__self__, _names(code, *_ATTRIBUTE_LOADS))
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
    """Read from dictionaries, so that no property runs and no module is imported."""
    children = dict(owner.named_children()) if isinstance(owner, torch.nn.Module) else {}
    own = collections.ChainMap(getattr(owner, "__dict__", {}), children)
    for name in sorted(names):
        if name in own:
            yield name, own[name]
        elif found := [vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)]:
            is_method = isinstance(found[0], types.FunctionType)
            yield name, types.MethodType(found[0], owner) if is_method else found[0]


def _names(code: Any, *opnames: str) -> _Names:
    """The names that those instructions load, in inner functions too."""
    if not isinstance(code, types.CodeType):
        return frozenset()
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in opnames)
    return own.union(*(_names(constant, *opnames) for constant in code.co_consts))


def _comparable(value: Any) -> Any:
    """Code without its file, line numbers, docstring and names of variables."""
    if not isinstance(value, types.CodeType):
        return repr(value)
    named = {*dis.hasconst, *dis.hasname}
    return [
        (step.opname, _comparable(step.argval) if step.opcode in named else step.arg)
        for step in dis.get_instructions(value)
    ]
