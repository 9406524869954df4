"""The ring of stages in shared memory, which the loader fills and the mainloop drains."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from fused_act.backends.architectures import GemmTile
from fused_act.backends.cute.gemm import tma
from fused_act.backends.cute.gemm.declaration import KernelOperand, KernelScale
from fused_act.backends.cute.gemm.tiles import WARPS, step_of


class KernelSegment(NamedTuple):
    """For one step of it, a stage holds a box of A and then a box of each B."""

    a: KernelOperand  # (M, K)
    b: tuple[KernelOperand, ...]  # each (N, K): one, or the gate's and the up's
    depth: int  # of a step, beyond which its boxes are known to hold zeros
    scales: tuple[KernelScale, ...]  # in FP8: A's, and then each B's
    promoted: bool  # each step's product is scaled and added in float32
    tile: GemmTile

    @property
    def a_box(self) -> tma.Box:
        """A gathered B cannot be multicast, so the cluster then lies along N and shares A."""
        cluster = self.tile.cluster if self.b[0].gathered else 1
        return tma.Box(self.a.dtype, self.tile.m, step_of(self.a.dtype), self.a.transposed, cluster)

    @property
    def b_box(self) -> tma.Box:
        b, n = self.b[0], self.tile.n // len(self.b)
        cluster = 1 if b.gathered else self.tile.cluster
        return tma.Box(b.dtype, n, step_of(b.dtype), b.transposed, cluster)

    @property
    def boxes(self) -> list[tuple[KernelOperand, tma.Box, int]]:
        """Each operand with its box, and with that box's offset in a stage."""
        a_box, b_box = self.a_box, self.b_box
        b = [(each, b_box, a_box.bytes + i * b_box.bytes) for i, each in enumerate(self.b)]
        return [(self.a, a_box, 0), *b]

    def words(self, k: Any) -> Any:
        """A length along K in units of 16 bits, of which every step has as many."""
        return k // 2 if self.scales else k

    @property
    def gathers(self) -> bool:
        return self.a.gathered or self.b[0].gathered


@dataclass
class Pipeline:
    """Each side keeps a stage and a phase. The phase flips whenever the stage wraps around."""

    stages: int
    stage_bytes: int
    cluster: int
    sharers: int  # the consumers in a CTA that read each stage
    fillers: int  # the arrivals that fill a stage: TMA's, and one for each thread that gathers
    start: Any  # addresses in shared memory
    barriers: Any

    def initialise(self) -> None:
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.full(stage), self.fillers)
            cute.arch.mbarrier_init(self.empty(stage), WARPS * self.sharers * self.cluster)

    def address(self, stage: Any) -> Any:
        return self.start + stage * self.stage_bytes

    def full(self, stage: Any) -> Any:
        return tma.barrier_at(self.barriers, stage)

    def empty(self, stage: Any) -> Any:
        return tma.barrier_at(self.barriers, self.stages + stage)

    def at(self, position: Any) -> tuple[Any, Any]:
        """The stage and the phase, for a position within two rounds."""
        return position % self.stages, position // self.stages

    def advance(self, stage: Any, phase: Any) -> tuple[Any, Any]:
        wraps = stage == self.stages - 1
        return Int32(cutlass.select_(wraps, Int32(0), stage + 1)), phase ^ Int32(wraps)

    @cute.jit
    def release(self, stage: Any) -> None:
        """Every CTA of the cluster writes to this stage, so each is told."""
        lane = cute.arch.lane_idx()
        if lane < self.cluster:
            cute.arch.mbarrier_arrive(self.empty(stage), lane)
