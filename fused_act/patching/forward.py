"""A module's rewritten forward, with all that must still hold for it to be right."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph

from fused_act.backends import aten, registry
from fused_act.internals.nn_modules import descendant, modules_are_watched
from fused_act.internals.peft import is_lora
from fused_act.internals.pytorch import is_exporting, selective_checkpoint
from fused_act.matching import host_time, nodes
from fused_act.nn.fusion import ALONE, is_dense_float, regular_level
from fused_act.ops.checks import ORDINARY
from fused_act.patching import capture
from fused_act.patching.fused_call import Fusion
from fused_act.patching.guards import Guards, same
from fused_act.patching.rejections import Rejections
from fused_act.patching.rewrite import fuse
from fused_act.patching.verify import check, input_widths
from fused_act.patching.whole_mlp import projection_classes, whole_mlp


class FusedForward(NamedTuple):
    """For training, or for evaluation."""

    run: Callable[..., Any]  # for dense floating-point inputs
    is_one_call: bool  # whether the whole forward has become one fusion, as most do
    fusions: list[Fusion]
    guards: Guards
    rejections: Rejections | None

    def takes(self, inputs: Sequence[Any]) -> bool:
        if not all(map(is_dense_float, inputs)):
            return False
        return self.rejections is None or not self.rejections.apply_to(*inputs)


class PatchedForward:
    def __init__(
        self,
        module: nn.Module,
        original: Any,
        recompute: bool,
        traces: list[capture.Trace],
    ) -> None:
        self.original, self.recompute = original, recompute
        self.arguments = capture.required_arguments(original)
        self.spellings = [trace.spelling() for trace in traces]
        self.by_mode: list[FusedForward] = []
        for training, (graph, guards, rejected) in enumerate(traces):
            if training and self.spellings[0] == self.spellings[1]:
                self.by_mode.append(self.by_mode[0]._replace(guards=guards))
                continue
            upcasts = any(map(nodes.is_upcast, graph.nodes))
            fusions = fuse(module, graph, False, recompute)
            run = aten.function_of(graph)
            widths = input_widths(module, len(self.arguments))
            check(original, run, module, widths, bool(training), capture.is_activation, upcasts)
            rejections = Rejections(rejected) if rejected else None
            self.by_mode.append(FusedForward(run, _is_one_call(graph), fusions, guards, rejections))
        fusions = [fusion for fused in self.by_mode for fusion in fused.fusions]
        self.whole_mlps = [
            whole_mlp(module, each.fusions[0], each.guards, each.rejections)
            if each.is_one_call
            else None
            for each in self.by_mode
        ]
        self._classes = self._classes_in(module)
        self._projections = {p for f in fusions if f.firsts for p in (*f.firsts, f.last) if p}
        self._exportable = all(fusion.built_in for fusion in fusions)
        self._savings = {host_time.Saving(fusion.steps, fusion.is_learnable) for fusion in fusions}

    def loses(self, module: nn.Module, x: Any) -> bool:
        """Whether this eager call is so small that the host's time decides, and ours is longer."""
        if type(x) not in ORDINARY or not host_time.is_launched(x) or not x.ndim:
            return False
        call = torch.is_grad_enabled(), self.recompute, selective_checkpoint() is not None
        work, limit = x.numel() * x.shape[-1], host_time.eager_limit
        # Looking for LoRA takes longest, so it comes last.
        return (
            work < limit(self._savings, *call, has_lora=False)
            and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
            and (not self._has_lora(module) or work < limit(self._savings, *call, has_lora=True))
        )

    def _has_lora(self, module: nn.Module) -> bool:
        """It reads no state, since a checkpoint's recomputation must get the same answer."""
        return any(is_lora(descendant(module, path)) for path in self._projections)

    def needs_registry(self, module: nn.Module) -> bool:
        """Whether small training calls run the module's own forward for lack of the registry."""
        fusions = self.by_mode[True].fusions
        has_gemms = any(regular_level(fusion.layers(module)) != ALONE for fusion in fusions)
        on_gpu = any(map(host_time.is_launched, module.parameters()))
        limit = host_time.eager_limit(
            self._savings, True, self.recompute, selective=False, has_lora=self._has_lora(module)
        )
        return on_gpu and has_gemms and limit > 0 and registry.load().module is None

    def serves(self, module: nn.Module, traces: list[capture.Trace]) -> bool:
        is_alike = all(
            trace.spelling() == spelling
            and same(trace.guards.on_module, fused.guards.on_module)
            and fused.guards.bindings_hold()
            for trace, spelling, fused in zip(traces, self.spellings, self.by_mode)
        )
        return is_alike and self._classes_in(module) == self._classes

    def _classes_in(self, module: nn.Module) -> list[list[type]]:
        """Those that the registry expects of the projections."""
        return [projection_classes(module, each.fusions[0]) for each in self.by_mode]

    def for_call(self, module: nn.Module) -> FusedForward | None:
        """None if this call needs the module's own forward."""
        # Another process would lack an op that was made here.
        if (not self._exportable and is_exporting()) or modules_are_watched():
            return None
        fused = self.by_mode[1 if module.training else 0]
        return fused if fused.guards.hold(module) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, ({"recompute": self.recompute},)


_shared = weakref.WeakSet[PatchedForward]()


def patched_forward(module: nn.Module, original: Any, recompute: bool) -> PatchedForward:
    """Equal modules share one, so that torch.compile makes one graph for all of them."""
    traces = [
        capture.trace(module, original, training, capture.is_activation)
        for training in (False, True)
    ]
    request = original, recompute
    alike = (each for each in list(_shared) if (each.original, each.recompute) == request)
    patched = next((each for each in alike if each.serves(module, traces)), None)
    patched = patched or PatchedForward(module, original, recompute, traces)
    _shared.add(patched)
    for fused in patched.by_mode:
        fused.guards.modules.add(module)
    return patched


def _is_one_call(graph: Graph) -> bool:
    call, *_, output = (node for node in graph.nodes if node.op != "placeholder")
    inputs = tuple(graph.find_nodes(op="placeholder"))
    # Its one input is passed again if the subgraph casts to that one's dtype.
    takes_input = len(inputs) == 2 and call.args in (inputs, (*inputs, inputs[1]))
    return takes_input and (call.next, output.args) == (output, (call,))
