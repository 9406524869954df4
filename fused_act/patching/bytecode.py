"""Refuses the Python that no stand-in can intercept. All use of CPython's internals is here."""

import dis
import enum
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fused_act.matching import LeftAlone
from fused_act.patching.rules import is_operation

_REFUSED = {
    "MATCH_": "has a match statement",
    "IMPORT_": "has an import statement",
    "LOAD_BUILD_CLASS": "defines a class",
    "SETUP_FINALLY": "has a try statement",
    "STORE_GLOBAL": "changes a global variable",
    "DELETE_GLOBAL": "changes a global variable",
}
ANY_VALUE = ""


def vet(function: types.FunctionType) -> set[str]:
    """Returns the arguments that it compares with None, and ``ANY_VALUE`` for other values.

    An attribute does not count: it is either guarded, or one that every tensor has.
    """
    return _vet(function.__code__, function.__globals__, function.__code__.co_freevars)


def _vet(code: types.CodeType, namespace: Mapping[str, Any], outer: Sequence[str]) -> set[str]:
    steps, tested = list(dis.get_instructions(code)), set()
    for position, step in enumerate(steps):
        name = step.opname
        for prefix, reason in _REFUSED.items():
            if name.startswith(prefix):
                raise LeftAlone(f"its forward {reason}")
        if name == "PUSH_EXC_INFO" and steps[position + 1].opname != "WITH_EXCEPT_START":
            raise LeftAlone("its forward has a try statement")
        if name in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer:
            raise LeftAlone("its forward changes a nonlocal variable")
        if name.startswith("POP_JUMP") and name.endswith("NONE"):
            tested |= _operand(steps, position)
        elif name == "IS_OP":
            tested |= _identity_test(steps, position, namespace)
    assigned = {
        name
        for step in steps
        if step.opname.startswith("STORE_FAST")
        for name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
    }
    tested = {ANY_VALUE if name in assigned else name for name in tested}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and _vet(inner, namespace, outer):
            tested.add(ANY_VALUE)
    return tested


def _operand(steps: list[dis.Instruction], position: int) -> set[str]:
    """What is on top of the stack at that position."""
    load = steps[position - 1]
    if steps[position].is_jump_target:
        return {ANY_VALUE}
    if load.opname == "LOAD_ATTR":
        return set()
    is_local = load.opname.startswith("LOAD_FAST") and isinstance(load.argval, str)
    return {load.argval if is_local else ANY_VALUE}


def _identity_test(
    steps: list[dis.Instruction], position: int, namespace: Mapping[str, Any]
) -> set[str]:
    """``is`` compares the stand-ins, which is right only against a constant with at most one."""
    start = position - 1
    while steps[start].opname == "LOAD_ATTR":
        start -= 1
    root, *attributes = steps[start:position]
    right: Any = ...
    if not any(step.is_jump_target for step in steps[start + 1 : position + 1]):
        if root.opname == "LOAD_CONST":
            right = root.argval
        elif root.opname == "LOAD_GLOBAL":
            right = namespace.get(root.argval, ...)
        for attribute in attributes:
            right = getattr(right, attribute.argval, ...)
    if right is None:
        return _operand(steps, start)
    is_setting = not _operand(steps, start) and not hasattr(torch.Tensor, steps[start - 1].argval)
    if isinstance(right, enum.Enum) or is_operation(right) or (type(right) is bool and is_setting):
        return set()
    if isinstance(right, torch.dtype):
        raise LeftAlone("its forward depends on a dtype")
    raise LeftAlone("its forward compares objects with `is`, where it could keep a flag")


def unpacked_count(frame: types.FrameType) -> int | None:
    """How many names the frame is assigning to, as in ``gate, up = ...``."""
    current = [s for s in dis.get_instructions(frame.f_code) if s.offset <= frame.f_lasti][-1]
    return current.argval if current.opname == "UNPACK_SEQUENCE" else None


def implicit_super_arguments(frame: types.FrameType) -> tuple[Any, Any]:
    return frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]


def with_namespace(
    function: types.FunctionType, namespace: dict[str, Any], cells: Sequence[Any]
) -> types.FunctionType:
    """The same code, which looks its globals up in a subclass of dict through ``__missing__``."""
    closure = tuple(map(types.CellType, cells))
    return types.FunctionType(function.__code__, namespace, function.__name__, None, closure)
