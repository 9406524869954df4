"""The one GEMM: dense, grouped or gathered, as a fused kernel or as ATen's matmuls."""

from collections.abc import Sequence

import torch

from fused_act.backends.low_rank import Product
from fused_act.backends.operands import Operand
from fused_act.backends.problems import Segment
from fused_act.ops.checks import given
from fused_act.ops.mlp import aten_gemm, fp8, fused_gemm, low_rank
from fused_act.ops.mlp.epilogue import (
    Activate,
    Epilogue,
    Results,
    Store,
    activate,
    differentiate,
)
from fused_act.ops.mlp.low_rank import NO_TERMS, Terms
from fused_act.ops.mlp.sorted_rows import Grouping
from fused_act.ops.mlp.workspace import Scaled, Workspace


def segment(a: Operand, *b: fp8.Weight) -> Segment:
    """Adds ``a @ b.T`` to each b's accumulator. A packed b has two."""
    data = tuple(each.data if isinstance(each, Scaled) else each for each in b)
    return Segment(a, data, a.shape[1], None, tuple(t.scale for t in b if isinstance(t, Scaled)))


def gemm(
    work: Workspace,
    segments: Sequence[Segment],
    epilogue: Epilogue,
    routing: Grouping | None = None,
    terms: Terms = NO_TERMS,
) -> Results:
    """``epilogue(Σ a @ b.T + Σ terms)``"""
    if routing and terms.together:  # which has no mask, and so is a segment like any other
        segments, terms = [*segments, terms.together], NO_TERMS
    together = terms.together
    fits = not terms.each or (together and together.a.dtype == work.call.dtype)
    is_sorted = routing is not None and not routing.rows.unsorted
    for form in fp8.forms(work, segments, is_sorted) if fits else ():
        own = routing._replace(gathered=form[0].a) if routing and routing.gathered else routing
        if results := fused_gemm.run(work, [*form, *given(together)], epilogue, own):
            return results
    if isinstance(epilogue, Store) and terms.each and any(each.b_scales for each in segments):
        total = matmul(work, segments, epilogue)  # which a kernel may take without the terms
        low_rank.add_terms(work, [total], terms.each)
        return Results(total)
    if isinstance(epilogue, Store):
        return Results(aten_gemm.run(work, segments, epilogue, routing, terms))
    first, rows = segments[0], routing and routing.rows
    if isinstance(epilogue, Activate):
        if rows:  # once for both weights
            segments = [first._replace(a=rows.gathered(first.a)), *segments[1:]]
            routing = Grouping(rows)
        bases = [
            matmul(work, [_of_one(each, i) for each in segments], Store(bias), routing)
            for i, bias in enumerate(epilogue.biases or (None,) * len(first.b))
        ]
        keeps = epilogue.keeps_preactivations
        return activate(work, bases, terms.each, True, keeps, epilogue.uses[1])
    # In float16, a gradient may overflow that is in range once its row's scale applies.
    is_wide = epilogue.scales is not None and work.call.dtype == torch.float16
    grad = matmul(work, segments, Store(dtype=torch.float32 if is_wide else None), routing)
    return differentiate(work, grad, next(iter(terms.each), None), epilogue, rows)


def _of_one(whole: Segment, i: int) -> Segment:
    return whole._replace(b=whole.b[i : i + 1], b_scales=whole.b_scales[i : i + 1])


def matmul(
    work: Workspace,
    segments: Sequence[Segment],
    store: Store,
    routing: Grouping | None = None,
    terms: Terms = NO_TERMS,
) -> Operand:
    product = gemm(work, segments, store, routing, terms).value
    assert product
    return product


def thin_products(
    work: Workspace, matrix: Operand, products: Sequence[Product], routing: Grouping | None
) -> None:
    """For experts each is a grouped GEMM, and only one that is transposed takes a scale."""
    if routing is None:
        low_rank.multiply(work, matrix, products)
        return
    for each in products:
        if each.rank and each.transposed:
            wgrad(work, matrix, each.factor, routing, each.total, each.scale)
        elif each.rank:
            matmul(work, [segment(matrix, each.factor.mT)], Store(ranks=each.total), routing)


def wgrad(
    work: Workspace,
    grad: Operand,
    x: Operand,
    routing: Grouping | None,
    result: Operand,
    lora_scale: float | None = None,
    in_fp8: bool = False,
) -> None:
    """Writes ``grad.T @ x``, for each group. A tile of tokens adds it to a weight's gradient.

    The result or its transpose is a whole buffer. A factor's gradient has a ``lora_scale``.
    """
    if in_fp8 and work.backend == "torch":
        grad, x = aten_gemm.rounded_for_wgrad(work, grad, x, routing)
        routing, in_fp8 = routing and Grouping(routing.rows), False
    if not result.is_contiguous:
        grad, x, result = x, grad, result.mT
    is_ours = routing or in_fp8
    if not (is_ours and fused_gemm.wgrad(work, grad, x, routing, result, lora_scale, in_fp8)):
        aten_gemm.wgrad(work, grad, x, routing, result, lora_scale)
