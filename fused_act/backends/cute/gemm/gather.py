"""Copies the rows of tokens into a stage, in the layout that TMA would give their sorted copy.

TMA cannot gather on Hopper, so a whole warpgroup issues cp.async. Eight lanes copy 128 bytes of a
row, and the warpgroup 16 rows at a time. One register holds the tokens of 128 rows among its lanes.

Every instruction here takes time from the tensor cores, so the K loop gets as few as can be.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from fused_act.backends.cute.gemm import tma
from fused_act.backends.cute.gemm.groups import Group

HELD_ROWS = 128
LINE = 128  # the bytes of a row in one swizzle
_WORD = 2  # the bytes of a column, which in FP8 is a pair of elements
_ROWS_AT_ONCE, _COLUMNS = 16, LINE // _WORD
_AMONG_EIGHT = (32 - 8) << 8 | 31  # has a shuffle count its lanes in runs of eight
_COPY = (
    "{ .reg .pred zeros, issued; setp.lt.s32 zeros, {$r2}, {$r3}; setp.lt.s32 issued, {$r4}, {$r5};"
    "@issued cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, zeros; }"
)


class GatheredMatrix(NamedTuple):
    address: Any
    row_bytes: Any
    width: Any
    tokens: Any


class Gather:
    def __init__(self, matrix: GatheredMatrix, warp: Any, first_box: Any) -> None:
        self._matrix, self._lane = matrix, cute.arch.lane_idx()
        self._own_row, piece = 4 * warp + self._lane // 8, self._lane % 8
        self._own_column = 8 * piece
        target = first_box + self._own_row * LINE + (piece ^ self._own_row % 8) * 16
        self._target = self._kept(target)

    def _kept(self, value: Any) -> Any:
        """Hides where a value comes from, or ptxas would compute it again in every step."""
        return cute.arch.shuffle_sync(value, self._lane)

    @cute.jit
    def tokens(self, group: Group, first_row: Any) -> Any:
        """Starts to load them. A row past the group has -1, and is filled with zeros."""
        row, token = first_row + self._lane % 8 * _ROWS_AT_ONCE + self._own_row, Int32(-1)
        if row < group.size:
            token = cute.make_tensor(self._matrix.tokens + (group.start + row), 1)[0]
        return token

    def _own_tokens(self, tokens: Any, first_row: int, rows: int) -> list[Any]:
        runs = range(first_row // _ROWS_AT_ONCE, (first_row + rows) // _ROWS_AT_ONCE)
        return [cute.arch.shuffle_sync(tokens, i, mask_and_clamp=_AMONG_EIGHT) for i in runs]

    def _address(self, token: Any, base: Any) -> Any:
        operands = [token, self._matrix.row_bytes, base]
        return cute.arch.inline_ptx(
            "mad.wide.u32 {$w0}, {$r0}, {$r1}, {$r2};",
            write_only_types=[Int64],
            read_only_args=operands,
        )

    def column_address(self, first_column: Any) -> Any:
        offset = Int64(first_column + self._own_column) * _WORD
        return self._matrix.address + offset

    def row_addresses(self, tokens: Any) -> list[Any]:
        """For groups along M, where a tile keeps its rows."""
        base = self.column_address(Int32(0))
        own = self._own_tokens(tokens, 0, HELD_ROWS)
        return [self._address(token, base) for token in own]

    def rows_left(self, group: Group, first_row: Any) -> Any:
        return self._kept(group.size - first_row - self._own_row)

    def copy_rows(self, addresses: list[Any], rows_left: Any, step: Any, stage_offset: Any) -> None:
        """Past the end of K it writes zeros too."""
        inside = self._own_column < self._matrix.width - step * _COLUMNS
        left = Int32(cutlass.select_(inside, rows_left, Int32(0)))
        for i, address in enumerate(addresses):
            target = self._target + stage_offset + i * _ROWS_AT_ONCE * LINE
            _copy(target, address, zeros_if_less=(left, i * _ROWS_AT_ONCE + 1))

    def copy_columns(
        self, tokens: Any, first_row: int, box: tma.Box, base: Any, first: Any, stage_offset: Any
    ) -> None:
        """For groups along K. Columns past M or N keep what they hold, since none is stored."""
        columns_left = self._matrix.width - first
        for i, token in enumerate(self._own_tokens(tokens, first_row, box.columns)):
            address = self._address(token, base)
            for panel in range(box.rows // _COLUMNS):
                offset = (panel * box.columns + i * _ROWS_AT_ONCE) * LINE
                inside = self._own_column, columns_left - panel * _COLUMNS
                target = self._target + stage_offset + offset
                _copy(target, address + panel * LINE, zeros_if_less=(token, 0), only_if_less=inside)


def _copy(target: Any, source: Any, zeros_if_less: Any, only_if_less: Any = (0, 1)) -> None:
    """Takes comparisons as pairs, since the DSL would pass their results through a register."""
    cute.arch.inline_ptx(_COPY, read_only_args=[target, source, *zeros_if_less, *only_if_less])
