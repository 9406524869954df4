"""A few tokens through a GEMM and its activation, in one launch.

The time is that of reading the weights once. A program streams a tile of their rows, in which
gate's and up's alternate, through all of K. Fixed rules choose the tile. Small weights also take
a few tiles of tokens, for which cuBLAS and a second launch would cost the host three times as much.

FP8 weights take the last projection here too. Its K is split among several programs, since it has
too few rows to occupy the GPU. A second launch adds the parts up, in a fixed order.
"""

import dataclasses
from math import inf

import torch
import triton
import triton.language as tl

from fused_act.backends import devices
from fused_act.backends.architectures import H200, DecodeTile, architecture_of
from fused_act.backends.launches import Grid, Recipe, Step, ceil_div
from fused_act.backends.operands import VECTOR_BYTES, Operand
from fused_act.backends.problems import SCALE_BLOCK, GemmProblem
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import launch
from fused_act.backends.triton.driver import Constant, Dynamic
from fused_act.backends.triton.fp8_weights import (
    as_loaded,
    dequantized,
    layout_of,
    quantized,
    scaled_product,
    scales_at,
    uses_fp8_cores,
)
from fused_act.backends.triton.overlap import let_next_start, overlapped_build, wait_for_previous

# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005

_TILE_M, _MAX_TOKENS = 64, 256
_THREADS = 128
_LEAST_MEMORY = DecodeTile(64, 64, 3)
# Up to 32 tokens two of these are resident, and are up to 2% faster where they fill whole waves.
_TWO_RESIDENT = DecodeTile(64, 128, 4)
_FP8_TILE, _DEQUANTIZING_TILE = DecodeTile(128, SCALE_BLOCK, 4), DecodeTile(64, 128, 3)
# A split of K aims at so many programs for each SM, each with at least so many steps.
_RESIDENT, _LEAST_STEPS = 2, 8
_SUM_COLUMNS = 512
TILES = (*dict.fromkeys(H200.decode_tiles), _TWO_RESIDENT)


@triton.jit(repr=launch.named_after_math("_decode"))
def decode(
    inputs,
    outputs,
    input_strides,
    output_strides,
    scale_layouts,
    scalars,
    m,
    n,
    k,
    span,
    MATH: tl.constexpr,
    PARTS: tl.constexpr,
    BIASES: tl.constexpr,
    SPLITS: tl.constexpr,
    FP8_CORES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):
    """The inputs are x, PARTS weights, the biases, the activation's tensors and any FP8 scales.

    x is (m, k) and each weight (n, k). The outputs are any pre-activations, then the value. With
    several SPLITS, each takes a span of K, and writes its sums in float32 beside the others'.
    """
    COLUMNS: tl.constexpr = TILE_N // PARTS
    SCALES: tl.constexpr = len(input_strides)
    first_column, split = (
        (tl.program_id(0) // SPLITS).to(tl.int64) * COLUMNS,
        tl.program_id(0) % SPLITS,
    )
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
    let_next_start(OVERLAPPED and len(scale_layouts) > 0)  # which is ours too
    # Hopper's fast instruction needs 64 rows on its left: with fewer tokens, the weights go there.
    SWAPPED: tl.constexpr = TILE_M < 64 or len(scale_layouts) > 0
    acc = tl.full((TILE_N, TILE_M) if SWAPPED else (TILE_M, TILE_N), 0, tl.float32)
    begin = split * span if SPLITS > 1 else 0
    for start in range(begin, tl.minimum(begin + span, k) if SPLITS > 1 else k, TILE_K):
        inside = step < k - start
        x_tile = tl.load(x + start, (token < m) & inside, 0.0)
        w_tile = tl.load(weights + start, inside, 0.0)
        if len(scale_layouts) == 0:
            acc = tl.dot(w_tile, x_tile.T, acc) if SWAPPED else tl.dot(x_tile, w_tile.T, acc)
        else:
            own = source.to(tl.int32)[:, None]
            scales = scales_at(inputs[SCALES], scale_layouts[0], 0, own, start, step)
            if PARTS == 2:
                ups = scales_at(inputs[SCALES + 1], scale_layouts[1], 0, own, start, step)
                scales = tl.where(row[:, None] % 2 == 0, scales, ups)
            if len(scale_layouts) > PARTS:
                ids = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)
                xs = scales_at(inputs[SCALES + PARTS], scale_layouts[PARTS], 0, ids, start, step)
                acc += scaled_product(w_tile, scales, x_tile, xs)
            elif FP8_CORES:
                x_fp8, xs = quantized(x_tile)
                acc += scaled_product(w_tile, scales, x_fp8, xs)
            else:
                acc = tl.dot(dequantized(w_tile, scales, x.dtype.element_ty), x_tile.T, acc)
    if SWAPPED:
        acc = acc.T
    parts = tl.split(tl.reshape(acc, (TILE_M, COLUMNS, 2))) if PARTS == 2 else (acc,)

    column = first_column + tl.arange(0, COLUMNS)[None, :]
    vectors = ()
    for i in tl.static_range(1 + PARTS, SCALES):
        vector = tl.load(inputs[i] + column * input_strides[i], column < n)
        vectors = vectors + (vector.to(tl.float32),)
    dtype: tl.constexpr = outputs[0].dtype.element_ty
    operands = ()
    for i in tl.static_range(PARTS):
        total = parts[i] + vectors[i] if BIASES else parts[i]
        operands = operands + (total.to(dtype).to(tl.float32),)
    results = MATH(operands + vectors[BIASES:], scalars)
    if len(outputs) > 1:
        results = operands + results
    for i in tl.static_range(len(outputs)):
        pointers = outputs[i] + token * output_strides[i][0] + column * output_strides[i][1]
        tl.store(pointers + split * n, results[i].to(dtype), (token < m) & (column < n))


@triton.jit
def fused_act_add_splits(
    inputs,
    outputs,
    n,
    stride,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):
    """The inputs are the (m, SPLITS, n) sums, and any bias."""
    token, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_previous(OVERLAPPED)
    let_next_start(OVERLAPPED)
    total = tl.zeros((COLUMNS,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(inputs[0] + (token * SPLITS + split) * n + column, column < n)
    if len(inputs) > 1:
        total += tl.load(inputs[1] + column * stride, column < n).to(tl.float32)
    tl.store(outputs[0] + token * n + column, total.to(outputs[0].dtype.element_ty), column < n)


def fits(problem: GemmProblem) -> bool:
    segment = problem.segments[0]
    whole = VECTOR_BYTES // segment.b[0].dtype.itemsize
    return (
        not problem.is_backward
        and len(problem.segments) == 1
        and not (problem.casts or problem.accumulates)
        and (not segment.a_scale or uses_fp8_cores(problem))
        and problem.pointwise.dtype.itemsize == 2
        and (problem.m_bucket <= _TILE_M or _is_one_wave(problem) or _has_few_fp8_tokens(problem))
        and not any(size % whole for size in (problem.k, *(b.strides[0] for b in segment.b)))
        and 0 < problem.k < 2**30
        and segment.b_is_dense_along(1, problem.pointwise.shape[1])
    )


def _has_few_fp8_tokens(problem: GemmProblem) -> bool:
    """Hopper's GEMM takes more of them, unless its tiles would leave most SMs idle."""
    segment, m = problem.segments[0], problem.m_bucket
    tiles = ceil_div(m, 2 * _TILE_M) * _programs(problem, 128)
    is_narrow = 2 * tiles <= devices.processors_of(problem.pointwise.device)
    return bool(segment.b_scales) and m <= _MAX_TOKENS and (is_narrow or not segment.a_scale)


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
    if problem.segments[0].b_scales:
        return _FP8_TILE if uses_fp8_cores(problem) else _DEQUANTIZING_TILE
    if not (tuning := architecture_of(device).tuning):
        return _LEAST_MEMORY
    share = ceil_div(_programs(problem, 64), devices.processors_of(device))
    if share in (2, 4) and problem.m_bucket <= 32:
        return _TWO_RESIDENT
    # Where many waves are needed anyway, the deepest pipeline is best.
    return tuning.decode_tiles[share - 1 if share <= len(tuning.decode_tiles) else 0]


def _span(problem: GemmProblem, tile: DecodeTile) -> int:
    """The part of K that one program takes."""
    is_product = problem.pointwise.math.variant.formula.is_identity
    if not (problem.segments[0].b_scales and is_product and len(problem.outputs) == 1):
        return problem.k
    programs = _programs(problem, tile.n) * ceil_div(problem.m_bucket, _TILE_M)
    splits = max(_RESIDENT * devices.processors_of(problem.pointwise.device) // programs, 1)
    return max(ceil_div(problem.k, splits * tile.k), _LEAST_STEPS) * tile.k


def prepare(problem: GemmProblem) -> Recipe:
    tile, (m, n), device = choose(problem), problem.pointwise.shape, problem.pointwise.device
    if (splits := ceil_div(problem.k, span := _span(problem, tile))) == 1:
        return Recipe([_step(problem, tile, span, 1)])
    sums = Operand("split sums", 0, (splits * n, 1), True, torch.float32)
    first = _step(dataclasses.replace(problem, biases=(), outputs=(sums,)), tile, span, splits)
    build = overlapped_build(fused_act_add_splits, _THREADS, None, device)
    stride = launch.count(problem.biases[0].strides[0] if problem.biases else 0)
    others = launch.extent(n), stride, *map(Constant, (splits, _SUM_COLUMNS, build.overlapped))
    operands, grid = ([sums, *problem.biases], problem.outputs), Grid(n, m, _SUM_COLUMNS)
    last = launch.step_over(build, grid, device, *operands, *others)
    return Recipe([first, last], {sums.name: problem.m_bucket * splits * n})


def _step(problem: GemmProblem, tile: DecodeTile, span: int, splits: int) -> Step:
    pointwise, (segment,) = problem.pointwise, problem.segments
    (m, n), device = pointwise.shape, pointwise.device
    build = overlapped_build(decode, _THREADS, tile.stages, device)
    matrices, vectors = (segment.a, *segment.b), (*problem.biases, *problem.parameters)
    scales = [*segment.b_scales, *filter(None, [segment.a_scale])]
    others = *vectors, *(each.values for each in scales)
    sources = [*matrices, *(each._replace(aligned=False) for each in others)]

    def size(value: int, kind: str = "i64") -> Dynamic:
        return launch.extent(value, kind, segment.b[0].dtype)

    arguments = (
        (size(problem.k), *(size(part.strides[0]) for part in (*segment.b, *vectors))),
        tuple((size(part.strides[0]), Constant(part.strides[1])) for part in problem.outputs),
        tuple(map(layout_of, scales)),
        tuple(Dynamic("fp32", 1, scalar) for scalar in pointwise.scalars),
        Dynamic("i32", 1, m),
        size(n),
        size(problem.k, "i32"),
        Dynamic("i32", tile.k, span if splits > 1 else 0),
        Constant(launch.function_of(pointwise)),
        *map(
            Constant, (problem.accumulators, len(problem.biases), splits, uses_fp8_cores(problem))
        ),
        Constant(min(max(16, next_power_of_two(problem.m_bucket)), _TILE_M)),
        *map(Constant, (tile.n, tile.k, build.overlapped)),
    )
    grid = Grid(_programs(problem, tile.n) * splits, m, tile_height=_TILE_M)
    loaded = [as_loaded(each, device) for each in sources]
    return launch.step_over(build, grid, device, loaded, problem.outputs, *arguments)
