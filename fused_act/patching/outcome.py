"""What a patched module will run as it stands now, in the words of the report."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fused_act.internals import huggingface, peft
from fused_act.internals.nn_modules import (
    has_global_hooks,
    is_conv1d,
    is_plain_subclass,
    is_untouched,
    linear_is_watched,
    modules_are_watched,
    tensors,
)
from fused_act.matching import LeftAlone
from fused_act.nn.fusion import ALONE, BOTH, FIRST, fusion_level, is_plain, regular_level
from fused_act.nn.lora_layers import is_opaque, parts_of
from fused_act.ops.checks import FLOAT_DTYPES, any_dtensor, is_wrapper
from fused_act.patching.forward import PatchedForward
from fused_act.patching.fused_call import Fusion
from fused_act.patching.guards import Guards
from fused_act.patching.kernel_gaps import device_without_kernels
from fused_act.patching.stacked_experts import PatchedExperts
from fused_act.patching.survey import features_of

_LEVELS = ("alone", "with the first projection", "with both projections")
_LEVELS_WITH_LORA = ("with LoRA", *(f"{level} and LoRA" for level in _LEVELS[1:]))


class Outcome(NamedTuple):
    text: str
    recomputes: bool
    needs_registry: bool = False
    # The width of the module's result, if that is an activation fused with plain first projections.
    open_width: int | None = None
    no_kernel_on: str | None = None  # the type of the module's device, if that has none


def outcome_of(module: nn.Module, patched: PatchedForward | PatchedExperts) -> Outcome:
    """Raises ``LeftAlone`` if no op of ours would run."""
    if isinstance(patched, PatchedExperts):
        outcome = _outcome_of_experts(module, patched)
    else:
        outcome = _outcome_of_mlp(module, patched)
    if (device_type := device_without_kernels(module)) is None:
        return outcome
    calls = " in calls without gradients" * patched.recompute
    text = f"{outcome.text} (no kernel on {device_type}: it runs its own forward{calls})"
    return Outcome(text, outcome.recomputes, no_kernel_on=device_type)


def _check_holds(module: nn.Module, guards: Guards) -> None:
    if has_global_hooks():
        raise LeftAlone("a global module hook must see its children: it is fused once that is gone")
    if not guards.hold(module):
        if all(map(is_untouched, module.modules())):
            raise LeftAlone("its forward reads a tensor that is not registered with it")
        raise LeftAlone("its activation has a hook or a new forward: it is fused once that is gone")


def _for_both_modes(module: nn.Module, describe: Callable[[bool], str]) -> str:
    now, other = describe(module.training), describe(not module.training)
    return now + f"; in {'evaluation' if module.training else 'training'}, {other}" * (other != now)


def _outcome_of_experts(module: nn.Module, patched: PatchedExperts) -> Outcome:
    _check_holds(module, patched.activations[module.training].guards)
    if not patched.replaces(implementation := huggingface.implementation_of(module)):
        raise LeftAlone(
            f"its {implementation!r} implementation is not known to compute what fa.moe does: "
            "use model.set_experts_implementation('grouped_mm')"
        )
    for name, stack in zip(patched.names, tensors(module, patched.names)):
        # Under FSDP and transformers' parallelism, a DTensor is a plain tensor in a forward.
        if is_wrapper(stack) and not any_dtensor([stack]):
            raise LeftAlone(f"its {name} is a {type(stack).__name__}")
        if stack.dtype not in FLOAT_DTYPES:
            raise LeftAlone(f"its {name} is {stack.dtype}")
    if not patched.keeps_precision(implementation, stack.dtype, autocast=False):
        raise LeftAlone(f"its forward multiplies {stack.dtype} weights in another dtype")
    label = _for_both_modes(module, lambda mode: patched.activations[mode].fusion.match.label)
    text = f"{label}, with the experts' projections and routing"
    if not patched.keeps_precision(implementation, stack.dtype, autocast=True):
        text += " (not under autocast, which its forward overrides)"
    return Outcome(text, patched.recompute)


def _outcome_of_mlp(module: nn.Module, patched: PatchedForward) -> Outcome:
    _check_holds(module, patched.by_mode[module.training].guards)
    text = _for_both_modes(module, lambda mode: _describe(module, patched.by_mode[mode].fusions))
    recomputes = patched.recompute and any(
        _can_recompute(_as_it_runs(module, fusion).layers(module))
        for fusion in patched.by_mode[True].fusions
    )
    if patched.recompute and not recomputes:
        text += " (recompute=True has no effect, as it needs both projections)"
    if len(inspect.signature(patched.original).parameters) > 1 + len(patched.arguments):
        text += f" (only in calls that pass nothing but {', '.join(patched.arguments)})"
    return Outcome(text, recomputes, patched.needs_registry(module), _open_width(module, patched))


def _open_width(module: nn.Module, patched: PatchedForward) -> int | None:
    fused = patched.by_mode[False]
    fusion = fused.fusions[0]
    if not fused.is_one_call or fusion.last or regular_level(fusion.layers(module)) != FIRST:
        return None
    weight = fusion_level(fusion.layers(module))[1].gate.weight
    return None if is_wrapper(weight) else len(weight) // (2 if fusion.layout else 1)


def _as_it_runs(module: nn.Module, fusion: Fusion) -> Fusion:
    """Without its last layer, if a cast to that one's dtype must stay."""
    if not fusion.casts_for_last:
        return fusion
    level, operands, _, terms = fusion_level(fusion.layers(module))
    drops = (
        level == BOTH and terms is None and operands.gate.weight.dtype == operands.down.weight.dtype
    )
    return fusion if drops else dataclasses.replace(fusion, last=None, casts_for_last=False)


def _can_recompute(layers: list[Any]) -> bool:
    has_terms = fusion_level(layers)[3] is not None
    return layers[-1] is not None if has_terms else regular_level(layers) == BOTH


def _describe(module: nn.Module, fusions: list[Fusion]) -> str:
    texts = [
        f"{fusion.match.label}, {_describe_level(module, fusion)}"
        for fusion in fusions
        if not fusion.writes_for_a_hook(fusion_level(fusion.layers(module))[2])
    ]
    if not texts:
        raise LeftAlone("its activation writes to a hooked layer's result: pass inplace=False")
    return "; ".join(texts)


def _describe_level(module: nn.Module, fusion: Fusion) -> str:
    if (shorter := _as_it_runs(module, fusion)) is not fusion:
        cast = f"the input of {'.'.join(fusion.last or ())} is cast to its weight's dtype"
        return f"{_describe_level(module, shorter)} ({cast})"
    layers = fusion.layers(module)
    level, _, bases, terms = fusion_level(layers)
    if level != regular_level(layers) or (terms and _broadcasts(layers[:-1])):
        return f"{_LEVELS[ALONE]} (a weight is sparse, or a projection broadcasts)"
    if not fusion.firsts:
        return _LEVELS[level]
    named, through_peft = [], list[tuple[str, Any]]()
    is_watched = linear_is_watched() or modules_are_watched()
    for path, layer, base in zip((*fusion.firsts, fusion.last), layers, bases):
        name = ".".join(path or ())
        if base is not layer:
            named.append((f"{name}.base_layer", base))
        elif peft.is_lora(layer) and is_watched:
            through_peft.append((name, "a mode or an override of F.linear must see its calls"))
        elif peft.is_lora(layer):
            through_peft.append((name, parts_of(layer, None, path == fusion.last)))
        elif path:
            named.append((name, layer))
    obstacles = [_obstacle(*pair) for pair in named if not is_plain(pair[1])]
    # A call gives a wrapped weight to F.linear.
    fused = bases if terms else bases[: {ALONE: 0, FIRST: len(fusion.firsts), BOTH: None}[level]]
    for name, layer in named:
        if layer in fused and is_plain(layer) and is_opaque(layer.weight, None):
            level, obstacles = ALONE, [f"{name}'s weight is a {type(layer.weight).__name__}"]
            break
    reasons = "; ".join(obstacles[:1] + _through_peft(through_peft))
    return (_LEVELS_WITH_LORA if terms else _LEVELS)[level] + f" ({reasons})" * bool(reasons)


def _broadcasts(firsts: list[Any]) -> bool:
    return len(set(map(features_of, firsts))) > 1


def _through_peft(layers: list[tuple[str, Any]]) -> list[str]:
    """A phrase for each reason among the (name, reason) pairs."""
    reasons = dict.fromkeys(why for _, why in layers)
    names = (", ".join(name for name, why in layers if why == reason) for reason in reasons)
    return [f"PEFT runs {each}: {reason}" for each, reason in zip(names, reasons)]


def _obstacle(name: str, layer: nn.Module) -> str:
    kind = type(layer)
    if not is_plain_subclass(kind) and not is_conv1d(kind):
        return f"{name} is a {kind.__module__}.{kind.__name__}"
    if not is_untouched(layer):
        return f"{name} has a hook"
    if is_conv1d(kind) and not linear_is_watched():
        return f"{name}'s weight or bias is not a plain one"
    return "nn.Linear.forward or F.linear is overridden"
