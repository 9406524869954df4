"""Each linear op as plain products and an elementwise op, which every transform understands."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_act.ops.linear.activation import Activation
from fused_act.ops.linear.calls import Block, Layer, given


def linear_act(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    return linear_act_for_backward(arguments, options)[-1:]


def linear_act_for_backward(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    preactivations = Layer(*arguments[:5]).preactivations()
    return [*preactivations, Activation.decode(options).forward(preactivations)]


def mlp(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    block = Block(*arguments)
    return [F.linear(*linear_act(block.layer, options), block.w_out, block.b_out)]


def mlp_backward(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    grad, w_out, *kept = given(*arguments)
    return_value = options.get("return_value", False)
    return Activation.decode(options).backward(grad @ w_out, kept, return_value=return_value)
