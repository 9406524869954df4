"""``fa.patch``: finds the blocks of a live model that can be fused, swaps them, and undoes it."""

import collections
import re
import warnings

from torch import nn

from fused_act.internals import huggingface, peft
from fused_act.internals.nn_modules import HAS_TABLES
from fused_act.matching import LeftAlone
from fused_act.ops.mlp.recipe import Fp8, recipe_of
from fused_act.patching import (  # noqa: F401
    experts_interface,
    fp8_models,
    fp8_training,
    kernel_gaps,
    liger,
    survey,
    swap,
)
from fused_act.patching.fused_call import Request
from fused_act.patching.outcome import outcome_of, why_no_candidate, why_skipped

_BUILD_THE_REGISTRY = "To fuse small calls too, build the registry: python -m fused_act build"


class Report:
    """``patched`` lists the names of the fused modules; ``skipped`` maps others' to the reason."""

    _needs_registry = False
    _no_kernel_on = frozenset[str]()  # types of device

    def __init__(self) -> None:
        self.patched: list[str] = []
        self.skipped: dict[str, str] = {}
        self._fusions: dict[str, str] = {}

    def __repr__(self) -> str:
        """A table with one row for each kind of module, however many layers have one."""
        outcomes = self._fusions | {name: f"skipped: {why}" for name, why in self.skipped.items()}
        groups = collections.defaultdict(list)
        for name, outcome in outcomes.items():
            groups[re.sub(r"\b\d+\b", "*", name), outcome].append(name or "(the model)")
        rows = [("modules", "count", "fused")] + [
            (pattern if len(names) > 1 else names[0], str(len(names)), outcome)
            for (pattern, outcome), names in groups.items()
        ]
        width = max(len(row[0]) for row in rows)
        lines = [f"{names:{width}}  {count:>5}  {what}" for names, count, what in rows]
        lines += map(kernel_gaps.remedy, sorted(self._no_kernel_on))
        return "\n".join(lines + [_BUILD_THE_REGISTRY] * self._needs_registry)


def patch(model: nn.Module, *, recompute: bool = False, fp8: Fp8 = False) -> Report:
    """Fuses a model's MLPs and stacked experts, in place, without changing what it computes.

    A block is recognised by its dataflow and checked numerically. Whatever cannot be shown equal is
    left alone. With ``recompute``, an MLP saves only its input for backward. With ``fp8``, True or
    an ``FP8Recipe``, its GEMMs run in FP8 where that is faster. A checkpoint's FP8 linear layers
    are run by our GEMM too, wherever they are.
    """
    _check_is_module("patch", model)
    report, recomputes, request = Report(), False, Request(recompute, recipe_of("patch", fp8))
    if not HAS_TABLES:  # which has had its warning
        return report
    for module in model.modules():
        fp8_training.release(module)
    wrappers_of = dict[nn.Module, list[nn.Module]]()
    linears = fp8_models.take_linears(model)  # first, since their MLPs' rows depend on it
    fused = {layer for layer, reason in linears.items() if reason is None}
    for name, module in model.named_modules():
        if module in linears:
            block = name.removesuffix(".base_layer").rpartition(".")[0]
            if (why := linears[module]) is not None:
                report.skipped[name] = why
            elif block not in report._fusions:  # whose row speaks for it
                report.patched.append(name)
                report._fusions[name] = "a linear layer in FP8"
            continue
        if row := fp8_training.apply_to_layer(module, request.fp8):
            report.patched.append(name)
            report._fusions[name] = row
            continue
        wrappers, inner = peft.unwrapped(module)
        wrappers_of.setdefault(inner, wrappers)  # The outermost comes first.
        if not survey.is_candidate(module):
            if row := why_no_candidate(module):
                report.skipped[name] = row
            continue
        try:
            remark = fp8_training.apply_to_block(module, patched := swap.install(module, request))
            outcome = outcome_of(module, patched, wrappers_of[module])
        except LeftAlone as reason:
            if row := why_skipped(module, reason, module is model):
                report.skipped[name] = row
            continue
        fused.add(module)
        report.patched.append(name)
        report._fusions[name], recomputes = outcome.text + remark, recomputes or outcome.recomputes
        if huggingface.is_fp8_experts(type(module)):  # which are fused on any device
            continue
        if device := kernel_gaps.device_without_kernels(module):
            calls = " in calls without gradients" * recompute
            report._fusions[name] += f" (no kernel on {device}: it runs its own forward{calls})"
            report._no_kernel_on |= {device}
        else:
            report._needs_registry |= outcome.needs_registry
    fp8_models.allow_training(model, fused)
    if not report.patched:
        warnings.warn(f"fa.patch found nothing to fuse.\n{report}", stacklevel=2)
    elif recompute and not recomputes:
        warnings.warn(
            f"recompute=True has no effect on this model. Use checkpointing instead.\n{report}",
            stacklevel=2,
        )
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes ``patch``."""
    _check_is_module("unpatch", model)
    for module in model.modules():
        swap.remove(module)
        fp8_models.release(module)
        fp8_training.release(module)


def _check_is_module(name: str, model: object) -> None:
    if isinstance(model, nn.Module):
        return
    # As a pipeline or a trainer does. The largest is the likeliest.
    held = {k: v for k, v in getattr(model, "__dict__", {}).items() if isinstance(v, nn.Module)}
    keys = sorted(held, key=lambda key: -sum(p.numel() for p in held[key].parameters()))
    kind = type(model).__name__
    owner = "pipe" if "Pipeline" in kind else kind.lower()
    fix = f" Pass a module that it holds: {', '.join(f'{owner}.{key}' for key in keys)}."
    raise TypeError(f"{name}: model must be an nn.Module, not {kind}.{fix * bool(keys)}")
