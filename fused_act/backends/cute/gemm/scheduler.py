"""Which tiles of the output a CTA computes, and in what order."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

from fused_act.backends.architectures import GemmTile
from fused_act.backends.cute.gemm.arguments import GemmShape
from fused_act.backends.cute.gemm.declaration import KernelOperand
from fused_act.backends.cute.gemm.groups import Group
from fused_act.backends.cute.gemm.tiles import TILE_K, step_of

_uniform = cute.arch.make_warp_uniform


class TilePlace(NamedTuple):
    m: Any  # in tiles, and within any group
    n: Any
    group: Any = None
    shares: Any = True  # whether the cluster's other CTA has the same tile of the multicast side


class TileScheduler:
    """Numbers the tiles of one (M, N) output. A cluster has ``range(first, end, stride)``."""

    def __init__(self, tile: GemmTile, tile_n: int, shape: GemmShape) -> None:
        self._tile, self._raster_group = tile, Uint32(shape.raster_group)
        self._m_tiles = _ceil_div(shape.m, tile.m * tile.cluster)
        self._n_tiles = _ceil_div(shape.n, tile_n)
        self._steps = [Int32(_ceil_div(k, TILE_K)) for k in shape.k]
        self.end = Int32(self._m_tiles * self._n_tiles)
        self.first = cute.arch.block_idx()[0] // tile.cluster
        self.stride = cute.arch.grid_dim()[0] // tile.cluster

    def steps_of(self, place: TilePlace) -> list[Any]:
        """How many steps of the K loop each segment takes."""
        return self._steps

    def steps_from(self, number: Any, tiles: Any) -> Any:
        """The steps of that many of the CTA's tiles, which is at most one for each consumer."""
        return tiles * sum(self._steps)

    def locate(self, number: Any) -> TilePlace:
        """Numbers run down a raster group first, to share loads in L2."""
        down, _, _, across = _rasterised(
            Uint32(number), self._raster_group, self._m_tiles, self._n_tiles
        )
        m = Int32(down) * self._tile.cluster + cute.arch.block_idx_in_cluster()
        return TilePlace(_uniform(m), _uniform(Int32(across)))


class _PairScheduler(TileScheduler):
    """Numbers each CTA's tiles, and a cluster has two that follow each other.

    So no group is padded to whole clusters. Where the two are not neighbours, as at the foot of a
    raster group of odd height, each CTA loads for itself. An odd last tile is computed by both.
    """

    def __init__(self, tile: GemmTile, tile_n: int, shape: GemmShape) -> None:
        super().__init__(tile._replace(cluster=1), tile_n, shape)

    def _shares(self, row: Any, height: Any, repeats: Any) -> Any:
        alone = cutlass.select_(self.first % 2 == 0, Int32(height - 1), Int32(0))
        return _uniform(Int32((Int32(row) != alone) & ~repeats))


class RowGroupScheduler(_PairScheduler):
    """For groups along M. The routing's table gives each tile its raster group."""

    def __init__(self, tile: GemmTile, tile_n: int, shape: GemmShape, routing: Any) -> None:
        super().__init__(tile, tile_n, shape)
        self._table, tile_bounds, groups = routing
        self._count = _uniform(_read(tile_bounds + groups, 1)[0]) * Int32(self._n_tiles)
        self.end = self._count + (self._count & 1)

    def locate(self, number: Any) -> TilePlace:
        own = Uint32(cutlass.min(number, self._count - 1))
        entry = _read((self._table + 4 * Int32(own // self._n_tiles)).align(16), 4)
        expert, first_tile, start, size = map(_uniform, entry)
        within, height = own - Uint32(first_tile) * self._n_tiles, _ceil_div(size, self._tile.m)
        m, n = _uniform(Int32(within % height)), _uniform(Int32(within // height))
        shares = self._shares(m, height, number >= self._count)
        return TilePlace(m, n, Group(expert, start, size, first_tile), shares)


class DepthGroupScheduler(_PairScheduler):
    """For groups along K. Each has the same tiles, whose number of steps is its own."""

    def __init__(
        self, tile: GemmTile, tile_n: int, shape: GemmShape, routing: Any, b: KernelOperand
    ) -> None:
        super().__init__(tile, tile_n, shape)
        (self._bounds, groups), self._order = routing, -1 if b.gathered else 1
        self._in_tiles, self._step = b.grouping == "tiles", step_of(b.dtype)
        self._count = self._m_tiles * self._n_tiles
        self._padded = self._count + self._count % 2  # a pair has one group, and so equal steps
        self.end = Int32(self._padded) * groups

    def _group(self, number: Any) -> Group:
        expert = _uniform(Int32(Uint32(cutlass.min(number, self.end - 1)) // self._padded))
        start, end = map(_uniform, _read(self._bounds + expert, 2))
        if not self._in_tiles:
            return Group(expert, start, end - start, Int32(0))
        first = Int32(cutlass.select_(end > start, start, Int32(0)))  # whose scales exist
        return Group(expert, first * self._step, (end - start) * self._step, first)

    def steps_of(self, place: TilePlace) -> list[Any]:
        """An empty group takes one step, of zeros or of tiles that are then discarded."""
        return [cutlass.max(Int32(_ceil_div(place.group.size, self._step)), 1)]

    def steps_from(self, number: Any, tiles: Any) -> Any:
        places = [
            TilePlace(0, 0, self._group(number + i * self.stride)) for i in range(self._tile.turns)
        ]
        return sum(Int32(i < tiles) * self.steps_of(place)[0] for i, place in enumerate(places))

    def locate(self, number: Any) -> TilePlace:
        group, tiles = self._group(number), (self._m_tiles, self._n_tiles)[:: self._order]
        within = Uint32(number) - Uint32(group.expert) * self._padded
        own = cutlass.min(within, self._count - 1)
        down, row, height, across = _rasterised(own, self._raster_group, *tiles)
        # A repeated tile moves past the edge, or it would be added to a running total twice.
        down = cutlass.select_(within < self._count, Int32(down), Int32(tiles[0]))
        m, n = (_uniform(Int32(down)), _uniform(Int32(across)))[:: self._order]
        return TilePlace(m, n, group, self._shares(row, height, within >= self._count))


def _rasterised(number: Any, most: Any, rows: Any, columns: Any) -> tuple[Any, Any, Any, Any]:
    """Returns a tile's row, its row in its raster group, that group's height, and its column."""
    top = number // (most * columns) * most
    height, within = cutlass.min(most, rows - top), number - top * columns
    return top + within % height, within % height, height, within // height


def _read(pointer: Any, count: int) -> list[Any]:
    values = cute.make_tensor(pointer, cute.make_layout(count)).load()
    return [values[i] for i in range(count)]


def _ceil_div(dividend: Any, divisor: int) -> Any:
    return (Uint32(dividend) + (divisor - 1)) // divisor
