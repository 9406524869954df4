"""``fa.patch``: finds the blocks of a live model that can be fused, swaps them, and undoes it."""

import warnings

from torch import nn

from fused_act.patching import swap
from fused_act.patching.report import Report
from fused_act.patching.standins import LeftAlone, is_projection


def patch(model: nn.Module, *, recompute: bool = False) -> Report:
    """Fuses the activations of a model's MLPs, in place, without changing what it computes.

    A block is recognised by its dataflow and checked numerically. Whatever cannot be shown equal is
    left alone. With ``recompute``, an MLP's backward keeps only its input.
    """
    _check_is_module("patch", model)
    report = Report()
    for name, module in model.named_modules():
        if method := swap.method_of(module):
            try:
                report._add(name, swap.install(module, method, recompute).describe(module))
            except LeftAlone as reason:
                if _is_block(module):
                    report.skipped[name] = str(reason)
    if not report.patched:
        warnings.warn(f"fa.patch found nothing to fuse.\n{report}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes ``patch``."""
    _check_is_module("unpatch", model)
    for module in model.modules():
        swap.remove(module)


def _is_block(module: nn.Module) -> bool:
    """Unlike a LoRA layer, which is made of projections too, or a model with blocks of its own."""
    inner = (child for child in module.modules() if child is not module)
    return not is_projection(module) and not any(
        swap.method_of(child) and not is_projection(child) for child in inner
    )


def _check_is_module(name: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name}: model must be an nn.Module, not {type(model).__name__}.")
