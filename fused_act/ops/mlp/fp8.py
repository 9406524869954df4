"""The operands of a GEMM whose weights are FP8, in each form that a kernel or ATen may take.

A path may be finer than the recipe, which quantises the other operand too, and is never coarser.
Each copy is made on demand, so a form that nothing takes costs nothing.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fused_act.backends import fp8_weights, select
from fused_act.backends.aten_grouped import wide
from fused_act.backends.fp8_weights import Fp8CopyProblem
from fused_act.backends.launches import ceil_div, largest
from fused_act.backends.operands import Operand
from fused_act.backends.problems import (
    E4M3,
    SCALE_BLOCK,
    PointwiseProblem,
    QuantizeProblem,
    Scale,
    Segment,
)
from fused_act.ops.mlp.quantized_weight import scale_shape
from fused_act.ops.mlp.workspace import Workspace

aten = torch.ops.aten


class Scaled(NamedTuple):
    """An FP8 matrix, or a stack. Its scale's values have any stack first too."""

    data: Operand
    scale: Scale

    @property
    def mT(self) -> "Scaled":
        return Scaled(self.data.mT, Scale(self.scale.values.mT, self.scale.k, self.scale.rows))


Weight = Operand | Scaled


def weight_of(work: Workspace, place: str) -> Weight:
    weight, fp8 = work.call.tensors[f"w_{place}"], work.call.projection(place).fp8
    return weight if fp8 is None else Scaled(weight, Scale(fp8.values, *fp8.block))


def group_for(scales: Sequence[Scale]) -> int | None:
    """How many numbers of the other operand share a scale. None stands for a row."""
    return SCALE_BLOCK if any(each.k for each in scales) else None


def forms(
    work: Workspace, segments: Sequence[Segment], is_sorted: bool
) -> Iterator[Sequence[Segment]]:
    """Those to offer to our kernels, the best first. ``is_sorted`` is for the experts' rows."""
    if not (segments and (first := segments[0]).b_scales):
        yield segments
    elif work.backend == "torch":
        return
    elif not is_sorted and (work.call.is_routed or _has_few_tokens(work, first)):
        yield segments
    else:
        yield [for_tensor_cores(work, each) for each in segments]
        if is_sorted:
            yield segments
        elif not has_scaled_mm(work, first):
            yield [dequantized(work, each) for each in segments]


def _has_few_tokens(work: Workspace, segment: Segment) -> bool:
    is_k_major = all(b.strides[-1] == 1 for b in segment.b)
    return is_k_major and select.spares_the_cast(work.backend, largest(work.rows), work.call.device)


def has_scaled_mm(work: Workspace, segment: Segment) -> bool:
    call = work.call
    is_dense = work.backend != "torch" and not call.is_routed
    return is_dense and fp8_weights.scaled_mm_takes(segment, call.dtype, call.device)


def for_tensor_cores(work: Workspace, segment: Segment) -> Segment:
    """Both sides in FP8 and K-major, with scales in float32."""
    if not segment.b_scales:
        return segment
    a = quantized(work, segment.a, group_for(segment.b_scales))
    b = tuple(_k_major(work, each) for each in segment.b)
    scales = tuple(_as_kernels_take_it(work, *pair) for pair in zip(segment.b, segment.b_scales))
    return Segment(a.data, b, segment.k, a.scale, scales)


def dequantized(work: Workspace, segment: Segment) -> Segment:
    """A dense one for a GEMM that is not FP8. Only the reference quantises A on the way."""
    if not segment.b_scales:
        return segment
    a = by_the_recipe(work, segment)
    b = (_dequantized(work, each, a.dtype) for each in map(Scaled, segment.b, segment.b_scales))
    return Segment(a, tuple(b), segment.k)


def by_the_recipe(work: Workspace, segment: Segment) -> Operand:
    """A, which for backend="torch" has passed through FP8."""
    if work.backend != "torch" or not segment.b_scales:
        return segment.a
    return _dequantized(
        work, quantized(work, segment.a, group_for(segment.b_scales)), wide(work.call.dtype)
    )


def new_scaled(work: Workspace, like: Operand, group: int | None) -> Scaled:
    rows, width = like.shape
    values = work.program.new((rows, ceil_div(width, group) if group else 1), torch.float32)
    return Scaled(work.program.new(like.shape, E4M3), Scale(values, 1, group))


def quantized(work: Workspace, matrix: Operand, group: int | None) -> Scaled:
    if (key := (matrix, group)) not in work.copies:
        quantize_as(work, matrix, group, work.identity(matrix.shape), [matrix])
    found: Scaled = work.copies[key]
    return found


def quantize_as(
    work: Workspace,
    matrix: Operand,
    group: int | None,
    math: PointwiseProblem,
    inputs: Sequence[Operand],
) -> None:
    """The matrix in FP8 is to come straight from the math and its inputs, as in ``act_quant``."""
    result = work.copies[matrix, group] = new_scaled(work, matrix, group)
    outputs, problem = [result.data, result.scale.values], QuantizeProblem(math, E4M3, group)

    def fill() -> None:
        kernel = select.cast_for(work.backend, problem)
        if recipe := kernel.recipe(*([t.on_meta() for t in side] for side in (inputs, outputs))):
            work.program.launch(recipe, dict(enumerate([*inputs, *outputs])))
        else:
            work.program.call(kernel.prepare(), list(inputs), outputs)

    work.program.on_demand(fill, *outputs)


def stands_for(work: Workspace, result: Scaled, matrix: Operand) -> None:
    """A GEMM has written the matrix in FP8 alone."""
    work.copies[matrix, result.scale.k] = result
    work.program.on_demand(functools.partial(_dequantize, work, result, matrix), matrix)


def _dequantized(work: Workspace, matrix: Scaled, dtype: torch.dtype) -> Operand:
    """It keeps the matrix's orientation in memory."""
    if matrix.data.strides[-2] == 1 != matrix.data.strides[-1]:
        return _dequantized(work, matrix.mT, dtype).mT
    if (key := (matrix, dtype)) not in work.copies:
        copy = work.copies[key] = work.program.new(matrix.data.shape, dtype)
        work.program.on_demand(functools.partial(_dequantize, work, matrix, copy), copy)
    found: Operand = work.copies[key]
    return found


def _dequantize(work: Workspace, source: Scaled, target: Operand) -> None:
    data, scale = source
    is_weight = data.name in work.call.tensors  # whose sizes do not follow the tokens
    if not (is_weight and _launch_copy(work, data, target, scale)):
        operands = data, scale.values, (scale.rows, scale.k), target.dtype
        work.program.call(fp8_weights.dequantize, *operands, returns=[target])


def _k_major(work: Workspace, weight: Operand) -> Operand:
    """FP8's tensor cores read nothing else, so a backward needs a transposed copy."""
    if weight.strides[-1] == 1 and weight.aligned and not any(s % 16 for s in weight.strides[:-1]):
        return weight
    copy = work.program.new(weight.shape, weight.dtype)

    def fill() -> None:
        if not _launch_copy(work, weight, copy):
            work.program.call(aten.copy_.default, copy, weight)

    work.program.on_demand(fill, copy)
    return copy


def _launch_copy(
    work: Workspace, source: Operand, target: Operand, scale: Scale | None = None
) -> bool:
    problem = Fp8CopyProblem(work.identity(source.shape), source, target, scale)
    return work.launch(problem) is not None


def _as_kernels_take_it(work: Workspace, weight: Operand, scale: Scale) -> Scale:
    """In float32, and with each large block divided, as where gate and up have a scale each."""
    sizes = scale.rows, scale.k
    repeats = tuple(size // SCALE_BLOCK if size and not size % SCALE_BLOCK else 1 for size in sizes)
    if repeats == (1, 1) and scale.values.dtype == torch.float32:
        return scale
    rows, k = (size and size // times for size, times in zip(sizes, repeats))
    values = work.program.new(shape := scale_shape(weight.shape, (rows, k)), torch.float32)
    operands = fp8_weights.repeated_scales, scale.values, repeats, shape[-2:], torch.float32
    work.program.on_demand(lambda: work.program.call(*operands, returns=[values]), values)
    return Scale(values, rows, k)
