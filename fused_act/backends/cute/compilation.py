"""Compiles a declared kernel with the DSL, which needs no GPU."""

import pkgutil
from typing import Any

import cutlass
import torch
from cutlass import cute

from fused_act.backends.cute.dsl import Counts, Declaration

DTYPES = {
    torch.int32: cutlass.Int32,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: cutlass.Float32,
    torch.float64: cutlass.Float64,
}


def pointer(address: Any, dtype: torch.dtype, alignment: int) -> Any:
    return cute.make_ptr(DTYPES[dtype], address, cutlass.AddressSpace.gmem, assumed_align=alignment)


def name_in_profiles(function: Any, name: str) -> None:
    function.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)


def compile_kernel(
    declared: Declaration, counts: Counts, capability: int, options: str = ""
) -> Any:
    """The DSL's state is global, so compilations must take turns."""
    kernel = pkgutil.resolve_name(f"{__package__}.{declared.code}")(declared)

    @cute.jit
    def launch(addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        kernel.launch(addresses, integers, scalars, stream)

    kinds = cutlass.Int64, cutlass.Int64, cutlass.Float32
    return cute.compile(
        launch,
        *(tuple(kind(0) for _ in range(count)) for kind, count in zip(kinds, counts)),
        cute.runtime.make_fake_stream(),
        options=f"--enable-tvm-ffi --gpu-arch sm_{capability}{'a' * (capability >= 90)} {options}",
    )


class EmptyKernel:
    def __init__(self, declared: Declaration) -> None:
        name_in_profiles(EmptyKernel._kernel, "fused_act_probe")

    def launch(self, addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        self._kernel().launch(grid=[1], block=[1], stream=stream)

    @cute.kernel
    def _kernel(self) -> None:
        pass
