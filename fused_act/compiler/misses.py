"""Explains each activation that follows a matmul, where the pass has not even a candidate."""

from collections.abc import Collection, Iterator

from torch.fx import Graph, Node

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.activation_graphs import Parts
from fused_act.compiler.own_calls import elementwise_op_of
from fused_act.compiler.projections import MATMULS
from fused_act.internals import dynamo
from fused_act.matching.nodes import ACTIVATIONS, is_cast, is_elementwise, name_of

_OTHER_MATMULS = ("bmm", "baddbmm", "tensordot", "inner", "scaled_mm", "_scaled_mm")
_MOST_STEPS = 12


def find_misses(graph: Graph, parts: Parts, seen: Collection[Node]) -> Iterator[tuple[Node, str]]:
    """The matmul and the reason. ``seen`` has the steps of the candidates."""
    for node in graph.nodes:
        if _is_activation(node) and node not in seen and (path := _path_from_matmul(node)):
            yield path[0], _reason(path, parts)


def _is_activation(node: Node) -> bool:
    return name_of(node) in ACTIVATIONS or elementwise_op_of(node) is not None


def _path_from_matmul(activation: Node) -> list[Node] | None:
    """The shortest one through views, casts and elementwise steps."""
    paths, visited = [[activation]], {activation}
    for path in paths:
        for node in (x for x in path[0].all_input_nodes if x not in visited):
            visited.add(node)
            if _is_matmul(node):
                return [node, *path]
            passes_on = is_elementwise(node) or is_cast(node) or dn.is_view(node)
            if (passes_on or dn.keeps_rows(node)) and len(path) < _MOST_STEPS:
                paths.append([node, *path])
    return None


def _is_matmul(node: Node) -> bool:
    """A custom op or an autograd.Function counts if it takes two matrices."""
    if name := name_of(node):
        return name in MATMULS or name in _OTHER_MATMULS
    matrices = [t for x in node.all_input_nodes for t in dn.tensors_in(x) if t.ndim > 1]
    return node.op == "call_function" and len(matrices) > 1


def _reason(path: list[Node], parts: Parts) -> str:
    matmul = path[0]
    for tensor in (t for x in matmul.all_input_nodes for t in dn.tensors_in(x)):
        if not dynamo.is_plain_fake(tensor):
            return f"its matmul takes a tensor that is not plain ({type(tensor).__name__})"
    if not name_of(matmul):
        return "its matmul is inside a custom op or an autograd.Function"
    if matmul not in parts:
        return f"its {name_of(matmul)} is not a known form of projection"
    for node in (x for x in path[:-1] if x not in parts):
        # An elementwise step is no obstacle, unless it brings in another matrix.
        others = (x for x in node.all_input_nodes if x not in path and dn.is_tensor(x))
        if not is_elementwise(node) or any(dn.example(x).ndim > 1 for x in others):
            return f"{node.name} comes between its matmul and its activation"
    return "its activation is not the same function of each row"
