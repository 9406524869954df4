"""Derivatives of every order, in reverse and forward mode, and under torch.func.

A first gradient runs the backward op's kernel. Anything that differentiates further runs the same
formula through ATen, whose own derivatives then take over.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fused_act.backends import aten
from fused_act.backends.problems import Tensors
from fused_act.internals import pytorch
from fused_act.internals.pytorch import KeySet, OpOverload
from fused_act.ops.plans import Executor, settle, settle_and_guard
from fused_act.ops.pointwise.calls import Arguments, Call, backward_call, forward_call, sum_like
from fused_act.ops.pointwise.signature import Signature


def forward_kernel(
    op: OpOverload, backward_op: OpOverload, executor: Executor
) -> Callable[..., torch.Tensor]:
    """The forward op's kernel for the Autograd key."""

    def forward(
        ctx: Any, below: Callable[[], torch.Tensor] | None, options: Any, *arguments: Any
    ) -> torch.Tensor:
        output = below() if below else executor.run(arguments, options)[0]
        signature = executor.signature
        # The row's scale is the last tensor, and the dispatcher drops trailing Nones.
        scaled = len(arguments) == len(signature.tensor_names) and arguments[-1] is not None
        kept = output if signature.formula.needs_output(scaled=scaled) else arguments[0]
        saved = kept, *arguments[1:]
        ctx.save_for_backward(*saved)
        ctx.options, ctx.signature = options, signature
        ctx.set_materialize_grads(False)
        if below:
            ctx.save_for_forward(*saved)
        return output

    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needed, options = ctx.needs_input_grad[2:], ctx.options
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if not all(needed):
            absent = len(ctx.signature.tensor_names) - len(needed)
            options = {**options, "output_mask": [*needed, *[False] * absent]}
        if ctx.signature is executor.signature:
            gradients = iter(backward_op(grad, *ctx.saved_tensors, **options))
        else:  # the op was defined again, and this gradient is its earlier formula's
            gradients = iter(through_aten(ctx.signature, (grad, *ctx.saved_tensors), options))
        return None, None, *[next(gradients) if need else None for need in needed]

    def jvp(ctx: Any, _below: None, _options: None, *tangents: Any) -> torch.Tensor:
        # Forward mode is off in here, which would hide this work from an outer jvp.
        with pytorch.set_forward_grad_enabled(True):
            saved = [t if t is None else pytorch.without_tangent(t) for t in ctx.saved_tensors]
            given = [tangent for tangent, t in zip(tangents, saved) if t is not None]
            return _tangent(forward_call(ctx.signature, saved, ctx.options), given)

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": jvp}
    static: dict[str, Any] = {key: staticmethod(method) for key, method in methods.items()}
    name = f"fused_act_{executor.signature.formula.name}_"
    function: Any = type(name, (pytorch.SingleLevelFunction,), static)

    @pytorch.hidden_from_dynamo
    def kernel(keyset: KeySet, /, *arguments: Any, **options: Any) -> Any:
        # The back end is settled here: the backward may run on another thread, or after a block.
        if pytorch.is_plain(keyset) and not pytorch.has_tangent(arguments):
            settle(options)
            # Skips the dispatcher's second trip into Python: small calls are bound by the host.
            if needs_gradient(arguments):
                return function.apply(None, options, *arguments)
            return executor.run(arguments, options)[0]

        settle_and_guard(options)
        pytorch.notice_compiled_forward_mode()
        reverse_mode, forward_mode = torch.is_grad_enabled(), pytorch.forward_grad_enabled()

        def below() -> Any:
            # A Function switches both modes off, but a transform's lower levels need them.
            with (
                torch.set_grad_enabled(reverse_mode),
                pytorch.set_forward_grad_enabled(forward_mode),
            ):
                return pytorch.below_autograd(op, keyset, *arguments, **options)

        with pytorch.allow_single_level_function():
            return function.apply(below, options, *arguments)

    return kernel


def backward_kernel(op: OpOverload, executor: Executor) -> Callable[..., Tensors]:
    """The backward op's kernel for the Autograd key."""

    @pytorch.hidden_from_dynamo
    def kernel(keyset: KeySet, /, *arguments: Any, **options: Any) -> Any:
        if (
            needs_gradient(arguments)
            or pytorch.transforms_active()
            or pytorch.has_tangent(arguments)
        ):
            return through_aten(executor.signature, arguments, options)
        if pytorch.is_plain(keyset):
            return executor.run(arguments, settle(options))
        return pytorch.below_autograd(op, keyset, *arguments, **options)

    return kernel


def through_aten(signature: Signature, arguments: Arguments, options: Mapping[str, Any]) -> Tensors:
    """What the backward op returns, in a way that can be differentiated again."""
    problem, inputs, gradient_of = backward_call(signature, arguments, options)
    results = aten.evaluate(problem, inputs) if gradient_of else []
    if results and problem.math.variant.formula.arity == 1 and gradient_of[0] is inputs[0]:
        # As in ATen, a flat slope's derivative is zeros, which an optimizer tells from None.
        always = torch.ones((), dtype=torch.bool, device=problem.device)
        results[0] = torch.where(always, results[0], inputs[0])
    # Copied, because a result can be an input itself, and an op's outputs must be new tensors.
    return [
        result.to(problem.dtype, copy=True)
        if source is None
        else sum_like(result, source, role).to(source.device, source.dtype, copy=True)
        for result, source, role in zip(results, gradient_of, problem.output_roles)
    ]


def needs_gradient(arguments: Arguments) -> bool:
    if torch.is_grad_enabled():
        for tensor in arguments:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _tangent(call: Call, tangents: Arguments) -> torch.Tensor:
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
