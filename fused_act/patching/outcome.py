"""What a patched module will run as it stands now, in the words of the report."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from fused_act.functional import is_wrapper
from fused_act.integrations.dtensor.rules import any_dtensor
from fused_act.internals import huggingface
from fused_act.internals.pytorch import has_global_hooks, is_untouched
from fused_act.matching import LeftAlone
from fused_act.nn.fusion import ALONE, BOTH, FIRST, depth_of, linears_are_watched
from fused_act.patching.fused_call import Fusion
from fused_act.patching.plan import Plan

_DEPTHS = ("alone", "with the first projection", "with both projections")


class Outcome(NamedTuple):
    text: str
    recomputes: bool


def outcome_of(module: nn.Module, plan: Plan) -> Outcome:
    """Raises ``LeftAlone`` if no op of ours would run."""
    program = plan.programs[module.training]
    if plan.method != "forward" and (reason := huggingface.why_gate_is_not_called(module)):
        raise LeftAlone(reason)
    if has_global_hooks():
        raise LeftAlone("a global module hook must see its children: it is fused once that is gone")
    if not program.guards.hold(module):
        if all(map(is_untouched, module.modules())):
            raise LeftAlone("its forward reads a tensor that is not registered with it")
        raise LeftAlone("its activation has a hook or a new forward: it is fused once that is gone")
    now, other = (
        _describe(module, plan.programs[training].fusions)
        for training in (module.training, not module.training)
    )
    text = now + f"; in {'evaluation' if module.training else 'training'}, {other}" * (other != now)
    recomputes = plan.recompute and any(
        depth_of(*fusion.layers(module)) == BOTH for fusion in plan.programs[True].fusions
    )
    if plan.method != "forward":
        text += f", in {plan.method}"
    if plan.recompute and not recomputes:
        text += " (recompute=True has no effect, as it needs both projections)"
    if len(inspect.signature(plan.original).parameters) > 1 + len(plan.arguments):
        text += f" (only in calls that pass nothing but {', '.join(plan.arguments)})"
    return Outcome(text, recomputes)


def _describe(module: nn.Module, fusions: list[Fusion]) -> str:
    texts = []
    for fusion in fusions:
        firsts, last = fusion.layers(module)
        if fusion.writes_for_a_hook(firsts):
            continue
        depth = depth_of(firsts, last)
        note = _why_not_deeper(module, fusion, depth)
        if wrapped := _wrapped_weight(module, fusion, depth):
            depth, note = ALONE, wrapped
        texts.append(f"{fusion.match.label}, {_DEPTHS[depth]}" + f" ({note})" * bool(note))
    if not texts:
        raise LeftAlone("its activation writes to a hooked layer's result: pass inplace=False")
    return "; ".join(texts)


def _named_layers(module: nn.Module, fusion: Fusion) -> list[tuple[str, Any]]:
    firsts, last = fusion.layers(module)
    pairs = zip((*fusion.firsts, fusion.last), (*firsts, last))
    return [(".".join(path), layer) for path, layer in pairs if path]


def _wrapped_weight(module: nn.Module, fusion: Fusion, depth: int) -> str | None:
    """The linear functions give such a weight to F.linear. FSDP's is whole again in a forward."""
    count = {ALONE: 0, FIRST: len(fusion.firsts), BOTH: None}[depth]
    for name, layer in _named_layers(module, fusion)[:count]:
        if is_wrapper(layer.weight) and not any_dtensor([layer.weight]):
            return f"{name}'s weight is a {type(layer.weight).__name__}"
    return None


def _why_not_deeper(module: nn.Module, fusion: Fusion, depth: int) -> str | None:
    if depth == BOTH or not fusion.firsts:
        return None
    if linears_are_watched():
        return "nn.Linear.forward or F.linear is overridden"
    for name, layer in _named_layers(module, fusion):
        if type(layer) is not nn.Linear:
            return f"{name} is a {type(layer).__module__}.{type(layer).__name__}"
        if not is_untouched(layer):
            return f"{name} has a hook"
    return None
