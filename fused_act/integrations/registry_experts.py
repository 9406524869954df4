"""Has the C++ registry launch the kernels for a few tokens through their experts."""

from functools import partial
from typing import Any

from fused_act.backends import grouping, registry, select
from fused_act.integrations.registry_kernels import by_keyword, entry_of
from fused_act.internals import pytorch
from fused_act.ops import plans
from fused_act.ops.experts import few_rows
from fused_act.ops.experts.expert_ops import GROUPED_MLP, MOE, ExpertsOp
from fused_act.ops.family import LibraryOp
from fused_act.ops.pointwise.registration import PointwiseForward

_attached: list[Any] = []


def connect(op: LibraryOp[Any]) -> None:
    module = registry.load().module
    if module is None:
        return
    if isinstance(op, PointwiseForward):
        op.on_redefinition.append(_forget)
    elif isinstance(op, ExpertsOp) and op in (MOE, GROUPED_MLP):
        ambient = module.AmbientBackend(select.scope, select.VARIABLE, select.BACKEND_NAMES)
        limits = {"capacity": plans.MAX_PLANS, "max_tokens": grouping.FEW_ROWS}
        name, make_entry = op.overloads[0].name(), partial(_make_entry, op)
        _attached.append(module.attach_experts(name, make_entry, **limits, ambient=ambient))


def _forget(_anew: bool) -> None:
    for attached in _attached:
        attached.redefine()


@pytorch.hidden_from_dynamo
def _make_entry(op: ExpertsOp, values: list[Any]) -> Any:
    """Returns None for a call that is left to Python."""
    arguments, options = by_keyword(pytorch.keyword_names(op.overloads[0]), values)
    call = op.describe(op.flatten(arguments), options)
    if call.presorted and call.operands.routing.is_cpu:  # Python checks the offsets' values
        return None
    recipe = few_rows.recipe_for(call, options["backend"])
    return recipe and entry_of(recipe, [*op.fields, "y"], call.allocate(), [None])
