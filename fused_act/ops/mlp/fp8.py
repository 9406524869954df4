"""The operands of a GEMM whose weights are FP8, in each form that a kernel or ATen may take.

A path may be finer than the recipe, which quantises the other operand too, and is never coarser.
"""

from collections.abc import Iterator, Sequence

import torch

from fused_act.backends import fp8_weights, select
from fused_act.backends.aten_grouped import wide
from fused_act.backends.launches import largest
from fused_act.backends.operands import Operand
from fused_act.backends.problems import SCALE_BLOCK, Scale, Segment
from fused_act.ops.mlp import casts
from fused_act.ops.mlp.casts import BLOCKS, TRANSPOSED_BLOCKS
from fused_act.ops.mlp.quantized_weight import scale_shape
from fused_act.ops.mlp.workspace import CastForm, Scaled, Workspace

Weight = Operand | Scaled


def weight_of(work: Workspace, place: str, transposed: bool = False) -> Weight:
    """An ordinary one is cast if the pass runs in FP8."""
    weight, fp8 = work.call.tensors[f"w_{place}"], work.call.projection(place).fp8
    if fp8 is None and work.in_fp8:
        return casts.cast(work, weight, TRANSPOSED_BLOCKS if transposed else BLOCKS)
    own = weight if fp8 is None else Scaled(weight, Scale(fp8.values, *fp8.block))
    return own.mT if transposed else own


def forms_beside(work: Workspace, place: str, transposed: bool = False) -> list[CastForm]:
    """That in which the weight's GEMM takes its other operand, if it is FP8."""
    if (fp8 := work.call.projection(place).fp8) is None:
        return [casts.ROWS] * work.in_fp8
    return [_form_for(fp8.block[not transposed])]


def _form_for(*blocks_along_k: int | None) -> CastForm:
    """Without any, a row has one scale."""
    return CastForm((1, SCALE_BLOCK if any(blocks_along_k) else None))


def _cast_a(work: Workspace, segment: Segment) -> Scaled:
    return casts.cast(work, segment.a, _form_for(*(each.k for each in segment.b_scales)))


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
    a = _cast_a(work, segment)
    b = tuple(casts.k_major(work, each) for each in segment.b)
    scales = tuple(_as_kernels_take_it(work, *pair) for pair in zip(segment.b, segment.b_scales))
    return Segment(a.data, b, segment.k, a.scale, scales)


def dequantized(work: Workspace, segment: Segment) -> Segment:
    """A dense one for a GEMM that is not FP8. Only the reference quantises A on the way."""
    if not segment.b_scales:
        return segment
    a = by_the_recipe(work, segment)
    b = (
        casts.dequantized(work, each, a.dtype) for each in map(Scaled, segment.b, segment.b_scales)
    )
    return Segment(a, tuple(b), segment.k)


def by_the_recipe(work: Workspace, segment: Segment) -> Operand:
    """A, which for backend="torch" has passed through FP8."""
    if work.backend != "torch" or not segment.b_scales:
        return segment.a
    return casts.dequantized(work, _cast_a(work, segment), wide(work.call.dtype))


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
