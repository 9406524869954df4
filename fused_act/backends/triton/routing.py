"""Sorts the slots by expert with a stable counting sort, and divides the groups into tiles."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fused_act.backends.grouping import TILE_M, Routing, max_tiles
from fused_act.backends.launches import Grid, Recipe, Step, ceil_div, largest
from fused_act.backends.operands import Operand
from fused_act.backends.program import ProgramWriter
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import combine, launch
from fused_act.backends.triton.driver import Build, Constant
from fused_act.backends.triton.launch import count

# mypy: disable-error-code="no-untyped-def, assignment"

_BLOCK = 256  # slots. Ranking them takes the square of it.
# The most tiles in a band. Those in flight then form a near square, which reads the least memory.
_BAND = 20


@triton.jit
def fused_act_count_slots(
    inputs, outputs, slots, experts, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
):
    """From the ids to a count for each expert and block, and to a key for each slot.

    Within a block, keys are ordered by expert and then by slot. They are negative for no expert.
    """
    block, expert, lane = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, BLOCK)
    slot = block * BLOCK + lane
    chosen = tl.load(inputs[0] + slot, slot < slots, -1)
    chosen = tl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(tl.int32)
    tl.store(outputs[1] + slot, chosen * BLOCK + lane)
    counts = tl.histogram(tl.maximum(chosen, 0), EXPERTS)
    counts -= tl.where(expert == 0, tl.sum((chosen < 0).to(tl.int32), 0), 0)
    row = outputs[0] + expert.to(tl.int64) * tl.num_programs(0)
    tl.store(row + block, counts, expert < experts)


@triton.jit
def fused_act_scan_counts(inputs, outputs, blocks):
    """Replaces each count with the sum of those before it, and writes each expert's total."""
    row, total = inputs[0] + tl.program_id(0).to(tl.int64) * blocks, 0
    for first in range(0, blocks, 1024):
        block = first + tl.arange(0, 1024)
        counts = tl.load(row + block, block < blocks, 0)
        tl.store(row + block, total + tl.cumsum(counts, 0) - counts, block < blocks)
        total += tl.sum(counts, 0)
    tl.store(outputs[0] + tl.program_id(0), total)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _clamped_ends(offsets, index, experts, rows):
    ends = tl.load(offsets + index, (index >= 0) & (index < experts), 0)
    return tl.associative_scan(tl.minimum(tl.maximum(ends, 0), rows).to(tl.int32), 0, _larger)


@triton.jit
def fused_act_tile_groups(
    inputs,
    outputs,
    rows,
    experts,
    EXPERTS: tl.constexpr,
    FROM_OFFSETS: tl.constexpr,
    TILE: tl.constexpr,
    BAND: tl.constexpr,
):
    """From the groups' sizes or offsets to one expert's bounds, tile bounds and tiles."""
    own, expert = tl.program_id(0), tl.arange(0, EXPERTS)
    if FROM_OFFSETS:
        sizes = _clamped_ends(inputs[0], expert, experts, rows)
        sizes -= _clamped_ends(inputs[0], expert - 1, experts, rows)
    else:
        sizes = tl.load(inputs[0] + expert, expert < experts, 0)
    size, earlier = tl.sum(tl.where(expert == own, sizes, 0), 0), tl.where(expert < own, sizes, 0)
    start, first_tile = tl.sum(earlier, 0), tl.sum((earlier + (TILE - 1)) // TILE, 0)
    tiles, side = (size + (TILE - 1)) // TILE, tl.arange(0, 2)
    tl.store(outputs[0] + own + side, start + side * size)
    tl.store(outputs[1] + own + side, first_tile + side * tiles)
    bands = tl.maximum((tiles + (BAND - 1)) // BAND, 1)
    height = (tiles + 2 * bands - 1) // (2 * bands) * 2  # even, since blocks work in pairs
    for first in range(0, tiles, 128):
        tile = first + tl.arange(0, 128)
        entry, top = outputs[2] + 4 * (first_tile + tile), tile // height * height
        tl.store(entry, own, tile < tiles)
        tl.store(entry + 1, first_tile + top, tile < tiles)
        tl.store(entry + 2, start + top * TILE, tile < tiles)
        tl.store(entry + 3, tl.minimum(height * TILE, size - top * TILE), tile < tiles)


@triton.jit
def fused_act_place_slots(inputs, outputs, slots, experts, top_k, BLOCK: tl.constexpr):
    keys, weights, earlier_blocks, bounds = inputs
    scales, tokens, rows = outputs
    block, lane = tl.program_id(0), tl.arange(0, BLOCK)
    slot = block * BLOCK + lane
    key = tl.load(keys + slot)
    chosen, routed = key // BLOCK, key >= 0
    row = tl.load(bounds + chosen, routed, 0)
    row += tl.load(earlier_blocks + chosen.to(tl.int64) * tl.num_programs(0) + block, routed, 0)
    for part in tl.static_range(0, BLOCK, 64):
        # Unsigned, so that one comparison finds the earlier slots of the same expert.
        others = tl.load(keys + block * BLOCK + part + tl.arange(0, 64))
        distance = (others[:, None] - (key - lane)[None, :]).to(tl.uint32)
        row += tl.sum((distance < lane.to(tl.uint32)[None, :]).to(tl.int32), 0)
    tl.store(rows + slot, tl.where(routed, row, -1), slot < slots)
    tl.store(tokens + row, slot // top_k, routed)
    tl.store(scales + row, tl.load(weights + slot, routed).to(tl.float32), routed)
    # ATen's gather reads the rows past the last group too.
    tail = (slot >= tl.load(bounds + experts)) & (slot < slots)
    tl.store(tokens + slot, 0, tail)
    tl.store(scales + slot, 0.0, tail)


def _lanes(experts: int) -> Constant:
    return Constant(max(32, next_power_of_two(experts)))


class TritonRouter:
    def __init__(self, program: ProgramWriter) -> None:
        self._program, self._device = program, program.device

    def _integers(self, *shape: int, name: str | None = None) -> Operand:
        return self._program.new(shape, torch.int32, name)

    def _run(self, *steps: Step) -> None:
        self._program.launch(Recipe(steps))

    def sort(self, ids: Operand, weights: Operand, routing: Routing) -> Routing:
        (bounds, *placed), experts = (each for each in routing if each), routing.groups
        slots, top_k = placed[0].shape[0], ids.shape[1]
        blocks, shared = ceil_div(largest(slots), _BLOCK), (count(slots), count(experts))
        counts, keys = self._integers(experts, blocks), self._integers(blocks, _BLOCK)
        sizes, block = self._integers(experts), Constant(_BLOCK)

        def run(kernel: Any, programs: int, *arguments: Any) -> None:
            build = Build(kernel, _BLOCK)
            self._run(launch.step_over(build, Grid(programs), self._device, *arguments))

        run(fused_act_count_slots, blocks, [ids], [counts, keys], *shared, _lanes(experts), block)
        run(fused_act_scan_counts, experts, [counts], [sizes], count(blocks))
        routing = self._with_tiles(routing, sizes, slots, from_offsets=False)
        sources = [keys, weights, counts, bounds]
        run(fused_act_place_slots, blocks, sources, placed, *shared, count(top_k), block)
        return routing

    def from_offsets(self, offsets: Operand, rows: Operand, routing: Routing) -> Routing:
        return self._with_tiles(routing, offsets, rows.shape[0], from_offsets=True)

    def _with_tiles(
        self, routing: Routing, source: Operand, rows: int, from_offsets: bool
    ) -> Routing:
        experts, build = routing.groups, Build(fused_act_tile_groups, 128)
        tile_bounds = self._integers(experts + 1, name="tile_bounds")
        tiles = self._integers(max_tiles(largest(rows), experts), 4, name="tiles")
        operands = [source], [routing.bounds, tile_bounds, tiles]
        constants = _lanes(experts), *map(Constant, (from_offsets, TILE_M, _BAND))
        sizes = count(rows), count(experts), *constants
        self._run(launch.step_over(build, Grid(experts), self._device, *operands, *sizes))
        return routing._replace(tile_bounds=tile_bounds, tiles=tiles)

    def combine(
        self, results: Operand, rows: Operand, weights: Operand | None, experts: int = 0
    ) -> Operand:
        total = self._program.new((rows.shape[0], results.shape[1]), results.dtype)
        self._run(combine.token_sums(self._device, results, rows, weights, total, experts))
        return total

    def clear_tail(self, matrices: Sequence[Operand], bounds: Operand) -> None:
        self._run(combine.cleared_tail(self._device, matrices, bounds))

    def clear_empty_groups(self, stack: Operand, bounds: Operand) -> None:
        self._run(combine.cleared_empty_groups(self._device, stack, bounds))

    def group_sums(self, matrix: Operand, routing: Routing) -> Operand:
        sums = self._program.new((routing.groups, matrix.shape[1]), torch.float32)
        self._run(combine.group_sums(self._device, matrix, routing, sums))
        return sums
