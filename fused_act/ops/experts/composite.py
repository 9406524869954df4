"""The experts in ops that autograd, torch.func and tensor subclasses understand."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.backends.problems import Tensors
from fused_act.internals import pytorch
from fused_act.ops.checks import any_dtensor, given
from fused_act.ops.experts.expert_call import (
    DIFFERENTIABLE,
    WEIGHTS,
    ExpertOperands,
    ExpertsCall,
    check_offsets,
)
from fused_act.ops.gemm.operands import as_matrix, named

_Activate = Callable[[Tensors], Tensor]
_Projection = tuple[Tensor, Tensor | None]


def _is_readable(routing: Tensor) -> bool:
    """Whether shapes may depend on its values: not in a trace, a CUDA graph or a batch of vmap."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or pytorch.is_proxy_tracing():
        return False
    plain = torch.func.debug_unwrap(routing)
    if type(plain) is not Tensor or plain.ndim != routing.ndim or plain.is_meta:
        return False
    return not (plain.is_cuda and torch.cuda.is_current_stream_capturing())


def _ids_and_weights(operands: ExpertOperands, presorted: bool) -> tuple[Tensor, Tensor]:
    x, routing, scale, *_ = operands
    dtype = torch.promote_types(x.dtype, torch.float32)
    if not presorted:
        assert scale is not None
        return routing, scale.to(dtype)
    ones = routing.new_ones((x.shape[0], 1))  # a DTensor, if the offsets are one
    ids = ((ones.cumsum(0) <= routing).long().cumsum(1) == 0).sum(1, keepdim=True)
    return ids, (ones if scale is None else scale.reshape(-1, 1)).to(dtype)


def _each_expert(weight: Tensor, bias: Tensor | None) -> Iterator[_Projection]:
    """Unbound at once, since each index's backward would fill a whole stack with zeros."""
    return zip(weight.unbind(), [None] * weight.shape[0] if bias is None else bias.unbind())


def _first_stacks(operands: ExpertOperands) -> list[_Projection]:
    return list(zip(given(operands.w_in, operands.w_up), (operands.b_in, operands.b_up)))


def looped(operands: ExpertOperands, presorted: bool, activate: _Activate) -> Tensor:
    """Gives each expert its own rows, and so waits for a GPU. It calls ``activate`` once."""
    ids, weights = _ids_and_weights(operands, presorted)
    slots = [torch.where(ids.flatten() == e)[0] for e in range(operands.w_in.shape[0])]
    order, counts = torch.cat(slots), [len(each) for each in slots]

    def project(rows: Tensor, stack: _Projection) -> Tensor:
        groups = zip(rows.split(counts), _each_expert(*stack))
        return torch.cat([F.linear(group, *projection) for group, projection in groups])

    rows = as_matrix(operands.x)[order // max(ids.shape[-1], 1)]
    value = activate([project(rows, stack) for stack in _first_stacks(operands)])
    results = project(value, (operands.w_out, operands.b_out))
    scaled = results * weights.flatten()[order, None]
    by_slot = scaled.new_zeros(ids.numel(), scaled.shape[1]).index_copy(0, order, scaled)
    return by_slot.view(*ids.shape, scaled.shape[1]).sum(-2).to(results.dtype)


def _masked(call: ExpertsCall) -> Tensor:
    """No shape depends on the routing: each expert computes every token, and masks the others'."""
    operands, x = call.operands, call.operands.x
    ids, weights = _ids_and_weights(operands, call.presorted)
    total = x.new_zeros(call.result_shape, dtype=weights.dtype)
    stacks = *_first_stacks(operands), (operands.w_out, operands.b_out)
    for e, (*first, last) in enumerate(zip(*(_each_expert(*stack) for stack in stacks))):
        chosen = (ids == e).any(-1, keepdim=True)
        inputs = [F.linear(torch.where(chosen, x, 0), *projection) for projection in first]
        value = call.activation.forward([torch.where(chosen, t, 0) for t in inputs])
        result = torch.where(chosen, F.linear(torch.where(chosen, value, 0), *last), 0)
        total = total + result * torch.where(ids == e, weights, 0).sum(-1, keepdim=True)
    return total.to(x.dtype)


def _check_placements(operands: Any) -> None:
    for name, weight in named(operands, *WEIGHTS).items():
        stack: Any = weight
        if any_dtensor([stack]) and (
            not any_dtensor([operands.x]) or any(each.is_shard(0) for each in stack.placements)
        ):
            raise ValueError(
                f"{name} is a DTensor that is sharded over its experts, or x is not one. Pass "
                f"{name}.to_local(), with this rank's own ids or offsets."
            )


def forward(call: ExpertsCall) -> Tensor:
    operands = call.operands
    _check_placements(operands)
    # In this order, since under torch.jit.trace testing a size warns.
    if not (_is_readable(operands.routing) and operands.w_in.shape[0]):
        return _masked(call)
    if call.presorted:
        check_offsets(torch.func.debug_unwrap(operands.routing), call.rows)
    return looped(operands, call.presorted, call.activation.forward)


def backward(call: ExpertsCall) -> list[Tensor]:
    """It can be differentiated again, and so ignores the saved pre-activations."""
    if not (call.needed and call.operands.w_in.shape[0]):
        return [torch.zeros_like(tensor) for tensor in call.needed.values()]
    differentiable, records = call.differentiable, torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that no gradient follows a path between two inputs, as from scale to x.
        leaves = {
            name: t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
            for name, t in call.needed.items()
        }
        tensors: dict[str, Any] = differentiable | leaves
        operands = call.operands._replace(**{name: tensors.pop(name) for name in DIFFERENTIABLE})
        activation = call.activation.with_learnable(given(*tensors.values()))
        result = forward(dataclasses.replace(call, operands=operands, activation=activation))
    gradients = torch.autograd.grad(
        result, list(leaves.values()), operands.grad, create_graph=records, materialize_grads=True
    )
    return [gradient.to(result.device) for gradient in gradients]
