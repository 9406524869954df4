"""The private names of torch's dispatcher, autograd and modes, each with its stand-in."""

import contextlib
import functools
import gc
import inspect
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import DispatchKey, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # it is documented

from fused_act.internals import cpython, dynamo
from fused_act.internals.optional import Integration

KeySet = torch.DispatchKeySet
if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload = type(torch.ops.aten.add.Tensor)

# What autograd's kernels in C++ consult. Each stand-in gives the answer that is always safe.
_STATE = Integration(
    "the state of the dispatcher and autograd",
    "its ops run unfused, and each call takes longer",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_get_dispatch_stack_at",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_is_any_autocast_enabled",
    "torch._C:_will_engine_execute_node",
    "torch._C:_autograd._saved_tensors_hooks_is_enabled",
    "torch._C:_autograd._get_current_graph_task_keep_graph",
    "torch.autograd:_unsafe_preserve_version_counter",
    "torch.autograd.forward_ad:_current_level",
    "torch.autograd.profiler:_is_profiler_enabled",
    "torch:Tensor._version",
    "torch:ops.aten.add.Tensor._schema",
)
SINGLE_LEVEL = Integration(
    "autograd's single-level functions",
    "each call takes longer, and torch.func takes no formula with its own backward",
    "torch.autograd.function:_SingleLevelFunction",
    "torch.autograd.function:Function._compiled_autograd_key",
    "torch._functorch.utils:enable_single_level_autograd_function",
    "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "torch._C:_is_fwd_grad_enabled",
)
# What tells that nothing would miss the calls that are fused away.
MODULES = Integration(
    "the hooks of modules, modes and checkpoints",
    "layers run one by one, and fa.patch does nothing",
    *(f"torch.nn:Module().{table}" for table in ("_modules", "_parameters", "_buffers")),
    *(
        path
        for table in (
            "_forward_hooks",
            "_forward_pre_hooks",
            "_backward_hooks",
            "_backward_pre_hooks",
        )
        for path in (f"torch.nn:Module().{table}", f"torch.nn.modules.module:_global{table}")
    ),
    "torch._C:_len_torch_function_stack",
    "torch._C:_get_function_stack_at",
    "torch._C:_autograd._top_saved_tensors_default_hooks",
    "torch.utils.checkpoint:_CheckpointFrame",
    *(f"torch._C:{space}" for space in ("_VariableFunctions", "_nn", "_special", "_linalg")),
)
_TRANSFORMS = Integration(
    "torch.func's switch",
    "torch.func takes only the first derivative of a formula with a Bessel function",
    "torch._C:_SetExcludeDispatchKeyGuard",
)
_LIBRARIES = Integration(
    "the removal of an op",
    "a redefinition waits for a garbage collection",
    "torch.library:Library._destroy",
)
TRACER = Integration(
    "TorchScript's tracer",
    "torch.onnx.export needs dynamo=True",
    "torch._C:_get_tracing_state",
    "torch._C:_set_tracing_state",
    "torch._C:_dispatch_key_parse",
)
_FUNCTIONALIZATION = Integration(
    "functionalization",
    "each call under a mode takes longer",
    "torch._subclasses.functional_tensor:FunctionalTensorMode",
)
_REPLICATION = Integration(
    "implicit_replication",
    "a plain tensor beside a DTensor always counts as replicated",
    "torch._C:_get_dtensor_allow_implicit_replication",
)
_RAW_QUERIES = Integration(
    "torch's raw CUDA streams",
    "each launch takes longer",
    "torch._C:_cuda_getDevice",
    "torch._C:_cuda_getCurrentRawStream",
)
_CARVE_OUT = Integration(
    "the SM carve-out",
    "its GEMMs take every SM",
    "torch._C:_get_sm_carveout_experimental",
)
INDUCTOR_LOWERING = "torch._inductor.lowering"
# Where the functions in an fx graph come from, if they are PyTorch's own or Python's operators.
_TORCH_MODULES = {"torch", "torch.functional", "torch.nn.functional", "_operator", "einops.einops"}
_TORCH_MODULES |= {"torch._ops.aten", "torch._C._nn", "torch._C._special", "torch._C._linalg"}


def _keys_named(*prefixes: str) -> KeySet:
    keys = (key for name, key in DispatchKey.__members__.items() if name.startswith(prefixes))
    return functools.reduce(operator.or_, map(KeySet, keys))


_AUTOGRAD = _keys_named("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
_excluding: Callable[[KeySet], AbstractContextManager[None]] = torch.ExcludeDispatchKeyGuard  # type: ignore[attr-defined]
_PLAIN_KEYS = (DispatchKey.CPU, DispatchKey.CUDA)
_plain_keysets: dict[int, bool] = {}
_schemas: dict[str, torch.FunctionSchema] = {}
_keepers: dict[str, torch.library.Library] = {}
_undefined: list[OpOverload] = []
_unknown_versions = itertools.count(1)
_compiled_forward_mode = False  # see ``notice_compiled_forward_mode``


_KNOWS_STATE = _STATE.works()
keeping_version: Any = _STATE.get("_unsafe_preserve_version_counter", nullcontext)
dispatch_modes_active = _STATE.get("_len_torch_dispatch_stack", lambda: 1)
_dispatch_mode_at: Callable[[int], object] = _STATE.get("_get_dispatch_stack_at", lambda _: None)
transforms_active = _STATE.get("_are_functorch_transforms_active", lambda: True)
_autocast_active = _STATE.get("_is_any_autocast_enabled", lambda: True)
_will_execute: Callable[[object], bool] = _STATE.get("_will_engine_execute_node", lambda _: True)
saved_tensors_can_be_hooked = _STATE.get("_saved_tensors_hooks_is_enabled", lambda: False)
_keeps_graph = _STATE.get("_get_current_graph_task_keep_graph", lambda: True)

allow_single_level_function: Callable[[], AbstractContextManager[None]] = SINGLE_LEVEL.get(
    "enable_single_level_autograd_function", nullcontext
)
set_forward_grad_enabled: Callable[[bool], AbstractContextManager[object]] = SINGLE_LEVEL.get(
    "_set_fwd_grad_enabled", nullcontext
)
forward_grad_enabled = SINGLE_LEVEL.get("_is_fwd_grad_enabled", lambda: False)
_Base: Any = SINGLE_LEVEL.get("_SingleLevelFunction", torch.autograd.Function)

_function_modes = MODULES.get("_len_torch_function_stack", lambda: 1)
_function_mode_at: Callable[[int], object] = MODULES.get("_get_function_stack_at", lambda _: None)
_saved_tensor_hooks: Callable[[bool], tuple[Any, Any] | None] = MODULES.get(
    "_top_saved_tensors_default_hooks", lambda _: (None, None)
)
# What F.linear is unless something overrides it. An op's kernels run below any override.
aten_linear: Callable[..., Tensor] = MODULES.get("_nn", torch.ops.aten).linear

_carve_out: Callable[[], int | None] = _CARVE_OUT.get("_get_sm_carveout_experimental", lambda: 0)
_tracing_state: Callable[[], object] = TRACER.get("_get_tracing_state", lambda: None)
# torch.autocast switches one type of device, and refuses those without autocast, such as meta.
without_autocast = functools.partial(_excluding, _keys_named("Autocast"))


class SingleLevelFunction(_Base):
    """Acts as an ATen op's autograd kernel does: once for each level of a torch.func transform.

    torch.library.register_autograd gives zeros under torch.func.jvp, and raises under grad.
    """

    apply: ClassVar[Callable[..., Any]]
    if SINGLE_LEVEL.active:
        _compiled_autograd_key = staticmethod(SINGLE_LEVEL["_compiled_autograd_key"])


def gradients_needed(ctx: Any) -> list[bool]:
    """``ctx.needs_input_grad``, without the gradients that this backward pass does not use."""
    if is_dynamo_compiling():  # compiled autograd, which drops dead code itself
        return list(ctx.needs_input_grad)
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [need and _will_run(next(nodes)) for need in ctx.needs_input_grad]


def writes_an_argument(op: OpOverload) -> bool:
    return not _KNOWS_STATE or bool(op._schema.is_mutable)


def version_of(tensor: Tensor) -> int:
    """Counts the writes to its memory."""
    return tensor._version if _KNOWS_STATE else next(_unknown_versions)


def backward_may_be_split() -> bool:
    """Whether this pass may be the first half of pipelining's split backward."""
    return (
        not is_dynamo_compiling()
        and "torch.distributed.pipelining" in sys.modules
        and _keeps_graph()
    )


def _will_run(node: Any) -> bool:
    try:
        return _will_execute(node)
    except RuntimeError:  # a leaf that autograd.grad asks for, or compiled autograd
        return True


def is_plain(keyset: KeySet) -> bool:
    """Whether only the device's kernel lies below autograd: no mode, subclass or transform."""
    bits = keyset.raw_repr()
    plain = _plain_keysets.get(bits)
    if plain is None:
        below = (keyset - _AUTOGRAD).highestPriorityTypeId()
        plain = _plain_keysets[bits] = below in _PLAIN_KEYS
    return plain


def forward_mode_active() -> bool:
    return not _KNOWS_STATE or forward_ad._current_level >= 0


def without_tangent(tensor: Tensor) -> Tensor:
    # Level 0 is the only one. It is named because compiled code does not set the current level.
    primal: Tensor = forward_ad.unpack_dual(tensor, level=0).primal
    return primal


def has_tangent(arguments: Sequence[Tensor | None]) -> bool:
    if forward_mode_active() or _compiled_forward_mode:
        tensors = [tensor for tensor in arguments if tensor is not None]
        return any(forward_ad.unpack_dual(t, level=0).tangent is not None for t in tensors)
    return False


def ops_are_watched() -> bool:
    """Whether anything but autograd would notice an op's call on ordinary tensors."""
    return bool(
        dispatch_modes_active()  # first, since its stand-in spares reading the two variables
        or transforms_active()
        or _autocast_active()
        or has_torch_function_unary(None)  # a TorchFunctionMode
        or _tracing_state() is not None
        or torch.autograd.profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        # Under enable_grad inside inference_mode, no op records a graph.
        or (torch.is_grad_enabled() and torch.is_inference_mode_enabled())
    )


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode is on, other than torch's own for default devices and tracing."""
    if not (count := _function_modes()):
        return False
    for position in range(count):
        if not type(_function_mode_at(position)).__module__.startswith("torch."):
            return True
    return False


def saved_tensors_are_hooked() -> bool:
    """Whether saved-tensor hooks are on, as they are inside a checkpoint."""
    return _saved_tensor_hooks(False) is not None


def current_checkpoint() -> tuple[object, object | None] | None:
    """An object for the non-reentrant checkpoint that is running, and one for any recomputation."""
    hooks = _saved_tensor_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != checkpoint.__name__:
        return None
    # Only the checkpoint's hooks refer to it: the forward's directly, the recomputation's weakly.
    for held in cpython.closure_of(inspect.unwrap(hooks[0])).values():
        region = held() if isinstance(held, weakref.ref) else held
        if type(region) is MODULES["_CheckpointFrame"]:
            return region, None if region is held else hooks[0]
    return None


def selective_checkpoint() -> Any:
    """The dispatch mode of the selective checkpoint that is running, or None."""
    for position in range(dispatch_modes_active()):
        mode = _dispatch_mode_at(position)
        if type(mode).__module__ == checkpoint.__name__:
            return mode
    return None


def checkpoint_policy_skips(op: OpOverload, *args: Any, **kwargs: Any) -> bool:
    """Whether a selective checkpoint is running that may save matmuls, but not this op."""
    mode = selective_checkpoint()
    if not hasattr(mode, "storage"):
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
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def is_exporting() -> bool:
    """Dynamo in torch 2.11 takes torch.compiler.is_exporting() for true under torch.compile too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def define(library: torch.library.Library, schema: str) -> OpOverload:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: OpOverload = getattr(getattr(torch.ops, library.ns), name).default
    _schemas[op.name()] = torch.parse_schema(schema)
    return op


def keyword_names(op: OpOverload) -> list[str]:
    """Of an op that ``define`` has made."""
    return [argument.name for argument in _schemas[op.name()].arguments if argument.kwarg_only]


def replicates_implicitly() -> bool:
    """Whether DTensor's ``implicit_replication`` is on, which has no public getter."""
    return _REPLICATION.get("_get_dtensor_allow_implicit_replication", lambda: True)()


def undefine(owner: Any, ops: Sequence[OpOverload]) -> None:
    """Takes the owner's ``library`` and frees its ops' names, as torch.library.custom_op does."""
    _undefined.extend(ops)  # The dispatcher goes on giving them to modes, and does not own them.
    for op in (op for op in ops if op.name() not in _keepers):
        # Whoever still holds the op would reach freed memory, unless some kernel outlives it.
        keeper = _keepers[op.name()] = torch.library.Library(op.namespace, "IMPL")
        keeper.impl(op, torch.library.fallthrough_kernel, "TESTING_ONLY_GenericMode")
    if _LIBRARIES.works():
        _LIBRARIES["_destroy"](vars(owner).pop("library"))
        return
    del owner.library
    gc.collect()  # A library ends with its last reference, but torch.ops may remember its ops.
    for op in ops:
        vars(getattr(torch.ops, op.namespace)).pop(op.overloadpacket.__name__, None)


def below_autograd(op: OpOverload, keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
    with _excluding(_AUTOGRAD):
        return op.redispatch(keyset - _AUTOGRAD, *args, **kwargs)


def aten_overloads(name: str) -> list[OpOverload]:
    packet: Any = getattr(torch.ops.aten, name, None)
    names = packet.overloads() if type(packet) is type(torch.ops.aten.add) else ()
    return [getattr(packet, overload) for overload in names]


def aten_has_kernel(name: str, key: str) -> bool:
    """Autocast's lists of ops are not public."""
    for op in aten_overloads(name):
        with contextlib.suppress(RuntimeError):  # an overload that only TorchScript has
            if op.has_kernel_for_dispatch_key(getattr(DispatchKey, key)):
                return True
    return False


def is_aten_binding(function: Any) -> bool:
    """Whether it is one of the C++ functions behind torch.*, torch.special.* and F.*."""
    spaces = (
        MODULES.get(space, None) for space in ("_VariableFunctions", "_nn", "_special", "_linalg")
    )
    name = function.__name__ if inspect.isbuiltin(function) else ""
    return any(getattr(space, name, None) is function for space in spaces)


def with_transforms() -> AbstractContextManager[object]:
    """torch.func is switched off inside an op's kernel, but an autograd.Function needs it."""
    exclude = _TRANSFORMS.get("_SetExcludeDispatchKeyGuard", lambda *_: nullcontext())
    return exclude(DispatchKey.FuncTorchDynamicLayerFrontMode, False)


def cuda_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """See ``devices.launch_queries``. The public functions cost more than a launch."""
    return (
        _RAW_QUERIES.get("_cuda_getDevice", torch.cuda.current_device),
        _RAW_QUERIES.get(
            "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
        ),
    )


def reserved_processors() -> int:
    """The SMs that matmuls are to leave free, as for a collective that overlaps them."""
    return _carve_out() or 0


def is_tracing() -> bool:
    """As torch.jit.is_tracing, which is deprecated with the rest of torch.jit."""
    return not is_dynamo_compiling() and _tracing_state() is not None


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For checks. Under TorchScript's tracer a size is a tensor, and comparing it warns."""
    if (state := _tracing_state()) is None:
        yield  # Setting the state below autograd fails an assertion.
        return
    TRACER["_set_tracing_state"](None)
    try:
        yield
    finally:
        TRACER["_set_tracing_state"](state)


def tracer_kernel(op: OpOverload) -> Any:
    """The kernel that records the op under that tracer, whose key has no public name."""
    return torch.library.get_kernel(op, TRACER["_dispatch_key_parse"]("Tracer"))


def functionalization_mode() -> Any:
    """Its class, or None."""
    return _FUNCTIONALIZATION.get("FunctionalTensorMode", None)


def is_torch_function(target: object) -> bool:
    return getattr(target, "__module__", None) in _TORCH_MODULES


def notice_compiled_forward_mode() -> None:
    """A compiled graph can enter a dual level that ``forward_mode_active`` does not see.

    Once there is such a graph, ``has_tangent`` must ask the tensors themselves.
    """
    global _compiled_forward_mode
    if forward_mode_active() and (dynamo.translator() or not dynamo.GUARDS.active):
        _compiled_forward_mode = True
