"""Binds a backward that has sums to its kernel. Strides have no part in the order of a sum."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from fused_act.backends import devices, tiling
from fused_act.backends.problems import (
    Launcher,
    PointwiseProblem,
    Role,
    Runner,
    Tensors,
    runner_for,
)
from fused_act.backends.triton import driver, launch, totals
from fused_act.backends.triton.driver import Constant, Runtime
from fused_act.backends.triton.sums import with_sums

_Item = TypeVar("_Item")

# To sum down columns, all programs are resident, three for each warp scheduler. More write more
# partial sums, and a count that the schedulers do not share evenly costs up to 8%.
_PROGRAMS_PER_PROCESSOR = 12
# Otherwise, many short programs balance the load better. Each pays once for its set-up.
_SHORT_STEPS = 8


def _grouped(
    items: Sequence[_Item], roles: Sequence[Role]
) -> tuple[list[_Item], list[_Item], list[_Item]]:
    """Those that are stored whole, summed along each row, and summed down each column."""
    groups: tuple[list[_Item], list[_Item], list[_Item]] = [], [], []
    for item, role in zip(items, roles, strict=True):
        groups[0 if not role.one_per else 2 if role.one_per == "column" else 1].append(item)
    return groups


def _sums_down_columns(problem: PointwiseProblem) -> bool:
    return any(role.one_per == "column" for role in problem.output_roles)


def _tile(problem: PointwiseProblem) -> tuple[tiling.Bucket, int]:
    """And its columns. A program is one warp, so that it never waits for another."""
    threads = driver.target_of(problem.device).warp_size
    least = threads * tiling.VECTOR
    # A second vector for each thread halves the cost of finding and summing a row.
    columns = tiling.tile_columns(
        problem.shape[-1], least if _sums_down_columns(problem) else 2 * least
    )
    return tiling.Bucket(max(least, columns), threads), columns


def _grid(problem: PointwiseProblem, rows: int, columns: int) -> tuple[int, int, int]:
    column_tiles = tiling.ceil_div(problem.shape[-1], columns)
    row_tiles = tiling.ceil_div(math.prod(problem.shape[:-1]), rows)
    resident = _PROGRAMS_PER_PROCESSOR * devices.processors_of(problem.device)
    height = min(row_tiles, max(1, resident // column_tiles))
    if not _sums_down_columns(problem):
        height = max(height, tiling.ceil_div(row_tiles, _SHORT_STEPS))
    return tiling.grid(column_tiles, height)


def prepare(problem: PointwiseProblem) -> Runner:
    """Joins an image's height and width into one row, if no tensor tells them apart."""
    roles, rank = problem.input_roles, len(problem.shape)
    joined = min(rank - 2, *(-1 - role.channel if role.channel else rank for role in roles))
    if joined < 2 or any(role.packed or role.one_per in ("row", "column") for role in roles):
        return _prepare(problem)
    shifted = [
        role._replace(channel=role.channel + joined - 1) if role.channel else role
        for role in problem.parameter_roles
    ]
    shape = torch.Size((*problem.shape[:-joined], math.prod(problem.shape[-joined:])))
    run_joined = _prepare(dataclasses.replace(problem, shape=shape, parameter_roles=tuple(shifted)))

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


def _prepare(problem: PointwiseProblem) -> Runner:
    (size, columns), roles = _tile(problem), problem.output_roles
    column_tiles, *programs = _grid(problem, size.elements // columns, columns)
    _, along, down = _grouped(roles, roles)
    rows, height = math.prod(problem.shape[:-1]), math.prod(programs) * size.elements // columns
    sizes = {"row": rows, "tensor": 1}
    widths = [sizes.get(role.one_per or "") or problem.shape[role.channel] for role in along]
    shapes = [(column_tiles * rows // width, width) for width in widths]
    shapes += [(height, problem.shape[-1] * (1 + role.packed)) for role in down]
    run_kernel = runner_for(problem, functools.partial(_launcher, size, columns))
    add_up = totals.prepare(problem, shapes)

    def run(inputs: Tensors, outputs: Tensors) -> None:
        whole, along, down = _grouped(outputs, roles)
        partials = totals.allocate(shapes, problem.device)
        run_kernel(inputs, whole + partials)
        add_up(partials, along + down)

    return run


def _by_row(problem: PointwiseProblem, partial: torch.Tensor, role: Role) -> torch.Tensor:
    """Where each row of the first column tile puts its sum: in its channel's column, if any."""
    sizes = list(problem.shape[:-1])
    if role.one_per != "channel":
        return partial.view(-1, *sizes)[0]
    sizes.append(sizes.pop(role.channel + 1))
    return partial.view(-1, *sizes).movedim(-1, role.channel + 1)[0]


def _column_sum_view(
    problem: PointwiseProblem, partial: torch.Tensor, role: Role
) -> tuple[Any, ...]:
    parts = problem.parts(partial, role)
    view = tiling.View(tuple(int(part.storage_offset()) for part in parts), parts[0].stride())
    return launch.view_argument(view, math.gcd(tiling.VECTOR, problem.shape[-1]))


def _launcher(
    size: tiling.Bucket,
    columns: int,
    problem: PointwiseProblem,
    inputs: Tensors,
    outputs: Tensors,
    aligned: bool,
) -> Launcher:
    whole, along, down = _grouped(problem.output_roles, problem.output_roles)
    stored, partials = outputs[: len(whole)], iter(outputs[len(whole) :])
    by_row = [_by_row(problem, next(partials), role) for role in along]
    roles = whole + [Role(one_per="row")] * len(along)
    # A sum along a row is the same in a tile of any height, which one down the columns is not.
    tiles = tiling.tile_rows(problem, inputs, [*stored, *by_row], roles, size, columns, bool(down))
    results = [role for role in problem.output_roles for _ in range(1 + role.packed)]
    arguments = (
        *launch.shared_arguments(problem, tiles, inputs, outputs, aligned),
        tuple(_column_sum_view(problem, *pair) for pair in zip(partials, down)),
        Runtime("i64", 1, math.prod(tiles.row_sizes)),
        Runtime("i32", 1, -1),
        tuple(Constant(role.one_per in ("column", "tensor")) for role in problem.input_roles),
        *(tuple(map(Constant, group)) for group in _grouped(range(len(results)), results)),
    )
    build = driver.Build(with_sums, tiles.threads)
    return driver.launcher(arguments, build, _grid(problem, tiles.rows, columns), problem.device)
