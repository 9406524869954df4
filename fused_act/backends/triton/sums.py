"""The backward kernel's form that also sums the gradients of tensors that elements share.

Each program writes its own partial sums, so no bit depends on the order in which programs run.
Nor do strides have any part in the order of a sum.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
import triton
import triton.language as tl

from fused_act.backends import devices, tiling
from fused_act.backends.launches import Grid, Growing, Recipe, ceil_div, in_order, whole
from fused_act.backends.problems import PointwiseProblem, Role, Runner, Tensors, runner_for
from fused_act.backends.triton import driver, launch, totals
from fused_act.backends.triton.access import (
    load,
    locate,
    row_address,
    row_program,
    store,
    within_width,
)
from fused_act.backends.triton.driver import Constant, Dynamic

# mypy: disable-error-code="no-untyped-def, assignment, misc"
# ruff: noqa: RUF005

_Item = TypeVar("_Item")

# To sum down columns, all programs are resident, three for each warp scheduler. More write more
# partial sums, and a count that the schedulers do not share evenly costs up to 8%.
_PROGRAMS_PER_PROCESSOR = 12
# Otherwise, many short programs balance the load better. Each pays once for its set-up.
_SHORT_STEPS = 8


@triton.jit(repr=launch.named_after_math("_sums"))
def with_sums(
    inputs,
    outputs,  # those of full size, the partial sums along rows, and those down columns
    input_views,
    output_views,
    scalars,
    row_sizes,
    width,
    MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    column_sum_views,
    rows,
    all_bits,
    steady,  # for each input, whether all rows have the same values
    whole,  # the positions of the math's results that are stored,
    along,  # of those that are summed along each row,
    down,  # and of those that are summed down each column
):
    """The programs of a column take its tiles in turn, so together they read memory in order."""
    program, column_tile = row_program(), tl.program_id(0)
    stored: tl.constexpr = len(output_views) - len(along)
    first = locate(program, column_tile, row_sizes, width, ROWS, COLUMNS)
    held = ()
    for i in tl.static_range(len(steady)):
        if steady[i]:
            held = held + (load((inputs[i],), (input_views[i],), first, COLUMNS, INTERLEAVED),)
        else:
            held = held + ((),)
    column_sums = ()
    for _ in tl.static_range(len(down)):
        column_sums = column_sums + (tl.zeros((ROWS, COLUMNS), tl.float32),)

    programs = tl.num_programs(1).to(tl.int64) * tl.num_programs(2)
    # Few programs run at once, so each loads two tiles ahead.
    for row_tile in tl.range(program, tl.cdiv(rows, ROWS), programs, num_stages=3):
        tile = locate(row_tile, column_tile, row_sizes, width, ROWS, COLUMNS)
        if ROWS == 1:  # the loop's bound is the mask
            tile = (tile[0], tl.full((1, 1), True, tl.int1), tile[2], tile[3])
        operands = ()
        for j in tl.static_range(len(steady)):
            if steady[j]:
                operands = operands + held[j]
            else:
                loaded = load((inputs[j],), (input_views[j],), tile, COLUMNS, INTERLEAVED)
                operands = operands + loaded
        results = MATH(operands, scalars)
        store(outputs, output_views[:stored], tile, _take(results, whole), COLUMNS, INTERLEAVED)
        column_sums = _accumulate(column_sums, _take(results, down), tile[1])
        for k in tl.static_range(len(along)):
            # A mask that the compiler cannot see through, or some strides would get fused adds.
            bits = results[along[k]].to(tl.int32, bitcast=True)
            bits &= tl.where(within_width(tile, COLUMNS), all_bits, 0)
            start = outputs[stored + k] + column_tile * rows
            pointers = row_address(start, output_views[stored + k][1], tile[0])
            sums = _sum_in_pairs(bits.to(tl.float32, bitcast=True))
            tl.store(tl.broadcast_to(pointers, (ROWS, 1)), sums, tile[1])

    own = locate(program, column_tile, ((program + 1) * ROWS,), width, ROWS, COLUMNS)
    partials = outputs[len(output_views) :]
    store(partials, column_sum_views, own, column_sums, COLUMNS, INTERLEAVED)


@triton.jit
def _take(results, positions):
    taken = ()
    for i in tl.static_range(len(positions)):
        taken = taken + (results[positions[i]],)
    return taken


@triton.jit
def _accumulate(sums, terms, row_mask):
    added = ()
    for i in tl.static_range(len(sums)):
        added = added + (tl.where(row_mask, sums[i] + terms[i], sums[i]),)
    return added


@triton.jit
def _sum_in_pairs(values):
    """Sums each row. tl.sum's order depends on how a tile was loaded, and so on strides."""
    # Far columns first, since a thread that has several vectors has them 256 columns apart.
    for _ in tl.static_range(2):
        if values.shape[1] > 256:
            values = tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1)
    for _ in tl.static_range(8):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)
    return values


def _grouped(
    items: Sequence[_Item], roles: Sequence[Role]
) -> tuple[list[_Item], list[_Item], list[_Item]]:
    """Sorts the items by role: stored whole, summed along each row, or summed down each column."""
    groups: tuple[list[_Item], list[_Item], list[_Item]] = [], [], []
    for item, role in zip(items, roles, strict=True):
        groups[0 if not role.one_per else 2 if role.one_per == "column" else 1].append(item)
    return groups


def _sums_down_columns(problem: PointwiseProblem) -> bool:
    return any(role.one_per == "column" for role in problem.output_roles)


def _tile(problem: PointwiseProblem) -> tuple[tiling.Bucket, int]:
    """Returns the tile and its columns. A program is one warp, and never waits for another."""
    threads = driver.target_of(problem.device).warp_size
    least = threads * tiling.VECTOR
    # A second vector for each thread halves the cost of finding and summing a row.
    columns = tiling.tile_columns(
        problem.shape[-1], least if _sums_down_columns(problem) else 2 * least
    )
    return tiling.Bucket(max(least, columns), threads), columns


def _most_rows(problem: PointwiseProblem) -> int:
    """The registry shares a recipe between row counts that round up to the same power of two."""
    return tiling.next_power_of_two(math.prod(problem.shape[:-1]))


def _grid(problem: PointwiseProblem, rows: int, columns: int) -> Grid:
    column_tiles = ceil_div(problem.shape[-1], columns)
    row_tiles = ceil_div(_most_rows(problem), rows)
    resident = _PROGRAMS_PER_PROCESSOR * devices.processors_of(problem.device)
    height = min(row_tiles, max(1, resident // column_tiles))
    if not _sums_down_columns(problem):
        height = max(height, ceil_div(row_tiles, _SHORT_STEPS))
    return Grid(column_tiles, height)


def _joined_dimensions(problem: PointwiseProblem) -> int:
    """An image's height and width become one row, if no tensor tells them apart."""
    roles, rank = problem.input_roles, len(problem.shape)
    if any(role.packed or role.one_per in ("row", "column") for role in roles):
        return 0
    return min(rank - 2, *(-1 - role.channel if role.channel else rank for role in roles))


def recipe_if_direct(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> Recipe | None:
    """None if the tensors must be reshaped first, or if x does not show the number of rows."""
    direct = _joined_dimensions(problem) < 2 and inputs[0].shape[:-1] == problem.shape[:-1]
    return _recipe(problem, inputs, outputs) if direct else None


def prepare(problem: PointwiseProblem) -> Runner:
    roles, joined = problem.input_roles, _joined_dimensions(problem)
    if joined < 2:
        return runner_for(partial(_recipe, problem), problem.device)
    shifted = [
        role._replace(channel=role.channel + joined - 1) if role.channel else role
        for role in problem.parameter_roles
    ]
    shape = torch.Size((*problem.shape[:-joined], math.prod(problem.shape[-joined:])))
    run_joined = prepare(dataclasses.replace(problem, shape=shape, parameter_roles=tuple(shifted)))

    def join(tensors: Tensors, roles: Sequence[Role]) -> list[torch.Tensor]:
        """Views, or copies where the strides allow none."""
        pairs = zip(tensors, roles)
        return [t if role.one_per else t.expand(problem.shape).reshape(shape) for t, role in pairs]

    def run(inputs: Tensors, outputs: Tensors) -> None:
        targets = join(outputs, problem.output_roles)
        run_joined(join(inputs, roles), targets)
        for output, target in zip(outputs, targets):
            if target.data_ptr() != output.data_ptr():
                output.copy_(target.view(problem.shape))

    return run


def _partials(problem: PointwiseProblem, outputs: Tensors, first: int) -> list[totals.Partials]:
    """Those along the rows, and then those down the columns. ``first`` names the first output."""
    (size, columns), roles = _tile(problem), problem.output_roles
    column_tiles, *programs = _grid(problem, size.elements // columns, columns).programs
    rows, most = math.prod(problem.shape[:-1]), _most_rows(problem)

    def shape(role: Role) -> tuple[int, int]:
        if role.one_per == "column":
            height = math.prod(programs) * size.elements // columns
            return height, problem.shape[-1] * (1 + role.packed)
        if role.one_per == "row":
            return column_tiles, Growing.of(rows, most)
        width = problem.shape[role.channel] if role.channel else 1
        return Growing.of(column_tiles * rows // width, column_tiles * most // width), width

    _, along, down = _grouped(range(len(roles)), roles)
    return [
        totals.Partials(f"partials[{i}]", *shape(roles[i]), first + i, outputs[i].dtype)
        for i in along + down
    ]


def _by_row(problem: PointwiseProblem, buffer: torch.Tensor, role: Role) -> torch.Tensor:
    """Where each row of the first column tile puts its sum: in its channel's column, if any."""
    sizes = list(problem.shape[:-1])
    if role.one_per != "channel":
        return buffer.view(-1, *sizes)[0]
    sizes.append(sizes.pop(role.channel + 1))
    return buffer.view(-1, *sizes).movedim(-1, role.channel + 1)[0]


def _column_sum_view(
    problem: PointwiseProblem, buffer: torch.Tensor, role: Role
) -> driver.Arguments:
    parts = problem.parts(buffer, role)
    view = tiling.View(tuple(int(part.storage_offset()) for part in parts), parts[0].stride())
    return launch.view_argument(view, math.gcd(tiling.VECTOR, problem.shape[-1]))


def _recipe(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> Recipe:
    (size, columns), matrices = _tile(problem), _partials(problem, outputs, len(inputs))
    sources, targets = in_order(inputs, outputs)
    targets = _grouped(targets, problem.output_roles)[0] + whole([m.name for m in matrices])
    full, along, down = _grouped(problem.output_roles, problem.output_roles)
    stored = _grouped(outputs, problem.output_roles)[0]
    buffers = [torch.empty(m.height, m.width, dtype=torch.float32, device="meta") for m in matrices]
    partials = iter(buffers)
    by_row = [_by_row(problem, next(partials), role) for role in along]
    roles = full + [Role(one_per="row")] * len(along)
    # A sum along a row is the same in a tile of any height, which one down the columns is not.
    merged = tiling.in_rows(problem, inputs, [*stored, *by_row], roles, in_order=bool(down))
    tiles = tiling.tile_rows(merged, size, columns)
    results = [role for role in problem.output_roles for _ in range(1 + role.packed)]
    arguments = (
        *launch.shared_arguments(problem, tiles, inputs, stored + buffers),
        tuple(_column_sum_view(problem, *pair) for pair in zip(partials, down)),
        Dynamic("i64", 1, tiles.grid.height),
        Dynamic("i32", 1, -1),
        tuple(Constant(role.one_per in ("column", "tensor")) for role in problem.input_roles),
        *(tuple(map(Constant, group)) for group in _grouped(range(len(results)), results)),
    )
    build, grid = driver.Build(with_sums, tiles.threads), _grid(problem, tiles.rows, columns)
    step = driver.step(arguments, build, grid, problem.device, sources, targets)
    rest = totals.recipe(problem, matrices)
    return Recipe([step, *rest.steps], rest.scratch)
