"""Puts the registry's kernels in front of an op's Python ones, and answers its misses."""

import functools
from collections.abc import Sequence
from typing import Any

from fused_act.backends import registry, select
from fused_act.backends.problems import Tensors
from fused_act.internals import pytorch
from fused_act.internals.pytorch import OpOverload
from fused_act.ops import plans
from fused_act.ops.pointwise import autograd
from fused_act.ops.pointwise.signature import Signature


class Attachment:
    """Does nothing if there is no registry."""

    def __init__(
        self,
        op: OpOverload,
        forward: plans.Executor,
        backward_op: OpOverload,
        backward: plans.Executor,
    ) -> None:
        self._forward, self._attached = forward, list[Any]()
        self._signatures = [forward.signature]  # the registry numbers them in the same way
        module = registry.load().module
        if module is None:
            return
        signature, backward_keywords = forward.signature, pytorch.keyword_names(backward_op)
        shared = {
            "capacity": plans.MAX_PLANS,
            "learnable": len(signature.learnable),
            "scope": select.scope,
            "variable": select.VARIABLE,
            "backend_names": select.BACKEND_NAMES,
        }
        earlier = functools.partial(_earlier_backward, self._signatures, backward_keywords)
        derivative = backward_op.name(), signature.formula.saves_output, earlier
        for each, executor, own in ((op, forward, derivative), (backward_op, backward, None)):
            make_entry = functools.partial(_make_entry, executor, pytorch.keyword_names(each))
            self._attached.append(module.attach(each.name(), make_entry, own, **shared))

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


@pytorch.hidden_from_dynamo
def _earlier_backward(
    signatures: Sequence[Signature], keywords: Sequence[str], number: int, arguments: list[Any]
) -> Tensors:
    return autograd.through_aten(signatures[number], *_by_keyword(keywords, arguments))


@pytorch.hidden_from_dynamo
def _make_entry(
    executor: plans.Executor, keywords: Sequence[str], arguments: list[Any], row_dims: int
) -> Any:
    tensors, options = _by_keyword(keywords, arguments)
    call = executor.describe(tensors, options)
    problem, outputs = call.problem, call.allocate()
    if not outputs or any(call.summed(outputs)) or not call.on_one_device:
        return None
    # The registry does not know that F.prelu's weight lies along dimension 1.
    if any(role.channel < row_dims - len(problem.shape) for role in problem.parameter_roles):
        return None
    describe = select.choose(options["backend"], problem).registry_entry
    return describe and describe(call.inputs, outputs, call.positions, row_dims)
