"""Records an MLP's graph from Python. csrc_registry/graph.h does the same from C++.

A checkpoint may run its forward in one and its recomputation in the other.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_act.internals import dynamo, pytorch
from fused_act.ops.mlp.graph import NODES_OWN_THEMSELVES, Graph, Node, Pass, Placeholder
from fused_act.ops.mlp.passes import BACKWARD
from fused_act.ops.plans import Options

# The attribute of a gradient under which a node's shortcuts reach the next node.
_SHORTCUTS = "_fused_act_shortcuts"


def record(graph: Graph, operands: Mapping[str, Tensor], options: Options) -> list[Tensor]:
    tensors, views, x = dict(operands), dict[str, Tensor](), operands["x"]
    if x.ndim > 2 and not x.is_contiguous():  # F.linear would save a copy too
        tensors["x"] = x.contiguous()

    def to_save(name: str) -> Tensor:
        if name in graph.operands and name not in views:
            views[name] = tensors[name][...]
        return views.get(name, tensors[name])

    for step in graph.steps:
        if isinstance(step, Pass):
            inputs = {name: tensors[name] for name in step.inputs}
            with torch.set_grad_enabled(False):
                results = step.op.invoke(inputs, {**options, **pass_options(step)})
        elif isinstance(step, Placeholder):
            shape = [size for part in step.sizes for size in _sizes(part, tensors)]
            tensors[step.name] = x.new_empty_strided(shape, [0] * len(shape))
            continue
        else:
            outputs, saved = [tensors[n] for n in step.outputs], [*map(to_save, step.saved)]
            known = graph, step, options, outputs, saved
            results = _Recorded.apply(known, *(tensors[name] for name in step.inputs))
        tensors.update(zip(step.outputs, results))
    return [tensors[name] for name in graph.results]


def pass_options(step: Pass) -> dict[str, Any]:
    return {"wanted": ",".join(step.outputs), "recompute": "pre_in" not in step.outputs}


def _sizes(part: int | tuple[str, int, int | None], tensors: Mapping[str, Tensor]) -> Any:
    return [part] if isinstance(part, int) else tensors[part[0]].shape[part[1] : part[2]]


class _Recorded(pytorch.SingleLevelFunction):
    """Its first argument is a tuple, whose tensors are not inputs to autograd. One that is saved
    keeps its own history, through which a second derivative finds its way.
    """

    @staticmethod
    def forward(ctx: Any, known: Any, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.graph, node, ctx.options, outputs, saved = known
        ctx.node, ctx.devices = node, [each.device for each in inputs]
        # It has no numbers, so no hook is to move it.
        ctx.pre = inputs[0] if node.inputs[:1] == ("pre",) else None
        # An empty output, which owns this node once it is unpacked.
        owner = None if NODES_OWN_THEMSELVES or not saved else outputs[0].new_empty(0)
        ctx.save_for_backward(*saved, *[owner] * (owner is not None))
        ctx.set_materialize_grads(len(outputs) > 1)
        if not hasattr(ctx, "has_hooks"):
            _notice_hooks(type(ctx))
        return *outputs, owner

    @staticmethod
    @dynamo.hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        node: Node = ctx.node
        if (incoming := grads[0]) is None or not node.gradients:
            return None, *[incoming] * len(node.inputs)
        needed, saved = pytorch.gradients_needed(ctx)[1:], ctx.saved_tensors
        ctx.graph.check_formula()
        tensors: dict[str, Any] = dict(zip(node.incoming, grads)) | dict(zip(node.saved, saved))
        if torch.is_grad_enabled() and ctx.pre is not None:
            tensors["pre"] = ctx.pre
        # A second derivative needs a history, and Dynamo cannot trace the attribute.
        may_cut = not (torch.is_grad_enabled() or is_dynamo_compiling())
        # AOTAutograd hooks every node, only to label what it traces.
        may_cut = may_cut and (not ctx.has_hooks or pytorch.is_proxy_tracing())
        found = _shortcuts_with(incoming) if may_cut else {}
        shortcuts = node.shortcuts if may_cut and needed[0] else ()
        wanted = [name for name, need in zip(node.gradients, needed) if need and name not in found]
        if wanted:
            wanted += shortcuts
            with pytorch.without_autocast():
                options = {**ctx.options, "wanted": ",".join(wanted)}
                found |= zip(wanted, BACKWARD.invoke(tensors | found, options))
        if shortcuts and not (first := found[node.gradients[0]]).is_inference():
            vars(first)[_SHORTCUTS] = pytorch.version_of(first), {n: found[n] for n in shortcuts}
        if len(saved) > len(node.saved) and not all(needed) and pytorch.backward_may_be_split():
            # Between its halves it keeps each node's incoming gradient, but lets the graph go.
            vars(incoming)["_fused_act_node"] = saved[-1]
        pairs = zip(node.gradients, needed, ctx.devices)
        return None, *(found[name].to(device) if need else None for name, need, device in pairs)


def _shortcuts_with(gradient: Tensor) -> dict[str, Tensor]:
    """They hold unless autograd has added another gradient to this one in place."""
    version, shortcuts = vars(gradient).pop(_SHORTCUTS, (None, {}))
    return shortcuts if shortcuts and version == pytorch.version_of(gradient) else {}


def _notice_hooks(kind: Any) -> None:
    """A hook may change a gradient through ``.data``, and Python cannot list a node's hooks."""

    def noticing(register: Any) -> Any:
        def register_and_notice(node: Any, hook: Any) -> Any:
            node.has_hooks = True
            return register(node, hook)

        return register_and_notice

    kind.register_hook, kind.register_prehook = map(
        noticing, (kind.register_hook, kind.register_prehook)
    )
    kind.has_hooks = False
