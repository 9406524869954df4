"""The Hopper GEMM: persistent and warp-specialised, with two consumers in ping-pong.

A block has three warpgroups. One warp of the last loads tiles of both operands into a ring of
stages. The other two take turns at the tensor cores, each with a whole tile of its own, so that one
runs its epilogue while the other multiplies. The blocks of a cluster have neighbouring rows, and
share their loads of the weights.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fused_act.backends.cute import dsl, tma
from fused_act.backends.cute.epilogue import MMA_ROWS, WARPS, Epilogue, WarpTile, wait_for_stores

_STAGE_DEPTH = 64  # one 128-byte swizzle
_MMA_DEPTH = 16
_CONSUMERS = 2
_CONSUMER_WARPS = _CONSUMERS * WARPS
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 240, 24
_SHARED_BYTES = 227 * 1024
_BARRIERS_BYTES = 1024
# The tiles in flight then form a near square, which reads a quarter less memory than 1024 does.
_BAND_ROWS = 2048


class Sizes(NamedTuple):
    rows: Any
    width: Any
    depth: Any


@dataclass(frozen=True)
class Gemm:
    """``epilogue(x @ weight.T + bias)`` for one weight, or for gate's and up's side by side."""

    epilogue: Epilogue
    weights: int
    cluster: int
    transposed: bool  # whether the weights are dense along the width, not the depth
    biased: bool

    @property
    def x_box(self) -> tma.Box:
        return tma.Box(dsl.DTYPES[self.epilogue.dtype], self.epilogue.rows, _STAGE_DEPTH)

    @property
    def weight_box(self) -> tma.Box:
        columns = self.epilogue.columns
        return self.x_box._replace(rows=columns, transposed=self.transposed, cluster=self.cluster)

    @property
    def stage_bytes(self) -> int:
        return self.x_box.bytes + self.weights * self.weight_box.bytes

    @property
    def _other_bytes(self) -> int:
        return _CONSUMER_WARPS * self.epilogue.staging_bytes + _BARRIERS_BYTES

    @property
    def stages(self) -> int:
        return (_SHARED_BYTES - self._other_bytes) // self.stage_bytes

    def launch(self, addresses: Any, integers: Any, scalars: Any, stream: Any) -> None:
        """The tensors are x, the weights, the epilogue's matrices and parameters, and the biases.

        The integers are the number of blocks, the sizes, and each tensor's larger stride.
        """
        blocks, sizes = Int32(integers[0]), Sizes(*map(Int32, integers[1:4]))
        tensors, dtype = zip(addresses, integers[4:]), self.epilogue.dtype

        def matrix(rows: Any, columns: Any, transposed: bool = False) -> Any:
            address, stride = next(tensors)
            strides = (cute.assume(stride, 8), 1)[:: -1 if transposed else 1]
            layout = cute.make_layout((rows, columns), stride=strides)
            return cute.make_tensor(dsl.pointer(address, dtype, 16), layout)

        def vector(dtype: torch.dtype) -> Any:
            address, stride = next(tensors)
            layout = cute.make_layout(sizes.width, stride=stride)
            return cute.make_tensor(dsl.pointer(address, dtype, dtype.itemsize), layout)

        x = self.x_box.describe(matrix(sizes.rows, sizes.depth))
        weights = [
            self.weight_box.describe(matrix(sizes.width, sizes.depth, self.transposed))
            for _ in range(self.weights)
        ]
        maps = self.epilogue.describe(lambda parts: matrix(sizes.rows, parts * sizes.width))
        vectors = [vector(parameter.dtype) for parameter in self.epilogue.parameters]
        vectors += [vector(dtype) for _ in range(self.weights * self.biased)]
        dsl.name_in_profiles(Gemm._kernel, f"{self.epilogue.arithmetic.math.name}_gemm")
        self._kernel(x, weights, maps, vectors or None, sizes, scalars).launch(
            grid=[blocks],
            block=[32 * (_CONSUMER_WARPS + WARPS)],
            cluster=[self.cluster, 1, 1],
            smem=self.stages * self.stage_bytes + self._other_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def _kernel(
        self, x: Any, weights: Any, maps: Any, vectors: Any, sizes: Any, scalars: Any
    ) -> None:
        _Block(self, x, weights, maps, vectors, sizes, scalars).run()


class _Block:
    """The device's code."""

    def __init__(
        self, gemm: Gemm, x: Any, weights: Any, maps: Any, vectors: Any, sizes: Sizes, scalars: Any
    ) -> None:
        self._gemm, self._epilogue, self._sizes = gemm, gemm.epilogue, sizes
        self._x, self._weights, count = x, weights, len(gemm.epilogue.parameters)
        self._parameters, self._biases = (vectors or ())[:count], (vectors or ())[count:]
        self._maps, self._scalars = maps, scalars
        self._warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self._consumer = self._warp // WARPS
        self._steps = Int32(_ceil_div(sizes.depth, _STAGE_DEPTH))

        # Shared memory holds the stages, each consumer warp's staging area, and the barriers. Its
        # address is made opaque, or the mainloop would read a special register in every step.
        start = cute.arch.get_dyn_smem(cutlass.Int8, tma.ALIGNMENT).toint()
        self._stages = cute.arch.make_warp_uniform(start)
        self._staging = self._stages + gemm.stages * gemm.stage_bytes
        self._barriers = self._staging + _CONSUMER_WARPS * gemm.epilogue.staging_bytes

        # A cluster takes every so many of the tiles, which are numbered as in ``_locate``.
        self._row_tiles = _ceil_div(sizes.rows, gemm.epilogue.rows * gemm.cluster)
        self._column_tiles = _ceil_div(sizes.width, gemm.epilogue.columns)
        self._tiles = Int32(self._row_tiles * self._column_tiles)
        self._first_tile = cute.arch.block_idx()[0] // gemm.cluster
        self._clusters = cute.arch.grid_dim()[0] // gemm.cluster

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

        if self._warp < _CONSUMER_WARPS:
            cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
            self._consume()
        else:
            cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if self._warp == _CONSUMER_WARPS:
                self._produce()

    def _barrier_address(self, index: Any) -> Any:
        return self._barriers + index * tma.BARRIER_BYTES

    def _filled(self, stage: Any) -> Any:
        return tma.barrier_at(self._barrier_address(stage))

    def _drained(self, stage: Any) -> Any:
        return self._filled(self._gemm.stages + stage)

    def _epilogue_barriers(self, warp: Any) -> Any:
        return self._barrier_address(2 * self._gemm.stages + warp * self._epilogue.load_slots)

    def _initialise_barriers(self) -> None:
        for stage in range(self._gemm.stages):
            cute.arch.mbarrier_init(self._filled(stage), 1)
            cute.arch.mbarrier_init(self._drained(stage), WARPS * self._gemm.cluster)
        for slot in range(_CONSUMER_WARPS * self._epilogue.load_slots):
            cute.arch.mbarrier_init(tma.barrier_at(self._epilogue_barriers(0)) + slot, 1)

    def _advance(self, stage: Any, phase: Any) -> tuple[Any, Any]:
        wraps = stage == self._gemm.stages - 1
        return Int32(cutlass.select_(wraps, Int32(0), stage + 1)), phase ^ Int32(wraps)

    def _locate(self, number: Any) -> tuple[Any, Any]:
        """This block's tile. Numbers run down a band of rows first, to share loads in L2."""
        cluster = self._gemm.cluster
        number, band = Uint32(number), _BAND_ROWS // (self._epilogue.rows * cluster)
        first_row = number // (band * self._column_tiles) * band
        height = cutlass.min(Uint32(band), self._row_tiles - first_row)
        within = number - first_row * self._column_tiles
        row = Int32(first_row + within % height) * cluster + cute.arch.block_idx_in_cluster()
        return cute.arch.make_warp_uniform(row), cute.arch.make_warp_uniform(
            Int32(within // height)
        )

    @cute.jit
    def _produce(self) -> None:
        stage, phase = Int32(0), Int32(1)  # so that the first pass finds every stage drained
        for number in cutlass.range(self._first_tile, self._tiles, self._clusters, unroll=1):
            row, column = self._locate(number)
            # A block past the last row still loads weights for its cluster. Its x may be any, and
            # real rows arrive sooner than zeros.
            row = cutlass.min(row, (self._sizes.rows - 1) // self._epilogue.rows)
            for step in cutlass.range(self._steps, unroll=1):
                cute.arch.mbarrier_wait(self._drained(stage), phase)
                self._fill(stage, row, column, step)
                stage, phase = self._advance(stage, phase)
        # The block must outlive its neighbour's last signals to it.
        for _ in cutlass.range(self._gemm.stages, unroll=1):
            cute.arch.mbarrier_wait(self._drained(stage), phase)
            stage, phase = self._advance(stage, phase)

    def _fill(self, stage: Any, row: Any, column: Any, step: Any) -> None:
        gemm, filled = self._gemm, self._filled(stage)
        address = self._stages + stage * gemm.stage_bytes
        tma.expect(filled, gemm.stage_bytes)
        gemm.x_box.load(self._x, (row, step), address, filled)
        for i, weight in enumerate(self._weights):
            part = address + gemm.x_box.bytes + i * gemm.weight_box.bytes
            gemm.weight_box.load(weight, (column, step), part, filled)

    @cute.jit
    def _consume(self) -> None:
        first = self._first_tile + self._consumer * self._clusters
        position = self._consumer * self._steps  # in the ring: each skips the other's stages
        finished = Int32(0)
        for number in cutlass.range(first, self._tiles, _CONSUMERS * self._clusters, unroll=1):
            position %= 2 * self._gemm.stages
            self._work_on_tile(number, position, finished)
            position, finished = position + _CONSUMERS * self._steps, finished + 1
        wait_for_stores()

    def _work_on_tile(self, number: Any, position: Any, finished: Any) -> None:
        row, column = self._locate(number)
        tile = WarpTile(
            self._epilogue,
            self._maps,
            self._epilogue.hold(self._parameters),
            self._scalars,
            self._staging + self._warp * self._epilogue.staging_bytes,
            self._epilogue_barriers(self._warp),
            self._warp % WARPS,
            (row, column),
            finished,
        )
        tile.start_loads()
        shape = self._epilogue.rows, self._gemm.weights * self._epilogue.columns
        sums = cute.make_rmem_tensor(self._mma().partition_shape_C(shape), Float32)
        self._multiply(sums, number, position)
        self._add_biases(sums, column)
        tile.finish(sums)

    def _mma(self) -> Any:
        operation = warpgroup.MmaF16BF16Op(
            self._gemm.x_box.dtype,
            Float32,
            (MMA_ROWS, self._gemm.weights * self._epilogue.columns, _MMA_DEPTH),
            warpgroup.OperandSource.SMEM,
            OperandMajorMode.K,
            OperandMajorMode.MN if self._gemm.transposed else OperandMajorMode.K,
        )
        return cute.make_tiled_mma(operation)

    @cute.jit
    def _multiply(self, sums: Any, number: Any, position: Any) -> None:
        stage, phase = position % self._gemm.stages, position // self._gemm.stages
        slices = _STAGE_DEPTH // _MMA_DEPTH
        if number > self._first_tile:
            cute.arch.barrier(**self._turn_of(self._consumer))
        self._await(stage, phase)
        self._issue(sums, stage, range(slices), overwrite=True)
        for _ in cutlass.range(1, self._steps, unroll=1):
            previous = stage
            stage, phase = self._advance(stage, phase)
            self._await(stage, phase)
            # Releasing the previous stage after this one's first slice, not its last, gives the
            # producer a head start. With the backward's four stages that is worth 1 to 2%.
            self._issue(sums, stage, range(1))
            warpgroup.wait_group(1)
            self._release(previous)
            self._issue(sums, stage, range(1, slices))
        if number + self._clusters < self._tiles:
            cute.arch.barrier_arrive(**self._turn_of(1 - self._consumer))
        warpgroup.wait_group(0)
        self._release(stage)

    def _turn_of(self, consumer: Any) -> dict[str, Any]:
        return {"barrier_id": 1 + consumer, "number_of_threads": 32 * _CONSUMER_WARPS}

    def _await(self, stage: Any, phase: Any) -> None:
        cute.arch.mbarrier_wait(self._filled(stage), phase)
        warpgroup.fence()

    def _issue(self, sums: Any, stage: Any, slices: Any, overwrite: bool = False) -> None:
        gemm, mma = self._gemm, self._mma()
        address, own = self._stages + stage * gemm.stage_bytes, mma.get_slice(0)
        x = mma.make_fragment_A(own.partition_A(gemm.x_box.shared(address)))
        weights = gemm.weight_box.shared(address + gemm.x_box.bytes, gemm.weights)
        weights = mma.make_fragment_B(own.partition_B(weights))
        for i in slices:
            mma.set(warpgroup.Field.ACCUMULATE, i > 0 or not overwrite)
            cute.gemm(mma, sums, x[None, None, i], weights[None, None, i], sums)
        warpgroup.commit_group()

    @cute.jit
    def _release(self, stage: Any) -> None:
        """Every block of the cluster writes to this stage, so each is told."""
        lane = cute.arch.lane_idx()
        if lane < self._gemm.cluster:
            cute.arch.mbarrier_arrive(self._drained(stage), lane)

    def _add_biases(self, sums: Any, column: Any) -> None:
        """Of every 8 columns, a thread has two neighbours."""
        columns = self._epilogue.columns
        first = column * columns + 2 * (cute.arch.lane_idx() % 4)
        for part, bias in enumerate(self._biases):
            for offset in (group + i for group in range(0, columns, 8) for i in range(2)):
                value = bias[cutlass.min(first + offset, self._sizes.width - 1)].to(Float32)
                own = sums[(offset % 2, None, (part * columns + offset) // 8), None, 0]
                own.store(own.load() + value)


def _ceil_div(dividend: Any, divisor: int) -> Any:
    return (Uint32(dividend) + (divisor - 1)) // divisor
