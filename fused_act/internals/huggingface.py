"""The private names of transformers and accelerate. Neither library is imported."""

import inspect
from typing import Any

from fused_act.internals import cpython

# transformers' stacked experts call this method between their two grouped GEMMs.
EXPERTS_GATE = "_apply_gate"
# When accelerate hooks a module, it moves the module's bound forward to this attribute.
HOOKED_FORWARD = "_old_forward"


def has_device_hook(module: Any) -> bool:
    """Whether accelerate moves the module's inputs and weights to a device before each call."""
    return type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"


def why_gate_is_not_called(experts: Any) -> str | None:
    """None if a call of the stacked experts runs their ``EXPERTS_GATE`` method."""
    if not getattr(experts, "has_gate", True):
        return "its experts have no gate, and only a gate is fused in stacked experts"
    name = getattr(getattr(experts, "config", None), "_experts_implementation", None) or "eager"
    if name in ("grouped_mm", "batched_mm", "auto"):
        return None
    own_forward = inspect.unwrap(type(experts).forward)
    if name == "eager" and EXPERTS_GATE in cpython.attributes_read(own_forward):
        return None
    return (
        f"its {name!r} implementation does not call {EXPERTS_GATE}: "
        "use model.set_experts_implementation('grouped_mm')"
    )
