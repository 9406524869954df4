"""On a device without a kernel of ours, an op is slower than the code that it would replace."""

import functools
import itertools

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fused_act.backends import select
from fused_act.internals import dynamo

_REMEDIES = {
    "cpu": "install a C++ compiler, or name one in CXX",
    "cuda": "install Triton, or the CuTe DSL (pip install 'fused-act[cute]')",
}
# The devices on which "auto" has found kernels. Most calls need no more than a look in here.
_with_kernels = set[torch.device]()


def declines(x: object, spares_memory: bool) -> bool:
    """Whether a patched module leaves its call on x to its own forward, for lack of a kernel."""
    if not isinstance(x, Tensor):
        return False
    if is_dynamo_compiling():
        lacks = _lacks_kernels_traced(x.device)
    else:
        lacks = x.device not in _with_kernels and _lacks_kernels(x.device)
    return lacks and not (spares_memory and torch.is_grad_enabled())


def device_without_kernels(module: nn.Module) -> str | None:
    """The type of such a device, if the module's tensors are on one."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.device.type for tensor in tensors if _lacks_kernels(tensor.device)), None)


def remedy(device_type: str) -> str:
    elsewhere = "move the model to the CPU or to a CUDA or ROCm GPU"
    return f"fused_act has no kernel on {device_type}: {_REMEDIES.get(device_type, elsewhere)}"


def _lacks_kernels(device: torch.device) -> bool:
    """A back end that was asked for by name serves the call, or raises."""
    return select.ambient_backend() == "auto" and not _auto_has_kernels(device)


@functools.cache
def _auto_has_kernels(device: torch.device) -> bool:
    # A fake tensor may name a GPU that only the machine that will run the program has.
    is_elsewhere = device.type == "cuda" and not torch.cuda.is_available()
    if is_elsewhere or select.has_kernels(device):
        _with_kernels.add(device)
    return device in _with_kernels


@dynamo.constant_under_dynamo
def _lacks_kernels_traced(device: torch.device) -> bool:
    """Dynamo guards on the device itself, and an op that is called guards on the back end."""
    if lacks := _lacks_kernels(device):
        dynamo.guard_on(select.ambient_backend)
    return lacks
