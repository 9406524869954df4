"""Puts one call in the place of each stretch and its projections. It picks its depth as it runs."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from fused_act.blocks import is_plain_linear, through_layers
from fused_act.names import keywords
from fused_act.ops.definition import Bound, Op
from fused_act.ops.internals import dispatch_modes_active
from fused_act.patching.recognition import Match, recognise, tensor_keywords
from fused_act.patching.standins import LeftAlone, Path, fetch
from fused_act.patching.stretches import Dataflow, Stretch

_FEW_TOKENS = 64


@dataclass(frozen=True)
class Fusion:
    match: Match
    layout: str | None  # if its input is packed
    firsts: tuple[
        Path, ...
    ]  # the projections of its one input, gate's first; none if it has theirs
    up_comes_first: bool
    last: Path | None
    recompute: bool

    @property
    def built_in(self) -> bool:
        return self.match.op._signature.formula.built_in

    def describe(self, module: nn.Module) -> str:
        plain = [is_plain_linear(fetch(module, path)) for path in self.firsts]
        if not plain or not all(plain):
            return f"{self.match.label}, alone"
        whole = self.last and is_plain_linear(fetch(module, self.last))
        return f"{self.match.label}, with {'both projections' if whole else 'the first projection'}"

    def function(self) -> Any:
        """Of the module, the inputs and the tensor parameters."""
        op, options = (
            self.match.op,
            self.match.options | ({"layout": self.layout} if self.layout else {}),
        )
        fixed = None if op._signature.learnable else Bound(op, options)
        layout, children = self.layout or "gate_up", (*self.firsts, self.last or ())
        direct = fixed and self.firsts and all(len(path) == 1 for path in children)
        encoded = {**keywords(fixed, layout), "recompute": self.recompute} if direct else {}

        def fused(module: nn.Module, inputs: list[Tensor], tensors: list[Tensor]) -> Tensor:
            # A model that generates is bound by the host, and fa.mlp would sort out its arguments.
            if encoded and not torch.compiler.is_compiling():
                layers = [module._modules[name] for (name,) in children]
                if type(inputs[0]) is Tensor and (weights := _ordinary_weights(layers)):
                    if _is_bound_by_host(inputs[0]):
                        return _with_least_python(inputs[0], op, options, *weights)
                    result: Tensor = torch.ops.fused_act.mlp.default(*inputs, *weights, **encoded)
                    return result
            bound = fixed or Bound(op, {**options, **tensor_keywords(tensors)})
            last = fetch(module, self.last) if self.last else None
            if not self.firsts:
                return bound(*inputs) if last is None else last(bound(*inputs))
            firsts = [fetch(module, path) for path in self.firsts]
            return through_layers(
                inputs[0], firsts, last, bound, layout, self.recompute, self.up_comes_first
            )

        return fused


def _is_bound_by_host(x: Tensor) -> bool:
    """A few tokens in eager inference. In a CUDA graph, the decode kernel's gain counts instead."""
    return (
        x.is_cuda
        and not torch.is_grad_enabled()
        and x.numel() <= _FEW_TOKENS * x.shape[-1]
        and not dispatch_modes_active()
        and not torch.cuda.is_current_stream_capturing()
    )


def _with_least_python(x: Tensor, op: Op, options: dict[str, Any], *weights: Any) -> Tensor:
    """Between a model's other calls, the fused product's Python costs more than its kernel saves."""
    w_in, w_out, b_in, b_out, *up = weights
    inputs = (F.linear(x, w_in, b_in), F.linear(x, *up)) if up else (F.linear(x, w_in, b_in),)
    return F.linear(op._overload(*inputs, **options), w_out, b_out)


def _ordinary_weights(layers: list[Any]) -> list[Tensor | None] | None:
    """The op's arguments after x, if the layers are plain, and gate and up agree on a bias."""
    tensors = []
    for layer in layers:
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias", ...)
        if type(weight) is not nn.Parameter or not is_plain_linear(layer):
            return None
        if bias is not None and type(bias) is not nn.Parameter:
            return None
        tensors.append((weight, bias))
    (w_in, b_in), *up, (w_out, b_out) = tensors
    if up and (b_in is None) != (up[0][1] is None):
        return None
    return [w_in, w_out, b_in, b_out, *(up[0] if up else ())]


def fuse(module: nn.Module, graph: Graph, packed_input: bool, recompute: bool) -> list[Fusion]:
    """Rewrites the graph in place."""
    fusions = []
    # One at a time, since a rewrite takes projections away from the others.
    while stretch := (flow := Dataflow(module, graph, packed_input)).last_stretch():
        fusions.append(_replace(graph, flow, stretch, recompute))
    if not fusions:
        raise LeftAlone("no activation follows its projections")
    return fusions


def _replace(graph: Graph, flow: Dataflow, stretch: Stretch, recompute: bool) -> Fusion:
    match = recognise(stretch)
    inputs, layout = stretch.inputs[:: -1 if match.swapped else 1], None
    replaced, order = (
        {*stretch.steps, *(n for n in stretch.dtypes if len(n.users) == 1)},
        list(graph.nodes),
    )

    def only_used_here(nodes: list[Node], also: list[Node]) -> bool:
        return all(user in replaced or user in also for node in nodes for user in node.users)

    gated = len(inputs) == 2 and match.op._signature.default_layout
    if gated and (packing := flow.packing(*inputs)) and only_used_here(packing[2], packing[2]):
        inputs, layout = [packing[0]], packing[1]
        replaced.update(packing[2])

    firsts = tuple(filter(None, map(flow.projection, inputs)))
    up_comes_first = order.index(inputs[0]) > order.index(inputs[-1])
    one_source = len(firsts) == len(inputs) and len({node.args[2] for node in inputs}) == 1
    if one_source and only_used_here(inputs, []):
        replaced.update(inputs)
        inputs = inputs[0].all_input_nodes[-1:]
    else:
        firsts = ()

    end = stretch.steps[-1]
    last = flow.projection(next(iter(end.users))) if len(end.users) == 1 else None
    if last:
        (end,) = end.users
        replaced.add(end)

    fusion = Fusion(match, layout, firsts, up_comes_first, last, recompute)
    with graph.inserting_after(end):
        arguments = order[0], inputs, stretch.tensors
        end.replace_all_uses_with(graph.call_function(fusion.function(), arguments))
    for node in reversed(order):
        if node in replaced:
            graph.erase_node(node)
    return fusion
