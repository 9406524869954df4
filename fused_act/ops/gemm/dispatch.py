"""The one way from ``fa.linear_act``, ``fa.mlp``, a layer or a patched module to the GEMM ops.

An eager call that nothing else would see finds its plan without PyTorch's dispatcher. Between two
of a model's MLPs, the host's caches lose our code, so a call costs by the amount of code that it
touches. The dispatcher's way into Python alone costs what fusion saves.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_act.backends import registry
from fused_act.backends.select import ambient_backend
from fused_act.internals import pytorch
from fused_act.ops import autocast
from fused_act.ops.checkpoints import recomputed
from fused_act.ops.checks import ORDINARY, is_wrapper, needs_gradient
from fused_act.ops.definition import Bound
from fused_act.ops.gemm import backward
from fused_act.ops.gemm.linear_ops import LINEAR_ACT, MLP
from fused_act.ops.gemm.operands import MlpOperands
from fused_act.ops.names import keywords
from fused_act.ops.plans import Plan, PlanCache, settle

_plans = PlanCache[Plan]()


def fingerprint_in_python(tensors: tuple[Any, ...]) -> Hashable:
    """All that a plan depends on. None if a tensor is unusual, or something watches the ops."""
    if pytorch.ops_are_watched():
        return None
    facts: list[Any] = []
    records = torch.is_grad_enabled()
    try:
        for t in tensors:
            if t is None:
                facts.append(None)
            elif (
                type(t) in ORDINARY
                and (t.is_cuda or t.is_cpu)
                and (address := t.data_ptr())
                and not t.is_neg()
            ):
                layout = t.shape, t.stride(), not address % 16
                facts += layout, t.dtype, t.device, records and t.requires_grad
            else:
                return None
    except RuntimeError:  # a sparse tensor has no address, and a nested one no shape
        return None
    return tuple(facts)


_registry = registry.load().module
fingerprint = _registry.fingerprint if _registry else fingerprint_in_python


@pytorch.hidden_from_dynamo
def run_fused(
    operands: MlpOperands,
    bound: Bound,
    layout: str,
    recompute: bool,
    accepts: Callable[[MlpOperands], bool] | None = None,
) -> Any:
    """Runs ``mlp``, or ``linear_act`` if there is no w_out.

    It returns None for operands that ``accepts`` refuses. Those that have a plan have passed the
    op's own checks, and so a repeated call is spared that test.
    """
    signature, key = bound._op._signature, None
    eager = not is_dynamo_compiling() and not signature.learnable
    if eager and (facts := fingerprint(operands)) is not None:
        # The repr tells 0.0 from −0.0. A new definition has a new signature.
        own = repr(bound._options) if bound._options else ""
        key = facts, signature, own, layout, recompute, ambient_backend()
        if plan := _plans.get(key):
            return plan(operands)[0]
    elif eager and _only_autocast_watches(operands):
        cast = MlpOperands(*autocast.cast_for_matmul(operands, operands.x.device.type))
        with pytorch.without_autocast():
            return run_fused(cast, bound, layout, recompute, accepts)
    if accepts is not None and not accepts(operands):
        return None
    if key is not None:
        return _plans.add(key, _plan(operands, bound, layout, recompute))(operands)[0]
    if any(map(is_wrapper, operands)):
        return run_unfused(operands, bound, layout, recompute)
    options = keywords(bound, layout)
    if operands.w_out is None:
        return LINEAR_ACT(operands, **options)
    return MLP(operands, **options, recompute=recompute)


def run_unfused(
    operands: MlpOperands, bound: Bound | None, layout: str, recompute: bool = False
) -> Tensor:
    """Calls F.linear itself, for a tensor subclass, an override or a mode that must see it."""
    gated = bound and bound._op._signature.default_layout
    packed: dict[str, Any] = {"layout": layout} if gated else {}

    def unfused(x: Tensor) -> Tensor:
        inputs = [F.linear(x, *pair) for pair in operands.projections]
        value = inputs[0] if bound is None else bound(*inputs, **packed)
        return value if operands.w_out is None else F.linear(value, operands.w_out, operands.b_out)

    return recomputed(unfused, operands.x) if recompute else unfused(operands.x)


def _only_autocast_watches(operands: MlpOperands) -> bool:
    """This holds only for an MLP, whose last matmul hides whether autocast widens the value."""
    x = operands.x
    if operands.w_out is None or type(x) not in ORDINARY or not (x.is_cuda or x.is_cpu):
        return False
    if not torch.is_autocast_enabled(x.device.type):
        return False
    with pytorch.without_autocast():
        return fingerprint(operands) is not None


def _plan(operands: MlpOperands, bound: Bound, layout: str, recompute: bool) -> Plan:
    op = LINEAR_ACT if operands.w_out is None else MLP
    options = settle({**keywords(bound, layout), "recompute": recompute})
    if not needs_gradient(operands):
        return op.make_plan(operands, options)
    op.describe(operands, options)
    return backward.recorder(LINEAR_ACT, operands, options, planned=True)
