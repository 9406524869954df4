"""A warp's sums of a result over its rows or its columns, in an order that never varies.

Elements past the matrix's edge are skipped and not multiplied by zero, since they may be NaN.
"""

from typing import Any

import cutlass
from cutlass import Float32, cute

from fused_act.backends.cute.arithmetic import Lanes
from fused_act.backends.cute.gemm import fragments
from fused_act.backends.cute.gemm.tma import Box


class ColumnSums:
    """Sums the chunks of one strip, which have the same columns."""

    def __init__(self, chunk: Box) -> None:
        self._chunk = chunk
        self._sums = [Float32(0)] * (chunk.columns // 4)

    def add(self, lanes: Lanes, rows_left: Any) -> None:
        """``rows_left`` counts from the chunk's first row to the end of the matrix."""
        own = cute.arch.lane_idx() // 4
        for word, (row, column) in enumerate(fragments.corners(self._chunk)):
            for i in range(2):
                total = self._sums[column // 4 + i]
                total = _chosen(own + row < rows_left, total + lanes[2 * word + i], total)
                self._sums[column // 4 + i] = total

    def write(self, partials: Any, row: Any, first_column: Any) -> None:
        lane = cute.arch.lane_idx()
        column = first_column + lane // 8 * 8 + lane % 4 * 2 + lane // 4 % 2
        for i in range(0, len(self._sums), 8):
            (total,) = _scattered(self._sums[i : i + 8], (4, 8, 16))
            _write_inside(partials, row, column + 4 * i, total)


class RowSums:
    """Sums all strips of a tile. A thread has one of every 8 rows of its warp."""

    def __init__(self, chunk: Box, tile_m: int) -> None:
        self._chunk = chunk
        self._sums = cute.make_rmem_tensor(2 * tile_m // fragments.MMA_M, Float32)
        self._sums.fill(0.0)

    def add(self, lanes: Lanes, first_row: int, columns_left: Any) -> None:
        """``first_row`` counts the warp's own rows. N is a multiple of 8."""
        for word, (row, column) in enumerate(fragments.corners(self._chunk)):
            total = self._sums[(first_row + row) // 8]
            more = total + (lanes[2 * word] + lanes[2 * word + 1])
            self._sums[(first_row + row) // 8] = _chosen(column < columns_left, more, total)

    def write(self, partials: Any, row: Any, first_column: Any) -> None:
        """The warp's first row is at ``first_column`` of the partial sums."""
        lane = cute.arch.lane_idx()
        (total,) = _scattered(fragments.items(self._sums), (1, 2))
        column = first_column + lane // 4 + lane % 2 * 8 + lane // 2 % 2 * fragments.MMA_M
        _write_inside(partials, row, column, total)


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
