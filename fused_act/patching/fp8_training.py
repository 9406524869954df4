"""What ``fp8=`` adds to ``fa.patch``: it takes over torchao's layers, and says what runs in FP8."""

import bisect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fused_act.backends import select
from fused_act.backends.architectures import Fp8Step, architecture_of
from fused_act.internals import nn_modules, quantizers
from fused_act.nn.fp8_layers import is_taken
from fused_act.nn.fusion import ALONE, FIRST, fusion_level, regular_level
from fused_act.nn.lora_layers import is_opaque
from fused_act.patching.forward import Patched, PatchedForward
from fused_act.patching.fused_call import Fusion
from fused_act.patching.stacked_experts import PatchedExperts

_OWN_CLASS = "_fused_act_own_class"  # Pickles hold this attribute.
_COUNTS = range(128, 2**20, 128)  # of tokens, among which the report looks for the first gain


def take_over(module: nn.Module, patched: Patched) -> None:
    """Makes plain layers of torchao's, except on a GPU where only its FP8 would run."""
    if patched.fp8 is None or not isinstance(patched, PatchedForward):
        return
    for fusion in (each for mode in patched.by_mode for each in mode.fusions if each.firsts):
        layers = [*filter(quantizers.trains_in_fp8, fusion_level(fusion.layers(module))[2])]
        weights = [layer.weight for layer in layers]
        if any(is_opaque(w, None) or (w.is_cuda and _why_not([w])) for w in weights):
            continue
        for layer in layers:
            vars(layer)[_OWN_CLASS], layer.__class__ = type(layer), nn.Linear


def release(layer: nn.Module) -> None:
    """Under a later subclass, such as FSDP's, it stays a plain layer."""
    if type(layer) is nn.Linear and _OWN_CLASS in vars(layer):
        layer.__class__ = vars(layer).pop(_OWN_CLASS)


def remark_on(module: nn.Module, patched: Patched) -> str:
    """For the end of the module's row."""
    if patched.fp8 is None or patched.is_fp8:
        return ""
    if isinstance(patched, PatchedExperts):
        stacks = nn_modules.tensors(module, patched.names)[:2]
        last = stacks[1].mT if patched.transposed else stacks[1]
        return _remark(stacks, last.shape, "rows an expert", patched.fp8.weight_gradients)
    remarks = (_on_fusion(module, each, patched) for each in patched.by_mode[True].fusions)
    return "".join(dict.fromkeys(remarks))


def _on_fusion(module: nn.Module, fusion: Fusion, patched: Patched) -> str:
    assert patched.fp8 is not None
    level, mlp, bases, _ = fusion_level(layers := fusion.layers(module))
    if all(is_taken(each) for each in bases if each is not None):
        return ""
    if regular_level(layers) == ALONE or any(is_opaque(p.weight, None) for p in mlp.projections):
        has_own = any(map(quantizers.trains_in_fp8, bases))
        return "; in torchao's FP8" if has_own else "; not in FP8, which needs fused projections"
    weights = [each.weight for each in mlp.projections]
    sizes = weights[0].shape[::-1] if level == FIRST else weights[-1].shape
    return _remark(weights, sizes, "tokens", patched.fp8.weight_gradients)


def _remark(weights: Sequence[Tensor], sizes: Sequence[int], unit: str, wgrad: bool) -> str:
    """``sizes`` are the number of any experts, the hidden size and the intermediate one."""
    if (backend := select.ambient_backend()) == "torch":
        return "; in FP8"
    if reason := _why_not(weights):
        return f"; not in FP8: {reason}"
    tuning, (*stack, hidden, width) = architecture_of(weights[0].device).tuning, sizes
    experts, learns = stack[0] if stack else 1, wgrad and any(w.requires_grad for w in weights)

    def gains(rows: int) -> bool:
        assert tuning
        return tuning.gains_in_fp8(Fp8Step(rows * experts, hidden, width, experts, learns))

    text = "; in FP8" + " under autocast" * (weights[0].dtype.itemsize > 2)
    if backend == "cute":
        return text
    if not gains(_COUNTS[-1]):
        return "; not in FP8: it is too narrow to gain"
    return f"{text} from {_COUNTS[bisect.bisect_left(_COUNTS, True, key=gains)]} {unit}"


def _why_not(weights: Sequence[Tensor]) -> str | None:
    """Autocast may narrow float32."""
    dtype = torch.bfloat16 if weights[0].dtype == torch.float32 else weights[0].dtype
    widths = [size for weight in weights for size in weight.shape[-2:]]
    return select.why_not_fp8(dtype, weights[0].device, widths)
