"""Casts a matrix to FP8 in one layout or both, dequantises it, or transposes it, in one read."""

from typing import Any

import triton
import triton.language as tl

from fused_act.backends.fp8_weights import Fp8CopyProblem
from fused_act.backends.launches import Grid, Recipe, ceil_div
from fused_act.backends.problems import E4M3, LARGEST_E4M3, MIN_AMAX, SCALE_BLOCK, Cast
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.access import row_program
from fused_act.backends.triton.driver import Constant
from fused_act.backends.triton.fp8_weights import as_loaded, dequantized, layout_of, scales_at
from fused_act.backends.triton.overlap import let_next_start, overlapped_build, wait_for_previous

# mypy: disable-error-code="no-untyped-def"

_THREADS = 128  # With twice as many, both layouts took a third longer.
_TILE, _LARGEST, _MIN_AMAX = map(tl.constexpr, (SCALE_BLOCK, LARGEST_E4M3, MIN_AMAX))


@triton.jit
def fused_act_copy_fp8(
    inputs,  # the source, and then its scales or the routing
    outputs,  # each target's data, and then each one's scales
    strides,
    scale_layouts,
    targets,  # see ``_layout``
    rows,
    columns,
    groups,
    OVERLAPPED: tl.constexpr,
):
    """A program has one tile of one target, whose strides are for the source's rows and columns.

    Its neighbour reads the same tile from L2. Both targets would leave room for one program an SM.
    """
    program, part = tl.program_id(0) // len(targets), tl.program_id(0) % len(targets)
    across, down = tl.cdiv(columns, _TILE), row_program()
    expert, first = (program // across).to(tl.int64), program % across * _TILE
    lane, step = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    wait_for_previous(OVERLAPPED)
    let_next_start(OVERLAPPED)
    start, end = down * _TILE, rows
    if down >= (tl.load(inputs[2] + groups) if len(inputs) > 2 else tl.cdiv(rows, _TILE)):
        return
    if len(inputs) > 2:
        entry = inputs[1] + 4 * down
        start = tl.load(entry + 2) + (down - tl.load(entry + 1)) * _TILE
        end = tl.load(entry + 2) + tl.load(entry + 3)
    row = start + lane
    column, has_column = (first + step).to(tl.int64), first + step < columns
    source = tl.load(inputs[3] + row, row < end, 0) if len(inputs) > 3 else row
    offsets = expert * strides[0] + source.to(tl.int64) * strides[1] + column * strides[2]
    for i in tl.static_range(len(targets)):
        if part == i:
            data = tl.load(inputs[0] + offsets, (row < end) & has_column, 0.0)
            if len(scale_layouts) > 0:
                own = row.to(tl.int32)
                factors = scales_at(inputs[1], scale_layouts[0], expert, own, first, step)
                data = dequantized(data, factors, outputs[0].dtype.element_ty)
            if targets[i][3]:  # transposed, with any padding
                padded = down * _TILE + lane
                place = expert, padded, column, padded < targets[i][2], has_column
            else:
                place = expert, row, column, row < end, has_column
            if len(outputs) > len(targets):
                scales = outputs[len(targets) + i]
                _store_in_fp8(outputs[i], scales, targets[i], place, down, first // _TILE, data)
            else:
                _store(outputs[i], targets[i][0], place, data)


@triton.jit
def _store(target, strides, place, data):
    expert, row, column, has_row, has_column = place
    offsets = expert * strides[0] + row * strides[1] + column * strides[2]
    tl.store(target + offsets, data, has_row & has_column)


@triton.jit
def _store_in_fp8(target, scales, layout, place, down, across, data):
    """As ``act_quant`` rounds. As integers, magnitudes put NaN last."""
    expert, row, column, has_row, has_column = place
    strides, amax = layout[1], data.to(tl.int16, bitcast=True) & 0x7FFF
    scales += expert * strides[0]
    if layout[4]:  # a block
        amax, is_inside = tl.max(amax), True
        scales += down * strides[1] + across * strides[2]
    elif layout[3]:
        amax, is_inside = tl.max(amax, 0)[None, :], has_column
        scales += down * strides[1] + column * strides[2]
    else:
        amax, is_inside = tl.max(amax, 1)[:, None], has_row
        scales += row * strides[1] + across * strides[2]
    amax = amax.to(tl.int16).to(data.dtype, bitcast=True).to(tl.float32)
    scale = tl.div_rn(tl.maximum(amax, _MIN_AMAX, tl.PropagateNan.ALL), _LARGEST)
    tl.store(scales, scale, is_inside)
    _store(target, layout[0], place, (data.to(tl.float32) * (1.0 / scale)).to(tl.float8e4nv))


def fits(problem: Fp8CopyProblem) -> bool:
    scales = [each.scale for each in problem.targets if each.scale]
    return not scales or (
        problem.source.dtype.itemsize == 2
        and driver.converts_to(E4M3, problem.pointwise.device)
        and all(each.k == SCALE_BLOCK and each.rows in (1, SCALE_BLOCK) for each in scales)
    )


def _layout(target: Cast) -> tuple[Any, ...]:
    """The strides of its data and of its scales, its length along the rows, and its form."""
    data, scale, transposed = target
    views = [
        t.as_stack().mT if transposed else t.as_stack() for t in (data, scale and scale.values) if t
    ]
    length = launch.extent(data.shape[-1] if transposed else 0, dtype=E4M3)
    strides = launch.strides(views[0]), tuple(map(launch.count, views[-1].strides * bool(scale)))
    return *strides, length, Constant(transposed), Constant(bool(scale and scale.rows != 1))


def prepare(problem: Fp8CopyProblem) -> Recipe:
    device, scale, routing = problem.pointwise.device, problem.scale, problem.routing
    source = as_loaded(problem.source.as_stack(), device)
    scales = [scale._replace(values=scale.values.as_stack().moved(0, -1))] if scale else []
    sources = [source, *(as_loaded(each.values, device) for each in scales), *routing]
    targets = [as_loaded(each.data, device) for each in problem.targets]
    targets += [each.scale.values for each in problem.targets if each.scale]
    experts, rows, columns = source.shape
    height = SCALE_BLOCK * routing[0].shape[0] if routing else rows
    grid = Grid(
        len(problem.targets) * experts * ceil_div(columns, SCALE_BLOCK),
        height,
        tile_height=SCALE_BLOCK,
    )
    build = overlapped_build(fused_act_copy_fp8, _THREADS, None, device)
    layouts = tuple(map(layout_of, scales)), tuple(map(_layout, problem.targets))
    sizes = (launch.extent(size, dtype=E4M3) for size in (rows, columns))
    groups = launch.count(routing[1].shape[0] - 1 if routing else 0)
    others = launch.strides(source), *layouts, *sizes, groups, Constant(build.overlapped)
    return Recipe([launch.step_over(build, grid, device, sources, targets, *others)])
