"""What the compiling and the measuring processes of the part `models` run."""

import gc
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch._functorch.config

import fused_act as fa
from benchmarks.common.timing import Step, Times, host_timer, medians
from benchmarks.models.cases import Case
from benchmarks.models.contenders import Contenders, contenders
from benchmarks.models.steps import Scale, llama
from fused_act.backends import registry

# PyTorch's default, which saves memory. No backward is repeated here.
torch._functorch.config.donated_buffer = True

_prepared: list[tuple[Contenders, dict[str, int]]] = []


class Result(NamedTuple):
    microseconds: Times
    peak_bytes: dict[str, int]
    fused: int


def compile_kernels(case: Case, contender: str) -> None:
    step = contenders(case, [contender], Scale.ONE_LAYER, "cuda").steps[contender]
    for _ in range(20 if case.new_token_counts else 1):  # the count decides the tile
        step()


def has_registry() -> bool:
    return registry.load().module is not None


def first_patch_seconds() -> float:
    with torch.device("meta"):
        model = llama(Scale.FULL, layers=80, hidden=8192, intermediate=28672)
    start = time.perf_counter()
    fa.patch(model)
    return time.perf_counter() - start


def _peak_bytes(step: Step) -> int:
    step()  # the first also allocates what is kept, such as cuBLAS's workspace
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - weights


def prepare(case: Case, names: Sequence[str]) -> None:
    """Does all that is not timed, so other processes may use the GPU meanwhile."""
    _prepared.clear()
    gc.collect()
    torch.cuda.empty_cache()
    built = contenders(case, names, Scale.FULL, "cuda")
    _prepared.append((built, {name: _peak_bytes(step) for name, step in built.steps.items()}))
    torch.cuda.synchronize()


def measure(case: Case) -> Result:
    """Times what was last prepared."""
    (steps, fused), peaks = _prepared.pop()
    timers = {name: host_timer(step, case.calls, warm_up=False) for name, step in steps.items()}
    return Result(medians(timers, case.turns), peaks, fused)
