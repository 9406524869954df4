"""Fills the pipeline with a tile's A and B through TMA, one segment after the other."""

from typing import Any, NamedTuple

import cutlass
from cutlass import cute

from fused_act.backends.cute.gemm import tma
from fused_act.backends.cute.gemm.arguments import GemmShape, NamedArguments
from fused_act.backends.cute.gemm.pipeline import KernelSegment, Pipeline


class SegmentMaps(NamedTuple):
    a: Any
    b: list[Any]


def bind(segment: KernelSegment, arguments: NamedArguments, m: Any, n: Any, k: Any) -> SegmentMaps:
    """Runs on the host, and makes a segment's tensor maps."""
    a = segment.a_box.tensor_map(arguments.matrix(segment.a, m, k))
    return SegmentMaps(a, [segment.b_box.tensor_map(arguments.matrix(b, n, k)) for b in segment.b])


class TmaLoader:
    """One whole warp runs it. Past a segment's K, TMA fills the last step with zeros."""

    def __init__(
        self, pipeline: Pipeline, segments: tuple[KernelSegment, ...], maps: Any, shape: GemmShape
    ) -> None:
        self._pipeline, self._segments, self._maps, self._shape = pipeline, segments, maps, shape

    def load_tile(self, index: Any, steps: list[Any], stage: Any, phase: Any) -> tuple[Any, Any]:
        """Takes the tile's (m, n) and each segment's steps. Returns the next stage and phase."""
        m, n = index
        # A block past M still loads B for its cluster. Its A may be any, and real rows arrive
        # sooner than zeros.
        m = cutlass.min(m, (self._shape.m - 1) // self._segments[0].tile.m)
        for i, count in enumerate(steps):
            stage, phase = self._load_segment(i, (m, n), count, stage, phase)
        return stage, phase

    @cute.jit
    def _load_segment(self, i: int, index: Any, steps: Any, stage: Any, phase: Any) -> Any:
        for step in cutlass.range(steps, unroll=1):
            cute.arch.mbarrier_wait(self._pipeline.empty(stage), phase)
            self._fill(stage, self._segments[i], self._maps[i], (*index, step))
            stage, phase = self._pipeline.advance(stage, phase)
        return stage, phase

    def _fill(self, stage: Any, segment: KernelSegment, maps: SegmentMaps, index: Any) -> None:
        (m, n, k), a_box, b_box = index, segment.a_box, segment.b_box
        full, address = self._pipeline.full(stage), self._pipeline.address(stage)
        tma.expect(full, self._pipeline.stage_bytes)
        a_box.load(maps.a, (m, k), address, full)
        for i, b in enumerate(maps.b):
            b_box.load(b, (n, k), address + a_box.bytes + i * b_box.bytes, full)
