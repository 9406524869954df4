"""What becomes of the accumulators: the activation going forward, its derivative going backward.

Each warp works alone, on one strip of columns after another, and down each strip in chunks. These
pass through the warp's own staging area in shared memory, to and from TMA, so no warp ever waits
for another. (Loads and stores from registers leave room for one more stage, but were 2 to 8% slower
at K = 1024.)
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint32, cute

from fused_act.backends.cute.arithmetic import Arithmetic, Lanes
from fused_act.backends.cute.gemm import fragments, groups, tma
from fused_act.backends.cute.gemm.arguments import GemmShape, KernelOperand, NamedArguments
from fused_act.backends.cute.gemm.fragments import MMA_M, ROWS, Words
from fused_act.backends.cute.gemm.reductions import ColumnSums, RowSums
from fused_act.backends.cute.gemm.tiles import WARPS

# One slot was 17% slower. Four, or a prefetch into L2, gained nothing.
_LOAD_SLOTS = 2

Operands = tuple[KernelOperand, ...]
Sums = tuple[tuple[int, KernelOperand], ...]  # each with the index of the result that it sums


class EpilogueTensors(NamedTuple):
    """The run-time side of the epilogue's operands of the same names."""

    loads: list[Any]  # tensor maps
    stores: list[Any]  # tensor maps
    parameters: list[Any]
    biases: list[Any]
    column_sums: list[Any]
    row_sums: list[Any]
    scales: list[Any]  # one, or none


@dataclass(frozen=True)
class Epilogue:
    """Declares what is loaded, stored and summed around the math."""

    arithmetic: Arithmetic
    dtype: torch.dtype  # to which the accumulators are rounded
    tile_m: int  # of one consumer
    tile_n: int  # of one accumulator
    loads: Operands  # (M, N): what the forward saved for this backward
    stores: Operands  # (M, N): any pre-activations or their gradients, and then any value
    parameters: Operands  # (N,): the activation's tensor parameters
    biases: Operands  # (N,): one for each accumulator, or none
    stores_preactivations: bool
    stored_results: tuple[int, ...]
    column_sums: Sums
    row_sums: Sums
    scales: KernelOperand | None = None  # (M,), for math that is scaled
    interleaved: bool = False  # whether gate and up alternate in the accumulators' columns
    store_slots: int = 1

    @property
    def chunk(self) -> tma.Box:
        """Whole 128-byte lines where they fit: half lines made the backward up to 13% slower."""
        return tma.Box(self.dtype, *((16, 32) if self.tile_n % 64 else (8, 64)))

    def box(self, matrix: KernelOperand) -> tma.Box:
        return tma.Box(matrix.dtype, self.chunk.rows, matrix.parts * self.chunk.columns)

    @property
    def load_slots(self) -> int:
        return _LOAD_SLOTS if self.loads else 0

    @property
    def staging_bytes(self) -> int:
        """A warp stages the chunks on their way out, and then those on their way in."""
        outgoing = self.store_slots * _parts(self.stores)
        return self.chunk.bytes * (outgoing + self.load_slots * _parts(self.loads))

    @property
    def strips(self) -> int:
        return self.tile_n // self.chunk.columns

    @property
    def chunks_in_strip(self) -> int:
        return self.tile_m // WARPS // self.chunk.rows

    @property
    def chunks(self) -> int:
        return self.strips * self.chunks_in_strip

    def bind(self, arguments: NamedArguments, m: Any, n: Any) -> EpilogueTensors:
        """Runs on the host."""
        height, count = WARPS * ((m - 1) // self.tile_m + 1), (n - 1) // self.tile_n + 1
        strides = arguments.integers
        return EpilogueTensors(
            [self.box(o).tensor_map(arguments.matrix(o, m, n)) for o in self.loads],
            [self.box(o).tensor_map(arguments.matrix(o, m, n), store=True) for o in self.stores],
            [arguments.vector(parameter, n) for parameter in self.parameters],
            [arguments.vector(bias, n) for bias in self.biases],
            [arguments.partials(o, height, n, strides[o.name]) for _, o in self.column_sums],
            [arguments.partials(o, count, m, Int64(m)) for _, o in self.row_sums],
            [arguments.vector(self.scales, m)] if self.scales else [],
        )

    def part_of(self, tensors: EpilogueTensors, group: Any) -> EpilogueTensors:
        """The tensors as a dense GEMM of the group alone would have them."""

        def moved(tensor: Any, offset: Any, shape: Any) -> Any:
            layout = cute.make_layout(shape, stride=tensor.stride)
            return cute.make_tensor(cute.domain_offset(offset, tensor).iterator, layout)

        height = WARPS * ((group.size - 1) // self.tile_m + 1)
        return EpilogueTensors(
            [o.part_of(each, group) for o, each in zip(self.loads, tensors.loads)],
            [o.part_of(each, group) for o, each in zip(self.stores, tensors.stores)],
            tensors.parameters,
            [groups.part_of("stacked", bias, group) for bias in tensors.biases],
            [
                moved(t, (WARPS * group.first_tile, 0), (height, t.shape[1]))
                for t in tensors.column_sums
            ],
            [moved(t, (0, group.start), (t.shape[0], group.size)) for t in tensors.row_sums],
            [moved(t, (group.start,), (group.size,)) for t in tensors.scales],
        )


@dataclass
class WarpTile:
    """One warp's part of one tile. Its chunks are numbered down each strip in turn."""

    epilogue: Epilogue
    tensors: EpilogueTensors
    scalars: Any
    shape: GemmShape
    staging: Any  # addresses in shared memory
    barriers: Any
    warp: Any  # within its warpgroup
    index: tuple[Any, Any]  # of the consumer's tile
    earlier_tiles: Any  # of this warp. They decide the phases of its barriers.

    def start(self) -> None:
        """Asks for biases, scalars, scales and the first chunks, before the mainloop."""
        pairs = zip(self.tensors.parameters, self.epilogue.parameters)
        self._held = [vector[0].to(Float32) if p.scalar else vector for vector, p in pairs]
        # Each lane holds one of every 32 columns, since the accumulators leave few registers.
        first, last = self._first_column(0) + cute.arch.lane_idx(), self.shape.n - 1
        self._biases = [
            bias[cutlass.min(first + column, last)]
            for bias in self.tensors.biases
            for column in range(0, self.epilogue.tile_n, 32)
        ]
        # And each lane holds the scale of one of the warp's rows.
        lane = cute.arch.lane_idx()
        row = cutlass.min(self._first_row(0) + lane // ROWS * MMA_M + lane % ROWS, self.shape.m - 1)
        self._scales = [scales[row] for scales in self.tensors.scales]
        if self.epilogue.loads:
            self._request_first_chunks()

    @cute.jit
    def _request_first_chunks(self) -> None:
        # Unrolled, this makes ptxas give up uniform registers in the mainloop.
        for chunk in cutlass.range(_LOAD_SLOTS, unroll=1):
            self._request(chunk)

    def finish(self, accumulators: Any) -> None:
        epilogue = self.epilogue
        self._add_biases(accumulators)
        self._row_sums = [RowSums(epilogue.chunk, epilogue.tile_m) for _ in epilogue.row_sums]
        # A row's scale may bring a gradient back into range, so it must not overflow before that.
        shrinks = epilogue.scales and epilogue.loads and epilogue.dtype == torch.float16
        self._divisors = fragments.shrink_rows(accumulators) if shrinks else []
        # Rounding comes first on every path, and here it also frees half of the registers.
        self._work_off(self._in_chunk_order(accumulators))
        for sums, partials in zip(self._row_sums, self.tensors.row_sums):
            sums.write(partials, self.index[1], self._first_row(0))

    def _add_biases(self, accumulators: Any) -> None:
        """Of every 8 columns of the accumulators, a thread has two neighbours."""
        quad = cute.arch.lane_idx() % 4
        for block, held in enumerate(self._biases):
            part, first = divmod(block, self.epilogue.tile_n // 32)
            for j in range(8):
                if self.epilogue.interleaved:
                    lane, i, run = quad + 4 * j, part, 8 * first + j
                else:
                    lane, i, run = 2 * quad + (j // 2 * 8 + j % 2), j % 2, 4 * block + j // 2
                value = cute.arch.shuffle_sync(held.to(Float32), lane)
                own = accumulators[(i, None, run), None, 0]
                own.store(own.load() + value)

    def _in_chunk_order(self, accumulators: Any) -> Any:
        """Returns words by (position, part, chunk). Gate and up lie side by side in the tile."""
        epilogue, corners = self.epilogue, fragments.corners(self.epilogue.chunk)
        words = fragments.packed(fragments.items(accumulators), epilogue.dtype)
        if epilogue.interleaved:
            words = _side_by_side(words, epilogue.tile_n)
        parts = len(words) // (epilogue.chunks * len(corners))
        queue = cute.make_rmem_tensor((len(corners), parts, epilogue.chunks), Int32)
        blocks = range(0, epilogue.tile_m // WARPS, ROWS)
        order = itertools.product(blocks, range(parts), range(0, epilogue.tile_n, 8), (0, 8))
        for word, (block, part, column, row) in zip(words, order, strict=True):
            down, row = divmod(block + row, epilogue.chunk.rows)
            strip, column = divmod(column, epilogue.chunk.columns)
            queue[corners.index((row, column)), part, strip * epilogue.chunks_in_strip + down] = (
                word
            )
        return queue

    @cute.jit
    def _work_off(self, queue: Any) -> None:
        # Registers cannot be indexed, so the queue moves up instead. That keeps the code of a long
        # formula within the instruction cache.
        for strip in cutlass.range(self.epilogue.strips, unroll=1):
            self._work_on_strip(queue, strip)
            if strip < self.epilogue.strips - 1:
                _move_up(queue, self.epilogue.strips)

    def _work_on_strip(self, queue: Any, strip: Any) -> None:
        epilogue, parts, column = self.epilogue, queue.shape[1], self._first_column(strip)
        parameters = self._parameter_lanes(column)
        column_sums = [ColumnSums(epilogue.chunk) for _ in epilogue.column_sums]
        for down in range(epilogue.chunks_in_strip):
            words = [fragments.items(queue[None, part, down]) for part in range(parts)]
            chunk = strip * epilogue.chunks_in_strip + down
            saved = self._receive(chunk)
            own = [fragments.unpacked(part, epilogue.dtype) for part in words]
            if self._divisors:
                rows = self._divisors[down * epilogue.chunk.rows // 8 :]
                own = [[a * b for a, b in zip(*own, fragments.by_row(rows, epilogue.chunk))]]
            # In a backward the accumulator is the incoming gradient, which the math takes last.
            others = parameters + self._scale_lanes(down)
            operands = saved + others + own if saved else own + others
            results = epilogue.arithmetic(operands, self.scalars)
            for by_column, (i, _) in zip(column_sums, epilogue.column_sums):
                by_column.add(results[i], self.shape.m - self._first_row(down))
            for by_row, (i, _) in zip(self._row_sums, epilogue.row_sums):
                by_row.add(results[i], down * epilogue.chunk.rows, self.shape.n - column)
            stored = [results[i] for i in epilogue.stored_results]
            self._send(chunk, words if epilogue.stores_preactivations else [], stored)
        for by_column, partials in zip(column_sums, self.tensors.column_sums):
            by_column.write(partials, self.index[0] * WARPS + self.warp, column)

    def _parameter_lanes(self, column: Any) -> list[Lanes]:
        chunk = self.epilogue.chunk
        return [
            [held] * (chunk.rows * chunk.columns // 32)
            if operand.scalar
            else fragments.by_column(held, column, chunk)
            for held, operand in zip(self._held, self.epilogue.parameters)
        ]

    def _scale_lanes(self, down: int) -> list[Lanes]:
        chunk, lanes = self.epilogue.chunk, []
        for held in self._scales:
            first = down * chunk.rows + cute.arch.lane_idx() // 4
            own = [cute.arch.shuffle_sync(held, first + row) for row in range(0, chunk.rows, 8)]
            lanes.append(fragments.by_row(own, chunk))
        return lanes

    def _first_column(self, strip: Any) -> Any:
        return self.index[1] * self.epilogue.tile_n + strip * self.epilogue.chunk.columns

    def _first_row(self, down: int) -> Any:
        block, row = divmod(down * self.epilogue.chunk.rows, ROWS)
        return self.index[0] * self.epilogue.tile_m + self.warp * ROWS + (block * MMA_M + row)

    def _box_index(self, chunk: Any) -> tuple[Any, Any]:
        epilogue, (row, column) = self.epilogue, self.index
        in_strip, in_block = epilogue.chunks_in_strip, ROWS // epilogue.chunk.rows
        strip, down = Uint32(chunk) // in_strip, Uint32(chunk) % in_strip
        block = row * (epilogue.tile_m // ROWS) + self.warp + Int32(down // in_block) * WARPS
        return block * in_block + Int32(down % in_block), column * epilogue.strips + Int32(strip)

    def _buffers(self, first: Any, matrices: Operands) -> list[tuple[tma.Box, Any]]:
        """Each matrix's box and address, from the staging area's ``first`` buffer on."""
        starts = itertools.accumulate((matrix.parts for matrix in matrices), initial=first)
        box, size = self.epilogue.box, self.epilogue.chunk.bytes
        return [(box(matrix), self.staging + i * size) for matrix, i in zip(matrices, starts)]

    def _load_slot(self, chunk: Any) -> tuple[list[tuple[tma.Box, Any]], Any, Any]:
        """The buffers that receive a chunk, their barrier and its phase."""
        epilogue = self.epilogue
        position = Uint32(self.earlier_tiles * epilogue.chunks + chunk)
        slot, phase = Int32(position % _LOAD_SLOTS), position // _LOAD_SLOTS % 2
        first = epilogue.store_slots * _parts(epilogue.stores) + slot * _parts(epilogue.loads)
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
        rounded = map(fragments.packed, results, dtypes[len(preactivations) :])
        parts = iter([*preactivations, *rounded])
        slots, position = (
            self.epilogue.store_slots,
            self.earlier_tiles * self.epilogue.chunks + chunk,
        )
        slot = Int32(Uint32(position) % slots) if slots > 1 else 0
        buffers = self._buffers(slot * _parts(stores), stores)
        # The slot's last chunk has had the time of this one's arithmetic to leave.
        tma.wait_for_stores(but=slots - 1)
        cute.arch.sync_warp()
        for matrix, (box, address) in zip(stores, buffers):
            fragments.write(box, address, list(itertools.islice(parts, matrix.parts)))
        tma.fence()
        for tensor_map, (box, address) in zip(self.tensors.stores, buffers):
            box.store(tensor_map, self._box_index(chunk), address)
        cute.arch.cp_async_bulk_commit_group()


def _side_by_side(words: Words, tile_n: int) -> Words:
    """Reorders each 64 rows' words, from alternating gates and ups to all gates and all ups."""
    ordered = []
    for block in range(0, len(words), tile_n // 2):
        firsts = (block + run + row for run in range(0, tile_n // 2, 4) for row in range(2))
        gates, ups = zip(*(fragments.deinterleaved(words[i], words[i + 2]) for i in firsts))
        ordered += [*gates, *ups]
    return ordered


def _move_up(queue: Any, strips: int) -> None:
    done = cute.size(queue) // strips
    for i in range(done, cute.size(queue)):
        queue[i - done] = queue[i]


def _parts(matrices: Operands) -> int:
    return sum(matrix.parts for matrix in matrices)
