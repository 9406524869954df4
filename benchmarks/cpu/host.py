"""Names this CPU, and settles how its allocator gives memory to large tensors."""

import ctypes
import platform
import re
import subprocess
from pathlib import Path

import torch

from fused_act.backends.cpp import toolchain

# The options of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def description() -> str:
    """The model, its vectors and the compiler."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    compiler = subprocess.check_output([*toolchain.compiler(), "--version"], text=True)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {compiler.splitlines()[0]}"


def _set_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def reuse_pages() -> None:
    """Freed memory stays in the heap, so that no timed call faults pages in."""
    _set_malloc({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


def use_fresh_pages() -> None:
    """Each large tensor is mapped anew. It takes a new process, whose heap has no room for one."""
    _set_malloc({_MMAP_THRESHOLD: 2**17})
