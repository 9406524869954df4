"""``linear_act`` and ``mlp`` without the dispatcher, for eager calls that nothing else would see.

Between two of a model's MLPs, the host's caches lose our code. A call then costs by the amount of
code that it touches, and the dispatcher's way into Python alone costs what fusion saves.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_act.backends import registry
from fused_act.backends.select import ambient_backend
from fused_act.internals import pytorch
from fused_act.ops import autocast, plans
from fused_act.ops.definition import Bound
from fused_act.ops.encoding import encode
from fused_act.ops.gemm import backward, operands
from fused_act.ops.gemm import execution as products
from fused_act.ops.pointwise.autograd import needs_gradient
from fused_act.ops.pointwise.calls import ORDINARY

_Plan = Callable[[Any], Tensor | None]

_DEVICE_TYPES = ("cpu", "cuda")
_plans = plans.Plans[_Plan]()


def fingerprint_in_python(tensors: tuple[Any, ...]) -> Hashable:
    """All that a plan depends on. None unless they are ordinary, contiguous, and unwatched."""
    if pytorch.ops_are_watched():
        return None
    facts: list[Any] = []
    learns = torch.is_grad_enabled()
    try:
        for t in tensors:
            if t is None:
                facts.append(None)
            elif (
                type(t) in ORDINARY
                and (address := t.data_ptr())
                and not address % 16
                and t.is_contiguous()
                and not t.is_neg()
            ):
                facts += t.shape, t.dtype, t.device, learns and t.requires_grad
            else:
                return None
    except RuntimeError:  # a sparse tensor has no address, and a nested one no shape
        return None
    return tuple(facts)


_registry = registry.load().module
fingerprint = _registry.fingerprint if _registry else fingerprint_in_python


@pytorch.hidden_from_dynamo
def run(tensors: Any, bound: Bound | None, layout: str, recompute: bool = False) -> Tensor | None:
    """Takes either op's tensors, as a tuple in its schema's order. None leaves it to the op."""
    if is_dynamo_compiling() or bound is None:
        return None
    signature = bound._op._signature
    if signature.learnable:
        return None
    if (facts := fingerprint(tensors)) is None:
        return _under_autocast(tensors, bound, layout, recompute)
    # The repr tells 0.0 from −0.0. A new definition has a new signature.
    own = repr(bound._options) if bound._options else ""
    key = facts, signature, own, layout, recompute, ambient_backend()
    if (plan := _plans.get(key)) is None:
        options = plans.settle({**encode(bound._op, bound._options), "layout": layout})
        plan = _plans.add(key, _plan(tensors, options, recompute))
    return plan(tensors)


def _under_autocast(tensors: Any, bound: Bound, layout: str, recompute: bool) -> Tensor | None:
    """Only an MLP, whose last product hides whether autocast widens the activation."""
    if len(tensors) != operands.BLOCK or type(tensors[0]) not in ORDINARY:
        return None
    kind = tensors[0].device.type
    if kind not in _DEVICE_TYPES or not torch.is_autocast_enabled(kind):
        return None
    with pytorch.without_autocast():
        if fingerprint(tensors) is None:
            return None
    tensors = tuple(autocast.cast_for_product(tensors, kind))
    with pytorch.without_autocast():
        return run(tensors, bound, layout, recompute)


def _plan(tensors: Any, options: Mapping[str, Any], recompute: bool) -> _Plan:
    is_block = len(tensors) == operands.BLOCK
    executor = products.BLOCK if is_block else products.LAYER
    try:
        serves = (
            tensors[0] is not None
            and executor.describe(tensors, options).x.device.type in _DEVICE_TYPES
        )
    except (TypeError, ValueError):  # which the caller mends, or the op raises
        serves = False
    if not serves:
        return lambda tensors: None
    if needs_gradient(tensors):
        prepare = backward.prepare_mlp if is_block else backward.prepare_linear_act
        return prepare(tensors, {**options, "recompute": recompute}, planned=True)
    first, linear = executor.plan(tensors, options), pytorch.aten_linear
    if is_block:
        return lambda tensors: linear(first(tensors)[0], tensors[2], tensors[4])
    return lambda tensors: first(tensors)[0]
