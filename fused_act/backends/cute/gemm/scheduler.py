"""Which tiles of the output a block computes, and in what order."""

from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute

from fused_act.backends.cute.gemm.arguments import GemmShape
from fused_act.backends.cute.gemm.tiles import TILE_K, GemmTile

# The tiles in flight then form a near square, which reads a quarter less memory than 1024 does.
_BAND_ROWS = 2048


class TileScheduler:
    """Numbers the tiles of one (M, N) output. A cluster has ``range(first, end, stride)``."""

    def __init__(self, tile: GemmTile, tile_n: int, shape: GemmShape, band: int) -> None:
        self._tile, self._band = tile, band
        self._m_tiles = _ceil_div(shape.m, tile.m * tile.cluster)
        self._n_tiles = _ceil_div(shape.n, tile_n)
        self.end = Int32(self._m_tiles * self._n_tiles)
        self.first = cute.arch.block_idx()[0] // tile.cluster
        self.stride = cute.arch.grid_dim()[0] // tile.cluster

    def locate(self, number: Any) -> tuple[Any, Any]:
        """This block's (m, n), in tiles. Numbers run down a band first, to share loads in L2."""
        cluster = self._tile.cluster
        number, band = Uint32(number), max(1, self._band // (self._tile.m * cluster))
        first_m = number // (band * self._n_tiles) * band
        height = cutlass.min(Uint32(band), self._m_tiles - first_m)
        within = number - first_m * self._n_tiles
        m = Int32(first_m + within % height) * cluster + cute.arch.block_idx_in_cluster()
        return cute.arch.make_warp_uniform(m), cute.arch.make_warp_uniform(Int32(within // height))


def steps_of(shape: GemmShape) -> list[Any]:
    """How many steps of the K loop each segment takes."""
    return [Int32(_ceil_div(k, TILE_K)) for k in shape.k]


def _ceil_div(dividend: Any, divisor: int) -> Any:
    return (Uint32(dividend) + (divisor - 1)) // divisor
