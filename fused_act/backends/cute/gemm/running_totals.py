"""Adds the accumulators to a float32 matrix, as a weight's gradient over tiles of tokens needs."""

import itertools
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fused_act.backends.cute.gemm import groups
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.fragments import MMA_M
from fused_act.backends.cute.gemm.kinds import OperandKind

_INSIDE = "{ .reg .pred inside; setp.lt.s32 inside, {$r1}, {$r2};"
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

    def before_rounding(self, accumulators: Any) -> None:
        """All loads come first, since none could be issued ahead of an earlier store."""
        pairs = self._pairs(accumulators)
        for own, place in pairs:
            found = cute.arch.inline_ptx(
                _LOAD, write_only_types=[Float32, Float32], read_only_args=place
            )
            own[0], own[1] = own[0] + found[0], own[1] + found[1]
        for own, place in pairs:
            cute.arch.inline_ptx(_STORE, read_only_args=[*place, own[0], own[1]])

    def _pairs(self, accumulators: Any) -> list[tuple[Any, list[Any]]]:
        """Each two neighbouring columns, with their address, their column and the row's end."""
        (total,), lane, pairs = self.tensors, cute.arch.lane_idx(), []
        column = self.tile.first_column(0) + 2 * (lane % 4)
        for block, half in itertools.product(range(accumulators.shape[1]), range(2)):
            row = self.tile.first_row(0) + lane // 4 + (block * MMA_M + 8 * half)
            start = total.iterator.toint() + 4 * (Int64(row) * total.stride[0] + column)
            end = Int32(cutlass.select_(row < total.shape[0], total.shape[1] - column, Int32(0)))
            for run in range(self.chunks.tile_n // 8):
                own = accumulators[(None, half, run), block, 0]
                pairs.append((own, [start + 32 * run, 8 * run, end]))
        return pairs
