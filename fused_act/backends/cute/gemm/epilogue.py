"""What becomes of the accumulators: the activation going forward, its derivative going backward.

Each warp works alone, on one strip of columns after another, and down each strip in chunks. It
rounds the accumulators and runs the math. All else is done by the kinds of its operands.
"""

import itertools
from typing import Any

import cutlass
from cutlass import Int32, cute

from fused_act.backends.cute import arithmetic
from fused_act.backends.cute.gemm import (
    broadcasts,
    casts,
    fragments,
    reductions,
    running_totals,
    staged,
)
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import GemmDeclaration
from fused_act.backends.cute.gemm.fragments import ROWS, Words
from fused_act.backends.cute.gemm.kinds import Chunk, Chunking, OperandKind, WarpTile
from fused_act.backends.cute.gemm.tiles import WARPS

# They take their turns in this order, which is also that of the math's operands.
KINDS: dict[str, type[OperandKind]] = {
    "saved": staged.LoadedMatrices,
    "parameter": broadcasts.TensorParameters,
    "bias": broadcasts.Biases,
    "row_scale": broadcasts.RowScale,
    "column_sum": reductions.ColumnReductions,
    "row_sum": reductions.RowReductions,
    "total": running_totals.RunningTotals,
    "output": staged.StoredMatrices,
    "cast": casts.Casts,
}


class Epilogue:
    def __init__(self, gemm: GemmDeclaration, store_slots: int) -> None:
        self._gemm, self.chunks = gemm, Chunking(gemm, store_slots)
        self._kinds = {
            name: kind(self.chunks, own)
            for name, kind in KINDS.items()
            if (own := [operand for operand in gemm.operands if operand.kind == name])
        }
        self.staging_bytes, self.barriers = 0, sum(kind.barriers for kind in self._kinds.values())
        for kind in reversed(self._kinds.values()):
            kind.staging_offset = self.staging_bytes
            self.staging_bytes += kind.staging_bytes

    def bind(self, arguments: NamedArguments, m: Any, n: Any) -> list[Any]:
        return [self._kinds[each.kind].bind(each, arguments, m, n) for each in self._gemm.operands]

    def part_of(self, tensors: list[Any], group: Any) -> list[Any]:
        pairs = zip(self._gemm.operands, tensors)
        return [self._kinds[each.kind].part_of(each, tensor, group) for each, tensor in pairs]

    def start(self, tile: WarpTile, tensors: list[Any], scalars: Any) -> None:
        """Before the mainloop, which hides the time of these loads."""
        self._tile, self._scalars = tile, scalars
        for name, kind in self._kinds.items():
            kind.tile = tile
            kind.tensors = [t for each, t in zip(self._gemm.operands, tensors) if each.kind == name]
        self._each("start_tile")
        self._each("prefetch")

    def finish(self, accumulators: Any) -> None:
        self._each("before_rounding", accumulators)
        # Rounding comes first on every path, and here it also frees half of the registers.
        self._work_off(self._in_chunk_order(accumulators))
        self._each("finish_tile")

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(kind, method)(*arguments) for kind in self._kinds.values()]

    def _in_chunk_order(self, accumulators: Any) -> Any:
        """Returns words by (position, part, chunk). Gate and up lie side by side in the tile."""
        chunks, corners, parts = (
            self.chunks,
            fragments.corners(self.chunks.box),
            self._gemm.accumulators,
        )
        words = fragments.packed(fragments.items(accumulators), chunks.dtype)
        if chunks.interleaved:
            words = _side_by_side(words, chunks.tile_n)
        queue = cute.make_rmem_tensor((len(corners), parts, chunks.count), Int32)
        blocks = range(0, chunks.tile_m // WARPS, ROWS)
        order = itertools.product(blocks, range(parts), range(0, chunks.tile_n, 8), (0, 8))
        for word, (block, part, column, row) in zip(words, order, strict=True):
            down, row = divmod(block + row, chunks.box.rows)
            strip, column = divmod(column, chunks.box.columns)
            queue[corners.index((row, column)), part, strip * chunks.in_strip + down] = word
        return queue

    @cute.jit
    def _work_off(self, queue: Any) -> None:
        # Registers cannot be indexed, so the queue moves up instead. That keeps the code of a long
        # formula within the instruction cache.
        together, passes = self.chunks.together, self.chunks.strips // self.chunks.together
        for number in cutlass.range(passes, unroll=1):
            for i in cutlass.range_constexpr(together):
                self._work_on_strip(queue, number * together + i, i * self.chunks.in_strip)
            if number < passes - 1:
                _move_up(queue, passes)

    def _work_on_strip(self, queue: Any, strip: Any, first: int) -> None:
        chunks, column = self.chunks, self._tile.first_column(strip)
        self._each("start_strip", column)
        for down in range(chunks.in_strip):
            parts = range(queue.shape[1])
            words = [fragments.items(queue[None, part, first + down]) for part in parts]
            chunk = Chunk(strip * chunks.in_strip + down, down, column, words)
            others = list(itertools.chain(*self._each("load", chunk)))
            own = [fragments.unpacked(part, chunks.dtype) for part in words]
            for kind in self._kinds.values():
                own = kind.after_rounding(chunk, own)
            # In a backward the accumulator is the incoming gradient, which the math takes last.
            operands = others + own if chunks.is_backward else own + others
            results = arithmetic.evaluate(self._gemm.arithmetic, operands, self._scalars)
            self._each("take", chunk, results)
        self._each("finish_strip", column)


def _side_by_side(words: Words, tile_n: int) -> Words:
    """Reorders each 64 rows' words, from alternating gates and ups to all gates and all ups."""
    ordered = []
    for block in range(0, len(words), tile_n // 2):
        firsts = (block + run + row for run in range(0, tile_n // 2, 4) for row in range(2))
        gates, ups = zip(*(fragments.deinterleaved(words[i], words[i + 2]) for i in firsts))
        ordered += [*gates, *ups]
    return ordered


def _move_up(queue: Any, passes: int) -> None:
    done = cute.size(queue) // passes
    for i in range(done, cute.size(queue)):
        queue[i - done] = queue[i]
