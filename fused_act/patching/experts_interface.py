"""``experts_implementation="fused_act"``, which is registered once transformers is imported."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fused_act.formula.isolation import in_clean_state
from fused_act.internals import dynamo, huggingface
from fused_act.internals.optional import Integration
from fused_act.matching import LeftAlone
from fused_act.patching import swap
from fused_act.patching.fused_call import Request
from fused_act.patching.replicas import own_precision
from fused_act.patching.stacked_experts import PatchedExperts

_NAME = huggingface.OUR_IMPLEMENTATION
_TRANSFORMERS = Integration("transformers", f"experts_implementation={_NAME!r} is not available")


class _Recognised(NamedTuple):
    patched: PatchedExperts | None = None
    # The module's own forward, if that chooses its precision. No other may then stand in for it.
    loop: Callable[..., Tensor] | None = None


class _Generation(threading.local):
    def __init__(self) -> None:
        self.decoding = False  # on an accelerator


_generation = _Generation()
# Each module is recognised at its first call, and keeps nothing of ours.
_recognised = weakref.WeakKeyDictionary[nn.Module, _Recognised]()
# Those that graphs use. Unlike a dict's, a module's entries may be added while Dynamo traces.
_compiled = ModuleType(f"{__name__}.compiled")


def _experts_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    patched, loop = _look_up(module)
    inputs = huggingface.experts_inputs(args, kwargs)
    if patched is not None and inputs and (y := patched.run(module, _NAME, inputs)) is not None:
        return y
    if loop is not None:
        return loop(module, *args, **kwargs)
    return _default_forward(module, *args, **kwargs)


def experts_patch_of(module: nn.Module) -> PatchedExperts | None:
    """The one that its class's forward would try, if that leads here."""
    if not huggingface.is_dispatcher(type(module).forward):
        return None
    is_ours = huggingface.implementation_of(module) == _NAME
    is_ours = is_ours and huggingface.interface_of(module).get(_NAME) is _experts_forward
    return _look_up(module)[0] if is_ours else None


def _look_up(module: nn.Module) -> tuple[PatchedExperts | None, Callable[..., Tensor] | None]:
    if not is_dynamo_compiling():
        return _recognise(module)
    return getattr(_compiled, name) if (name := _recognise_traced()) else (None, None)


def _default_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    interface, decoding = huggingface.interface_of(module), _generation.decoding
    return huggingface.default_implementation(interface, decoding)(module, *args, **kwargs)


def _recognise(module: nn.Module) -> _Recognised:
    if module not in _recognised:
        kind, patched = type(module), None
        try:
            patched = cast(PatchedExperts, swap.recognise(module, Request()))
        except LeftAlone as why:
            warnings.warn(f"fused_act leaves {kind.__name__} to transformers: {why}", stacklevel=2)
        own = patched.own_precision if patched else in_clean_state(lambda: own_precision(module))
        if patched and any(own):
            cases = [*map(str, own[0]), *["autocast"] * bool(own[1])]
            warnings.warn(
                f"fused_act leaves {kind.__name__} to its own forward with {' or '.join(cases)}, "
                "where that chooses its GEMMs' dtype",
                stacklevel=2,
            )
        loop = huggingface.experts_loop(kind) if any(own) else None
        _recognised[module] = _Recognised(patched, loop)
    return _recognised[module]


@dynamo.constant_under_dynamo
def _recognise_traced() -> str:
    """Recognises the caller's module, and returns the result's name in ``_compiled``."""
    if (module := dynamo.traced_object("module")) is None:
        return ""
    found = _recognise(module)
    setattr(_compiled, name := f"experts_{id(found.patched)}_{id(found.loop)}", (*found,))
    return name


@contextlib.contextmanager
def _while_decoding(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Iterator[None]:
    before, _generation.decoding = _generation.decoding, model.device.type != "cpu"
    try:
        with wrapped(*args, **kwargs):
            yield
    finally:
        _generation.decoding = before


def _register(module: ModuleType) -> None:
    huggingface.experts_interface().register(_NAME, _experts_forward)


def _register_for_fp8(module: ModuleType) -> None:
    """Quantised experts have an interface of their own, which must know the name too."""
    if huggingface.takes_new_implementations():
        huggingface.fp8_interface().register(_NAME, _experts_forward)


_TRANSFORMERS.when_imported(huggingface.MODELS_MODULE, huggingface.explain_if_old)
_TRANSFORMERS.when_imported(huggingface.EXPERTS_MODULE, _register)
_TRANSFORMERS.when_imported(huggingface.FP8_MODULE, _register_for_fp8)
_TRANSFORMERS.when_imported(
    huggingface.GENERATION_MODULE, lambda module: huggingface.wrap_decoding(module, _while_decoding)
)
