"""A module's rewritten forward, with all that must still hold for it to be right."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.fx import Graph

from fused_act.backends import aten, registry
from fused_act.backends.problems import Tensors
from fused_act.backends.select import ambient_backend
from fused_act.internals.nn_modules import descendant, modules_are_watched
from fused_act.internals.peft import is_lora
from fused_act.internals.pytorch import is_exporting, selective_checkpoint
from fused_act.matching import host_time
from fused_act.matching.nodes import extract
from fused_act.nn.fp8_layers import is_taken
from fused_act.nn.fusion import ALONE, is_dense_float, regular_level
from fused_act.ops.checks import ORDINARY
from fused_act.patching import tracing, verify
from fused_act.patching.branches import rejection_test
from fused_act.patching.fused_call import Fusion, Request
from fused_act.patching.guards import Guards, fetch, same
from fused_act.patching.rewrite import fuse
from fused_act.patching.subgraphs import FUSED, is_upcast
from fused_act.patching.tracing import Forward, Trace
from fused_act.patching.whole_mlp import expected_class, whole_mlp

_Patched = TypeVar("_Patched", bound="Patched")


class FusedForward(NamedTuple):
    """For training, or for evaluation."""

    run: Forward  # for dense floating-point inputs
    fusions: list[Fusion]
    # If the whole forward has become one fusion, as most do: from the module to that one's tensors.
    tensors_of: Callable[[nn.Module], Tensors] | None
    guards: Guards
    rejects: Callable[..., bool] | None  # the inputs for which the module's own forward raises

    def takes(self, inputs: Sequence[object]) -> bool:
        return all(map(is_dense_float, inputs)) and not (self.rejects and self.rejects(*inputs))


class Patched:
    """What replaces a forward. Equal modules share one, so torch.compile makes one graph of all."""

    is_fp8 = False  # experts, whose own forward needs kernels from the Hub

    def __init__(self, module: nn.Module, original: Forward, request: Request, traces: list[Trace]):
        self.original, self.request, (self.recompute, self.fp8) = original, request, request
        # If so, it serves a call with gradients even where the module's own forward is quicker.
        self.spares_memory = self.recompute or (self.fp8 is not None and self.fp8.saved)
        self._key, self.by_mode = _key_of(module, traces), list[FusedForward]()
        is_alike = traces[0].spelling() == traces[1].spelling()
        for training, trace in zip((False, True), traces):
            if training and is_alike:
                self.by_mode.append(self.by_mode[0]._replace(guards=trace.guards))
            else:
                self.by_mode.append(self._rewritten(module, trace, training))
        self._fusions = [fusion for fused in self.by_mode for fusion in fused.fusions]
        self._exportable = all(f.match.op._signature.formula.built_in for f in self._fusions)

    @classmethod
    def of(cls: type[_Patched], module: nn.Module, original: Forward, request: Request) -> _Patched:
        traces = [cls.traced(module, original, training) for training in (False, True)]
        key = original, request, _key_of(module, traces)
        for each in list(_shared):
            if isinstance(each, cls) and (each.original, each.request, each._key) == key:
                pairs = [(a.guards, b.guards) for a, b in zip(traces, each.by_mode)]
                if all(same(a.on_module, b.on_module) and b.bindings_hold() for a, b in pairs):
                    return each
        _shared.add(patched := cls(module, original, request, traces))
        return patched

    @staticmethod
    def traced(module: nn.Module, original: Forward, training: bool) -> Trace:
        return tracing.trace(module, original, training, tracing.is_activation)

    def _rewritten(self, module: nn.Module, trace: Trace, training: bool) -> FusedForward:
        graph, leaves, width = trace.graph, trace.leaves(), self.input_width(module)
        upcasts = any(map(is_upcast, graph.nodes))
        fusions, run = fuse(module, graph, self.request, width), aten.function_of(graph)
        widths = [[width]] if width else verify.input_widths(module, trace.function)
        verify.check(module, training, leaves, (trace.function, run), widths, upcasts)
        rejects = rejection_test(trace.rejections) if trace.rejections else None
        return FusedForward(run, fusions, _tensors_of_only_call(graph), trace.guards, rejects)

    def input_width(self, module: nn.Module) -> int | None:
        """None unless the traced function's input is a projection's result already."""
        return None

    def for_call(self, module: nn.Module) -> FusedForward | None:
        """None if this call needs the module's own forward."""
        # Another process would lack an op that was made here.
        if not self._exportable and is_exporting():
            return None
        if modules_are_watched() and not self.is_fp8:
            return None
        fused = self.by_mode[1 if module.training else 0]
        return fused if fused.guards.hold(module) else None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, (self.request._asdict(),)


_shared = weakref.WeakSet[Patched]()


class PatchedForward(Patched):
    def __init__(self, module: nn.Module, original: Forward, request: Request, traces: list[Trace]):
        super().__init__(module, original, request, traces)
        self.arguments = tracing.required_arguments(original)
        self.whole_mlps = [
            each.tensors_of and whole_mlp(module, each.fusions[0], each.guards, each.rejects)
            for each in self.by_mode
        ]
        self._projections = {p for f in self._fusions if f.firsts for p in (*f.firsts, f.last) if p}
        self._savings = {host_time.Saving(f.steps, not f.fixed) for f in self._fusions}
        # If so, its own forward would make one call of ours for each layer.
        self._has_fp8 = _has_fp8(module)

    def loses(self, module: nn.Module, x: Any) -> bool:
        """Whether this eager call is so small that the host's time decides, and ours is longer."""
        if type(x) not in ORDINARY or not host_time.is_launched(x) or not x.ndim:
            return False
        grad = torch.is_grad_enabled()
        call = grad, self.spares_memory, grad and selective_checkpoint() is not None
        work, limit = x.numel() * x.shape[-1], host_time.eager_limit
        # Looking for LoRA takes longest, so it comes last.
        return (
            work < limit(self._savings, *call, has_lora=False)
            and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
            and (not self._has_lora(module) or work < limit(self._savings, *call, has_lora=True))
            and not self._has_fp8
            and (self.fp8 is None or ambient_backend() == "auto")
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
            self._savings,
            True,
            self.spares_memory,
            selective=False,
            has_lora=self._has_lora(module),
        )
        may_lose = on_gpu and has_gemms and limit > 0 and not self._has_fp8
        return may_lose and registry.load().module is None


def _key_of(module: nn.Module, traces: list[Trace]) -> list[object]:
    """With the classes that the registry expects of the projections."""
    classes = [expected_class(fetch(module, path)) for trace in traces for path in trace.leaves()]
    return [*(trace.spelling() for trace in traces), *classes, _has_fp8(module)]


def _has_fp8(module: nn.Module) -> bool:
    return any(map(is_taken, module.modules()))


def _tensors_of_only_call(graph: Graph) -> Callable[[nn.Module], Tensors] | None:
    """None if the graph does any more than to give its one input to a fused call."""
    module, *inputs = graph.find_nodes(op="placeholder")
    call = graph.output_node().prev
    if FUSED not in call.meta or graph.output_node().args != (call,) or len(inputs) != 1:
        return None
    _, given, tensors, likes = list[Any](call.args)
    source = extract([module], tensors)
    is_all = {*given, *likes} == {*inputs} and len(graph.nodes) == len(source.nodes) + 2
    return aten.function_of(source) if is_all else None
