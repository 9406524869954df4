"""Compiles a kernel without a GPU, caches it on disk, and launches it through TVM FFI."""

import ctypes
import functools
import tempfile
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cutlass
import torch
import tvm_ffi
from cuda.bindings.driver import CUstream
from cutlass import cute

from fused_act.backends import devices
from fused_act.backends.cute.arithmetic import Arithmetic
from fused_act.backends.launches import Launcher, NativeLaunch, Place, Resize, Step
from fused_act.backends.problems import PointwiseProblem
from fused_act.formula import cache
from fused_act.formula.isolation import in_clean_state

DTYPES = {
    torch.int32: cutlass.Int32,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: cutlass.Float32,
    torch.float64: cutlass.Float64,
}
_SYMBOL = "fused_act_launch"
_kernels: dict[tuple[Any, ...], Any] = {}


class DslKernel(Hashable, Protocol):
    """A frozen dataclass of all that is compiled in. Its repr is its key on disk."""

    def launch(self, addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        """The host's code, traced once. Takes tuples of Int64, Int64 and Float32."""


class Counts(NamedTuple):
    addresses: int
    integers: int
    scalars: int


class FfiKernel(NamedTuple):
    """What the registry needs to call a kernel's host code through TVM FFI's C interface."""

    call: int  # the address of TVMFFIFunctionCall
    release: int  # and that of TVMFFIObjectDecRef
    make_array: int  # the handles of two functions, which stay loaded for good
    function: int
    scalars: Sequence[float]


def arithmetic_of(problem: PointwiseProblem) -> Arithmetic:
    return Arithmetic(problem.math, problem.target(devices.capability_of(problem.device)))


def pointer(address: Any, dtype: torch.dtype, alignment: int) -> Any:
    return cute.make_ptr(DTYPES[dtype], address, cutlass.AddressSpace.gmem, assumed_align=alignment)


def name_in_profiles(function: Any, name: str) -> None:
    function.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)


def compile_kernel(kernel: DslKernel, counts: Counts, capability: int, options: str = "") -> Any:
    @cute.jit
    def launch(addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        kernel.launch(addresses, integers, scalars, stream)

    def run() -> Any:
        architecture = f"sm_{capability}{'a' * (capability >= 90)}"
        kinds = cutlass.Int64, cutlass.Int64, cutlass.Float32
        return cute.compile(
            launch,
            *(tuple(kind(0) for _ in range(count)) for kind, count in zip(kinds, counts)),
            cute.runtime.make_fake_stream(),
            options=f"--enable-tvm-ffi --gpu-arch {architecture} {options}",
        )

    # The DSL's state is global, so compilations take turns.
    return in_clean_state(run)


def _loaded_kernel(*key: Any) -> Any:
    """Cached for good, since the registry holds only its handle. Threads that race get one."""
    return _kernels.get(key) or _kernels.setdefault(key, _load(*key))


def _load(kernel: DslKernel, counts: Counts, capability: int) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.o")

        def build() -> bytes:
            compile_kernel(kernel, counts, capability).export_to_c(str(path), _SYMBOL)
            return path.read_bytes()

        versions = cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__
        key = versions, kernel, counts, capability
        path.write_bytes(cache.load_or_make(key, lambda: in_clean_state(build)))
        return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


def _function(
    kernel: DslKernel, addresses: int, integers: int, scalars: Sequence[float], device: torch.device
) -> tuple[Any, tuple[float, ...]]:
    """Also returns the scalars to give it, since the DSL takes no empty tuple."""
    counts = Counts(addresses, integers, len(scalars) + 1)
    return _loaded_kernel(kernel, counts, devices.capability_of(device)), (*scalars, 0.0)


def launcher(
    kernel: DslKernel,
    address_count: int,
    integers: Sequence[int],
    scalars: Sequence[float],
    device: torch.device,
) -> Launcher:
    function, scalars = _function(kernel, address_count, len(integers), scalars, device)
    fixed = tvm_ffi.convert(tuple(map(int, integers))), tvm_ffi.convert(scalars)
    index = devices.indexed(device).index
    current_device, current_stream = devices.launch_queries()

    def launch(sources: tuple[int, ...], targets: tuple[int, ...]) -> None:
        if current_device() == index:
            function(sources + targets, *fixed, CUstream(current_stream(index)))
        else:
            with torch.cuda.device(index):
                launch(sources, targets)

    return launch


def ffi_kernel(function: Any, scalars: Sequence[float]) -> FfiKernel:
    library = tvm_ffi.LIB
    call, release = (
        ctypes.cast(each, ctypes.c_void_p).value or 0
        for each in (library.TVMFFIFunctionCall, library.TVMFFIObjectDecRef)
    )
    make_array = tvm_ffi.get_global_func("ffi.Array")
    return FfiKernel(call, release, make_array.__chandle__(), function.__chandle__(), scalars)


def native_launch(
    kernel: DslKernel,
    address_count: int,
    integers: Sequence[int],
    scalars: Sequence[float],
    device: torch.device,
) -> NativeLaunch:
    loaded = _function(kernel, address_count, len(integers), scalars, device)
    return NativeLaunch(ffi_kernel(*loaded), integers)


def step(
    kernel: DslKernel,
    places: Sequence[Place],
    integers: Sequence[int],
    scalars: Sequence[float],
    device: torch.device,
) -> Step:
    def resized(resize: Resize) -> Launcher:
        return launcher(kernel, len(places), [*map(resize, integers)], scalars, device)

    native = functools.partial(native_launch, kernel, len(places), integers, scalars, device)
    return Step(resized(int), places, (), native, resized)


@dataclass(frozen=True)
class _Probe:
    def launch(self, addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        name_in_profiles(_Probe._kernel, "fused_act_probe")
        self._kernel().launch(grid=[1], block=[1], stream=stream)

    @cute.kernel
    def _kernel(self) -> None:
        pass


def check(device: torch.device) -> None:
    """Launches an empty kernel, which finds an old driver or parts of the DSL that do not match.

    It must come first: once a launch has failed to load, the DSL's next one never returns.
    """
    launcher(_Probe(), 1, [0], [], device)((0,), ())
