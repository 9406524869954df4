"""The passes over sorted rows that follow a grouped GEMM. Each sum has a fixed order."""

from typing import Any

import torch
import triton
import triton.language as tl

from fused_act.backends.launches import Grid, Step, ceil_div
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import launch
from fused_act.backends.triton.driver import Build, Constant
from fused_act.backends.triton.launch import count, extent
from fused_act.backends.triton.overlap import overlapped_build, wait_for_previous

# mypy: disable-error-code="no-untyped-def, assignment"

_THREADS = 128
_TAIL_ROWS = 64


@triton.jit
def fused_act_token_sums(
    inputs,
    outputs,
    width,
    experts,
    TOP_K: tl.constexpr,
    BY_IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):
    """The inputs are the results, each slot's row, and any weights.

    With BY_IDS the results are in the order of the slots, and the second input is the ids.
    """
    across = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_previous(OVERLAPPED)
    total = tl.zeros((COLUMNS,), tl.float32)
    for k in tl.static_range(TOP_K):
        slot = token * TOP_K + k
        found = tl.load(inputs[1] + slot).to(tl.int64)
        routed = (found >= 0) & (found < experts) if BY_IDS else found >= 0
        row = inputs[0] + (slot if BY_IDS else found) * width
        term = tl.load(row + column, routed & (column < width), 0.0).to(tl.float32)
        if len(inputs) > 2:
            weight = tl.load(inputs[2] + slot).to(tl.float32)
            total = tl.fma(term, tl.where(routed, weight, 0.0), total)
        else:
            total += term
    tl.store(
        outputs[0] + token * width + column, total.to(outputs[0].dtype.element_ty), column < width
    )


@triton.jit
def fused_act_clear_tail(
    inputs, outputs, rows, width, count, COUNT: tl.constexpr, ROWS: tl.constexpr
):
    """The tail starts at the largest of the offsets."""
    index = tl.arange(0, COUNT)
    end = tl.max(tl.load(inputs[0] + index, index < count, 0), 0).to(tl.int64)
    first = tl.program_id(0).to(tl.int64) * ROWS
    for row in range(tl.maximum(first, end), tl.minimum(first + ROWS, rows)):
        for start in range(0, width, 1024):
            column = start + tl.arange(0, 1024)
            zeros = tl.zeros((1024,), outputs[0].dtype.element_ty)
            tl.store(outputs[0] + row * width + column, zeros, column < width)


@triton.jit
def fused_act_group_sums(
    inputs,
    outputs,
    width,
    SCALED: tl.constexpr,
    GATHERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The inputs are the matrix, the bounds, any scales and any tokens."""
    group, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.load(inputs[1] + group + 1)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.load(inputs[1] + group), end, ROWS):
        row = first + tl.arange(0, ROWS)
        source = tl.load(inputs[2 + SCALED] + row, row < end, 0) if GATHERED else row
        pointers = inputs[0] + source.to(tl.int64)[:, None] * width + column[None, :]
        terms = tl.load(pointers, (row < end)[:, None] & (column < width)[None, :], 0.0)
        terms = terms.to(tl.float32)
        sums += terms * tl.load(inputs[2] + row, row < end, 0.0)[:, None] if SCALED else terms
    tl.store(outputs[0] + group.to(tl.int64) * width + column, tl.sum(sums, 0), column < width)


def token_sums(
    device: torch.device, operands: Any, tokens: int, width: int, top_k: int, experts: int = 0
) -> list[Step]:
    """With ``experts``, the second operand is the ids."""
    *sources, total = (operand for operand in operands if operand)
    columns = min(1024, next_power_of_two(width))
    build = overlapped_build(fused_act_token_sums, _THREADS, None, device)
    constants = map(Constant, (top_k, experts > 0, columns, build.overlapped))
    grid = Grid(tokens * ceil_div(width, columns))
    sizes = extent(width), count(experts)
    return [launch.step_over(build, grid, device, sources, [total], *sizes, *constants)]


def cleared_tail(
    device: torch.device, operands: Any, rows: int, width: int, offsets: int
) -> list[Step]:
    build, grid = Build(fused_act_clear_tail, _THREADS), Grid(rows, 1, _TAIL_ROWS)
    sizes = count(rows), extent(width), count(offsets)
    constants = Constant(next_power_of_two(offsets)), Constant(_TAIL_ROWS)
    return [launch.step_over(build, grid, device, operands[:1], operands[1:], *sizes, *constants)]


def group_sums(device: torch.device, operands: Any, groups: int, width: int) -> list[Step]:
    (*_, scales, tokens, sums), rows, columns = operands, 64, 128
    sources = [operand for operand in operands[:-1] if operand]
    constants = map(Constant, (int(bool(scales)), bool(tokens), rows, columns))
    build, grid = Build(fused_act_group_sums, 256), Grid(width, groups, columns)
    return [launch.step_over(build, grid, device, sources, [sums], extent(width), *constants)]
