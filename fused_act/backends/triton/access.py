"""How a kernel finds its tile, and loads and stores it in every layout.

A tensor arrives as a pointer and a view, ``(starts, strides)``. It has one start, or two if it is
packed: those of gate and up. Its strides run over the row dimensions and then the columns, unless
it has one value a row. Addresses are always 64-bit, which costs a few instructions for each tile
and none for an element.
"""

import triton
import triton.language as tl

# Triton reads an annotation as a type in the kernel and has none for a tuple. Nor has it (*a, b).
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005


@triton.jit
def row_program():
    return tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def locate(row_tile, column_tile, row_sizes, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile: its index along each row dimension, the rows that exist, and its columns."""
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    indices = ()
    mask = tl.full((ROWS, 1), True, tl.int1)
    if len(row_sizes) > 0:
        for dim in tl.static_range(len(row_sizes) - 1, 0, -1):
            indices = (row % row_sizes[dim],) + indices
            row = row // row_sizes[dim]
        indices = (row,) + indices
        mask = row < row_sizes[0]
    first_column = tl.cast(column_tile, tl.int64) * COLUMNS
    return indices, mask, first_column, tl.minimum(width - first_column, COLUMNS).to(tl.int32)


@triton.jit
def within_width(tile, COLUMNS: tl.constexpr):
    """Which of a tile's columns exist. The others hold anything, so a reduction must skip them."""
    return tl.arange(0, COLUMNS)[None, :] < tile[3]


@triton.jit
def load(tensors, views, tile, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """A float32 tile for each start of each view."""
    ROWS: tl.constexpr = tile[1].shape[0]
    loaded = ()
    for i in tl.static_range(len(views)):
        starts, strides = views[i]
        if INTERLEAVED and len(starts) == 2:
            pairs = tl.load(*_address(tensors[i], strides, tile, COLUMNS, 2))
            gate, up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS, 2)))
            loaded = loaded + (gate.to(tl.float32), up.to(tl.float32))
        elif len(strides) == len(tile[0]):
            for part in tl.static_range(len(starts)):
                pointers = row_address(tensors[i] + starts[part], strides, tile[0])
                column = tl.load(tl.broadcast_to(pointers, (ROWS, 1)), tile[1]).to(tl.float32)
                loaded = loaded + (tl.broadcast_to(column, (ROWS, COLUMNS)),)
        else:
            for part in tl.static_range(len(starts)):
                values = tl.load(*_address(tensors[i] + starts[part], strides, tile, COLUMNS, 1))
                loaded = loaded + (values.to(tl.float32),)
    return loaded


@triton.jit
def store(tensors, views, tile, results, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Rounds a result for each start of each view, and stores it."""
    for i in tl.static_range(len(views)):
        starts, strides = views[i]
        if INTERLEAVED and len(starts) == 2:
            pointers, mask = _address(tensors[i], strides, tile, COLUMNS, 2)
            gate = results[0].to(tensors[i].dtype.element_ty)
            pairs = tl.join(gate, results[1].to(gate.dtype))
            tl.store(pointers, tl.reshape(pairs, (pairs.shape[0], 2 * COLUMNS)), mask)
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
    pointer = row_address(pointer + first_column * column_stride, strides, row_indices)
    element = tl.arange(0, ADJACENT * COLUMNS)[None, :]
    offsets = element * column_stride if ADJACENT == 1 else element
    return pointer + offsets, row_mask & (element < ADJACENT * columns)


@triton.jit
def row_address(pointer, strides, row_indices):
    for dim in tl.static_range(len(row_indices)):
        pointer += row_indices[dim] * strides[dim]
    return pointer
