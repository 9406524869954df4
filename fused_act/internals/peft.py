"""The private names of PEFT's LoRA layers. The library is not imported."""

import functools
import os
from typing import Any, NamedTuple

from torch import nn

from fused_act.internals import cpython, nn_modules
from fused_act.internals.dynamo import constant_under_dynamo

_PACKAGE = "peft.tuners.lora."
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


class ActiveAdapter(NamedTuple):
    a: nn.Module
    b: nn.Module
    dropout: nn.Module
    scaling: object
    always_casts: bool  # see ``_FORWARDS``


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
        return "it has a hook"
    base, all_a, all_b, dropouts = nn_modules.children(layer, _CHILDREN)
    if layer.disable_adapters and layer.merged:
        return "it has a disabled adapter to unmerge"
    names = [name for name in layer.active_adapters if name in all_a]
    if layer.disable_adapters or layer.merged or not names:
        return base, None
    if len(names) > 1:
        return "it has several active adapters"
    (name,) = names
    if name in layer.lora_variant:
        return "its adapter is a variant, such as DoRA"
    if not layer.cast_input_dtype_enabled:
        return "its input's cast is disabled"
    if "_cast_input_dtype" in layer.__dict__ or not _is_pefts_cast(type(layer)._cast_input_dtype):
        return "it casts its input in its own way"
    modules = all_a[name], all_b[name], dropouts[name]
    return base, ActiveAdapter(*modules, layer.scaling[name], always_casts)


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
