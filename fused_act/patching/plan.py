"""A module's rewritten forward, with all that must still hold for it to be right."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph

from fused_act.backends import choice, reference
from fused_act.ops.internals import has_global_hooks, is_exporting, is_untouched
from fused_act.patching import tracing
from fused_act.patching.check import check
from fused_act.patching.fusion import Fusion, Shortcut, fuse
from fused_act.patching.standins import LeftAlone, Path, Seen, fetch
from fused_act.projections import ALONE

_FEW_ELEMENTS = 2**18


class Program(NamedTuple):
    """For training, or for evaluation."""

    run: Callable[..., Any]  # for real, strided inputs
    shortcut: Shortcut | None  # if the whole forward has become one fusion, as most do
    children: list[str]  # which it needs
    settings: list[tuple[Path, Any]]  # all else that it read, parents before their attributes


class Plan:
    def __init__(self, module: nn.Module, original: Any, method: str, recompute: bool) -> None:
        self.original, self.method, self.recompute = original, method, recompute
        self.arguments = tracing.required_arguments(original)
        inlined = tracing.elementwise_children(module)
        self._inlined = [(name, type(fetch(module, (name,)))) for (name,) in inlined]
        self._fusions: list[Fusion] = []
        self._exportable = True
        functions: dict[Any, tuple[Callable[..., Any], Shortcut | None]] = {}
        programs = []
        for training in (False, True):
            graph, settings = tracing.trace(module, original, inlined, training)
            spelling = tuple(tracing.spelling(graph))
            with tracing.in_other_modes():
                other = tracing.trace(module, original, inlined, training).graph
            if tuple(tracing.spelling(other)) != spelling:
                raise LeftAlone("its forward depends on whether autograd or autocast is on")
            if spelling not in functions:
                self._fusions = fuse(module, graph, method != "forward", recompute)
                self._exportable &= all(each.built_in for each in self._fusions)
                shortcut = self._fusions[0].shortcut() if _is_one_call(graph) else None
                run, _ = functions[spelling] = reference.function_of(graph), shortcut
                check(original, run, module, inlined, len(self.arguments), training)
            children = [name for name in module._modules if settings.get((name,)) is Seen.SOMETHING]
            others = [
                item for item in settings.items() if item[0][1:] or item[0][0] not in children
            ]
            programs.append(Program(*functions[spelling], children, others))
        self._evaluate, self._train = programs
        # Alone, SwiGLU and its like save only one launch.
        self._may_lose = all(fusion.steps <= 2 for fusion in self._fusions)
        self._has_products = any(fusion.depth(module) != ALONE for fusion in self._fusions)

    def describe(self, module: nn.Module) -> str:
        if self.program(module, ()) is None:
            return "nothing, while its activation has hooks"
        fusions = "; ".join(fusion.describe(module) for fusion in self._fusions)
        return fusions if self.method == "forward" else f"{fusions}, in {self.method}"

    def program(self, module: nn.Module, inputs: tuple[Any, ...]) -> Program | None:
        """None if this call needs the module's own forward."""
        if not is_dynamo_compiling() and self._may_lose and any(map(self._loses, inputs)):
            return None
        # Another process would not have an op that was made here.
        if (not self._exportable and is_exporting()) or has_global_hooks():
            return None
        program, children = self._train if module.training else self._evaluate, module._modules
        for name, kind in self._inlined:  # whose calls nobody may miss
            child = children.get(name)
            if type(child) is not kind or not (is_untouched(child) or _is_only_moved(child)):
                return None
        for name in program.children:
            if children.get(name) is None:
                return None
        for path, expected in program.settings:
            if not _still_holds(module, path, expected):
                return None
        return program

    def _loses(self, x: Any) -> bool:
        """A few tokens of eager inference are bound by the host, where our call costs a launch."""
        if torch.is_grad_enabled() or type(x) is not Tensor or not x.is_cuda:
            return False
        if self._has_products and choice.fuses_products(x.dtype, x.device):
            self._may_lose = False  # since even asking takes a tenth of what is saved
            return False
        return x.numel() <= _FEW_ELEMENTS and not torch.cuda.is_current_stream_capturing()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, ({"method": self.method, "recompute": self.recompute},)


def _is_one_call(graph: Graph) -> bool:
    call, *_, output = (node for node in graph.nodes if node.op != "placeholder")
    inputs = tuple(graph.find_nodes(op="placeholder"))
    return (call.args, call.next, output.args) == (inputs, output, (call,))


def is_real_and_strided(x: Any) -> bool:
    return (
        isinstance(x, Tensor) and x.layout == torch.strided and not (x.is_nested or x.is_complex())
    )


def _still_holds(module: nn.Module, path: Path, expected: Any) -> bool:
    value: Any = getattr(fetch(module, path[:-1]), path[-1], Seen.NOTHING)
    if expected is Seen.SOMETHING:
        return value is not None and value is not Seen.NOTHING
    if path[-1] == "_modules":
        value = [*value]
    return value is expected or (type(value) is type(expected) and bool(value == expected))


def _is_only_moved(child: Any) -> bool:
    """accelerate's hook on a module without tensors moves its input to where it already is."""
    moves = type(getattr(child, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    stateless = not (child._parameters or child._buffers)
    return moves and stateless and is_untouched(child, but_for_forward=True)
