"""The GPU architectures that we tell apart: what each can do, and what was measured on it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from fused_act.backends import devices
from fused_act.backends.problems import GemmProblem


class GemmTile(NamedTuple):
    m: int
    n: int  # gate and up each have half of it in a gated forward
    cluster: int  # CTAs that are neighbours along M, and share their loads of B
    consumers: int = 2  # warpgroups
    cooperative: bool = False  # they split each tile's rows, instead of taking turns

    @property
    def sharers(self) -> int:
        """How many consumers work on one tile."""
        return self.consumers if self.cooperative else 1

    @property
    def turns(self) -> int:
        """How many tiles a CTA works on at once."""
        return self.consumers // self.sharers


class DecodeTile(NamedTuple):
    n: int  # rows of the weights, gate's and up's together
    k: int
    stages: int


class Fp8Step(NamedTuple):
    """One projection's part in a pass that could cast its weight to FP8."""

    rows: int
    hidden: int
    intermediate: int
    experts: int
    learns: bool  # whether the weight's gradient is one more GEMM


class Tuning(NamedTuple):
    """The tiles of the fused GEMMs, and costs fitted to one GPU. Time is in microseconds."""

    gemm_tiles: Mapping[GemmTile, float]  # with a CTA's time for one step of the K loop
    promoted_tiles: Mapping[GemmTile, float]  # the same, for FP8 that is added up in float32
    # Of a store, an activation and a derivative, in an FP8 tile of 256 columns that hides none.
    open_epilogues: tuple[float, float, float]
    gemm_bandwidth: float  # in bytes, at which that kernel reads the weights
    gemm_overheads: tuple[float, float]  # of a forward and a backward: launch and last epilogue
    l2_bytes: float  # of weights that stay in L2 during a GEMM
    # By how many tiles of 64 rows fall to each SM, from 1 up: the deepest pipeline with which all
    # CTAs are resident together, since a second wave is too thin to use the memory's bandwidth.
    decode_tiles: tuple[DecodeTile, ...]
    decode_times: tuple[float, float]  # for each element of K, up to 32 tokens and above
    cublas_flops: float  # of one SM
    cublas_bandwidth: float
    pointwise_bandwidth: float
    launch_time: float  # on the GPU
    host_time: float  # for one of ATen's launches
    fp8_saving: float  # of the time for a multiply-add
    # Of casting: for each weight, for each of a GEMM's rows × (hidden + intermediate), and fixed.
    fp8_costs: tuple[float, float, float]

    def gains_in_fp8(self, step: Fp8Step) -> bool:
        rows, hidden, intermediate, experts, learns = step
        of_weight, of_row, fixed = self.fp8_costs
        width = intermediate + (hidden if experts == 1 or learns else 0)  # as a token is cast once
        of_gemm = rows * (hidden * intermediate * self.fp8_saving - width * of_row) - fixed
        return (1 + learns) * of_gemm > experts * hidden * intermediate * of_weight

    def unfused_microseconds(self, problem: GemmProblem) -> float:
        """What cuBLAS and any pointwise kernel need, at their best."""
        pointwise, parts = problem.pointwise, problem.accumulators
        elements, is_backward = problem.m_bucket * pointwise.shape[1], problem.is_backward
        peak = self.cublas_flops * devices.processors_of(pointwise.device)
        flops = 2 * elements * problem.k * parts
        matmuls = max(flops / peak, problem.weight_bytes / self.cublas_bandwidth)
        # Each segment after the first is an addmm, which reads the total and writes it again.
        passes = 2 * parts * (len(problem.segments) - 1)
        if not problem.is_sum_of_products:
            passes += parts + (len(problem.saved + problem.outputs) if is_backward else 1)
        moving = passes * elements * pointwise.dtype.itemsize / self.pointwise_bandwidth
        launches = len({b.name for segment in problem.segments for b in segment.b})
        on_gpu = matmuls + moving + self.launch_time * launches
        # A small backward waits for the host. A small forward is often served from a CUDA graph.
        if is_backward or problem.is_sum_of_products:
            return max(on_gpu, self.host_time * (launches + is_backward))
        return on_gpu


class Architecture(NamedTuple):
    shared_bytes: int  # that a CTA can have on every such GPU
    has_tensor_cores: bool = True  # that Triton's dot uses
    has_cute: bool = True  # the DSL compiles for it
    has_pdl: bool = False
    has_f32x2: bool = False  # arithmetic on pairs
    has_grouped_mm: bool = False  # elsewhere F.grouped_mm is a loop, or raises
    tuning: Tuning | None = None  # without it, no fused GEMM is known to beat cuBLAS


WIDE, SQUARE = GemmTile(128, 192, 2), GemmTile(128, 128, 2)
# For a GEMM whose epilogue takes longer than its K loop. Two epilogues then run at once.
THREE_CONSUMERS = SQUARE._replace(consumers=3)
# It reads the least memory for its work, but hides no epilogue.
COOPERATIVE = GemmTile(128, 256, 2, cooperative=True)
# Fitted to an H200, and checked on an H100.
H200 = Tuning(
    gemm_tiles={WIDE: 0.52, SQUARE: 0.36, SQUARE._replace(cluster=1): 0.40, COOPERATIVE: 0.685},
    promoted_tiles={
        COOPERATIVE: 0.75,
        GemmTile(128, 128, 1, cooperative=True): 0.43,
        GemmTile(128, 64, 1, cooperative=True): 0.31,
    },
    open_epilogues=(1.5, 2.3, 9.0),
    gemm_bandwidth=3.9e6,
    gemm_overheads=(3.4, 7.5),
    l2_bytes=13e6,
    decode_tiles=(
        DecodeTile(64, 128, 5),
        *(DecodeTile(64, 64, stages) for stages in (5, 4, 3)),
        *[DecodeTile(128, 64, 3)] * 2,
    ),
    decode_times=(2.5e-3, 3.4e-3),
    cublas_flops=5.9e6,
    cublas_bandwidth=4.2e6,
    pointwise_bandwidth=5e6,
    launch_time=3.0,
    host_time=11.0,
    fp8_saving=1.3e-9,
    fp8_costs=(8e-7, 4.5e-7, 30.0),
)

AMD = Architecture(64 * 1024, has_cute=False)
BEFORE_AMPERE = Architecture(64 * 1024, has_tensor_cores=False, has_cute=False)
AMPERE = Architecture(99 * 1024)  # and Ada
HOPPER = Architecture(227 * 1024, has_pdl=True, has_grouped_mm=True, tuning=H200)
BLACKWELL = Architecture(227 * 1024, has_pdl=True, has_f32x2=True, has_grouped_mm=True)
SMALL_BLACKWELL = Architecture(99 * 1024, has_pdl=True)  # RTX, and whatever is newer

_BY_MAJOR = {0: AMD, 8: AMPERE, 9: HOPPER, 10: BLACKWELL}


def architecture_with(capability: int) -> Architecture:
    return _BY_MAJOR.get(capability // 10, BEFORE_AMPERE if capability < 80 else SMALL_BLACKWELL)


def architecture_of(device: torch.device) -> Architecture:
    """Any device that is not NVIDIA's counts as AMD's."""
    return architecture_with(devices.capability_of(device))
