"""The tiles among which QuACK's GEMMs get their fastest, SonicMoE's too.

QuACK's own search compiles dozens of kernels for each GEMM, one after the other.
"""

from typing import Any, NamedTuple


class Tile(NamedTuple):
    """One of QuACK's configurations for Hopper."""

    tile_m: int
    tile_n: int
    pingpong: bool
    cluster_m: int = 2
    cluster_n: int = 1

    def __str__(self) -> str:
        return f"{self.tile_m}×{self.tile_n}{'p' * self.pingpong}{'n' * (self.cluster_n - 1)}"

    def config(self) -> Any:
        from quack.gemm_config import GemmConfig

        return GemmConfig(**self._asdict(), is_dynamic_persistent=False, device_capacity=9)

    def options(self) -> dict[str, Any]:
        """For a dense GEMM with SwiGLU."""
        untuned = {"config": self.config(), "tuned": False, "dynamic_scheduler": False}
        return {"activation": "swiglu", **untuned}


_USUAL = (Tile(128, 192, True), Tile(128, 128, True), Tile(128, 256, False))
# Few tokens cannot fill a cluster along M.
DENSE_TILES = (*_USUAL, *(tile._replace(cluster_m=1, cluster_n=2) for tile in _USUAL))
GROUPED_TILES = (*DENSE_TILES, Tile(192, 128, True), Tile(256, 128, False), Tile(256, 192, False))
