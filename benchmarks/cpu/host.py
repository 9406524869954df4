"""Names this CPU, and settles how its allocator gives memory to large tensors."""

import ctypes
import platform
import re
import subprocess
from pathlib import Path

import torch

from fused_act.backends.cpp import toolchain

# The options of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def description() -> str:
    """The model, its vectors and the compiler."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    compiler = subprocess.check_output([*toolchain.compiler(), "--version"], text=True)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {compiler.splitlines()[0]}"


def reuse_pages() -> None:
    """Keeps freed memory in the heap. Page faults would take longer than the arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
