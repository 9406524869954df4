"""Writes the fused call of a region into Dynamo's graph."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.experimental import symbolic_shapes
from torch.fx.proxy import GraphAppendingTracer

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.activation_graphs import NamedOp
from fused_act.compiler.columns import EVEN, FIRST_HALF, LAYOUT_OF, ODD, SECOND_HALF, WHOLE, Part
from fused_act.compiler.dynamo_nodes import EXAMPLE, constant, example
from fused_act.compiler.matmuls import Weight
from fused_act.compiler.projections import Projected
from fused_act.compiler.regions import Region
from fused_act.internals import pytorch
from fused_act.matching import LeftAlone, first_line
from fused_act.ops.encoding import encode
from fused_act.ops.mlp.entry import call_op
from fused_act.ops.mlp.operands import Adapter, ExpertChoice, Mlp, Projection, with_both_biases

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class CallWriter:
    """It only adds nodes. ``replace`` then lets them take over."""

    def __init__(self, graph: Graph, region: Region) -> None:
        self._graph, self._region = graph, region
        self._tracer, self._dtype = GraphAppendingTracer(graph), region.projections[0].dtype
        self._masks: dict[Node, Proxy] = {}
        self._spans: list[tuple[Node, Node]] = []  # new nodes lie between each pair

    def write(self, named: NamedOp) -> Node:
        """Returns the new result. If the op refuses its operands, the graph stays as it was."""
        try:
            for projection in self._region.projections:
                self._draw_mask(projection)
            with self._inserting_before(self._region.result):
                result: Node = self._call(named).node
            for node in self.new_nodes():
                self._annotate(node)
        except (LeftAlone, RuntimeError, TypeError, ValueError, ArithmeticError) as error:
            for node in reversed(list(self.new_nodes())):
                self._graph.erase_node(node)
            raise LeftAlone(first_line(error)) from None
        result.meta[EXAMPLE] = example(self._region.result)
        return result

    def new_nodes(self) -> Iterator[Node]:
        for node, end in sorted(self._spans):
            while (node := node.next) is not end:
                yield node

    def _inserting_before(self, node: Node) -> Any:
        self._spans.append((node.prev, node))
        return self._graph.inserting_before(node)

    def _annotate(self, node: Node) -> None:
        old = self._region.result
        node.meta.update({key: old.meta[key] for key in _PROVENANCE if key in old.meta})
        args, kwargs = map_arg((node.args, node.kwargs), example)
        with example(old).fake_mode, torch.no_grad(), pytorch.without_autocast():
            if isinstance(node.target, str):
                node.meta[EXAMPLE] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                node.meta[EXAMPLE] = node.target(*args, **kwargs)

    def _proxy(self, node: Node) -> Any:
        return Proxy(node, self._tracer)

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

    def _rows(self) -> list[Any]:
        x = self._region.x
        return [self._size(x, dim) for dim in range(example(x).ndim - 1)]

    def _size(self, node: Node, dim: int) -> Any:
        size = example(node).shape[dim]
        return size if isinstance(size, int) else self._proxy(node).size(dim)

    def _draw_mask(self, projection: Projected) -> None:
        """Draws it where the dropout was, so that the random numbers keep their order."""
        if not (dropout := projection.term and projection.term.dropout) or dropout in self._masks:
            return
        rate = constant(dn.dropout_rate(dropout))
        with self._inserting_before(dropout):
            width = self._size(projection.weight.node, 0 if projection.weight.transposed else 1)
            shape = [*self._rows(), width]  # -1 would be ambiguous without any rows
            if projection is self._region.last:  # whose input no longer exists
                like = self._proxy(self._region.x).new_empty(shape, dtype=example(dropout).dtype)
            else:
                like = self._proxy(dn.first_operand(dropout)).detach()
            mask: Any = torch.native_dropout(like, rate, True)[1]
            # For an empty input, ATen's mask has that input's dtype.
            self._masks[dropout] = mask.ne(0).reshape(shape)

    def _projection(self, part: Part) -> Projection[Any]:
        """The weight, bias and adapter that give these columns."""
        projection, term, adapter = part.projection, part.projection.term, None
        weight = self._weight(projection.weight)
        bias: Any = projection.bias and self._vector(projection.bias)
        if term:
            a, b = (self._weight(factor, casts=False) for factor in (term.a, term.b))
            scale = 1 / (1 - constant(dn.dropout_rate(term.dropout))) if term.dropout else 1.0
            for factor, power in term.scale:
                if not dn.is_variable(factor):
                    scale *= constant(factor) ** power
                else:
                    b = b * self._proxy(factor) if power > 0 else b / self._proxy(factor)
            adapter = Adapter[Any](a, b, scale, term.dropout and self._masks[term.dropout])
        if part.columns == WHOLE:
            return Projection(weight, bias, adapter)
        half = self._size(projection.weight.node, -1 if projection.weight.transposed else -2) // 2
        bounds = {FIRST_HALF: (0, half), SECOND_HALF: (half, None), EVEN: (0, None, 2)}
        rows = slice(*(bounds | {ODD: (1, None, 2)})[part.columns])
        adapter = adapter and dataclasses.replace(adapter, b=adapter.b[rows])
        return Projection(weight[..., rows, :], bias if bias is None else bias[rows], adapter)

    def _call(self, named: NamedOp) -> Any:
        region, op = self._region, named.op
        parts: list[Any] = [*region.activation.inputs[:: -1 if named.swapped else 1], None]
        layout = LAYOUT_OF.get(tuple(part.columns for part in parts[:-1]))
        options = {
            key: self._parameter(x) if isinstance(x, Node) else x
            for key, x in named.options.items()
        }
        if layout and op._signature.default_layout:
            parts = [Part(parts[0].projection), None]
            options["layout"] = layout
        gate, up = self._projection(parts[0]), parts[1] and self._projection(parts[1])
        down = self._projection(Part(region.last)) if region.last else None
        mlp, shape = (
            with_both_biases(Mlp(self._operand(region.x), gate, up, down)),
            example(region.x).shape[:-1],
        )
        if offsets := region.projections[0].offsets:
            mlp.x = mlp.x if len(shape) == 1 else mlp.x.flatten(0, -2)
            mlp.routing = ExpertChoice(self._operand(offsets, False), None, True)
            shape = torch.Size([math.prod(shape)])
        return self._like_result(call_op(mlp, encode(op, options))[0], shape)

    def _like_result(self, value: Any, rows: torch.Size) -> Any:
        old = self._region.result
        wanted = example(old)
        if self._region.last is None:  # autocast may widen it, and the op may save it
            value = value.to(self._dtype, copy=pytorch.version_of(wanted) > 0)
        if dn.same_shape(rows, wanted.shape[:-1]):
            return value
        return value.reshape(self._shape_of(old))

    def _shape_of(self, node: Node) -> list[Any]:
        """The node is about to go, so its dynamic sizes come from the graph's inputs."""
        sizes = [size_input(self._graph, size) for size in example(node).shape]
        if sizes.count(None) > 1:
            raise LeftAlone("its result has a dynamic shape that its operands do not show")
        return [-1 if x is None else self._proxy(x) if isinstance(x, Node) else x for x in sizes]


def size_input(graph: Graph, size: Any) -> Node | int | None:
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
            node.replace_all_uses_with(dn.first_operand(node))
        _release(graph, node)
        # A step that stays for its shape's sake is dead code to AOTAutograd.
        if not node.users:
            graph.erase_node(node)


def _release(graph: Graph, node: Node) -> None:
    """Drops the unused views of a step, and reads its sizes from the graph's inputs instead."""
    for user in list(node.users):
        if dn.is_view(user) or dn.keeps_rows(user) or dn.call_name(user) in ("size", "shape"):
            _release(graph, user)
            known = isinstance(size := example(user), torch.SymInt) and size_input(graph, size)
            if isinstance(known, Node):
                user.replace_all_uses_with(known)
            if not user.users:
                graph.erase_node(user)
