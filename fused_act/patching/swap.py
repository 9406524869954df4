"""Gives a module a subclass, whose forward is the fused one while its guards hold.

Unlike a new module or an attribute called forward, this keeps hooks, wrappers and replicas working.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from fused_act.internals import cpython, huggingface
from fused_act.matching import LeftAlone, first_line
from fused_act.ops.checkpoints import as_in_forward
from fused_act.patching.forward import PatchedForward, patched_forward
from fused_act.patching.fused_call import is_dense_float

# Pickles hold this attribute, and refer to ``new_module``.
_ATTRIBUTE = "_fused_act_plan"


@functools.cache
def _subclass(base: Any, method: str) -> type[nn.Module]:
    @functools.wraps(getattr(base, method))
    def dispatch(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patched, inherited = self.__dict__.get(_ATTRIBUTE), getattr(base, method)
        if (
            isinstance(patched, PatchedForward)
            and patched.original is inherited
            and len(args) + len(kwargs) == len(patched.arguments)
        ):
            inputs = (*args, *map(kwargs.get, patched.arguments[len(args) :])) if kwargs else args
            if not is_dynamo_compiling():
                whole = patched.whole_mlps[1 if self.training else 0]
                if whole and (y := whole(self, inputs[0])) is not None:
                    return y
                if patched.loses(inputs[0]):
                    return inherited(self, *args, **kwargs)
            program = as_in_forward(patched.program(self), self)
            if program is not None and all(map(is_dense_float, inputs)):
                return program.run(self, *inputs)
        return inherited(self, *args, **kwargs)

    # Dynamo allows each code object only a few graphs, and a model may have many kinds of block.
    cpython.rename_code(dispatch, f"{base.__name__}.{method}")

    def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        return new_module, (base, method), self.__getstate__()

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if request := vars(self).pop(_ATTRIBUTE, None):
            recompute = request["recompute"] if isinstance(request, dict) else request.recompute
            with contextlib.suppress(LeftAlone):
                install(self, method, recompute)

    members = {method: dispatch, "__reduce_ex__": reduce, "__setstate__": set_state}
    facts = {"__module__": base.__module__, "__qualname__": base.__qualname__, "_unpatched": base}
    return type(base.__name__, (base,), members | facts)


def new_module(base: Any, method: str) -> nn.Module:
    return object.__new__(_subclass(base, method))


def install(module: nn.Module, method: str, recompute: bool) -> PatchedForward:
    kind: Any = type(module)
    vars(module).pop(_ATTRIBUTE, None)
    if isinstance(module, (torch.fx.GraphModule, torch.jit.ScriptModule)):
        raise LeftAlone("it is a graph already")
    if is_parametrized(module):  # Removing one expects the module to have the class that it made.
        raise LeftAlone("it has a parametrization of its own: remove that first")
    original = getattr(getattr(kind, "_unpatched", kind), method)
    own = vars(module).get(method)
    if method == "forward":
        own = vars(module).get(huggingface.HOOKED_FORWARD, own)
    if own is not None and getattr(own, "__func__", None) is not getattr(kind, method):
        raise LeftAlone(f"something else has replaced its {method}")
    if kind.__reduce__ is not object.__reduce__ or (
        kind.__reduce_ex__ is not object.__reduce_ex__ and not hasattr(kind, "_unpatched")
    ):
        raise LeftAlone("it has its own way to be pickled")
    # A new thread is outside the caller's inference mode, autocast and default device.
    try:
        with ThreadPoolExecutor(1) as thread:
            patched = thread.submit(patched_forward, module, original, method, recompute).result()
        if not hasattr(kind, "_unpatched"):
            _become(module, _subclass(kind, method))
    except LeftAlone:
        raise
    except Exception as error:  # a model's own code can raise anything
        raise LeftAlone(f"it cannot be fused ({first_line(error)})") from error
    vars(module)[_ATTRIBUTE] = patched
    return patched


def remove(module: nn.Module) -> None:
    """Under a later subclass, such as FSDP's, ours stays and calls the original method."""
    vars(module).pop(_ATTRIBUTE, None)
    if base := vars(type(module)).get("_unpatched"):
        _become(module, base)


def _become(module: nn.Module, kind: type[nn.Module]) -> None:
    previous, module.__class__ = type(module).forward, kind
    for name in ("forward", huggingface.HOOKED_FORWARD):
        if getattr(vars(module).get(name), "__func__", None) is previous:
            vars(module)[name] = kind.forward.__get__(module)
