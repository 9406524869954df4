"""All that depends on CPython's bytecode, frames, code objects and closure cells."""

import dis
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

_STATEMENTS = {
    "MATCH_": "has a match statement",
    "IMPORT_": "has an import statement",
    "LOAD_BUILD_CLASS": "defines a class",
    "SETUP_FINALLY": "has a try statement",
    "STORE_GLOBAL": "changes a global variable",
    "DELETE_GLOBAL": "changes a global variable",
}
CODE = "__code__"
TESTS_FOR_NONE = "compares a value with None"
# Python 3.14 inlines all, any or tuple over a generator, after these and a test that the name
# still means the built-in. Both of its branches do the same.
_INLINING = ["COPY", "LOAD_COMMON_CONSTANT"]


def environment_test(name: str) -> Callable[[], object]:
    """Tests whether a variable is set. ``os.environ.get`` raises and catches twice if it is not."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


def code_of(function: object) -> Any:
    """None unless it is written in Python."""
    return getattr(function, "__code__", None)


def file_of(function: object) -> str:
    """Empty unless it is written in Python."""
    code = code_of(function)
    return "" if code is None else str(code.co_filename)


def rename_code(function: Any, name: str) -> None:
    """Gives the function a code object of its own."""
    function.__code__ = function.__code__.replace(co_name=name)


def closure_of(function: Any) -> dict[int, Any]:
    """The values of its free variables by position, without those that are not assigned yet."""
    values = {}
    for position, cell in enumerate(function.__closure__ or ()):
        try:
            values[position] = cell.cell_contents
        except ValueError:
            continue
    return values


def variables_of(function: FunctionType) -> list[tuple[CellType, str]]:
    """Where each of its free variables is stored, as (owner, attribute)."""
    return [(cell, "cell_contents") for cell in function.__closure__ or ()]


def with_namespace(
    function: FunctionType, namespace: dict[str, Any], closure: Sequence[Any]
) -> FunctionType:
    """A copy with other globals and free variables. CPython honours a dict's ``__missing__``."""
    cells = tuple(map(CellType, closure))
    return FunctionType(function.__code__, namespace, function.__name__, None, cells)


def unpacked_count() -> int | None:
    """Inside ``__iter__``, how many names its caller is assigning to, as in ``gate, up = ...``."""
    frame = sys._getframe(2)
    current = [s for s in dis.get_instructions(frame.f_code) if s.offset <= frame.f_lasti][-1]
    return current.argval if current.opname == "UNPACK_SEQUENCE" else None


def implicit_super_arguments() -> tuple[Any, Any]:
    """Inside a replacement for ``super``, the class and the instance that its caller implies."""
    frame = sys._getframe(2)
    return frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]


def attributes_read(function: object) -> frozenset[str]:
    return _names(code_of(function), "LOAD_ATTR", "LOAD_METHOD")


def globals_read(function: object) -> frozenset[str]:
    return _names(code_of(function), "LOAD_GLOBAL")


def _names(code: object, *opnames: str) -> frozenset[str]:
    """The names that those instructions load, in inner functions too."""
    if not isinstance(code, CodeType):
        return frozenset()
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in opnames)
    return own.union(*(_names(constant, *opnames) for constant in code.co_consts))


def comparable(value: Any) -> Any:
    """A value's repr, or code without its file, line numbers, docstring and variable names."""
    if not isinstance(value, CodeType):
        return repr(value)
    named = {*dis.hasconst, *dis.hasname}
    return [
        (step.opname, comparable(step.argval) if step.opcode in named else step.arg)
        for step in dis.get_instructions(value)
    ]


def scan(function: FunctionType, code: CodeType | None = None) -> Iterator[str]:
    """A phrase for each thing that no operator overload can intercept, in inner functions too.

    An attribute may be compared with None, True or False, since a proxy never stands for those.
    """
    code = code or function.__code__
    steps = list(dis.get_instructions(code))

    def follows(position: int, opname: str) -> bool:
        return steps[position - 1].opname == opname and not steps[position].is_jump_target

    for position, step in enumerate(steps):
        name = step.opname
        yield from (phrase for prefix, phrase in _STATEMENTS.items() if name.startswith(prefix))
        if name == "PUSH_EXC_INFO" and steps[position + 1].opname != "WITH_EXCEPT_START":
            yield "has a try statement"
        elif name in ("STORE_DEREF", "DELETE_DEREF"):
            if step.argval in function.__code__.co_freevars:
                yield "changes a nonlocal variable"
        elif name.startswith("POP_JUMP") and name.endswith("NONE"):
            if not follows(position, "LOAD_ATTR"):
                yield TESTS_FOR_NONE
        elif name == "IS_OP" and [s.opname for s in steps[position - 2 : position]] != _INLINING:
            right = steps[position - 1].argval if follows(position, "LOAD_CONST") else ...
            if not (type(right) in (bool, type(None)) and follows(position - 1, "LOAD_ATTR")):
                yield TESTS_FOR_NONE if right is None else "compares objects with `is`: use a flag"
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from scan(function, inner)
