"""The GEMM's operands and sizes, which the compiled code finds by name."""

from typing import Any, NamedTuple

import torch
from cutlass import cute

from fused_act.backends.cute import dsl
from fused_act.backends.problems import VECTOR


class KernelOperand(NamedTuple):
    """What is compiled in of a tensor. Its address and its larger stride come with each launch."""

    name: str
    dtype: torch.dtype
    transposed: bool = False  # a B that is N-major, not K-major
    parts: int = 1  # 2 for an (M, 2N) matrix in which gate and up are interleaved
    scalar: bool = False  # a vector with the same value in every column


class GemmShape(NamedTuple):
    m: Any
    n: Any
    k: tuple[Any, ...]  # of each segment


class NamedArguments(NamedTuple):
    """A launch's values, as the host's code sees them while it is traced."""

    addresses: dict[str, Any]
    integers: dict[str, Any]  # the sizes, and each operand's stride under the operand's name

    def matrix(self, operand: KernelOperand, rows: Any, columns: Any) -> Any:
        stride = cute.assume(self.integers[operand.name], VECTOR)
        strides = (1, stride) if operand.transposed else (stride, 1)
        layout = cute.make_layout((rows, operand.parts * columns), stride=strides)
        pointer = dsl.pointer(self.addresses[operand.name], operand.dtype, 16)
        return cute.make_tensor(pointer, layout)

    def partials(self, operand: KernelOperand, rows: Any, columns: Any, stride: Any) -> Any:
        pointer = dsl.pointer(self.addresses[operand.name], operand.dtype, operand.dtype.itemsize)
        layout = cute.make_layout((rows, columns), stride=(stride, operand.parts))
        return cute.make_tensor(pointer, layout)

    def vector(self, operand: KernelOperand, size: Any) -> Any:
        pointer = dsl.pointer(self.addresses[operand.name], operand.dtype, operand.dtype.itemsize)
        return cute.make_tensor(pointer, cute.make_layout(size, stride=self.integers[operand.name]))
