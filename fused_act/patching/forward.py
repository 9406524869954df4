"""A module's rewritten forward, with all that must still hold for it to be right."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph

from fused_act.backends import aten, registry, select
from fused_act.internals.pytorch import (
    children,
    children_of,
    is_exporting,
    modules_are_watched,
    saved_tensors_are_hooked,
)
from fused_act.matching import nodes
from fused_act.nn.fusion import ALONE, BOTH, FIRST, fusion_level, regular_level
from fused_act.ops.checks import ORDINARY
from fused_act.ops.definition import Bound
from fused_act.ops.gemm.dispatch import run_fused
from fused_act.patching import capture
from fused_act.patching.fused_call import Fusion
from fused_act.patching.guards import Guards, all_hold, same
from fused_act.patching.rewrite import fuse
from fused_act.patching.verify import check

# Below this many tokens × features², a layer's kernels may take less time than their launches do.
# BERT-base reaches it with 29,000 tokens, and a hidden size of 2048 with 4096.
_HOST_BOUND_WORK = 2**34
_DECODE_TOKENS = 64


class Program(NamedTuple):
    """For training, or for evaluation."""

    run: Callable[..., Any]  # for dense floating-point inputs
    is_one_call: bool  # whether the whole forward has become one fusion, as most do
    fusions: list[Fusion]
    guards: Guards


class PatchedForward:
    def __init__(
        self,
        module: nn.Module,
        original: Any,
        method: str,
        recompute: bool,
        traces: list[capture.Trace],
    ) -> None:
        self.original, self.method, self.recompute = original, method, recompute
        self.arguments = capture.required_arguments(original)
        self.spellings = [nodes.spelling(trace.graph) for trace in traces]
        self.programs: list[Program] = []
        for training, (graph, guards) in enumerate(traces):
            if training and self.spellings[0] == self.spellings[1]:
                self.programs.append(self.programs[0]._replace(guards=guards))
                continue
            fusions = fuse(module, graph, method != "forward", recompute)
            run = aten.function_of(graph)
            check(original, run, module, len(self.arguments), bool(training))
            self.programs.append(Program(run, _is_one_call(graph), fusions, guards))
        fusions = [fusion for program in self.programs for fusion in program.fusions]
        self._whole_mlps = list(map(_whole_mlp, self.programs))
        self._exportable = all(fusion.built_in for fusion in fusions)
        self._has_gemms = _has_gemms(module, fusions)
        # Without and with gradients, whether our call can cost the host more than the module's own.
        self._may_lose = [
            not (grad and recompute) and all(self._costs_more(f, grad) for f in fusions)
            for grad in (False, True)
        ]

    def _costs_more(self, fusion: Fusion, grad: bool) -> bool:
        """Each step of the subgraph is a launch that we save, and a backward has more of them."""
        in_python = registry.load().module is None or (self._has_gemms and fusion.is_learnable)
        if in_python:
            return fusion.steps <= (4 if grad else 2)
        return not self._has_gemms and fusion.steps <= (1 if grad else 2)

    def loses(self, x: Any) -> bool:
        """Whether this eager call is so small that the host's time decides, and ours is longer."""
        grad = torch.is_grad_enabled()
        if not self._may_lose[grad] or type(x) not in ORDINARY or not x.is_cuda or not x.ndim:
            return False
        elements, features = x.numel(), x.shape[-1]
        if elements * features >= _HOST_BOUND_WORK:
            return False
        # The decode kernel saves three launches. It must also have run before a graph captures it.
        decodes = self._has_gemms and not grad and elements <= _DECODE_TOKENS * features
        if decodes and select.fuses_gemms(x.dtype, x.device):
            return False
        return not torch.cuda.is_current_stream_capturing()

    def needs_registry(self, module: nn.Module) -> bool:
        """Whether some calls run the module's own forward only because the registry is missing."""
        on_gpu = any(parameter.is_cuda for parameter in module.parameters())
        declines = _HOST_BOUND_WORK > 0 and self._has_gemms and self._may_lose[True]
        return on_gpu and declines and registry.load().module is None

    def serves(self, module: nn.Module, traces: list[capture.Trace]) -> bool:
        return all(
            nodes.spelling(graph) == spelling
            and same(guards.on_module, program.guards.on_module)
            and program.guards.bindings_hold()
            for (graph, guards), spelling, program in zip(traces, self.spellings, self.programs)
        ) and self._has_gemms == _has_gemms(module, self.programs[0].fusions)

    def run_whole_mlp(self, module: nn.Module, x: Any) -> Any:
        """Runs a forward that is one activation fused with all its projections, else returns None.

        That level implies most of what ``program`` tests, and one token's gain is too small to
        pay for testing it twice.
        """
        whole = self._whole_mlps[1 if module.training else 0]
        # A checkpoint must record each choice, as ``program`` and the fusion do.
        if whole is None or saved_tensors_are_hooked() or self._needs_plain_export():
            return None
        fusion, names, bindings_hold, guards, arguments = whole
        if bindings_hold() and all_hold(guards, module):
            if fusion.last:
                level, operands = fusion_level(children(module, names), x)
            else:
                level, operands = fusion_level([*map(children_of(module).get, names), None], x)
            if level == (BOTH if fusion.last else FIRST) and fusion.admits(operands):
                return run_fused(operands, *arguments)
        return None

    def program(self, module: nn.Module) -> Program | None:
        """None if this call needs the module's own forward."""
        if self._needs_plain_export() or modules_are_watched():
            return None
        program = self.programs[1 if module.training else 0]
        return program if program.guards.hold(module) else None

    def _needs_plain_export(self) -> bool:
        return not self._exportable and is_exporting()  # another process would lack an op made here

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, ({"method": self.method, "recompute": self.recompute},)


_shared = weakref.WeakSet[PatchedForward]()


def patched_forward(
    module: nn.Module, original: Any, method: str, recompute: bool
) -> PatchedForward:
    """Equal modules share one, so that torch.compile makes one graph for all of them."""
    traces = [capture.trace(module, original, training) for training in (False, True)]
    request = original, method, recompute
    alike = (
        each for each in list(_shared) if (each.original, each.method, each.recompute) == request
    )
    patched = next((each for each in alike if each.serves(module, traces)), None)
    patched = patched or PatchedForward(module, original, method, recompute, traces)
    _shared.add(patched)
    for program in patched.programs:
        program.guards.modules.add(module)
    return patched


def _whole_mlp(program: Program) -> Any:
    fusion, guards = program.fusions[0], program.guards
    if not program.is_one_call or not (names := fusion.names) or fusion.is_learnable:
        return None
    bound, recompute = (
        Bound(fusion.match.op, fusion.options),
        fusion.recompute and bool(fusion.last),
    )
    arguments = bound, fusion.layout or "gate_up", recompute, fusion.accepts
    return fusion, names, guards.bindings_hold, guards.without_projections(names), arguments


def _has_gemms(module: nn.Module, fusions: list[Fusion]) -> bool:
    return any(regular_level(fusion.layers(module)) != ALONE for fusion in fusions)


def _is_one_call(graph: Graph) -> bool:
    call, *_, output = (node for node in graph.nodes if node.op != "placeholder")
    inputs = tuple(graph.find_nodes(op="placeholder"))
    return (call.args, call.next, output.args) == (inputs, output, (call,))
