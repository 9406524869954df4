"""FP8's K loop with promotion: each step's product is scaled and added to float32 accumulators.

Registers hold the product of one piece of the tile's columns. A consumer waits for it, and while
it adds that up, the other consumer's wgmmas run. So the two must be cooperative.

16-bit segments go the same way. If wgmma wrote the accumulators, each would lie in the register
bank of its product, and every step's additions would conflict.
"""

import itertools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, cute
from cutlass.cute.nvgpu import warpgroup

from fused_act.backends.cute.gemm.mainloop import Mainloop
from fused_act.backends.cute.gemm.scales import FinalScales, StepScales, TileScales

_MAX_PIECE = 128  # columns


class PromotingMainloop(Mainloop):
    def begin(self, position: Any) -> None:
        """The first wgmmas run while the tile is located and its scales are read."""
        columns = self._segments[0].tile.n
        self._width = min(columns, _MAX_PIECE)
        self._product, self._pieces = self._registers(self._width), columns // self._width
        self._start(0, *self._pipeline.at(position))

    def multiply(
        self,
        steps: list[Any],
        scales: list[TileScales],
        start: tuple[Any, Any],
        hand_over: Callable[[], None],
    ) -> Any:
        accumulators, (stage, phase) = self._registers(), start
        accumulators.fill(0.0)
        for i, count in enumerate(steps):
            if i:
                self._start(i, stage, phase)
            self._scales, final = StepScales(scales[i], count), FinalScales(scales[i])
            stage, phase = self._promote(accumulators, i, count, stage, phase)
            final.apply(accumulators)
        if self._segments[0].a.grouping == "tiles":
            _clear_if(scales[0].group.size == 0, accumulators)
        return accumulators

    def _start(self, i: int, stage: Any, phase: Any) -> None:
        self._await(stage, phase)
        self._issue(self._product, i, stage, self._slices(i), overwrite=True)

    @cute.jit
    def _promote(self, accumulators: Any, i: int, steps: Any, stage: Any, phase: Any) -> Any:
        for step in cutlass.range(steps - 1, unroll=1):
            stage, phase = self._step(accumulators, i, step, stage, phase, is_last=False)
        return self._step(accumulators, i, steps - 1, stage, phase, is_last=True)

    def _step(
        self, accumulators: Any, i: int, step: Any, stage: Any, phase: Any, is_last: bool
    ) -> Any:
        """It starts with its first piece in flight, and ends with the next step's.

        So only additions lie between two pieces. Waiting for the stage there too was 6% slower.
        """
        following, next_phase = self._pipeline.advance(stage, phase)
        self._scales.advance(step, is_last)
        for piece in range(self._pieces):
            ends = piece == self._pieces - 1
            if ends and not is_last:
                cute.arch.mbarrier_wait(self._pipeline.full(following), next_phase)
            warpgroup.wait_group(0)
            if ends:
                self._pipeline.release(stage)
            self._add(accumulators, piece)
            if not (ends and is_last):
                source, then = (following, 0) if ends else (stage, piece + 1)
                warpgroup.fence()
                self._issue(self._product, i, source, self._slices(i), overwrite=True, piece=then)
        return following, next_phase

    def _add(self, accumulators: Any, piece: int) -> None:
        runs = self._width // 8
        for run, half, column in itertools.product(range(runs), range(2), range(2)):
            own = accumulators[(None, half, piece * runs + run), 0, 0]
            term = self._product[(column, half, run), 0, 0]
            factor = self._scales.factor(half, piece * runs + run)
            own[column] = _in_order("fma" if factor else "add", term, *factor, own[column])


@cute.jit
def _clear_if(condition: Any, accumulators: Any) -> None:
    if condition:
        accumulators.fill(0.0)


def _in_order(operation: str, *operands: Any) -> Any:
    """As assembly it keeps its place. LLVM would sink it below the next wgmma, and so spill."""
    names = ", ".join(f"{{$r{i}}}" for i in range(len(operands)))
    code = f"{operation}.rn.f32 {{$w0}}, {names};"
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=list(operands))
