"""The ways from ``fa.linear_act``, ``fa.mlp``, a layer or a patched module to the LoRA ops.

``adapters`` has the gate's or the only first one, the up's and the last one. Any may be None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.ops.checkpoints import recomputed
from fused_act.ops.checks import is_wrapper
from fused_act.ops.definition import Bound
from fused_act.ops.gemm.dispatch import activate
from fused_act.ops.gemm.operands import MlpOperands, check_shape
from fused_act.ops.lora import decomposed
from fused_act.ops.lora.lora_call import Adapter, LoraOperands
from fused_act.ops.lora.lora_ops import FORWARD, LORA_LINEAR_ACT, LORA_MLP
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

    For a tensor subclass, F.linear itself computes the projections, and with ``calls_linear``
    the terms too.
    """
    if calls_linear or any(map(is_wrapper, operands)) or _has_wrapper(adapters):
        w_out, b_out, projections = operands.w_out, operands.b_out, operands.projections
        # By position, which is where a subclass looks for its weight.
        last = None if w_out is None else lambda value: F.linear(value, w_out, b_out)

        def unfused(x: Tensor) -> Tensor:
            projected = [F.linear(x, *pair) for pair in projections]
            finish = _unfused if calls_linear else run_over_bases
            return finish(x, projected, adapters, last, bound, layout)

        return recomputed(unfused, operands.x) if recompute else unfused(operands.x)
    return call_with_weights(operands, adapters, keywords(bound, layout), recompute)


def call_with_weights(
    operands: MlpOperands, adapters: Adapters, options: dict[str, Any], recompute: bool = False
) -> Tensor:
    """Calls the op that takes these operands, which are plain tensors or fx's proxies."""
    tensors, options = _arguments([*operands[:7], None, None], adapters, options)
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
    if _has_wrapper(adapters):
        return _unfused(x, projected, adapters, last, bound, layout)
    bases = [x, *[None] * 6, *projected, None][:9]
    tensors, options = _arguments(bases, adapters, keywords(bound, layout))
    results: list[Tensor] = FORWARD(tensors, **options)
    value, *thin = results
    if last is None:
        return value
    if adapters[2] is None:
        return last(value)
    # First, so that a checkpoint's recomputation can stop before a frozen base.
    term = decomposed.term_of(thin[0], adapters[2].b)
    return _checked_sum(last(value), term, adapters[2], "last")


def _checked_sum(result: Tensor, term: Tensor, adapter: Adapter, place: str) -> Tensor:
    """No op has seen the base's width, and a term of one column would broadcast."""
    if not torch.jit.is_tracing():
        shape = result.shape[-1], adapter.a.shape[0]
        check_shape("LoRA", f"the {place} LoRA's b", adapter.b, shape, "its projection")
    return decomposed.plus(result, term)


def _has_wrapper(adapters: Adapters) -> bool:
    return any(each is not None and (is_wrapper(each.a) or is_wrapper(each.b)) for each in adapters)


def _unfused(
    x: Tensor,
    projected: Sequence[Tensor],
    adapters: Adapters,
    last: Callable[[Tensor], Tensor] | None,
    bound: Bound | None,
    layout: str,
) -> Tensor:
    """For a subclass or a mode that must see F.linear."""
    value = activate(plus_first_terms(projected, x, adapters), bound, layout)
    return value if last is None else plus_term(last(value), value, adapters[2], "last")


def plus_first_terms(projected: Sequence[Tensor], x: Tensor, adapters: Adapters) -> list[Tensor]:
    places = zip(projected, adapters, ("first", "up"))
    return [plus_term(base, x, adapter, place) for base, adapter, place in places]


def plus_term(result: Tensor, x: Tensor, adapter: Adapter | None, place: str) -> Tensor:
    """F.linear itself multiplies by the factors, as in PEFT's layer."""
    if adapter is None:
        return result
    a, b, scale, keep = adapter
    thin = F.linear((x if keep is None else x * keep).to(a.dtype), a)
    thin = thin if a.dtype == b.dtype else thin.to(b.dtype)  # autocast's dtype stays, as in PEFT
    return _checked_sum(result, F.linear(thin, b) * scale, adapter, place)


def _arguments(
    bases: list[Any], adapters: Adapters, options: dict[str, Any]
) -> tuple[LoraOperands, dict[str, Any]]:
    factors: list[Any] = []
    for each in adapters:
        factors += (None, None) if each is None else (each.a, each.b)
    keeps = [None if each is None else each.keep for each in adapters]
    options = {**options, "activation": options["activation"] or "linear"}
    options["lora_scales"] = [1.0 if each is None else float(each.scale) for each in adapters]
    return LoraOperands(*bases, *factors, *keeps), options
