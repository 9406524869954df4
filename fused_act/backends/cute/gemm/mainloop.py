"""The K loop: one warpgroup multiplies the pipeline's stages into a tile of accumulators."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fused_act.backends.cute.compilation import DTYPES
from fused_act.backends.cute.gemm.fragments import MMA_M
from fused_act.backends.cute.gemm.pipeline import KernelSegment, Pipeline
from fused_act.backends.cute.gemm.scales import FinalScales, TileScales

_MMA_K_BYTES = 32


class Mainloop:
    """Each segment has a loop of its own, since wgmma encodes the dtype and B's orientation."""

    def __init__(self, pipeline: Pipeline, segments: tuple[KernelSegment, ...], share: Any) -> None:
        """``share`` says which part of the tile's rows this warpgroup has, if it has not all."""
        self._pipeline, self._segments, self._share = pipeline, segments, share

    def begin(self, position: Any) -> None:
        """What can be done before the tile is located, and before this consumer's turn."""

    def multiply(
        self,
        steps: list[Any],
        scales: list[TileScales],
        start: tuple[Any, Any],
        hand_over: Callable[[], None],
    ) -> Any:
        """Gives the accumulators. It calls ``hand_over`` as soon as its last wgmma is issued."""
        accumulators, (stage, phase) = self._registers(), start
        # Only the first segment can be FP8. Its scales must apply before any other is added.
        final = FinalScales(scales[0]) if self._segments[0].scales else None
        for i, count in enumerate(steps):
            if starts := i == 0 or (i == 1 and final is not None):
                self._await(stage, phase)
                self._issue(accumulators, i, stage, self._slices(i), overwrite=i == 0)
            stage, phase = self._accumulate(accumulators, i, int(starts), count, stage, phase)
            if is_last := i == len(steps) - 1:
                hand_over()
            if is_last or (i == 0 and final):
                warpgroup.wait_group(0)
                self._pipeline.release(stage)
                stage, phase = self._pipeline.advance(stage, phase)
            if i == 0 and final:
                final.apply(accumulators)
        return accumulators

    @cute.jit
    def _accumulate(
        self, accumulators: Any, i: int, first: int, steps: Any, stage: Any, phase: Any
    ) -> Any:
        """Segment ``i`` from step ``first``. It starts and ends with a stage in flight."""
        for _ in cutlass.range(first, steps, unroll=1):
            previous = stage
            stage, phase = self._pipeline.advance(stage, phase)
            self._await(stage, phase)
            # Releasing the previous stage after this one's first slice, not its last, gives the
            # producer a head start. With the backward's four stages that is worth 1 to 2%.
            self._issue(accumulators, i, stage, self._slices(i)[:1])
            warpgroup.wait_group(1)
            self._pipeline.release(previous)
            self._issue(accumulators, i, stage, self._slices(i)[1:])
        return stage, phase

    def _registers(self, width: int | None = None) -> Any:
        """For this consumer's rows, and so many of the tile's columns."""
        first = self._segments[0]
        shape = first.tile.m // first.tile.sharers, width or first.tile.n
        return cute.make_rmem_tensor(_mma(first, shape[1]).partition_shape_C(shape), Float32)

    def _slices(self, i: int) -> range:
        segment = self._segments[i]
        return range(segment.depth * segment.a.dtype.itemsize // _MMA_K_BYTES)

    def _await(self, stage: Any, phase: Any) -> None:
        cute.arch.mbarrier_wait(self._pipeline.full(stage), phase)
        warpgroup.fence()

    def _issue(
        self,
        target: Any,
        i: int,
        stage: Any,
        slices: range,
        overwrite: bool = False,
        piece: int = 0,
    ) -> None:
        """A target that is narrower than the tile gets that piece of its columns."""
        segment, width = self._segments[i], 2 * cute.size(target, mode=[0])
        mma, address = _mma(segment, width), self._pipeline.address(stage)
        own = mma.get_slice(0)
        rows = segment.a_box._replace(rows=segment.tile.m // segment.tile.sharers)
        a = mma.make_fragment_A(own.partition_A(rows.shared(address + self._share * rows.bytes)))
        b = segment.b_box.shared(address + segment.a_box.bytes, len(segment.b))
        b = mma.make_fragment_B(own.partition_B(b))
        for k in slices:
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
            columns = cute.append_ones(b[None, piece, k], up_to_rank=2)
            cute.gemm(mma, target, a[None, None, k], columns, target)
        warpgroup.commit_group()


def _mma(segment: KernelSegment, width: int) -> Any:
    dtype = DTYPES[segment.a.dtype]
    arguments = (
        Float32,
        (MMA_M, width, _MMA_K_BYTES // segment.a.dtype.itemsize),
        warpgroup.OperandSource.SMEM,
        *(
            OperandMajorMode.MN if operand.transposed else OperandMajorMode.K
            for operand in (segment.a, segment.b[0])
        ),
    )
    if segment.scales:
        return cute.make_tiled_mma(warpgroup.MmaF8Op(dtype, dtype, *arguments))
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(dtype, *arguments))
