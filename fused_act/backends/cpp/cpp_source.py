"""Prints a formula as a C++ function of vectors. It is the only generated code."""

import ctypes
import math as python_math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fused_act.formula.listing import constant
from fused_act.formula.lowering import Target
from fused_act.formula.primitives import primitive_name
from fused_act.formula.variants import Math

# In the order of `Dtype` in traversal.cpp.
DTYPES = {
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float32",
    torch.float64: "Float64",
}
TARGET = Target(capability=0, on_cpu=True)
_TEMPLATE = """\
#include "kernel.h"

namespace fused_act {{

static INLINE void math(const Floats* operands, const Floats* scalars, Floats* results) {{
{body}
}}

extern "C" void {name}(const Stream* streams, const float* scalars, int64 vectors) {{
  map<math, {scalars}>(List<{operands}>{{}}, List<{results}>{{}}, streams, scalars, vectors);
}}

}}
"""


def kernel_source(
    math: Math, operands: Sequence[torch.dtype], results: Sequence[torch.dtype]
) -> str:
    """The source of a ``Kernel`` of vectors.h, whose name is the math's."""
    *nodes, output = math.lowered(TARGET).nodes
    numbers = {node: number for number, node in enumerate(nodes)}

    def spell(value: Any) -> str:
        return f"v{numbers[value]}" if isinstance(value, Node) else _number(value)

    def expression(node: Node) -> str:
        if node.op == "placeholder":
            index = numbers[node] - len(operands)
            return f"scalars[{index}]" if index >= 0 else f"operands[{numbers[node]}]"
        if node.target is constant:
            return spell(node.args[0])
        name, arguments = primitive_name(node), list[Any](node.args)
        # So that σ(x) and σ(−x) share their exponential.
        if name == "abs" and primitive_name(arguments[0]) == "neg":
            arguments = list(arguments[0].args)
        return f"{name}({', '.join(map(spell, arguments))})"

    lines = [f"  const auto {spell(node)} = {expression(node)};" for node in nodes]
    lines += [f"  results[{i}] = {spell(node)};" for i, node in enumerate(output.args[0])]
    return _TEMPLATE.format(
        name=math.name,
        body="\n".join(lines),
        scalars=len(math.variant.scalar_names),
        operands=", ".join(DTYPES[dtype] for dtype in operands),
        results=", ".join(DTYPES[dtype] for dtype in results),
    )


def _number(value: float) -> str:
    value = as_float32(value)
    if python_math.isfinite(value):
        return f"splat({value.hex()}f)"
    return "splat(kNaN)" if value != value else f"splat({'-' * (value < 0)}kInfinity)"


def as_float32(value: float) -> float:
    """A number that is too large becomes infinite."""
    return ctypes.c_float(value).value
