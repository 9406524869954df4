"""A program as ``read_program`` in csrc_registry/python.h takes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fused_act.backends import launches, registry, select
from fused_act.backends.program import HostCall, Launch, Program, SlotView
from fused_act.internals import pytorch


class NativeProgram(NamedTuple):
    tokens: int
    slots: int
    instructions: Sequence[object]
    outputs: Sequence[SlotView]
    growing: type = launches.Growing
    max_grid_height: int = launches.MAX_GRID_HEIGHT


def native_program(program: Program) -> NativeProgram | None:
    """None if it has a kernel that only Python can launch."""
    instructions: list[object] = []
    for each in program.instructions:
        if isinstance(each, Launch):
            if (native := each.step.native()) is None:
                return None
            each = each._replace(step=native)  # type: ignore[arg-type]
        elif isinstance(each, HostCall) and isinstance(each.function, pytorch.OpOverload):
            each = each._replace(function=each.function.name())
        instructions.append(each)
    height = launches.MAX_GRID_HEIGHT
    return NativeProgram(
        program.tokens, program.slots, instructions, program.outputs, max_grid_height=height
    )


def ambient_backend() -> Any:
    """The registry's way to read what ``backend=None`` means."""
    module = registry.load().module
    return module and module.AmbientBackend(select.scope, select.VARIABLE, select.BACKEND_NAMES)


def by_keyword(keywords: list[str], arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    return arguments[: -len(keywords)], dict(zip(keywords, arguments[-len(keywords) :]))
