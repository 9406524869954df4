"""A module's rewritten forward, with all that must still hold for it to be right."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph

from fused_act.backends import aten, select
from fused_act.internals.pytorch import (
    children,
    is_exporting,
    modules_are_watched,
    saved_tensors_are_hooked,
)
from fused_act.matching import nodes
from fused_act.nn.fusion import ALONE, BOTH, fusion_level, regular_level
from fused_act.ops.definition import Bound
from fused_act.ops.gemm.dispatch import run_fused
from fused_act.patching import capture
from fused_act.patching.fused_call import Fusion
from fused_act.patching.guards import Guards, all_hold, same
from fused_act.patching.rewrite import fuse
from fused_act.patching.verify import check

_FEW_ELEMENTS = 2**18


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
        # Alone, SwiGLU and its like save only one launch.
        self._may_lose = all(fusion.steps <= 2 for fusion in fusions)
        self._has_gemms = _has_gemms(module, fusions)

    def serves(self, module: nn.Module, traces: list[capture.Trace]) -> bool:
        return all(
            nodes.spelling(graph) == spelling
            and same(guards.on_module, program.guards.on_module)
            and program.guards.bindings_hold()
            for (graph, guards), spelling, program in zip(traces, self.spellings, self.programs)
        ) and self._has_gemms == _has_gemms(module, self.programs[0].fusions)

    def run_whole_mlp(self, module: nn.Module, x: Any) -> Any:
        """Runs a forward that is one MLP at fusion level BOTH, and else returns None.

        That level implies most of what ``program`` tests, and one token's gain is too small to
        pay for testing it twice.
        """
        whole = self._whole_mlps[1 if module.training else 0]
        # A checkpoint must record each choice, as ``program`` and the fusion do.
        if whole is None or saved_tensors_are_hooked() or self._declines(x):
            return None
        names, bindings_hold, guards, arguments = whole
        if bindings_hold() and all_hold(guards, module):
            level, operands = fusion_level(children(module, names), x)
            if level == BOTH:
                return run_fused(operands, *arguments)
        return None

    def program(self, module: nn.Module, inputs: tuple[Any, ...]) -> Program | None:
        """None if this call needs the module's own forward."""
        if any(map(self._declines, inputs)) or modules_are_watched():
            return None
        program = self.programs[1 if module.training else 0]
        return program if program.guards.hold(module) else None

    def _declines(self, x: Any) -> bool:
        if not self._exportable and is_exporting():  # another process would lack an op made here
            return True
        # A few tokens of eager inference are bound by the host, where our call costs a launch.
        if is_dynamo_compiling() or not self._may_lose:
            return False
        if torch.is_grad_enabled() or type(x) is not Tensor or not x.is_cuda:
            return False
        if self._has_gemms and select.fuses_gemms(x.dtype, x.device):
            self._may_lose = False  # since even asking takes a tenth of what is saved
            return False
        return x.numel() <= _FEW_ELEMENTS and not torch.cuda.is_current_stream_capturing()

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
    if not program.is_one_call or not fusion.names or fusion.match.op._signature.learnable:
        return None
    bound = Bound(fusion.match.op, fusion.options)
    arguments = bound, fusion.layout or "gate_up", fusion.recompute, fusion.accepts
    return fusion.names, guards.bindings_hold, guards.without_projections(fusion.names), arguments


def _has_gemms(module: nn.Module, fusions: list[Fusion]) -> bool:
    return any(regular_level(fusion.layers(module)) != ALONE for fusion in fusions)


def _is_one_call(graph: Graph) -> bool:
    call, *_, output = (node for node in graph.nodes if node.op != "placeholder")
    inputs = tuple(graph.find_nodes(op="placeholder"))
    return (call.args, call.next, output.args) == (inputs, output, (call,))
