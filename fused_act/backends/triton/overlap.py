"""Programmatic dependent launch: a kernel starts while the stream's previous one ends."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fused_act.backends.architectures import architecture_with
from fused_act.backends.triton import driver

# mypy: disable-error-code="no-untyped-def"


@triton.jit
def wait_for_previous(OVERLAPPED: tl.constexpr):
    """Before this, a kernel may not touch what the previous one reads or writes."""
    if OVERLAPPED:
        gdc_wait()


@triton.jit
def let_next_start(OVERLAPPED: tl.constexpr):
    if OVERLAPPED:
        gdc_launch_dependents()


def overlapped_build(
    kernel: Any, threads: int, stages: int | None, device: torch.device
) -> driver.Build:
    return driver.Build(
        kernel, threads, stages, architecture_with(driver.capability_of(device)).has_pdl
    )
