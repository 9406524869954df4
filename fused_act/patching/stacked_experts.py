"""Runs transformers' stacked experts as one ``fa.moe``, with the activation traced from them."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fused_act import functional
from fused_act.backends import aten
from fused_act.formula.listing import ancestors
from fused_act.internals import huggingface, nn_modules
from fused_act.internals.pytorch import is_exporting
from fused_act.matching import LeftAlone
from fused_act.matching.recognition import tensor_keywords
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.checks import FLOAT_DTYPES, ORDINARY, is_wrapper
from fused_act.ops.definition import Bound
from fused_act.patching import capture, verify
from fused_act.patching.fused_call import Fusion
from fused_act.patching.guards import ABSENT, Guards
from fused_act.patching.kernel_gaps import declines
from fused_act.patching.precisions import own_precision
from fused_act.patching.replicas import implementations_that_agree, stacked_sizes
from fused_act.patching.rewrite import fuse
from fused_act.patching.subgraphs import FUSED

_ID_DTYPES = (torch.int64, torch.int32)


class TracedActivation(NamedTuple):
    """For training, or for evaluation."""

    fusion: Fusion
    # The op with its options, or a function from the module to its tensor parameters.
    source: Bound | Callable[..., Any]
    guards: Guards

    def bind(self, module: nn.Module, x: Tensor, width: int) -> Bound | None:
        """None if the op would differ from the module's activation on rows of that width."""
        fusion, source, _ = self
        if isinstance(source, Bound):
            is_usual = fusion.width is None and width % 2 == 0
            return source if is_usual or fusion.fits(x, width, ()) else None
        tensors = source(module)
        if not _are_plain(*tensors) or not fusion.fits(x, width, tensors):
            return None
        return Bound(fusion.match.op, {**fusion.options, **tensor_keywords(tensors)})


class PatchedExperts:
    def __init__(self, module: nn.Module, original: Any, recompute: bool) -> None:
        self.original, self.recompute = original, recompute
        self.names = huggingface.experts_tensor_names(module)
        self.transposed = bool(module.is_transposed)
        self.activations = [_traced(module, training) for training in (False, True)]
        self._exportable = all(each.fusion.built_in for each in self.activations)
        self._interface = huggingface.experts_interface()
        # Those that ``fa.moe`` may replace. The module's own loop is None, as in the interface.
        self._implementations = implementations_that_agree(
            module, self.names, [each.guards for each in self.activations], self._on_replica
        )
        self.own_precision = own_precision(module)

    def keeps_precision(self, implementation: str, dtype: torch.dtype, autocast: bool) -> bool:
        """Ours stands in for the loop too, which is the default of a model that upcasts in it."""
        is_loop = implementation in ("eager", huggingface.OUR_IMPLEMENTATION)
        return not is_loop or dtype not in self.own_precision[1 if autocast else 0]

    def replaces(self, implementation: str) -> bool:
        expected = self._implementations.get(implementation, ABSENT)
        if expected is None:
            return not nn_modules.linear_is_watched()
        return implementation == huggingface.OUR_IMPLEMENTATION or (
            self._interface.get(implementation) is expected
        )

    def activation(self, module: nn.Module, implementation: str) -> TracedActivation | None:
        """None if this call needs transformers' own code."""
        # Another process would lack an op that was made here.
        if (not self._exportable and is_exporting()) or nn_modules.modules_are_watched():
            return None
        traced = self.activations[1 if module.training else 0]
        return traced if self.replaces(implementation) and traced.guards.hold(module) else None

    def run(self, module: nn.Module, implementation: str, inputs: Any) -> Tensor | None:
        """Takes x, the ids and the weights. Returns None to leave the call to transformers."""
        declined = declines(inputs[0], self.recompute)
        traced = None if declined else self.activation(module, implementation)
        if (traced := as_in_forward(traced, module)) is None:
            return None
        stacks = nn_modules.tensors(module, self.names)
        if not _are_plain(*inputs, *stacks) or not _is_routing(*inputs):
            return None
        x, ids, weights = inputs
        device, dtype = stacks[0].device, stacks[0].dtype
        if x.device != device or stacks[0].shape[0] != module.num_experts:
            return None
        for stack in stacks:
            if stack.dtype != dtype or dtype not in FLOAT_DTYPES:
                return None
        if (bound := traced.bind(module, x, stacks[0].shape[1 + self.transposed])) is None:
            return None
        kind = "cuda" if x.is_cuda else device.type  # which makes a new string each time
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        if not self.keeps_precision(implementation, dtype, autocast):
            return None
        if not autocast:
            return self._moe(inputs, stacks, bound) if x.dtype == dtype else None
        if implementation in huggingface.IGNORING_AUTOCAST:
            with torch.autocast(kind, enabled=False):
                return self._moe((x.to(dtype), ids, weights), stacks, bound).to(x.dtype)
        is_cast = x.dtype == dtype or torch.float64 not in (x.dtype, dtype)
        return self._moe(inputs, stacks, bound).to(x.dtype) if is_cast else None

    def _moe(self, inputs: Any, stacks: Any, bound: Bound) -> Tensor:
        if self.transposed:  # not .mT, which the TorchScript exporter to ONNX lacks
            stacks = stacks[0].transpose(1, 2), stacks[1].transpose(1, 2), *stacks[2:]
        layout = bound._options.get("layout", "gate_up")
        return functional.moe(
            *inputs, *stacks, activation=bound, layout=layout, recompute=self.recompute
        )

    def _on_replica(self, replica: nn.Module, *inputs: Tensor) -> Tensor:
        bound = self.activations[replica.training].bind(
            replica, inputs[0], stacked_sizes(replica)[0]
        )
        if bound is None:
            raise LeftAlone("its activation does not fit its weights")
        return self._moe(inputs, nn_modules.tensors(replica, self.names), bound)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, ({"recompute": self.recompute},)


_shared = weakref.WeakSet[PatchedExperts]()


def patched_experts(module: nn.Module, original: Any, recompute: bool) -> PatchedExperts:
    """Equal modules share one, so that torch.compile makes one graph for all of them."""
    if reason := huggingface.why_experts_are_not_mlps(module):
        raise LeftAlone(reason)
    alike = (
        each
        for each in list(_shared)
        if (each.original, each.recompute) == (original, recompute)
        and each.activations[module.training].guards.hold(module)
    )
    patched = next(alike, None) or PatchedExperts(module, original, recompute)
    _shared.add(patched)
    for traced in patched.activations:
        traced.guards.modules.add(module)
    return patched


def _traced(module: nn.Module, training: bool) -> TracedActivation:
    function = huggingface.experts_activation
    # Nothing can be called from inside a GEMM, so every child is inlined.
    graph, guards, rejections = capture.trace(module, function, training, capture.has_usual_call)
    if rejections:
        raise LeftAlone("its activation tests the shape of its input")
    guards.require((), huggingface.has_flags, *huggingface.flags_of(module))
    fusion, *others = fuse(module, graph, True, False)
    tensors = None if others else _tensors_of_only_call(graph)
    if tensors is None or bool(fusion.layout) != bool(module.has_gate):
        raise LeftAlone("its activation is not one elementwise function of the gate and up halves")
    widths = [[stacked_sizes(module)[0]]]
    verify.check(
        function, aten.function_of(graph), module, widths, training, capture.has_usual_call
    )
    return TracedActivation(
        # The second GEMM hides the dtype that autocast gives a step.
        dataclasses.replace(fusion, recast_on=()),
        aten.function_of(tensors)
        if fusion.is_learnable
        else Bound(fusion.match.op, fusion.options),
        guards,
    )


def _tensors_of_only_call(graph: Graph) -> Graph | None:
    """From the module to the fused call's tensor parameters. None if the graph does any more."""
    module, x = graph.find_nodes(op="placeholder")
    call: Any = graph.output_node().args[0]
    if list(x.users) != [call] or FUSED not in call.meta:
        return None
    _, first, *tensors = call.args
    needed = {module, *ancestors(*tensors)}
    if first is not x or needed | {x, call, graph.output_node()} != set(graph.nodes):
        return None
    result, copies = Graph(), dict[Node, Node]()
    for node in sorted(needed):
        copies[node] = result.node_copy(node, copies.__getitem__)
    result.output(tuple(copies[node] for node in tensors))
    return result


def _are_plain(*tensors: Any) -> bool:
    for tensor in tensors:
        if type(tensor) not in ORDINARY and (not isinstance(tensor, Tensor) or is_wrapper(tensor)):
            return False
    return True


def _is_routing(x: Tensor, ids: Tensor, weights: Tensor) -> bool:
    """transformers' implementations each take a few other forms too."""
    return (
        x.ndim == ids.ndim == 2
        and ids.shape == weights.shape
        and ids.shape[0] == x.shape[0]
        and ids.dtype in _ID_DTYPES
        and x.dtype in FLOAT_DTYPES
        and weights.dtype in FLOAT_DTYPES
        and x.device == ids.device == weights.device
    )
