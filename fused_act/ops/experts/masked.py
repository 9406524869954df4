"""The experts in ops that every transform understands, with no shape that depends on the routing.

Each expert computes every token, and masks those of the others. So it is for correctness alone.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.ops.checks import given
from fused_act.ops.experts.expert_call import DIFFERENTIABLE, ExpertsCall


def _ids_and_weights(call: ExpertsCall) -> tuple[Tensor, Tensor]:
    x, routing, scale, *_ = call.operands
    dtype = torch.promote_types(x.dtype, torch.float32)
    if not call.presorted:
        assert scale is not None
        return routing, scale.to(dtype)
    row = torch.arange(x.shape[0], device=x.device)[:, None]
    ids = ((row < routing).cumsum(1) == 0).sum(1, keepdim=True)
    return ids, torch.ones_like(ids, dtype=dtype) if scale is None else scale.view(-1, 1).to(dtype)


def forward(call: ExpertsCall) -> Tensor:
    x, _, _, w_in, w_out, b_in, b_out, w_up, b_up, *_ = call.operands
    ids, weights = _ids_and_weights(call)
    total = x.new_zeros(call.result_shape, dtype=weights.dtype)
    # Unbound at once, since each index's backward would fill a whole stack with zeros.
    stacks = w_in, b_in, w_up, b_up, w_out, b_out
    experts = zip(*([None] * w_in.shape[0] if t is None else t.unbind() for t in stacks))
    for e, (gate, gate_bias, up, up_bias, down, down_bias) in enumerate(experts):
        chosen = (ids == e).any(-1, keepdim=True)
        own = torch.where(chosen, x, 0)
        inputs = [F.linear(own, *pair) for pair in zip(given(gate, up), (gate_bias, up_bias))]
        value = call.activation.forward([torch.where(chosen, t, 0) for t in inputs])
        result = torch.where(chosen, F.linear(torch.where(chosen, value, 0), down, down_bias), 0)
        total = total + result * torch.where(ids == e, weights, 0).sum(-1, keepdim=True)
    return total.to(x.dtype)


def backward(call: ExpertsCall) -> list[Tensor]:
    """It can be differentiated again, and so ignores the saved pre-activations."""
    if not call.needed:
        return []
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
