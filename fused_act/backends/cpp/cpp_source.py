"""Prints a formula as a C++ function of vectors. It is the only generated code."""

import ctypes
import math as python_math
from collections.abc import Sequence

import torch

from fused_act.formula.listing import interpret
from fused_act.formula.lowering import Target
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
    lines: list[str] = []
    negated: dict[str, str] = {}

    def assign(name: str, arguments: list[str]) -> str:
        variable, x = f"v{len(lines)}", arguments[0]
        if name == "neg":
            negated[variable] = x
        elif name == "abs":  # so that σ(x) and σ(−x) share their exponential
            arguments = [negated.get(x, x)]
        lines.append(f"  const auto {variable} = {name}({', '.join(arguments)});")
        return variable

    given = [f"operands[{i}]" for i in range(len(operands))]
    given += [f"scalars[{i}]" for i in range(len(math.variant.scalar_names))]
    found = interpret(math.lowered(TARGET), given, _number, assign)
    lines += [f"  results[{i}] = {each};" for i, each in enumerate(found)]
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
