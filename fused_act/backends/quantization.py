"""What rounding a job's value to FP8 means, and the same through ATen."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fused_act.backends import reference
from fused_act.backends.job import Job, Runner, Tensors

DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
GROUP_SIZES = (32, 64, 128)
# Keeps the scale of an all-zero group positive.
MIN_AMAX = 1e-10
# Block-scaled GEMMs load a column of scales through TMA, which moves multiples of 16 bytes.
_SCALE_ROWS = 4


class Quantization(NamedTuple):
    """A runner takes the job's inputs and then any static scale. It writes q and the scales."""

    dtype: torch.dtype
    group_size: int | None  # None for a whole row
    static: bool
    power_of_two: bool
    column_major: bool

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max

    def groups(self, width: int) -> int:
        return width // self.group_size if self.group_size else 1

    def padded(self, rows: int) -> int:
        """The length in memory of a column of scales. Past the rows, it holds zeros."""
        return (rows + _SCALE_ROWS - 1) // _SCALE_ROWS * _SCALE_ROWS if self.column_major else rows


def prepare_reference(job: Job, how: Quantization) -> Runner:
    rows, width = math.prod(job.shape[:-1]), job.shape[-1]
    padded = how.padded(rows)

    def run(inputs: Tensors, outputs: Tensors) -> None:
        (value,), (q, scale) = reference.evaluate(job, inputs), outputs
        groups = value.float().unflatten(-1, (how.groups(width), how.group_size or width))
        if padded > rows:
            scale.as_strided((how.groups(width) * padded,), (1,)).zero_()
        scale.copy_(inputs[-1] if how.static else _scales(groups, how))
        inverse = (scale.reshape(()) if how.static else scale.unsqueeze(-1)).reciprocal()
        # Clamped here, since only some versions of torch saturate in the cast.
        q.copy_((groups * inverse).clamp(-how.largest, how.largest).flatten(-2))

    return run


def _scales(groups: torch.Tensor, how: Quantization) -> torch.Tensor:
    amax = F.pad(groups.abs(), (0, 1), value=MIN_AMAX).amax(-1)
    # By a tensor, because CUDA would multiply by a number's reciprocal.
    scales = amax / torch.full_like(amax, how.largest)
    if not how.power_of_two:
        return scales
    rounded = ((scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(scales.isnan(), scales, rounded)
