"""The epilogue's FP8 outputs, with a scale for each 128 columns of a row, as act_quant has them.

A quad of lanes holds those columns, in two strips. So the results wait in registers for the second.
"""

import functools
import itertools
from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from fused_act.backends.cute.arithmetic import Lanes
from fused_act.backends.cute.gemm import groups, tma
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.fragments import MMA_M, ROWS
from fused_act.backends.cute.gemm.kinds import Chunk, Chunking, OperandKind
from fused_act.backends.cute.gemm.tiles import WARPS
from fused_act.backends.problems import E4M3, MIN_AMAX, SCALE_BLOCK

_BOX = tma.Box(E4M3, ROWS, SCALE_BLOCK)
_LARGEST = 448.0
_STORE_PAIR = (
    "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, {$r2}, {$r1};"
    "st.shared.b16 [{$r0}], pair; }"
)
_larger = functools.partial(cute.arch.fmax, nan=True)


class QuantizedMatrices(OperandKind):
    """Its staging area has a box for each matrix and each 16 of the warp's rows."""

    def __init__(self, chunks: Chunking, operands: list[KernelOperand]) -> None:
        super().__init__(chunks, operands)
        assert not chunks.tile_n % SCALE_BLOCK
        self._blocks = chunks.tile_m // MMA_M
        self._rows: dict[tuple[int, int], Lanes] = {}  # by matrix, and by chunk within the strip
        self.staging_bytes = len(operands) * self._blocks * _BOX.bytes

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        assert operand.scales
        tensor_map = _BOX.tensor_map(arguments.matrix(operand, m, n), store=True)
        return tensor_map, arguments.scales(operand.scales)

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        tensor_map, scales = tensor
        own = cute.domain_offset((group.start, 0), scales)
        return groups.part_of_map(operand.grouping, tensor_map, group), own

    def take(self, chunk: Chunk, results: list[Lanes]) -> None:
        for i, operand in enumerate(self.operands):
            self._rows.setdefault((i, chunk.down), []).extend(results[operand.results[0]])

    def finish_strip(self, column: Any) -> None:
        if len(self._rows[0, 0]) < SCALE_BLOCK // 4:
            return
        rows, self._rows, lane = self._rows, {}, cute.arch.lane_idx()
        across = Int32(Uint32(column) // SCALE_BLOCK)
        columns_left = self.tile.shape.n - across * SCALE_BLOCK
        largest = {key: _amax(values, columns_left) for key, values in rows.items()}
        scales = {key: cute.math.div(amax, Float32(_LARGEST)) for key, amax in largest.items()}
        tma.wait_for_stores()
        cute.arch.sync_warp()
        for (i, down), values in rows.items():
            inverse = cute.math.div(Float32(1), scales[i, down], full=True)
            for j in range(0, len(values), 2):
                offset = _BOX.offset(lane // 4 + down % 2 * 8, lane % 4 * 2, 4 * j)
                pair = [value * inverse for value in values[j : j + 2]]
                at = self._buffer(i, down // 2) + offset
                cute.arch.inline_ptx(_STORE_PAIR, read_only_args=[at, *pair])
        tma.fence()
        for i, block in itertools.product(range(len(self.operands)), range(self._blocks)):
            row = (self.tile.place[0] * self._blocks + block) * WARPS + self.tile.warp
            _BOX.store(self.tensors[i][0], (row, across), self._buffer(i, block))
        cute.arch.cp_async_bulk_commit_group()
        for (i, down), scale in scales.items():
            row = self.tile.first_row(down) + lane // 4
            writes = (lane % 4 == 0) & (row < self.tile.shape.m) & (columns_left > 0)
            _write_if(writes, self.tensors[i][1], (row, across), scale)

    def _buffer(self, matrix: int, block: int) -> Any:
        own = (matrix * self._blocks + block) * _BOX.bytes
        return self.tile.staging + (self.staging_offset + own)


def _amax(values: Lanes, columns_left: Any) -> Any:
    """N is a multiple of 16. What the math made of the columns past it may be anything."""
    amax = Float32(MIN_AMAX)
    for i in range(0, len(values), 4):
        more = functools.reduce(_larger, map(cute.math.abs, values[i : i + 4]))
        amax = Float32(cutlass.select_(4 * i < columns_left, _larger(amax, more), amax))
    for distance in (1, 2):
        amax = _larger(amax, cute.arch.shuffle_sync_bfly(amax, distance))
    return amax


@cute.jit
def _write_if(condition: Any, tensor: Any, index: Any, value: Any) -> None:
    if condition:
        tensor[index] = value
