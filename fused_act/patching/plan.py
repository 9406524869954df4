"""A module's rewritten forward, with all that must still hold for it to be right."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_act.backends import reference
from fused_act.ops.internals import has_global_hooks, has_hooks, is_exporting
from fused_act.patching import tracing
from fused_act.patching.check import check
from fused_act.patching.fusion import Fusion, fuse
from fused_act.patching.standins import LeftAlone, Path, Seen, fetch


class _Program(NamedTuple):
    """For training, or for evaluation."""

    run: Callable[..., Any]
    settings: list[tuple[Path, Any]]  # parents before their attributes


class Plan:
    def __init__(self, module: nn.Module, original: Any, method: str, recompute: bool) -> None:
        self.original, self.method, self.recompute = original, method, recompute
        self.arguments = tracing.required_arguments(original)
        inlined = tracing.elementwise_children(module)
        self._inlined = [(name, type(fetch(module, (name,)))) for (name,) in inlined]
        self._fusions: list[Fusion] = []
        self._exportable = True
        functions: dict[Any, Callable[..., Any]] = {}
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
                functions[spelling] = reference.function_of(graph)
                check(original, functions[spelling], module, inlined, len(self.arguments), training)
            programs.append(_Program(functions[spelling], [*settings.items()]))
        self._evaluate, self._train = programs
        # One launch saved, as by SwiGLU, is worth less to the host than our Python costs it.
        self.saves_launches = any(fusion.steps > 2 for fusion in self._fusions)

    def describe(self, module: nn.Module) -> str:
        if not self._is_unobserved(module):
            return "nothing, while its activation has hooks"
        fusions = "; ".join(fusion.describe(module) for fusion in self._fusions)
        return fusions if self.method == "forward" else f"{fusions}, in {self.method}"

    def program(self, module: nn.Module, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
        """None if this call needs the module's own forward."""
        for x in inputs:
            if (
                not isinstance(x, Tensor)
                or x.is_nested
                or x.is_complex()
                or x.layout != torch.strided
            ):
                return None
        # Another process would not have an op that was made here.
        if (not self._exportable and is_exporting()) or not self._is_unobserved(module):
            return None
        program = self._train if module.training else self._evaluate
        for path, expected in program.settings:
            if not _still_holds(module, path, expected):
                return None
        return program.run

    def _is_unobserved(self, module: nn.Module) -> bool:
        """Whether nobody would miss the calls of the activations."""
        for name, kind in self._inlined:
            child = module._modules.get(name)
            if child is None or type(child) is not kind or _is_observed(child):
                return False
        return not has_global_hooks()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, ({"method": self.method, "recompute": self.recompute},)


def _still_holds(module: nn.Module, path: Path, expected: Any) -> bool:
    value: Any = getattr(fetch(module, path[:-1]), path[-1], Seen.NOTHING)
    if expected is Seen.SOMETHING:
        return value is not None and value is not Seen.NOTHING
    if path[-1] == "_modules":
        value = [*value]
    return value is expected or (type(value) is type(expected) and bool(value == expected))


def _is_observed(child: nn.Module) -> bool:
    """accelerate's hook on a module without tensors moves its input to where it already is."""
    if "forward" in child.__dict__:
        only_moves = type(getattr(child, "_hf_hook", None)).__name__ == "AlignDevicesHook"
        if not only_moves or child._parameters or child._buffers:
            return True
    return has_hooks(child)
