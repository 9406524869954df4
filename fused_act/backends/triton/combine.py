"""The passes over sorted rows that follow a grouped GEMM. Each sum has a fixed order."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fused_act.backends.grouping import Routing
from fused_act.backends.launches import Grid, Step, ceil_div, times
from fused_act.backends.operands import Operand
from fused_act.backends.tiling import next_power_of_two
from fused_act.backends.triton import launch
from fused_act.backends.triton.driver import Build, Constant
from fused_act.backends.triton.launch import count, extent
from fused_act.backends.triton.overlap import overlapped_build, wait_for_previous

# mypy: disable-error-code="no-untyped-def, assignment"

_THREADS = 128
_TAIL_ROWS = 64
_SHARES = 32  # the programs that clear one group's matrix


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
    inputs, outputs, rows, widths, count, COUNT: tl.constexpr, ROWS: tl.constexpr
):
    """The tail starts at the largest of the offsets."""
    index = tl.arange(0, COUNT)
    end = tl.max(tl.load(inputs[0] + index, index < count, 0), 0).to(tl.int64)
    first = tl.program_id(0).to(tl.int64) * ROWS
    for row in range(tl.maximum(first, end), tl.minimum(first + ROWS, rows)):
        for i in tl.static_range(len(outputs)):
            for start in range(0, widths[i], 1024):
                column = start + tl.arange(0, 1024)
                zeros = tl.zeros((1024,), outputs[i].dtype.element_ty)
                tl.store(outputs[i] + row * widths[i] + column, zeros, column < widths[i])


@triton.jit
def fused_act_clear_empty_groups(inputs, outputs, size):
    group, zeros = tl.program_id(1), tl.zeros((1024,), outputs[0].dtype.element_ty)
    if tl.load(inputs[0] + group) == tl.load(inputs[0] + group + 1):
        for start in range(tl.program_id(0).to(tl.int64) * 1024, size, tl.num_programs(0) * 1024):
            element = start + tl.arange(0, 1024)
            tl.store(outputs[0] + group * size + element, zeros, element < size)


@triton.jit
def fused_act_group_sums(
    inputs,
    outputs,
    width,
    stride,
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
        pointers = inputs[0] + source.to(tl.int64)[:, None] * stride + column[None, :]
        terms = tl.load(pointers, (row < end)[:, None] & (column < width)[None, :], 0.0)
        terms = terms.to(tl.float32)
        sums += terms * tl.load(inputs[2] + row, row < end, 0.0)[:, None] if SCALED else terms
    tl.store(outputs[0] + group.to(tl.int64) * width + column, tl.sum(sums, 0), column < width)


def token_sums(
    device: torch.device,
    results: Operand,
    rows: Operand,
    weights: Operand | None,
    total: Operand,
    experts: int,
) -> Step:
    """With ``experts``, ``rows`` are the ids."""
    (tokens, width), sources = total.shape, [results, rows, *filter(None, [weights])]
    columns = min(1024, next_power_of_two(width))
    build = overlapped_build(fused_act_token_sums, _THREADS, None, device)
    constants = map(Constant, (rows.shape[1], experts > 0, columns, build.overlapped))
    grid, sizes = Grid(times(tokens, ceil_div(width, columns))), (extent(width), count(experts))
    return launch.step_over(build, grid, device, sources, [total], *sizes, *constants)


def cleared_tail(device: torch.device, matrices: Sequence[Operand], offsets: Operand) -> Step:
    rows, (groups,) = matrices[0].shape[0], offsets.shape
    build, grid = Build(fused_act_clear_tail, _THREADS), Grid(rows, 1, _TAIL_ROWS)
    sizes = count(rows), tuple(extent(each.shape[1]) for each in matrices), count(groups)
    constants = Constant(next_power_of_two(groups)), Constant(_TAIL_ROWS)
    targets = [
        each._replace(dtype=torch.uint8) if each.dtype.itemsize == 1 else each for each in matrices
    ]
    return launch.step_over(build, grid, device, [offsets], targets, *sizes, *constants)


def cleared_empty_groups(device: torch.device, stack: Operand, bounds: Operand) -> Step:
    build, grid = Build(fused_act_clear_empty_groups, _THREADS), Grid(_SHARES, stack.shape[0])
    return launch.step_over(build, grid, device, [bounds], [stack], extent(stack.strides[0], "i64"))


def group_sums(device: torch.device, matrix: Operand, routing: Routing, sums: Operand) -> Step:
    (groups, width), rows, columns = sums.shape, 64, 128
    sources = [matrix, *filter(None, routing[:3])]
    constants = map(Constant, (int(bool(routing.scales)), bool(routing.tokens), rows, columns))
    build, grid = Build(fused_act_group_sums, 256), Grid(width, groups, columns)
    sizes = extent(width), extent(matrix.strides[0])
    return launch.step_over(build, grid, device, sources, [sums], *sizes, *constants)
