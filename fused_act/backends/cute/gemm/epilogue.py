"""What becomes of the accumulators: the activation going forward, its derivative going backward.

Each warp works alone, on chunks of 16 × 32 values. They pass through the warp's own staging area in
shared memory, to and from TMA, so no warp ever waits for another. (Loads and stores from registers
leave room for one more stage, but were 2 to 8% slower at K = 1024.)
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Uint32, cute

from fused_act.backends.cute.arithmetic import Arithmetic, Lanes
from fused_act.backends.cute.gemm import fragments, tma
from fused_act.backends.cute.gemm.arguments import KernelOperand, NamedArguments
from fused_act.backends.cute.gemm.fragments import MMA_M, WARPS, Words

_CHUNK_COLUMNS = 32
_CHUNK_WORDS = _CHUNK_COLUMNS // 4
_CHUNK_BYTES = fragments.ROWS * _CHUNK_COLUMNS * tma.ELEMENT_BYTES
_LOAD_SLOTS = 2
_MAX_UNROLL = 3  # in chunks


Operands = tuple[KernelOperand, ...]


class EpilogueTensors(NamedTuple):
    """The run-time side of the epilogue's operands of the same names. Matrices are tensor maps."""

    loads: list[Any]
    stores: list[Any]
    parameters: list[Any]
    biases: list[Any]


@dataclass(frozen=True)
class Epilogue:
    """Declares what is loaded and stored around the math."""

    arithmetic: Arithmetic
    dtype: torch.dtype  # to which the accumulators are rounded
    tile_m: int
    tile_n: int  # of one accumulator
    loads: Operands  # (M, N): what the forward saved for this backward
    stores: Operands  # (M, N): any pre-activations or their gradients, and then any value
    parameters: Operands  # (N,): the activation's tensor parameters
    biases: Operands  # (N,): one for each accumulator, or none
    stores_preactivations: bool

    @property
    def load_slots(self) -> int:
        return _LOAD_SLOTS if self.loads else 0

    @property
    def staging_bytes(self) -> int:
        """A warp stages one chunk on its way out, and then those on their way in."""
        return _CHUNK_BYTES * (_parts(self.stores) + self.load_slots * _parts(self.loads))

    @property
    def chunks_in_row(self) -> int:
        return self.tile_n // _CHUNK_COLUMNS

    @property
    def chunks(self) -> int:
        return self.tile_m // MMA_M * self.chunks_in_row

    @property
    def unroll(self) -> int:
        return max(n for n in range(1, _MAX_UNROLL + 1) if self.chunks % n == 0)

    def bind(self, arguments: NamedArguments, m: Any, n: Any) -> EpilogueTensors:
        """Runs on the host."""
        return EpilogueTensors(
            [_box(o).tensor_map(arguments.matrix(o, m, n)) for o in self.loads],
            [_box(o).tensor_map(arguments.matrix(o, m, n), store=True) for o in self.stores],
            [arguments.vector(parameter, n) for parameter in self.parameters],
            [arguments.vector(bias, n) for bias in self.biases],
        )


@dataclass
class WarpTile:
    """One warp's part of one tile."""

    epilogue: Epilogue
    tensors: EpilogueTensors
    scalars: Any
    n: Any
    staging: Any  # addresses in shared memory
    barriers: Any
    warp: Any  # within its warpgroup
    index: tuple[Any, Any]  # of the tile
    earlier_tiles: Any  # of this warp. They decide the phases of its barriers.

    def start(self) -> None:
        """Asks for each scalar parameter and the first chunks, which arrive during the mainloop."""
        pairs = zip(self.tensors.parameters, self.epilogue.parameters)
        self._held = [vector[0].to(Float32) if p.scalar else vector for vector, p in pairs]
        if self.epilogue.loads:
            self._request_first_chunks()

    @cute.jit
    def _request_first_chunks(self) -> None:
        # Unrolled, this makes ptxas give up uniform registers in the mainloop.
        for chunk in cutlass.range(_LOAD_SLOTS, unroll=1):
            self._request(chunk)

    @cute.jit
    def finish(self, accumulators: Any) -> None:
        self._add_biases(accumulators)
        # Rounding comes first on every path, and here it also frees half of the registers.
        queue = self._in_chunk_order(accumulators)
        # Registers cannot be indexed, so the queue moves up instead. That keeps the code of a long
        # formula within the instruction cache.
        for first in cutlass.range(0, self.epilogue.chunks, self.epilogue.unroll, unroll=1):
            self._work_off(queue, first)

    def _add_biases(self, accumulators: Any) -> None:
        """Of every 8 columns, a thread has two neighbours."""
        columns = self.epilogue.tile_n
        first = self.index[1] * columns + 2 * (cute.arch.lane_idx() % 4)
        for part, bias in enumerate(self.tensors.biases):
            for offset in (group + i for group in range(0, columns, 8) for i in range(2)):
                value = bias[cutlass.min(first + offset, self.n - 1)].to(Float32)
                own = accumulators[(offset % 2, None, (part * columns + offset) // 8), None, 0]
                own.store(own.load() + value)

    def _in_chunk_order(self, accumulators: Any) -> Any:
        """Returns words by (position, part, chunk). Gate and up lie side by side in the tile."""
        chunks, in_row = self.epilogue.chunks, self.epilogue.chunks_in_row
        words = fragments.packed(fragments.items(accumulators), self.epilogue.dtype)
        parts = len(words) // (chunks * _CHUNK_WORDS)
        queue = cute.make_rmem_tensor((_CHUNK_WORDS, parts, chunks), Int32)
        order = itertools.product(
            range(0, chunks, in_row), range(parts), range(in_row), range(_CHUNK_WORDS)
        )
        for word, (first, part, chunk, position) in zip(words, order, strict=True):
            queue[position, part, first + chunk] = word
        return queue

    def _work_off(self, queue: Any, first: Any) -> None:
        epilogue, parts = self.epilogue, queue.shape[1]
        # All at once, since a load cannot move across the stores between the chunks.
        parameters = [self._parameter_lanes(first + i) for i in range(epilogue.unroll)]
        for i in range(epilogue.unroll):
            words = [fragments.items(queue[None, part, i]) for part in range(parts)]
            saved = self._receive(first + i)
            own = [fragments.unpacked(part, epilogue.dtype) for part in words]
            # In a backward the accumulator is the incoming gradient, which the math takes last.
            operands = saved + parameters[i] + own if saved else own + parameters[i]
            results = epilogue.arithmetic(operands, self.scalars)
            self._send(first + i, words if epilogue.stores_preactivations else [], results)
        done = epilogue.unroll * parts * _CHUNK_WORDS
        for i in range(done, cute.size(queue)):
            queue[i - done] = queue[i]

    def _parameter_lanes(self, chunk: Any) -> list[Lanes]:
        first = self._box_index(chunk)[1] * _CHUNK_COLUMNS
        return [
            [held] * (2 * _CHUNK_WORDS)
            if operand.scalar
            else fragments.by_column(held, first, _CHUNK_COLUMNS)
            for held, operand in zip(self._held, self.epilogue.parameters)
        ]

    def _box_index(self, chunk: Any) -> tuple[Any, Any]:
        (row, column), in_row = self.index, self.epilogue.chunks_in_row
        down, along = Int32(Uint32(chunk) // in_row), Int32(Uint32(chunk) % in_row)
        first_row = row * (self.epilogue.tile_m // fragments.ROWS) + self.warp
        return first_row + down * WARPS, column * in_row + along

    def _buffers(self, first: Any, matrices: Operands) -> list[tuple[tma.Box, Any]]:
        """Each matrix's box and address, from the staging area's ``first`` buffer on."""
        starts = itertools.accumulate((matrix.parts for matrix in matrices), initial=first)
        return [(_box(o), self.staging + i * _CHUNK_BYTES) for o, i in zip(matrices, starts)]

    def _load_slot(self, chunk: Any) -> tuple[list[tuple[tma.Box, Any]], Any, Any]:
        """The buffers that receive a chunk, their barrier and its phase."""
        epilogue = self.epilogue
        position = Uint32(self.earlier_tiles * epilogue.chunks + chunk)
        slot, phase = Int32(position % _LOAD_SLOTS), position // _LOAD_SLOTS % 2
        first = _parts(epilogue.stores) + slot * _parts(epilogue.loads)
        return self._buffers(first, epilogue.loads), tma.barrier_at(self.barriers, slot), phase

    def _request(self, chunk: Any) -> None:
        buffers, barrier, _ = self._load_slot(chunk)
        tma.expect(barrier, sum(box.bytes for box, _ in buffers))
        for tensor_map, (box, address) in zip(self.tensors.loads, buffers):
            box.load(tensor_map, self._box_index(chunk), address, barrier)

    @cute.jit
    def _refill(self, chunk: Any) -> None:
        if chunk < self.epilogue.chunks:
            tma.fence()
            self._request(chunk)

    def _receive(self, chunk: Any) -> list[Lanes]:
        if not self.epilogue.loads:
            return []
        buffers, barrier, phase = self._load_slot(chunk)
        cute.arch.mbarrier_wait(barrier, phase)
        parts = [
            (words, matrix.dtype)
            for matrix, (box, address) in zip(self.epilogue.loads, buffers)
            for words in fragments.read(box, address, matrix.parts)
        ]
        self._refill(chunk + _LOAD_SLOTS)
        return [fragments.unpacked(*part) for part in parts]

    def _send(self, chunk: Any, preactivations: list[Words], results: list[Lanes]) -> None:
        stores = self.epilogue.stores
        dtypes = [matrix.dtype for matrix in stores for _ in range(matrix.parts)]
        parts = iter([*preactivations, *map(fragments.packed, results, dtypes[-len(results) :])])
        buffers = self._buffers(0, stores)
        # The last chunk has had the time of this one's arithmetic to leave.
        tma.wait_for_stores()
        cute.arch.sync_warp()
        for matrix, (box, address) in zip(stores, buffers):
            fragments.write(box, address, list(itertools.islice(parts, matrix.parts)))
        tma.fence()
        for tensor_map, (box, address) in zip(self.tensors.stores, buffers):
            box.store(tensor_map, self._box_index(chunk), address)
        cute.arch.cp_async_bulk_commit_group()


def _box(matrix: KernelOperand) -> tma.Box:
    return tma.Box(matrix.dtype, fragments.ROWS, matrix.parts * _CHUNK_COLUMNS)


def _parts(matrices: Operands) -> int:
    return sum(matrix.parts for matrix in matrices)
