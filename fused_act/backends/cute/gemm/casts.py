"""FP8 copies of the epilogue's outputs, as they are and transposed, with their scales.

A warp rounds its rows of 128 columns to 16 bits, and puts them in its staging area. From there a
quad of lanes takes the 128 numbers that share a scale: a row of its own warp, or a column of all
eight warps. Each lane gets two runs of 16 numbers, and so stores whole vectors.
"""

import functools
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint32, cute

from fused_act.backends.cute.arithmetic import Lanes
from fused_act.backends.cute.gemm import fragments, groups
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.fragments import ROWS, Words, ptx
from fused_act.backends.cute.gemm.kinds import Chunk, Chunking, OperandKind
from fused_act.backends.cute.gemm.tiles import WARPS
from fused_act.backends.problems import LARGEST_E4M3, MIN_AMAX, SCALE_BLOCK

_ROW_BYTES, _HALF = 2 * SCALE_BLOCK, SCALE_BLOCK // 2
_BARRIER = {"barrier_id": 4, "number_of_threads": 2 * WARPS * 32}  # those before are for turns
_FOUR = "{{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];"
_LOAD_ROW = f"ld.shared.v4.b32 {_FOUR}"
_LOAD_COLUMN = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {_FOUR}"
_TO_FP8 = (
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0};"
    "cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2}; mov.b32 {$w0}, {low, high}; }"
)
_IF = "{ .reg .pred inside; setp.ne.s32 inside, {$r0}, 0; @inside "
_STORE_RUN = _IF + "st.global.v4.b32 [{$r1}], {{$r2}, {$r3}, {$r4}, {$r5}}; }"
_STORE_SCALE = _IF + "st.global.f32 [{$r1}], {$r2}; }"


class Casts(OperandKind):
    """An operand's ``results`` has its output's index in the math, or −1 − that of an accumulator.

    Only cooperative consumers can transpose, since they hold 128 rows at the same time.
    """

    def __init__(self, chunks: Chunking, operands: list[KernelOperand]) -> None:
        super().__init__(chunks, operands)
        self._rows = ROWS if any(each.transposed for each in operands) else ROWS // 2
        self.staging_bytes = self._rows * _ROW_BYTES
        self._held: dict[int, list[Words]] = {}  # by result, and by chunk within the strip
        self._maxima: dict[tuple[int, int], Words] = {}  # of each of those rows, in each strip
        pair = "bf16x2" if chunks.dtype == torch.bfloat16 else "f16x2"
        self._max = f"max.NaN.xorsign.abs.{pair} {{$w0}}, {{$r0}}, {{$r1}};"

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        assert operand.scales
        address, stride = arguments.addresses[operand.name], arguments.integers[operand.name]
        return address, stride, arguments.scales(operand.scales)

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        address, stride, scales = tensor
        if operand.transposed:
            own = cute.domain_offset((0, group.first_tile), scales)
            return address + group.first_tile * SCALE_BLOCK, stride, own
        return address + group.start * stride, stride, cute.domain_offset((group.start, 0), scales)

    def take(self, chunk: Chunk, results: list[Lanes]) -> None:
        for i in dict.fromkeys(each.results[0] for each in self.operands):
            held = self._held.setdefault(i, [[] for _ in range(self.chunks.in_strip)])
            own = chunk.words[~i] if i < 0 else fragments.packed(results[i], self.chunks.dtype)
            held[chunk.down] += own
            # N is a multiple of 16. What the math made of the columns past it may be anything.
            runs = [self._largest(own[j : j + 2]) for j in range(0, len(own), 2)]
            left = self.tile.shape.n - chunk.column
            runs = [_or_zeros(16 * j < left, [run])[0] for j, run in enumerate(runs)]
            # The shuffles also keep the math here, between the other outputs' stores and loads.
            self._maxima.setdefault((i, chunk.down), []).append(
                self._of_lanes(self._largest(runs), 4)
            )

    def finish_strip(self, column: Any) -> None:
        """The results wait in registers for the second of two strips."""
        if len(next(iter(self._held.values()))[0]) < SCALE_BLOCK // 8:
            return
        (held, maxima), self._held, self._maxima = (self._held, self._maxima), {}, {}
        across = Int32(Uint32(column) // SCALE_BLOCK)
        # This adds 0, so that no address is computed ahead and crowds the K loop's registers. That
        # cost experts 4%. With transposes it is the epilogue that would then spill.
        self._lane = Int32(cute.arch.lane_idx() + (Uint32(column) >> 31) * (self._rows < ROWS))
        self._warp = self.tile.place[0] % 2 * WARPS + self.tile.warp
        for i, chunks in held.items():
            pairs = zip(self.operands, self.tensors)
            own = {each.transposed: (each, t) for each, t in pairs if each.results == (i,)}
            if self._rows == ROWS:
                cute.arch.barrier(**_BARRIER)  # Other warps have read the area.
            for down, words in enumerate(chunks):
                self._stage(words, down, is_masked=True in own)
                if False in own:
                    self._cast_rows(own[False][1], down, across, maxima[i, down])
            if True in own:
                cute.arch.barrier(**_BARRIER)
                self._cast_columns(*own[True], across)

    def _address(self, warp: Any, row: Any, piece: Any) -> Any:
        """Of 16 bytes. They are permuted so that neither rows nor columns meet a bank twice."""
        area = self.tile.staging + self.staging_offset + (warp - self._warp) * self.tile.stride
        return area + row * _ROW_BYTES + 16 * (piece ^ (row & 7) ^ (warp & 3) << 1)

    def _stage(self, words: Words, down: int, is_masked: bool) -> None:
        """Rows past the end become a transposed copy's padding."""
        lane = self._lane
        if is_masked:
            words = _or_zeros(self.tile.first_row(down) + lane // 4 < self.tile.shape.m, words)
        cute.arch.sync_warp()
        for i in range(0, len(words), 4):
            at = self._address(self._warp, 8 * down % self._rows + lane % 8, i + lane // 8)
            ptx(fragments.STORE_MATRIX, 0, at, *words[i : i + 4])
        cute.arch.sync_warp()

    def _cast_rows(self, tensor: Any, down: int, across: Any, maxima: Words) -> None:
        (address, stride, scales), own, quad = tensor, self._lane // 4, self._lane % 4
        row, column = self.tile.first_row(down) + own, across * SCALE_BLOCK + 16 * quad
        inside = [
            (row < self.tile.shape.m) & (column + at < self.tile.shape.n) for at in (0, _HALF)
        ]
        staged, scale = 8 * down % self._rows + own, self._scale(self._largest(maxima), lanes=1)
        runs = [
            [
                word
                for piece in (first, first + 1)
                for word in ptx(_LOAD_ROW, 4, self._address(self._warp, staged, piece + 2 * quad))
            ]
            for first in (0, _HALF // 8)
        ]
        self._store(runs, scale, address + row * stride + column, inside)
        _store_scale(inside[0] & (quad == 0), scales, row, across, scale)

    def _cast_columns(self, operand: KernelOperand, tensor: Any, across: Any) -> None:
        """Each warp takes 16 of them. N is a multiple of 128."""
        (address, stride, scales), own, quad = tensor, self._lane // 4, self._lane % 4
        columns = [self._read_column(2 * self._warp + i) for i in range(2)]
        largest = [self._largest([*first, *second]) for first, second in columns]
        if operand.is_block:
            factors = [self._scale_of_block(self._largest(largest))] * 2
        else:
            factors = [self._scale(each, lanes=4) for each in largest]
        down, first = self.tile.place[0] // 2, across * SCALE_BLOCK
        inside = (down * SCALE_BLOCK < self.tile.shape.m) & (first < self.tile.shape.n)
        for i, (runs, scale) in enumerate(zip(columns, factors)):
            column = first + 16 * self._warp + 8 * i + own
            at = address + column * stride + (down * SCALE_BLOCK + 16 * quad)
            self._store(runs, scale, at, [inside] * 2)
            if not operand.is_block:
                _store_scale(inside & (quad == 0), scales, column, down, scale)
        if operand.is_block:
            _store_scale(inside & (self._warp + self._lane == 0), scales, across, down, factors[0])

    def _read_column(self, piece: Any) -> list[Words]:
        """Lane q of a quad gets all 16 rows of warp q, and then those of warp 4 + q."""
        warp, row = self._lane % 8 // 2, self._lane // 8 * 2 + self._lane % 2
        return [
            [
                word
                for down in (0, 8)
                for word in ptx(_LOAD_COLUMN, 4, self._address(first + warp, down + row, piece))
            ]
            for first in (0, WARPS)
        ]

    def _largest(self, words: Words) -> Any:
        """In magnitude, for each half of a word. The signs mean nothing."""
        if len(words) == 1:
            return words[0]
        return ptx(self._max, 1, self._largest(words[::2]), self._largest(words[1::2]))

    def _of_lanes(self, word: Any, lanes: int) -> Any:
        for distance in (1 << i for i in range(lanes.bit_length() - 1)):
            word = self._largest([word, cute.arch.shuffle_sync_bfly(word, distance)])
        return word

    def _scale(self, largest: Any, lanes: int) -> Any:
        # The DSL would give both halves of a lone word one place.
        halves = fragments.unpacked([self._of_lanes(largest, lanes)] * 2, self.chunks.dtype)[:2]
        larger = functools.partial(cute.arch.fmax, nan=True)
        amax = functools.reduce(larger, map(cute.math.abs, halves), Float32(MIN_AMAX))
        # A correctly rounded division, without its branch. The maximum keeps an infinity.
        guess = amax * (1 / LARGEST_E4M3)
        rest = cute.math.fma(guess, Float32(-LARGEST_E4M3), amax)
        return cute.arch.fmax(cute.math.fma(rest, Float32(1 / LARGEST_E4M3), guess), guess * 0.5)

    def _scale_of_block(self, largest: Any) -> Any:
        largest = self._of_lanes(largest, 32)
        cute.arch.barrier(**_BARRIER)  # The areas are free again.
        ptx("st.shared.b32 [{$r0}], {$r1};", 0, self._address(self._warp, 0, 0), largest)
        cute.arch.barrier(**_BARRIER)
        found = ptx("ld.shared.b32 {$w0}, [{$r0}];", 1, self._address(self._lane % 8, 0, 0))
        return self._scale(found, lanes=8)

    def _store(self, runs: list[Words], scale: Any, address: Any, inside: list[Any]) -> None:
        inverse = cute.math.div(Float32(1), scale, full=True)
        for words, at, is_inside in zip(runs, (0, _HALF), inside):
            values = [each * inverse for each in fragments.unpacked(words, self.chunks.dtype)]
            data = [ptx(_TO_FP8, 1, *values[i : i + 4]) for i in range(0, 16, 4)]
            ptx(_STORE_RUN, 0, Int32(is_inside), address + at, *data)


def _or_zeros(condition: Any, words: Words) -> Words:
    return [Int32(cutlass.select_(condition, word, Int32(0))) for word in words]


def _store_scale(condition: Any, scales: Any, row: Any, column: Any, scale: Any) -> None:
    offset = Int64(row) * scales.stride[0] + Int64(column) * scales.stride[1]
    ptx(_STORE_SCALE, 0, Int32(condition), scales.iterator.toint() + 4 * offset, scale)
