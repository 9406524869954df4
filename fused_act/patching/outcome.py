"""What a module will run as it stands now, or why it is left alone, in the words of the report."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from fused_act.formula.isolation import in_clean_state
from fused_act.internals import huggingface, nn_modules, peft, quantizers
from fused_act.matching import LeftAlone
from fused_act.matching.nodes import ACTIVATIONS, name_of
from fused_act.nn.fp8_layers import is_taken
from fused_act.nn.fusion import ALONE, BOTH, FIRST, fusion_level, is_plain, regular_level
from fused_act.nn.lora_layers import is_opaque, parts_of
from fused_act.ops.checks import FLOAT_DTYPES, ORDINARY
from fused_act.patching import experts_lora, survey, tracing
from fused_act.patching.forward import FusedForward, Patched, PatchedForward
from fused_act.patching.fused_call import Fusion
from fused_act.patching.rules import HasOwnBackward, Untraceable
from fused_act.patching.stacked_experts import PatchedExperts
from fused_act.patching.subgraphs import NOT_AN_MLP

_LEVELS = ("alone", "with the first projection", "with both projections")
_LEVELS_WITH_LORA = ("with LoRA", *(f"{level} and LoRA" for level in _LEVELS[1:]))
_COMPILE = 'use torch.compile(model, backend="fused_act")'
_LIGERS = "it is Liger's: give Liger swiglu=False, or for Gemma geglu=False"


class Outcome(NamedTuple):
    text: str
    recomputes: bool
    needs_registry: bool = False


def outcome_of(module: nn.Module, patched: Patched, wrappers: list[nn.Module]) -> Outcome:
    """Raises ``LeftAlone`` if no op of ours would run. The wrappers are PEFT's, around it."""
    if nn_modules.has_global_hooks() and not patched.is_fp8:
        raise LeftAlone("a global module hook must see its children: it is fused once that is gone")
    if not patched.by_mode[module.training].guards.hold(module):
        if all(map(nn_modules.is_untouched, module.modules())):
            raise LeftAlone("its forward reads a tensor that is not registered with it")
        raise LeftAlone("its activation has a hook or a new forward: it is fused once that is gone")
    if isinstance(patched, PatchedForward):
        return _outcome_of_mlp(module, patched)
    assert isinstance(patched, PatchedExperts)
    return _outcome_of_experts(module, patched, wrappers)


def why_skipped(module: nn.Module, reason: LeftAlone, is_root: bool) -> str | None:
    """For a module with projections. None if it is neither attention nor seems to hold an MLP."""
    if survey.is_attention(module):
        has_mlp = any("mlp" in name for name, _ in module.named_children())
        return "it is attention" + ", whose projections also hold an MLP's" * has_mlp
    is_block, layers = survey.is_block(module), survey.layers_of_mlps(module)
    is_unknown = isinstance(reason, Untraceable)
    if not (is_root and is_block) and not _seems_an_mlp(module, reason):
        return None
    if _is_ligers(module):
        return _LIGERS
    compiles = any(map(_has_plain_weights, layers)) and (is_unknown or _hides_activation(module))
    compiles = compiles and not (is_block and isinstance(reason, HasOwnBackward))
    if is_block or not is_unknown:
        return f"{reason}; {_COMPILE}" if compiles else str(reason)
    fix = f"{_COMPILE}, or " * compiles
    return f"it runs more than an MLP: {fix}give its MLP a module of its own"


def _is_ligers(module: nn.Module) -> bool:
    """Once Liger has patched a model, the process builds that family with Liger's classes."""
    return type(module).__module__.startswith("liger_kernel.")


def _seems_an_mlp(module: nn.Module, reason: LeftAlone) -> bool:
    if huggingface.is_experts(type(module)):
        return True
    if survey.is_norm(module):
        return False
    has_both, activates = bool(survey.layers_of_mlps(module)), str(reason) not in NOT_AN_MLP
    if not survey.is_block(module):
        return has_both and activates
    if isinstance(reason, Untraceable):
        return has_both or survey.may_be_first_half(module)
    return has_both or activates


def _hides_activation(module: nn.Module) -> bool:
    """Whether a child that is no activation by itself, as it also splits its input, calls one."""

    def activations(inlines: Callable[[nn.Module], bool]) -> int:
        graph = in_clean_state(lambda: tracing.trace(module, forward, False, inlines)).graph
        return sum(name_of(node) in ACTIVATIONS for node in graph.nodes)

    def is_stateless(child: nn.Module) -> bool:
        return tracing.has_usual_call(child) and next(child.parameters(), None) is None

    forward = inspect.getattr_static(getattr(type(module), "_unpatched", type(module)), "forward")
    with contextlib.suppress(LeftAlone):
        return not activations(tracing.is_activation) and activations(is_stateless) > 0
    return False


def why_no_candidate(module: nn.Module) -> str | None:
    """For a module without projections. None unless it seems to be an MLP all the same."""
    if quantizers.has_mxfp4_experts(module):
        return quantizers.FOUR_BITS
    if survey.has_mlp_of_convolutions(module):
        return "its projections are convolutions: use nn.Linear, channels last"
    if not survey.has_mlp_of_parameters(module):
        return None
    if survey.is_attention(module):
        return "it is attention"
    if _is_ligers(module):
        return _LIGERS
    if not _has_plain_weights(module):
        return "it does its own matmuls, on quantised or sharded weights"
    if any(p.ndim > 2 for p in module.parameters()):
        fix = f"{_COMPILE} if they are grouped_mm, or call fa.mlp or fa.moe there"
    else:
        fix = f"{_COMPILE}, or call fa.mlp there"
    return f"it does its own matmuls, without nn.Linear: {fix}"


def _has_plain_weights(module: nn.Module) -> bool:
    """False if they are quantised or sharded, which the compiler leaves alone too."""
    return all(type(p) in ORDINARY and p.dtype in FLOAT_DTYPES for p in module.parameters())


def _for_both_modes(
    module: nn.Module, patched: Patched, describe: Callable[[FusedForward], str]
) -> str:
    now, other = (
        describe(patched.by_mode[each]) for each in (module.training, not module.training)
    )
    return now + f"; in {'evaluation' if module.training else 'training'}, {other}" * (other != now)


def _outcome_of_experts(
    module: nn.Module, patched: PatchedExperts, wrappers: list[nn.Module]
) -> Outcome:
    if not patched.replaces(implementation := huggingface.implementation_of(module)):
        raise LeftAlone(
            f"its {implementation!r} implementation is not known to compute what fa.moe does: "
            "use model.set_experts_implementation('grouped_mm')"
        )
    for name, stack in zip(patched.names, nn_modules.tensors(module, patched.names)):
        if is_opaque(stack, None):
            raise LeftAlone(f"its {name} is a {type(stack).__name__}")
        if stack.dtype not in FLOAT_DTYPES and not patched.is_fp8:
            raise LeftAlone(f"its {name} is {stack.dtype}")
    if not patched.keeps_precision(implementation, stack.dtype, autocast=False):
        raise LeftAlone(f"its forward multiplies {stack.dtype} weights in another dtype")
    label = _for_both_modes(module, patched, lambda fused: fused.fusions[0].match.label)
    text, adapters = f"{label}{' in FP8' * patched.is_fp8}, with the experts' projections", None
    if wrappers:
        adapters = experts_lora.adapters_of(wrappers, module, patched, None)
    if isinstance(adapters, str):
        result = "its LoRA raises" if patched.is_fp8 else "PEFT merges its LoRA into a copy"
        text += f" and routing ({result}: {adapters})"
    else:
        text += ", routing and LoRA" if adapters else " and routing"
    if not patched.keeps_precision(implementation, stack.dtype, autocast=True):
        text += " (not under autocast, which its forward overrides)"
    return Outcome(text, patched.recompute)


def _outcome_of_mlp(module: nn.Module, patched: PatchedForward) -> Outcome:
    text = _for_both_modes(module, patched, lambda fused: _describe(module, fused.fusions))
    in_training = (fusion.layers(module) for fusion in patched.by_mode[True].fusions)
    recomputes = patched.recompute and any(map(_can_recompute, in_training))
    if patched.recompute and not recomputes:
        text += " (recompute=True has no effect, as it needs both projections)"
    if len(inspect.signature(patched.original).parameters) > 1 + len(patched.arguments):
        text += f" (only in calls that pass nothing but {', '.join(patched.arguments)})"
    if _is_first_half(module, patched.by_mode[False]):
        text += f" (if the last is in another module, {_COMPILE})"
    return Outcome(text, recomputes, patched.needs_registry(module))


def _is_first_half(module: nn.Module, fused: FusedForward) -> bool:
    """Whether it only projects its input to another width and activates that, as in BERT."""
    layers = fused.fusions[0].layers(module)
    if not fused.tensors_of or layers[-1] is not None or regular_level(layers) != FIRST:
        return False
    outputs, inputs = fusion_level(layers)[1].gate.weight.shape
    return outputs != inputs and _has_plain_weights(module)


def _can_recompute(layers: list[Any]) -> bool:
    has_terms = fusion_level(layers)[3] is not None
    return layers[-1] is not None if has_terms else regular_level(layers) == BOTH


def _describe(module: nn.Module, fusions: list[Fusion]) -> str:
    texts = [
        f"{_label(fusion, module)}, {_describe_level(fusion, fusion.layers(module))}"
        for fusion in fusions
        if not fusion.writes_for_a_hook(fusion_level(fusion.layers(module))[2])
    ]
    if not texts:
        raise LeftAlone("its activation writes to a hooked layer's result: pass inplace=False")
    return "; ".join(texts)


def _label(fusion: Fusion, module: nn.Module) -> str:
    bases = fusion_level(fusion.layers(module))[2]
    return fusion.match.label + " in FP8" * any(map(is_taken, bases))


def _describe_level(fusion: Fusion, layers: list[Any]) -> str:
    level, _, bases, terms = fusion_level(layers)
    broadcasts = terms and len(set(map(survey.features_of, layers[:-1]))) > 1
    if level != regular_level(layers) or broadcasts:
        return f"{_LEVELS[ALONE]} ({_why_irregular(bases)})"
    # A call gives a wrapped weight to F.linear.
    fused = bases if terms else bases[: {ALONE: 0, FIRST: -1, BOTH: None}[level]]
    obstacles, through_peft = [], dict[str, list[str]]()
    for path, layer, base in zip((*fusion.firsts, fusion.last), layers, bases):
        if path is None or not fusion.firsts:
            continue
        name = ".".join(path) + ".base_layer" * (base is not layer)
        if peft.is_lora(base):
            through_peft.setdefault(_why_through_peft(base, path == fusion.last), []).append(name)
        elif not is_plain(base):
            obstacles.append(_obstacle(name, base))
        elif base in fused and not is_taken(base) and is_opaque(base.weight, None):
            level, obstacles, fused = (
                ALONE,
                [f"{name}'s weight is a {type(base.weight).__name__}"],
                [],
            )
    reasons = [f"PEFT runs {', '.join(names)}: {why}" for why, names in through_peft.items()]
    text = "; ".join(obstacles[:1] + reasons)
    return (_LEVELS_WITH_LORA if terms else _LEVELS)[level] + f" ({text})" * bool(text)


def _why_irregular(bases: Sequence[Any]) -> str:
    if len(set(map(is_taken, bases[:-1]))) > 1:
        return "only one of gate and up is FP8"
    return "a weight is sparse, or a projection broadcasts"


def _why_through_peft(layer: nn.Module, is_last: bool) -> str:
    if nn_modules.linear_is_watched() or nn_modules.modules_are_watched():
        return "a mode or an override of F.linear must see its calls"
    return str(parts_of(layer, None, is_last))


def _obstacle(name: str, layer: object) -> str:
    kind = type(layer)
    if not isinstance(layer, nn.Module):
        return f"the input of {name} is cast to its weight's dtype"
    if quantizers.is_compressed(layer) and not is_taken(layer):
        return f"compressed-tensors runs {name}"
    if not (nn_modules.is_plain_subclass(kind) or nn_modules.is_conv1d(kind) or is_taken(layer)):
        return f"{name} is a {kind.__module__}.{kind.__name__}"
    if not nn_modules.is_untouched(layer, but_for_forward=not huggingface.has_device_hook(layer)):
        return f"{name} has a hook"
    if not nn_modules.is_untouched(layer):
        return f"{huggingface.replacer_of(layer)} has replaced the forward of {name}"
    if nn_modules.is_conv1d(kind) and not nn_modules.linear_is_watched():
        return f"{name}'s weight or bias is not a plain one"
    return "nn.Linear.forward or F.linear is overridden"
