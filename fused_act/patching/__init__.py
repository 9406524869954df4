"""``fa.patch``: finds the blocks of a live model that can be fused, swaps them, and undoes it."""

import collections
import re
import warnings

from torch import nn

from fused_act.internals.nn_modules import HAS_TABLES
from fused_act.matching import LeftAlone
from fused_act.patching import advice, experts_interface, kernel_gaps, survey, swap  # noqa: F401
from fused_act.patching.outcome import outcome_of
from fused_act.patching.rules import Untraceable

_BUILD_THE_REGISTRY = "To fuse small calls too, build the registry: python -m fused_act build"
_LAST_IS_ELSEWHERE = f" (the last is in another module: {advice.USE_THE_COMPILER})"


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


def patch(model: nn.Module, *, recompute: bool = False) -> Report:
    """Fuses a model's MLPs and stacked experts, in place, without changing what it computes.

    A block is recognised by its dataflow and checked numerically. Whatever cannot be shown equal is
    left alone. With ``recompute``, an MLP saves only its input for backward.
    """
    _check_is_module("patch", model)
    report, recomputes = Report(), False
    if not HAS_TABLES:  # which has had its warning
        return report
    for name, module in model.named_modules():
        if survey.is_candidate(module):
            try:
                patched = swap.install(module, recompute)
                outcome = outcome_of(module, patched)
            except LeftAlone as reason:
                if row := _why_skipped(module, reason):
                    report.skipped[name] = row
            else:
                report.patched.append(name)
                report._fusions[name] = outcome.text
                if name and outcome.open_width:
                    parent = model.get_submodule(name.rpartition(".")[0])
                    if advice.next_projection(parent, module, outcome.open_width) is not None:
                        report._fusions[name] += _LAST_IS_ELSEWHERE
                recomputes |= outcome.recomputes
                report._needs_registry |= outcome.needs_registry
                if outcome.no_kernel_on:
                    report._no_kernel_on |= {outcome.no_kernel_on}
        elif survey.has_mlp_of_parameters(module):
            fix = f"{advice.USE_THE_COMPILER}, or " * advice.compiler_fuses_parameters(module)
            report.skipped[name] = (
                f"it does its own matmuls, without nn.Linear: {fix}call fa.mlp there"
            )
        elif survey.has_mlp_of_convolutions(module):
            report.skipped[name] = "its projections are convolutions: use nn.Linear, channels last"
    if not report.patched:
        warnings.warn(f"fa.patch found nothing to fuse.\n{report}", stacklevel=2)
    elif recompute and not recomputes:
        warnings.warn(
            f"recompute=True has no effect on this model. Use checkpointing instead.\n{report}",
            stacklevel=2,
        )
    return report


def _why_skipped(module: nn.Module, reason: LeftAlone) -> str | None:
    """None for a module that needs no row."""
    is_block = survey.is_block(module)
    if is_block and survey.is_attention(module):
        return "it is attention"
    compiles = isinstance(reason, Untraceable) and advice.compiler_fuses_children(module)
    if is_block:
        return f"{reason}; {advice.USE_THE_COMPILER}" if compiles else str(reason)
    if not survey.mlps_of_children(module):
        return None
    fix = f"{advice.USE_THE_COMPILER}, or " * compiles
    return f"{fix}give its MLP a module of its own, since {reason}"


def unpatch(model: nn.Module) -> None:
    """Undoes ``patch``."""
    _check_is_module("unpatch", model)
    for module in model.modules():
        swap.remove(module)


def _check_is_module(name: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name}: model must be an nn.Module, not {type(model).__name__}.")
