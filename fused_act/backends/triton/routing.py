"""Sorts the slots by expert with a stable counting sort, and divides the groups into tiles."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_act.backends.grouping import TILE_M, Routing, max_tiles
from fused_act.backends.launches import Grid, Recipe, Step, ceil_div
from fused_act.backends.problems import Operand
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


def _tiling(
    device: torch.device, source: Operand, targets: Any, rows: int, experts: int, offsets: bool
) -> Step:
    sizes = count(rows), count(experts), _lanes(experts), *map(Constant, (offsets, TILE_M, _BAND))
    build = Build(fused_act_tile_groups, 128)
    return launch.step_over(build, Grid(experts), device, [source], targets, *sizes)


def _offsets_steps(device: torch.device, operands: Any, rows: int, experts: int) -> list[Step]:
    return [_tiling(device, operands[0], operands[1:], rows, experts, True)]


def _sort_steps(
    device: torch.device, operands: Any, slots: int, experts: int, top_k: int
) -> list[Step]:
    ids, weights, counts, keys, sizes, bounds, scales, tokens, rows, *tiles = operands
    blocks, shared = ceil_div(slots, _BLOCK), (count(slots), count(experts))

    def step(kernel: Any, programs: int, *arguments: Any) -> Step:
        return launch.step_over(Build(kernel, _BLOCK), Grid(programs), device, *arguments)

    block, placed = Constant(_BLOCK), ([keys, weights, counts, bounds], [scales, tokens, rows])
    return [
        step(fused_act_count_slots, blocks, [ids], [counts, keys], *shared, _lanes(experts), block),
        step(fused_act_scan_counts, experts, [counts], [sizes], count(blocks)),
        _tiling(device, sizes, [bounds, *tiles], slots, experts, False),
        step(fused_act_place_slots, blocks, *placed, *shared, count(top_k), block),
    ]


class TritonRouter:
    """It keeps the launches that it has prepared, and so belongs to one plan."""

    def __init__(self) -> None:
        self._runners: dict[Hashable, Callable[[Any], None]] = {}

    def _run(self, steps: Callable[..., list[Step]], tensors: Any, *sizes: int) -> None:
        key = steps, sizes, *[t if t is None else t.dtype for t in tensors]
        if (run := self._runners.get(key)) is None:
            device, names = tensors[0].device, [str(i) for i in range(len(tensors))]
            operands = [
                t if t is None else Operand(name, 0, t.stride(), True, t.dtype)
                for name, t in zip(names, tensors)
            ]
            run = self._runners[key] = Recipe(steps(device, operands, *sizes)).bind(names, device)
        run(tensors)

    def sort(self, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        slots, blocks = ids.numel(), ceil_div(ids.numel(), _BLOCK)
        scratch = _integers(ids, (experts, blocks), (blocks, _BLOCK), experts)
        tokens, rows = _integers(ids, slots, ids.shape)
        bounds, *tiles = _bounds_and_tiles(ids, slots, experts)
        routing = Routing(bounds, ids.new_empty(slots, dtype=dtype), tokens, rows, *tiles)
        self._run(_sort_steps, (ids, weights, *scratch, *routing), slots, experts, ids.shape[1])
        return routing

    def from_offsets(self, offsets: Tensor, rows: int) -> Routing:
        bounds, tile_bounds, tiles = _bounds_and_tiles(offsets, rows, len(offsets))
        self._run(_offsets_steps, (offsets, bounds, tile_bounds, tiles), rows, len(offsets))
        return Routing(bounds, tile_bounds=tile_bounds, tiles=tiles)

    def combine(self, results: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        total = results.new_empty((len(rows), results.shape[1]))
        self._run(combine.token_sums, (results, rows, weights, total), *total.shape, rows.shape[1])
        return total

    def clear_tail(self, matrix: Tensor, bounds: Tensor) -> None:
        self._run(combine.cleared_tail, (bounds, matrix), *matrix.shape, len(bounds))

    def group_sums(self, matrix: Tensor, routing: Routing) -> Tensor:
        sums = matrix.new_empty((len(routing.bounds) - 1, matrix.shape[1]), dtype=torch.float32)
        self._run(combine.group_sums, (matrix, *routing[:3], sums), *sums.shape)
        return sums


def _integers(like: Tensor, *shapes: Any) -> list[Tensor]:
    return [like.new_empty(shape, dtype=torch.int32) for shape in shapes]


def _bounds_and_tiles(like: Tensor, rows: int, experts: int) -> list[Tensor]:
    return _integers(like, experts + 1, experts + 1, (max_tiles(rows, experts), 4))
