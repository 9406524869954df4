"""The GEMM's kernel: persistent and warp-specialised, with consumers in ping-pong.

A block has three or four warpgroups, and the scheduler gives it its tiles. One warp of the last
warpgroup, the producer, runs the loader. The others take turns at the mainloop, each with a whole
tile of its own, so that epilogues run while another consumer has the tensor cores. Cooperative
consumers instead split every tile.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute

from fused_act.backends.cute import dsl
from fused_act.backends.cute.arithmetic import Arithmetic
from fused_act.backends.cute.gemm import loader, tiles, tma
from fused_act.backends.cute.gemm.arguments import GemmShape, KernelOperand, NamedArguments
from fused_act.backends.cute.gemm.epilogue import Epilogue, WarpTile
from fused_act.backends.cute.gemm.mainloop import Mainloop
from fused_act.backends.cute.gemm.pipeline import KernelSegment, Pipeline
from fused_act.backends.cute.gemm.scheduler import TileScheduler, steps_of
from fused_act.backends.cute.gemm.tiles import WARPS
from fused_act.backends.launches import Growing, Recipe
from fused_act.backends.problems import GemmProblem, Operand, Segment

_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = {2: 240, 3: 160}, 24  # by the number of consumers
_SHARED_BYTES = 227 * 1024
_BARRIERS_BYTES = 1024


@dataclass(frozen=True)
class GemmKernel:
    """``epilogue(Σ a @ b.T)`` over the segments, with gate's and up's accumulators side by side."""

    tile: tiles.GemmTile
    segments: tuple[KernelSegment, ...]
    epilogue: Epilogue
    address_names: tuple[str, ...]
    integer_names: tuple[str, ...]

    @property
    def stage_bytes(self) -> int:
        return (self.tile.m + self.tile.n) * tiles.TILE_K * tma.ELEMENT_BYTES

    @property
    def _other_bytes(self) -> int:
        return self.tile.consumers * WARPS * self.epilogue.staging_bytes + _BARRIERS_BYTES

    @property
    def stages(self) -> int:
        return (_SHARED_BYTES - self._other_bytes) // self.stage_bytes

    def launch(self, addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        named = dict(zip(self.integer_names, integers))
        arguments = NamedArguments(dict(zip(self.address_names, addresses)), named)
        m, n = Int32(named["m"]), Int32(named["n"])
        ks = tuple(Int32(named[f"k{i}"]) for i in range(len(self.segments)))
        maps = [loader.bind(segment, arguments, m, n, k) for segment, k in zip(self.segments, ks)]
        tensors = self.epilogue.bind(arguments, m, n)
        dsl.name_in_profiles(GemmKernel._kernel, f"{self.epilogue.arithmetic.math.name}_gemm")
        self._kernel(maps, tensors, GemmShape(m, n, ks, Int32(named["band"])), scalars).launch(
            grid=[Int32(named["blocks"])],
            block=[32 * WARPS * (self.tile.consumers + 1)],
            cluster=[self.tile.cluster, 1, 1],
            smem=self.stages * self.stage_bytes + self._other_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def _kernel(self, maps: Any, tensors: Any, shape: Any, scalars: Any) -> None:
        _ThreadBlock(self, maps, tensors, shape, scalars).run()


class _ThreadBlock:
    """The device's code."""

    def __init__(self, gemm: GemmKernel, maps: Any, tensors: Any, shape: Any, scalars: Any) -> None:
        self._epilogue, self._tensors, self._scalars = gemm.epilogue, tensors, scalars
        self._warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self._tile = tile = gemm.tile
        consumer = self._warp // WARPS
        self._turn = Int32(0) if tile.cooperative else consumer
        self._share = consumer if tile.cooperative else 0
        self._turns, self._consumer_warps = tile.consumers // tile.sharers, tile.consumers * WARPS
        self._shape, self._steps = shape, steps_of(shape)

        # Shared memory holds the stages, each consumer warp's staging area, and the barriers. Its
        # address is made opaque, or the mainloop would read a special register in every step.
        start = cute.arch.get_dyn_smem(cutlass.Int8, tma.ALIGNMENT).toint()
        start = cute.arch.make_warp_uniform(start)
        self._staging = start + gemm.stages * gemm.stage_bytes
        barriers = self._staging + self._consumer_warps * gemm.epilogue.staging_bytes

        self._pipeline = Pipeline(
            gemm.stages, gemm.stage_bytes, tile.cluster, tile.sharers, start, barriers
        )
        self._scheduler = TileScheduler(gemm.tile, gemm.epilogue.tile_n, shape)
        self._loader = loader.TmaLoader(self._pipeline, gemm.segments, maps, shape)
        self._mainloop = Mainloop(self._pipeline, gemm.segments, self._share)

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
            cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS[self._tile.consumers])
            self._consume()
        else:
            cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if self._warp == self._consumer_warps:
                self._produce()

    def _epilogue_barriers(self, warp: Any) -> Any:
        """The address of a warp's barriers. They follow the pipeline's, which has two a stage."""
        index = 2 * self._pipeline.stages + warp * self._epilogue.load_slots
        return self._pipeline.barriers + index * tma.BARRIER_BYTES

    def _initialise_barriers(self) -> None:
        self._pipeline.initialise()
        for slot in range(self._consumer_warps * self._epilogue.load_slots):
            cute.arch.mbarrier_init(tma.barrier_at(self._epilogue_barriers(0), slot), 1)

    @cute.jit
    def _produce(self) -> None:
        scheduler = self._scheduler
        stage, phase = Int32(0), Int32(1)  # so that the first pass finds every stage empty
        for number in cutlass.range(scheduler.first, scheduler.end, scheduler.stride, unroll=1):
            index = self._scheduler.locate(number)
            stage, phase = self._loader.load_tile(index, self._steps, stage, phase)
        # The block must outlive its neighbour's last signals to it.
        for _ in cutlass.range(self._pipeline.stages, unroll=1):
            cute.arch.mbarrier_wait(self._pipeline.empty(stage), phase)
            stage, phase = self._pipeline.advance(stage, phase)

    @cute.jit
    def _consume(self) -> None:
        scheduler, steps = self._scheduler, sum(self._steps)
        first = scheduler.first + self._turn * scheduler.stride
        position = self._turn * steps  # in the ring, where each skips the others' stages
        finished = Int32(0)
        for number in cutlass.range(first, scheduler.end, self._turns * scheduler.stride, unroll=1):
            position %= 2 * self._pipeline.stages
            self._work_on_tile(number, position, finished)
            position, finished = position + self._turns * steps, finished + 1
        tma.wait_for_stores()

    def _work_on_tile(self, number: Any, position: Any, finished: Any) -> None:
        row, column = self._scheduler.locate(number)
        tile = WarpTile(
            self._epilogue,
            self._tensors,
            self._scalars,
            self._shape,
            self._staging + self._warp * self._epilogue.staging_bytes,
            self._epilogue_barriers(self._warp),
            self._warp % WARPS,
            (row * self._tile.sharers + self._share, column),
            finished,
        )
        tile.start()
        accumulators = self._mainloop.make_accumulators()
        self._multiply_in_turn(accumulators, number, position)
        tile.finish(accumulators)

    @cute.jit
    def _multiply_in_turn(self, accumulators: Any, number: Any, position: Any) -> None:
        stage, phase = position % self._pipeline.stages, position // self._pipeline.stages
        if (number > self._scheduler.first) & (self._turns > 1):
            cute.arch.barrier(**_turn_of(self._turn))
        stage = self._mainloop.multiply(accumulators, self._steps, stage, phase)
        if (number + self._scheduler.stride < self._scheduler.end) & (self._turns > 1):
            cute.arch.barrier_arrive(**_turn_of((self._turn + 1) % self._turns))
        self._mainloop.finish(stage)


def _turn_of(consumer: Any) -> dict[str, Any]:
    return {"barrier_id": 1 + consumer, "number_of_threads": 2 * 32 * WARPS}


def _arithmetic_of(problem: GemmProblem) -> Arithmetic:
    arithmetic, dtype = dsl.arithmetic_of(problem.pointwise), problem.pointwise.dtype
    if arithmetic.math.variant.formula.built_in and {o.dtype for o in problem.outputs} == {dtype}:
        return Arithmetic(arithmetic.math, arithmetic.target._replace(shortcuts_for=dtype))
    return arithmetic


def prepare(problem: GemmProblem) -> Recipe:
    pointwise, tile = problem.pointwise, tiles.choose(problem)
    m, n = pointwise.shape
    resident = problem.processors // tile.cluster * tile.cluster
    blocks = min(tiles.blocks_needed(problem, tile), resident)
    integers = {"blocks": blocks, "m": Growing(m), "n": n}
    operands: dict[str, Operand] = {}
    integers["band"] = tiles.band(problem, tile)

    def declare_address(role: str, operand: Operand, **layout: Any) -> KernelOperand:
        # It is named after its role, so that ops with other names for it share the kernel.
        name = f"{role}_{len(operands)}"
        operands[name] = operand
        return KernelOperand(name, operand.dtype, **layout)

    def declare(role: str, operand: Operand, **layout: Any) -> KernelOperand:
        declared = declare_address(role, operand, **layout)
        integers[declared.name] = operand.strides[declared.transposed]
        return declared

    def declare_segment(i: int, segment: Segment) -> KernelSegment:
        integers[f"k{i}"] = segment.k
        a, transposed = declare("a", segment.a), not segment.b_is_dense_along(1, n)
        b = tuple(declare("b", each, transposed=transposed) for each in segment.b)
        return KernelSegment(a, b, tile)

    def declare_matrices(role: str, halves: tuple[Operand, ...]) -> tuple[KernelOperand, ...]:
        """An interleaved gate and up move together, from the gate's address."""
        whole = [half for half in halves if half.strides[1] == 1 or not half.offset]
        return tuple(declare(role, matrix, parts=matrix.strides[1]) for matrix in whole)

    segments = tuple(declare_segment(*pair) for pair in enumerate(problem.segments))
    epilogue = Epilogue(
        _arithmetic_of(problem),
        pointwise.dtype,
        tile.m // tile.sharers,
        tile.n // problem.accumulators,
        loads=declare_matrices("saved", problem.saved),
        stores=declare_matrices("output", problem.outputs),
        parameters=tuple(declare("param", p, scalar=not p.strides[0]) for p in problem.parameters),
        biases=tuple(declare("bias", bias) for bias in problem.biases),
        stores_preactivations=problem.stores_preactivations,
        stored_results=problem.stored_results,
        column_sums=tuple(
            (i, declare("sums", sums, parts=sums.strides[1])) for i, sums in problem.column_sums
        ),
        row_sums=tuple((i, declare_address("sums", sums)) for i, sums in problem.row_sums),
    )
    kernel = GemmKernel(tile, segments, epilogue, tuple(operands), tuple(integers))
    places, values = [operand.place for operand in operands.values()], list(integers.values())
    return Recipe([dsl.step(kernel, places, values, pointwise.scalars, pointwise.device)])
