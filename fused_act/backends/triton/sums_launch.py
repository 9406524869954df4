"""Binds a backward that has sums to its kernel, and adds up the partial ones."""

import functools
import itertools
import math
from typing import Any

import torch

from fused_act.backends import devices, tiling
from fused_act.backends.job import Job, Launcher, Runner, Tensors, runner_by_alignment
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.driver import Constant, Runtime
from fused_act.backends.triton.sums import add_up, with_sums

_Grid = tuple[int, int, int]

# For a bias, all programs are resident, three for each warp scheduler. More write more partial
# sums, and a count that the schedulers do not share evenly costs up to 8%.
_PROGRAMS_PER_PROCESSOR = 12
# Without a bias, many short programs balance the load better.
_SHORT_STEPS = 4
_TOTALS_TILE = tiling.Bucket(4096, 256)


def _tile(job: Job) -> tiling.Bucket:
    """A program is one warp, with a vector for each thread, so that it never waits for another."""
    threads = driver.target_of(job.device).warp_size
    return tiling.Bucket(threads * tiling.VECTOR, threads)


def _divide(job: Job) -> tuple[int, _Grid]:
    """A tile's columns and the grid. Strides have no part in them, nor so in the order of a sum."""
    columns = tiling.tile_columns(job.shape[-1], _tile(job).elements)
    column_tiles = tiling.ceil_div(job.shape[-1], columns)
    row_tiles = tiling.ceil_div(math.prod(job.shape[:-1]), _tile(job).elements // columns)
    if any(role.one_per == "column" for role in job.output_roles):
        resident = _PROGRAMS_PER_PROCESSOR * devices.processors_of(job.device)
        height = min(row_tiles, max(1, resident // column_tiles))
    else:
        height = tiling.ceil_div(row_tiles, _SHORT_STEPS)
    return columns, tiling.grid(column_tiles, height)


def prepare(job: Job) -> Runner:
    (columns, grid), roles = _divide(job), job.output_roles
    column_tiles, *programs = grid
    bias_rows = math.prod(programs) * _tile(job).elements // columns
    shapes = [
        (column_tiles, math.prod(job.shape[:-1]))
        if role.one_per == "row"
        else (bias_rows, job.shape[-1] * (1 + role.packed))
        for role in roles
        if role.one_per
    ]
    run_kernel = runner_by_alignment(job, functools.partial(_launcher, columns, grid))
    add_partials = runner_by_alignment(job, _totals_launcher)

    def run(inputs: Tensors, outputs: Tensors) -> None:
        whole = [output for output, role in zip(outputs, roles) if not role.one_per]
        partials = [torch.empty(shape, dtype=torch.float32, device=job.device) for shape in shapes]
        run_kernel(inputs, whole + partials)
        add_partials(partials, [output for output, role in zip(outputs, roles) if role.one_per])

    return run


def _totals_launcher(job: Job, partials: Tensors, totals: Tensors, aligned: bool) -> Launcher:
    shapes = [partial.shape for partial in partials]
    rows = [8 if height <= 8 else 64 if height <= 256 else 512 for height, _ in shapes]
    tiles = tuple((count, _TOTALS_TILE.elements // count) for count in rows)
    arguments = (
        launch.pointers(partials, aligned),
        launch.pointers(totals, aligned),
        tuple(
            (Runtime("i64", 1, height), Runtime("i64", 1 if width % 4 else 4, width))
            for height, width in shapes
        ),
        Constant(launch.function_of(job)),
        tuple(tuple(map(Constant, tile)) for tile in tiles),
    )
    programs = max(tiling.ceil_div(shape[1], tile[1]) for shape, tile in zip(shapes, tiles))
    build = driver.Build(add_up, _TOTALS_TILE.threads)
    return driver.launcher(arguments, build, (programs, len(shapes), 1), job.device)


def _launcher(
    columns: int, grid: _Grid, job: Job, inputs: Tensors, outputs: Tensors, aligned: bool
) -> Launcher:
    roles = job.output_roles
    whole = [role for role in roles if not role.one_per]
    tiles = tiling.tile_rows(job, inputs, outputs[: len(whole)], whole, _tile(job), columns)
    bias = next((role for role in roles if role.one_per == "column"), None)
    bias_view: tuple[Any, ...] = ()
    if bias:
        parts = job.parts(outputs[len(whole)], bias)
        view = tiling.View(tuple(int(part.storage_offset()) for part in parts), parts[0].stride())
        bias_view = launch.view_argument(view, math.gcd(tiling.VECTOR, tiles.width))
    before_sums = itertools.takewhile(lambda role: not role.one_per, roles)
    arguments = (
        *launch.shared_arguments(job, tiles, inputs, outputs, aligned),
        bias_view,
        Runtime("i64", 1, math.prod(tiles.row_sizes)),
        Runtime("i32", 1, -1),
        Constant(int(job.math.biased)),
        Constant(sum(1 + role.packed for role in before_sums)),
        Constant(1 + bias.packed if bias else 0),
        Constant(sum(role.one_per == "row" for role in roles)),
    )
    build = driver.Build(with_sums, tiles.threads)
    return driver.launcher(arguments, build, grid, job.device)
