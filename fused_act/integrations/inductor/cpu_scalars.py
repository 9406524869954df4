"""Puts a call's CPU scalars on its GPU, as a step of Inductor's graph.

With mode="reduce-overhead", Inductor would capture our op together with the scalar's value. ATen's
own ops will not do for the move: Inductor 2.11 then saves a GPU tensor for a backward that reads it
on the CPU, and crashes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fused_act.backends import devices

_CPU = torch.device("cpu")

_library = torch.library.Library("_fused_act", "FRAGMENT")
# The tag keeps it out of Inductor's CUDA graphs, so that each call reads the value again.
_library.define(
    "to_gpu(Tensor scalar, Device device) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)
_to_gpu = torch.ops._fused_act.to_gpu.default
_library.impl(_to_gpu, devices.moved, "CompositeExplicitAutograd")
torch.library.register_fake(
    _to_gpu, lambda scalar, device: torch.empty_like(scalar, device=device), lib=_library
)


def on_one_device(arguments: Sequence[Any]) -> list[Any] | None:
    """Takes an op's tensors, Nones and lists of tensors. None if nothing has to move."""
    flat = [t for each in arguments for t in (each if isinstance(each, list) else [each])]
    found = {tensor.device for tensor in flat if tensor is not None}
    if len(found) != 2 or _CPU not in found:
        return None
    (device,) = found - {_CPU}

    def move(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(move, argument))
        stays = argument is None or argument.device == device
        return argument if stays else _to_gpu(argument, device)

    return list(map(move, arguments))
