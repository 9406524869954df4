"""A warp's partial sums of a result over its rows or its columns, in an order that never varies.

Elements past the matrix's edge are skipped and not multiplied by zero, since they may be NaN.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int64, cute

from fused_act.backends.cute.arithmetic import Lanes
from fused_act.backends.cute.gemm import fragments, groups
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.kinds import Chunk, OperandKind
from fused_act.backends.cute.gemm.tiles import WARPS


class ColumnReductions(OperandKind):
    """A row of partials for each warp along M. It sums a strip's chunks, which share columns."""

    def _height(self, m: Any) -> Any:
        sharers = self.chunks.sharers
        return WARPS * sharers * ((m - 1) // (sharers * self.chunks.tile_m) + 1)

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        return arguments.partials(operand, self._height(m), n, arguments.integers[operand.name])

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        shape = self._height(group.size), tensor.shape[1]
        return groups.moved(tensor, (WARPS * self.chunks.sharers * group.first_tile, 0), shape)

    def start_strip(self, column: Any) -> None:
        self._sums = [[Float32(0)] * (self.chunks.box.columns // 4) for _ in self.operands]

    def take(self, chunk: Chunk, results: list[Lanes]) -> None:
        rows_left = self.tile.shape.m - self.tile.first_row(chunk.down)
        for sums, operand in zip(self._sums, self.operands):
            lanes, own = results[operand.results[0]], cute.arch.lane_idx() // 4
            for word, (row, column) in enumerate(fragments.corners(self.chunks.box)):
                for i, at in enumerate((column // 4, column // 4 + 1)):
                    inside = own + row < rows_left
                    sums[at] = _chosen(inside, sums[at] + lanes[2 * word + i], sums[at])

    def finish_strip(self, column: Any) -> None:
        for sums, partials in zip(self._sums, self.tensors):
            row, lane = self.tile.place[0] * WARPS + self.tile.warp, cute.arch.lane_idx()
            own = column + lane // 8 * 8 + lane % 4 * 2 + lane // 4 % 2
            for i in range(0, len(sums), 8):
                _write_inside(partials, row, own + 4 * i, *_scattered(sums[i : i + 8], (4, 8, 16)))


class RowReductions(OperandKind):
    """A row of partials for each tile along N. A thread has one of every 8 rows of its warp."""

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        return arguments.partials(operand, (n - 1) // self.chunks.tile_n + 1, m, Int64(m))

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        return groups.moved(tensor, (0, group.start), (tensor.shape[0], group.size))

    def before_rounding(self, accumulators: Any) -> None:
        rows = 2 * self.chunks.tile_m // fragments.MMA_M
        self._sums = [cute.make_rmem_tensor(rows, Float32) for _ in self.operands]
        for sums in self._sums:
            sums.fill(0.0)

    def take(self, chunk: Chunk, results: list[Lanes]) -> None:
        """N is a multiple of 8."""
        box, columns_left = self.chunks.box, self.tile.shape.n - chunk.column
        for sums, operand in zip(self._sums, self.operands):
            lanes = results[operand.results[0]]
            for word, (row, column) in enumerate(fragments.corners(box)):
                total = sums[at := (chunk.down * box.rows + row) // 8]
                more = total + (lanes[2 * word] + lanes[2 * word + 1])
                sums[at] = _chosen(column < columns_left, more, total)

    def finish_tile(self) -> None:
        for sums, partials in zip(self._sums, self.tensors):
            first, lane = self.tile.first_row(0), cute.arch.lane_idx()
            # With one block of rows, two lanes get each sum, and both write it.
            blocks = self.chunks.tile_m // fragments.MMA_M
            (total,) = _scattered(fragments.items(sums) * (2 // blocks), (1, 2))
            own = first + lane // 4 + lane % 2 * 8 + lane // 2 % blocks * fragments.MMA_M
            _write_inside(partials, self.tile.place[1], own, total)


def _scattered(values: Lanes, distances: tuple[int, ...]) -> Lanes:
    """Sums each value over the lanes at those distances, and leaves each lane one of the sums.

    Every exchange halves a lane's values, so 8 sums take 7 shuffles instead of 24.
    """
    for distance in distances:
        odd = cute.arch.lane_idx() & distance != 0
        values = [
            _chosen(odd, second, first)
            + cute.arch.shuffle_sync_bfly(_chosen(odd, first, second), distance)
            for first, second in zip(values[::2], values[1::2], strict=True)
        ]
    return values


def _chosen(condition: Any, if_true: Any, if_false: Any) -> Any:
    return Float32(cutlass.select_(condition, if_true, if_false))


@cute.jit
def _write_inside(partials: Any, row: Any, column: Any, value: Any) -> None:
    if (row < partials.shape[0]) & (column < partials.shape[1]):
        partials[row, column] = value
