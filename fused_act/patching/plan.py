"""A module's rewritten forward, with all that must still hold for it to be right."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph

from fused_act.backends import aten, select
from fused_act.internals.pytorch import is_exporting
from fused_act.matching import nodes
from fused_act.nn.fusion import ALONE, depth_of, eager_mlp, modules_are_watched
from fused_act.patching import capture
from fused_act.patching.fused_call import Fusion, Shortcut
from fused_act.patching.guards import Guards, all_hold, same
from fused_act.patching.rewrite import fuse
from fused_act.patching.verify import check

_FEW_ELEMENTS = 2**18


class Program(NamedTuple):
    """For training, or for evaluation."""

    run: Callable[..., Any]  # for dense floating-point inputs
    shortcut: Shortcut | None  # if the whole forward has become one fusion, as most do
    fusions: list[Fusion]
    guards: Guards


class Plan:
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
            shortcut = fusions[0].shortcut() if _is_one_call(graph) else None
            run = aten.function_of(graph)
            check(original, run, module, len(self.arguments), bool(training))
            self.programs.append(Program(run, shortcut, fusions, guards))
        fusions = [fusion for program in self.programs for fusion in program.fusions]
        self._shortcuts = [
            shortcut and (shortcut, guards.bindings_hold, guards.without_projections(shortcut[0]))
            for _, shortcut, _, guards in self.programs
        ]
        self._exportable = all(fusion.built_in for fusion in fusions)
        # Alone, SwiGLU and its like save only one launch.
        self._may_lose = all(fusion.steps <= 2 for fusion in fusions)
        self._has_products = _has_products(module, fusions)

    def serves(self, module: nn.Module, traces: list[capture.Trace]) -> bool:
        return all(
            nodes.spelling(graph) == spelling
            and same(guards.on_module, program.guards.on_module)
            and program.guards.bindings_hold()
            for (graph, guards), spelling, program in zip(traces, self.spellings, self.programs)
        ) and self._has_products == _has_products(module, self.programs[0].fusions)

    def shortcut(self, module: nn.Module, inputs: tuple[Any, ...]) -> Tensor | None:
        """For the commonest eager call. One token's gain is small, so no test is repeated."""
        found = self._shortcuts[1 if module.training else 0]
        if found is None or (self._may_lose and self._loses(inputs[0])):
            return None
        (names, bound, layout, recompute), bindings_hold, guards = found
        if bindings_hold() and all_hold(guards, module):
            return eager_mlp(module, inputs[0], names, bound, layout, recompute)
        return None

    def program(self, module: nn.Module, inputs: tuple[Any, ...]) -> Program | None:
        """None if this call needs the module's own forward."""
        if not is_dynamo_compiling() and self._may_lose and any(map(self._loses, inputs)):
            return None
        # Another process would not have an op that was made here.
        if (not self._exportable and is_exporting()) or modules_are_watched():
            return None
        program = self.programs[1 if module.training else 0]
        return program if program.guards.hold(module) else None

    def _loses(self, x: Any) -> bool:
        """A few tokens of eager inference are bound by the host, where our call costs a launch."""
        if torch.is_grad_enabled() or type(x) is not Tensor or not x.is_cuda:
            return False
        if self._has_products and select.fuses_gemms(x.dtype, x.device):
            self._may_lose = False  # since even asking takes a tenth of what is saved
            return False
        return x.numel() <= _FEW_ELEMENTS and not torch.cuda.is_current_stream_capturing()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, ({"method": self.method, "recompute": self.recompute},)


_plans = weakref.WeakSet[Plan]()


def plan_for(module: nn.Module, original: Any, method: str, recompute: bool) -> Plan:
    """Equal modules share one, so that torch.compile makes one graph for all of them."""
    traces = [capture.trace(module, original, training) for training in (False, True)]
    request = original, method, recompute
    alike = (
        each for each in list(_plans) if (each.original, each.method, each.recompute) == request
    )
    plan = next((each for each in alike if each.serves(module, traces)), None)
    plan = plan or Plan(module, original, method, recompute, traces)
    _plans.add(plan)
    for program in plan.programs:
        program.guards.modules.add(module)
    return plan


def _has_products(module: nn.Module, fusions: list[Fusion]) -> bool:
    return any(depth_of(*fusion.layers(module)) != ALONE for fusion in fusions)


def _is_one_call(graph: Graph) -> bool:
    call, *_, output = (node for node in graph.nodes if node.op != "placeholder")
    inputs = tuple(graph.find_nodes(op="placeholder"))
    return (call.args, call.next, output.args) == (inputs, output, (call,))
