"""Prints a formula as a Triton function. It is the only generated code."""

import functools
import linecache
import math as python_math
import types
from typing import Any

from torch.fx import Node

from fused_act.formula.cache import digest
from fused_act.formula.listing import constant
from fused_act.formula.lowering import Target
from fused_act.formula.primitives import PRIMITIVES, primitive_name
from fused_act.formula.variants import Math

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
from fused_act.formula.periodic import tile_cos, tile_sin

@triton.jit
"""


def math_source(math: Math, target: Target) -> str:
    """Source of ``(operands, scalars) -> results``."""
    graph = math.lowered(target)
    arguments = graph.find_nodes(op="placeholder")
    tiles = len(arguments) - len(math.variant.scalar_names)

    def spell(value: Any) -> str:
        return value.name if isinstance(value, Node) else _number(value)

    def expression(node: Node) -> str:
        if node.op == "placeholder":
            index = arguments.index(node)
            return f"operands[{index}]" if index < tiles else f"scalars[{index - tiles}]"
        if node.target is constant:
            return spell(node.args[0])
        row = PRIMITIVES[primitive_name(node)]
        operands = [spell(argument) for argument in node.args]
        if fused := _sum_of_products(node):
            a, b = map(spell, fused.args)
            sign = " * -1.0" * (primitive_name(node) == "sub")
            return f"tl.fma({a}, {b}, {operands[1]}{sign})"
        if row.ptx and target.capability:
            instruction = ", ".join([*map(repr, row.assembly), f"[{', '.join(operands)}]"])
            return f"tl.inline_asm_elementwise({instruction}, tl.float32, True, 1)"
        assert row.triton
        return row.triton.format(*operands)

    *nodes, output = graph.nodes
    lines = [f"def {math.name}(operands, scalars):"]
    lines += [f"    {node.name} = {expression(node)}" for node in nodes]
    # A result may be a constant, or depend on scalars alone.
    results = "".join(f"tl.broadcast_to({r.name}, operands[0].shape), " for r in output.args[0])
    return _HEADER + "\n".join([*lines, f"    return ({results})\n"])


def _sum_of_products(node: Node) -> Node | None:
    """The product to fuse. The compiler's own choice varies with strides, and so would a bit."""
    products = [x for x in node.args if isinstance(x, Node) and primitive_name(x) == "mul"]
    return products[0] if primitive_name(node) in ("add", "sub") and len(products) == 2 else None


def _number(value: float) -> str:
    # Typed, because Triton makes a float64 of a literal outside float32's normal range.
    literal = repr(float(value)) if python_math.isfinite(value) else f'float("{value}")'
    return f"tl.full((), {literal}, tl.float32)"


@functools.cache
def math_function(math: Math, target: Target) -> Any:
    source = math_source(math, target)
    # Triton reads a function's source through `inspect`, which looks in linecache.
    filename = f"<{math.name} {digest(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module = types.ModuleType("fused_act_generated")
    exec(compile(source, filename, "exec"), module.__dict__)
    return getattr(module, math.name)
