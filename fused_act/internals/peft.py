"""The private names of PEFT's LoRA layers. The library is not imported."""

import functools
import os
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_act.internals import cpython, nn_modules, pytorch
from fused_act.internals.dynamo import constant_under_dynamo

_PACKAGE = "peft.tuners.lora."
LAYERS_MODULE = f"{_PACKAGE}layer"
# The forwards that compute base(x) + lora_B(lora_A(dropout(x))) * scaling, by file and name.
# Each maps to whether it casts x to the adapter's dtype under CUDA's autocast too.
_FORWARDS = {
    ("layer.py", "Linear.forward"): True,  # which torchao's layer inherits
    ("bnb.py", "Linear4bit.forward"): False,
    ("bnb.py", "Linear8bitLt.forward"): False,
}
# A later release whose forward reads any other attribute may compute something else.
_ATTRIBUTES = frozenset(
    (
        *("base_layer", "lora_A", "lora_B", "lora_dropout", "scaling", "active_adapters"),
        *("disable_adapters", "merged", "unmerge", "lora_variant", "forward"),
        *("_check_forward_args", "_mixed_batch_forward", "_cast_input_dtype"),
        *("pop", "keys", "weight", "dtype", "to", "clone", "is_autocast_enabled"),
    )
)
_CAST_FILE = os.path.join("peft", "tuners", "tuners_utils.py")
_CHILDREN = "base_layer", "lora_A", "lora_B", "lora_dropout"
# How a ParamWrapper adds its adapter to a parameter, and the attributes that the first two read.
_WRAPPER_METHODS = "forward", "_activate_lora", "get_delta_factors"
_WRAPPER_READS = {
    *("base_layer", "lora_A", "active_adapters", "disable_adapters", "merged", "unmerge", "pop"),
    *("_check_forward_args", "_activate_lora", "get_delta_factors", "get_delta_weight", "dtype"),
    *("parameter_name", "num_experts", "get_param", "get_base_layer", "__class__", "__name__"),
    *("utils", "parametrize", "register_parametrization", "cached", "_remove_parametrizations"),
    *("parametrizations", "original", "requires_grad", "requires_grad_"),
}
# PEFT's class once it is imported, and those methods if they are known.
_wrappers = SimpleNamespace(kind=(), methods=())


class ActiveAdapter(NamedTuple):
    a: nn.Module
    b: nn.Module
    dropout: nn.Module
    scaling: Any
    always_casts: bool  # see ``_FORWARDS``


class StackAdapter(NamedTuple):
    """That of a ParamWrapper, whose two nn.Linear hold the factors of all experts."""

    parameter: str
    a: nn.Module
    b: nn.Module
    scaling: Any
    experts: int
    transposed: bool  # whether the parameter gets (b @ a).mT


def stacked_factors(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Views of those two weights: (E, r, in) and (E, out, r)."""
    return a.view(experts, -1, a.shape[1]), b.view(b.shape[0], -1, experts).permute(2, 0, 1)


def is_lora(layer: object) -> bool:
    """Whether it is one of PEFT's own LoRA layers, of any kind."""
    return type(layer).__module__.startswith(_PACKAGE)


def parts_of(layer: Any) -> tuple[Any, ActiveAdapter | None] | str:
    """What a call of the LoRA layer would run now: its base layer, and any adapter.

    If it would do anything else, this returns the reason.
    """
    if (always_casts := _always_casts(type(layer).forward)) is None:
        return "its forward is not a known one"
    if not nn_modules.is_untouched(layer):  # That is also how it is given adapter_names.
        return "it has a hook or a new forward"
    base, all_a, all_b, dropouts = nn_modules.children(layer, _CHILDREN)
    if isinstance(names := _active_names(layer, all_a), str):
        return names
    if not names:
        return base, None
    (name,) = names
    if name in layer.lora_variant:
        return "its adapter is a variant, such as DoRA"
    if not layer.cast_input_dtype_enabled:
        return "its input's cast is disabled"
    if "_cast_input_dtype" in layer.__dict__ or not _is_pefts_cast(type(layer)._cast_input_dtype):
        return "it casts its input in its own way"
    modules = all_a[name], all_b[name], dropouts[name]
    return base, ActiveAdapter(*modules, layer.scaling[name], always_casts)


def _active_names(layer: Any, all_a: nn.ModuleDict) -> list[str] | str:
    """That of the one adapter that a call would add, or none. Otherwise, what it does instead."""
    if layer.merged:
        return "it has a disabled adapter to unmerge" if layer.disable_adapters else []
    if layer.disable_adapters:
        return []
    names = [name for name in layer.active_adapters if name in all_a]
    return "it has several active adapters" if len(names) > 1 else names


@constant_under_dynamo
def _is_pefts_cast(method: object) -> bool:
    return cpython.file_of(method).endswith(_CAST_FILE)


@constant_under_dynamo
def _always_casts(forward: Any) -> bool | None:
    """None for an unknown forward."""
    return _look_up(forward)


@functools.cache
def _look_up(forward: Any) -> bool | None:
    # By its file, since an override may copy its name and its module's.
    folder, file = os.path.split(cpython.file_of(forward))
    is_pefts = folder.endswith(os.path.join(*_PACKAGE.split(".")[:-1]))
    read = cpython.attributes_read(forward)
    if not is_pefts or not {"lora_variant", "_cast_input_dtype"} <= read <= _ATTRIBUTES:
        return None
    return _FORWARDS.get((file, forward.__qualname__))


def unwrapped(layer: Any) -> tuple[list[nn.Module], nn.Module]:
    """The ParamWrappers that it is a nest of, from the outside in, and the module in them."""
    wrappers = []
    while isinstance(layer, _wrappers.kind):
        wrappers.append(layer)
        layer = nn_modules.descendant(layer, _CHILDREN[:1])
    return wrappers, layer


def stack_adapter_of(wrapper: Any) -> StackAdapter | str | None:
    """What the ParamWrapper's forward would add now. If it would do anything else, the reason."""
    has_own = "_activate_lora" in wrapper.__dict__ or "get_delta_factors" in wrapper.__dict__
    if has_own or not _are_known(*_methods_of(type(wrapper))):
        return "its forward is not a known one"
    _, all_a, all_b, _ = nn_modules.children(wrapper, _CHILDREN)
    if isinstance(names := _active_names(wrapper, all_a), str):
        return names
    if not names:
        return None
    (name,) = names
    layout = wrapper.num_experts, not wrapper._did_swap_in_out_features
    return StackAdapter(
        wrapper.parameter_name, all_a[name], all_b[name], wrapper.scaling[name], *layout
    )


def _methods_of(kind: object) -> list[Any]:
    return [getattr(kind, name, None) for name in _WRAPPER_METHODS]


@constant_under_dynamo
def _are_known(*methods: object) -> bool:
    return bool(methods == _wrappers.methods)


def precede_wrappers(layers: ModuleType, attempt: Callable[..., Tensor | None]) -> None:
    """If their code is known, ParamWrappers run it only when ``attempt`` returns None."""
    kind: Any = getattr(layers, "ParamWrapper", ())
    _wrappers.kind = kind
    pefts, activate, factors = _methods_of(kind)
    generator = getattr(activate, "__wrapped__", None)  # of a context manager
    is_pefts = {*map(cpython.file_of, (pefts, generator, factors))} == {layers.__file__}
    read = cpython.attributes_read(pefts) | cpython.attributes_read(generator)
    if not (is_pefts and read == _WRAPPER_READS and _has_known_layout(kind)):
        return

    @functools.wraps(pefts)
    def forward(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if (y := attempt(self, (x, *args), kwargs)) is not None:
            return y
        if torch.compiler.is_compiling() or self.get_param().is_inference():
            return pefts(self, x, *args, **kwargs)
        # Its parametrization counts as a write to the stack, which a fused call may have saved.
        with pytorch.keeping_version(self.get_param()):
            return pefts(self, x, *args, **kwargs)

    kind.forward, _wrappers.methods = forward, (forward, activate, factors)


def _has_known_layout(kind: Any) -> bool:
    """Asks PEFT for the factors of a stand-in. Another layout could have the same shapes."""
    a, b = torch.arange(72, device="cpu").view(2, 6, 6)
    all_a, all_b = ({"": SimpleNamespace(weight=weight)} for weight in (a, b))
    wrapper = SimpleNamespace(
        lora_A=all_a, lora_B=all_b, scaling={"": 5}, num_experts=3, get_param=lambda: a
    )
    a, b = stacked_factors(a, b, 3)
    for swapped, update in ((True, b @ a), (False, (b @ a).mT)):
        wrapper._did_swap_in_out_features = swapped
        left, right, scaling = kind.get_delta_factors(wrapper, "")
        if not torch.equal(scaling * left @ right, 5 * update):
            return False
    return True
