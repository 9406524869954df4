"""The LoRA ops in others that autograd, torch.func and tensor subclasses understand."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.ops.checks import given
from fused_act.ops.gemm.operands import linear
from fused_act.ops.lora.lora_call import DIFFERENTIABLE, Adapter, LoraCall, adapters_of, padded_rank


def thin_of(x: Tensor, adapter: Adapter, dtype: torch.dtype) -> Tensor:
    a = adapter.a.to(torch.promote_types(adapter.a.dtype, dtype)) * adapter.scale
    return linear((x if adapter.keep is None else x * adapter.keep).to(dtype), a.to(dtype), None)


def padded_thin_of(call: LoraCall, value: Tensor) -> Tensor:
    """The last adapter's thin tensor, as the ops return it."""
    if (last := call.adapters[2]) is None:
        return value.new_empty((*value.shape[:-1], 0), dtype=call.thin_dtype)
    return F.pad(thin_of(value, last, call.thin_dtype), (0, padded_rank(last) - last.a.shape[0]))


def term_of(thin: Tensor, b: Tensor) -> Tensor:
    """``thin`` may be padded."""
    return linear(thin[..., : b.shape[1]], b.to(thin.dtype), None)


def plus(base: Tensor, term: Tensor) -> Tensor:
    return (base + term).to(base.dtype)


def with_term(base: Tensor, x: Tensor, adapter: Adapter | None, dtype: torch.dtype) -> Tensor:
    return base if adapter is None else plus(base, term_of(thin_of(x, adapter, dtype), adapter.b))


def value_of(call: LoraCall) -> Tensor:
    x, dtype = call.operands.x, call.thin_dtype
    bases = call.bases or [linear(x, *projection) for projection in call.projections]
    inputs = [with_term(base, x, adapter, dtype) for base, adapter in zip(bases, call.adapters)]
    return call.activation.forward(inputs)


def last_half(operands: Any, value: Tensor, thin: Tensor) -> Tensor:
    base, b = linear(value, operands.w_out, operands.b_out), operands.lora_b_out
    return base if b is None else plus(base, term_of(thin, b))


def results_from(call: LoraCall, value: Tensor) -> list[Tensor]:
    operands, last = call.operands, call.adapters[2]
    if operands.w_out is None:
        return [value] if last is None else [value, padded_thin_of(call, value)]
    base = linear(value, operands.w_out, operands.b_out)
    return [with_term(base, value, last, call.thin_dtype)]


def forward(call: LoraCall) -> list[Tensor]:
    return results_from(call, value_of(call))


def backward(call: LoraCall, mask: Sequence[bool]) -> list[Tensor]:
    """It can be differentiated again, and so ignores what the forward saved."""
    records, tensors = torch.is_grad_enabled(), call.differentiable
    with torch.enable_grad():
        # Aliases, so that no gradient follows a path between two inputs, as from a base to x.
        for i in itertools.compress(range(len(mask)), mask):
            t = tensors[i]
            tensors[i] = t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
        operands = call.operands._replace(**dict(zip(DIFFERENTIABLE, tensors)))
        activation = call.activation.with_learnable(tensors[len(DIFFERENTIABLE) :])
        scales = [1.0 if each is None else each.scale for each in call.adapters]
        adapters = adapters_of(operands, scales)
        results = forward(LoraCall(operands, activation, adapters, call.n, call.thin_dtype))
    leaves = list(itertools.compress(tensors, mask))
    pairs = [
        p for p in zip(results, given(operands.grad, operands.grad_thin)) if p[0].requires_grad
    ]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, incoming = zip(*pairs)
    found = torch.autograd.grad(
        outputs, leaves, incoming, create_graph=records, materialize_grads=True
    )
    return [gradient.to(results[0].device) for gradient in found]
