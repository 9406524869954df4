"""The private names of transformers, accelerate and Liger. None of them is imported."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch.compiler import is_dynamo_compiling

from fused_act.internals import cpython
from fused_act.internals.dynamo import constant_under_dynamo

EXPERTS_MODULE = "transformers.integrations.moe"
FP8_MODULE = "transformers.integrations.finegrained_fp8"
_FP8_KERNELS = FP8_MODULE, "transformers.integrations.deepgemm"
MODELS_MODULE = "transformers.modeling_utils"
GENERATION_MODULE = "transformers.generation.utils"
LIGER_MODULE = "liger_kernel.transformers.monkey_patch"
_PARALLELISM = "transformers.distributed.", "transformers.integrations.tensor_parallel"
_CONV1D_FILE = os.path.join("transformers", "pytorch_utils.py")
# A later release whose Conv1D reads any other attribute may compute something else.
_CONV1D_READS = {"size", "nf", "addmm", "bias", "view", "weight"}

OUR_IMPLEMENTATION = "fused_act"
# These compute in the weights' dtype, since autocast does not know F.grouped_mm.
IGNORING_AUTOCAST = ("grouped_mm", "auto")
# The attributes that tell the generic implementations what stacked experts compute.
EXPERTS_FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")
GATE_METHOD = "_apply_gate"
_EXPERTS_INPUTS = ("hidden_states", "top_k_index", "top_k_weights")


def has_device_hook(module: object) -> bool:
    """Whether accelerate moves the module's inputs and weights to a device before each call."""
    return type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"


@constant_under_dynamo
def is_conv1d_forward(forward: object) -> bool:
    return _is_conv1d_forward(forward)


@functools.cache
def _is_conv1d_forward(forward: object) -> bool:
    is_theirs = cpython.file_of(forward).endswith(_CONV1D_FILE)
    return is_theirs and cpython.attributes_read(forward) == _CONV1D_READS


def home_of(function: object) -> str:
    """Its module's name, which ``functools.wraps`` does not copy."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def replacer_of(module: torch.nn.Module) -> str:
    """The package that gave the instance a forward of its own, for a message."""
    forward = vars(module)["forward"]
    package = home_of(getattr(forward, "func", forward)).partition(".")[0]  # a partial has func
    return "something else" if package in ("None", "__main__") else package


def _dispatcher_of(kind: type) -> Any:
    """The forward that ``use_experts_implementation`` gave the class or a base, or None."""
    forwards = (vars(base).get("forward") for base in kind.__mro__)
    return next((forward for forward in forwards if is_dispatcher(forward)), None)


def is_experts(kind: type) -> bool:
    """Whether its instances are stacked experts, which run the implementation that is set."""
    return _dispatcher_of(kind) is not None or is_fp8_experts(kind)


@constant_under_dynamo
def is_fp8_experts(kind: type) -> bool:
    """That class gets a dispatcher for each instance that is loaded, and until then has none."""
    return issubclass(kind, getattr(sys.modules.get(FP8_MODULE), "FP8Experts", ()))


@constant_under_dynamo
def is_dispatcher(forward: object) -> bool:
    return home_of(forward) == EXPERTS_MODULE


@constant_under_dynamo
def is_stock_experts(forward: object) -> bool:
    return home_of(forward) in (EXPERTS_MODULE, FP8_MODULE)


def experts_loop(kind: type) -> Any:
    """The class's own forward, which is its "eager" implementation."""
    forward = _dispatcher_of(kind) or getattr(kind, "_unpatched", kind).forward  # type: ignore[union-attr]
    while is_dispatcher(forward):
        forward = inspect.getclosurevars(forward).nonlocals["original_forward"]
    return forward


def experts_activation(experts: Any, x: Any) -> Any:
    """What the generic implementations call between their two GEMMs."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def experts_tensor_names(experts: torch.nn.Module) -> tuple[str, ...]:
    """The two weights, and then any biases."""
    weights = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    return (*weights, *(f"{name}_bias" for name in weights if experts.has_bias))


def why_experts_are_not_mlps(experts: torch.nn.Module) -> str | None:
    if not is_fp8_experts(type(experts)):
        closure = inspect.getclosurevars(_dispatcher_of(type(experts))).nonlocals
        if closure.get("experts_interface", experts_interface()) is not experts_interface():
            return "its experts are quantised, or have kernels of their own"
    if not hasattr(experts, "has_gate"):
        return f"transformers {version()} does not say what its experts compute: upgrade it"
    if getattr(experts, "has_post_expert_norm", False):
        return "a norm follows each of its experts"
    return None


def experts_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """x, the ids and the weights. None if the call has any other argument."""
    if len(args) + len(kwargs) != len(_EXPERTS_INPUTS):
        return None
    return (*args, *map(kwargs.get, _EXPERTS_INPUTS[len(args) :])) if kwargs else args


def implementation_of(experts: Any) -> Any:
    config = experts.config
    if not is_dynamo_compiling():  # A config's own lookup takes four calls of Python functions.
        state = object.__getattribute__(config, "__dict__")
        if name := state.get("_experts_implementation_internal"):
            return name
    return config._experts_implementation or "eager"


def flags_of(experts: torch.nn.Module) -> list[object]:
    state = experts.__dict__
    return [state.get(name) for name in EXPERTS_FLAGS]


def has_flags(experts: torch.nn.Module, *flags: object) -> bool:
    return flags_of(experts) == [*flags]


def experts_interface() -> Any:
    """It maps the name of each implementation, other than "eager", to its function."""
    return sys.modules[EXPERTS_MODULE].ALL_EXPERTS_FUNCTIONS


def fp8_interface() -> Any:
    return sys.modules[FP8_MODULE].ALL_FP8_EXPERTS_FUNCTIONS


def interface_of(experts: torch.nn.Module) -> Any:
    return fp8_interface() if is_fp8_experts(type(experts)) else experts_interface()


def generic_implementations() -> dict[str, Any]:
    """Those in plain PyTorch, as transformers wrote them, whatever the interface has by now."""
    own = vars(sys.modules[EXPERTS_MODULE])
    names = (name for name in ("grouped_mm", "batched_mm", "auto") if name in experts_interface())
    functions = {name: own.get(f"{name}_experts_forward") for name in names}
    return {name: each for name, each in functions.items() if home_of(each) == EXPERTS_MODULE}


def fp8_implementations() -> dict[str, Any]:
    """Those of FP8Experts that compute its loop's function. Mega MoE also communicates."""
    names = "grouped_mm", "batched_mm", "auto", "deepgemm"
    functions = {name: fp8_interface().get(name) for name in names}
    return {name: each for name, each in functions.items() if home_of(each) in _FP8_KERNELS}


def batched_implementation() -> Any:
    return sys.modules[EXPERTS_MODULE].batched_mm_experts_forward


def default_implementation(interface: Any, decoding: bool) -> Any:
    """Before there was "auto", ``generate`` changed the default while it decoded."""
    return interface["auto" if "auto" in interface else "batched_mm" if decoding else "grouped_mm"]


def wrap_decoding(generation: ModuleType, wrapper: Callable[..., object]) -> None:
    """Wraps the context manager that makes that change, if this version has it."""
    if hasattr(generation.GenerationMixin, name := "_optimize_model_for_decode"):
        wrapt.wrap_function_wrapper(generation.GenerationMixin, name, wrapper)


def exempt_from_liger(liger: ModuleType, is_exempt: Callable[[object], bool]) -> None:
    """Liger writes its forward straight into an instance's dictionary, where no class sees it."""

    def bind(wrapped: Callable[..., object], _: object, args: Any, kwargs: Any) -> object:
        return None if args and is_exempt(args[0]) else wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(liger, "_bind_method_to_module", bind)


def version() -> str:
    return str(sys.modules["transformers"].__version__)


def takes_new_implementations() -> bool:
    """Before 5.7, a model checks the name against a fixed list, or has no such option."""
    return tuple(map(int, version().split(".")[:2])) >= (5, 7)


def explain_if_old(models: ModuleType) -> None:
    """Makes a model that is asked for our implementation say what it needs."""

    def check(wrapped: Callable[..., object], _: object, args: Any, kwargs: Any) -> object:
        # Version 4 has no such method, and would pass the keyword on to the model's constructor.
        given = [*args, *kwargs.values()] if has_method else [kwargs.get("experts_implementation")]
        if OUR_IMPLEMENTATION in given[:1]:
            raise ValueError(
                f"experts_implementation={OUR_IMPLEMENTATION!r} needs transformers 5.7 or later, "
                f"and this is {version()}. Upgrade it: pip install -U transformers"
            )
        return wrapped(*args, **kwargs)

    has_method = hasattr(models.PreTrainedModel, method := "get_correct_experts_implementation")
    if not takes_new_implementations():
        for name in [method] if has_method else ["from_pretrained", "_from_config"]:
            wrapt.wrap_function_wrapper(models.PreTrainedModel, name, check)


def forward_holders(module: torch.nn.Module) -> list[tuple[object, str]]:
    """Each (owner, attribute) where the forward of the module's class is kept, bound to it.

    accelerate keeps it on the module. The wrappers of tensor and expert parallelism are closures
    that hold it, or hold objects that do.
    """
    names = [name for name in ("forward", "_old_forward") if name in vars(module)]
    places: list[tuple[object, str]] = [(module, name) for name in names]
    found, seen = [], set()
    is_wrapped = is_experts(type(module)) or isinstance(module, torch.nn.Linear)
    for place in places:
        held = getattr(*place)
        if inspect.ismethod(held):
            found += [place] * (held.__self__ is module and held.__func__ is type(module).forward)
        elif is_wrapped and id(held) not in seen:
            seen.add(id(held))
            if inspect.isfunction(held) and home_of(held).startswith(_PARALLELISM):
                places += cpython.variables_of(held)
            elif type(held).__module__.startswith(_PARALLELISM):
                places += [(held, name) for name in getattr(held, "__dict__", ())]
    return found
