"""Puts the C++ registry's kernels in front of a pointwise op's Python ones, and answers misses."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from fused_act.backends import launches, registry, select
from fused_act.backends.problems import Tensors
from fused_act.internals import pytorch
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
        ambient=module.AmbientBackend(select.scope, select.VARIABLE, select.BACKEND_NAMES),
    )

    def redefine(anew: bool) -> None:
        signatures.append(op.signature)
        attached.redefine()
        if anew:
            attached.detach()

    op.on_redefinition.append(redefine)


def by_keyword(keywords: list[str], arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    return arguments[: -len(keywords)], dict(zip(keywords, arguments[-len(keywords) :]))


@pytorch.hidden_from_dynamo
def _earlier_backward(
    signatures: list[Signature], keywords: list[str], number: int, arguments: list[Any]
) -> Tensors:
    return through_aten(backward_call(signatures[number], *by_keyword(keywords, arguments)))


@pytorch.hidden_from_dynamo
def _make_entry(op: PointwiseOp, keywords: list[str], arguments: list[Any], row_dims: int) -> Any:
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
    names = [call.positions.index(position) for position in range(len(call.inputs))]
    names += range(len(names), len(names) + len(outputs))
    rows = [row_dims if role.one_per in (None, "row") else None for role in problem.output_roles]
    return entry_of(recipe, names, outputs, rows)


def entry_of(
    recipe: launches.Recipe,
    names: Sequence[Hashable],
    outputs: Tensors,
    row_dims: Sequence[int | None],
) -> Any:
    """The recipe as ``read_launch`` in csrc_registry/python.h takes it, or None if it cannot.

    ``names`` are those of the call's tensors and then of the outputs. ``row_dims`` says how many
    dimensions of each output are the call's rows, and is None for a sum over them.
    """
    steps = [step.native() for step in recipe.steps]
    if not all(steps):
        return None
    layouts = [
        (t.dtype, dims is not None, t.shape[dims:], t.stride()[dims:])
        for t, dims in zip(outputs, row_dims)
    ]
    scratch, places = list(recipe.scratch.values()), recipe.places(names)
    return layouts, scratch, list(zip(steps, places)), launches.Growing, launches.MAX_GRID_HEIGHT
