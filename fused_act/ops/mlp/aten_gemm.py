"""A GEMM that no kernel of ours takes, as ATen's matmuls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_act.backends import aten_grouped, fp8_weights
from fused_act.backends.architectures import architecture_of
from fused_act.backends.fp8_weights import Block
from fused_act.backends.operands import Operand
from fused_act.backends.problems import Segment
from fused_act.ops.checks import given
from fused_act.ops.mlp import casts, fp8, low_rank
from fused_act.ops.mlp.epilogue import Store
from fused_act.ops.mlp.low_rank import NO_TERMS, Terms
from fused_act.ops.mlp.quantized_weight import QuantizedWeight
from fused_act.ops.mlp.sorted_rows import Grouping
from fused_act.ops.mlp.workspace import Workspace

aten = torch.ops.aten


def run(
    work: Workspace,
    segments: Sequence[Segment],
    store: Store,
    routing: Grouping | None,
    terms: Terms,
) -> Operand:
    if routing:
        return _grouped(work, segments, store, routing)
    if segments and segments[0].b_scales:
        return _in_fp8(work, segments, store)
    program, bias = work.program, store.bias
    # A low-rank term comes first, since a large matmul hides the reading of the total.
    first, *others = given(terms.together, *segments)
    a, (b,) = first[:2]
    total = program.new((a.shape[0], b.shape[0]), a.dtype)
    if bias is None:
        program.call(aten.mm.out, a, b.mT, out=total)
    else:  # With a strided bias, cuBLAS takes another path, which rounds differently.
        bias = program.converted(bias if bias.is_contiguous else program.copy_of(bias), a.dtype)
        program.call(aten.addmm.out, bias, a, b.mT, out=total)
    total = program.converted(total, others[0].a.dtype) if others else total
    for a, (b,), *_ in others:
        program.call(aten.addmm_.default, total, a, b.mT)
    low_rank.add_terms(work, [total], () if terms.together else terms.each)
    return total


def wgrad(
    work: Workspace,
    grad: Operand,
    x: Operand,
    routing: Grouping | None,
    result: Operand,
    lora_scale: float | None,
) -> None:
    program, accumulates = work.program, work.call.is_tile and lora_scale is None
    alpha = 1.0 if lora_scale is None else lora_scale
    if routing is None and (accumulates or grad.dtype != result.dtype):
        program.call(aten_grouped.add_product, result, grad.mT, x, alpha, accumulates)
    elif routing is None:
        program.call(aten.mm.out, grad.mT, x, out=result)
    else:
        rows, bounds = routing.rows, routing.rows.routing.bounds
        operands = [rows.gathered(t) if t == routing.gathered else t for t in (grad, x)]
        if _calls_grouped_mm(work, [*operands, result], rounds_once=True) and alpha == 1:
            program.call(aten_grouped.grouped_wgrad, *operands, bounds, returns=[result])
            rows.clear_empty_groups(result)
        else:
            program.call(aten_grouped.looped_wgrad, result, *operands, bounds, alpha, accumulates)


def rounded_for_wgrad(
    work: Workspace, grad: Operand, x: Operand, routing: Grouping | None
) -> list[Operand]:
    """The operands of a weight's gradient, sorted, once they have passed through FP8."""
    found, dtype = [], aten_grouped.wide(work.call.dtype)
    for each, form in (grad, casts.COLUMNS), (x, casts.TRANSPOSED_BLOCKS):
        each = routing.rows.gathered(each) if routing and routing.gathered == each else each
        operands = each, form.block, routing and routing.rows.routing.bounds
        found.append(work.program.result_of(each._replace(dtype=dtype), _through_fp8, *operands))
    return found


def _through_fp8(matrix: Tensor, block: Block, bounds: Tensor | None) -> Tensor:
    """K runs over the rows, and no block spans two experts."""
    result = torch.zeros_like(matrix, dtype=aten_grouped.wide(matrix.dtype))
    for rows in [slice(None)] if bounds is None else aten_grouped.groups_of(bounds):
        result[rows] = QuantizedWeight.quantize(matrix[rows].T, block).dequantize(result.dtype).T
    return result


def _in_fp8(work: Workspace, segments: Sequence[Segment], store: Store) -> Operand:
    if not all(fp8.has_scaled_mm(work, each) for each in segments):
        total = run(work, [fp8.dequantized(work, each) for each in segments], store, None, NO_TERMS)
        return work.program.converted(total, work.call.dtype)
    operands: list[Operand] = []
    for a, (b,), _, a_scale, (b_scale,) in (fp8.for_tensor_cores(work, s) for s in segments):
        assert a_scale
        operands += a, a_scale.values, b, b_scale.values
    total, by_block = work.new_rows(b.shape[0]), b_scale.k is not None
    work.program.call(fp8_weights.scaled_mm, operands, store.bias, by_block, returns=[total])
    return total


def _calls_grouped_mm(work: Workspace, matrices: Sequence[Operand], rounds_once: bool) -> bool:
    """Otherwise a loop runs. As in stock code, F.grouped_mm's result is rounded before a bias."""
    device = work.call.device
    takes = aten_grouped.grouped_mm_takes(device, work.call.sizes.stack[0], matrices)
    waits = not (takes and architecture_of(device).has_grouped_mm)
    work.needs_python |= waits and device.type == "cuda"
    return takes and (rounds_once or work.backend != "torch")


def _grouped(
    work: Workspace, segments: Sequence[Segment], store: Store, routing: Grouping
) -> Operand:
    program, rows = work.program, routing.rows
    a = [fp8.by_the_recipe(work, each) for each in segments]
    a[0] = rows.gathered(a[0]) if routing.gathered else a[0]
    b = [each.b[0] for each in segments]
    total = store.ranks or work.new_rows(b[0].shape[1], store.dtype)
    operands = a, b, store.bias, rows.routing.bounds
    if _calls_grouped_mm(work, a + b, rounds_once=len(a) == 1 and store.bias is None):
        program.call(aten_grouped.grouped_mm, *operands, returns=[total])
    else:
        scales = [each for segment in segments for each in segment.b_scales]
        blocks = tuple((each.rows, each.k) for each in scales)
        program.call(aten_grouped.looped_mm, total, *operands, [s.values for s in scales], blocks)
    if store.scales:
        program.call(aten.mul_.Tensor, total, store.scales.view(work.rows, 1))
    return total
