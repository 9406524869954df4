"""What the processes of the part `compiled` run. Each process serves one row."""

import functools
import gc
from typing import NamedTuple

import torch
import torch._dynamo
import torch._functorch.config

import fused_act  # noqa: F401  It registers its backend, if it is not installed.
from benchmarks.common.meters import mebibytes, wall_timer
from benchmarks.common.timing import Step, Times, medians
from benchmarks.models.cases import Case
from benchmarks.models.steps import Scale

# PyTorch's default. No backward is repeated here.
torch._functorch.config.donated_buffer = True
# Both backends count towards one limit, beyond which a frame would run uncompiled.
torch._dynamo.config.recompile_limit = 64

BACKENDS = {"stock": "inductor", "fused": "fused_act"}

_prepared: dict[str, Step] = {}


class Job(NamedTuple):
    case: Case
    scale: Scale = Scale.FULL
    device: str = "cuda"


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def prepare(job: Job) -> dict[str, float]:
    """Compiles, and returns each backend's peak memory. Others may use the GPU meanwhile."""
    torch.manual_seed(0)
    with torch.device(job.device):
        model, step, *_ = job.case.build(job.scale)
    peaks = {}
    for name, backend in BACKENDS.items():
        compiled = torch.compile(model, backend=backend, dynamic=False)
        _prepared[name] = functools.partial(step, compiled)
        _prepared[name]()
        _free()
        peaks[name] = mebibytes(_prepared[name], job.device)[1]
        _free()
    gc.freeze()  # or a collection during a turn would walk all that the compiler left
    return peaks


def _repeat(step: Step, calls: int) -> None:
    for _ in range(calls):
        step()


def wall_times(job: Job) -> Times:
    """Of the steps that were prepared."""
    steps, calls = _prepared | {"stock again": _prepared["stock"]}, job.case.calls
    timers = {
        name: wall_timer(functools.partial(_repeat, step, calls), job.device)
        for name, step in steps.items()
    }
    medians(timers, 1)  # fills the allocator's cache
    times = medians(timers, job.scale.pick(job.case.turns, 1))
    _free()
    return {name: time / calls for name, time in times.items()}
