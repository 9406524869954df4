"""Finds a declared kernel in the cache, or has it compiled, and launches it through TVM FFI.

Importing the DSL takes seconds, so neither this nor any declaration does. Only compiling needs it.
"""

import contextlib
import ctypes
import functools
import importlib.util
import tempfile
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from fused_act.backends import devices
from fused_act.backends.cpp import toolchain
from fused_act.backends.cute import ffi
from fused_act.backends.launches import Launcher, NativeLaunch, Place, Resize, Step
from fused_act.backends.problems import PointwiseProblem
from fused_act.formula import cache
from fused_act.formula.isolation import in_clean_state
from fused_act.formula.lowering import Target
from fused_act.formula.variants import Math

_SYMBOL = "fused_act_launch"
_kernels: dict[tuple[Any, ...], int] = {}
_functions: list[object] = []  # that the DSL has loaded. They own their handles.


class Declaration(Hashable, Protocol):
    """A frozen dataclass of all that is compiled in. Its repr is its key on disk."""

    # A "module:Class" in this package, which is made from the declaration. Its method ``launch`` is
    # the host's code, and takes tuples of addresses, integers and scalars, and a stream.
    code: ClassVar[str]


@dataclass(frozen=True)
class Arithmetic:
    math: Math
    target: Target

    def __repr__(self) -> str:
        """Part of a kernel's key on disk, so it spells the formula out."""
        steps = [tuple(step) for step in self.math.steps.steps], list(self.math.steps.results)
        parameters = len(self.math.variant.tensor_names), len(self.math.variant.scalar_names)
        return repr((self.math.name, steps, parameters, self.math.output_mask, self.target))

    @functools.cached_property
    def graph(self) -> torch.fx.Graph:
        return self.math.lowered(self.target)


class Counts(NamedTuple):
    addresses: int
    integers: int
    scalars: int


def arithmetic_of(problem: PointwiseProblem) -> Arithmetic:
    return Arithmetic(problem.math, problem.target(devices.capability_of(problem.device)))


@functools.cache
def _installation() -> str:
    """Tells installations of the DSL apart, and the builds of one, which it picks by the driver."""
    specs, driver = map(importlib.util.find_spec, ("cutlass", "tvm_ffi")), ctypes.c_int()
    dsl, tvm = (Path(str(spec and spec.origin)) for spec in specs)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    builds = sorted(dsl.parent.glob("_mlir/_mlir_libs/*.so")), driver.value // 1000
    # The DSL's version is in that file. TVM FFI's does not matter, since its interface is stable.
    return cache.digest(cache.source_digest(), dsl.read_bytes(), builds, tvm)


def _loaded_kernel(*key: Any) -> int:
    """The handle of its host code, which stays loaded for good. Threads that race get one."""
    # The DSL's state is global, so compilations take turns. It also keeps its callers' frames.
    return _kernels.get(key) or _kernels.setdefault(key, in_clean_state(lambda: _load(*key)))


def _load(kernel: Declaration, counts: Counts, capability: int) -> int:
    """The DSL gives an object file. Linked into a library, that loads without the DSL."""
    key = cache.digest(_installation(), kernel, counts, capability)
    runtime = functools.partial(importlib.import_module, "cutlass.runtime")

    def object_in(directory: Path) -> str:
        compilation, path = importlib.import_module(f"{__package__}.compilation"), directory / "k.o"

        def build() -> bytes:
            compilation.compile_kernel(kernel, counts, capability).export_to_c(str(path), _SYMBOL)
            return path.read_bytes()

        path.write_bytes(cache.load_or_make(key, build))
        return str(path)

    def inputs(directory: Path) -> list[str]:
        libraries = runtime().find_runtime_libraries(enable_tvm_ffi=True)
        paths = (f"-Wl,-rpath,{Path(library).parent}" for library in libraries)
        return [object_in(directory), *libraries, *paths]

    with contextlib.suppress(OSError):
        name = f"__tvm_ffi_{_SYMBOL}"
        return ffi.function_at(toolchain.function_address(f"// {key}", name, inputs))
    # Without a linker, only the DSL can load it.
    with tempfile.TemporaryDirectory() as directory:
        module = runtime().load_module(object_in(Path(directory)), enable_tvm_ffi=True)
    _functions.append(function := module[_SYMBOL])
    return int(function.__chandle__())


def _function(
    kernel: Declaration, addresses: int, integers: int, scalars: int, device: torch.device
) -> int:
    """It takes one more scalar, since the DSL takes no empty tuple."""
    counts = Counts(addresses, integers, scalars + 1)
    return _loaded_kernel(kernel, counts, devices.capability_of(device))


def launcher(
    kernel: Declaration,
    addresses: int,
    integers: Sequence[int],
    scalars: Sequence[float],
    device: torch.device,
) -> Launcher:
    function = _function(kernel, addresses, len(integers), len(scalars), device)
    run, index = ffi.caller(function, integers, (*scalars, 0.0)), devices.indexed(device).index
    current_device, current_stream = devices.launch_queries()

    def launch(sources: tuple[int, ...], targets: tuple[int, ...]) -> None:
        if current_device() == index:
            run(sources + targets, current_stream(index))
        else:
            with torch.cuda.device(index):
                launch(sources, targets)

    return launch


def step(
    kernel: Declaration,
    places: Sequence[Place],
    integers: Sequence[int],
    scalars: Sequence[float],
    device: torch.device,
) -> Step:
    def resized(resize: Resize) -> Launcher:
        return launcher(kernel, len(places), [*map(resize, integers)], scalars, device)

    def native() -> NativeLaunch | None:
        function = _function(kernel, len(places), len(integers), len(scalars), device)
        return NativeLaunch(ffi.kernel_of(function, (*scalars, 0.0)), integers)

    return Step(resized(int), places, (), native, resized)


@dataclass(frozen=True)
class _Probe:
    code: ClassVar[str] = "compilation:EmptyKernel"


def check(device: torch.device) -> None:
    """Launches an empty kernel, which finds an old driver or parts of the DSL that do not match.

    It must come first: once a launch has failed to load, the DSL's next one never returns.
    """
    launcher(_Probe(), 1, [0], [], device)((0,), ())
