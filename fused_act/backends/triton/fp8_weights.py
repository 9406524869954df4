"""How Triton's GEMMs multiply FP8 weights.

Dequantising a weight in registers works on any GPU, but takes as long as reading it in 16 bits. So
where FP8's tensor cores can serve, a step quantises its few rows of the other operand instead.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fused_act.backends.operands import Operand
from fused_act.backends.problems import (
    E4M3,
    LARGEST_E4M3,
    MIN_AMAX,
    SCALE_BLOCK,
    GemmProblem,
    Scale,
)
from fused_act.backends.triton import driver, launch
from fused_act.backends.triton.driver import Constant
from fused_act.backends.triton.launch import count

# mypy: disable-error-code="no-untyped-def"

_LARGEST, _MIN_AMAX = tl.constexpr(LARGEST_E4M3), tl.constexpr(MIN_AMAX)


@triton.jit
def scales_at(values, layout, expert, row, first, step):
    """Those of the given rows, at the columns ``first + step``. Both broadcast as they are given.

    The layout is what ``layout_of`` gives. The columns of one step mostly share a block.
    """
    row_stride, column_stride, stack_stride, rows, columns = layout[0]
    ROWS: tl.constexpr = layout[1]
    COLUMNS: tl.constexpr = layout[2]
    offset = expert * stack_stride + row * 0
    if ROWS:
        offset += tl.minimum((layout[3] + row * layout[4]) // ROWS, rows - 1) * row_stride
    if COLUMNS:
        column = first if COLUMNS % step.numel == 0 else first + step
        offset += tl.minimum(column // COLUMNS, columns - 1) * column_stride
    scales = tl.load(values + offset)
    if scales.dtype == tl.uint8:  # e8m0
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def dequantized(data, scales, dtype: tl.constexpr):
    """The data are FP8, or its bytes where the GPU has no such type."""
    if data.dtype == tl.uint8:
        bits = data.to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
        values = tl.where(bits & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256)
    else:
        values = data.to(tl.float16).to(tl.float32)
    return (values * scales).to(dtype)


@triton.jit
def quantized(rows):
    """A step's rows in FP8, and their scales. As integers, magnitudes put NaN last."""
    values = rows.to(tl.float32)
    amax = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    amax = tl.maximum(amax, _MIN_AMAX, tl.PropagateNan.ALL)
    return (values * (_LARGEST / amax[:, None])).to(tl.float8e4nv), amax * (1 / _LARGEST)


@triton.jit
def scaled_product(weights, weight_scales, rows, row_scales):
    """``weights @ rows.T``, since Hopper's fast instruction needs 64 rows on its left."""
    return tl.dot(weights, rows.T) * (weight_scales * row_scales[None, :])


def uses_fp8_cores(problem: GemmProblem) -> bool:
    """Whether it may, in steps of ``SCALE_BLOCK``."""
    segment, pointwise = problem.segments[0], problem.pointwise
    return (
        bool(segment.b_scales)
        and driver.capability_of(pointwise.device) > 0
        and driver.converts_to(E4M3, pointwise.device)
        and pointwise.dtype.itemsize == 2
        and all(b.strides[1] == 1 for b in segment.b)
        and not any((each.k or 0) % SCALE_BLOCK for each in segment.b_scales)
    )


def as_loaded(operand: Operand, device: torch.device) -> Operand:
    """Bytes, if Triton has no type for it."""
    is_known = operand.dtype.itemsize > 1 or (
        operand.dtype == E4M3 and driver.converts_to(E4M3, device)
    )
    return operand if is_known else operand._replace(dtype=torch.uint8)


def layout_of(scale: Scale) -> tuple[Any, ...]:
    """Any stack must be the last dimension of its values."""
    values, form = scale.values, (scale.rows or 0, scale.k or 0, scale.first_row, scale.step)
    strides = (launch.offset(each) for each in (*values.strides, 0)[:3])
    return (*strides, *(count(size) for size in values.shape[:2])), *map(Constant, form)
