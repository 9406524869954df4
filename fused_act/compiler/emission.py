"""Writes the fused call of a region into Dynamo's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.experimental import symbolic_shapes
from torch.fx.proxy import GraphAppendingTracer

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.dynamo_nodes import EXAMPLE, constant, example
from fused_act.compiler.projections import LowRankTerm, Projected, Weight
from fused_act.compiler.regions import Region
from fused_act.internals import pytorch
from fused_act.matching import LeftAlone, first_line
from fused_act.matching.columns import LAYOUT_OF, WHOLE, Size
from fused_act.matching.nodes import first_operand, name_of
from fused_act.matching.recognition import Match
from fused_act.nn.fusion import mlp_of
from fused_act.ops.encoding import encode
from fused_act.ops.mlp.entry import call_op
from fused_act.ops.mlp.operands import Adapter, ExpertChoice, Projection

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class CallWriter(GraphAppendingTracer):
    """It only adds nodes. ``replace`` then lets them take over."""

    def __init__(self, graph: Graph, region: Region) -> None:
        super().__init__(graph)
        self._region, self._dtype = region, region.projections[0].dtype
        self._masks: dict[Node, Proxy] = {}
        self.new_nodes: list[Node] = []

    def write(self, match: Match) -> Node:
        """Returns the new result. If the op refuses its operands, the graph stays as it was."""
        old = self._region.result
        try:
            for projection in self._region.projections:
                self._draw_mask(projection)
            with self.graph.inserting_before(old):
                value = self._call(match)
                if not dn.same_shape(value.node, old):
                    value = value.reshape(self._shape_of(old))
        except (LeftAlone, RuntimeError, TypeError, ValueError, ArithmeticError) as error:
            for node in reversed(self.new_nodes):
                self.graph.erase_node(node)
            raise LeftAlone(first_line(error)) from None
        result: Node = value.node
        result.meta[EXAMPLE] = example(old)
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        """Gives each an example value, as Dynamo does."""
        node, old = self.graph.create_node(*args, **kwargs), self._region.result
        self.new_nodes.append(node)
        node.meta.update({key: old.meta[key] for key in _PROVENANCE if key in old.meta})
        values, options = map_arg((node.args, node.kwargs), example)
        with example(old).fake_mode, torch.no_grad(), pytorch.without_autocast():
            if isinstance(node.target, str):
                node.meta[EXAMPLE] = getattr(values[0], node.target)(*values[1:], **options)
            else:
                node.meta[EXAMPLE] = node.target(*values, **options)
        return node

    def _proxy(self, node: Node) -> Any:
        return Proxy(node, self)

    def _operand(self, node: Node, casts: bool = True) -> Any:
        tensor, proxy = example(node), self._proxy(node)
        if casts and tensor.dtype != self._dtype:
            return proxy.to(self._dtype)
        # The op may save a tensor that the code goes on to write. Inductor drops a needless copy.
        return proxy.clone() if pytorch.version_of(tensor) else proxy

    def _vector(self, node: Node, casts: bool = True) -> Any:
        vector = self._operand(node, casts)
        return vector.reshape(-1) if example(node).ndim > 1 else vector

    def _parameter(self, node: Node) -> Any:
        if not dn.is_variable(node):
            return self._vector(node, casts=False)
        dtype = torch.promote_types(self._dtype, torch.float32)
        return self._proxy(self._region.x).new_ones((), dtype=dtype) * self._proxy(node)

    def _weight(self, weight: Weight, casts: bool = True) -> Any:
        matrix = self._operand(weight.node, casts)
        return matrix.transpose(-2, -1) if weight.transposed else matrix

    def _size(self, node: Node, dim: int) -> Any:
        size = example(node).shape[dim]
        return size if isinstance(size, int) else self._proxy(node).size(dim)

    def _draw_mask(self, projection: Projected) -> None:
        """Draws it where the dropout was, so that the random numbers keep their order."""
        if not (dropout := projection.term and projection.term.dropout) or dropout in self._masks:
            return
        x, rate = self._region.x, constant(dn.dropout_rate(dropout))
        with self.graph.inserting_before(dropout):
            width = self._size(projection.weight.node, 0 if projection.weight.transposed else 1)
            # -1 would be ambiguous without any rows.
            shape = [*(self._size(x, dim) for dim in range(example(x).ndim - 1)), width]
            if projection is self._region.last:  # whose input no longer exists
                like = self._proxy(x).new_empty(shape, dtype=example(dropout).dtype)
            else:
                like = self._proxy(first_operand(dropout)).detach()
            mask: Any = torch.native_dropout(like, rate, True)[1]
            # For an empty input, ATen's mask has that input's dtype.
            self._masks[dropout] = mask.ne(0).reshape(shape)

    def _projection(self, projection: Projected) -> Projection[Any]:
        weight, term = self._weight(projection.weight), projection.term
        bias = projection.bias and self._vector(projection.bias)
        return Projection[Any](weight, bias, None if term is None else self._adapter(term))

    def _adapter(self, term: LowRankTerm) -> Adapter[Any]:
        a, b = (self._weight(factor, casts=False) for factor in (term.a, term.b))
        scale = 1 / (1 - constant(dn.dropout_rate(term.dropout))) if term.dropout else 1.0
        for factor, power in term.scale:
            if isinstance(factor, Node) and dn.is_variable(factor):
                b = b * self._proxy(factor) if power > 0 else b / self._proxy(factor)
            else:
                scale *= constant(factor) ** power
        return Adapter(a, b, scale, term.dropout and self._masks[term.dropout])

    def _call(self, match: Match) -> Any:
        region, parts = self._region, self._region.activation.inputs[:: -1 if match.swapped else 1]
        nodes = {key: x for key, x in match.options.items() if isinstance(x, Node)}
        options = match.options | {key: self._parameter(x) for key, x in nodes.items()}
        if parts[0].columns != WHOLE:
            layout, parts = LAYOUT_OF.get(tuple(part.columns for part in parts)), parts[:1]
            if layout is None or not match.op._signature.default_layout:
                raise LeftAlone("its gate and up are packed in a layout that its op does not take")
            options["layout"] = layout
        projections = [*(part.projection for part in parts), *filter(None, [region.last])]
        x, paired = self._operand(region.x), len(parts) == 2
        mlp = mlp_of(x, [*map(self._projection, projections)], paired)
        if offsets := projections[0].offsets:
            mlp.x = mlp.x.flatten(0, -2)
            mlp.routing = ExpertChoice(self._operand(offsets, False), None, True)
        (value,) = call_op(mlp, encode(match.op, options))
        if region.last is None:  # autocast may widen it, and the op may save it
            value = value.to(self._dtype, copy=pytorch.version_of(example(region.result)) > 0)
        return value

    def _shape_of(self, node: Node) -> list[Any]:
        """The node is about to go, so its dynamic sizes come from the graph's inputs."""
        sizes = [_size_input(self.graph, size) for size in example(node).shape]
        if sizes.count(None) > 1:
            raise LeftAlone("its result has a dynamic shape that its operands do not show")
        return [-1 if x is None else self._proxy(x) if isinstance(x, Node) else x for x in sizes]


def _size_input(graph: Graph, size: Size) -> Node | int | None:
    """The number, or the input of the graph, that a size is."""
    if not symbolic_shapes.free_symbols(size):
        return int(size)
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(value := example(node), torch.SymInt) and dn.equal(value, size):
            return node  # type: ignore[no-any-return]
    return None


def replace(graph: Graph, calls: Sequence[tuple[Region, Node]]) -> None:
    """Lets each new result take over from its region, and erases what is no longer used."""
    for region, result in calls:
        region.result.replace_all_uses_with(result)
    steps = {step for region, _ in calls for step in region.steps}
    for node in sorted(steps.union(*(region.bypassed for region, _ in calls)), reverse=True):
        if node in steps and dn.dropout_rate(node) is not None:  # or it might still draw
            node.replace_all_uses_with(first_operand(node))
        _release(graph, node)
        # A step that stays for its shape's sake is dead code to AOTAutograd.
        if not node.users:
            graph.erase_node(node)


def _release(graph: Graph, node: Node) -> None:
    """Drops the unused views of a step, and reads its sizes from the graph's inputs instead."""
    for user in list(node.users):
        if dn.is_view(user) or dn.keeps_rows(user) or name_of(user) in ("size", "shape"):
            _release(graph, user)
            known = isinstance(size := example(user), torch.SymInt) and _size_input(graph, size)
            if isinstance(known, Node):
                user.replace_all_uses_with(known)
            if not user.users:
                graph.erase_node(user)
