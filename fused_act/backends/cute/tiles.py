"""Which products the GEMM takes, and with what tile. A rule, never tuning. It needs no DSL."""

from typing import NamedTuple

from fused_act.backends.product import Product
from fused_act.backends.tiling import VECTOR, ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int  # of the accumulator, which gate and up share in a gated forward
    cluster: int


# Microseconds for a block to advance its tile by a depth of 64, fitted to an H200.
_STEP_TIMES = {Tile(128, 192, 2): 0.52, Tile(128, 128, 2): 0.36, Tile(128, 128, 1): 0.40}
TILES = tuple(_STEP_TIMES)


def fits(product: Product) -> bool:
    """The copy engine needs rows of whole 16-byte vectors, and 32-bit coordinates."""
    rows, width = product.job.shape
    return (
        product.on_hopper
        and not (width % VECTOR or product.depth % VECTOR)
        and max(rows, width, product.depth) < 2**30
        and (product.weights_dense_along(0) or product.weights_dense_along(1))
    )


def blocks_needed(product: Product, tile: Tile) -> int:
    rows, width = product.job.shape
    row_tiles = ceil_div(rows, tile.rows * tile.cluster) * tile.cluster
    return row_tiles * ceil_div(width * len(product.weights), tile.columns)


def choose(product: Product) -> Tile:
    return min(TILES, key=lambda tile: _time(product, tile))


def pays(product: Product) -> bool:
    """It does not where tiles are too few to fill the GPU evenly: cuBLAS has finer ones."""
    return _time(product, choose(product)) < product.least_unfused_time()


def _time(product: Product, tile: Tile) -> float:
    """An estimate in microseconds."""
    rows = product.job.shape[0]
    waves = ceil_div(blocks_needed(product, tile), product.processors)
    loop = waves * ceil_div(product.depth, 64) * _STEP_TIMES[tile]
    loop = max(loop, product.weight_bytes / 3.9e6)
    # The copy engine is slow to fill rows past the edge with zeros.
    loop *= 1 + -rows % tile.rows / (rows + -rows % tile.rows)
    # Besides the launch, the last epilogue has nothing to hide behind.
    return 1.08 * loop + 7.5 if product.backward else loop + 3.4
