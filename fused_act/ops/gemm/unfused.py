"""Each fused product as plain products and an elementwise op, which every transform understands."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.gemm.operands import BACKWARD, BLOCK, KEEPING, LAYER, Block, Layer
from fused_act.ops.pointwise.calls import given


def _project(layer: Layer, learnable: Any, options: Mapping[str, Any]) -> list[Tensor]:
    preactivations = layer.preactivations()
    return [*preactivations, DecodedActivation.decode(options, learnable).forward(preactivations)]


def linear_act(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    return _project(Layer(*arguments[:LAYER]), arguments[LAYER:], options)[-1:]


def linear_act_for_backward(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    return _project(Layer(*arguments[:LAYER]), arguments[KEEPING:], options)


def first_layer(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    return _project(Block(*arguments[:BLOCK]).layer, arguments[BLOCK:], options)[-1:]


def mlp_backward(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    grad, w_out, *kept = given(*arguments[:BACKWARD])
    activation = DecodedActivation.decode(options, arguments[BACKWARD:])
    return activation.backward(grad @ w_out, kept, return_value=options.get("return_value", False))
