"""Which products the GEMM takes, and with what tile. A rule, never tuning. It needs no DSL."""

from typing import NamedTuple

from fused_act.backends.product import VECTOR, Product


class Tile(NamedTuple):
    rows: int
    columns: int  # of the accumulator, which gate and up share in a gated forward
    cluster: int


TILES = (Tile(128, 192, 2), Tile(128, 128, 2), Tile(128, 128, 1), Tile(64, 128, 1))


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
    row_tiles = -(-rows // (tile.rows * tile.cluster)) * tile.cluster
    return row_tiles * -(-width * len(product.weights) // tile.columns)


def choose(product: Product) -> Tile:
    return TILES[0]


def pays(product: Product) -> bool:
    return product.job.shape[0] > 64
