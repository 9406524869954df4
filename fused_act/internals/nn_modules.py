"""nn.Module's private tables: its children, its tensors and its hooks."""

import operator
import os
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear
from torch.nn.utils.parametrize import type_before_parametrizations

from fused_act.internals import cpython, huggingface
from fused_act.internals.dynamo import constant_under_dynamo, stays_true
from fused_act.internals.pytorch import MODULES, aten_linear, has_function_mode, is_aten_binding

# The dictionaries in which an nn.Module stores its children and its tensors.
CHILD_TABLE, TENSOR_TABLES = "_modules", ("_parameters", "_buffers")
_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = tuple(MODULES.get(f"_global{name}", None) for name in _HOOK_TABLES)
# If not, every module counts as watched, and nothing is patched.
HAS_TABLES = MODULES.works()


class ModuleTables(NamedTuple):
    """For the registry, which reads them as the functions below do."""

    children: str = CHILD_TABLE
    parameters: str = TENSOR_TABLES[0]
    hooks: tuple[str, ...] = _HOOK_TABLES
    global_hooks: tuple[Any, ...] = _GLOBAL_HOOKS


def is_untouched(module: object, but_for_forward: bool = False) -> bool:
    """Whether a call of the module runs its class's forward, and no hook of its own."""
    state = module.__dict__
    return HAS_TABLES and not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or ("forward" in state and not but_for_forward)
    )


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return not HAS_TABLES or bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


# nn.Module's getattr costs a one-token call all that fusion saves it. So outside Dynamo, these
# three read its dictionaries.


def children(module: nn.Module, names: Sequence[str]) -> Any:
    """Two or more children of the module."""
    if HAS_TABLES and not is_dynamo_compiling():
        try:
            return operator.itemgetter(*names)(module._modules)
        except KeyError:
            pass
    return [getattr(module, name) for name in names]


def tensors(module: nn.Module, names: Sequence[str]) -> Any:
    """Two or more attributes of the module, which are usually its parameters."""
    if HAS_TABLES and not is_dynamo_compiling() and module.__dict__.keys().isdisjoint(names):
        try:
            return operator.itemgetter(*names)(module._parameters)
        except KeyError:
            pass
    return [getattr(module, name) for name in names]


def plain_linear_tensors(
    layers: Sequence[Any],
    transpose: Callable[[torch.Tensor], Any] | None = None,
    quantized: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """Each layer's weight and bias, up to the first layer whose call does more than F.linear.

    GPT-2's Conv1D counts only if ``transpose`` is given, and returns a view of its weight. Any
    other layer counts if ``quantized`` returns a weight for it.
    """
    found: list[Any] = []
    traced = is_dynamo_compiling()
    as_at_import = not traced and Linear.__call__ is _CALL and Linear.forward is _FORWARD
    if not as_at_import and not (_is_torchs(Linear.__call__) and _is_torchs(Linear.forward)):
        return found
    if F.linear is not aten_linear or has_global_hooks() or has_function_mode():
        return found
    for layer in layers:
        kind = type(layer)
        is_linear = kind is Linear or is_plain_subclass(kind)
        if not (is_linear or (transpose and is_conv1d(kind))) or not is_untouched(layer):
            if quantized is None or (weight := quantized(layer)) is None:
                break
            found += weight, layer.bias
            continue
        state = layer.__dict__
        own: Any = () if traced or "weight" in state or "bias" in state else state["_parameters"]
        is_usual = "weight" in own and "bias" in own
        weight, bias = (own["weight"], own["bias"]) if is_usual else (layer.weight, layer.bias)
        if transpose and not is_linear:
            fits = bias is not None and weight.shape[1:] == (layer.nf,)
            if not fits or (weight := transpose(weight)) is None:
                break
        found += weight, bias
    return found


def is_plain_subclass(kind: type) -> bool:
    """Whether it is a subclass of nn.Linear whose call is nn.Linear's."""
    return issubclass(kind, Linear) and _is_usual(kind)


def is_conv1d(kind: Any) -> bool:
    """Whether it is GPT-2's Conv1D, whose call is an addmm with a weight of (inputs, outputs)."""
    return (
        kind.__name__ == "Conv1D"
        and huggingface.is_conv1d_forward(kind.forward)
        and torch.addmm is _ADDMM
        and _is_usual(kind)
    )


def _is_usual(kind: type) -> bool:
    return _is_usual_when_compiled(kind) if is_dynamo_compiling() else _works_as_linear(kind)


def _works_as_linear(kind: Any) -> bool:
    """Whether a call runs its forward, a subclass's is nn.Linear's, and its tensors are stored.

    One that is computed, as a parametrization's is, may change state each time that it is read.
    """
    for name in _LOOKUPS:
        if getattr(kind, name, None) is not getattr(Linear, name, None):
            return False
    return kind.forward is Linear.forward or not issubclass(kind, Linear)


@constant_under_dynamo
def _is_usual_when_compiled(kind: type) -> bool:
    """Dynamo does not always guard on ``a is b`` for two methods."""
    return stays_true(_works_as_linear, kind)


def bindings_of(kind: type, absent: object) -> list[tuple[object, str, object]]:
    """While these hold with ``LINEAR_BINDINGS``, a plain subclass or a Conv1D stays one."""
    names = "forward", *_LOOKUPS
    found = [(kind, name, getattr(kind, name, absent)) for name in names]
    return found + ([] if issubclass(kind, Linear) else [(torch, "addmm", _ADDMM)])


def stored_weight(layer: Any) -> Any:
    """Its weight, or None if reading that would run any code."""
    if is_dynamo_compiling():
        return layer.weight if getattr(type(layer), "weight", None) is None else None
    state = layer.__dict__
    return state["weight"] if "weight" in state else state["_parameters"].get("weight")


def plain_dropout_rate(layer: Any) -> Any:
    """In training: 0 for an nn.Identity, and an nn.Dropout's p. None if a call does any more."""
    kind = type(layer)
    if kind not in (nn.Identity, nn.Dropout) or not is_untouched(layer):
        return None
    if not _is_torchs(kind.forward):
        return None
    if kind is nn.Identity:
        return 0.0
    return layer.p if _is_torchs(F.dropout) and not layer.inplace else None


def is_plain_dropout(layer: nn.Module) -> bool:
    """Whether a call of it returns its input, unless it is training."""
    is_torchs = _is_torchs(nn.Dropout.forward) and _is_torchs(F.dropout)
    return is_torchs and _is_plain(layer, nn.Dropout)


def may_draw(projection: object) -> bool:
    """False if a call of it is known to draw no random numbers."""
    is_moved = huggingface.has_device_hook(projection)
    kind = type(projection)
    is_known = kind.__module__ in _DETERMINISTIC or is_plain_subclass(kind)
    return not (is_known and is_untouched(projection, but_for_forward=is_moved))


def _is_torchs(function: object) -> bool:
    """Judges by its file, since an override may be older than this module, and copy the name."""
    return cpython.file_of(function).startswith(_TORCH_SOURCES)


# Where nn.Linear, its quantised forms and GPT-2's Conv1D are defined.
_DETERMINISTIC = (
    *(Linear.__module__, "bitsandbytes.nn.modules", "transformers.pytorch_utils"),
    huggingface.FP8_MODULE,
)
_TORCH_SOURCES = os.path.dirname(torch.__file__) + os.sep
_CALL, _FORWARD = (f if _is_torchs(f) else None for f in (Linear.__call__, Linear.forward))
_ADDMM = torch.addmm if is_aten_binding(torch.addmm) else None
_LOOKUPS = "__call__", "_call_impl", "__getattr__", "__getattribute__", "weight", "bias"
# While each of these attributes has its value, an untouched nn.Linear is ATen's linear.
LINEAR_BINDINGS = (
    (Linear, "__call__", _CALL),
    (Linear, "forward", _FORWARD),
    (F, "linear", aten_linear),
)


def linear_is_watched() -> bool:
    """Whether an override of F.linear, or a TorchFunctionMode, must still see its calls."""
    return F.linear is not aten_linear or has_function_mode()


def modules_are_watched() -> bool:
    """Whether a global hook, a mode or an override must still see the calls in a forward."""
    return has_global_hooks() or has_function_mode() or not _is_torchs(torch.nn.Module.__call__)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike ``named_children``, this has the entries that are None or repeat a module."""
    return module._modules


def pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    """By their handles' ids."""
    return module._forward_pre_hooks


def descendant(module: Any, path: Sequence[str]) -> Any:
    """None if there is no module at that path."""
    for name in path:
        if (module := module._modules.get(name)) is None:
            break
    return module


def replica(
    module: nn.Module,
    training: bool,
    made_up: Callable[[torch.Tensor, tuple[str, ...]], torch.Tensor],
    path: tuple[str, ...] = (),
) -> nn.Module:
    """A copy without hooks or parametrizations, with something ``made_up`` for each tensor."""
    copy: nn.Module = object.__new__(type_before_parametrizations(module))

    def copied(name: str, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return made_up(value, (*path, name))
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, copy)
        return value

    state: dict[str, Any] = {name: copied(name, value) for name, value in vars(module).items()}
    for table in TENSOR_TABLES:
        state[table] = {name: copied(name, value) for name, value in state[table].items()}
    state[CHILD_TABLE] = {
        name: None if child is None else replica(child, training, made_up, (*path, name))
        for name, child in children_of(module).items()
    }
    vars(copy).update(state, training=training, **{table: {} for table in _HOOK_TABLES})
    set_call(copy, lambda *args, **kwargs: type(copy).forward(copy, *args, **kwargs))
    return copy


def set_call(replica: nn.Module, function: Callable[..., object]) -> None:
    """A call of it then runs the function, and not even a global hook."""
    vars(replica).update(forward=function, _compiled_call_impl=function)


# These are guards of patched modules. They run on every call, so they read the tables directly.


def has_tensor(owner: nn.Module, name: str) -> bool:
    for table in (owner._parameters, owner._buffers):
        if name in table:
            return table[name] is not None
    return isinstance(owner.__dict__.get(name), torch.Tensor)


def has_child(owner: nn.Module, name: str) -> bool:
    return owner._modules.get(name) is not None


def has_children(owner: nn.Module, names: tuple[str, ...]) -> bool:
    return tuple(owner._modules) == names


def has_nonempty_child(owner: nn.Module, name: str) -> bool:
    """Whether that child has a parameter, a buffer or a child of its own."""
    child = owner._modules.get(name)
    return (
        child is not None and len(child._parameters) + len(child._modules) + len(child._buffers) > 0
    )


def has_plain_child(owner: nn.Module, name: str, kind: type) -> bool:
    """Whether a call of that child runs that class's forward and nothing else."""
    return _is_plain(owner._modules.get(name), kind)


def _is_plain(child: Any, kind: type) -> bool:
    return type(child) is kind and (is_untouched(child) or _is_only_moved(child))


def _is_only_moved(child: Any) -> bool:
    """accelerate's hook on a module without tensors moves its input to where it already is."""
    moves = huggingface.has_device_hook(child)
    stateless = not (child._parameters or child._buffers)
    return moves and stateless and is_untouched(child, but_for_forward=True)
