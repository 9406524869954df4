"""Which products the decode kernel takes, and with what tile. A rule, never tuning."""

import math
from typing import NamedTuple

from fused_act.backends.problems import GemmLaunch, GemmProblem
from fused_act.backends.tiling import VECTOR, ceil_div, next_power_of_two
from fused_act.backends.triton import driver
from fused_act.backends.triton.decode import decode
from fused_act.backends.triton.driver import POINTER_TYPES, Constant, Runtime
from fused_act.backends.triton.launch import function_of

_MAX_TOKENS = 64
_THREADS = 128


class Tile(NamedTuple):
    rows: int  # of the weights
    depth: int
    stages: int


# By how many tiles of 64 rows fall to each multiprocessor: the deepest pipeline with which all
# programs are resident together, since a second wave is too thin to use the memory's bandwidth.
_TILE_BY_SHARE = {
    1: Tile(64, 128, 5),
    2: Tile(64, 64, 5),
    3: Tile(64, 64, 4),
    4: Tile(64, 64, 3),
    5: Tile(128, 64, 3),
    6: Tile(128, 64, 3),
}
_MANY_WAVES, _LEAST_MEMORY = _TILE_BY_SHARE[1], _TILE_BY_SHARE[4]
TILES = tuple(dict.fromkeys(_TILE_BY_SHARE.values()))


def fits(problem: GemmProblem) -> bool:
    return (
        not problem.is_backward
        and len(problem.segments) == 1
        and problem.pointwise.dtype.itemsize == 2
        and problem.pointwise.shape[0] <= _MAX_TOKENS
        and not problem.k % VECTOR
        and 0 < problem.k < 2**30
        and problem.segments[0].b_is_dense_along(1, problem.pointwise.shape[1])
    )


def microseconds(problem: GemmProblem) -> float:
    """A program walks all of K. With few programs cuBLAS, which splits K, ends sooner.

    The estimate is a tenth low, since cuBLAS is seldom at its best with so few tokens.
    """
    return (1 + problem.k * (2.5e-3 if problem.pointwise.shape[0] <= 32 else 3.4e-3)) / 1.1


def _programs(problem: GemmProblem, rows: int) -> int:
    return ceil_div(problem.pointwise.shape[1] * problem.accumulators, rows)


def choose(problem: GemmProblem) -> Tile:
    if not problem.on_hopper:
        return _LEAST_MEMORY
    return _TILE_BY_SHARE.get(ceil_div(_programs(problem, 64), problem.processors), _MANY_WAVES)


def prepare(problem: GemmProblem) -> GemmLaunch:
    pointwise, tile = problem.pointwise, choose(problem)
    tokens, width = pointwise.shape
    capability = driver.capability_of(pointwise.device)
    pointer = POINTER_TYPES[pointwise.dtype]
    vectors = (*problem.biases, *problem.parameters)
    sources = (*problem.segments[0].b, *vectors)

    def size(value: int, kind: str = "i64") -> Runtime:
        return Runtime(kind, math.gcd(VECTOR, value), value)

    arguments = (
        (
            *[Runtime(pointer, 16)] * (1 + problem.accumulators),
            *(Runtime(POINTER_TYPES[vector.dtype], 1) for vector in vectors),
        ),
        tuple(Runtime(pointer, 16 if part.aligned else 1) for part in problem.outputs),
        (size(problem.k), *(size(part.strides[0]) for part in sources)),
        tuple((size(part.strides[0]), Constant(part.strides[1])) for part in problem.outputs),
        tuple(Runtime("fp32", 1, scalar) for scalar in pointwise.scalars),
        Runtime("i32", 1, tokens),
        size(width),
        size(problem.k, "i32"),
        Constant(function_of(pointwise)),
        Constant(problem.accumulators),
        Constant(len(problem.biases)),
        Constant(max(16, next_power_of_two(tokens))),
        *map(Constant, (tile.rows, tile.depth, capability >= 90)),
    )
    build = driver.Build(decode, _THREADS, tile.stages, overlapped=capability >= 90)
    programs = _programs(problem, tile.rows)
    launcher = driver.launcher(arguments, build, (programs, 1, 1), pointwise.device)
    raw = driver.raw_kernel(arguments, build, pointwise.device)
    return GemmLaunch(launcher, (problem.segments[0].a, *sources), problem.outputs, raw, programs)
