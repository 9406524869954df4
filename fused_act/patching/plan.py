"""A module's rewritten forward, with all that must still hold for it to be right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.backends import reference
from fused_act.ops.internals import has_global_hooks, has_hooks, is_exporting
from fused_act.patching import tracing
from fused_act.patching.check import check
from fused_act.patching.fusion import Fusion, fuse
from fused_act.patching.standins import SIMPLE, LeftAlone, Path, fetch

# Beyond this it is a whole model or a list of experts, whose blocks have their own turn.
_MAX_MODULES = 200


class Plan:
    def __init__(self, module: nn.Module, original: Any, method: str, recompute: bool) -> None:
        if sum(1 for _ in module.modules()) > _MAX_MODULES:
            raise LeftAlone("it is made of too many modules")
        self.method, self.recompute = method, recompute
        self.arguments = tracing.required_arguments(original)
        inlined = tracing.elementwise_children(module)
        self._children = [*module._modules]
        self._inlined = [(name, type(fetch(module, (name,)))) for (name,) in inlined]
        self._fusions: list[Fusion] = []
        self._exportable = True
        settings: dict[Path, Any] = {}
        programs: dict[Any, Callable[..., Any]] = {}
        by_mode = []
        for training in (False, True):
            graph, read = tracing.trace(module, original, inlined, training)
            spelling = tuple(tracing.spelling(graph))
            with torch.no_grad():
                without_autograd = tracing.trace(module, original, inlined, training).graph
            if tuple(tracing.spelling(without_autograd)) != spelling:
                raise LeftAlone("its forward depends on whether autograd is on")
            if spelling not in programs:
                self._fusions = fuse(module, graph, method != "forward", recompute)
                self._exportable &= all(each.built_in for each in self._fusions)
                programs[spelling] = reference.function_of(graph)
                check(original, programs[spelling], module, inlined, len(self.arguments), training)
            by_mode.append(programs[spelling])
            settings |= read
        # One launch saved, as by SwiGLU, is worth less to the host than our Python costs it.
        self.saves_launches = any(fusion.steps > 2 for fusion in self._fusions)
        self._evaluate, self._train = by_mode
        self._values = [(path, v) for path, v in settings.items() if isinstance(v, SIMPLE)]
        self._callables = [(path, v) for path, v in settings.items() if not isinstance(v, SIMPLE)]

    def describe(self, module: nn.Module) -> str:
        if not self._holds(module):
            return "nothing, while its activation has hooks"
        fusions = "; ".join(fusion.describe(module) for fusion in self._fusions)
        return fusions if self.method == "forward" else f"{fusions}, in {self.method}"

    def program(self, module: nn.Module, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
        """None if this call needs the module's own forward."""
        for x in inputs:
            if not isinstance(x, Tensor) or x.is_nested or x.is_complex():
                return None
        # Another process would not have an op that was made here.
        if (not self._exportable and is_exporting()) or not self._holds(module):
            return None
        return self._train if module.training else self._evaluate

    def _holds(self, module: nn.Module) -> bool:
        if [*module._modules] != self._children or has_global_hooks():
            return False
        for name, kind in self._inlined:
            child = module._modules[name]
            if child is None or type(child) is not kind or _is_observed(child):
                return False
        for path, value in self._values:
            if _setting(module, path) != value:
                return False
        return all(_setting(module, path) is value for path, value in self._callables)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle keeps only the request, and its module is recognised anew."""
        return dict, ({"method": self.method, "recompute": self.recompute},)


def _setting(module: nn.Module, path: Path) -> Any:
    return getattr(fetch(module, path[:-1]) if len(path) > 1 else module, path[-1], ...)


def _is_observed(child: nn.Module) -> bool:
    """accelerate's hook on a module without tensors moves its input to where it already is."""
    if "forward" in child.__dict__:
        only_moves = type(getattr(child, "_hf_hook", None)).__name__ == "AlignDevicesHook"
        if not only_moves or child._parameters or child._buffers:
            return True
    return has_hooks(child)
