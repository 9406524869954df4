"""Adds the accumulators to a float32 matrix, as a weight's gradient over tiles of tokens needs."""

import itertools
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from fused_act.backends.cute.gemm import groups
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.fragments import MMA_M, items
from fused_act.backends.cute.gemm.kinds import OperandKind

# One thread adds to each element, so the result repeats. Loading and storing is six times slower.
_ADD = (
    "{ .reg .pred inside; setp.lt.s32 inside, {$r1}, {$r2};"
    "@inside red.global.add.v2.f32 [{$r0}], {{$r3}, {$r4}}; }"
)


class RunningTotals(OperandKind):
    """(M, N) for each group. An empty group's is left alone."""

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        return arguments.matrix(operand, m, n)

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        own = groups.part_of(operand.grouping, tensor, group)
        rows = Int32(cutlass.select_(group.size > 0, own.shape[0], Int32(0)))
        return groups.moved(own, (0, 0), (rows, own.shape[1]))

    def before_rounding(self, accumulators: Any) -> None:
        (total,), lane = self.tensors, cute.arch.lane_idx()
        column = self.tile.first_column(0) + 2 * (lane % 4)
        for block, half in itertools.product(range(accumulators.shape[1]), range(2)):
            row = self.tile.first_row(0) + lane // 4 + (block * MMA_M + 8 * half)
            start = total.iterator.toint() + 4 * (Int64(row) * total.stride[0] + column)
            left = Int32(cutlass.select_(row < total.shape[0], total.shape[1] - column, Int32(0)))
            for run in range(self.chunks.tile_n // 8):
                pair = items(accumulators[(None, half, run), block, 0])
                cute.arch.inline_ptx(_ADD, read_only_args=[start + 32 * run, 8 * run, left, *pair])
