"""The one elementwise kernel: every op, forward and backward, in every layout.

A tensor arrives as a pointer and a view, ``(starts, strides)``. It has one start, or two if it is
packed: those of gate and up. Its strides run over the row dimensions and then the columns.
Addresses are always 64-bit, which costs a few instructions for each tile and none for an element.
"""

from typing import Any

import triton
import triton.language as tl

# Triton reads an annotation as a type in the kernel and has none for a tuple. Nor has it (*a, b).
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005


def _profile_name(specialization: Any) -> str:
    return str(specialization.constants["MATH"].__name__)


@triton.jit(repr=_profile_name)
def elementwise(
    inputs,
    outputs,
    input_views,
    output_views,
    scalars,
    row_sizes,
    width,
    MATH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """Each program maps a tile of ROWS × COLUMNS elements through ``MATH(operands, scalars)``."""
    row_indices, row_mask = _locate_rows(row_sizes, ROWS)
    first_column = tl.program_id(0).to(tl.int64) * COLUMNS
    columns = tl.minimum(width - first_column, COLUMNS).to(tl.int32)
    tile = (row_indices, row_mask, first_column, columns)
    # A mask that may end inside a vector makes every access scalar, so keep it to the last tile.
    whole_tile = (row_indices, row_mask, first_column, COLUMNS)

    if RAGGED and columns == COLUMNS:
        operands = _load(inputs, input_views, whole_tile, ROWS, COLUMNS, INTERLEAVED)
    else:
        operands = _load(inputs, input_views, tile, ROWS, COLUMNS, INTERLEAVED)

    # ptxas delays a load until its use to save registers, so a thread would wait for memory once
    # for each input. The barrier keeps loads above it; the return, never taken, keeps math below.
    tl.debug_barrier()
    if tl.program_id(0) >= tl.num_programs(0):
        return
    results = MATH(operands, scalars)

    if RAGGED and columns == COLUMNS:
        _store(outputs, output_views, whole_tile, results, ROWS, COLUMNS, INTERLEAVED)
    else:
        _store(outputs, output_views, tile, results, ROWS, COLUMNS, INTERLEAVED)


@triton.jit
def _locate_rows(row_sizes, ROWS: tl.constexpr):
    """The tile's index along each row dimension, and which of its rows exist."""
    row_tile = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    indices = ()
    mask = tl.full((ROWS, 1), True, tl.int1)
    if len(row_sizes) > 0:
        for dim in tl.static_range(len(row_sizes) - 1, 0, -1):
            indices = (row % row_sizes[dim],) + indices
            row = row // row_sizes[dim]
        indices = (row,) + indices
        mask = row < row_sizes[0]
    return indices, mask


@triton.jit
def _load(
    tensors, views, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """A float32 tile for each start of each view."""
    loaded = ()
    for i in tl.static_range(len(tensors)):
        starts, strides = views[i]
        if INTERLEAVED and len(starts) == 2:
            pairs = tl.load(*_address(tensors[i], strides, tile, COLUMNS, 2))
            gate, up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS, 2)))
            loaded = loaded + (gate.to(tl.float32), up.to(tl.float32))
        else:
            for part in tl.static_range(len(starts)):
                values = tl.load(*_address(tensors[i] + starts[part], strides, tile, COLUMNS, 1))
                loaded = loaded + (values.to(tl.float32),)
    return loaded


@triton.jit
def _store(
    tensors,
    views,
    tile,
    results,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """Rounds a result for each start of each view, and stores it."""
    for i in tl.static_range(len(tensors)):
        starts, strides = views[i]
        if INTERLEAVED and len(starts) == 2:
            pointers, mask = _address(tensors[i], strides, tile, COLUMNS, 2)
            gate = results[0].to(tensors[i].dtype.element_ty)
            pairs = tl.join(gate, results[1].to(gate.dtype))
            tl.store(pointers, tl.reshape(pairs, (ROWS, 2 * COLUMNS)), mask)
        else:
            for part in tl.static_range(len(starts)):
                pointers, mask = _address(tensors[i] + starts[part], strides, tile, COLUMNS, 1)
                tl.store(pointers, results[part].to(tensors[i].dtype.element_ty), mask)
        results = results[len(starts) :]


@triton.jit
def _address(pointer, strides, tile, COLUMNS: tl.constexpr, ADJACENT: tl.constexpr):
    """The tile's pointers and mask, where a column is ADJACENT neighbouring elements."""
    row_indices, row_mask, first_column, columns = tile
    column_stride = strides[len(row_indices)]
    pointer += first_column * column_stride
    for dim in tl.static_range(len(row_indices)):
        pointer += row_indices[dim] * strides[dim]
    element = tl.arange(0, ADJACENT * COLUMNS)[None, :]
    offsets = element * column_stride if ADJACENT == 1 else element
    return pointer + offsets, row_mask & (element < ADJACENT * columns)
