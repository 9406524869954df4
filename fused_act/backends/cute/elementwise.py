"""Declares the elementwise kernel for a call's tensors."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch

from fused_act.backends import tiling
from fused_act.backends.cute import dsl
from fused_act.backends.launches import Recipe, Step, in_order
from fused_act.backends.operands import VECTOR_BYTES
from fused_act.backends.problems import PointwiseProblem, Runner, Tensors, all_aligned, runner_for


class Access(NamedTuple):
    """How a kernel reaches one tensor."""

    dtype: torch.dtype
    parts: int  # 2 if it is packed
    column_stride: int | None  # None if it is a run-time value


@dataclass(frozen=True)
class Elementwise:
    code: ClassVar[str] = "elementwise_kernel:ElementwiseKernel"

    arithmetic: dsl.Arithmetic
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    interleaved: bool
    row_dimensions: int
    rows: int
    columns: int
    threads: int
    vector: int  # neighbouring columns that a thread takes. It divides the width and all offsets.


def prepare(problem: PointwiseProblem) -> Runner:
    return runner_for(partial(_recipe, problem), problem.device)


def _recipe(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> Recipe:
    tile, aligned = tiling.tile(problem, inputs, outputs), all_aligned(inputs, outputs)
    pairs = [view for view in tile.views if len(view.starts) == 2]
    # Gate and up move as one only if every pair is aligned.
    interleaved = tile.interleaved and aligned and not any(s % 2 for v in pairs for s in v.strides)
    accesses, offsets = [], [tile.width, tile.columns, tile.rows * tile.columns // tile.threads]
    for tensor, (starts, strides) in zip((*inputs, *outputs), tile.views):
        step = strides[-1] if strides[-1] <= tiling.COMPILED_IN else None
        accesses.append(Access(tensor.dtype, len(starts), step))
        if interleaved and len(starts) == 2:
            offsets += [stride // 2 for stride in strides[:-1]]
        elif step == 1:
            offsets += [*starts, *strides[:-1]]
    # A vector that takes two stores makes each of them write half of every sector, 2% slower.
    column_bytes = outputs[0].element_size() * (2 if interleaved and problem.packs_output else 1)
    kernel = Elementwise(
        dsl.arithmetic_of(problem),
        tuple(accesses[: len(inputs)]),
        tuple(accesses[len(inputs) :]),
        interleaved,
        len(tile.row_sizes),
        tile.rows,
        tile.columns,
        tile.threads,
        math.gcd(VECTOR_BYTES // column_bytes, *offsets) if aligned else 1,
    )
    integers = [*tile.grid.programs, tile.width, *tile.row_sizes]
    integers += [number for view in tile.views for number in (*view.starts, *view.strides)]
    launcher = dsl.launcher(kernel, len(accesses), integers, problem.scalars, problem.device)
    return Recipe([Step(launcher, *in_order(inputs, outputs))])
