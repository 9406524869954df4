"""The ways from ``fa.linear_act``, ``fa.mlp``, a layer or a patched module to the LoRA ops.

``adapters`` has the gate's or the only first one, the up's and the last one. Any may be None.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_act.ops.checkpoints import recomputed
from fused_act.ops.checks import is_wrapper
from fused_act.ops.definition import Bound
from fused_act.ops.gemm.operands import MlpOperands
from fused_act.ops.lora import composite
from fused_act.ops.lora.lora_ops import FORWARD, LORA_LINEAR_ACT, LORA_MLP
from fused_act.ops.lora.operands import Adapter, LoraOperands
from fused_act.ops.names import keywords

Adapters = Sequence[Adapter | None]


def run_with_weights(
    operands: MlpOperands,
    adapters: Adapters,
    bound: Bound | None,
    layout: str,
    recompute: bool,
    calls_linear: bool = False,
) -> Tensor:
    """``mlp``, or ``linear_act`` if there is no w_out.

    With ``calls_linear``, and for a tensor subclass, F.linear itself computes the projections.
    """
    if calls_linear or any(map(is_wrapper, operands)):
        last = functools.partial(F.linear, weight=operands.w_out, bias=operands.b_out)  # type: ignore[arg-type]

        def unfused(x: Tensor) -> Tensor:
            projected = [F.linear(x, *pair) for pair in operands.projections]
            ending = None if operands.w_out is None else last
            return run_over_bases(x, projected, adapters, ending, bound, layout)

        return recomputed(unfused, operands.x) if recompute else unfused(operands.x)
    tensors, options = _arguments([*operands[:7], None, None], adapters, bound, layout)
    if any(each is not None and each.keep is not None for each in adapters):
        result: Tensor = FORWARD(tensors, **options, recompute=recompute)[0]
    elif operands.w_out is None:
        result = LORA_LINEAR_ACT(tensors, **options)
    else:
        result = LORA_MLP(tensors, **options, recompute=recompute)
    return result


def run_over_bases(
    x: Tensor,
    projected: Sequence[Tensor],
    adapters: Adapters,
    last: Callable[[Tensor], Tensor] | None,
    bound: Bound | None,
    layout: str,
) -> Tensor:
    """For base layers that are called as they are. ``projected`` has the first ones' results."""
    bases = [x, *[None] * 6, *projected, None][:9]
    tensors, options = _arguments(bases, adapters, bound, layout)
    results: list[Tensor] = FORWARD(tensors, **options)
    value, *thin = results
    if last is None:
        return value
    if adapters[2] is None:
        return last(value)
    # First, so that a checkpoint's recomputation can stop before a frozen base.
    term = composite.term_of(thin[0], adapters[2].b)
    return composite.plus(last(value), term)


def _arguments(
    bases: list[Any], adapters: Adapters, bound: Bound | None, layout: str
) -> tuple[LoraOperands, dict[str, Any]]:
    factors: list[Any] = []
    for each in adapters:
        factors += (None, None) if each is None else (each.a, each.b)
    keeps = [None if each is None else each.keep for each in adapters]
    options = keywords(bound, layout)
    options["activation"] = options["activation"] or "linear"
    options["lora_scales"] = [1.0 if each is None else float(each.scale) for each in adapters]
    return LoraOperands(*bases, *factors, *keeps), options
