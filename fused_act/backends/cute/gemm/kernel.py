"""The GEMM's kernel: persistent and warp-specialised, with consumers in ping-pong.

A CTA has three or four warpgroups, and the scheduler gives it its tiles. The last warpgroup, the
producer, runs the loader. The others take turns at the mainloop, each with a whole tile of its own,
so that epilogues run while another consumer has the tensor cores. Cooperative consumers instead
split every tile, as FP8 with promotion needs.
"""

from typing import Any

import cutlass
from cutlass import Int32, cute

from fused_act.backends.architectures import HOPPER
from fused_act.backends.cute import compilation
from fused_act.backends.cute.gemm import loader, scales, tiles, tma
from fused_act.backends.cute.gemm.arguments import GemmShape, NamedArguments
from fused_act.backends.cute.gemm.declaration import GemmDeclaration
from fused_act.backends.cute.gemm.epilogue import Epilogue
from fused_act.backends.cute.gemm.kinds import WarpTile
from fused_act.backends.cute.gemm.mainloop import Mainloop
from fused_act.backends.cute.gemm.pipeline import KernelSegment, Pipeline
from fused_act.backends.cute.gemm.promotion import PromotingMainloop
from fused_act.backends.cute.gemm.scheduler import (
    DepthGroupScheduler,
    RowGroupScheduler,
    TileScheduler,
)
from fused_act.backends.cute.gemm.tiles import WARPS

# A consumer's and the producer's registers, by the consumers' number and whether there are groups.
_REGISTERS = {(2, False): (240, 24), (2, True): (232, 40), (3, False): (160, 24)}
_BARRIERS_BYTES = 1024
_MAX_STORE_SLOTS = 4


class GemmKernel:
    """``epilogue(Σ a @ b.T)`` over the segments, with gate's and up's accumulators side by side."""

    def __init__(self, declared: GemmDeclaration) -> None:
        self._declared, self.tile = declared, declared.tile
        self.segments = tuple(KernelSegment(*each, self.tile) for each in declared.segments)
        self.grouping = self.segments[0].a.grouping  # whether groups divide A's rows or its columns
        self.stage_bytes = (self.tile.m + self.tile.n) * tiles.STEP_BYTES
        # Groups and FP8 make short K loops, so memory that no stage can use goes to their stores.
        most = _MAX_STORE_SLOTS if self.grouping or self.segments[0].scales else 1
        epilogues = [Epilogue(declared, slots) for slots in range(most, 0, -1)]
        self.epilogue = max(epilogues, key=self._stages_beside)
        self.stages = self._stages_beside(self.epilogue)

    def _other_bytes(self, epilogue: Epilogue) -> int:
        return self.tile.consumers * WARPS * epilogue.staging_bytes + _BARRIERS_BYTES

    def _stages_beside(self, epilogue: Epilogue) -> int:
        return (HOPPER.shared_bytes - self._other_bytes(epilogue)) // self.stage_bytes

    def launch(self, addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        named = dict(zip(self._declared.integer_names, integers))
        arguments = NamedArguments(dict(zip(self._declared.address_names, addresses)), named)
        m, n = Int32(named["m"]), Int32(named["n"])
        ks = tuple(Int32(named[f"k{i}"]) for i in range(len(self.segments)))
        b_rows = 2 * n if self.epilogue.chunks.interleaved else n
        maps = [
            loader.bind(segment, arguments, m, b_rows, k) for segment, k in zip(self.segments, ks)
        ]
        tensors = self.epilogue.bind(arguments, m, n)
        factors = [scales.bind(segment, arguments) for segment in self.segments]
        fields = [
            name for name in ("tiles", "tile_bounds", "bounds") if name in arguments.addresses
        ]
        routing = [*map(arguments.indices, fields), Int32(named["groups"])] if fields else []
        kind = {None: "gemm", "rows": "grouped_gemm"}.get(self.grouping, "weight_gradient")
        name = f"{self._declared.arithmetic.math.name}_{kind}"
        compilation.name_in_profiles(GemmKernel._kernel, name)
        words = tuple(segment.words(k) for segment, k in zip(self.segments, ks))
        shape = GemmShape(m, n, words, Int32(named["raster_group"]))
        self._kernel(maps, factors, tensors, shape, scalars, routing).launch(
            grid=[Int32(named["ctas"])],
            block=[32 * WARPS * (self.tile.consumers + 1)],
            cluster=[self.tile.cluster, 1, 1],
            smem=self.stages * self.stage_bytes + self._other_bytes(self.epilogue),
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def _kernel(
        self, maps: Any, factors: Any, tensors: Any, shape: Any, scalars: Any, routing: Any
    ) -> None:
        _Cta(self, maps, factors, tensors, shape, scalars, routing).run()


class _Cta:
    """The device's code."""

    def __init__(
        self,
        gemm: GemmKernel,
        maps: Any,
        factors: Any,
        tensors: Any,
        shape: Any,
        scalars: Any,
        routing: Any,
    ) -> None:
        self._maps, self._factors, self._routing = maps, factors, routing
        self._gemm, self._shape, gathers = gemm, shape, gemm.segments[0].gathers
        self._epilogue, self._tensors, self._scalars = gemm.epilogue, tensors, scalars
        self._warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self._tile = tile = gemm.tile
        consumer = self._warp // WARPS
        self._turn = Int32(0) if tile.cooperative else consumer
        self._share = consumer if tile.cooperative else 0
        self._turns, self._consumer_warps = tile.turns, tile.consumers * WARPS
        self._producer_warps = WARPS if gathers else 1
        self._registers = _REGISTERS[tile.consumers, gemm.grouping is not None]

        # Shared memory holds the stages, each consumer warp's staging area, and the barriers. Its
        # address is made opaque, or the mainloop would read a special register in every step.
        start = cute.arch.get_dyn_smem(cutlass.Int8, tma.ALIGNMENT).toint()
        start = cute.arch.make_warp_uniform(start)
        self._staging = start + gemm.stages * gemm.stage_bytes
        barriers = self._staging + self._consumer_warps * gemm.epilogue.staging_bytes

        fillers = 1 + 32 * WARPS * gathers
        self._pipeline = Pipeline(
            gemm.stages, gemm.stage_bytes, tile.cluster, tile.sharers, fillers, start, barriers
        )
        mainloop = PromotingMainloop if gemm.segments[0].promoted else Mainloop
        self._mainloop = mainloop(self._pipeline, gemm.segments, self._share)

    @cute.jit
    def run(self) -> None:
        if cute.arch.thread_idx()[0] == 0:
            self._initialise_barriers()
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.sync_threads()
        cute.arch.cluster_wait()
        # All the above may overlap the end of the stream's previous kernel.
        cute.arch.griddepcontrol_wait()

        if self._warp < self._consumer_warps:
            cute.arch.setmaxregister_increase(self._registers[0])
            self._schedule()
            self._consume()
        else:
            cute.arch.setmaxregister_decrease(self._registers[1])
            if self._warp < self._consumer_warps + self._producer_warps:
                self._produce()

    def _schedule(self) -> None:
        """Each role does this for itself, or it would have to fit the producer's registers."""
        gemm, routing = self._gemm, self._routing
        sizes = gemm.tile, gemm.epilogue.chunks.tile_n, self._shape
        if gemm.grouping is None:
            self._scheduler = TileScheduler(*sizes)
        elif gemm.grouping == "rows":
            self._scheduler = RowGroupScheduler(*sizes, routing)
        else:
            self._scheduler = DepthGroupScheduler(*sizes, routing, gemm.segments[0].b[0])

    def _load(self, stage: Any, phase: Any) -> Any:
        self._schedule()
        parts = self._pipeline, self._gemm.segments, self._maps, self._shape, self._scheduler
        if self._gemm.segments[0].gathers:
            return loader.GatheringLoader(*parts, warp=self._warp % WARPS).run(stage, phase)
        return loader.TmaLoader(*parts).run(stage, phase)

    def _epilogue_barriers(self, warp: Any) -> Any:
        """The address of a warp's barriers. They follow the pipeline's, which has two a stage."""
        index = 2 * self._pipeline.stages + warp * self._epilogue.barriers
        return self._pipeline.barriers + index * tma.BARRIER_BYTES

    def _initialise_barriers(self) -> None:
        self._pipeline.initialise()
        for slot in range(self._consumer_warps * self._epilogue.barriers):
            cute.arch.mbarrier_init(tma.barrier_at(self._epilogue_barriers(0), slot), 1)

    @cute.jit
    def _produce(self) -> None:
        # The phase is such that the first pass finds every stage empty.
        stage, phase = self._load(Int32(0), Int32(1))
        # The CTA must outlive its neighbour's last signals to it.
        for _ in cutlass.range(self._pipeline.stages, unroll=1):
            cute.arch.mbarrier_wait(self._pipeline.empty(stage), phase)
            stage, phase = self._pipeline.advance(stage, phase)

    @cute.jit
    def _consume(self) -> None:
        scheduler = self._scheduler
        first = scheduler.first + self._turn * scheduler.stride
        # In the ring, where each consumer skips the others' stages.
        position = scheduler.steps_from(scheduler.first, self._turn)
        finished = Int32(0)
        for number in cutlass.range(first, scheduler.end, self._turns * scheduler.stride, unroll=1):
            position %= 2 * self._pipeline.stages
            self._work_on_tile(number, position, finished)
            position, finished = (
                position + self._scheduler.steps_from(number, self._turns),
                finished + 1,
            )
        tma.wait_for_stores()

    def _work_on_tile(self, number: Any, position: Any, finished: Any) -> None:
        self._mainloop.begin(position)
        place, shape = self._scheduler.locate(number), self._shape
        row, column, group, _ = place
        if self._gemm.grouping == "rows":
            shape = shape._replace(m=group.size)
        tensors = self._tensors if group is None else self._epilogue.part_of(self._tensors, group)
        tile = WarpTile(
            self._epilogue.chunks,
            shape,
            self._staging + self._warp * self._epilogue.staging_bytes,
            self._epilogue_barriers(self._warp),
            self._epilogue.staging_bytes,
            self._warp % WARPS,
            (row * self._tile.sharers + self._share, column),
            finished,
        )
        self._epilogue.start(tile, tensors, self._scalars)
        steps, segments = self._scheduler.steps_of(place), zip(self._gemm.segments, self._factors)
        own = [scales.TileScales(*each, tile, group) for each in segments]
        start = self._pipeline.at(position)
        self._await_turn(number)
        accumulators = self._mainloop.multiply(steps, own, start, lambda: self._hand_over(number))
        self._epilogue.finish(accumulators)

    @cute.jit
    def _await_turn(self, number: Any) -> None:
        if (number > self._scheduler.first) & (self._turns > 1):
            cute.arch.barrier(**_turn_of(self._turn))

    @cute.jit
    def _hand_over(self, number: Any) -> None:
        if (number + self._scheduler.stride < self._scheduler.end) & (self._turns > 1):
            cute.arch.barrier_arrive(**_turn_of((self._turn + 1) % self._turns))


def _turn_of(consumer: Any) -> dict[str, Any]:
    return {"barrier_id": 1 + consumer, "number_of_threads": 2 * 32 * WARPS}
