"""All that depends on CPython's bytecode, frames, code objects and closure cells."""

import dis
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CellType, CodeType, FunctionType, TracebackType
from typing import Any, NamedTuple

_STATEMENTS = {
    "MATCH_": "has a match statement",
    "IMPORT_": "has an import statement",
    "LOAD_BUILD_CLASS": "defines a class",
    "SETUP_FINALLY": "has a try statement",
    "STORE_GLOBAL": "changes a global variable",
    "DELETE_GLOBAL": "changes a global variable",
}
_WITHOUT_SUCCESSOR = "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"
# Python 3.14 inlines all, any or tuple over a generator, after these and a test that the name
# still means the built-in. Both of its branches do the same.
_INLINING = ["COPY", "LOAD_COMMON_CONSTANT"]


def environment_test(name: str) -> Callable[[], object]:
    """Tests whether a variable is set. ``os.environ.get`` raises and catches twice if it is not."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


def code_of(function: Any) -> Any:
    """None unless it is written in Python."""
    return getattr(function, "__code__", None)


def file_of(function: Any) -> str:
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


def replaceable_parts(function: FunctionType) -> list[tuple[Any, str]]:
    """Where its code is stored, and then each of its free variables, as (owner, attribute)."""
    return [(function, "__code__"), *((c, "cell_contents") for c in function.__closure__ or ())]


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


def was_bound_to_raise(error: BaseException, namespace: type) -> bool:
    """Whether a function whose globals have that type could no longer return when the error came.

    That holds all through a ``raise`` statement, and through a failed ``assert``'s message.
    """
    entry: TracebackType | None = error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        if type(frame.f_globals) is namespace and not _can_return(frame.f_code, entry.tb_lasti):
            return True
        entry = entry.tb_next
    return False


def _can_return(code: CodeType, offset: int) -> bool:
    steps = list(dis.get_instructions(code))
    positions = {step.offset: position for position, step in enumerate(steps)}
    pending, seen = [max(i for start, i in positions.items() if start <= offset)], set()
    while pending:
        if (position := pending.pop()) in seen:
            continue
        seen.add(position)
        step = steps[position]
        if step.opname.startswith(("RETURN", "YIELD")):
            return True
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            pending.append(positions[step.argval])
        if not step.opname.startswith(_WITHOUT_SUCCESSOR):
            pending.append(position + 1)
    return False


def implicit_super_arguments() -> tuple[Any, Any]:
    """Inside a replacement for ``super``, the class and the instance that its caller implies."""
    frame = sys._getframe(2)
    return frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]


def attributes_read(function: Any) -> frozenset[str]:
    return _names(code_of(function), "LOAD_ATTR", "LOAD_METHOD")


def globals_read(function: Any) -> frozenset[str]:
    return _names(code_of(function), "LOAD_GLOBAL")


def _names(code: Any, *opnames: str) -> frozenset[str]:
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


class IdentityTest(NamedTuple):
    """An ``is`` or ``is not`` in a function's code."""

    argument: str | None  # the left side, if it is an argument that is never reassigned
    attribute: str | None  # the left side's last name, if it is an attribute
    right: Any  # ``...`` unless it is a constant, a global or an attribute of one


def scan(function: FunctionType) -> Iterator[str | IdentityTest]:
    """Yields what no operator overload can intercept, in inner functions too.

    That is each identity test, and a phrase such as "has a try statement" for each such statement.
    """
    return _scan(function.__code__, function)


def _scan(code: CodeType, function: FunctionType) -> Iterator[str | IdentityTest]:
    steps = list(dis.get_instructions(code))
    arguments = set(code.co_varnames if code is function.__code__ else ())
    for step in steps:
        if step.opname.startswith("STORE_FAST"):
            arguments -= set(step.argval if isinstance(step.argval, tuple) else [step.argval])
    for position, step in enumerate(steps):
        name = step.opname
        yield from (phrase for prefix, phrase in _STATEMENTS.items() if name.startswith(prefix))
        if name == "PUSH_EXC_INFO" and steps[position + 1].opname != "WITH_EXCEPT_START":
            yield "has a try statement"
        elif name in ("STORE_DEREF", "DELETE_DEREF"):
            if step.argval in function.__code__.co_freevars:
                yield "changes a nonlocal variable"
        elif name.startswith("POP_JUMP") and name.endswith("NONE"):
            yield _identity_test(steps, position, None, arguments)
        elif name == "IS_OP" and [s.opname for s in steps[position - 2 : position]] != _INLINING:
            yield _identity_test(steps, *_right_side(steps, position, function), arguments)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _scan(inner, function)


def _right_side(steps: list[dis.Instruction], end: int, function: FunctionType) -> tuple[int, Any]:
    """The position at which the operand before ``end`` starts, and its value or ``...``."""
    start = end - 1
    while steps[start].opname == "LOAD_ATTR":
        start -= 1
    root, *attributes = steps[start:end]
    value: Any = ...
    if not any(step.is_jump_target for step in steps[start + 1 : end + 1]):
        if root.opname == "LOAD_CONST":
            value = root.argval
        elif root.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(root.argval, ...)
        for attribute in attributes:
            value = getattr(value, attribute.argval, ...)
    return start, value


def _identity_test(
    steps: list[dis.Instruction], position: int, right: Any, arguments: Collection[str]
) -> IdentityTest:
    """Its left side is on top of the stack at that position, and is unknown after a jump."""
    load = steps[position - 1]
    kind = "" if steps[position].is_jump_target else load.opname
    argument = load.argval if kind.startswith("LOAD_FAST") and load.argval in arguments else None
    return IdentityTest(argument, load.argval if kind == "LOAD_ATTR" else None, right)
