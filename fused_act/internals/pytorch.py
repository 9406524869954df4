"""Every private API of torch that we use, except Inductor's and nn.Module's, with its reason."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, checkpoint

from fused_act.internals import cpython
from fused_act.internals.optional import Integration

_Function = TypeVar("_Function", bound=Callable[..., Any])
KeySet = torch._C.DispatchKeySet
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode

# What autograd kernels in C++ consult and set, for which Python has no public name.
allow_single_level_function = enable_single_level_autograd_function
dispatch_modes_active = torch._C._len_torch_dispatch_stack
transforms_active = torch._C._are_functorch_transforms_active
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
forward_grad_enabled = torch._C._is_fwd_grad_enabled
# torch.autocast switches one type of device, and refuses those without autocast, such as meta.
without_autocast = torch._C._DisableAutocast
saved_tensors_can_be_hooked = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
# What F.linear is unless something overrides it. An op's kernels run below any override.
aten_linear = torch._C._nn.linear
# Our lowerings are registered once something else has imported this module.
INDUCTOR_LOWERING = "torch._inductor.lowering"
# Likewise our back end of torch.compile.
DYNAMO_BACKENDS = "torch._dynamo.backends.registry"
# Where the functions in Dynamo's graph come from, if they are PyTorch's own or Python's operators.
_TORCH_MODULES = {
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._ops.aten",
    "_operator",
}
_TORCH_MODULES |= {"torch._C._nn", "torch._C._special", "torch._C._linalg", "einops.einops"}

_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_PLAIN_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
_AUTOGRAD = torch.DispatchKey.AutogradFunctionality
_plain_keysets: dict[int, bool] = {}
_keepers: dict[str, torch.library.Library] = {}
_compiled_forward_mode = False  # see ``notice_compiled_forward_mode``

GUARDS = Integration("Dynamo's guards", "a compiled graph keeps its back end")
_SKIPS = Integration("Dynamo's frames", "each call takes longer")
_CACHE_KEY_OPTION = "unsafe_marked_cacheable_functions"
_CACHE_KEYS = Integration("torch.compile's cache keys", "those caches are off")
_CACHE_KEYS.on_failure(lambda: setattr(torch.compiler.config, "force_disable_caches", True))


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """Acts as an ATen op's autograd kernel does: once for each level of a torch.func transform.

    torch.library.register_autograd gives zeros under torch.func.jvp, and raises under grad.
    """

    apply: ClassVar[Callable[..., Any]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def gradients_needed(ctx: Any) -> list[bool]:
    """``ctx.needs_input_grad``, without the gradients that this backward pass does not use."""
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which drops dead code itself
        return list(ctx.needs_input_grad)
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [need and _will_run(next(nodes)) for need in ctx.needs_input_grad]


def release_saved_tensors(ctx: Any) -> None:
    """Unless the graph is retained. Autograd itself does so only when the backward returns."""
    if not torch.compiler.is_dynamo_compiling():
        ctx.maybe_clear_saved_tensors()


def writes_an_argument(op: OpOverload) -> bool:
    return bool(op._schema.is_mutable)


def version_of(tensor: torch.Tensor) -> int:
    """Counts the writes to its memory."""
    return tensor._version


def backward_may_be_split() -> bool:
    """Whether this pass may be the first half of pipelining's split backward."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and "torch.distributed.pipelining" in sys.modules
        and torch._C._autograd._get_current_graph_task_keep_graph()
    )


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # a leaf that autograd.grad asks for, or compiled autograd
        return True


def is_plain(keyset: KeySet) -> bool:
    """Whether only the device's kernel lies below autograd: no mode, subclass or transform."""
    bits = keyset.raw_repr()
    plain = _plain_keysets.get(bits)
    if plain is None:
        below = (keyset & _BELOW_AUTOGRAD).highestPriorityTypeId()
        plain = _plain_keysets[bits] = below in _PLAIN_KEYS
    return plain


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def without_tangent(tensor: torch.Tensor) -> torch.Tensor:
    # Level 0 is the only one. It is named because compiled code does not set the current level.
    primal: torch.Tensor = forward_ad.unpack_dual(tensor, level=0).primal
    return primal


def has_tangent(arguments: Sequence[torch.Tensor | None]) -> bool:
    if forward_mode_active() or _compiled_forward_mode:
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
        # As under enable_grad inside inference_mode, where no op records a graph.
        or (torch.is_grad_enabled() and torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD))
    )


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode is on, other than torch's own for default devices and tracing."""
    if not (count := torch._C._len_torch_function_stack()):
        return False
    for position in range(count):
        if not type(torch._C._get_function_stack_at(position)).__module__.startswith("torch."):
            return True
    return False


def saved_tensors_are_hooked() -> bool:
    """Whether saved-tensor hooks are on, as they are inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def current_checkpoint() -> tuple[object, object | None] | None:
    """An object for the non-reentrant checkpoint that is running, and one for any recomputation."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != checkpoint.__name__:
        return None
    # Only the checkpoint's hooks refer to it: the forward's directly, the recomputation's weakly.
    for held in cpython.closure_of(inspect.unwrap(hooks[0])).values():
        region = held() if isinstance(held, weakref.ref) else held
        if type(region).__name__ == "_CheckpointFrame":
            return region, None if region is held else hooks[0]
    return None


def selective_checkpoint() -> Any:
    """The dispatch mode of the selective checkpoint that is running, or None."""
    for position in range(dispatch_modes_active()):
        mode = torch._C._get_dispatch_stack_at(position)
        if type(mode).__module__ == checkpoint.__name__:
            return mode
    return None


def checkpoint_policy_skips(op: OpOverload, *args: Any, **kwargs: Any) -> bool:
    """Whether a selective checkpoint is running that may save matmuls, but not this op."""
    if (mode := selective_checkpoint()) is None:
        return False
    # The recomputation's mode may lack the policy, but it shares the forward's storage.
    key = "fused_act", op
    # Under torch.compile, newer versions give a plain checkpoint this policy. It saves no matmul.
    if getattr(getattr(mode, "policy_fn", None), "__name__", None) == "_always_prefer_recompute":
        mode.storage[key] = True
    if key not in mode.storage and hasattr(mode, "policy_fn"):
        context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
        try:
            mode.storage[key] = mode.policy_fn(context, op, *args, **kwargs)
        except (AttributeError, TypeError):  # it reads the op's output, which is None as yet
            mode.storage[key] = False
    policies = checkpoint.CheckpointPolicy
    return mode.storage.get(key) not in (True, policies.MUST_SAVE, policies.PREFER_SAVE)


def is_proxy_tracing() -> bool:
    """Whether make_fx is recording, which it also does on real tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes torch.compiler.is_exporting() for true under torch.compile too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def keyword_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.kwarg_only]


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


def aten_overloads(name: str) -> list[OpOverload]:
    packet: Any = getattr(torch.ops.aten, name, None)
    names = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return [getattr(packet, overload) for overload in names]


def aten_has_kernel(name: str, key: str) -> bool:
    """Autocast's lists of ops are not public."""
    return any(
        torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
        for op in aten_overloads(name)
    )


def is_aten_binding(function: Any) -> bool:
    """Whether it is one of the C++ functions behind torch.*, torch.special.* and F.*."""
    spaces = torch._C._VariableFunctions, torch._C._nn, torch._C._special, torch._C._linalg  # type: ignore[attr-defined]
    name = function.__name__ if inspect.isbuiltin(function) else ""
    return any(getattr(space, name, None) is function for space in spaces)


def decompositions(extra: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """Those of core ATen, and those of the ``extra`` ops. The import is slow, so it waits."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    return {**core_aten_decompositions(), **get_decompositions(extra)}


def with_transforms() -> contextlib.AbstractContextManager[Any]:
    """torch.func is switched off inside an op's kernel, but an autograd.Function needs it."""
    key = torch.DispatchKey.FuncTorchDynamicLayerFrontMode
    return torch._C._SetExcludeDispatchKeyGuard(key, False)


def raw_cuda_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """See ``devices.launch_queries``. A build for the CPU has neither."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For checks. Under torch.jit.trace a size is a tensor, and comparing it warns."""
    if (state := torch._C._get_tracing_state()) is None:
        yield  # Setting the state below autograd fails an assertion.
        return
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def tracer_kernel(op: OpOverload) -> Any:
    """The kernel that records the op under torch.jit.trace. That key has no public name."""
    return torch.library.get_kernel(op, torch._C._dispatch_key_parse("Tracer"))


def functionalization_mode() -> Any:
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


def hidden_from_dynamo(function: _Function) -> _Function:
    """As torch.compiler.disable, without its cost on each call and its import of Dynamo.

    Where torch.compile falls back to Python, it would otherwise try to compile our kernels.
    """
    return _SKIPS.attempt(_skipped, function) or torch.compiler.disable(function)


def _skipped(function: _Function) -> _Function:
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(cpython.code_of(function), frames._FrameExecStrategy(skip, skip))
    return function


def constant_under_dynamo(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def key_compile_caches(name: str, digest: Callable[[], str]) -> None:
    """Adds to the key of torch.compile's caches, which otherwise know an op by its name alone."""
    if config := sys.modules.get("torch._inductor.config"):
        _CACHE_KEYS.attempt(_add_cache_key, config, {name: digest()})


def _add_cache_key(config: Any, entry: dict[str, str]) -> None:
    # Assigned, because torch 2.14 keys by a copy that an update in place does not reach.
    setattr(config, _CACHE_KEY_OPTION, getattr(config, _CACHE_KEY_OPTION) | entry)


def _last_translator() -> Any:
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(module, "tls", None), "current_tx", None)


def _dynamo_translator() -> Any:
    """Dynamo's current bytecode interpreter, or None if it is not tracing."""
    # It is still set while AOTAutograd traces, which may be after the guards are final.
    translator = _last_translator()
    return translator if translator and not translator.output.should_exit else None


def guard_on(function: Callable[[], str | int]) -> None:
    """If Dynamo is tracing, makes it recompile when a module-level function's result changes."""
    GUARDS.attempt(_install_guard, function, _dynamo_translator)


def guard_from_backend(function: Callable[[], str | int]) -> None:
    """The same for a back end of torch.compile, which runs before the guards are collected."""
    GUARDS.attempt(_install_guard, function, _last_translator)


def _install_guard(function: Callable[[], str | int], find_translator: Callable[[], Any]) -> None:
    if translator := find_translator():
        from torch._dynamo import guards, source

        module = translator.import_source(function.__module__)
        result = source.CallFunctionNoArgsSource(source.AttrSource(module, function.__name__))
        guards.install_guard(result.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def offer_backend(registry: Any, name: str, reference: str) -> None:
    """Adds an entry point. With ``register_backend``, loading the installed one would fail: that
    imports us, and then registers the name a second time.
    """
    from importlib.metadata import EntryPoint

    registry._BACKENDS.setdefault(name, EntryPoint(name, reference, "torch_dynamo_backends"))


@contextlib.contextmanager
def inductor(mode: str | None, options: dict[str, Any] | None) -> Iterator[tuple[Any, bool]]:
    """Gives torch.compile's default back end, and whether that will record CUDA graphs.

    Cache keys that are added meanwhile count for this compilation alone.
    """
    from torch._inductor import config

    compiler, name = torch._TorchCompileInductorWrapper(mode, options, None), _CACHE_KEY_OPTION

    def run(*arguments: Any) -> Any:
        # As an option, it also reaches the backward, which is compiled later.
        compiler.config[name] = {**getattr(config, name), **compiler.config.get(name, {})}
        return compiler(*arguments)

    with config.patch({name: getattr(config, name)}):
        yield run, compiler.config.get("triton.cudagraphs", config.triton.cudagraphs)


def reset_inductor() -> None:
    if "torch._inductor.cudagraph_trees" in sys.modules:
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def symbol_values(number: Any) -> list[float]:
    """The value in this call of each symbol in a symbolic number."""
    values = number.node.shape_env.backed_var_to_val
    return [float(values[symbol]) for symbol in number.node.expr.free_symbols]


def size_in_this_call(size: Any) -> int | None:
    """It adds no guard. A size that depends on data has none."""
    return size if isinstance(size, int) else size.node.hint


def is_known_contiguous(tensor: torch.Tensor) -> bool:
    """``Tensor.is_contiguous`` can raise for a size that depends on data."""
    return torch._prims_common.is_contiguous_or_false(tensor)


def is_plain_fake(value: object) -> bool:
    """Whether it stands for a dense tensor that no subclass or transform wraps."""
    is_fake = type(value) is torch._subclasses.FakeTensor
    return is_fake and value.layout == torch.strided and not value.is_nested  # type: ignore[attr-defined]


def is_torch_function(target: object) -> bool:
    return getattr(target, "__module__", None) in _TORCH_MODULES


def enters_autocast(target: object) -> bool:
    """Dynamo gives that node the arguments of ``torch.autocast``, by position."""
    return target is torch.amp.autocast_mode._enter_autocast


def enters_dual_level(target: object) -> bool:
    """Its module differs between versions."""
    return getattr(target, "__name__", None) == "_enter_dual_level"


def notice_compiled_forward_mode() -> None:
    """A compiled graph can enter a dual level that ``forward_mode_active`` does not see.

    Once there is such a graph, ``has_tangent`` must ask the tensors themselves.
    """
    global _compiled_forward_mode
    if forward_mode_active() and (GUARDS.attempt(_dynamo_translator) or not GUARDS.active):
        _compiled_forward_mode = True
