"""Which products the decode kernel takes, and with what tile. A rule, never tuning."""

import math
from typing import NamedTuple

from fused_act.backends.product import Launch, Product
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


def fits(product: Product) -> bool:
    return (
        not product.backward
        and product.job.shape[0] <= _MAX_TOKENS
        and not product.depth % VECTOR
        and product.depth < 2**30
        and product.weights_dense_along(1)
    )


def pays(product: Product) -> bool:
    """A program walks the whole depth. With few programs cuBLAS, which splits it, ends sooner."""
    microseconds = 1 + product.depth * (2.5e-3 if product.job.shape[0] <= 32 else 3.4e-3)
    return microseconds < 1.1 * product.least_unfused_time()


def _programs(product: Product, rows: int) -> int:
    return ceil_div(product.job.shape[1] * len(product.weights), rows)


def choose(product: Product) -> Tile:
    if not product.on_hopper:
        return _LEAST_MEMORY
    return _TILE_BY_SHARE.get(ceil_div(_programs(product, 64), product.processors), _MANY_WAVES)


def prepare(product: Product) -> Launch:
    job, tile = product.job, choose(product)
    tokens, width = job.shape
    capability = driver.capability_of(job.device)
    pointer = POINTER_TYPES[job.dtype]
    vectors = (*product.biases, *product.parameters)
    sources = (*product.weights, *vectors)

    def size(value: int, kind: str = "i64") -> Runtime:
        return Runtime(kind, math.gcd(VECTOR, value), value)

    arguments = (
        (
            *[Runtime(pointer, 16)] * (1 + len(product.weights)),
            *(Runtime(POINTER_TYPES[vector.dtype], 1) for vector in vectors),
        ),
        tuple(Runtime(pointer, 16 if part.aligned else 1) for part in product.outputs),
        (size(product.depth), *(size(part.strides[0]) for part in sources)),
        tuple((size(part.strides[0]), Constant(part.strides[1])) for part in product.outputs),
        tuple(Runtime("fp32", 1, scalar) for scalar in job.scalars),
        Runtime("i32", 1, tokens),
        size(width),
        size(product.depth, "i32"),
        Constant(function_of(job)),
        Constant(len(product.weights)),
        Constant(len(product.biases)),
        Constant(max(16, next_power_of_two(tokens))),
        *map(Constant, (tile.rows, tile.depth, capability >= 90)),
    )
    build = driver.Build(decode, _THREADS, tile.stages, overlapped=capability >= 90)
    programs = _programs(product, tile.rows)
    launcher = driver.launcher(arguments, build, (programs, 1, 1), job.device)
    raw = driver.raw_kernel(arguments, build, job.device)
    return Launch(launcher, (product.x, *sources), product.outputs, raw, programs)
