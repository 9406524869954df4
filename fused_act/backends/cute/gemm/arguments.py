"""The GEMM's operands and sizes, which the compiled code finds by name."""

from typing import Any, NamedTuple

import torch
from cutlass import Int32, cute

from fused_act.backends.cute import dsl
from fused_act.backends.cute.gemm import groups
from fused_act.backends.problems import VECTOR


class KernelOperand(NamedTuple):
    """What is compiled in of a tensor. Its address and its larger stride come with each launch."""

    name: str
    dtype: torch.dtype
    transposed: bool = False  # an A or B that is not K-major
    parts: int = 1  # 2 for an (M, 2N) matrix in which gate and up are interleaved
    scalar: bool = False  # a vector with the same value in every column
    grouping: groups.Grouping | None = None
    gathered: bool = False  # its sorted rows are looked up by their tokens

    def part_of(self, tensor_map: Any, group: Any) -> Any:
        atom, coordinates = tensor_map
        return atom, groups.part_of(self.grouping, coordinates, group)


class GemmShape(NamedTuple):
    m: Any
    n: Any
    k: tuple[Any, ...]  # of each segment
    band: Any  # of the scheduler


class NamedArguments(NamedTuple):
    """A launch's values, as the host's code sees them while it is traced."""

    addresses: dict[str, Any]
    integers: dict[str, Any]  # the sizes, and each operand's stride under the operand's name

    def _stacked(self, operand: KernelOperand, shape: Any, strides: Any, divisor: int) -> Any:
        if operand.grouping == "stacked":
            shape += (Int32(self.integers["groups"]),)
            strides += (cute.assume(self.integers[f"{operand.name}_stack"], divisor),)
        return cute.make_layout(shape, stride=strides)

    def matrix(self, operand: KernelOperand, rows: Any, columns: Any) -> Any:
        stride, columns = cute.assume(self.integers[operand.name], VECTOR), operand.parts * columns
        if operand.grouping in ("rows", "columns"):
            width = columns if operand.grouping == "rows" else rows
            layout = groups.windowed(operand.grouping, width, stride)
        else:
            strides = (1, stride) if operand.transposed else (stride, 1)
            layout = self._stacked(operand, (rows, columns), strides, VECTOR)
        pointer = dsl.pointer(self.addresses[operand.name], operand.dtype, 16)
        return cute.make_tensor(pointer, layout)

    def partials(self, operand: KernelOperand, rows: Any, columns: Any, stride: Any) -> Any:
        pointer = dsl.pointer(self.addresses[operand.name], operand.dtype, operand.dtype.itemsize)
        layout = cute.make_layout((rows, columns), stride=(stride, operand.parts))
        return cute.make_tensor(pointer, layout)

    def vector(self, operand: KernelOperand, size: Any) -> Any:
        pointer = dsl.pointer(self.addresses[operand.name], operand.dtype, operand.dtype.itemsize)
        layout = self._stacked(operand, (size,), (self.integers[operand.name],), 1)
        return cute.make_tensor(pointer, layout)

    def indices(self, name: str) -> Any:
        """The pointer to a field of the routing."""
        return dsl.pointer(self.addresses[name], torch.int32, 16)
