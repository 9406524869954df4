"""The GEMM's operands and sizes, which the compiled code finds by name."""

from typing import Any, NamedTuple

import torch
from cutlass import Int32, cute

from fused_act.backends.cute import compilation
from fused_act.backends.cute.gemm import groups
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.operands import VECTOR_BYTES
from fused_act.backends.problems import VECTOR


class GemmShape(NamedTuple):
    m: Any
    n: Any
    k: tuple[Any, ...]  # of each segment, in units of 16 bits
    raster_group: Any  # of the scheduler


class NamedArguments(NamedTuple):
    """A launch's values, as the host's code sees them while it is traced."""

    addresses: dict[str, Any]
    integers: dict[str, Any]  # the sizes, and each operand's stride under the operand's name

    def _pointer(self, operand: KernelOperand, alignment: int = 0) -> Any:
        address, dtype = self.addresses[operand.name], operand.dtype
        return compilation.pointer(address, dtype, alignment or dtype.itemsize)

    def _stacked(self, operand: KernelOperand, shape: Any, strides: Any, divisor: int) -> Any:
        if operand.grouping == "stacked":
            shape += (Int32(self.integers["groups"]),)
            strides += (cute.assume(self.integers[f"{operand.name}_stack"], divisor),)
        return cute.make_layout(shape, stride=strides)

    def matrix(self, operand: KernelOperand, rows: Any, columns: Any) -> Any:
        vector = max(VECTOR, VECTOR_BYTES // operand.dtype.itemsize)
        stride, columns = cute.assume(self.integers[operand.name], vector), operand.parts * columns
        if operand.grouping in ("rows", "columns"):
            width = columns if operand.grouping == "rows" else rows
            layout = groups.windowed(operand.grouping, width, stride, vector)
        else:
            strides = (1, stride) if operand.transposed else (stride, 1)
            layout = self._stacked(operand, (rows, columns), strides, vector)
        return cute.make_tensor(self._pointer(operand, 16), layout)

    def partials(self, operand: KernelOperand, rows: Any, columns: Any, stride: Any) -> Any:
        layout = cute.make_layout((rows, columns), stride=(stride, operand.parts))
        return cute.make_tensor(self._pointer(operand), layout)

    def vector(self, operand: KernelOperand, size: Any) -> Any:
        layout = self._stacked(operand, (size,), (self.integers[operand.name],), 1)
        return cute.make_tensor(self._pointer(operand), layout)

    def scales(self, operand: KernelOperand) -> Any:
        """A matrix without a size, since its users clamp their indices."""
        strides = self.integers[operand.name], self.integers[f"{operand.name}_across"]
        layout = self._stacked(operand, (2**30, 2**30), strides, 1)
        return cute.make_tensor(self._pointer(operand), layout)

    def indices(self, name: str) -> Any:
        """The pointer to a field of the routing."""
        return compilation.pointer(self.addresses[name], torch.int32, 16)
