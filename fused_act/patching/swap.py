"""Gives a module a subclass, whose forward is the fused one while its guards hold.

Unlike a new module or an attribute called forward, this keeps hooks, wrappers and replicas working.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from fused_act.formula.isolation import in_clean_state
from fused_act.internals import cpython, dynamo, huggingface, nn_modules, quantizers
from fused_act.matching import LeftAlone, first_line
from fused_act.nn.fp8_layers import PLAN, PatchedLinear, fp8_weight, projection_of, why_unreadable
from fused_act.nn.fusion import is_dense_float
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import Mlp
from fused_act.patching.forward import Patched, PatchedForward
from fused_act.patching.fused_call import Request
from fused_act.patching.kernel_gaps import declines
from fused_act.patching.stacked_experts import PatchedExperts


def _mlp_forward(base: type[nn.Module]) -> Callable[..., Any]:
    def dispatch(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patched, inherited = self.__dict__.get(PLAN), base.forward
        if (
            isinstance(patched, PatchedForward)
            and patched.original is inherited
            and len(args) + len(kwargs) == len(patched.arguments)
        ):
            inputs = (*args, *map(kwargs.get, patched.arguments[len(args) :])) if kwargs else args
            x, spares = inputs[0], patched.spares_memory
            if not is_dynamo_compiling():
                whole = patched.whole_mlps[1 if self.training else 0]
                if whole and not declines(x, spares) and (y := whole(self, x)) is not None:
                    return y
                if patched.loses(self, x):
                    return inherited(self, *args, **kwargs)
            # A checkpoint's recomputation may run under another back end.
            fused = as_in_forward(None if declines(x, spares) else patched.for_call(self), self)
            if fused is not None and fused.takes(inputs):
                return fused.run(self, *inputs)
        return inherited(self, *args, **kwargs)

    return dispatch


def _experts_forward(base: type[nn.Module]) -> Callable[..., Any]:
    def dispatch(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patched, inherited = self.__dict__.get(PLAN), base.forward
        if (
            isinstance(patched, PatchedExperts)
            and patched.stands_for(inherited)
            and (inputs := huggingface.experts_inputs(args, kwargs))
            and (y := patched.run(self, huggingface.implementation_of(self), inputs)) is not None
        ):
            return y
        return inherited(self, *args, **kwargs)

    return dispatch


def _linear_forward(base: type[nn.Module]) -> Callable[..., Any]:
    def dispatch(self: Any, input: Any) -> Any:
        if not is_dense_float(input) or (weight := fp8_weight(self)) is None:
            return base.forward(self, input)
        return entry.run(Mlp(input, projection_of(weight, self.bias, input)), None, "gate_up")

    return dispatch


def experts_patch_of(module: nn.Module) -> PatchedExperts | None:
    """The one that its class's forward would try first."""
    kind: Any = type(module)
    patched = module.__dict__.get(PLAN)
    if not isinstance(patched, PatchedExperts) or not _is_dispatch(kind.forward):
        return None
    return patched if patched.stands_for(kind._unpatched.forward) else None


@dynamo.constant_under_dynamo
def _is_dispatch(forward: object) -> bool:
    return cpython.file_of(forward) == cpython.file_of(_experts_forward)


@functools.cache
def _subclass(base: Any) -> type[nn.Module]:
    make = _experts_forward if huggingface.is_experts(base) else _mlp_forward
    switch = {}
    if nn_modules.is_plain_subclass(base) or quantizers.is_fp8_class(base):
        make, switch = _linear_forward, quantizers.rounding_switch(lambda m: bool(fp8_weight(m)))
    dispatch = functools.wraps(base.forward)(make(base))
    # Dynamo allows each code object only a few graphs, and a model may have many kinds of block.
    cpython.rename_code(dispatch, f"{base.__name__}.forward")

    def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        return new_module, (base,), self.__getstate__()

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if request := vars(self).pop(PLAN, None):
            own = request if isinstance(request, dict) else request.request._asdict()
            with contextlib.suppress(LeftAlone):
                install(self, Request(own["recompute"], own.get("fp8")))

    members = {"forward": dispatch, "__reduce_ex__": reduce, "__setstate__": set_state}
    facts = {"__module__": base.__module__, "__qualname__": base.__qualname__, "_unpatched": base}
    return type(base.__name__, (base,), members | facts | switch)


def new_module(base: Any, method: str = "forward") -> nn.Module:
    """Pickles refer to it. Those of 0.5.0 name the replaced method, which the class now decides."""
    return object.__new__(_subclass(base))


def recognise(module: nn.Module, request: Request) -> Patched:
    """Leaves the module as it is."""
    kind = type(module)
    patch = PatchedExperts if huggingface.is_experts(kind) else PatchedForward
    with _failures_leave_it_alone():
        return in_clean_state(lambda: patch.of(module, _original_forward(kind), request))


def _recognise_linear(layer: nn.Module, read: quantizers.Reader) -> PatchedLinear:
    base = getattr(type(layer), "_unpatched", type(layer))
    with _failures_leave_it_alone():
        if reason := why_unreadable(read(layer)):
            raise LeftAlone(reason)
    return PatchedLinear(base, base.forward, read)


def install(module: nn.Module, request: Request) -> Any:
    """Returns what replaces its forward."""
    kind: Any = type(module)
    vars(module).pop(PLAN, None)
    if isinstance(module, (torch.fx.GraphModule, torch.jit.ScriptModule)):
        raise LeftAlone("it is a graph already")
    if is_parametrized(module):  # Removing one expects the module to have the class that it made.
        raise LeftAlone("it has a parametrization of its own: remove that first")
    read = quantizers.reader_of(module)
    # That of compressed-tensors calls whichever forward the class has by then.
    is_followed = huggingface.forward_holders(module) or quantizers.is_compressed(module)
    if "forward" in vars(module) and not is_followed:
        raise LeftAlone(f"{huggingface.replacer_of(module)} has replaced its forward")
    if huggingface.is_experts(kind) and not huggingface.is_stock_experts(_original_forward(kind)):
        raise LeftAlone(
            "its class has a forward of its own: use model.set_experts_implementation('fused_act')"
        )
    if kind.__reduce__ is not object.__reduce__ or (
        kind.__reduce_ex__ is not object.__reduce_ex__ and not hasattr(kind, "_unpatched")
    ):
        raise LeftAlone("it has its own way to be pickled")
    patched = _recognise_linear(module, read) if read else recognise(module, request)
    if not hasattr(kind, "_unpatched"):
        with _failures_leave_it_alone():
            _become(module, _subclass(kind))
    vars(module)[PLAN] = patched
    return patched


def remove(module: nn.Module) -> None:
    """Under a later subclass, such as FSDP's, ours stays and calls the original forward."""
    vars(module).pop(PLAN, None)
    if base := vars(type(module)).get("_unpatched"):
        _become(module, base)


def form_of(module: nn.Module) -> tuple[type[nn.Module], dict[str, object]]:
    """Its class, and the attributes that ``fa.patch`` has given it."""
    return type(module), {k: v for k, v in vars(module).items() if k.startswith("_fused_act_")}


def restore(module: nn.Module, kind: type[nn.Module], attributes: dict[str, object]) -> None:
    """Gives it a form that it had before."""
    for name in form_of(module)[1]:
        del vars(module)[name]
    _become(module, kind)
    vars(module).update(attributes)


def _original_forward(kind: type[nn.Module]) -> Callable[..., object]:
    return getattr(kind, "_unpatched", kind).forward


@contextlib.contextmanager
def _failures_leave_it_alone() -> Iterator[None]:
    try:
        yield
    except LeftAlone:
        raise
    except Exception as error:  # a model's own code can raise anything
        raise LeftAlone(f"it cannot be fused ({first_line(error)})") from error


def _become(module: nn.Module, kind: type[nn.Module]) -> None:
    holders, module.__class__ = huggingface.forward_holders(module), kind
    for owner, name in holders:
        setattr(owner, name, kind.forward.__get__(module))
