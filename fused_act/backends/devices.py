"""What the choice of a kernel, and its launch, need to know of a GPU."""

from collections.abc import Callable

import torch


def capability_of(device: torch.device) -> int:
    """NVIDIA's compute capability, as 90 for Hopper, or 0 for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def launch_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """For the current device's index, and a device's current stream.

    torch.cuda's own functions for these cost more than the launch. A build for the CPU has neither.
    """
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def processors_of(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
