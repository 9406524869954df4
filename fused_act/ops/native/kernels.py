"""Puts the registry's kernels in front of an op's Python ones, and answers its misses."""

from collections.abc import Callable
from typing import Any

from fused_act.backends import choice
from fused_act.ops import execution, internals
from fused_act.ops.native import library


def attach(
    op: internals.OpOverload,
    executor: execution.Executor,
    backward_op: internals.OpOverload | None = None,
) -> Callable[[], None]:
    """Returns a function that makes the registry forget the op's kernels."""
    registry = library.load().module
    if registry is None:
        return lambda: None
    names = internals.keyword_names(op)

    @internals.hidden_from_dynamo
    def make_entry(arguments: list[Any], row_dims: int) -> Any:
        options = dict(zip(names, arguments[-len(names) :]))
        call = executor.describe(arguments[: -len(names)], options)
        outputs = call.allocate()
        if not outputs or any(call.summed(outputs)) or not call.on_one_device:
            return None
        if choice.kernel_backend(options["backend"], call.job) != "triton":
            return None
        from fused_act.backends.triton import entry

        return entry.describe(call.job, call.inputs, outputs, call.positions, row_dims)

    forget: Callable[[], None] = registry.attach(
        name=op.name(),
        make_entry=make_entry,
        capacity=execution.MAX_PLANS,
        backward_name=backward_op and backward_op.name(),
        saves_output=executor.signature.formula.saves_output,
        scope=choice.scope,
        variable=choice.VARIABLE,
        backend_names=choice.BACKEND_NAMES,
    )
    return forget
