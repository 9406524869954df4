"""Puts the C++ registry's kernels in front of a pointwise op's Python ones, and answers misses."""

import math
from functools import partial
from typing import Any

from fused_act.backends import registry
from fused_act.backends.problems import Tensors
from fused_act.backends.program import Argument, ByToken, ProgramWriter
from fused_act.integrations.registry.programs import ambient_backend, by_keyword, native_program
from fused_act.internals import dynamo, pytorch
from fused_act.ops import plans
from fused_act.ops.family import LibraryOp
from fused_act.ops.pointwise.autograd import through_aten
from fused_act.ops.pointwise.calls import backward_call
from fused_act.ops.pointwise.registration import PointwiseForward, PointwiseOp
from fused_act.ops.pointwise.signature import Signature
from fused_act.ops.pointwise.staging import kernel_for, staged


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
        ambient=ambient_backend(),
    )

    def redefine(anew: bool) -> None:
        signatures.append(op.signature)
        attached.redefine()
        module.forget_bucketed()  # whose programs may hold this formula
        if anew:
            attached.detach()

    op.on_redefinition.append(redefine)


@dynamo.hidden_from_dynamo
def _earlier_backward(
    signatures: list[Signature], keywords: list[str], number: int, arguments: list[Any]
) -> Tensors:
    return through_aten(backward_call(signatures[number], *by_keyword(keywords, arguments)))


@dynamo.hidden_from_dynamo
def _make_entry(
    op: PointwiseOp, keywords: list[str], arguments: list[Any], row_dims: int
) -> object:
    """Returns None for a call that needs more than its kernel's launches."""
    tensors, options = by_keyword(keywords, arguments)
    call = op.describe(tensors, options)
    problem, outputs = call.problem, call.allocate()
    if not outputs or not call.on_one_device:
        return None
    # The registry does not know that F.prelu's weight lies along dimension 1.
    if any(role.channel < row_dims - len(problem.shape) for role in problem.parameter_roles):
        return None
    kernel = kernel_for(call, outputs, options["backend"])
    if any(staged(call, outputs, kernel)) or not (recipe := kernel.recipe(call.inputs, outputs)):
        return None
    rows = math.prod(call.inputs[call.positions.index(0)].shape[:row_dims])
    names = [call.positions.index(position) for position in range(len(call.inputs))]
    writer, results = ProgramWriter(problem.device, rows, names), list[Argument]()
    for output, role in zip(outputs, problem.output_roles):
        buffer = writer.new(output.shape, output.dtype)._replace(strides=output.stride())
        if role.one_per in (None, "row"):  # Any other is a sum over the rows.
            shape, strides = buffer.shape[row_dims:], buffer.strides[row_dims:]
            row = buffer._replace(shape=(rows, *shape), strides=(math.prod(shape), *strides))
            results.append(ByToken(row))
        else:
            results.append(buffer)
    buffers = (each.operand if isinstance(each, ByToken) else each for each in results)
    writer.launch(recipe, dict(enumerate(buffers, len(names))))
    return native_program(writer.finish(results))
