"""Reads the calls of our own ops that a projection beside them could join.

They come from ``fa.*``, from our layers, and from patched modules.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import Graph, Node

from fused_act.compiler.activation_graphs import ActivationGraph, NamedOp
from fused_act.compiler.columns import LAYOUT_OF, WHOLE, Part
from fused_act.compiler.dynamo_nodes import constant, example, is_float, is_number, same_shape
from fused_act.compiler.matmuls import Weight
from fused_act.compiler.projections import LowRankTerm, Projected
from fused_act.ops.definition import Op, find_op
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.mlp.operands import mlp_in
from fused_act.ops.mlp.whole import LINEAR_ACT, LINEAR_ACT_LEARNABLE, LORA_LINEAR_ACT
from fused_act.ops.pointwise.signature import SHARED_TENSORS

_Parts = Mapping[Node, tuple[Part, frozenset[Node]]]
_LINEAR_OPS = {op.overloads[0]: op for op in (LINEAR_ACT, LINEAR_ACT_LEARNABLE, LORA_LINEAR_ACT)}
_COLUMNS_OF = {layout: columns for columns, layout in LAYOUT_OF.items()}


def is_linear_op(node: Node) -> bool:
    return node.target in _LINEAR_OPS


def find_own_calls(graph: Graph, parts: _Parts) -> Iterator[ActivationGraph]:
    for node in graph.nodes:
        namespace, _, name = str(node.target).removesuffix(".default").partition(".")
        if namespace in ("fused_act", "fused_act_user") and is_float(node):
            if is_linear_op(node):
                found = _linear_call(node)
            else:
                found = _elementwise_call(node, namespace, name, parts)
            if found:
                yield found


def _elementwise_call(
    node: Node, namespace: str, name: str, parts: _Parts
) -> ActivationGraph | None:
    try:
        op = find_op(namespace, name)
    except LookupError:  # an op of another family
        return None
    operands: list[Any] = [x for x in node.args if x is not None]
    options = {key: value for key, value in node.kwargs.items() if value is not None}
    if not 0 < len(node.args) <= op._signature.formula.arity or set(options) & {*SHARED_TENSORS}:
        return None
    if not all(
        x in parts and same_shape(example(x).shape, example(operands[0]).shape) for x in operands
    ):
        return None
    steps = frozenset([node]).union(*(parts[x][1] for x in operands))
    return _described(node, op, options, [parts[x][0] for x in operands], steps)


def _linear_call(node: Node) -> ActivationGraph | None:
    family = _LINEAR_OPS[node.target]  # type: ignore[index]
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
        lora = each.lora
        assert each.weight is not None
        term = None
        if lora is not None:
            term = LowRankTerm(mlp.x, Weight(lora.a), Weight(lora.b), ((lora.scale, 1),))
        inputs.append(Part(Projected(node, mlp.x, Weight(each.weight), steps, each.bias, term)))
    op, own = DecodedActivation.decode(options, learnable)
    return _described(node, op, own, inputs, frozenset([node]))


def _described(
    node: Node, op: Op, options: dict[str, Any], inputs: list[Part], steps: frozenset[Node]
) -> ActivationGraph | None:
    layout: Any = options.pop("layout", op._signature.default_layout)
    if len(inputs) < op._signature.formula.arity:
        if inputs[0].columns != WHOLE:
            return None
        inputs = [inputs[0]._replace(columns=columns) for columns in _COLUMNS_OF[layout]]
    nodes = [value for value in options.values() if isinstance(value, Node)]
    tensors = tuple(filter(is_float, nodes))
    if not all(is_number(value) for value in nodes if value not in tensors):
        return None

    def identify() -> NamedOp:
        known = {key: x if x in tensors else constant(x) for key, x in options.items()}
        return NamedOp(op, known, op.__name__.lstrip("_"))

    return ActivationGraph(tuple(inputs), steps, node, tensors, identify)
