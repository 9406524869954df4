"""The one way from ``fa.linear_act``, ``fa.mlp``, a layer or a patched module to the GEMM ops.

An eager call that nothing else would see finds its plan without PyTorch's dispatcher. Between two
of a model's MLPs, the host's caches lose our code, so a call costs by the amount of code that it
touches. The dispatcher's way into Python alone costs what fusion saves.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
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
from fused_act.ops.plans import Options, Plan, PlanCache, settle

# Returns the result, or None for a call that must take the dispatcher's way.
_EagerFunction = Callable[[MlpOperands], Tensor | None]

_functions = PlanCache[_EagerFunction]()
_plans = PlanCache[Plan]()


@pytorch.only_inlined_by_dynamo
def run_fused(
    operands: MlpOperands,
    bound: Bound,
    layout: str,
    recompute: bool,
    accepts: Callable[[MlpOperands], bool] | None = None,
) -> Any:
    """Runs ``mlp``, or ``linear_act`` if there is no w_out.

    It returns None for operands that ``accepts`` refuses. Those that an eager function takes have
    passed the op's own checks, and are spared that test.
    """
    signature = bound._op._signature
    if not is_dynamo_compiling() and not signature.learnable:
        # The repr tells 0.0 from −0.0. A new definition has a new signature.
        own = repr(bound._options) if bound._options else ""
        key = signature, own, layout, recompute, ambient_backend()
        if (function := _functions.get(key)) is None:
            options = settle({**keywords(bound, layout), "recompute": recompute})
            function = _functions.add(key, _eager_function(key, options))
        if (value := function(operands)) is not None:
            return value
    if accepts is not None and not accepts(operands):
        return None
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

    def unfused(x: Tensor) -> Tensor:
        value = activate([F.linear(x, *pair) for pair in operands.projections], bound, layout)
        return value if operands.w_out is None else F.linear(value, operands.w_out, operands.b_out)

    return recomputed(unfused, operands.x) if recompute else unfused(operands.x)


def activate(inputs: Sequence[Tensor], bound: Bound | None, layout: str) -> Tensor:
    """The elementwise op alone. Only a gated one takes a layout."""
    if bound is None:
        return inputs[0]
    packed: dict[str, Any] = {"layout": layout} if bound._op._signature.default_layout else {}
    return bound(*inputs, **packed)


def _eager_function(key: Hashable, options: Options) -> _EagerFunction:
    if module := registry.load().module:
        native: _EagerFunction = module.eager_function(options)
        return native
    return functools.partial(_in_python, key, options)


def _in_python(key: Hashable, options: Options, operands: MlpOperands) -> Tensor | None:
    if (facts := _fingerprint(operands)) is None:
        if not _only_autocast_watches(operands):
            return None
        cast = MlpOperands(*autocast.cast_for_matmul(operands, operands.x.device.type))
        with pytorch.without_autocast():
            return _in_python(key, options, cast)
    if (plan := _plans.get((key, facts))) is None:
        op = LINEAR_ACT if operands.w_out is None else MLP
        try:
            op.describe(operands, options)
        except (TypeError, ValueError):  # the op raises it again, unless its caller has another way
            return None
        if needs_gradient(operands):
            plan = backward.recorder(LINEAR_ACT, operands, options, planned=True)
        else:
            plan = op.make_plan(operands, options)
        _plans.add((key, facts), plan)
    return plan(operands)[0]


def _fingerprint(tensors: tuple[Any, ...]) -> Hashable:
    """All that a plan depends on. None if a tensor is unusual, or something watches the ops."""
    if pytorch.ops_are_watched() or tensors[0] is None:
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


def _only_autocast_watches(operands: MlpOperands) -> bool:
    """This holds only for an MLP, whose last matmul hides whether autocast widens the value."""
    x = operands.x
    if operands.w_out is None or type(x) not in ORDINARY or not (x.is_cuda or x.is_cpu):
        return False
    if not torch.is_autocast_enabled(x.device.type):
        return False
    with pytorch.without_autocast():
        return _fingerprint(operands) is not None
