"""Questions that every op asks about its tensors."""

import sys
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from fused_act.internals.optional import Integration

_Given = TypeVar("_Given")
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
ORDINARY = (Tensor, torch.nn.Parameter)  # the types that are not wrappers
DTENSOR_MODULE = "torch.distributed.tensor"  # which takes seconds to import
DTENSOR = Integration("DTensor", "its ops take plain tensors only")


def given(*tensors: _Given | None) -> list[_Given]:
    return [tensor for tensor in tensors if tensor is not None]


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_wrapper(tensor: Tensor | None) -> bool:
    """Whether it is a quantised or sharded tensor, which knows F.linear but not our GEMMs."""
    kind = type(tensor)
    if tensor is None or kind is Tensor or kind is torch.nn.Parameter:
        return False
    # Fake tensors are subclasses too, but leave functions alone, as a Parameter does.
    intercepts = kind.__torch_function__ is not torch.nn.Parameter.__torch_function__  # type: ignore[union-attr]
    return intercepts or hasattr(kind, "__tensor_flatten__")


def any_dtensor(tensors: Iterable[Tensor | None]) -> bool:
    module = sys.modules.get(DTENSOR_MODULE) if DTENSOR.active else None
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in tensors)


def check_is_tensor(name: str, label: str, value: object) -> None:
    if not isinstance(value, (Tensor, torch.fx.Proxy)):
        fix = " Pass its .weight." if isinstance(value, torch.nn.Module) else ""
        raise TypeError(f"{name}: {label} must be a tensor, not {type(value).__name__}.{fix}")


def check_strided(name: str, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.layout != torch.strided:
            raise TypeError(f"{name}: an input is {tensor.layout}. Convert it with .to_dense().")


def check_float(name: str, label: str, tensor: Tensor) -> None:
    check_strided(name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name}: {label} must be float16, bfloat16, float32 or float64, not {tensor.dtype}. "
            f"Convert it, as with {label}.float()."
        )


def on_two_devices(name: str, /, **devices: torch.device) -> ValueError:
    places = " and ".join(f"{label} is on {device}" for label, device in devices.items())
    return ValueError(f"{name}: {places}. Move them to one device.")
