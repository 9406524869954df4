"""``experts_implementation="fused_act"``, which is registered once transformers is imported."""

import warnings
import weakref
from types import ModuleType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from fused_act.internals import huggingface, pytorch
from fused_act.internals.dynamo_variables import traced_object
from fused_act.internals.optional import Integration
from fused_act.matching import LeftAlone
from fused_act.patching import swap
from fused_act.patching.stacked_experts import PatchedExperts

_NAME = huggingface.OUR_IMPLEMENTATION
_TRANSFORMERS = Integration("transformers", f"experts_implementation={_NAME!r} is not available")
# Each module is recognised at its first call, and keeps nothing of ours.
_recognised = weakref.WeakKeyDictionary[nn.Module, PatchedExperts | None]()
# Those that graphs use. Unlike a dict's, a module's entries may be added while Dynamo traces.
_compiled = ModuleType(f"{__name__}.compiled")


def _experts_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        patched = getattr(_compiled, name) if (name := _recognise_traced()) else None
    else:
        patched = _recognise(module)
    inputs = huggingface.experts_inputs(args, kwargs)
    if patched is not None and inputs and (y := patched.run(module, _NAME, inputs)) is not None:
        return y
    default = huggingface.default_implementation(huggingface.experts_interface())
    return default(module, *args, **kwargs)


def _recognise(module: nn.Module) -> PatchedExperts | None:
    if module not in _recognised:
        patched: Any = None
        try:
            patched = swap.recognise(module, recompute=False)
        except LeftAlone as reason:
            kind = type(module).__name__
            warnings.warn(f"fused_act leaves {kind} to transformers: {reason}", stacklevel=2)
        _recognised[module] = patched
    return _recognised[module]


@pytorch.constant_under_dynamo
def _recognise_traced() -> str:
    """Recognises the caller's module, and returns the result's name in ``_compiled``."""
    module = traced_object("module")
    patched = None if module is None else _recognise(module)
    # The graph may serve other modules too, and Dynamo cannot guard on their closures.
    if patched is None or any(each.guards.closures for each in patched.activations):
        return ""
    setattr(_compiled, name := f"experts_{id(patched)}", patched)
    return name


def _register(module: ModuleType) -> None:
    huggingface.interface_in(module).register(_NAME, _experts_forward)


def _register_for_fp8(module: ModuleType) -> None:
    """Quantised experts have an interface of their own, which must know the name too."""
    interface = huggingface.interface_in(module)
    interface.register(_NAME, huggingface.default_implementation(interface))


_TRANSFORMERS.when_imported(huggingface.EXPERTS_MODULE, _register)
_TRANSFORMERS.when_imported(huggingface.FP8_MODULE, _register_for_fp8)
