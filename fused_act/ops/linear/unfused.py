"""Each fused product as plain products and an elementwise op, which every transform understands."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fused_act.ops.activation import Activation
from fused_act.ops.calls import given
from fused_act.ops.linear.calls import Block, Layer


def linear_act(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    return linear_act_for_backward(arguments, options)[-1:]


def linear_act_for_backward(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    preactivations = Layer(*arguments[:5]).preactivations()
    return [*preactivations, Activation.decode(options).forward(preactivations)]


def first_layer(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    return linear_act(Block(*arguments).layer, options)


def mlp_backward(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    grad, w_out, *kept = given(*arguments)
    return_value = options.get("return_value", False)
    return Activation.decode(options).backward(grad @ w_out, kept, return_value=return_value)
