"""Counts the calls of patched modules that are fused, and those that are declined, by reason.

Ordinary calls must cost nothing more, so the dispatch has no counter. For one step, each way into a
fused call is wrapped instead, the registry's too. A call that takes none of them was declined.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fused_act.internals import huggingface
from fused_act.internals.nn_modules import modules_are_watched
from fused_act.nn.fp8_layers import PLAN, fp8_weight, is_taken
from fused_act.nn.fusion import is_dense_float
from fused_act.patching import kernel_gaps
from fused_act.patching.forward import Patched, PatchedForward
from fused_act.patching.stacked_experts import PatchedExperts

FUSED = "fused"
_UNUSUAL_INPUT = "its input is not a dense floating-point tensor that its forward takes"
_UNUSUAL_OPERANDS = "its operands' dtypes, shapes or devices would make the fused op differ"
# For each module, how many calls were FUSED, and how many were declined for each reason.
CallCounts = dict[str, collections.Counter[str]]


@contextlib.contextmanager
def counting(modules: Mapping[str, nn.Module]) -> Iterator[CallCounts]:
    """The counts are there once the block has ended."""
    tally, counts = _Tally(), CallCounts()
    # A layer of fa.nn has no other forward to fall back to.
    modules = {name: module for name, module in modules.items() if PLAN in vars(module)}
    plans = {vars(module)[PLAN] for module in modules.values()}
    with contextlib.ExitStack() as stack:
        # A graph would be compiled anew for the wrappers, and then not call them.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for plan in plans:
            for owner, wrappers in tally.wrappers_for(plan):
                stack.enter_context(mock.patch.dict(vars(owner), wrappers))
        for module in modules.values():
            # A hook on experts would leave their adapters to PEFT.
            if not isinstance(vars(module)[PLAN], PatchedExperts):
                stack.enter_context(module.register_forward_pre_hook(tally.begin, with_kwargs=True))
        yield counts
    counts.update({name: collections.Counter(tally.calls[each]) for name, each in modules.items()})


class _Tally:
    def __init__(self) -> None:
        self.calls = collections.defaultdict[nn.Module, list[str]](list)
        self._begun = set[nn.Module]()  # whose last entry is for the call that is under way
        self._as_written = False

    def begin(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """A call counts as declined until a wrapper says otherwise."""
        explain = _outcome_of_linear if is_taken(module) else _why_mlp_declines
        self.calls[module].append(explain(module, args, kwargs))
        self._begun.add(module)

    def wrappers_for(self, plan: object) -> Iterator[tuple[object, dict[str, object]]]:
        """Each object whose attributes are to be replaced, with the replacements."""
        if isinstance(plan, PatchedExperts):
            yield plan, {"run": partial(self._experts, plan, plan.run)}
        elif isinstance(plan, PatchedForward):
            whole_mlps = [each and partial(self._mlp, each) for each in plan.whole_mlps]
            by_mode = [each._replace(run=partial(self._mlp, each.run)) for each in plan.by_mode]
            yield plan, {"whole_mlps": whole_mlps, "by_mode": by_mode}
            for fusion in {fusion for each in by_mode for fusion in each.fusions}:
                yield fusion, {"as_written": partial(self._subgraph, fusion.as_written)}

    def _mlp(self, run: Callable[..., Any], module: nn.Module, *inputs: Any) -> Any:
        self._as_written = False
        if (y := run(module, *inputs)) is not None:
            if module in self._begun:  # unless the model called its forward directly
                self._begun.remove(module)
                self.calls[module].pop()
            self.calls[module].append(_UNUSUAL_OPERANDS if self._as_written else FUSED)
        return y

    def _subgraph(self, as_written: Callable[..., Any], *operands: Tensor) -> Any:
        self._as_written = True
        return as_written(*operands)

    def _experts(
        self, plan: PatchedExperts, run: Callable[..., Any], module: nn.Module, *arguments: Any
    ) -> Any:
        _, inputs, *loras = arguments
        if (y := run(module, *arguments)) is not None:
            self.calls[module].append(FUSED)
        elif not loras:  # or PEFT now calls the module, which tries again
            self.calls[module].append(_why_experts_decline(plan, module, inputs[0]))
        return y


def _why_any_declines(plan: Patched, module: nn.Module, x: object) -> str | None:
    if isinstance(x, Tensor) and not plan.is_fp8 and kernel_gaps.declines(x, plan.spares_memory):
        return kernel_gaps.remedy(x.device.type)
    if plan.for_call(module) is not None:
        return None
    if modules_are_watched():
        return "a global hook or a torch function mode must see the calls inside it"
    return "a hook was added, or something that its forward reads has changed"


def _why_mlp_declines(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    plan = vars(module)[PLAN]
    if len(args) + len(kwargs) != len(plan.arguments):
        return f"the call passes more than {', '.join(plan.arguments)}"
    x = args[0] if args else kwargs.get(plan.arguments[0])
    if plan.loses(module, x):
        fix = " (try python -m fused_act build)" * plan.needs_registry(module)
        return f"it is too small to gain, since the host's time decides{fix}"
    return _why_any_declines(plan, module, x) or _UNUSUAL_INPUT


def _why_experts_decline(plan: PatchedExperts, module: nn.Module, x: object) -> str:
    if not plan.replaces(name := huggingface.implementation_of(module)):
        return f"its {name!r} implementation is overridden, or is not known to equal fa.moe"
    return _why_any_declines(plan, module, x) or _UNUSUAL_OPERANDS


def _outcome_of_linear(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    if not all(map(is_dense_float, (*args, *kwargs.values()))):
        return _UNUSUAL_INPUT
    return FUSED if fp8_weight(layer) else "its weight or its forward has changed"
