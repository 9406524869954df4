"""Spells a formula in Inductor's loop body. All use of Inductor's internals is here."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.partitioners import pointwise_ops
from torch._inductor import decomposition
from torch._inductor.lowering import make_fallback, make_pointwise, register_lowering
from torch._inductor.virtualized import ops
from torch.fx import Node

from fused_act.backends import devices
from fused_act.formula.listing import constant, in_range
from fused_act.formula.lowering import Target, lower
from fused_act.formula.primitives import PRIMITIVES, primitive_name
from fused_act.ops.inductor import handover
from fused_act.ops.internals import OpOverload

# So that the partitioner treats it as it does ATen's: free to fuse, and cheap to compute again.
pointwise_ops().append(handover.pointwise.overloadpacket)


def add_decomposition(op: OpOverload, decompose: Callable[..., Any]) -> None:
    """Where ``decompose`` returns NotImplemented, the compiled code calls the op."""
    make_fallback(op, warn=False)
    decomposition.decompositions[op] = decompose
    decomposition.fast_random_decomps.cache_clear()  # a copy of the table, from an earlier graph


@register_lowering(handover.pointwise, type_promotion_kind=None)
def _pointwise(
    operands: Sequence[Any], formula: str, fast: bool, dtype: torch.dtype, like: int
) -> Any:
    graph, device = handover.graph_of(formula), operands[0].get_device()
    capability = devices.capability_of(device)
    if device.type == "cuda":  # the expansions suit a GPU; a CPU's vector library is as good
        lower(graph, Target.of(capability, "fast" if fast else "accurate", dtype))

    def body(*loaded: Any) -> Any:
        arguments = graph.find_nodes(op="placeholder")
        values = {node: ops.to_dtype(x, torch.float32) for node, x in zip(arguments, loaded)}
        *steps, output = graph.nodes
        for node in steps[len(arguments) :]:
            values[node] = _spell(node, values, capability)
        return ops.to_dtype(values[output.all_input_nodes[0]], dtype)

    return make_pointwise(body, override_return_dtype=dtype)(*operands)


def _spell(node: Node, values: dict[Node, Any], capability: int) -> Any:
    def operand(value: Any) -> Any:
        if isinstance(value, Node):
            return values[value]
        # Cast, because Triton makes a float64 of a literal outside float32's normal range.
        number = ops.constant(in_range(float(value), torch.float32), torch.float32)
        return ops.to_dtype(number, torch.float32)

    if node.target is constant:
        return operand(node.args[0])
    name, operands = primitive_name(node), [operand(argument) for argument in node.args]
    row = PRIMITIVES[name]
    if row.ptx and capability:
        assembly, constraints = row.assembly
        return ops.inline_asm_elementwise(*operands, asm=assembly, constraints=constraints)
    return getattr(ops, row.inductor or name)(*operands)
