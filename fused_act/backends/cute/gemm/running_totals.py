"""Adds the accumulators to a float32 matrix, as a weight's gradient over tiles of tokens needs."""

import itertools
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fused_act.backends.cute.gemm import groups
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.fragments import MMA_M, ROWS
from fused_act.backends.cute.gemm.kinds import OperandKind

_LINE = 32  # columns
_AT_ONCE = 12  # loads of two columns, for which the accumulators leave registers
_INSIDE = "{ .reg .pred inside; setp.lt.s32 inside, {$r1}, {$r2};"
_PREFETCH = _INSIDE + "@inside prefetch.global.L2 [{$r0}]; }"
_LOAD = (
    _INSIDE + "mov.f32 {$w0}, 0f00000000; mov.f32 {$w1}, 0f00000000;"
    "@inside ld.global.v2.f32 {{$w0}, {$w1}}, [{$r0}]; }"
)
_STORE = _INSIDE + "@inside st.global.v2.f32 [{$r0}], {{$r3}, {$r4}}; }"


class RunningTotals(OperandKind):
    """(M, N) for each group. An empty group's is neither read nor written."""

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        return arguments.matrix(operand, m, n)

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        own = groups.part_of(operand.grouping, tensor, group)
        rows = Int32(cutlass.select_(group.size > 0, own.shape[0], Int32(0)))
        return groups.moved(own, (0, 0), (rows, own.shape[1]))

    def start_tile(self) -> None:
        """Each lane has L2 fetch one of the warp's rows."""
        lane = cute.arch.lane_idx()
        start, end = self._row(lane // ROWS * MMA_M + lane % ROWS, self.tile.first_column(0))
        for column in range(0, self.chunks.tile_n, _LINE):
            cute.arch.inline_ptx(_PREFETCH, read_only_args=[start + 4 * column, column, end])

    def before_rounding(self, accumulators: Any) -> None:
        lane, runs = cute.arch.lane_idx(), range(self.chunks.tile_n // 8)
        column = self.tile.first_column(0) + 2 * (lane % 4)
        for block, half in itertools.product(range(accumulators.shape[1]), range(2)):
            start, end = self._row(lane // 4 + (block * MMA_M + 8 * half), column)
            for first in runs[::_AT_ONCE]:
                places = {run: [start + 32 * run, 8 * run, end] for run in runs[first:][:_AT_ONCE]}
                loaded = [
                    cute.arch.inline_ptx(_LOAD, write_only_types=[Float32] * 2, read_only_args=at)
                    for at in places.values()
                ]
                for (run, at), pair in zip(places.items(), loaded):
                    sums = [accumulators[(i, half, run), block, 0] + pair[i] for i in range(2)]
                    cute.arch.inline_ptx(_STORE, read_only_args=at + sums)

    def _row(self, own_row: Any, column: Any) -> tuple[Any, Any]:
        """An element's address, and how many columns are left from there."""
        (total,), row = self.tensors, self.tile.first_row(0) + own_row
        start = total.iterator.toint() + 4 * (Int64(row) * total.stride[0] + column)
        return start, Int32(
            cutlass.select_(row < total.shape[0], total.shape[1] - column, Int32(0))
        )
