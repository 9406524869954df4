"""A warp's 16 rows of a tile, as the tensor cores spread them over its threads.

A word is a register with two neighbouring 16-bit columns. For every 8 columns a thread has two: one
from the upper 8 rows, then one from the lower. A box of 8 rows has only one of the two.
"""

import functools
import itertools
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, cute

from fused_act.backends.cute.arithmetic import Lanes, rounded
from fused_act.backends.cute.compilation import DTYPES
from fused_act.backends.cute.gemm.tiles import WARPS
from fused_act.backends.cute.gemm.tma import Box

ROWS = 16
MMA_M = WARPS * ROWS

Words = list[Any]

_HALF_OVERFLOW = 65520.0  # the least number that float16 rounds to infinity
_ONE = 127 << 23  # as a float32's bits

_LOAD_MATRIX = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];"
STORE_MATRIX = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};"
_LOAD_PAIR = "ld.shared.v2.b32 {{$w0}, {$w1}}, [{$r0}];"
_STORE_PAIR = "st.shared.v2.b32 [{$r0}], {{$r1}, {$r2}};"


def items(registers: Any) -> list[Any]:
    return [registers[i] for i in range(cute.size(registers.shape))]


def packed(lanes: Lanes, dtype: torch.dtype) -> Words:
    return items(cute.recast_tensor(rounded(lanes, DTYPES[dtype]), Int32))


def unpacked(words: Words, dtype: torch.dtype) -> Lanes:
    if dtype == torch.bfloat16:  # a conversion would take two instructions for the upper half
        halves = (half for word in words for half in (word << 16, word & -(1 << 16)))
        return [Int32(half).bitcast(Float32) for half in halves]
    registers = cute.make_rmem_tensor(len(words), Int32)
    for i, word in enumerate(words):
        registers[i] = word
    return items(cute.recast_tensor(registers, DTYPES[dtype]).load().to(Float32))


def shrink_rows(accumulators: Any) -> Lanes:
    """Divides each of a thread's rows by a power of two, which is 1 unless float16 would overflow.

    Returns those divisors, from the top row down. Each thread has its own, for its own columns.
    """
    divisors = []
    for block, half in itertools.product(range(accumulators.shape[1]), range(2)):
        row = accumulators[(None, half, None), block, 0]
        largest = functools.reduce(cute.arch.fmax, map(cute.math.abs, items(row)))
        # Its exponent alone, less 14, which brings it between 2¹⁴ and 2¹⁵.
        power = (Float32(largest).bitcast(Int32) & 255 << 23) - (14 << 23)
        bits = Int32(cutlass.select_(largest >= _HALF_OVERFLOW, power, Int32(_ONE)))
        row.store(row.load() * (2 * _ONE - bits).bitcast(Float32))
        divisors.append(bits.bitcast(Float32))
    return divisors


def by_row(values: Lanes, box: Box) -> Lanes:
    """A value for each of a thread's rows in a box, in the order of the box's lanes."""
    return [values[row // 8] for row, _ in corners(box) for _ in range(2)]


def by_column(vector: Any, first: Any, box: Box) -> Lanes:
    """A value for each column, in the order of a box's lanes. Past its end, the last one."""
    own, last = first + 2 * (cute.arch.lane_idx() % 4), cute.size(vector) - 1
    pairs = [
        [vector[cutlass.min(own + group + i, last)].to(Float32) for i in range(2)]
        for group in range(0, box.columns, 8)
    ]
    return [lane for pair in pairs for lane in box.rows // 8 * pair]


def corners(box: Box) -> list[tuple[int, int]]:
    """The first row and column of each word's 8 × 8 matrix."""
    return [(row, column) for column in range(0, box.columns, 8) for row in range(0, box.rows, 8)]


def read(box: Box, address: Any, parts: int) -> list[Words]:
    """Reads a box from shared memory. It has two parts if gate and up alternate in it."""
    if parts == 1:
        return [[word for at in _matrix_rows(box, address) for word in ptx(_LOAD_MATRIX, 4, at)]]
    pairs = [_transposed(*ptx(_LOAD_PAIR, 2, at)) for at in _pair_addresses(box, address)]
    return [list(part) for part in zip(*pairs)]


def write(box: Box, address: Any, parts: list[Words]) -> None:
    if len(parts) == 1:
        for i, at in enumerate(_matrix_rows(box, address)):
            ptx(STORE_MATRIX, 0, at, *parts[0][4 * i : 4 * i + 4])
    else:
        for at, gates, ups in zip(_pair_addresses(box, address), *parts):
            ptx(_STORE_PAIR, 0, at, *_transposed(gates, ups))


def deinterleaved(first: Any, second: Any) -> Words:
    """From the (gate, up) words of two runs of four columns, to the gates' word and the ups'.

    Lane q of a quad has column q of each run, and needs columns 2q and 2q + 1 of the eight.
    """
    lane = cute.arch.lane_idx()
    odd, upper = lane % 2 == 1, lane % 4 >= 2
    source = lane - lane % 4 + lane % 2 * 2 + lane // 2 % 2
    one = cute.arch.shuffle_sync(Int32(cutlass.select_(odd, second, first)), source)
    other = cute.arch.shuffle_sync(Int32(cutlass.select_(odd, first, second)), source ^ 1)
    swap = Int32(cutlass.select_(upper, Int32(0x4444), Int32(0)))
    return [Int32(cute.arch.prmt(one, other, swap ^ selector)) for selector in (0x5410, 0x7632)]


def _matrix_rows(box: Box, address: Any) -> list[Any]:
    """For every four words, the 16 bytes that this lane names to ldmatrix or stmatrix."""
    lane = cute.arch.lane_idx()
    row, byte = lane % box.rows, lane // box.rows * 16
    return [address + box.offset(row, byte, 2 * at) for _, at in corners(box)[::4]]


def _pair_addresses(box: Box, address: Any) -> list[Any]:
    """For each word of a part, the 8 bytes that hold its two gates and ups."""
    lane = cute.arch.lane_idx()
    return [
        address + box.offset(lane // 4 + row, lane % 4 * 8, 4 * column)
        for row, column in corners(box._replace(columns=box.columns // 2))
    ]


def _transposed(first: Any, second: Any) -> list[Any]:
    """From words (a, b) and (c, d) to (a, c) and (b, d)."""
    return [Int32(cute.arch.prmt(first, second, selector)) for selector in (0x5410, 0x7632)]


def ptx(instruction: str, results: int, *operands: Any) -> Any:
    return cute.arch.inline_ptx(
        instruction, write_only_types=[Int32] * results, read_only_args=list(operands)
    )
