"""The K loop: one warpgroup multiplies the pipeline's stages into a tile of accumulators."""

from typing import Any

import cutlass
from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fused_act.backends.cute.compilation import DTYPES
from fused_act.backends.cute.gemm.fragments import MMA_M
from fused_act.backends.cute.gemm.pipeline import KernelSegment, Pipeline

_MMA_K = 16


class Mainloop:
    """Each segment has a loop of its own, since wgmma encodes the dtype and B's orientation."""

    def __init__(self, pipeline: Pipeline, segments: tuple[KernelSegment, ...], share: Any) -> None:
        """``share`` says which part of the tile's rows this warpgroup has, if it has not all."""
        self._pipeline, self._segments, self._share = pipeline, segments, share

    def make_accumulators(self) -> Any:
        first = self._segments[0]
        shape = _mma(first).partition_shape_C((first.tile.m // first.tile.sharers, first.tile.n))
        return cute.make_rmem_tensor(shape, Float32)

    def multiply(self, accumulators: Any, steps: list[Any], stage: Any, phase: Any) -> Any:
        """Issues each segment's steps. Returns the last stage, which ``finish`` must be given."""
        self._await(stage, phase)
        self._issue(accumulators, 0, stage, range(self._slices(0)), overwrite=True)
        for i, count in enumerate(steps):
            stage, phase = self._accumulate(accumulators, i, count, stage, phase)
        return stage

    def finish(self, stage: Any) -> None:
        warpgroup.wait_group(0)
        self._pipeline.release(stage)

    @cute.jit
    def _accumulate(self, accumulators: Any, i: int, steps: Any, stage: Any, phase: Any) -> Any:
        """Segment ``i``, less the tile's first step. It starts and ends with a stage in flight."""
        for _ in cutlass.range(int(i == 0), steps, unroll=1):
            previous = stage
            stage, phase = self._pipeline.advance(stage, phase)
            self._await(stage, phase)
            # Releasing the previous stage after this one's first slice, not its last, gives the
            # producer a head start. With the backward's four stages that is worth 1 to 2%.
            self._issue(accumulators, i, stage, range(1))
            warpgroup.wait_group(1)
            self._pipeline.release(previous)
            self._issue(accumulators, i, stage, range(1, self._slices(i)))
        return stage, phase

    def _slices(self, i: int) -> int:
        return self._segments[i].depth // _MMA_K

    def _await(self, stage: Any, phase: Any) -> None:
        cute.arch.mbarrier_wait(self._pipeline.full(stage), phase)
        warpgroup.fence()

    def _issue(
        self, accumulators: Any, i: int, stage: Any, slices: range, overwrite: bool = False
    ) -> None:
        segment = self._segments[i]
        mma, address = _mma(segment), self._pipeline.address(stage)
        own = mma.get_slice(0)
        rows = segment.a_box._replace(rows=segment.tile.m // segment.tile.sharers)
        a = mma.make_fragment_A(own.partition_A(rows.shared(address + self._share * rows.bytes)))
        b = segment.b_box.shared(address + segment.a_box.bytes, len(segment.b))
        b = mma.make_fragment_B(own.partition_B(b))
        for k in slices:
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
            cute.gemm(mma, accumulators, a[None, None, k], b[None, None, k], accumulators)
        warpgroup.commit_group()


def _mma(segment: KernelSegment) -> Any:
    operation = warpgroup.MmaF16BF16Op(
        DTYPES[segment.a.dtype],
        Float32,
        (MMA_M, segment.tile.n, _MMA_K),
        warpgroup.OperandSource.SMEM,
        *(
            OperandMajorMode.MN if operand.transposed else OperandMajorMode.K
            for operand in (segment.a, segment.b[0])
        ),
    )
    return cute.make_tiled_mma(operation)
