"""What ``fp8=`` adds to ``fa.patch``: it takes over torchao's layers, and says what runs in FP8."""

import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.backends import select
from fused_act.backends.architectures import HOPPER, Fp8Step
from fused_act.internals import nn_modules, peft, quantizers
from fused_act.nn import MLP, Experts, GatedMLP
from fused_act.nn.fp8_layers import is_taken
from fused_act.nn.fusion import ALONE, BOTH, FIRST, fusion_level, regular_level
from fused_act.nn.lora_layers import is_opaque
from fused_act.ops.mlp.recipe import FP8Recipe
from fused_act.patching.forward import Patched
from fused_act.patching.stacked_experts import PatchedExperts

# Pickles hold these two attributes.
_OWN_CLASS, _RECIPE = "_fused_act_own_class", "_fused_act_recipe"
_COUNTS = range(128, 2**20, 128)  # of tokens, among which the report looks for the first gain


def apply_to_block(module: nn.Module, patched: Patched) -> str:
    """Returns the end of its row."""
    if patched.fp8 is None or patched.is_fp8:
        return ""
    if isinstance(patched, PatchedExperts):
        stacks = nn_modules.tensors(module, patched.names)[:2]
        return _remark([each.mT if patched.transposed else each for each in stacks], patched.fp8)
    fusions = patched.by_mode[True].fusions
    return "".join(dict.fromkeys(_apply(each.layers(module), patched.fp8) for each in fusions))


def apply_to_layer(module: nn.Module, recipe: FP8Recipe | None) -> str | None:
    """Returns its row, if it is one of ``fa.nn``'s, which need no other patching."""
    if recipe is None or not isinstance(module, (MLP, GatedMLP, Experts)):
        return None
    vars(module)[_RECIPE], name = recipe, f"fa.nn.{type(module).__name__}"
    if isinstance(module, Experts):
        return name + _remark(module._tensors()[:2], recipe)
    return name + _apply(nn_modules.children(module, module._projections), recipe)


def release(module: nn.Module) -> None:
    """Under a later subclass, such as FSDP's, torchao's layer stays a plain one."""
    vars(module).pop(_RECIPE, None)
    if type(module) is nn.Linear and _OWN_CLASS in vars(module):
        module.__class__ = vars(module).pop(_OWN_CLASS)


def _apply(layers: Sequence[Any], recipe: FP8Recipe) -> str:
    """torchao's layers become plain ones, but only those that our FP8 GEMMs would then serve."""
    bases = [each.get_base_layer() if peft.is_lora(each) else each for each in layers]
    if all(is_taken(each) for each in bases if each is not None):
        return ""
    for layer in (torchaos := [*filter(quantizers.trains_in_fp8, bases)]):
        vars(layer)[_OWN_CLASS], layer.__class__ = type(layer), nn.Linear
    level, mlp = regular_level(layers), fusion_level(layers)[1]
    weights = [] if level == ALONE else [each.weight for each in mlp.projections]
    if not weights or any(is_opaque(each, None) for each in weights):
        level, remark = ALONE, "; not in FP8, which needs fused projections"
    else:
        remark = _remark(weights, recipe, has_last=level == BOTH)
        level = ALONE if _why_not(weights) else level
    served = bases[: {ALONE: 0, FIRST: -1, BOTH: None}[level]]
    for layer in (others := [each for each in torchaos if each not in served]):
        release(layer)
    return "; in torchao's FP8" if others and not served else remark


def _remark(weights: Sequence[Tensor], recipe: FP8Recipe, has_last: bool = True) -> str:
    """The weights have nn.Linear's shapes, or are stacks of those."""
    text, device = f"; {_when(weights, recipe, has_last)}", weights[0].device.type
    if device != "cuda" and " from " in text:
        text = text.replace("in FP8", f"not in FP8 on {device}, but on Hopper")
    return text + "; saved in FP8" * recipe.saved


def _when(weights: Sequence[Tensor], recipe: FP8Recipe, has_last: bool) -> str:
    """From what size both passes gain."""
    if reason := _why_not(weights):
        return f"not in FP8: {reason}"
    if select.ambient_backend() != "auto":
        return "in FP8"
    *stack, hidden, width = weights[-1].shape if has_last else weights[0].mT.shape
    learns = recipe.weight_gradients and any(w.requires_grad and w.stride(-1) == 1 for w in weights)
    experts, unit = (stack[0], "rows an expert") if stack else (1, "tokens")

    def gains(rows: int) -> bool:
        assert HOPPER.tuning
        steps = (Fp8Step(rows * experts, hidden, width, experts, each) for each in (False, learns))
        return all(map(HOPPER.tuning.gains_in_fp8, steps))

    if not gains(_COUNTS[-1]):
        return "not in FP8: it is too narrow to gain"
    least = _COUNTS[bisect.bisect_left(_COUNTS, True, key=gains)]
    return f"in FP8 from {least} {unit}" + " under autocast" * (weights[0].dtype.itemsize > 2)


def _why_not(weights: Sequence[Tensor]) -> str | None:
    """Autocast may narrow float32, and a model that is on no GPU may yet be moved to one."""
    first, widths = weights[0], [size for weight in weights for size in weight.shape[-2:]]
    dtype = torch.bfloat16 if first.dtype == torch.float32 else first.dtype
    device = first.device if first.is_cuda else None
    return select.why_not_fp8(select.ambient_backend(), dtype, widths, device)
