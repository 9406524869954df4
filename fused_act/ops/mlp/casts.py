"""A pass's copies of a matrix: in FP8, in either layout, and out of FP8 again.

Each is made on demand, so one that nothing reads costs nothing, and none outlives the pass.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_act.backends import fp8_weights, select
from fused_act.backends.fp8_weights import Fp8CopyProblem
from fused_act.backends.launches import ceil_div, largest
from fused_act.backends.operands import Operand
from fused_act.backends.problems import (
    E4M3,
    SCALE_BLOCK,
    Cast,
    PointwiseProblem,
    QuantizeProblem,
    Scale,
)
from fused_act.ops.checks import given
from fused_act.ops.mlp.quantized_weight import QuantizedWeight, scale_shape
from fused_act.ops.mlp.sorted_rows import Grouping
from fused_act.ops.mlp.workspace import CastForm, Scaled, Workspace

ROWS, BLOCKS = CastForm((1, SCALE_BLOCK)), CastForm((SCALE_BLOCK, SCALE_BLOCK))
COLUMNS, TRANSPOSED_BLOCKS = CastForm(ROWS.block, True), CastForm(BLOCKS.block, True)


class Uses(NamedTuple):
    """How later steps read a matrix. So one kernel can write all that they need, and no more."""

    forms: Sequence[CastForm] = ()
    as_it_is: bool = True


def cast(
    work: Workspace, matrix: Operand, form: CastForm, routing: Grouping | None = None
) -> Scaled:
    if (matrix, form) not in work.copies:
        if form.block[0] == 1 and not form.transposed:
            cast_result_of(work, matrix, form, work.identity(matrix.shape), [matrix])
        else:
            _in_one_read(work, matrix, [form], routing)
    return work.copies[matrix, form]


def expect(
    work: Workspace, matrix: Operand, forms: Sequence[CastForm], routing: Grouping | None = None
) -> None:
    """Has one cast write both layouts. The rows of a gathered matrix are not in the same order."""
    is_gathered = routing is not None and routing.gathered == matrix and routing.rows.routing.tokens
    missing = [form for form in forms if (matrix, form) not in work.copies]
    if len(missing) > 1 and work.backend != "torch" and not is_gathered:
        _in_one_read(work, matrix, missing, routing)


def new_copy(work: Workspace, matrix: Operand, form: CastForm, routing: Grouping | None) -> Scaled:
    *stack, rows, columns = shape = matrix.shape
    if form.transposed:
        if not matrix.name.startswith("w_"):
            tiles = routing and routing.rows.routing.tiles
            rows = SCALE_BLOCK * (tiles.shape[0] if tiles else ceil_div(largest(rows), SCALE_BLOCK))
        shape = *stack, columns, rows
    *_, down, across = scale_shape(shape, form.block)
    down = shape[-2] if form.block[0] == 1 else down  # which may follow the tokens
    if form == COLUMNS:  # A tile's scales are then written together.
        values = work.program.new((across, down), torch.float32).mT
    else:
        values = work.program.new((*stack, down, across), torch.float32)
    return Scaled(work.program.new(shape, E4M3), Scale(values, *form.block))


def _in_one_read(
    work: Workspace, matrix: Operand, forms: Sequence[CastForm], routing: Grouping | None
) -> None:
    copies = {form: new_copy(work, matrix, form, routing) for form in forms}
    work.copies |= {(matrix, form): copy for form, copy in copies.items()}
    tables: Sequence[Operand] = ()
    if routing:
        own = routing.rows.routing
        tables = given(
            own.tiles, own.tile_bounds, own.tokens if routing.gathered == matrix else None
        )

    def fill() -> None:
        targets = [Cast(*copy, form.transposed) for form, copy in copies.items()]
        if work.launch(Fp8CopyProblem(work.identity(matrix.shape), matrix, targets, None, tables)):
            return
        assert forms[0].block == BLOCKS.block, "only the reference has no kernel, for its weights"
        for form, (data, scale) in copies.items():
            source = matrix.mT if form.transposed else matrix
            work.program.call(_in_blocks, source, returns=[data, scale.values])

    buffers = (each for data, scale in copies.values() for each in (data, scale.values))
    work.program.on_demand(fill, *buffers)


def _in_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    return QuantizedWeight.quantize(weight)[:2]


def cast_result_of(
    work: Workspace,
    matrix: Operand,
    form: CastForm,
    math: PointwiseProblem,
    inputs: Sequence[Operand],
) -> None:
    """The matrix's rows in FP8 are to come straight from the math, as in ``act_quant``."""
    result = work.copies[matrix, form] = new_copy(work, matrix, form, None)
    outputs = [result.data, result.scale.values]
    problem = QuantizeProblem(math, E4M3, form.block[1])

    def fill() -> None:
        kernel = select.cast_for(work.backend, problem)
        if recipe := kernel.recipe(*([t.on_meta() for t in side] for side in (inputs, outputs))):
            work.program.launch(recipe, dict(enumerate([*inputs, *outputs])))
        else:
            work.program.call(kernel.prepare(), list(inputs), outputs)

    work.program.on_demand(fill, *outputs)


def note_unwritten(work: Workspace, matrix: Operand) -> None:
    """A GEMM has written the matrix in FP8 alone."""
    work.program.on_demand(lambda: _dequantize(work, work.copies[matrix, ROWS], matrix), matrix)


def dequantized(work: Workspace, matrix: Scaled, dtype: torch.dtype) -> Operand:
    """It keeps the matrix's orientation in memory."""
    if matrix.data.strides[-2] == 1 != matrix.data.strides[-1]:
        return dequantized(work, matrix.mT, dtype).mT
    if (key := (matrix, dtype)) not in work.dequantized:
        copy = work.dequantized[key] = work.program.new(matrix.data.shape, dtype)
        work.program.on_demand(functools.partial(_dequantize, work, matrix, copy), copy)
    return work.dequantized[key]


def _dequantize(work: Workspace, source: Scaled, target: Operand) -> None:
    data, scale = source
    if not work.launch(Fp8CopyProblem(work.identity(data.shape), data, [Cast(target)], scale)):
        operands = data, scale.values, (scale.rows, scale.k), target.dtype
        work.program.call(fp8_weights.dequantize, *operands, returns=[target])


def k_major(work: Workspace, weight: Operand) -> Operand:
    """FP8's tensor cores read nothing else, so a backward needs a transposed copy."""
    if weight.strides[-1] == 1 and weight.aligned and not any(s % 16 for s in weight.strides[:-1]):
        return weight
    copy = work.program.new(weight.shape, weight.dtype)

    def fill() -> None:
        if not work.launch(Fp8CopyProblem(work.identity(weight.shape), weight, [Cast(copy)])):
            work.program.call(torch.ops.aten.copy_.default, copy, weight)

    work.program.on_demand(fill, copy)
    return copy
