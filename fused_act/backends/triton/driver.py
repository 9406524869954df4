"""Compiles and launches kernels. All use of Triton's internals is here.

Triton's ordinary launch inspects every argument on every call, which alone costs more than an
eager activation. So we tell the compiler what it may assume, and call its launcher directly.
"""

import ctypes
import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from fused_act.backends import devices
from fused_act.backends.launches import Grid, Growing, Launcher, NativeLaunch, Place, Resize, Step
from fused_act.formula import cache

POINTER_TYPES = {
    torch.bool: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",  # a 0-d tensor does not promote the other input
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.float8_e4m3fnuz: "*fp8e4b8",
}
# Triton gives every kernel two last parameters: pointers to scratch memory, which ours do not use.
_HIDDEN_WORDS = (0, 0)
# LLVM pairs up integers, and may mark an unused one as not overflowing although it does. Its NVPTX
# back end then computes the pair in 64 bits, and the overflow spoils the other. Seen in Triton 3.6.
_PAIR_WITHOUT_WRAP = re.compile(r"(shl|mul) (?:n[us]w )+(?=<2 x i32>)")

_Result = TypeVar("_Result")
_kernels: dict[tuple["Arguments", "Build", torch.device], CompiledKernel] = {}


class Build(NamedTuple):
    kernel: Any  # its first two arguments are the tuples of input and of output pointers
    threads: int
    stages: int | None = None  # of its loop's pipeline
    overlapped: bool = False  # programmatic dependent launch


@dataclass(frozen=True)
class Constant:
    """A kernel argument that is compiled in."""

    value: Any


@dataclass(frozen=True)
class Dynamic:
    """A kernel argument that is passed at launch. Two are equal if they compile alike."""

    type: str
    divisor: int
    value: Any = field(default=None, compare=False)


Arguments = tuple["Constant | Dynamic | Arguments", ...]


class RawKernel(NamedTuple):
    """What a launch through the CUDA driver needs, besides its grid and arguments."""

    launch_kernel: int  # the address of cuLaunchKernelEx
    function: int  # the kernel's handle
    threads: int
    shared_bytes: int
    overlapped: bool


def _despite_the_cache(function: Callable[[], _Result]) -> _Result:
    """Triton can raise anything if its cache is damaged or read-only. Other errors come again."""
    try:
        return function()
    except Exception:
        with tempfile.TemporaryDirectory() as empty, triton.knobs.cache.scope():
            triton.knobs.cache.dir = empty
            return function()


@functools.cache
def target_of(device: torch.device) -> GPUTarget:
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so Triton compiles nothing")
    with torch.cuda.device(device):
        target = _despite_the_cache(lambda: triton.runtime.driver.active.get_current_target())
    if target.backend == "cuda" and target.arch < 70:
        raise RuntimeError("Triton needs compute capability 7.0 or newer")
    return target


def check(device: torch.device) -> None:
    target_of(device)


def capability_of(device: torch.device) -> int:
    """NVIDIA's compute capability, or 0 for another maker's GPU."""
    target = target_of(device)
    return int(target.arch) if target.backend == "cuda" else 0


def converts_to(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the GPU has an instruction that rounds to that FP8 format."""
    architecture = target_of(device).arch
    if dtype == torch.float8_e4m3fnuz:
        return bool(architecture == "gfx942")
    return architecture == "gfx950" or capability_of(device) >= 89


def _map(function: Callable[[Any], Any], argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(_map(function, item) for item in argument)
    return function(argument)


def leaves(argument: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(argument, tuple):
        for index, item in enumerate(argument):
            yield from leaves(item, (*path, index))
    else:
        yield path, argument


@functools.cache
def _store_tritons_key() -> None:
    """Every new process would hash Triton's 500 MB, which takes longer than all else in its start.

    The hash stays the same, and is made again if any of Triton's files has changed.
    """
    if compute := getattr(triton.runtime.cache, "triton_key", None):
        files = sorted(
            f for kind in ("*.py", "*.so") for f in Path(triton.__file__).parent.rglob(kind)
        )
        stamps = [(path, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
        key = cache.load_or_make(stamps, lambda: compute().encode()).decode()
        triton.runtime.cache.triton_key = lambda: key


def compile_kernel(arguments: Arguments, build: Build, target: GPUTarget) -> CompiledKernel:
    """This needs no GPU."""
    _store_tritons_key()
    types = _map(lambda leaf: leaf.type if isinstance(leaf, Dynamic) else "constexpr", arguments)
    constants, hints = {}, {}
    for path, leaf in leaves(arguments):
        if isinstance(leaf, Constant):
            constants[path] = leaf.value
        elif leaf.divisor > 1:
            hints[path] = [["tt.divisibility", leaf.divisor]]
    source = ASTSource(build.kernel, dict(zip(build.kernel.arg_names, types)), constants, hints)
    options = {"num_warps": build.threads // target.warp_size, "enable_fp_fusion": True}
    # Or libdevice would take a subnormal input for zero, and its logarithm for −∞.
    options |= {"enable_reflect_ftz": False} if target.backend == "cuda" else {}
    options |= {"num_stages": build.stages} if build.stages else {}
    options |= {"launch_pdl": True} if build.overlapped else {}
    kernel = triton.compile(source, target=target, options=options)
    mended, hazards = _PAIR_WITHOUT_WRAP.subn(r"\1 ", kernel.asm.get("llir", ""))
    if not hazards or target.backend != "cuda":
        return kernel
    with tempfile.NamedTemporaryFile("w", suffix=".llir") as file:
        file.write(mended)
        file.flush()
        return triton.compile(source, target=target, options=options | {"ir_override": file.name})


def _loaded_kernel(arguments: Arguments, build: Build, device: torch.device) -> CompiledKernel:
    """Cached for good, since Triton unloads a kernel that is freed. Threads that race get one."""

    def load() -> CompiledKernel:
        kernel = compile_kernel(arguments, build, target_of(device))
        with torch.cuda.device(device):
            kernel._init_handles()
        return kernel

    key = arguments, build, device
    return _kernels.get(key) or _kernels.setdefault(key, _despite_the_cache(load))


def _words(arguments: Arguments) -> list[int]:
    """The run-time arguments after the pointers. A float32 lies in the low half of its word."""
    declared = [
        int.from_bytes(ctypes.c_float(leaf.value), "little") if leaf.type == "fp32" else leaf.value
        for _, leaf in leaves(arguments[2:])
        if isinstance(leaf, Dynamic)
    ]
    return [*declared, *_HIDDEN_WORDS]


def raw_kernel(arguments: Arguments, build: Build, device: torch.device) -> RawKernel | None:
    """None if only Triton can launch it: on AMD, and where a profiler has instrumented it."""
    kernel = _loaded_kernel(arguments, build, device)
    metadata = kernel.metadata
    if not capability_of(device) or metadata.global_scratch_size or metadata.profile_scratch_size:
        return None
    address = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx, ctypes.c_void_p).value
    assert address
    return RawKernel(address, kernel.function, build.threads, metadata.shared, build.overlapped)


def launcher(
    arguments: Arguments, build: Build, grid: tuple[int, int, int], device: torch.device
) -> Launcher:
    kernel = _loaded_kernel(arguments, build, device)
    run, index = kernel.run, devices.indexed(device).index
    # The Nones are Triton's launch metadata and its two hooks.
    handles = (kernel.function, kernel.packed_metadata, None, None, None)
    fixed = _map(lambda leaf: leaf.value, arguments[2:])
    current_device, current_stream = devices.launch_queries()

    def launch(sources: tuple[int, ...], targets: tuple[int, ...]) -> None:
        if current_device() == index:
            run(*grid, current_stream(index), *handles, sources, targets, *fixed)
        else:
            with torch.cuda.device(index):
                launch(sources, targets)

    return launch


def step(
    arguments: Arguments,
    build: Build,
    grid: Grid,
    device: torch.device,
    sources: Sequence[Place],
    targets: Sequence[Place],
) -> Step:
    def native() -> NativeLaunch | None:
        kernel = raw_kernel(arguments, build, device)
        return kernel and NativeLaunch(kernel, _words(arguments), grid)

    def resized(resize: Resize) -> Launcher:
        def leaf_at(leaf: Constant | Dynamic) -> Constant | Dynamic:
            grows = isinstance(leaf.value, Growing)
            return replace(leaf, value=resize(leaf.value)) if grows else leaf

        return launcher(_map(leaf_at, arguments), build, Grid(*map(resize, grid)).programs, device)

    sizes = [*grid, *(leaf.value for _, leaf in leaves(arguments))]
    grows = any(isinstance(size, Growing) for size in sizes)
    first = launcher(arguments, build, grid.programs, device)
    return Step(first, sources, targets, native, resized if grows else None)
