"""Derivatives of every order, in reverse and forward mode, and under torch.func.

A first gradient runs the backward op's kernel. Anything that differentiates further runs the same
formula through ATen, whose own derivatives then take over.
"""

from collections.abc import Callable
from typing import Any

import torch

from fused_act.backends import aten
from fused_act.internals import dynamo, pytorch
from fused_act.ops.family import LibraryOp, Redispatch
from fused_act.ops.plans import Arguments
from fused_act.ops.pointwise.calls import PointwiseCall, backward_call, forward_call
from fused_act.ops.pointwise.signature import Signature


def function_for(
    op: LibraryOp[Any], backward_op: LibraryOp[Any], current: Callable[[], Signature]
) -> type[pytorch.SingleLevelFunction]:
    """Returns the op's autograd Function. ``current`` gives its latest definition."""

    def forward(ctx: Any, below: Redispatch | None, options: Any, *tensors: Any) -> torch.Tensor:
        (output,) = below() if below else op.run(tensors, options)
        signature = current()
        # The row's scale is the last tensor, and the dispatcher drops trailing Nones.
        scaled = len(tensors) == len(signature.tensor_names) and tensors[-1] is not None
        first = output if signature.formula.needs_output(scaled=scaled) else tensors[0]
        saved = first, *tensors[1:]
        ctx.save_for_backward(*saved)
        ctx.options, ctx.signature = options, signature
        ctx.set_materialize_grads(False)
        if below:
            ctx.save_for_forward(*saved)
        return output

    @dynamo.hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needed, options = ctx.needs_input_grad[2:], ctx.options
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if not all(needed):
            absent = len(ctx.signature.tensor_names) - len(needed)
            options = {**options, "output_mask": [*needed, *[False] * absent]}
        tensors = grad, *ctx.saved_tensors
        if ctx.signature is current():
            gradients = iter(backward_op.overloads[0](*tensors, **options))
        else:  # the op was defined again, and this gradient is its earlier formula's
            gradients = iter(through_aten(backward_call(ctx.signature, tensors, options)))
        return None, None, *[next(gradients) if need else None for need in needed]

    def jvp(ctx: Any, _below: None, _options: None, *tangents: Any) -> torch.Tensor:
        # Forward mode is off in here, which would hide this work from an outer jvp.
        with pytorch.set_forward_grad_enabled(True):
            saved = [t if t is None else pytorch.without_tangent(t) for t in ctx.saved_tensors]
            given = [tangent for tangent, t in zip(tangents, saved) if t is not None]
            return _tangent(forward_call(ctx.signature, saved, ctx.options), given)

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": jvp}
    static: dict[str, Any] = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"fused_act_{current().formula.name}_", (pytorch.SingleLevelFunction,), static)


def through_aten(call: PointwiseCall) -> list[torch.Tensor]:
    """Computes the call's outputs in a way that can be differentiated again."""
    problem, inputs, gradient_of = call
    results = aten.evaluate(problem, inputs) if gradient_of else []
    if results and problem.math.variant.formula.arity == 1 and gradient_of[0] is inputs[0]:
        # As in ATen, a flat slope's derivative is zeros, which an optimizer tells from None.
        always = torch.ones((), dtype=torch.bool, device=problem.device)
        results[0] = torch.where(always, results[0], inputs[0])
    return call.rounded(results)


def _tangent(call: PointwiseCall, tangents: Arguments) -> torch.Tensor:
    """An elementwise Jacobian is diagonal, so an input's share is the backward of its tangent."""
    problem, operands = call.problem, call.problem.operands(call.inputs)
    parts = [
        part
        for tangent, role in zip(tangents, problem.input_roles)
        for part in (
            [None] * (1 + role.packed) if tangent is None else problem.parts(tangent, role)
        )
    ]
    shares = []
    for index, part in enumerate(parts):
        if part is not None:
            share = problem.backward(*(position == index for position in range(len(operands) + 1)))
            shares += aten.evaluate_operands(share, [*operands, part])
    return sum(shares[1:], shares[0]).to(problem.dtype, copy=True)
