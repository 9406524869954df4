"""``linear_act`` and ``mlp`` without the dispatcher, for eager calls that nothing else would see.

Between two of a model's MLPs, the host's caches lose our code. A call then costs by the amount of
code that it touches, and the dispatcher's way into Python alone costs what fusion saves.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fused_act.backends.choice import ambient_backend
from fused_act.ops import autocast, execution, internals
from fused_act.ops.activation import encode
from fused_act.ops.autograd import needs_gradient
from fused_act.ops.definition import Bound
from fused_act.ops.linear import autograd, calls
from fused_act.ops.linear import execution as products

_Plan = Callable[[Any], Tensor | None]

_DEVICE_TYPES = ("cpu", "cuda")
_ORDINARY = (Tensor, torch.nn.Parameter)
_plans = execution.Plans[_Plan]()


@internals.hidden_from_dynamo
def run(tensors: Any, bound: Bound | None, layout: str, recompute: bool = False) -> Tensor | None:
    """Takes the tensors of either op, in its schema's order. None leaves the call to the op."""
    if torch.compiler.is_dynamo_compiling() or bound is None or internals.ops_are_watched():
        return None
    signature = bound._op._signature
    if signature.learnable or tensors[0] is None:
        return None
    # The repr tells 0.0 from −0.0. A new definition has a new signature.
    key: list[Any] = [signature, repr(bound._options), layout, recompute, ambient_backend()]
    learns = torch.is_grad_enabled()
    try:
        for t in tensors:
            if t is None:
                key.append(None)
            elif (
                type(t) in _ORDINARY
                and (address := t.data_ptr())
                and not address % 16
                and t.is_contiguous()
                and not t.is_neg()
            ):
                key += t.shape, t.dtype, t.device, learns and t.requires_grad
            else:
                return None
    except RuntimeError:  # a sparse tensor has no address, and a nested one no shape
        return None
    if internals.autocast_active():
        return _under_autocast(tensors, bound, layout, recompute)
    plan = _plans.get(tuple(key))
    if plan is None:
        options = execution.settle({**encode(bound._op, bound._options), "layout": layout})
        plan = _plans.add(tuple(key), _plan(tensors, options, recompute))
    return plan(tensors)


def _under_autocast(tensors: Any, bound: Bound, layout: str, recompute: bool) -> Tensor | None:
    """Only an MLP, whose last product hides whether autocast widens the activation."""
    kind = tensors[0].device.type
    if len(tensors) == calls.BLOCK and kind in _DEVICE_TYPES and torch.is_autocast_enabled(kind):
        with internals.without_autocast():
            return run(autocast.cast_for_product(tensors, kind), bound, layout, recompute)
    return None


def _plan(tensors: Any, options: Mapping[str, Any], recompute: bool) -> _Plan:
    is_block = len(tensors) == calls.BLOCK
    executor = products.BLOCK if is_block else products.LAYER
    try:
        serves = executor.describe(tensors, options).x.device.type in _DEVICE_TYPES
    except (TypeError, ValueError):  # which the caller mends, or the op raises
        serves = False
    if not serves:
        return lambda tensors: None
    if needs_gradient(tensors):
        prepare = autograd.prepare_mlp if is_block else autograd.prepare_linear_act
        return prepare(tensors, {**options, "recompute": recompute}, planned=True)
    first, linear = executor.plan(tensors, options), torch.nn.functional.linear
    if is_block:
        return lambda tensors: linear(first(tensors)[0], tensors[2], tensors[4])
    return lambda tensors: first(tensors)[0]
