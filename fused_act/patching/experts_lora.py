"""Runs PEFT's wrappers around stacked experts as one ``fa.moe`` with low-rank terms.

Their own forward merges the adapter into a copy of all experts before it calls them. They may come
after ``fa.patch``, or without it, so their class gets a forward that tries ours first.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fused_act.functional import LoRA
from fused_act.internals import huggingface, nn_modules, peft
from fused_act.internals.nn_modules import stored_weight
from fused_act.internals.optional import Integration
from fused_act.nn.lora_layers import why_not_a_term
from fused_act.ops.checkpoints import as_in_forward
from fused_act.patching import experts_interface, swap, tracing
from fused_act.patching.stacked_experts import PatchedExperts

_PEFT = Integration("PEFT's target_parameters", "PEFT runs the experts' adapters")
_Adapters = dict[str, peft.StackAdapter]  # by their stacks' names


def adapters_of(
    wrappers: list[nn.Module], experts: nn.Module, patched: PatchedExperts, x: Tensor | None
) -> _Adapters | str:
    """Those that a call of the first wrapper would add now, or why it must run through PEFT."""
    adapters: _Adapters = {}
    for wrapper in wrappers:
        if isinstance(adapter := peft.stack_adapter_of(wrapper), str):
            return adapter
        if adapter is None:
            continue
        if (name := adapter.parameter) not in patched.names[:2] or name in adapters:
            return f"{name} is not one of the two stacks, or is wrapped twice"
        # For a single expert, PEFT lays the update out as for an nn.Linear.
        if adapter.experts == 1 or adapter.experts != experts.num_experts:
            return "it has one expert, or not the adapter's number"
        a, b = stored_weight(adapter.a), stored_weight(adapter.b)
        if reason := why_not_a_term(a, b, adapter.scaling, x):
            return reason
        adapters[name] = adapter
    if adapters:
        for skipped in (*wrappers[1:], experts):
            if not (nn_modules.is_untouched(skipped) and tracing.has_usual_call(skipped)):
                return "the experts or an inner wrapper have a hook"
        if is_parametrized(experts):  # as they are while PEFT runs an outer wrapper
            return "the experts have a parametrization"
    return adapters


def _attempt(wrapper: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Returns None to leave the call to PEFT."""
    wrappers, experts = peft.unwrapped(wrapper)
    patched = swap.experts_patch_of(experts) or experts_interface.experts_patch_of(experts)
    if patched is None or not (inputs := huggingface.experts_inputs(args, kwargs)):
        return None
    adapters = as_in_forward(adapters_of(wrappers, experts, patched, inputs[0]), wrapper)
    if not adapters:
        return None
    y = None
    if not isinstance(adapters, str):
        loras = [_lora(adapters.get(name), patched.transposed) for name in patched.names[:2]]
        y = patched.run(experts, huggingface.implementation_of(experts), inputs, loras)
    if y is None and patched.is_fp8:
        why = adapters if isinstance(adapters, str) else "they have changed, or the call is unusual"
        raise RuntimeError(
            f"The LoRA of these FP8 experts cannot be fused: {why}. PEFT would add it to their FP8 "
            "data without the scales, which gives wrong numbers."
        )
    return y


def _lora(adapter: peft.StackAdapter | None, stacks_are_transposed: bool) -> LoRA | None:
    if adapter is None:
        return None
    a, b = peft.stacked_factors(stored_weight(adapter.a), stored_weight(adapter.b), adapter.experts)
    if adapter.transposed != stacks_are_transposed:
        a, b = b.transpose(1, 2), a.transpose(1, 2)
    return LoRA(a, b, adapter.scaling)


_PEFT.when_imported(peft.LAYERS_MODULE, lambda layers: peft.precede_wrappers(layers, _attempt))
