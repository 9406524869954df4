"""An activation between a model's projections, fused with as many of them as is safe."""

from typing import Any

from torch import Tensor, nn

from fused_act.backends.job import Tensors
from fused_act.linear import linear_act, mlp
from fused_act.ops.definition import Bound
from fused_act.ops.internals import is_untouched
from fused_act.ops.linear import eager

# The depths of fusion: the activation alone, with the first projection, and with both.
ALONE, FIRST, BOTH = range(3)


def depth_of(firsts: list[Any], last: Any) -> int:
    """Reading any other layer's weight would bypass LoRA, quantisation, offloading or a hook."""
    for layer in firsts:
        if type(layer) is not nn.Linear or not is_untouched(layer):
            return ALONE
    if not firsts or firsts[0].out_features != firsts[-1].out_features:  # a gate may broadcast
        return ALONE
    return BOTH if type(last) is nn.Linear and is_untouched(last) else FIRST


def with_products(
    x: Tensor,
    firsts: list[Any],
    last: Any,
    depth: int,
    bound: Bound | None,
    layout: str,
    recompute: bool,
) -> Tensor:
    """``last(bound(*firsts(x)))``, where ``last`` may be None. Only ``BOTH`` can recompute."""
    weight, bias = firsts[0].weight, firsts[0].bias
    w_up, b_up = (firsts[1].weight, firsts[1].bias) if len(firsts) == 2 else (None, None)
    if depth == BOTH:
        w_out, b_out = last.weight, last.bias
        value = eager.run((x, weight, w_out, bias, b_out, w_up, b_up), bound, layout, recompute)
    else:
        value = eager.run((x, weight, bias, w_up, b_up), bound, layout)
    if value is None:  # the functions take whatever a layer may hold
        if w_up is not None:
            weight, bias = (weight, w_up), (bias, b_up)
        options: dict[str, Any] = {"activation": bound, "layout": layout}
        if depth == BOTH:
            return mlp(x, weight, w_out, bias, b_out, recompute=recompute, **options)
        value = linear_act(x, weight, bias, **options)
    return value if depth == BOTH or last is None else last(value)


def one_by_one(
    inputs: Tensors, firsts: list[Any], last: Any, function: Any, up_comes_first: bool = False
) -> Tensor:
    """Without ``firsts``, the inputs are projected already. A ``function`` of None is the identity.

    The model's own order decides what its hooks see, and what LoRA's dropout draws.
    """
    if firsts:
        order = -1 if up_comes_first else 1
        inputs = [layer(inputs[0]) for layer in firsts[::order]][::order]
    value = inputs[0] if function is None else function(*inputs)
    return value if last is None else last(value)
