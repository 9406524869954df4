"""The elementwise kernel: every op, forward and backward, in every layout."""

from collections.abc import Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fused_act.backends.cute import compilation
from fused_act.backends.cute.arithmetic import Lanes, evaluate, rounded
from fused_act.backends.cute.elementwise import VECTOR_BYTES, Access, Elementwise


class ElementwiseKernel(Elementwise):
    def __init__(self, declared: Elementwise) -> None:
        super().__init__(**vars(declared))

    def launch(self, addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        compilation.name_in_profiles(ElementwiseKernel._kernel, f"{self.arithmetic.math.name}_cute")
        grid = [Int32(size) for size in integers[:3]]
        self._kernel(addresses, integers[3:], scalars).launch(
            grid=grid, block=[self.threads], stream=stream
        )

    @cute.kernel
    def _kernel(self, addresses: Any, integers: Any, scalars: Any) -> None:
        self._map_tile(addresses, iter(integers), scalars)

    def _map_tile(self, addresses: Any, integers: Iterator[Any], scalars: Any) -> None:
        width, *row_sizes = _take(integers, 1 + self.row_dimensions)
        positions = self._positions(row_sizes, width)
        # For each tensor, and each of the thread's vectors: its parts in memory, and if it exists.
        places = []
        for address, access in zip(addresses, self.inputs + self.outputs):
            starts, strides = _take(integers, access.parts), _take(integers, len(row_sizes) + 1)
            places.append(
                [(self._vectors(address, access, starts, strides, i), ok) for i, ok in positions]
            )
        operands = [lanes for place in places[: len(self.inputs)] for lanes in self._load(place)]
        results = iter(evaluate(self.arithmetic, operands, scalars))
        for place, access in zip(places[len(self.inputs) :], self.outputs):
            self._store(place, _take(results, access.parts))

    def _positions(self, row_sizes: list[Any], width: Any) -> list[tuple[list[Any], Any]]:
        """Each of this thread's vectors: its index along every dimension, and whether it exists."""
        column_tile, *row_tile = map(Int64, cute.arch.block_idx())
        first_row = (row_tile[1] * Int64(cute.arch.grid_dim()[1]) + row_tile[0]) * self.rows
        thread = cutlass.Uint32(cute.arch.thread_idx()[0])
        positions = []
        for start in range(0, self.rows * self.columns, self.threads * self.vector):
            element = start + thread * self.vector
            row = first_row + Int64(element // self.columns)
            index = [column_tile * self.columns + Int64(element % self.columns)]
            exists = index[0] < width
            for size in reversed(row_sizes[1:]):
                index, row = [row % size, *index], row // size
            if row_sizes:
                index, exists = [row, *index], exists & (row < row_sizes[0])
            positions.append((index, exists))
        return positions

    def _vectors(
        self, address: Any, access: Access, starts: list[Any], strides: list[Any], index: list[Any]
    ) -> list[Any]:
        """A tensor for each part, or a single one that holds both if they are interleaved."""
        step = strides[-1] if access.column_stride is None else access.column_stride
        offset = sum(i * stride for i, stride in zip(index, [*strides[:-1], step]))
        length, size = self.vector, access.dtype.itemsize
        if self.interleaved and access.parts == 2:
            starts, length, step = [0], 2 * length, 1
        dense = isinstance(step, int) and step == 1
        alignment = min(VECTOR_BYTES, length * size) if dense else size
        pointers = [
            compilation.pointer(address + (offset + start) * size, access.dtype, alignment)
            for start in starts
        ]
        return [cute.make_tensor(p, cute.make_layout(length, stride=step)) for p in pointers]

    def _load(self, place: list[tuple[list[Any], Any]]) -> list[Lanes]:
        parts: list[Lanes] = [[] for _ in place[0][0]]
        for vectors, exists in place:
            for lanes, vector in zip(parts, vectors):
                registers = cute.make_rmem_tensor(vector.shape, vector.element_type)
                _copy_if(exists, vector, registers)
                lanes += [registers[i].to(Float32) for i in range(cute.size(vector))]
        if cute.size(vector) > self.vector:
            return [parts[0][0::2], parts[0][1::2]]
        return parts

    def _store(self, place: list[tuple[list[Any], Any]], parts: Sequence[Lanes]) -> None:
        if len(parts) > len(place[0][0]):
            parts = [[lane for pair in zip(*parts) for lane in pair]]
        sources = [iter(lanes) for lanes in parts]
        for vectors, exists in place:
            for source, vector in zip(sources, vectors):
                values = _take(source, cute.size(vector))
                _copy_if(exists, rounded(values, vector.element_type), vector)


@cute.jit
def _copy_if(condition: Any, source: Any, target: Any) -> None:
    if condition:
        cute.autovec_copy(source, target)


def _take(items: Iterator[Any], count: int) -> list[Any]:
    return [next(items) for _ in range(count)]
