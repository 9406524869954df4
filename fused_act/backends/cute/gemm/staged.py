"""The epilogue's (M, N) matrices, whose chunks pass through a warp's own shared memory and TMA.

So no warp ever waits for another. (Loads and stores from registers leave room for one more stage,
but were 2 to 8% slower at K = 1024.)
"""

import itertools
from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute

from fused_act.backends.cute.arithmetic import Lanes
from fused_act.backends.cute.gemm import fragments, groups, tma
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.kinds import Chunk, Chunking, OperandKind

# One slot was 17% slower. Four, or a prefetch into L2, gained nothing.
_LOAD_SLOTS = 2


class _StagedMatrices(OperandKind):
    """Its staging area is a ring of slots, each with a buffer for every matrix."""

    stores: bool

    def __init__(self, chunks: Chunking, operands: list[KernelOperand]) -> None:
        super().__init__(chunks, operands)
        self._slots = chunks.store_slots if self.stores else _LOAD_SLOTS
        self._slot_bytes = sum(self._box(matrix).bytes for matrix in operands)
        self.staging_bytes = self._slots * self._slot_bytes

    def _box(self, matrix: KernelOperand) -> tma.Box:
        return tma.Box(matrix.dtype, self.chunks.box.rows, matrix.parts * self.chunks.box.columns)

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        return self._box(operand).tensor_map(arguments.matrix(operand, m, n), store=self.stores)

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        return groups.part_of_map(operand.grouping, tensor, group)

    def _position(self, chunk: Any) -> Any:
        return Uint32(self.tile.earlier_tiles * self.chunks.count + chunk)

    def _buffers(self, slot: Any) -> list[tuple[tma.Box, Any]]:
        """Each matrix's box and address."""
        boxes, first = (
            [*map(self._box, self.operands)],
            self.staging_offset + slot * self._slot_bytes,
        )
        offsets = itertools.accumulate((box.bytes for box in boxes), initial=first)
        return [(box, self.tile.staging + offset) for box, offset in zip(boxes, offsets)]


class LoadedMatrices(_StagedMatrices):
    """What the forward saved for this backward."""

    stores, barriers = False, _LOAD_SLOTS

    @cute.jit
    def prefetch(self) -> None:
        # Unrolled, this makes ptxas give up uniform registers in the mainloop.
        for chunk in cutlass.range(_LOAD_SLOTS, unroll=1):
            self._request(chunk)

    def load(self, chunk: Chunk) -> list[Lanes]:
        buffers, barrier, phase = self._slot(chunk.number)
        cute.arch.mbarrier_wait(barrier, phase)
        parts = [
            (words, matrix.dtype)
            for matrix, (box, address) in zip(self.operands, buffers)
            for words in fragments.read(box, address, matrix.parts)
        ]
        self._refill(chunk.number + _LOAD_SLOTS)
        return [fragments.unpacked(*part) for part in parts]

    def _slot(self, chunk: Any) -> tuple[list[tuple[tma.Box, Any]], Any, Any]:
        """The buffers that receive a chunk, their barrier and its phase."""
        position = self._position(chunk)
        slot, phase = Int32(position % _LOAD_SLOTS), position // _LOAD_SLOTS % 2
        return self._buffers(slot), tma.barrier_at(self.tile.barriers, slot), phase

    def _request(self, chunk: Any) -> None:
        buffers, barrier, _ = self._slot(chunk)
        tma.expect(barrier, self._slot_bytes)
        for tensor_map, (box, address) in zip(self.tensors, buffers):
            box.load(tensor_map, self.tile.box_index(chunk), address, barrier)

    @cute.jit
    def _refill(self, chunk: Any) -> None:
        if chunk < self.chunks.count:
            tma.fence()
            self._request(chunk)


class StoredMatrices(_StagedMatrices):
    """The results of the math. A matrix that names none takes rounded accumulators."""

    stores = True

    def take(self, chunk: Chunk, results: list[Lanes]) -> None:
        accumulators, slots = iter(chunk.words), self._slots
        parts = [
            [fragments.packed(results[i], matrix.dtype) for i in matrix.results]
            or list(itertools.islice(accumulators, matrix.parts))
            for matrix in self.operands
        ]
        buffers = self._buffers(Int32(self._position(chunk.number) % slots) if slots > 1 else 0)
        # The slot's last chunk has had the time of this one's arithmetic to leave.
        tma.wait_for_stores(but=slots - 1)
        cute.arch.sync_warp()
        for words, (box, address) in zip(parts, buffers):
            fragments.write(box, address, words)
        tma.fence()
        for tensor_map, (box, address) in zip(self.tensors, buffers):
            box.store(tensor_map, self.tile.box_index(chunk.number), address)
        cute.arch.cp_async_bulk_commit_group()
