"""Puts the C++ registry's kernels in front of a pointwise op's Python ones, and answers misses."""

from functools import partial
from typing import Any

from fused_act.backends import registry, select
from fused_act.backends.problems import Tensors
from fused_act.internals import pytorch
from fused_act.ops import plans
from fused_act.ops.family import LibraryOp
from fused_act.ops.pointwise.autograd import through_aten
from fused_act.ops.pointwise.calls import backward_call
from fused_act.ops.pointwise.registration import PointwiseForward, PointwiseOp
from fused_act.ops.pointwise.signature import Signature


def connect(op: LibraryOp[Any]) -> None:
    module = registry.load().module
    if module is None or not isinstance(op, PointwiseOp):
        return
    signatures, derivative = [op.signature], None  # the registry numbers them in the same way
    if isinstance(op, PointwiseForward):
        backward = op.backward.overloads[0]
        earlier = partial(_earlier_backward, signatures, pytorch.keyword_names(backward))
        derivative = backward.name(), op.signature.formula.saves_output, earlier
    attached = module.attach(
        op.overloads[0].name(),
        partial(_make_entry, op, pytorch.keyword_names(op.overloads[0])),
        derivative,
        capacity=plans.MAX_PLANS,
        learnable=len(op.signature.learnable),
        scope=select.scope,
        variable=select.VARIABLE,
        backend_names=select.BACKEND_NAMES,
    )

    def redefine(anew: bool) -> None:
        signatures.append(op.signature)
        attached.redefine()
        if anew:
            attached.detach()

    op.on_redefinition.append(redefine)


def _by_keyword(keywords: list[str], arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    return arguments[: -len(keywords)], dict(zip(keywords, arguments[-len(keywords) :]))


@pytorch.hidden_from_dynamo
def _earlier_backward(
    signatures: list[Signature], keywords: list[str], number: int, arguments: list[Any]
) -> Tensors:
    return through_aten(backward_call(signatures[number], *_by_keyword(keywords, arguments)))


@pytorch.hidden_from_dynamo
def _make_entry(op: PointwiseOp, keywords: list[str], arguments: list[Any], row_dims: int) -> Any:
    """Returns None for a call that is more than one launch of a kernel that the registry knows."""
    tensors, options = _by_keyword(keywords, arguments)
    call = op.describe(tensors, options)
    problem, outputs = call.problem, call.allocate()
    if not outputs or any(call.summed(outputs)) or not call.on_one_device:
        return None
    # The registry does not know that F.prelu's weight lies along dimension 1.
    if any(role.channel < row_dims - len(problem.shape) for role in problem.parameter_roles):
        return None
    describe = select.choose(options["backend"], problem).registry_entry
    return describe and describe(call.inputs, outputs, call.positions, row_dims)
