"""The scales of an FP8 segment, which each consumer reads from global memory for itself."""

import itertools
import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from fused_act.backends.cute.gemm import groups
from fused_act.backends.cute.gemm.arguments import NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelScale
from fused_act.backends.cute.gemm.fragments import MMA_M
from fused_act.backends.cute.gemm.kinds import WarpTile
from fused_act.backends.cute.gemm.pipeline import KernelSegment
from fused_act.backends.problems import SCALE_BLOCK

_QUAD = 4  # lanes, which have the same rows
_WITHIN_QUAD = (32 - _QUAD) << 8 | 31  # has a shuffle count its lanes in runs of four
_LOAD = "{ .reg .b64 at; mad.wide.u32 at, {$r0}, {$r1}, {$r2}; ld.global.f32 {$w0}, [at]; }"


def bind(segment: KernelSegment, arguments: NamedArguments) -> list[Any]:
    """Runs on the host. A's scales, each B's, and the tokens of a gathered A."""
    tokens = [arguments.indices("tokens")] if segment.scales and segment.a.gathered else []
    return [*(arguments.scales(each.operand) for each in segment.scales), *tokens]


class TileScales(NamedTuple):
    """Where a warp finds a segment's scales for its part of a tile. Each is a vector along K."""

    segment: KernelSegment
    tensors: list[Any]  # from ``bind``
    tile: WarpTile
    group: Any

    def of_rows(self) -> list[Any]:
        """A's, for each of a thread's rows from the top down."""
        first, found = self.tile.first_row(0) + cute.arch.lane_idx() // _QUAD, []
        for block, half in itertools.product(range(0, self.tile.chunks.tile_m, MMA_M), (0, 8)):
            row = cutlass.min(first + (block + half), self.tile.shape.m - 1)
            row += self.group.start if self.segment.a.grouping == "rows" else 0
            if self.segment.a.gathered:
                row = cute.make_tensor(self.tensors[-1] + row, 1)[0]
            found.append(self._along_k(self.tensors[0][row, None]))
        return found

    def of_column(self, part: int, column: Any) -> Any:
        """One B's."""
        scale, tensor = self.segment.scales[1 + part], self.tensors[1 + part]
        row = cutlass.min(self.tile.first_column(0) + column, self.tile.shape.n - 1)
        own = groups.part_of(scale.operand.grouping, tensor, self.group)
        block = Int32(Uint32(scale.first_row + row * scale.step) // scale.rows)
        return self._along_k(own[block, None])

    def _along_k(self, vector: Any) -> Any:
        in_tiles = self.segment.a.grouping == "tiles"
        return cute.domain_offset(self.group.first_tile, vector) if in_tiles else vector


class StepScales:
    """Those that multiply each step's product: A's, and B's unless it has one for each row.

    Each lane of a quad holds those of one step in four. So a load serves four steps, and has the
    time of a whole step to arrive.
    """

    def __init__(self, scales: TileScales, steps: Any) -> None:
        sources, width = scales.of_rows() if scales.tensors else [], scales.tile.chunks.tile_n
        self._blocks: list[int] = []  # for each 8 columns of the accumulators, one of the sources
        for part, scale in enumerate(scales.segment.scales[1:]):
            for column in range(0, width if scale.rows > 1 else 0, 8):
                if _starts_block(scale, column, width):
                    sources.append(scales.of_column(part, column))
                self._blocks.append(len(sources) - 1)
        self._sources = [(4 * Int32(s.stride[0]), _kept(s.iterator.toint())) for s in sources]
        self._last, self._held = steps - 1, [cute.make_rmem_tensor(1, Float32) for _ in sources]
        self._load(0)

    def _load(self, first: Any) -> None:
        step = cutlass.min(first + cute.arch.lane_idx() % _QUAD, self._last)
        for held, source in zip(self._held, self._sources):
            held[0] = cute.arch.inline_ptx(
                _LOAD, write_only_types=[Float32], read_only_args=[step, *source]
            )

    @cute.jit
    def _refill(self, step: Any) -> None:
        if step & (_QUAD - 1) == _QUAD - 1:
            self._load(step + 1)

    def advance(self, step: Any, is_last: bool) -> None:
        """To each step in turn."""
        self._own = [
            cute.arch.shuffle_sync(held[0], step, mask_and_clamp=_WITHIN_QUAD)
            for held in self._held
        ]
        if not is_last:
            self._refill(step)

    def factor(self, row: int, run: int) -> list[Any]:
        """For one of a thread's rows, and 8 columns. A 16-bit segment has none."""
        own = self._own[row : row + 1]
        return [own[0] * self._own[self._blocks[run]]] if self._blocks else own


def _kept(address: Any) -> Any:
    """Hides where it comes from, or the K loop would compute it again."""
    return cute.arch.inline_ptx(
        "mov.b64 {$w0}, {$r0};", write_only_types=[Int64], read_only_args=[address]
    )


def _starts_block(scale: KernelScale, column: int, width: int) -> bool:
    """Whether that column of some tile has another scale than the one before it."""
    period = math.gcd(SCALE_BLOCK, width * scale.step)
    return not column or (scale.first_row + column * scale.step) % period < scale.step


class FinalScales:
    """Those that multiply the segment's whole sum: B's by row, and A's if no step has used them."""

    def __init__(self, scales: TileScales) -> None:
        segment, lane = scales.segment, cute.arch.lane_idx()
        self._rows = [] if segment.promoted else [each[0] for each in scales.of_rows()]
        self._columns = [
            scales.of_column(part, lane + column)[0]
            for part, scale in enumerate(segment.scales[1:])
            for column in range(0, scales.tile.chunks.tile_n if scale.rows == 1 else 0, 32)
        ]

    def apply(self, accumulators: Any) -> None:
        quad = cute.arch.lane_idx() % _QUAD
        for run, i in itertools.product(range(4 * len(self._columns)), range(2)):
            column = cute.arch.shuffle_sync(self._columns[run // 4], 2 * quad + (run % 4 * 8 + i))
            for block, half in itertools.product(range(accumulators.shape[1]), range(2)):
                factor = column * self._rows[2 * block + half] if self._rows else column
                accumulators[(i, half, run), block, 0] *= factor
