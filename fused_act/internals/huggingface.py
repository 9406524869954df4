"""The private names of transformers and accelerate. Neither library is imported."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
import wrapt
from torch.compiler import is_dynamo_compiling

from fused_act.internals import cpython
from fused_act.internals.pytorch import constant_under_dynamo

# When accelerate hooks a module, it moves the module's bound forward to this attribute.
HOOKED_FORWARD = "_old_forward"

EXPERTS_MODULE = "transformers.integrations.moe"
FP8_MODULE = "transformers.integrations.finegrained_fp8"
MODELS_MODULE = "transformers.modeling_utils"
GENERATION_MODULE = "transformers.generation.utils"
_INTERFACES = {EXPERTS_MODULE: "ALL_EXPERTS_FUNCTIONS", FP8_MODULE: "ALL_FP8_EXPERTS_FUNCTIONS"}
_PARALLELISM = "transformers.distributed.", "transformers.integrations.tensor_parallel"

OUR_IMPLEMENTATION = "fused_act"
# These compute in the weights' dtype, since autocast does not know F.grouped_mm.
IGNORING_AUTOCAST = ("grouped_mm", "auto")
# The attributes that tell the generic implementations what stacked experts compute.
EXPERTS_FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")
_EXPERTS_INPUTS = ("hidden_states", "top_k_index", "top_k_weights")


def has_device_hook(module: Any) -> bool:
    """Whether accelerate moves the module's inputs and weights to a device before each call."""
    return type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"


def _conv1d_forward(self: Any, x: Any) -> Any:
    """GPT-2's Conv1D must have this very code."""
    size_out = x.size()[:-1] + (self.nf,)  # noqa: RUF005
    x = torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight)
    x = x.view(size_out)
    return x


@constant_under_dynamo
def is_conv1d_forward(forward: Any) -> bool:
    return _is_conv1d_code(cpython.code_of(forward)) and forward.__globals__.get("torch") is torch


@functools.cache
def _is_conv1d_code(code: Any) -> bool:
    return bool(cpython.comparable(code) == cpython.comparable(cpython.code_of(_conv1d_forward)))


def _home_of(function: Any) -> str:
    """Its module's name, which ``functools.wraps`` does not copy."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _dispatcher_of(kind: type) -> Any:
    """The forward that ``use_experts_implementation`` gave the class or a base, or None."""
    forwards = (vars(base).get("forward") for base in kind.__mro__)
    return next((forward for forward in forwards if _home_of(forward) == EXPERTS_MODULE), None)


def is_experts(kind: type) -> bool:
    """Whether its instances are stacked experts, which run the implementation that is set."""
    return _dispatcher_of(kind) is not None


def is_dispatcher(forward: Any) -> bool:
    return _home_of(forward) == EXPERTS_MODULE


def experts_loop(kind: type) -> Any:
    """The class's own forward, which is its "eager" implementation."""
    return inspect.getclosurevars(_dispatcher_of(kind)).nonlocals["original_forward"]


def experts_activation(experts: Any, x: Any) -> Any:
    """What the generic implementations call between their two GEMMs."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def experts_tensor_names(experts: Any) -> tuple[str, ...]:
    """The two weights, and then any biases."""
    weights = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    return (*weights, *(f"{name}_bias" for name in weights if experts.has_bias))


def why_experts_are_not_mlps(experts: Any) -> str | None:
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


def flags_of(experts: Any) -> list[Any]:
    state = experts.__dict__
    return [state.get(name) for name in EXPERTS_FLAGS]


def has_flags(experts: Any, *flags: Any) -> bool:
    return flags_of(experts) == [*flags]


def interface_in(module: ModuleType) -> Any:
    """It maps the name of each implementation, other than "eager", to its function."""
    return getattr(module, _INTERFACES[module.__name__])


def experts_interface() -> Any:
    return sys.modules[EXPERTS_MODULE].ALL_EXPERTS_FUNCTIONS


def generic_implementations() -> dict[str, Any]:
    """Those in plain PyTorch, as transformers wrote them, whatever the interface has by now."""
    own = vars(sys.modules[EXPERTS_MODULE])
    names = (name for name in ("grouped_mm", "batched_mm", "auto") if name in experts_interface())
    functions = {name: own.get(f"{name}_experts_forward") for name in names}
    return {name: each for name, each in functions.items() if _home_of(each) == EXPERTS_MODULE}


def batched_implementation() -> Any:
    return sys.modules[EXPERTS_MODULE].batched_mm_experts_forward


def default_implementation(interface: Any, decoding: bool) -> Any:
    """Before there was "auto", ``generate`` changed the default while it decoded."""
    return interface["auto" if "auto" in interface else "batched_mm" if decoding else "grouped_mm"]


def wrap_decoding(generation: ModuleType, wrapper: Callable[..., object]) -> None:
    """Wraps the context manager that makes that change, if this version has it."""
    if hasattr(generation.GenerationMixin, name := "_optimize_model_for_decode"):
        wrapt.wrap_function_wrapper(generation.GenerationMixin, name, wrapper)


def version() -> str:
    return str(sys.modules["transformers"].__version__)


def takes_new_implementations() -> bool:
    """Before 5.7, a model checks the name against a fixed list, or has no such option."""
    return tuple(map(int, version().split(".")[:2])) >= (5, 7)


def check_requests(models: ModuleType, check: Callable[[object], None]) -> None:
    """Shows ``check`` each ``experts_implementation`` that a model is asked for."""

    def by_position(wrapped: Callable[..., object], _: object, args: Any, kwargs: Any) -> object:
        check(next(iter([*args, *kwargs.values()]), None))
        return wrapped(*args, **kwargs)

    def by_keyword(wrapped: Callable[..., object], _: object, args: Any, kwargs: Any) -> object:
        check(kwargs.get("experts_implementation"))
        return wrapped(*args, **kwargs)

    if hasattr(models.PreTrainedModel, name := "get_correct_experts_implementation"):
        wrapt.wrap_function_wrapper(models.PreTrainedModel, name, by_position)
    else:  # version 4 would pass the keyword on to the model's constructor
        for name in ("from_pretrained", "_from_config"):
            wrapt.wrap_function_wrapper(models.PreTrainedModel, name, by_keyword)


def forward_holders(module: Any) -> Iterator[tuple[Any, str]]:
    """Each (owner, attribute) where tensor or expert parallelism keeps the module's bound forward.

    Their wrappers are closures that hold it, or hold objects that do.
    """
    pending, seen = [vars(module).get(name) for name in ("forward", HOOKED_FORWARD)], set()
    while pending:
        wrapper = pending.pop()
        is_function = isinstance(wrapper, FunctionType)
        home = _home_of(wrapper) if is_function else type(wrapper).__module__
        if not home.startswith(_PARALLELISM) or id(wrapper) in seen:
            continue
        seen.add(id(wrapper))
        attributes = [(wrapper, name) for name in getattr(wrapper, "__dict__", ())]
        for owner, name in cpython.replaceable_parts(wrapper) if is_function else attributes:
            held = getattr(owner, name)
            if inspect.ismethod(held) and held.__self__ is module:
                yield owner, name
            else:
                pending.append(held)
