"""What the choice of a kernel, and its launch, need to know of a GPU."""

from collections.abc import Callable

import torch

from fused_act.internals import pytorch


def indexed(device: torch.device) -> torch.device:
    """A tensor's GPU has an index, but ``torch.device("cuda")`` means the current one."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor is on that device already, or is a single number on the CPU.

    The number travels as a kernel's argument, as in PyTorch's own ops. A copy would wait for the
    GPU, and so could not be captured in a CUDA graph.
    """
    if tensor.device == device:
        return tensor
    return torch.ones_like(tensor, device=device) * tensor.reshape(())


def capability_of(device: torch.device) -> int:
    """NVIDIA's compute capability, as 90 for Hopper, or 0 for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def launch_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions that give the current device's index, and a device's current stream."""
    return pytorch.cuda_queries()


def processors_of(device: torch.device) -> int:
    """The SMs that a persistent kernel may take. A cluster needs two."""
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return max(count - pytorch.reserved_processors(), 2)
