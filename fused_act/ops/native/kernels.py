"""Puts the registry's kernels in front of an op's Python ones, and answers its misses."""

import functools
from collections.abc import Sequence
from typing import Any

from fused_act.backends import choice
from fused_act.backends.job import Tensors
from fused_act.ops import autograd, execution, internals
from fused_act.ops.internals import OpOverload
from fused_act.ops.native import library
from fused_act.ops.signature import Signature


class Attachment:
    """Does nothing if there is no registry."""

    def __init__(
        self,
        op: OpOverload,
        forward: execution.Executor,
        backward_op: OpOverload,
        backward: execution.Executor,
    ) -> None:
        self._forward, self._attached = forward, list[Any]()
        self._signatures = [forward.signature]  # the registry numbers them in the same way
        registry = library.load().module
        if registry is None:
            return
        signature, backward_keywords = forward.signature, internals.keyword_names(backward_op)
        shared = {
            "capacity": execution.MAX_PLANS,
            "learnable": len(signature.learnable),
            "scope": choice.scope,
            "variable": choice.VARIABLE,
            "backend_names": choice.BACKEND_NAMES,
        }
        earlier = functools.partial(_earlier_backward, self._signatures, backward_keywords)
        derivative = backward_op.name(), signature.formula.saves_output, earlier
        for each, executor, own in ((op, forward, derivative), (backward_op, backward, None)):
            make_entry = functools.partial(_make_entry, executor, internals.keyword_names(each))
            self._attached.append(registry.attach(each.name(), make_entry, own, **shared))

    def redefine(self) -> None:
        """Forgets the kernels of the op's last formula."""
        self._signatures.append(self._forward.signature)
        for attached in self._attached:
            attached.redefine()

    def detach(self) -> None:
        for attached in self._attached:
            attached.detach()


def _by_keyword(keywords: Sequence[str], arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    return arguments[: -len(keywords)], dict(zip(keywords, arguments[-len(keywords) :]))


@internals.hidden_from_dynamo
def _earlier_backward(
    signatures: Sequence[Signature], keywords: Sequence[str], number: int, arguments: list[Any]
) -> Tensors:
    return autograd.through_aten(signatures[number], *_by_keyword(keywords, arguments))


@internals.hidden_from_dynamo
def _make_entry(
    executor: execution.Executor, keywords: Sequence[str], arguments: list[Any], row_dims: int
) -> Any:
    tensors, options = _by_keyword(keywords, arguments)
    call = executor.describe(tensors, options)
    job, outputs = call.job, call.allocate()
    if not outputs or any(call.summed(outputs)) or not call.on_one_device:
        return None
    # The registry does not know that F.prelu's weight lies along dimension 1.
    if any(role.channel < row_dims - len(job.shape) for role in job.parameter_roles):
        return None
    if choice.kernel_backend(options["backend"], job) != "triton":
        return None
    from fused_act.backends.triton import entry

    return entry.describe(job, call.inputs, outputs, call.positions, row_dims)
