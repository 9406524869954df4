"""The private names of torch.compile: Dynamo's guards, back ends and graphs, and its caches.

We connect to Dynamo only once something else has imported it, which takes seconds.
"""

import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import wrapt
from torch import Tensor
from torch.fx import Node

from fused_act.internals import cpython
from fused_act.internals.optional import Integration

_Function = TypeVar("_Function", bound=Callable[..., object])
_DYNAMO = "torch._dynamo"

_SKIPS = Integration(
    "Dynamo's frames",
    "each call takes longer",
    "torch._C:_dynamo.eval_frame._FrameAction.SKIP",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
)
GUARDS = Integration(
    "Dynamo's guards",
    "a compiled graph keeps its back end, and fuses no patched module",
    "torch._dynamo.symbolic_convert:tls",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.guards:GuardBuilder.EQUALS_MATCH",
    "torch._dynamo.source:AttrSource",
    "torch._dynamo.source:CallFunctionNoArgsSource",
)
_CACHE_KEY_OPTION = "unsafe_marked_cacheable_functions"
_CACHE_KEYS = Integration(
    "torch.compile's cache keys",
    "those caches are off",
    f"torch._inductor.config:{_CACHE_KEY_OPTION}",
)
_CACHE_KEYS.on_failure(lambda: setattr(torch.compiler.config, "force_disable_caches", True))
_BACKENDS = Integration(
    "Dynamo's back ends",
    "backend='fused_act' needs the installed package",
    "torch._dynamo.backends.registry:_BACKENDS",
)
_COMPILER = Integration(
    "torch.compile's default back end",
    "backend='fused_act' runs its graphs eagerly",
    "torch:_TorchCompileInductorWrapper",
    "torch._inductor.config",
)
_DDP_OPTIMIZER = "torch._dynamo.backends.distributed"
_DDP = Integration(
    "Dynamo's DDPOptimizer",
    "under DDP, backend='fused_act' fuses only within a bucket",
    f"{_DDP_OPTIMIZER}:DDPOptimizer",
)
# The pass reads these, and the attributes of fake tensors and symbolic numbers, in one attempt.
GRAPHS = Integration(
    "Dynamo's graphs",
    "backend='fused_act' is plain Inductor",
    "torch._subclasses:FakeTensor",
    "torch._prims_common:is_contiguous_or_false",
    "torch.amp.autocast_mode:_enter_autocast",
    "torch._C:_enter_dual_level",
)
_VARIABLES = Integration("Dynamo's variables", "compiled experts need fa.patch to be fused")
_tests = weakref.WeakKeyDictionary[object, Callable[[Any], bool]]()  # see ``stays_true``


def hidden_from_dynamo(function: _Function) -> _Function:
    """As torch.compiler.disable, without its cost on each call and its import of Dynamo.

    Where torch.compile falls back to Python, it would otherwise try to compile our kernels.
    """
    return _SKIPS.attempt(_skipped, function) or torch.compiler.disable(function)


def only_inlined_by_dynamo(function: _Function) -> _Function:
    """The same for a function that compiled code calls, where ``disable`` would break the graph."""
    return _SKIPS.attempt(_skipped, function) or function


def _skipped(function: _Function) -> _Function:
    strategy = _SKIPS["_FrameExecStrategy"](_SKIPS["SKIP"], _SKIPS["SKIP"])
    _SKIPS["set_code_exec_strategy"](cpython.code_of(function), strategy)
    return function


def constant_under_dynamo(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, which would import Dynamo, once something else has."""
    assume = torch.compiler.assume_constant_result
    wrapt.register_post_import_hook(lambda _: assume(function), _DYNAMO)
    return function


def key_compile_caches(name: str, digest: Callable[[], str]) -> None:
    """Adds to the key of torch.compile's caches, which otherwise know an op by its name alone.

    The public ``cache_key_tag`` is one string, and the user's.
    """

    def add() -> None:
        config = sys.modules["torch._inductor.config"]
        # Assigned, because torch 2.14 keys by a copy that an update in place does not reach.
        setattr(config, _CACHE_KEY_OPTION, getattr(config, _CACHE_KEY_OPTION) | {name: digest()})

    if _DYNAMO in sys.modules:
        _CACHE_KEYS.attempt(add)


def translator(after_tracing: bool = False) -> Any:
    """Dynamo's current bytecode interpreter. None if it is not tracing, or that cannot be told."""

    def find() -> object:
        # It is still set while AOTAutograd traces, which may be after the guards are final.
        found = getattr(GUARDS["tls"], "current_tx", None)
        return found if found and (after_tracing or not found.output.should_exit) else None

    return GUARDS.attempt(find) if _DYNAMO in sys.modules else None


def traced_object(variable: str) -> Any:
    """For a constant function, the object in its caller's variable. None if that cannot be read.

    As that function's argument, a module would tie the graph to one instance.
    """
    found = translator()
    return found and _VARIABLES.attempt(
        lambda: found.output.current_tx.symbolic_locals[variable].realize().value
    )


def guard_on(function: Callable[[], str | int], from_backend: bool = False) -> None:
    """If Dynamo is tracing, makes it recompile when a module-level function's result changes.

    A back end may do so too, since it runs before the guards are collected.
    """

    def install() -> None:
        source = GUARDS["AttrSource"](found.import_source(function.__module__), function.__name__)
        result = GUARDS["CallFunctionNoArgsSource"](source)
        GUARDS["install_guard"](result.make_guard(GUARDS["EQUALS_MATCH"]))

    if found := translator(from_backend):
        GUARDS.attempt(install)


def stays_true(test: Callable[[Any], bool], subject: object) -> bool:
    """For a constant function. If the test holds, Dynamo recompiles once it no longer does."""
    if holds := test(subject):
        _tests[subject] = test
        guard_on(failed_tests)
    return holds and GUARDS.active


def failed_tests() -> str:
    return " ".join(str(id(subject)) for subject, test in _tests.items() if not test(subject))


def offer_backend(name: str, reference: str) -> None:
    """Adds an entry point. With ``register_backend``, loading the installed one would fail: that
    imports us, and then registers the name a second time.
    """

    def offer(_module: object) -> None:
        from importlib.metadata import EntryPoint

        _BACKENDS["_BACKENDS"].setdefault(
            name, EntryPoint(name, reference, "torch_dynamo_backends")
        )

    _BACKENDS.when_imported("torch._dynamo.backends.registry", offer)


@contextlib.contextmanager
def inductor(mode: str | None, options: dict[str, Any] | None) -> Iterator[tuple[Any, bool]]:
    """Gives torch.compile's default back end, and whether that will record CUDA graphs.

    Cache keys that are added meanwhile count for this compilation alone.
    """
    # Tried apart from the user's options, so that a wrong one still raises.
    if _COMPILER.attempt(lambda: _default_backend(None, None).config) is None:
        yield (lambda module, _inputs: module.forward), False
        return
    compiler, config = _default_backend(mode, options), _COMPILER["config"]
    names = [_CACHE_KEY_OPTION] * _CACHE_KEYS.works()

    def run(*arguments: Any) -> Any:
        for name in names:  # As an option, it also reaches the backward, which is compiled later.
            compiler.config[name] = {**getattr(config, name), **compiler.config.get(name, {})}
        return compiler(*arguments)

    with config.patch({name: getattr(config, name) for name in names}):
        yield run, compiler.config.get("triton.cudagraphs", config.triton.cudagraphs)


def _default_backend(mode: str | None, options: dict[str, Any] | None) -> Any:
    return _COMPILER["_TorchCompileInductorWrapper"](mode, options, None)


def compile_before_ddp_cuts(backend: Callable[..., object], whole: Callable[..., object]) -> None:
    """Under DDP, Dynamo cuts a graph at each bucket, and shows a back end only the pieces.

    In place of that one back end, ``whole(cut, graph, inputs, **its options)`` now gets the graph.
    ``cut(compiler)`` is a compiler that cuts a graph as DDP would, and passes the pieces on.
    """

    def compile_fn(wrapped: Any, optimizer: Any, args: Any, kwargs: Any) -> object:
        configured = getattr(optimizer, "backend_compile_fn", None)
        if getattr(configured, "compiler_fn", None) is not backend:
            return wrapped(*args, **kwargs)

        def cut(compiler: Callable[..., object]) -> object:
            twin = copy.copy(optimizer)  # Dynamo may trace the frame again, with the same one.
            twin.backend_compile_fn = compiler
            return twin.compile_fn

        return whole(cut, *args, **configured.kwargs)  # type: ignore[union-attr]

    _DDP.when_imported(
        _DDP_OPTIMIZER,
        lambda _: wrapt.wrap_function_wrapper(_DDP["DDPOptimizer"], "compile_fn", compile_fn),
    )


def is_cut_for_ddp(module: torch.fx.GraphModule) -> bool:
    return "DDPOptimizer" in str(getattr(module, "compile_subgraph_reason", ""))


def reset_inductor() -> None:
    if "torch._inductor.cudagraph_trees" in sys.modules:
        _COMPILER.attempt(lambda: _default_backend("reduce-overhead", None).reset())


def symbol_values(number: Any) -> list[float]:
    """The value in this call of each symbol in a symbolic number."""
    values = number.node.shape_env.backed_var_to_val
    return [float(values[symbol]) for symbol in number.node.expr.free_symbols]


def size_in_this_call(size: Any) -> int | None:
    """It adds no guard. A size that depends on data has none."""
    return size if isinstance(size, int) else size.node.hint


def is_known_contiguous(tensor: Tensor) -> bool:
    """``Tensor.is_contiguous`` can raise for a size that depends on data."""
    return bool(GRAPHS["is_contiguous_or_false"](tensor))


def is_plain_fake(value: object) -> bool:
    """Whether it stands for a dense tensor that no subclass or transform wraps."""
    is_fake = type(value) is GRAPHS["FakeTensor"]
    return is_fake and value.layout == torch.strided and not value.is_nested  # type: ignore[attr-defined]


def autocast_entered_by(node: Node) -> Any:
    """The device type and any dtype. Dynamo gives that node ``torch.autocast``'s arguments."""
    return node.args[:2] if node.target is GRAPHS["_enter_autocast"] and node.args[2] else None


def enters_dual_level(node: Node) -> bool:
    """Its function's module differs between versions."""
    return getattr(node.target, "__name__", None) == "_enter_dual_level"
