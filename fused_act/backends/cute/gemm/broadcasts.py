"""The epilogue's operands that have one value for a whole column or row."""

from typing import Any

import cutlass
import torch
from cutlass import Float32, cute

from fused_act.backends.cute.arithmetic import Lanes
from fused_act.backends.cute.gemm import fragments, groups
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.fragments import MMA_M, ROWS
from fused_act.backends.cute.gemm.kinds import Chunk, OperandKind


class TensorParameters(OperandKind):
    """(N,): the activation's."""

    def start_tile(self) -> None:
        pairs = zip(self.tensors, self.operands)
        self._held = [vector[0].to(Float32) if p.scalar else vector for vector, p in pairs]

    def start_strip(self, column: Any) -> None:
        box, pairs = self.chunks.box, zip(self._held, self.operands)
        lanes = box.rows * box.columns // 32
        self._lanes = [
            [held] * lanes if p.scalar else fragments.by_column(held, column, box)
            for held, p in pairs
        ]

    def load(self, chunk: Chunk) -> list[Lanes]:
        return self._lanes


class Biases(OperandKind):
    """(N,): one for each accumulator."""

    def start_tile(self) -> None:
        """Each lane holds one of every 32 columns, since the accumulators leave few registers."""
        first, last = self.tile.first_column(0) + cute.arch.lane_idx(), self.tile.shape.n - 1
        columns = range(0, self.chunks.tile_n, 32)
        self._held = [bias[cutlass.min(first + i, last)] for bias in self.tensors for i in columns]

    def before_rounding(self, accumulators: Any) -> None:
        """Of every 8 columns of the accumulators, a thread has two neighbours."""
        quad = cute.arch.lane_idx() % 4
        for block, held in enumerate(self._held):
            part, first = divmod(block, self.chunks.tile_n // 32)
            for j in range(8):
                if self.chunks.interleaved:
                    lane, i, run = quad + 4 * j, part, 8 * first + j
                else:
                    lane, i, run = 2 * quad + (j // 2 * 8 + j % 2), j % 2, 4 * block + j // 2
                value = cute.arch.shuffle_sync(held.to(Float32), lane)
                own = accumulators[(i, None, run), None, 0]
                own.store(own.load() + value)


class RowScale(OperandKind):
    """(M,), for math that is scaled."""

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        return arguments.vector(operand, m)

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        return groups.moved(tensor, (group.start,), (group.size,))

    def start_tile(self) -> None:
        """Each lane holds the scale of one of the warp's rows."""
        (scales,), lane = self.tensors, cute.arch.lane_idx()
        row = self.tile.first_row(0) + lane // ROWS * MMA_M + lane % ROWS
        self._held = scales[cutlass.min(row, self.tile.shape.m - 1)]

    def before_rounding(self, accumulators: Any) -> None:
        """The scale may bring a gradient back into range, so it must not overflow before that."""
        shrinks = self.chunks.is_backward and self.chunks.dtype == torch.float16
        self._divisors = fragments.shrink_rows(accumulators) if shrinks else []

    def load(self, chunk: Chunk) -> list[Lanes]:
        box = self.chunks.box
        first = chunk.down * box.rows + cute.arch.lane_idx() // 4
        own = [cute.arch.shuffle_sync(self._held, first + row) for row in range(0, box.rows, 8)]
        return [fragments.by_row(own, box)]

    def after_rounding(self, chunk: Chunk, accumulators: list[Lanes]) -> list[Lanes]:
        if not self._divisors:
            return accumulators
        box = self.chunks.box
        divisors = fragments.by_row(self._divisors[chunk.down * box.rows // 8 :], box)
        return [[lane * divisor for lane, divisor in zip(*accumulators, divisors)]]
