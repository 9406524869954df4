"""Reads the calls that are one of our ops already, and that a projection beside them could join.

They come from ``fa.*``, from our layers, and from patched modules. ``F.glu`` is one too.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from fused_act import activations
from fused_act.compiler.activation_graphs import ActivationGraph, Part, Parts
from fused_act.compiler.dynamo_nodes import constant, is_float, is_number, same_shape
from fused_act.compiler.projections import LowRankTerm, Projected, Weight
from fused_act.matching.columns import LAYOUT_OF, WHOLE
from fused_act.matching.nodes import arguments, first_operand, name_of
from fused_act.matching.recognition import Match
from fused_act.ops.definition import Op, find_op
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.mlp.operands import mlp_in
from fused_act.ops.mlp.whole import LINEAR_ACT, LINEAR_ACT_LEARNABLE, LORA_LINEAR_ACT
from fused_act.ops.pointwise.signature import SHARED_TENSORS

LINEAR_OPS = {op.overloads[0]: op for op in (LINEAR_ACT, LINEAR_ACT_LEARNABLE, LORA_LINEAR_ACT)}
_COLUMNS_OF = {layout: columns for columns, layout in LAYOUT_OF.items()}


def find_own_calls(graph: Graph, parts: Parts) -> Iterator[ActivationGraph]:
    for node in filter(is_float, graph.nodes):
        found, options = None, {key: x for key, x in node.kwargs.items() if x is not None}
        if node.target in LINEAR_OPS:
            found = _linear_call(node)
        elif name_of(node) == "glu" and arguments(node, "input", "dim").get("dim", -1) == -1:
            found = _elementwise_call(node, activations.glu, [first_operand(node)], {}, parts)
        elif op := elementwise_op_of(node):
            found = _elementwise_call(node, op, [*node.args], options, parts)
        if found:
            yield found


def elementwise_op_of(node: Node) -> Op | None:
    namespace, _, name = str(node.target).removesuffix(".default").partition(".")
    try:
        return find_op(namespace, name) if namespace in ("fused_act", "fused_act_user") else None
    except LookupError:  # an op of another family
        return None


def _elementwise_call(
    node: Node, op: Op, args: list[Any], options: dict[str, Any], parts: Parts
) -> ActivationGraph | None:
    if not 0 < len(args) <= op._signature.formula.arity or set(options) & {*SHARED_TENSORS}:
        return None
    operands = [x for x in args if x is not None]
    if not all(x in parts and same_shape(x, operands[0]) for x in operands):
        return None
    steps = frozenset([node]).union(*(parts[x][1] for x in operands))
    return _described(node, op, options, [parts[x][0] for x in operands], steps)


def _linear_call(node: Node) -> ActivationGraph | None:
    family = LINEAR_OPS[node.target]  # type: ignore[index]
    if set(node.kwargs) & {*family.schema_names, "learnable"}:
        return None
    tensors: Any = family.flatten(node.args)
    operands, learnable = family.named(tensors[: len(family.fields)]), tensors[len(family.fields) :]
    options: dict[str, Any] = dict(node.kwargs)
    scales = options.get("lora_scales") or [1.0] * 3
    if not all(map(is_number, scales)) or not all(map(is_float, operands.values())):
        return None
    mlp, steps, inputs = mlp_in(operands, scales), frozenset([node]), []
    for each in mlp.firsts:
        assert each.weight is not None
        lora, term = each.lora, None
        if lora is not None:
            term = LowRankTerm(mlp.x, Weight(lora.a), Weight(lora.b), ((lora.scale, 1),))
        inputs.append(Part(Projected(node, mlp.x, Weight(each.weight), steps, each.bias, term)))
    return _described(node, *DecodedActivation.decode(options, learnable), inputs, steps)


def _described(
    node: Node, op: Op, options: dict[str, Any], inputs: list[Part], steps: frozenset[Node]
) -> ActivationGraph | None:
    layout = options.pop("layout", op._signature.default_layout)
    if len(inputs) < op._signature.formula.arity:
        if inputs[0].columns != WHOLE:
            return None
        inputs = [Part(inputs[0].projection, columns) for columns in _COLUMNS_OF[layout]]
    nodes = [value for value in options.values() if isinstance(value, Node)]
    tensors = tuple(filter(is_float, nodes))
    if not all(is_number(value) for value in nodes if value not in tensors):
        return None

    def identify() -> Match:
        known = {key: x if x in tensors else constant(x) for key, x in options.items()}
        return Match(op, known, op.__name__.lstrip("_"))

    return ActivationGraph(tuple(inputs), steps, node, tensors, identify)
