"""What the choice of a kernel depends on in a GPU."""

import torch


def capability_of(device: torch.device) -> int:
    """NVIDIA's compute capability, as 90 for Hopper, or 0 for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def processors_of(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
