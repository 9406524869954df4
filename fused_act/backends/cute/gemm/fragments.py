"""A warp's 16 rows of a tile, as the tensor cores spread them over its threads.

A word is a register with two neighbouring 16-bit columns. For every 8 columns a thread has two: one
from the upper 8 rows, then one from the lower.
"""

from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, cute

from fused_act.backends.cute.arithmetic import Lanes, rounded
from fused_act.backends.cute.dsl import DTYPES
from fused_act.backends.cute.gemm.tma import Box

ROWS = 16
WARPS = 4  # of a warpgroup
MMA_M = WARPS * ROWS

Words = list[Any]

_LOAD_MATRIX = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];"
_STORE_MATRIX = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};"
_LOAD_PAIR = "ld.shared.v2.b32 {{$w0}, {$w1}}, [{$r0}];"
_STORE_PAIR = "st.shared.v2.b32 [{$r0}], {{$r1}, {$r2}};"


def items(registers: Any) -> list[Any]:
    return [registers[i] for i in range(cute.size(registers.shape))]


def packed(lanes: Lanes, dtype: torch.dtype) -> Words:
    return items(cute.recast_tensor(rounded(lanes, DTYPES[dtype]), Int32))


def unpacked(words: Words, dtype: torch.dtype) -> Lanes:
    registers = cute.make_rmem_tensor(len(words), Int32)
    for i, word in enumerate(words):
        registers[i] = word
    return items(cute.recast_tensor(registers, DTYPES[dtype]).load().to(Float32))


def by_column(vector: Any, first: Any, columns: int) -> Lanes:
    """A value for each column, in the order of the words' lanes. Past its end, the last one."""
    own, last = first + 2 * (cute.arch.lane_idx() % 4), cute.size(vector) - 1
    pairs = [
        [vector[cutlass.min(own + group + i, last)].to(Float32) for i in range(2)]
        for group in range(0, columns, 8)
    ]
    return [lane for pair in pairs for lane in 2 * pair]


def read(box: Box, address: Any, parts: int) -> list[Words]:
    """Reads a box from shared memory. It has two parts if gate and up alternate in it."""
    if parts == 1:
        return [[word for row in _half_rows(box, address) for word in _ptx(_LOAD_MATRIX, 4, row)]]
    pairs = [_transposed(*_ptx(_LOAD_PAIR, 2, at)) for at in _pair_addresses(box, address)]
    return [list(part) for part in zip(*pairs)]


def write(box: Box, address: Any, parts: list[Words]) -> None:
    if len(parts) == 1:
        for i, row in enumerate(_half_rows(box, address)):
            _ptx(_STORE_MATRIX, 0, row, *parts[0][4 * i : 4 * i + 4])
    else:
        for at, gates, ups in zip(_pair_addresses(box, address), *parts):
            _ptx(_STORE_PAIR, 0, at, *_transposed(gates, ups))


def _half_rows(box: Box, address: Any) -> list[Any]:
    """For every 16 columns, the 16 bytes that this lane names to ldmatrix or stmatrix."""
    lane = cute.arch.lane_idx()
    offset = lane % ROWS * (box.bytes // ROWS) + lane // ROWS * 16
    return [address + box.swizzled(offset + 32 * i) for i in range(box.columns // 16)]


def _pair_addresses(box: Box, address: Any) -> list[Any]:
    """For each word of a part, the 8 bytes that hold its two gates and ups."""
    lane, row_bytes = cute.arch.lane_idx(), box.bytes // ROWS
    offset = lane // 4 * row_bytes + lane % 4 * 8
    return [
        address + box.swizzled(offset + 32 * i) + row * row_bytes
        for i in range(box.columns // 16)
        for row in (0, 8)
    ]


def _transposed(first: Any, second: Any) -> list[Any]:
    """From words (a, b) and (c, d) to (a, c) and (b, d)."""
    return [Int32(cute.arch.prmt(first, second, selector)) for selector in (0x5410, 0x7632)]


def _ptx(instruction: str, results: int, *operands: Any) -> Any:
    return cute.arch.inline_ptx(
        instruction, write_only_types=[Int32] * results, read_only_args=list(operands)
    )
