"""Finds where the experts' own loop chooses its GEMMs' dtype, which float64 cannot show."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.internals import huggingface
from fused_act.matching.nodes import CASTS
from fused_act.patching.replicas import replica_inputs, replica_of
from fused_act.patching.verify import FixedDropout

_AUTOCAST_DEVICES = ("cpu", "cuda")  # A loop may name the one that it was written for.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Without autocast and with it, the weights' dtypes for which a loop's GEMMs differ from ours.
OwnPrecision = tuple[tuple[torch.dtype, ...], ...]


def own_precision(module: nn.Module) -> OwnPrecision:
    """It needs a thread without autocast or modes."""
    return tuple(
        tuple(
            dtype
            for dtype in _DTYPES
            if any(_differs(module, dtype, autocast, training) for training in (False, True))
        )
        for autocast in (False, True)
    )


def _differs(module: nn.Module, dtype: torch.dtype, autocast: bool, training: bool) -> bool:
    watch = _GemmWatch(torch.get_autocast_dtype("cpu") if autocast else dtype)
    # Their code can raise anything. What it has done until then still counts.
    with contextlib.suppress(Exception), contextlib.ExitStack() as undo, torch.no_grad():
        names = huggingface.experts_tensor_names(module)
        replica = replica_of(module, names, dtype).train(training)
        watch.add_weights(getattr(replica, name) for name in names[:2])
        inputs = replica_inputs(dtype)
        for device in _AUTOCAST_DEVICES:  # torch.autocast refuses "cuda" without a GPU
            undo.callback(torch.set_autocast_enabled, device, False)
            torch.set_autocast_enabled(device, autocast)
        with FixedDropout(), watch:
            huggingface.experts_loop(type(module))(replica, *inputs)
    return watch.differs


class _GemmWatch(torch.overrides.TorchFunctionMode):
    """However it is spelled, a GEMM is where a weight first meets other numbers."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.differs, self._dtype = False, dtype
        self._weights: dict[int, Tensor] = {}  # with their views and copies

    def __enter__(self) -> "_GemmWatch":
        self._autocasts = _autocasts()
        super().__enter__()
        return self

    def add_weights(self, tensors: Iterable[Tensor]) -> None:
        self._weights.update((id(tensor), tensor) for tensor in tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_cast = getattr(func, "__name__", "") in CASTS
        operands = _floats_in(args[:1] if is_cast else [args, [*(kwargs or {}).values()]])
        are_weights = {id(tensor) in self._weights for tensor in operands}
        if are_weights == {True}:
            self.add_weights(_floats_in(result))
        elif True in are_weights:
            self.differs |= any(tensor.dtype != self._dtype for tensor in _floats_in(result))
            self.differs |= _autocasts() != self._autocasts
        return result


def _autocasts() -> dict[str, torch.dtype]:
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return {device: torch.get_autocast_dtype(device) for device in enabled}


def _floats_in(value: object) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in _floats_in(each)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []
