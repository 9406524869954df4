"""Which grouped problems the GEMM takes, and with what tile. No rule looks at the row count."""

from fused_act.backends.architectures import (
    COOPERATIVE,
    HOPPER,
    SQUARE,
    WIDE,
    GemmTile,
    architecture_of,
)
from fused_act.backends.cute.gemm import scaling
from fused_act.backends.cute.gemm.tiles import WARPS
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.problems import VECTOR, Operand, Segment

RASTER_GROUP = 16  # of wgrad, in tiles


def weights_of(problem: GroupedGemmProblem, segment: Segment) -> tuple[Operand, ...]:
    """TMA needs one dense dimension. If gate and up alternate along it, they are one operand."""
    if problem.interleaves_b and problem.segments[0].b[0].strides[0] == 2:
        return (segment.interleaved_b,)
    return segment.b


def fits(problem: GroupedGemmProblem) -> bool:
    m, n = problem.pointwise.shape
    return (
        architecture_of(problem.pointwise.device) is HOPPER
        and problem.pointwise.dtype.itemsize == 2
        and not any(size % VECTOR for size in (n, m if problem.along_k else problem.k))
        and max(m, n, problem.k) < 2**30
        and scaling.fits(problem)
        and not any(each.a.name == problem.gathered for each in problem.segments[1:])
        and all(problem.along_k or _segment_fits(problem, each) for each in problem.segments)
    )


def _segment_fits(problem: GroupedGemmProblem, segment: Segment) -> bool:
    whole, n = segment._replace(b=weights_of(problem, segment)), problem.pointwise.shape[1]
    return scaling.is_fp8(segment) or (
        all(each.dtype == problem.pointwise.dtype for each in (segment.a, *segment.b))
        and not segment.k % VECTOR
        and (whole.b_is_dense_along(0, n) or whole.b_is_dense_along(1, n))
        and all(b.strides[2] and not b.strides[2] % VECTOR for b in whole.b)
    )


def choose(problem: GroupedGemmProblem) -> GemmTile:
    """The square tile loads more for its work, and was slower at nearly every shape tried."""
    if scaling.promotes(problem) or problem.casts:
        return COOPERATIVE
    if problem.is_backward:
        # Column sums would spill beside the wide tile's accumulators.
        return SQUARE if problem.column_sums or problem.parameters else WIDE
    is_long = not problem.along_k and not problem.gathered and problem.k >= 8192
    return COOPERATIVE if is_long and problem.is_plain else WIDE


def partials(problem: GroupedGemmProblem) -> dict[str, tuple[int, ...]]:
    """Each warp writes column sums of its own."""
    tile = choose(problem)
    return problem.partials(WARPS * tile.sharers, tile.n)
