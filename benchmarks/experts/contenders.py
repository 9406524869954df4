"""fused_act's and transformers' mixtures of experts, and the dense GEMMs that are their limit."""

from collections.abc import Callable

import torch
from torch import Tensor

import fused_act as fa
from benchmarks.common.timing import Step
from benchmarks.experts.inputs import Inputs, Shape, normal

Forward = Callable[[], Tensor]
Contender = Callable[[Inputs], Forward]


def ours(t: Inputs) -> Forward:
    return lambda: fa.moe(t.x, t.ids, t.weights, t.w_in, t.w_out, activation="swiglu")


def transformers_experts(t: Inputs, implementation: str = "grouped_mm") -> Forward:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen  # takes seconds

    experts, hidden, intermediate = t.w_out.shape
    config = qwen.Qwen3MoeConfig(
        num_experts=experts,
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        module = qwen.Qwen3MoeExperts(config)
    del module.gate_up_proj, module.down_proj
    module.gate_up_proj, module.down_proj = t.w_in, t.w_out
    return lambda: module(t.x, t.ids, t.weights)


def compiled_transformers(t: Inputs) -> Forward:
    torch.compiler.reset()  # or the shapes would count towards one limit
    return torch.compile(transformers_experts(t), fullgraph=True, dynamic=False)


def with_backward(forward: Forward, inputs: Inputs) -> Callable[[], dict[str, Tensor]]:
    leaves = inputs.leaves()

    def step() -> dict[str, Tensor]:
        value = forward()
        gradients = torch.autograd.grad(value, [*leaves.values()], inputs.grad)
        return {"value": value.detach(), **dict(zip(leaves, gradients))}

    return step


def dense_gemms(shape: Shape, inputs: Inputs) -> Step:
    """A step's six, as batched GEMMs with equally many rows for each expert."""
    rows = shape.tokens * shape.top_k // shape.experts
    w_in, w_out = inputs.w_in.detach(), inputs.w_out.detach()
    widths = shape.hidden, shape.hidden, shape.intermediate, 2 * shape.intermediate
    x, grad, value, gradient = (normal(w_in.device, shape.experts, rows, n) for n in widths)
    forward = [(x, w_in.mT), (value, w_out.mT)]
    backward = [(grad, w_out), (grad.mT, value), (gradient, w_in), (gradient.mT, x)]

    def run() -> None:
        for pair in forward + backward:
            torch.bmm(*pair)

    return run
