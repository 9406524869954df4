"""Spells a formula in Inductor's loop body. All use of Inductor's internals is here."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fused_act.backends import devices
from fused_act.formula.listing import in_range, interpret
from fused_act.formula.lowering import Target, lower
from fused_act.formula.primitives import PRIMITIVES
from fused_act.integrations.inductor.private_ops import INDUCTOR, graph_of, pointwise
from fused_act.internals.pytorch import OpOverload

# This module is imported within an attempt.
ops, pointwise_ops = INDUCTOR["ops"], INDUCTOR["pointwise_ops"]
make_fallback, make_pointwise = INDUCTOR["make_fallback"], INDUCTOR["make_pointwise"]

_LOGARITHMS = {"log": math.log, "log2": math.log2, "log10": math.log10}
_LIFT = 2.0**24  # makes every subnormal number normal


def add_decomposition(op: OpOverload, decompose: Callable[..., Any], exact_strides: bool) -> None:
    """Where ``decompose`` returns NotImplemented, the compiled code calls the op.

    With ``exact_strides`` its inputs have eager's strides, as an unknown op's do.
    """
    _add_pointwise()
    table, lowerings = INDUCTOR["decompositions"], INDUCTOR["lowerings"]
    forget_copy = INDUCTOR["fast_random_decomps"].cache_clear  # of the table, by an earlier graph
    make_fallback(op, INDUCTOR["constrain_to_fake_tensors"] if exact_strides else None, warn=False)
    INDUCTOR.on_failure(lambda: lowerings.pop(op))
    table[op] = decompose
    INDUCTOR.on_failure(forget_copy)
    INDUCTOR.on_failure(lambda: table.pop(op))
    forget_copy()


@functools.cache
def _add_pointwise() -> None:
    # ``ops`` takes any name until code is generated, which is too late to step aside.
    rows = [(name, row) for name, row in PRIMITIVES.items() if row.triton and not row.expansion]
    used = ["constant", "to_dtype", "inline_asm_elementwise"]
    for name in used + [row.inductor or name for name, row in rows]:
        getattr(INDUCTOR["OpsHandler"], name)

    node, through_aten = pointwise, INDUCTOR["fallback_handler"](pointwise, False)
    # Never undone, since a graph that is being compiled may hold the node already.
    INDUCTOR["register_lowering"](node, type_promotion_kind=None)(
        lambda *arguments: INDUCTOR.attempt(_pointwise, *arguments) or through_aten(*arguments)
    )
    # So that the partitioner treats it as it does ATen's: free to fuse, and cheap to compute again.
    pointwise_ops().append(node.overloadpacket)
    INDUCTOR.on_failure(lambda: pointwise_ops().remove(node.overloadpacket))


def _pointwise(
    operands: Sequence[Any], formula: str, fast: bool, dtype: torch.dtype, like: int
) -> Any:
    graph, device = graph_of(formula), operands[0].get_device()
    capability = devices.capability_of(device)
    if device.type == "cuda":  # the expansions suit a GPU; a CPU's vector library is as good
        lower(graph, Target.of(capability, "fast" if fast else "accurate", dtype))

    def body(*loaded: Any) -> Any:
        arguments = [ops.to_dtype(x, torch.float32) for x in loaded]
        (value,) = interpret(graph, arguments, _number, functools.partial(_spell, capability))
        return ops.to_dtype(value, dtype)

    result = make_pointwise(body, override_return_dtype=dtype)(*operands)
    result.get_read_names()  # runs the body once, while a failure can still be mended
    return result


def _number(value: float) -> Any:
    # Cast, because Triton makes a float64 of a literal outside float32's normal range.
    number = ops.constant(in_range(float(value), torch.float32), torch.float32)
    return ops.to_dtype(number, torch.float32)


def _spell(capability: int, name: str, operands: list[Any]) -> Any:
    row = PRIMITIVES[name]
    if row.ptx and capability:
        assembly, constraints = row.assembly
        return ops.inline_asm_elementwise(*operands, asm=assembly, constraints=constraints)
    if name in _LOGARITHMS and capability:
        # Inductor builds libdevice to take a subnormal input for zero, whose logarithm is −∞.
        (x,), excess = operands, _number(_LOGARITHMS[name](_LIFT))
        small = ops.lt(x, _number(torch.finfo(torch.float32).tiny))
        logarithm = getattr(ops, name)(ops.where(small, ops.mul(x, _number(_LIFT)), x))
        return ops.where(small, ops.sub(logarithm, excess), logarithm)
    return getattr(ops, row.inductor or name)(*operands)
