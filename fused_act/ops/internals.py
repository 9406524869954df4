"""Every private API of torch that the ops use, each with the reason for it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
KeySet = torch._C.DispatchKeySet
OpOverload = torch._ops.OpOverload

# What autograd kernels in C++ consult and set, for which Python has no public name.
allow_single_level_function = enable_single_level_autograd_function
dispatch_modes_active = torch._C._len_torch_dispatch_stack
transforms_active = torch._C._are_functorch_transforms_active
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
forward_grad_enabled = torch._C._is_fwd_grad_enabled
# torch.autocast switches one type of device, and refuses those without autocast, such as meta.
without_autocast = torch._C._DisableAutocast

_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_plain_keys = {torch.DispatchKey.CPU, torch.DispatchKey.CUDA}
_plain_keysets: dict[int, bool] = {}
_keepers: dict[str, torch.library.Library] = {}


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """Acts as an ATen op's autograd kernel does: once for each level of a torch.func transform.

    torch.library.register_autograd gives zeros under torch.func.jvp, and raises under grad.
    """

    apply: ClassVar[Callable[..., Any]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def is_plain(keyset: KeySet) -> bool:
    """Whether only the device's kernel lies below autograd: no mode, subclass or transform."""
    bits = keyset.raw_repr()
    plain = _plain_keysets.get(bits)
    if plain is None:
        below = (keyset & _BELOW_AUTOGRAD).highestPriorityTypeId()
        plain = _plain_keysets[bits] = below in _plain_keys
    return plain


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def without_tangent(tensor: torch.Tensor) -> torch.Tensor:
    # Level 0 is the only one. It is named because compiled code does not set the current level.
    primal: torch.Tensor = forward_ad.unpack_dual(tensor, level=0).primal
    return primal


def has_tangent(arguments: Sequence[torch.Tensor | None]) -> bool:
    # See ``notice_compiled_forward_mode`` for the second case.
    if forward_mode_active() or not _plain_keys:
        tensors = [tensor for tensor in arguments if tensor is not None]
        return any(forward_ad.unpack_dual(t, level=0).tangent is not None for t in tensors)
    return False


def ops_are_watched() -> bool:
    """Whether anything but autograd would notice an op's call on ordinary tensors."""
    return bool(
        dispatch_modes_active()
        or transforms_active()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or not _plain_keys  # see ``notice_compiled_forward_mode``
    )


def saved_tensors_are_hooked() -> bool:
    """As they are inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_untouched(module: Any, but_for_forward: bool = False) -> bool:
    """Whether a call of the module runs its class's forward, and no hook of its own."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or ("forward" in state and not but_for_forward)
    )


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes torch.compiler.is_exporting() for true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def keyword_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.kwarg_only]


def as_returned(op: OpOverload, outputs: list[torch.Tensor]) -> Any:
    """The outputs as the op's schema has them: one tensor, a list or a tuple."""
    first, *others = op._schema.returns
    if others:
        return tuple(outputs)
    return outputs if isinstance(first.type, torch.ListType) else outputs[0]


def replicates_implicitly() -> bool:
    """Whether DTensor's ``implicit_replication`` is on, which has no public getter."""
    return bool(torch._C._get_dtensor_allow_implicit_replication())


def undefine(library: torch.library.Library, ops: Sequence[OpOverload]) -> None:
    """Frees the names of a library's ops, which torch.library.custom_op does in the same way."""
    for op in (op for op in ops if op.name() not in _keepers):
        # Whoever still holds the op would reach freed memory, unless some kernel outlives it.
        keeper = _keepers[op.name()] = torch.library.Library(op.namespace, "IMPL")
        keeper.impl(op, torch.library.fallthrough_kernel, "TESTING_ONLY_GenericMode")
    library._destroy()


def below_autograd(op: OpOverload, keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & _BELOW_AUTOGRAD, *args, **kwargs)


def aten_has_kernel(name: str, key: str) -> bool:
    """Autocast's lists of ops are not public."""
    qualified = f"aten::{name}"
    return hasattr(torch.ops.aten, name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        qualified, key
    )


def hidden_from_dynamo(function: _Function) -> _Function:
    """As torch.compiler.disable, without its cost on each call and its import of Dynamo.

    Where torch.compile falls back to Python, it would otherwise try to compile our kernels.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def key_compile_caches(name: str, digest: Callable[[], str]) -> None:
    """Adds to the key of torch.compile's caches, which otherwise know an op by its name alone."""
    config: Any = sys.modules.get("torch._inductor.config")
    if config:
        # Assigned, because torch 2.14 keys by a copy that an update in place does not reach.
        config.unsafe_marked_cacheable_functions = {
            **config.unsafe_marked_cacheable_functions,
            name: digest(),
        }


def _dynamo_translator() -> Any:
    """None unless Dynamo is tracing."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(getattr(module, "tls", None), "current_tx", None)
    # It is still set while AOTAutograd traces, when the guards are already final.
    return translator if translator and not translator.output.should_exit else None


def guard_on(function: Callable[[], str | int]) -> None:
    """If Dynamo is tracing, makes it recompile when a module-level function's result changes."""
    if translator := _dynamo_translator():
        from torch._dynamo import guards, source

        module = translator.import_source(function.__module__)
        result = source.CallFunctionNoArgsSource(source.AttrSource(module, function.__name__))
        guards.install_guard(result.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def notice_compiled_forward_mode() -> None:
    """A graph of Dynamo's enters a dual level unseen by ``forward_mode_active``.

    Once there is such a graph, any tensor may have a tangent, and so no call is plain.
    """
    if forward_mode_active() and _dynamo_translator():
        _plain_keys.clear()
        _plain_keysets.clear()
