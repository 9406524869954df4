"""``fa.patch``: finds the blocks of a live model that can be fused, swaps them, and undoes it."""

import warnings

from torch import nn

from fused_act.patching import survey, swap
from fused_act.patching.outcome import outcome_of
from fused_act.patching.refusal import LeftAlone
from fused_act.patching.report import Report


def patch(model: nn.Module, *, recompute: bool = False) -> Report:
    """Fuses the activations of a model's MLPs, in place, without changing what it computes.

    A block is recognised by its dataflow and checked numerically. Whatever cannot be shown equal is
    left alone. With ``recompute``, an MLP's backward keeps only its input.
    """
    _check_is_module("patch", model)
    report, recomputes = Report(), False
    for name, module in model.named_modules():
        if method := survey.method_of(module):
            try:
                outcome = outcome_of(module, swap.install(module, method, recompute))
            except LeftAlone as reason:
                if survey.is_block(module):
                    is_attention = survey.is_attention(module)
                    report.skipped[name] = "it is attention" if is_attention else str(reason)
                elif survey.has_mlp_of_children(module):
                    report.skipped[name] = f"give its MLP a module of its own, since {reason}"
            else:
                report._add(name, outcome.text)
                recomputes |= outcome.recomputes
        elif survey.has_mlp_of_parameters(module):
            report.skipped[name] = "it does its own products, without nn.Linear: call fa.mlp there"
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


def unpatch(model: nn.Module) -> None:
    """Undoes ``patch``."""
    _check_is_module("unpatch", model)
    for module in model.modules():
        swap.remove(module)


def _check_is_module(name: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name}: model must be an nn.Module, not {type(model).__name__}.")
