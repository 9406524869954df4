"""Which FP8 operands and scales the GEMM takes, and where in the K loop it applies them."""

import torch

from fused_act.backends.operands import VECTOR_BYTES, Operand
from fused_act.backends.problems import E4M3, SCALE_BLOCK, Cast, GemmProblem, Scale, Segment

# FP8's tensor cores keep about 14 bits of a sum and cut off the rest, so their error grows with K.
# If all products are positive, a sum is 0.06% too small at 128, 1.5% at 1024, and 7% at this K.
_MAX_UNPROMOTED_K = 4096


def fits(problem: GemmProblem) -> bool:
    """FP8 segments come first. Only they have scales, and only after them are outputs cast."""
    count = sum(map(is_fp8, problem.segments))
    return (
        all(_segment_fits(each, is_first=not i) for i, each in enumerate(problem.segments[:count]))
        and not any(each.a_scale or each.b_scales for each in problem.segments[count:])
        and all(count and _cast_fits(problem, cast) for _, cast in problem.casts)
    )


def _cast_fits(problem: GemmProblem, cast: Cast) -> bool:
    """A transposed one needs the cooperative tile, and so promotion."""
    n, scale = problem.pointwise.shape[1], cast.scale
    if not (scale and scale.k == SCALE_BLOCK and _is_k_major(cast.data)):
        return False
    if cast.transposed:
        return scale.rows in (1, SCALE_BLOCK) and not n % SCALE_BLOCK and promotes(problem)
    return scale.rows == 1 and not n % VECTOR_BYTES


def is_fp8(segment: Segment) -> bool:
    return segment.a.dtype == E4M3


def _is_k_major(matrix: Operand) -> bool:
    rows, columns, *stack = matrix.strides
    is_aligned = matrix.aligned and not any(not s or s % VECTOR_BYTES for s in (rows, *stack))
    return matrix.dtype == E4M3 and columns == 1 and is_aligned


def _segment_fits(segment: Segment, is_first: bool) -> bool:
    a, b = segment.a_scale, segment.b_scales
    return (
        all(map(_is_k_major, (segment.a, *segment.b)))
        and all(each.strides[0] >= segment.k for each in segment.b)
        and segment.k > 0
        and not segment.k % VECTOR_BYTES
        and a is not None
        and a.rows in (1, None)
        and len(b) == len(segment.b)
        and len({each.rows == 1 for each in b}) == 1
        and all(each.k in (SCALE_BLOCK, None) for each in (a, *b))
        and all(each.values.dtype == torch.float32 for each in (a, *b))
        and all(_b_scale_fits(each, is_first) for each in b)
    )


def _b_scale_fits(scale: Scale, is_first: bool) -> bool:
    if scale.rows == 1:  # It multiplies the accumulators, which must hold nothing else.
        return is_first and not scale.k
    # A thread's registers change their block only between runs of 8 columns.
    is_whole_runs = scale.step in (1, 2) and not scale.first_row // scale.step % 8
    return scale.rows is None or (scale.rows == SCALE_BLOCK and is_whole_runs)


def promotes(problem: GemmProblem) -> bool:
    """Whether each step's product is scaled and added in float32, outside the tensor cores."""
    first, *others = problem.segments
    scales = [each for each in (first.a_scale, *first.b_scales) if each]
    return is_fp8(first) and (
        any(each.k or each.rows == SCALE_BLOCK for each in scales)
        or first.k > _MAX_UNPROMOTED_K
        or problem.is_backward
        or any(map(is_fp8, others))
    )
