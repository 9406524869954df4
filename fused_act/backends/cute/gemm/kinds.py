"""What a kind of epilogue operand must provide, and what it is told of the tile."""

from typing import Any, NamedTuple

from cutlass import Int32, Uint32

from fused_act.backends.cute.arithmetic import Lanes
from fused_act.backends.cute.gemm import groups, tma
from fused_act.backends.cute.gemm.arguments import GemmShape, NamedArguments
from fused_act.backends.cute.gemm.declaration import GemmDeclaration, KernelOperand
from fused_act.backends.cute.gemm.fragments import MMA_M, ROWS, Words
from fused_act.backends.cute.gemm.tiles import WARPS


class Chunking:
    """How a warp divides its part of a tile. Chunks are numbered down each strip in turn."""

    def __init__(self, gemm: GemmDeclaration, store_slots: int) -> None:
        self.store_slots, self.dtype = store_slots, gemm.dtype
        self.tile_m = gemm.tile.m // gemm.tile.sharers  # of one consumer
        self.sharers = gemm.tile.sharers
        self.tile_n = gemm.tile.n // gemm.accumulators  # of one accumulator
        self.is_backward = gemm.arithmetic.math.output_mask is not None
        # Whether gate and up alternate in the accumulators' columns.
        self.interleaved = len(gemm.segments[0].b) < gemm.accumulators
        # Whole 128-byte lines where they fit: half lines made the backward up to 13% slower.
        self.box = tma.Box(gemm.dtype, *((16, 32) if self.tile_n % 64 else (8, 64)))
        # Nothing hides a promoted GEMM's epilogue. One that only stores takes fewer, larger chunks.
        stored = [each.kind for each in gemm.operands if each.kind in ("output", "cast")]
        is_store = gemm.arithmetic.math.variant.formula.is_identity and stored == ["output"]
        if hurries := gemm.segments[0].promoted and is_store:
            self.box = self.box._replace(rows=ROWS)
        self.strips = self.tile_n // self.box.columns
        # The strips in one pass through the epilogue's code. An FP8 output's scale covers two.
        self.together = self.strips if hurries else 2 if "cast" in stored else 1
        self.in_strip = self.tile_m // WARPS // self.box.rows
        self.count = self.strips * self.in_strip


class WarpTile(NamedTuple):
    """Where one warp's part of one tile lies."""

    chunks: Chunking
    shape: GemmShape
    staging: Any  # addresses in shared memory
    barriers: Any
    stride: int  # from a warp's staging area to the next one's
    warp: Any  # within its warpgroup
    place: tuple[Any, Any]  # of the consumer's tile
    earlier_tiles: Any  # of this warp. They decide the phases of its barriers.

    def first_column(self, strip: Any) -> Any:
        return self.place[1] * self.chunks.tile_n + strip * self.chunks.box.columns

    def first_row(self, down: int) -> Any:
        block, row = divmod(down * self.chunks.box.rows, ROWS)
        return self.place[0] * self.chunks.tile_m + self.warp * ROWS + (block * MMA_M + row)

    def box_index(self, chunk: Any) -> tuple[Any, Any]:
        chunks, (row, column), in_block = self.chunks, self.place, ROWS // self.chunks.box.rows
        strip, down = Uint32(chunk) // chunks.in_strip, Uint32(chunk) % chunks.in_strip
        block = row * (chunks.tile_m // ROWS) + self.warp + Int32(down // in_block) * WARPS
        return block * in_block + Int32(down % in_block), column * chunks.strips + Int32(strip)


class Chunk(NamedTuple):
    number: Any
    down: int  # within its strip
    column: Any  # its first
    words: list[Words]  # of each accumulator, rounded


class OperandKind:
    """All of a kernel's operands of one kind. The methods are in the order of their calls."""

    staging_bytes = barriers = 0  # of each warp
    staging_offset: int
    tile: WarpTile
    tensors: list[Any]  # what ``bind`` gave for each operand, or a group's part of that

    def __init__(self, chunks: Chunking, operands: list[KernelOperand]) -> None:
        self.chunks, self.operands = chunks, operands

    def bind(self, operand: KernelOperand, arguments: NamedArguments, m: Any, n: Any) -> Any:
        """Runs on the host, and gives the kernel's argument."""
        return arguments.vector(operand, n)

    def part_of(self, operand: KernelOperand, tensor: Any, group: groups.Group) -> Any:
        """The argument as a dense GEMM of the group alone would have it."""
        return groups.part_of(operand.grouping, tensor, group)

    def start_tile(self) -> None:
        """Loads into registers, before the mainloop."""

    def prefetch(self) -> None:
        """Starts copies into shared memory, before the mainloop."""

    def before_rounding(self, accumulators: Any) -> None:
        """May change the accumulators in place."""

    def start_strip(self, column: Any) -> None:
        """A pass is traced once, so only tensors of registers carry anything to the next one."""

    def load(self, chunk: Chunk) -> list[Lanes]:
        """Its operands of the math."""
        return []

    def after_rounding(self, chunk: Chunk, accumulators: list[Lanes]) -> list[Lanes]:
        return accumulators

    def take(self, chunk: Chunk, results: list[Lanes]) -> None:
        """Stores or reduces what the math gave."""

    def finish_strip(self, column: Any) -> None:
        pass

    def finish_tile(self) -> None:
        pass
