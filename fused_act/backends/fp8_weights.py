"""FP8 weights where no GEMM of ours multiplies them as they are: copies, and ATen's matmuls."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.backends import devices
from fused_act.backends.operands import VECTOR_BYTES, Operand
from fused_act.backends.problems import SCALE_BLOCK, Cast, PointwiseProblem, Scale, Segment

# The rows and the columns that share a scale. None stands for all.
Block = tuple[int | None, int | None]


class Fp8CopyProblem(NamedTuple):
    """Reads a matrix or a stack once, and writes it into FP8, out of it, or in another layout."""

    pointwise: PointwiseProblem  # of the pass that needs it
    source: Operand
    targets: Sequence[Cast]
    scale: Scale | None = None  # which dequantises the source. Scales have any stack first.
    # For the experts' rows: the routing's tiles, its tile bounds, and any tokens to gather by.
    routing: Sequence[Operand] = ()


def dequantize(data: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """It rounds once."""
    wide = torch.promote_types(dtype, torch.float32)
    return (data.to(wide) * repeated_scales(scale, block, data.shape[-2:], wide)).to(dtype)


def repeated_scales(
    scale: Tensor, repeats: Block, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Each number so many times down and across, cut to the shape."""
    scale = scale.to(dtype)
    for dim, times, size in zip((-2, -1), repeats, shape):
        if times not in (None, 1):
            scale = scale.repeat_interleave(times, dim).narrow(dim, 0, size)
    return scale


def scaled_mm_takes(segment: Segment, dtype: torch.dtype, device: torch.device) -> bool:
    """For a segment of a dense GEMM, once A is quantised and B is K-major."""
    capability, n = devices.capability_of(device), segment.b[0].shape[0]
    if device.type != "cuda" or capability < 89 or dtype != torch.bfloat16 or not n * segment.k:
        return False
    blocks = {(each.rows, each.k) for each in segment.b_scales}
    if blocks <= {(1, None), (None, None)}:
        return not (n % VECTOR_BYTES or segment.k % VECTOR_BYTES)
    has_kernel = capability == 90 and torch.torch_version.TorchVersion(torch.version.cuda) >= "12.9"
    is_whole = not (n % SCALE_BLOCK or segment.k % SCALE_BLOCK)
    return has_kernel and is_whole and blocks == {(SCALE_BLOCK, SCALE_BLOCK)}


def scaled_mm(operands: Sequence[Tensor], bias: Tensor | None, by_block: bool) -> Tensor:
    """``Σ a @ b.T + bias``. Each segment has four operands: a, its scales, b and its scales."""
    product = _by_block if by_block else _by_row
    total, *others = (product(*operands[i : i + 4]) for i in range(0, len(operands), 4))
    for other in others if bias is None else [*others, bias]:
        total += other
    return total


def _by_row(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    kind, b_scale = F.ScalingType.RowWise, b_scale.expand(len(b), 1).contiguous().view(1, -1)
    return F.scaled_mm(a, b.T, a_scale, kind, b_scale, kind)


def _by_block(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """cuBLAS loads A's scales by columns and B's by rows, each in multiples of 16 bytes."""
    rows, kinds = len(a), F.ScalingType
    if padding := -rows % 4:
        a = F.pad(a.view(torch.uint8), (0, 0, 0, padding)).view(a.dtype)
    a_scale = F.pad(a_scale.T, (0, padding)).contiguous().T
    b_scale = F.pad(b_scale, (0, -b_scale.shape[1] % 4)).contiguous().T
    scales = a_scale, kinds.BlockWise1x128, b_scale, kinds.BlockWise128x128
    return F.scaled_mm(a, b.T, *scales)[:rows]
