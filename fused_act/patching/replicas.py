"""Compares ``fa.moe`` with transformers' implementations on a small replica of stacked experts.

Their code loops over tensors and cannot be traced. A class promises that all of them compute the
same function, and this finds one that does not.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fused_act.internals import cpython, huggingface
from fused_act.matching import LeftAlone
from fused_act.patching.guards import Guards, fetch
from fused_act.patching.verify import FixedDropout, probe, replica_of

_EXPERTS, _HIDDEN, _TOP_K = 3, 5, 2
_SCALES = (0.01, 0.1, 1.0, 1.0, 10.0, 100.0, 1e3, 1e5)  # of the tokens, so that some meet any clamp
_AUTOCAST_DEVICES = ("cpu", "cuda")  # A loop may name the one that it was written for.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_Implementation = Callable[..., Tensor]


def implementations_that_agree(
    module: nn.Module, guards: Sequence[Guards], fused: _Implementation
) -> dict[str, _Implementation | None]:
    """Maps their names to their functions, and "eager" to None. ``guards`` has each mode's."""
    generic, loop = huggingface.generic_implementations(), huggingface.experts_loop(type(module))
    # The generic ones share one definition, and this one takes float64.
    if not _agrees(huggingface.batched_implementation(), fused, module):
        raise LeftAlone("transformers computes other numbers for it than fa.moe does")
    if huggingface.is_fp8_experts(type(module)):  # whose own need a GPU, and kernels from the Hub
        return huggingface.fp8_implementations() | {"eager": None}
    is_guarded = all(_reads_only_guarded(loop, module, each) for each in guards)
    return generic | ({"eager": None} if is_guarded and _agrees(loop, fused, module) else {})


def _reads_only_guarded(loop: _Implementation, module: nn.Module, guards: Guards) -> bool:
    """Another attribute, such as a scale that is 1 for now, could change unnoticed."""
    guarded = {facts[0] for path, _, facts in guards.on_module if not path and facts}
    known = {*huggingface.experts_tensor_names(module), "num_experts", *huggingface.EXPERTS_FLAGS}
    read = cpython.attributes_read(loop) - known - guarded
    return not any(hasattr(module, name) and not hasattr(nn.Module, name) for name in read)


def _agrees(stock: _Implementation, fused: _Implementation, module: nn.Module) -> bool:
    x, ids, weights = _inputs(torch.float64)
    with contextlib.suppress(Exception), torch.no_grad():  # their code can raise anything
        for training in (False, True):
            replica = _small_replica(module, training, torch.float64)
            with FixedDropout():
                expected = stock(replica, x.clone(), ids.clone(), weights.clone())
            error = (fused(replica, x, ids, weights) - expected).abs().amax(1)
            # Some models take a step in float32. An exponential overflows on the largest tokens.
            is_close = error <= 1e-5 * expected.abs().amax(1)
            if not (is_close[:2].all() and is_close[expected.isfinite().all(1)].all()):
                return False
        return True
    return False


def stacked_sizes(module: nn.Module) -> tuple[int, int]:
    """The widths of the activation's input and of its result."""
    # Reading a parametrized weight, as PEFT makes them during a call, would compute and cache it.
    first, second = (
        fetch(module, ("parametrizations", name, "original")).shape
        if is_parametrized(module, name)
        else getattr(module, name).shape
        for name in huggingface.experts_tensor_names(module)[:2]
    )
    if len(first) != 3 or len(second) != 3:
        raise LeftAlone("its weights are not stacks of matrices")
    return (first[2], second[1]) if module.is_transposed else (first[1], second[2])


def _inputs(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    x = probe((len(_SCALES), _HIDDEN), ("x",), 1) * torch.tensor(_SCALES).double()[:, None]
    ids = torch.arange(len(x) * _TOP_K).remainder(_EXPERTS).view(-1, _TOP_K)
    return x.to(dtype), ids, probe(ids.shape, ("weights",), 1).to(dtype)


def _small_replica(module: nn.Module, training: bool, dtype: torch.dtype) -> nn.Module:
    """It keeps the intermediate size, on which the activation may depend."""
    (width, inner), order = stacked_sizes(module), -1 if module.is_transposed else 1
    sizes = (width, _HIDDEN)[::order], (_HIDDEN, inner)[::order], (width,), (_HIDDEN,)
    replica = replica_of(module, training, dtype)
    for name, size in zip(huggingface.experts_tensor_names(module), sizes):
        vars(replica)[name] = probe((_EXPERTS, *size), (name,), 1).to(dtype)
    vars(replica)["num_experts"] = _EXPERTS
    return replica


def own_precision(module: nn.Module) -> list[list[torch.dtype]]:
    """Without autocast and with it, the weights' dtypes for which the loop's GEMMs are not ours.

    A comparison in float64 cannot show that. This needs a thread without autocast or modes.
    """
    if huggingface.is_fp8_experts(type(module)):
        return [[], []]
    return [
        [d for d in _DTYPES if any(_differs(module, d, autocast, mode) for mode in (False, True))]
        for autocast in (False, True)
    ]


def _differs(module: nn.Module, dtype: torch.dtype, autocast: bool, training: bool) -> bool:
    watch = _GemmWatch(torch.get_autocast_dtype("cpu") if autocast else dtype)
    # Their code can raise anything. What it has done until then still counts.
    with contextlib.suppress(Exception), contextlib.ExitStack() as undo, torch.no_grad():
        replica, inputs = _small_replica(module, training, dtype), _inputs(dtype)
        watch.add_weights(vars(replica)[n] for n in huggingface.experts_tensor_names(module)[:2])
        for device in _AUTOCAST_DEVICES:  # torch.autocast refuses "cuda" without a GPU
            undo.callback(torch.set_autocast_enabled, device, False)
            torch.set_autocast_enabled(device, autocast)
        watch.autocasts = _autocasts()
        with FixedDropout(), watch:
            huggingface.experts_loop(type(module))(replica, *inputs)
    return watch.differs


class _GemmWatch(torch.overrides.TorchFunctionMode):
    """However it is spelled, a GEMM is where a weight first meets other numbers."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.differs, self.autocasts, self._dtype = False, _autocasts(), dtype
        self._weights: dict[int, Tensor] = {}  # with their views and copies

    def add_weights(self, tensors: Iterable[Tensor]) -> None:
        self._weights.update((id(tensor), tensor) for tensor in tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_cast = getattr(func, "__name__", "") in ("float", "to", "type", "type_as")
        operands = _floats_in(args[:1] if is_cast else [args, [*(kwargs or {}).values()]])
        are_weights = {id(tensor) in self._weights for tensor in operands}
        if are_weights == {True}:
            self.add_weights(_floats_in(result))
        elif True in are_weights:
            self.differs |= any(tensor.dtype != self._dtype for tensor in _floats_in(result))
            self.differs |= _autocasts() != self.autocasts
        return result


def _autocasts() -> dict[str, torch.dtype]:
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return {device: torch.get_autocast_dtype(device) for device in enabled}


def _floats_in(value: object) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in _floats_in(each)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []
