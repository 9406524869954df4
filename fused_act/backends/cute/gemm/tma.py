"""Tiles in swizzled shared memory, and the TMA copies that move them."""

from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Int16, Int32, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from fused_act.backends.cute.compilation import DTYPES

BARRIER_BYTES = 8
# Where every swizzle pattern repeats.
ALIGNMENT = 1024


class Box(NamedTuple):
    """The tile of a matrix that one copy moves."""

    dtype: torch.dtype
    rows: int
    columns: int
    transposed: bool = False  # dense along its rows, not its columns
    cluster: int = 1  # the CTAs that need it. Each fetches a share, and delivers it to all.

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    def shared(self, address: Any, count: int = 1) -> Any:
        """``count`` boxes that follow each other in shared memory, as one tensor of more rows."""
        layout = self._layout(count)
        pointer = cute.make_ptr(
            DTYPES[self.dtype], address, cutlass.AddressSpace.smem, assumed_align=ALIGNMENT
        )
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)

    def offset(self, row: Any, byte: Any, step: int) -> Any:
        """Where byte ``byte + step`` of a row lies. The two terms must have no bit in common.

        Each row permutes its 16-byte pieces, and a box wider than a swizzle is several boxes.
        """
        width = self._swizzle_bytes
        plain = row * width + byte
        swizzled = plain ^ ((plain >> 3) & (width - 16))
        return (swizzled ^ step % width) + step // width * width * self.rows

    def tensor_map(self, matrix: Any, *, store: bool = False) -> tuple[Any, Any]:
        """Runs on the host. Past the matrix's edge, loads give zeros and stores vanish."""
        if store:
            operation = cpasync.CopyBulkTensorTileS2GOp()
        elif self.cluster > 1:
            operation = cpasync.CopyBulkTensorTileG2SMulticastOp()
        else:
            operation = cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(
            operation, matrix, self._layout(1), (self.rows, self.columns), self.cluster
        )
        return atom, coordinates

    # One whole warp calls each of these. ``index`` counts in boxes.
    def load(
        self, tensor_map: Any, index: Any, address: Any, barrier: Any, alone: bool = False
    ) -> None:
        """A CTA that is ``alone`` in needing the box fetches every share, and keeps it."""
        own = cute.arch.block_idx_in_cluster() if self.cluster > 1 else 0
        mask = Int32(1) << own if alone else (1 << self.cluster) - 1
        receivers = {"mcast_mask": Int16(mask)} if self.cluster > 1 else {}
        for share in range(self.cluster) if alone else [own]:
            target, source = self._partition(tensor_map, index, address, share)
            cute.copy(tensor_map[0], source, target, tma_bar_ptr=barrier, **receivers)

    def store(self, tensor_map: Any, index: Any, address: Any) -> None:
        cute.copy(tensor_map[0], *self._partition(tensor_map, index, address, 0))

    def _partition(self, tensor_map: Any, index: Any, address: Any, share: Any) -> Any:
        """One CTA's share of the box, in shared and in global memory."""
        atom, coordinates = tensor_map
        return cpasync.tma_partition(
            atom,
            share,
            cute.make_layout(self.cluster),
            cute.group_modes(self.shared(address), 0, 2),
            cute.group_modes(cute.local_tile(coordinates, (self.rows, self.columns), index), 0, 2),
        )

    @property
    def _swizzle_bytes(self) -> int:
        dense = self.rows if self.transposed else self.columns
        return 64 if dense * self.dtype.itemsize % 128 else 128

    def _layout(self, count: int) -> Any:
        name = f"{'MN' if self.transposed else 'K'}_SW{self._swizzle_bytes}"
        atom = warpgroup.make_smem_layout_atom(
            warpgroup.SmemLayoutAtomKind[name], DTYPES[self.dtype]
        )
        order = (1, 0) if self.transposed else (0, 1)
        return cute.tile_to_shape(atom, (count * self.rows, self.columns), order)


def barrier_at(first: Any, index: Any) -> Any:
    address = first + index * BARRIER_BYTES
    return cute.make_ptr(cutlass.Int64, address, cutlass.AddressSpace.smem, assumed_align=8)


def expect(barrier: Any, size: int) -> None:
    """The barrier's phase ends when that many bytes have landed."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)


def wait_for_stores(but: int = 0) -> None:
    """Waits until TMA has read the source in shared memory of all but the last groups."""
    cute.arch.cp_async_bulk_wait_group(but, read=True)


def fence() -> None:
    """Orders this warp's reads and writes of shared memory before the copies that follow."""
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
