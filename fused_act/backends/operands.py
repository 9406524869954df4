"""A tensor without its memory: a strided view of a buffer that has only a name as yet."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

VECTOR_BYTES = 16


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Operand(NamedTuple):
    """Only its first size may follow the token count, so its strides and offset never do."""

    name: str  # of the buffer
    offset: int  # in bytes
    strides: tuple[int, ...]
    aligned: bool
    dtype: torch.dtype
    shape: tuple[int, ...] = ()

    @classmethod
    def like(cls, name: str, tensor: torch.Tensor) -> "Operand":
        return cls(name, 0, tensor.stride(), is_aligned(tensor), tensor.dtype, tuple(tensor.shape))

    @classmethod
    def dense(cls, name: str, shape: Sequence[int], dtype: torch.dtype) -> "Operand":
        return cls(name, 0, dense_strides(shape), True, dtype, tuple(shape))

    @property
    def place(self) -> tuple[str, int]:
        return self.name, self.offset

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape))
        return all(size == 1 or stride == dense for size, stride, dense in pairs)

    @property
    def mT(self) -> "Operand":
        return self.moved(-1, -2)

    def moved(self, source: int, target: int) -> "Operand":
        """As ``Tensor.movedim``."""
        order = list(range(len(self.shape)))
        order.insert(target % len(order), order.pop(source))
        shape, strides = (tuple(each[dim] for dim in order) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def view(self, *shape: int) -> "Operand":
        assert self.is_contiguous
        return self._replace(shape=shape, strides=dense_strides(shape))

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Operand":
        shape, strides = list(self.shape), list(self.strides)
        skipped = start * strides[dim] * self.dtype.itemsize
        shape[dim], strides[dim] = length, step * strides[dim]
        aligned = self.aligned and not skipped % VECTOR_BYTES
        offset = self.offset + skipped
        return Operand(self.name, offset, tuple(strides), aligned, self.dtype, tuple(shape))

    def halves(self, dim: int, layout: str) -> tuple["Operand", "Operand"]:
        """Gate and up."""
        width = self.shape[dim] // 2
        if layout == "interleaved":
            return self.narrow(dim, 0, width, 2), self.narrow(dim, 1, width, 2)
        first, second = self.narrow(dim, 0, width), self.narrow(dim, width, width)
        return (first, second) if layout == "gate_up" else (second, first)

    def as_vector(self, length: int) -> "Operand":
        """For one number or ``length`` of them, whatever dimensions of size 1 surround those."""
        strides = [stride for size, stride in zip(self.shape, self.strides) if size != 1]
        return self._replace(shape=(length,), strides=(strides[0] if strides else 0,))

    def as_stack(self) -> "Operand":
        """A matrix becomes a stack of one."""
        if len(self.shape) == 3:
            return self
        return self._replace(shape=(1, *self.shape), strides=(0, *self.strides))

    def on_meta(self) -> torch.Tensor:
        """A tensor with this layout and alignment."""
        span = sum(size * stride for size, stride in zip(self.shape, self.strides))
        memory = torch.empty(span + 2, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, int(not self.aligned))
