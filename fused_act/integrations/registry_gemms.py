"""Puts the C++ registry's kernels in front of the GEMM ops' Python ones, and answers misses."""

from typing import Any

from fused_act.backends import registry, select
from fused_act.formula.variants import Formula
from fused_act.integrations.registry_kernels import entry_of
from fused_act.internals import pytorch
from fused_act.ops import autocast, plans
from fused_act.ops.encoding import DecodedActivation, op_of
from fused_act.ops.family import LibraryOp
from fused_act.ops.gemm import backward, gemm_ops
from fused_act.ops.gemm.gemm_ops import GemmOp
from fused_act.ops.gemm.linear_ops import LINEAR_ACT, MLP
from fused_act.ops.pointwise.registration import PointwiseForward

# In the order of `GemmKind` in csrc_registry/gemm.h.
_OPS = (
    *(LINEAR_ACT, MLP, gemm_ops.LINEAR_ACT_FOR_BACKWARD),
    *(gemm_ops.MLP_BACKWARD, gemm_ops.MLP_BACKWARD_SUMS, gemm_ops.PAIRED_MATMUL),
)
_OPTIONS = pytorch.keyword_names(LINEAR_ACT.overloads[0])
# Each formula that a new definition has replaced. The registry counts them too.
_replaced: list[Formula] = []


def connect(op: LibraryOp[Any]) -> None:
    if _module is None or not isinstance(op, PointwiseForward):
        return
    current = op.signature.formula

    def redefine(_anew: bool) -> None:
        nonlocal current
        _replaced.append(current)
        current = op.signature.formula
        _module.forget_gemms()

    op.on_redefinition.append(redefine)


@pytorch.hidden_from_dynamo
def _make_entry(
    kind: int, tensors: list[Any], values: list[Any], under_autocast: bool, checks_only: bool
) -> Any:
    """Returns True for matmuls and a pointwise op, and None for a call that is left to Python."""
    op: GemmOp = _OPS[kind]
    operands = op.operands(*tensors)
    options = dict(zip(pytorch.keyword_names(op.overloads[0]), values))
    try:
        call = op.describe(operands, options)
    except (TypeError, ValueError):  # Python raises it again, unless its caller has another way
        return None
    if op is MLP:
        call = LINEAR_ACT.describe(operands, options)
    elif under_autocast:
        x = call.first
        if autocast.widens(call.activation.variant, x.dtype, x.device.type):
            return None
    if checks_only:
        return True
    outputs = call.allocate()
    if (recipe := gemm_ops.fused_recipe(call, outputs, options["backend"])) is None:
        return True
    row_dims = [call.first.ndim - 1] * len(call.output_widths) + [None] * len(outputs)
    names = [*op.operands._fields[: len(tensors)], *call.output_names]
    return entry_of(recipe, names, outputs, row_dims)


@pytorch.hidden_from_dynamo
def _describe_activation(values: list[Any]) -> Any:
    """Its forward and backward op, their keywords, and whether it saves its output."""
    try:
        op, options = DecodedActivation.decode(dict(zip(_OPTIONS, values)))
        op._signature.check_options(options)
    except (TypeError, ValueError, LookupError):
        return None
    names = (each.overloads[0].name() for each in (op._registration, op._registration.backward))
    return *names, options, op._signature.formula.saves_output


@pytorch.hidden_from_dynamo
def _check_formula(redefinitions: int, values: list[Any]) -> None:
    """For a backward whose forward ran after that many redefinitions, and before another."""
    options = {**dict(zip(_OPTIONS, values)), "learnable": ()}
    now = op_of(options)._signature.formula
    earlier = (each for each in _replaced[redefinitions:] if each.name == now.name)
    backward.check_formula(now if now.built_in else next(earlier, now), options)


_module = registry.load().module
if _module is not None:
    _module.attach_gemms(
        [(op.overloads[0].name(), list(map(op.operands._fields.index, op.fields))) for op in _OPS],
        _make_entry,
        _describe_activation,
        _check_formula,
        capacity=plans.MAX_PLANS,
        saves_owner=not backward.NODES_OWN_THEMSELVES,
        ambient=_module.AmbientBackend(select.scope, select.VARIABLE, select.BACKEND_NAMES),
    )
