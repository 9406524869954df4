"""What becomes of the GEMM's sums: the activation going forward, its derivative going backward.

Each warp works alone, on chunks of 16 × 32 values. They pass through the warp's own staging area in
shared memory, to and from the copy engine, so no warp ever waits for another. (Loads and stores
from registers leave room for one more stage, but were 2 to 8% slower at a depth of 1024.)
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Uint32, cute

from fused_act.backends.cute import dsl, fragments, tma
from fused_act.backends.cute.arithmetic import Arithmetic, Lanes
from fused_act.backends.cute.fragments import Words

WARPS = 4  # of a warpgroup
MMA_ROWS = WARPS * fragments.ROWS
_CHUNK_COLUMNS = 32
_CHUNK_WORDS = _CHUNK_COLUMNS // 4
_LOAD_SLOTS = 2
_MAX_UNROLL = 3  # in chunks


class Parameter(NamedTuple):
    """A tensor parameter of the activation."""

    dtype: torch.dtype
    by_column: bool  # or a scalar


@dataclass(frozen=True)
class Epilogue:
    """Forward, it stores the pre-activation if asked, and then the value.

    Backward, it loads what the forward kept, and stores its gradient and, if asked, the value.
    """

    arithmetic: Arithmetic
    dtype: torch.dtype
    rows: int  # of a tile
    columns: int  # of a tile of the value
    # For each matrix, how many of gate and up it holds: two if they are interleaved.
    loads: tuple[int, ...]
    stores: tuple[int, ...]
    stores_sums: bool
    parameters: tuple[Parameter, ...]

    @property
    def load_slots(self) -> int:
        return _LOAD_SLOTS if self.loads else 0

    @property
    def staging_bytes(self) -> int:
        """A warp's: one chunk on its way out, then those on their way in."""
        return self.box(1).bytes * (sum(self.stores) + self.load_slots * sum(self.loads))

    @property
    def chunks_in_row(self) -> int:
        return self.columns // _CHUNK_COLUMNS

    @property
    def chunks(self) -> int:
        return self.rows // MMA_ROWS * self.chunks_in_row

    @property
    def unroll(self) -> int:
        return max(n for n in range(1, _MAX_UNROLL + 1) if self.chunks % n == 0)

    def box(self, parts: int) -> tma.Box:
        return tma.Box(dsl.DTYPES[self.dtype], fragments.ROWS, parts * _CHUNK_COLUMNS)

    def hold(self, vectors: Any) -> list[Any]:
        """Each parameter's vector, or a scalar's value, which arrives during the mainloop."""
        pairs = zip(vectors, self.parameters)
        return [vector if kind.by_column else vector[0].to(Float32) for vector, kind in pairs]

    def describe(self, next_matrix: Callable[[int], Any]) -> list[Any]:
        """On the host: the tensor maps of the loads and then of the stores."""
        return [
            self.box(parts).describe(next_matrix(parts), store=i >= len(self.loads))
            for i, parts in enumerate(self.loads + self.stores)
        ]


@dataclass
class WarpTile:
    """One warp's part of one tile."""

    epilogue: Epilogue
    maps: list[Any]
    parameters: list[Any]
    scalars: Any
    staging: Any  # addresses in shared memory
    barriers: Any
    warp: Any  # within its warpgroup
    index: tuple[Any, Any]  # of the tile
    earlier_tiles: Any  # of this warp. They decide the phases of its barriers.

    @cute.jit
    def start_loads(self) -> None:
        if cutlass.const_expr(self.epilogue.loads):
            # Unrolled, this makes ptxas give up uniform registers in the mainloop.
            for chunk in cutlass.range(_LOAD_SLOTS, unroll=1):
                self._request(chunk)

    @cute.jit
    def finish(self, sums: Any) -> None:
        # Rounding comes first on every path, and here it also frees half of the registers.
        queue = self._in_chunk_order(sums)
        # Registers cannot be indexed, so the queue moves up instead. That keeps the code of a long
        # formula within the instruction cache.
        for first in cutlass.range(0, self.epilogue.chunks, self.epilogue.unroll, unroll=1):
            self._work_off(queue, first)

    @property
    def _dtype(self) -> Any:
        return dsl.DTYPES[self.epilogue.dtype]

    def _in_chunk_order(self, sums: Any) -> Any:
        """Words by (position, part, chunk). Gate and up lie side by side in the accumulator."""
        chunks, in_row = self.epilogue.chunks, self.epilogue.chunks_in_row
        words = fragments.packed(fragments.items(sums), self._dtype)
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
        inputs = epilogue.arithmetic.math.variant.formula.arity
        for i in range(epilogue.unroll):
            sums = [fragments.items(queue[None, part, i]) for part in range(parts)]
            operands = [fragments.unpacked(w, self._dtype) for w in self._receive(first + i) + sums]
            operands[inputs:inputs] = parameters[i]
            results = epilogue.arithmetic(operands, self.scalars)
            outputs = [fragments.packed(lanes, self._dtype) for lanes in results]
            self._send(first + i, sums + outputs if epilogue.stores_sums else outputs)
        done = epilogue.unroll * parts * _CHUNK_WORDS
        for i in range(done, cute.size(queue)):
            queue[i - done] = queue[i]

    def _parameter_lanes(self, chunk: Any) -> list[Lanes]:
        first = self._box_index(chunk)[1] * _CHUNK_COLUMNS
        return [
            fragments.by_column(held, first, _CHUNK_COLUMNS)
            if kind.by_column
            else [held] * (2 * _CHUNK_WORDS)
            for held, kind in zip(self.parameters, self.epilogue.parameters)
        ]

    def _box_index(self, chunk: Any) -> tuple[Any, Any]:
        (row, column), in_row = self.index, self.epilogue.chunks_in_row
        down, along = Int32(Uint32(chunk) // in_row), Int32(Uint32(chunk) % in_row)
        first_row = row * (self.epilogue.rows // fragments.ROWS) + self.warp
        return first_row + down * WARPS, column * in_row + along

    def _buffers(self, first: Any, matrices: tuple[int, ...]) -> list[tuple[tma.Box, Any]]:
        """Each matrix's box and address, from the staging area's ``first`` buffer on."""
        box = self.epilogue.box
        starts = itertools.accumulate(matrices, initial=first)
        return [(box(n), self.staging + i * box(1).bytes) for n, i in zip(matrices, starts)]

    def _load_slot(self, chunk: Any) -> tuple[list[tuple[tma.Box, Any]], Any, Any]:
        """The buffers that receive a chunk, their barrier and its phase."""
        epilogue = self.epilogue
        position = Uint32(self.earlier_tiles * epilogue.chunks + chunk)
        slot, phase = Int32(position % _LOAD_SLOTS), position // _LOAD_SLOTS % 2
        buffers = self._buffers(sum(epilogue.stores) + slot * sum(epilogue.loads), epilogue.loads)
        return buffers, tma.barrier_at(self.barriers + slot * tma.BARRIER_BYTES), phase

    def _request(self, chunk: Any) -> None:
        buffers, barrier, _ = self._load_slot(chunk)
        tma.expect(barrier, sum(box.bytes for box, _ in buffers))
        for tensor_map, (box, address) in zip(self.maps, buffers):
            box.load(tensor_map, self._box_index(chunk), address, barrier)

    @cute.jit
    def _refill(self, chunk: Any) -> None:
        if chunk < self.epilogue.chunks:
            _hand_to_copy_engine()
            self._request(chunk)

    def _receive(self, chunk: Any) -> list[Words]:
        if not self.epilogue.loads:
            return []
        buffers, barrier, phase = self._load_slot(chunk)
        cute.arch.mbarrier_wait(barrier, phase)
        parts = [
            words
            for count, (box, address) in zip(self.epilogue.loads, buffers)
            for words in fragments.read(box, address, count)
        ]
        self._refill(chunk + _LOAD_SLOTS)
        return parts

    def _send(self, chunk: Any, parts: list[Words]) -> None:
        stores, remaining = self.epilogue.stores, iter(parts)
        buffers = self._buffers(0, stores)
        # The last chunk has had the time of this one's arithmetic to leave.
        wait_for_stores()
        cute.arch.sync_warp()
        for count, (box, address) in zip(stores, buffers):
            fragments.write(box, address, list(itertools.islice(remaining, count)))
        _hand_to_copy_engine()
        for tensor_map, (box, address) in zip(self.maps[len(self.epilogue.loads) :], buffers):
            box.store(tensor_map, self._box_index(chunk), address)
        cute.arch.cp_async_bulk_commit_group()


def wait_for_stores() -> None:
    """Until the copy engine has read the staging area."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)


def _hand_to_copy_engine() -> None:
    """Orders this warp's reads and writes of shared memory before the copies that follow."""
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
