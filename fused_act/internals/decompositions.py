"""torch's decompositions of ATen's ops, with stand-ins for those that have no public table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.internals.optional import Integration
from fused_act.internals.pytorch import aten_overloads

_DECOMPOSITIONS = Integration(
    "torch's decompositions",
    "an op's first call takes longer",
    "torch._decomp:core_aten_decompositions",
    "torch._decomp:get_decompositions",
)


def decompositions(extra: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """Those of core ATen, and those of the ``extra`` ops, which are activations that it keeps."""
    if _DECOMPOSITIONS.works():
        core = _DECOMPOSITIONS["core_aten_decompositions"]()
        return {**core, **_DECOMPOSITIONS["get_decompositions"](extra)}
    own = {
        overload: _ACTIVATIONS[op.__name__]
        for op in extra
        for overload in aten_overloads(op.__name__)
    }
    return {**torch.export.default_decompositions(), **own}


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, scale * x, alpha * scale * torch.expm1(input_scale * x))


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "clamp": _clamp,
    "elu": _elu,
    "gelu": _gelu,
    "hardtanh": lambda x, low=-1.0, high=1.0: _clamp(x, low, high),
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "relu": lambda x: torch.where(x <= 0, 0.0, x),
}
