"""Compiles C++ for this CPU's vectors, caches it on disk, and loads it."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fused_act.formula import cache
from fused_act.formula.isolation import in_clean_state

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fno-exceptions"]
# Unlike -ffast-math, these keep NaN, infinity and the order of operations.
_FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
# By torch's name for the CPU. With -march=native, a cache's key could not say what the code needs.
# Any other CPU gets its architecture's own vectors of 16 bytes: SSE2 or NEON.
VECTOR_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": (*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl"))),
}


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compile_source(source: str, command: Sequence[str], target: Path) -> None:
    """``command`` is a compiler with its flags for the vectors. Any failure is an OSError."""
    if not shutil.which(command[0]):
        raise FileNotFoundError(f"there is no C++ compiler {command[0]!r}. Install one, or set CXX")
    result = subprocess.run(
        [*command, *_FLAGS, f"-I{_SOURCES}", "-x", "c++", "-", "-o", str(target)],
        input=source,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"TMPDIR": str(target.parent)},  # for its intermediate files
    )
    if result.returncode:
        raise OSError(f"{shlex.join(command)} failed: {result.stderr.strip()[-2000:]}")


@functools.cache
def _command() -> list[str]:
    return [*compiler(), *VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())]


@functools.cache
def _environment() -> str:
    """All else that the compiled code depends on."""
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[hc]*"))]
    return cache.digest(sources, _command(), _FLAGS, platform.machine(), platform.libc_ver())


@functools.cache
def function_address(
    source: str, name: str, inputs: Callable[[Path], Sequence[str]] = lambda scratch: ()
) -> int:
    """Its library stays loaded for good. One that is cached needs no compiler and no writing.

    ``inputs`` gives what else is linked into it. Only ``source`` tells libraries apart.
    """

    def load_from(directory: Path) -> int:
        path = directory.absolute() / f"{name}-{cache.digest(source, _environment())}.so"
        if cache.read(path) is None:
            with cache.scratch(path.parent) as scratch:
                compile_source(source, [*_command(), *inputs(scratch)], scratch / path.name)
                cache.publish(scratch / path.name, path)
        return _address_in(path, name)

    def load() -> int:
        try:
            return load_from(cache.directory())
        except OSError:  # the cache may be read-only, full, or mounted noexec
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                return load_from(Path(directory))

    return in_clean_state(load)


def _address_in(library: Path, name: str) -> int:
    return ctypes.cast(ctypes.CDLL(str(library))[name], ctypes.c_void_p).value or 0


def traversal() -> int:
    return function_address('#include "traversal.cpp"', "fused_act_traverse")


@functools.cache
def parallel_for() -> int:
    """``at::parallel_for`` in torch's stable C interface. A second OpenMP would fight torch's."""
    (library,) = Path(torch.__file__).parent.glob("lib/libtorch_cpu.*")
    return _address_in(library, "torch_parallel_for")


def check(device: torch.device) -> None:
    traversal()
    parallel_for()
