"""Shorter forms of σ and of GELU's Φ, for built-in formulas whose results have 16 bits.

They are for a GEMM's epilogue, where each instruction per element costs about 1% at K = 768. They
keep the built-ins' accuracy promise, but a user's formula might cancel the digits that they drop.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fused_act.formula.expansions import LOG2_E, polynomial
from fused_act.formula.listing import constant, rewrite
from fused_act.formula.primitives import primitive_name

# Φ(−a)·exp(a² / 2) in powers of 1 / (a + 3.5) or of 1 / (a + 2.875), with that shift first. The
# error is under 0.03 ulp up to where GELU underflows, and less where its slope crosses zero.
_TAILS = {
    torch.bfloat16: (3.5, 0.00125689783, 0.341438558, 2.3977617, -3.75525131, 43.9815744),
    torch.float16: (
        *(2.875, 0.000611405127, 0.374092592, 1.55411657),
        *(-0.517580728, 21.1250622, -20.8559682),
    ),
}


def take(graph: Graph, dtype: torch.dtype, *, sigmoids: bool) -> None:
    """Rewrites the graph in place, from its end, so that a pattern is seen before its parts."""
    for node in reversed(list(graph.nodes)):
        if x := _argument_of_cdf(node):
            rewrite(node, _cdf, x, dtype)
        elif x := _argument_of_gaussian(node):
            rewrite(node, _gaussian, x)
        elif sigmoids and (value := _sigmoid_of_slope(node)):
            rewrite(node, lambda sigmoid: sigmoid - sigmoid * sigmoid, value)
        elif sigmoids and (x := _operand(node, "sigmoid")):
            rewrite(node, _sigmoid, x)
    graph.eliminate_dead_code()


def _sigmoid(x: Tensor) -> Tensor:
    return torch.reciprocal(1 + torch.exp2(x * -LOG2_E))


def _gaussian(x: Tensor) -> Tensor:
    scaled = x * math.sqrt(LOG2_E / 2)
    return torch.exp2(-(scaled * scaled))


def _cdf(x: Tensor, dtype: torch.dtype) -> Tensor:
    shift, *coefficients = _TAILS[dtype]
    tail = polynomial(coefficients, torch.reciprocal(torch.abs(x) + shift)) * _gaussian(x)
    return torch.where(x < 0, tail, 1 - tail)


def _argument_of_cdf(node: Node) -> Node | None:
    """The x of ½·erfc(−√½·x)."""
    return _scaled(_operand(_scaled(node, 0.5), "erfc"), -math.sqrt(0.5))


def _argument_of_gaussian(node: Node) -> Node | None:
    """The x of exp(−(−√½·x)²)."""
    square = _operand(_operand(node, "exp"), "neg")
    z = _operand(square, "mul")
    return _scaled(z, -math.sqrt(0.5)) if square and square.args == (z, z) else None


def _sigmoid_of_slope(node: Node) -> Node | None:
    """The σ(x) of σ(x)·σ(−x)."""
    value = _operand(node, "mul")
    x = _operand(value, "sigmoid")
    return value if x and x is _operand(_operand(node.args[1], "sigmoid"), "neg") else None


def _operand(node: Any, name: str) -> Node | None:
    """The first operand, if the node is that primitive."""
    return node.args[0] if node and primitive_name(node) == name else None


def _scaled(node: Any, factor: float) -> Node | None:
    """The other operand, if the node multiplies by that number."""
    pairs = (node.args, node.args[::-1]) if _operand(node, "mul") else ()
    return next((x for x, by in pairs if by.target is constant and by.args[0] == factor), None)
