"""A few tokens through a GEMM and its activation, in one launch.

The time is that of reading the weights once. A program streams a tile of their rows, in which
gate's and up's alternate, through all of K. Fixed rules choose the tile. Small weights also take
a few tiles of tokens, for which cuBLAS and a second launch would cost the host three times as much.
"""

from math import inf

import triton
import triton.language as tl

from fused_act.backends import devices
from fused_act.backends.architectures import H200, DecodeTile, architecture_of
from fused_act.backends.launches import Grid, Recipe, ceil_div
from fused_act.backends.problems import VECTOR, GemmProblem
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.driver import POINTER_TYPES, Constant, Dynamic
from fused_act.backends.triton.overlap import overlapped_build, wait_for_previous

# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005

_TILE_M, _MAX_TOKENS = 64, 256
_THREADS = 128
_LEAST_MEMORY = DecodeTile(64, 64, 3)
# Up to 32 tokens two of these are resident, and are up to 2% faster where they fill whole waves.
_TWO_RESIDENT = DecodeTile(64, 128, 4)
TILES = (*dict.fromkeys(H200.decode_tiles), _TWO_RESIDENT)


@triton.jit(repr=launch.named_after_math("_decode"))
def decode(
    inputs,
    outputs,
    input_strides,
    output_strides,
    scalars,
    m,
    n,
    k,
    MATH: tl.constexpr,
    PARTS: tl.constexpr,
    BIASES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):
    """The inputs are x, PARTS weights, the biases and the activation's tensor parameters.

    x is (m, k) and each weight (n, k). The outputs are any pre-activations, then the value.
    """
    COLUMNS: tl.constexpr = TILE_N // PARTS
    first_column = tl.program_id(0).to(tl.int64) * COLUMNS
    token = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)[:, None]
    row, step = tl.arange(0, TILE_N), tl.arange(0, TILE_K)[None, :]
    # Past the last column it reads that one again, which needs no mask.
    source = tl.minimum(first_column + row // PARTS, n - 1)
    weights = inputs[1] + source * input_strides[1]
    if PARTS == 2:
        weights = tl.where(row % 2 == 0, weights, inputs[2] + source * input_strides[2])
        # Triton 3.8 loses the alignment here, and would load each weight alone and unpipelined.
        weights = tl.multiple_of(weights, 16)
    weights = weights[:, None] + step
    x = inputs[0] + token * input_strides[0] + step

    wait_for_previous(OVERLAPPED)
    # Hopper's fast instruction needs 64 rows on its left: with fewer tokens, the weights go there.
    SWAPPED: tl.constexpr = TILE_M < 64
    acc = tl.full((TILE_N, TILE_M) if SWAPPED else (TILE_M, TILE_N), 0, tl.float32)
    for start in range(0, k, TILE_K):
        inside = step < k - start
        x_tile = tl.load(x + start, (token < m) & inside, 0.0)
        w_tile = tl.load(weights + start, inside, 0.0)
        acc = tl.dot(w_tile, x_tile.T, acc) if SWAPPED else tl.dot(x_tile, w_tile.T, acc)
    if SWAPPED:
        acc = acc.T
    parts = tl.split(tl.reshape(acc, (TILE_M, COLUMNS, 2))) if PARTS == 2 else (acc,)

    column = first_column + tl.arange(0, COLUMNS)[None, :]
    vectors = ()
    for i in tl.static_range(1 + PARTS, len(inputs)):
        vector = tl.load(inputs[i] + column * input_strides[i], column < n)
        vectors = vectors + (vector.to(tl.float32),)
    operands = ()
    for i in tl.static_range(PARTS):
        total = parts[i] + vectors[i] if BIASES else parts[i]
        operands = operands + (total.to(x.dtype.element_ty).to(tl.float32),)
    results = MATH(operands + vectors[BIASES:], scalars)
    if len(outputs) > 1:
        results = operands + results
    for i in tl.static_range(len(outputs)):
        pointers = outputs[i] + token * output_strides[i][0] + column * output_strides[i][1]
        tl.store(pointers, results[i].to(x.dtype.element_ty), (token < m) & (column < n))


def fits(problem: GemmProblem) -> bool:
    return (
        not problem.is_backward
        and len(problem.segments) == 1
        and problem.pointwise.dtype.itemsize == 2
        and (problem.m_bucket <= _TILE_M or _is_one_wave(problem))
        and not problem.k % VECTOR
        and 0 < problem.k < 2**30
        and problem.segments[0].b_is_dense_along(1, problem.pointwise.shape[1])
    )


def _is_one_wave(problem: GemmProblem) -> bool:
    """Whether each tile of tokens and columns has an SM to itself."""
    programs = ceil_div(problem.m_bucket, _TILE_M) * _programs(problem, 64)
    processors = devices.processors_of(problem.pointwise.device)
    return problem.m_bucket <= _MAX_TOKENS and programs <= processors


def microseconds(problem: GemmProblem) -> float:
    """A program walks all of K. With few programs cuBLAS, which splits K, ends sooner.

    The estimate is a tenth low, since cuBLAS is seldom at its best with so few tokens.
    """
    tuning = architecture_of(problem.pointwise.device).tuning
    return (1 + problem.k * tuning.decode_times[problem.m_bucket > 32]) / 1.1 if tuning else inf


def _programs(problem: GemmProblem, tile_n: int) -> int:
    return ceil_div(problem.pointwise.shape[1] * problem.accumulators, tile_n)


def choose(problem: GemmProblem) -> DecodeTile:
    device = problem.pointwise.device
    if not (tuning := architecture_of(device).tuning):
        return _LEAST_MEMORY
    share = ceil_div(_programs(problem, 64), devices.processors_of(device))
    if share in (2, 4) and problem.m_bucket <= 32:
        return _TWO_RESIDENT
    # Where many waves are needed anyway, the deepest pipeline is best.
    return tuning.decode_tiles[share - 1 if share <= len(tuning.decode_tiles) else 0]


def prepare(problem: GemmProblem) -> Recipe:
    pointwise, tile = problem.pointwise, choose(problem)
    (m, n), (segment,) = pointwise.shape, problem.segments
    build = overlapped_build(decode, _THREADS, tile.stages, pointwise.device)
    pointer = POINTER_TYPES[pointwise.dtype]
    vectors = (*problem.biases, *problem.parameters)
    sources = (*segment.b, *vectors)

    def size(value: int, kind: str = "i64") -> Dynamic:
        return launch.extent(value, kind)

    arguments: driver.Arguments = (
        (
            *[Dynamic(pointer, 16)] * (1 + problem.accumulators),
            *(Dynamic(POINTER_TYPES[vector.dtype], 1) for vector in vectors),
        ),
        tuple(Dynamic(pointer, 16 if part.aligned else 1) for part in problem.outputs),
        (size(problem.k), *(size(part.strides[0]) for part in sources)),
        tuple((size(part.strides[0]), Constant(part.strides[1])) for part in problem.outputs),
        tuple(Dynamic("fp32", 1, scalar) for scalar in pointwise.scalars),
        Dynamic("i32", 1, m),
        size(n),
        size(problem.k, "i32"),
        Constant(launch.function_of(pointwise)),
        Constant(problem.accumulators),
        Constant(len(problem.biases)),
        Constant(min(max(16, next_power_of_two(problem.m_bucket)), _TILE_M)),
        *map(Constant, (tile.n, tile.k, build.overlapped)),
    )
    grid = Grid(_programs(problem, tile.n), m, tile_height=_TILE_M)
    places = ([each.place for each in side] for side in ((segment.a, *sources), problem.outputs))
    return Recipe([driver.step(arguments, build, grid, pointwise.device, *places)])
