"""Fills the pipeline with a tile's A and B, one segment after the other."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from fused_act.backends.cute.gemm import groups, tma
from fused_act.backends.cute.gemm.arguments import GemmShape, NamedArguments
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.gather import HELD_ROWS, LINE, Gather, GatheredMatrix
from fused_act.backends.cute.gemm.pipeline import KernelSegment, Pipeline
from fused_act.backends.cute.gemm.scheduler import TilePlace, TileScheduler
from fused_act.backends.cute.gemm.tiles import TILE_K

_UNROLLED = 4


def bind(segment: KernelSegment, arguments: NamedArguments, m: Any, n: Any, k: Any) -> list[Any]:
    """Runs on the host, and makes a tensor map for each of a segment's operands, or its like."""

    def source(operand: KernelOperand, box: tma.Box, size: Any) -> Any:
        if not operand.gathered:
            return box.tensor_map(arguments.matrix(operand, size, k))
        row_bytes = Int32(arguments.integers[operand.name] * operand.dtype.itemsize)
        width, tokens = (
            size if operand.transposed else segment.words(k),
            arguments.indices("tokens"),
        )
        return GatheredMatrix(arguments.addresses[operand.name], row_bytes, width, tokens)

    b = [source(each, segment.b_box, n) for each in segment.b]
    return [source(segment.a, segment.a_box, m), *b]


class _Copy(NamedTuple):
    """One box of each step of a tile."""

    box: tma.Box
    tensor_map: Any
    index: Any  # along M or N
    offset: int  # within the stage


class TmaLoader:
    """One whole warp runs it. Past a segment's K, TMA fills the last step with zeros."""

    def __init__(
        self,
        pipeline: Pipeline,
        segments: tuple[KernelSegment, ...],
        maps: Any,
        shape: GemmShape,
        scheduler: TileScheduler,
    ) -> None:
        self._pipeline, self._segments, self._maps, self._shape = pipeline, segments, maps, shape
        self._scheduler = scheduler

    @cute.jit
    def run(self, stage: Any, phase: Any) -> Any:
        """Loads all of the CTA's tiles. Returns the next stage and phase."""
        scheduler = self._scheduler
        for number in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
            stage, phase = self._load_tile(number, stage, phase)
        return stage, phase

    def _load_tile(self, number: Any, stage: Any, phase: Any) -> tuple[Any, Any]:
        place = self._scheduler.locate(number)
        if place.group is None:
            # A CTA past M still loads B for its cluster. Its A may be any, and real rows arrive
            # sooner than zeros.
            last = (self._shape.m - 1) // self._segments[0].tile.m
            place = place._replace(m=cutlass.min(place.m, last))
        for i, steps in enumerate(self._scheduler.steps_of(place)):
            self._aim(i, place)
            stage, phase = self._load_steps(0, steps, stage, phase)
        return stage, phase

    def _aim(self, i: int, place: TilePlace) -> None:
        segment = self._segments[i]
        self._shares, self._copies = (
            place.shares,
            [
                _Copy(
                    box,
                    groups.part_of_map(operand.grouping, source, place.group),
                    place[j > 0],
                    offset,
                )
                for j, ((operand, box, offset), source) in enumerate(
                    zip(segment.boxes, self._maps[i])
                )
                if not operand.gathered
            ],
        )

    @cute.jit
    def _load_steps(self, first: Any, end: Any, stage: Any, phase: Any) -> Any:
        for step in cutlass.range(first, end, unroll=1):
            cute.arch.mbarrier_wait(self._pipeline.empty(stage), phase)
            self._fill(stage, step)
            stage, phase = self._pipeline.advance(stage, phase)
        return stage, phase

    def _fill(self, stage: Any, step: Any) -> None:
        tma.expect(self._pipeline.full(stage), sum(copy.box.bytes for copy in self._copies))
        if self._shares is True:
            self._issue(stage, step)
        else:
            self._issue_shared_or_alone(stage, step)

    @cute.jit
    def _issue_shared_or_alone(self, stage: Any, step: Any) -> None:
        if self._shares != 0:
            self._issue(stage, step)
        else:
            self._issue(stage, step, alone=True)

    def _issue(self, stage: Any, step: Any, alone: bool = False) -> None:
        full, address = self._pipeline.full(stage), self._pipeline.address(stage)
        for box, tensor_map, index, offset in self._copies:
            box.load(tensor_map, (index, step), address + offset, full, alone)


class GatheringLoader(TmaLoader):
    """A warpgroup runs it, and its warps take turns at loading whatever is not gathered.

    That is one side of the first segment, and both of any other.
    """

    def __init__(self, *arguments: Any, warp: Any) -> None:
        super().__init__(*arguments)
        segment, sources, self._warp = self._segments[0], self._maps[0], warp
        self._side = int(segment.b[0].gathered)
        _, self._box, offset = segment.boxes[self._side]
        self._gather = Gather(sources[self._side], warp, self._pipeline.start + offset)

    @cute.jit
    def run(self, stage: Any, phase: Any) -> Any:
        """Tokens are asked for a whole tile early, since the copies wait for them."""
        scheduler = self._scheduler
        if scheduler.first < scheduler.end:
            place, tokens = self._look_ahead(scheduler.first)
            for number in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
                ahead = self._look_ahead(cutlass.min(number + scheduler.stride, scheduler.end - 1))
                stage, phase = self._gather_tile(place, tokens, stage, phase)
                place, tokens = ahead
        return stage, phase

    def _look_ahead(self, number: Any) -> tuple[TilePlace, Any]:
        place = self._scheduler.locate(number)
        first_row = 0 if self._box.transposed else place.m * HELD_ROWS
        return place, self._gather.tokens(place.group, first_row)

    def _gather_tile(self, place: TilePlace, tokens: Any, stage: Any, phase: Any) -> Any:
        self._place, (self._steps, *others) = place, self._scheduler.steps_of(place)
        self._aim(0, place)
        if self._box.transposed:
            self._first_column = place[self._side] * self._box.rows
            self._base = self._gather.column_address(self._first_column)
            return self._along_k(tokens, stage, phase)
        self._rows_left = self._gather.rows_left(place.group, place.m * HELD_ROWS)
        stage, phase = self._along_m(self._gather.row_addresses(tokens), stage, phase)
        for i, steps in enumerate(others, 1):
            self._aim(i, place)
            stage, phase = self._load_steps(0, steps, stage, phase)
        return stage, phase

    @cute.jit
    def _along_m(self, addresses: Any, stage: Any, phase: Any) -> Any:
        """Unrolled, so that most steps find their addresses at constant offsets."""
        for first in cutlass.range(0, self._steps, _UNROLLED, unroll=1):
            for i in cutlass.range_constexpr(_UNROLLED):
                stage, phase = self._step(addresses, first, i, stage, phase)
            addresses = [address + _UNROLLED * LINE for address in addresses]
        return stage, phase

    @cute.jit
    def _along_k(self, tokens: Any, stage: Any, phase: Any) -> Any:
        for first in cutlass.range(0, self._steps, HELD_ROWS // TILE_K, unroll=1):
            ahead = self._gather.tokens(self._place.group, first * TILE_K + HELD_ROWS)
            for i in cutlass.range_constexpr(HELD_ROWS // TILE_K):
                stage, phase = self._step(tokens, first, i, stage, phase)
            tokens = ahead
        return stage, phase

    @cute.jit
    def _step(self, rows: Any, first: Any, i: int, stage: Any, phase: Any) -> Any:
        if first + i < self._steps:
            cute.arch.mbarrier_wait(self._pipeline.empty(stage), phase)
            self._copy(rows, first, i, stage * self._pipeline.stage_bytes)
            self._fill(stage, first + i)
            stage, phase = self._pipeline.advance(stage, phase)
        return stage, phase

    @cute.jit
    def _fill(self, stage: Any, step: Any) -> None:
        cute.arch.cp_async_mbarrier_arrive_noinc(self._pipeline.full(stage))
        if self._warp == step & 3:
            TmaLoader._fill(self, stage, step)

    def _copy(self, rows: Any, first: Any, i: int, offset: Any) -> None:
        if self._box.transposed:
            where = self._box, self._base, self._first_column, offset
            self._gather.copy_columns(rows, i * TILE_K, *where)
        else:
            addresses = [address + i * LINE for address in rows]
            self._gather.copy_rows(addresses, self._rows_left, first + i, offset)
