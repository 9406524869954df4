"""What the processes of the part `compiled` run. Each process serves one row."""

import collections
import functools
import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config

from benchmarks.common.meters import finish, mebibytes, wall_timer
from benchmarks.common.timing import Step, Timer, Times, medians
from benchmarks.models.cases import Case
from benchmarks.models.steps import Scale
from fused_act.backends import registry

# PyTorch's defaults. No backward is repeated here, and a warm start should not tune again.
torch._functorch.config.donated_buffer = True
torch._inductor.config.autotune_local_cache = True
# Both back ends count towards one limit, beyond which a frame would run uncompiled.
torch._dynamo.config.recompile_limit = 64

BACKENDS = {"stock": "inductor", "fused": "fused_act"}
_PROFILED_TURNS = 3

_prepared: dict[str, Step] = {}


class Job(NamedTuple):
    case: Case
    scale: Scale = Scale.FULL
    device: str = "cuda"


class Compiled(NamedTuple):
    peak_mebibytes: dict[str, float]
    both_gemms: int
    first_gemm: int
    why_no_registry: str | None


class _Fusions(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.by_both: collections.Counter[bool] = collections.Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("fused "):
            self.by_both["with both projections" in message] += 1


def _steps(job: Job, backends: Sequence[str | Callable[..., Any]]) -> list[Step]:
    torch.manual_seed(0)
    with torch.device(job.device):
        model, step, _ = job.case.build(job.scale)
    compiled = (torch.compile(model, backend=backend, dynamic=False) for backend in backends)
    return [functools.partial(step, each) for each in compiled]


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def cache_our_kernels(job: Job) -> None:
    """Runs the fused graph without Inductor, whose caches stay empty."""
    from fused_act.compiler.fusion_pass import fuse
    from fused_act.internals.dynamo import GRAPHS

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        GRAPHS.attempt(fuse, graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    _steps(job._replace(scale=job.scale.pick(Scale.ONE_LAYER, Scale.TINY)), [backend])[0]()
    torch.compiler.reset()
    _free()


def first_step_seconds(job: Job, name: str) -> float:
    (step,) = _steps(job, [BACKENDS[name]])
    seconds = wall_timer(step, job.device)() / 1e6
    _free()
    return seconds


def prepare(job: Job) -> Compiled:
    """Does all that is not timed, so other processes may use the GPU meanwhile."""
    logger, fusions, peaks = logging.getLogger("fused_act.compiler"), _Fusions(), {}
    logger.setLevel(logging.INFO)
    logger.addHandler(fusions)
    _prepared.update(zip(BACKENDS, _steps(job, list(BACKENDS.values()))))
    for name, step in _prepared.items():
        step()
        _free()
        peaks[name] = mebibytes(step, job.device)[1]
        _free()
    logger.removeHandler(fusions)
    gc.freeze()  # or a collection during a turn would walk all that the compiler left
    counts = fusions.by_both
    return Compiled(peaks, counts[True], counts[False], registry.load().why_inactive)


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


def _kernel_timer(step: Step, job: Job) -> Timer:
    kind = job.device.upper()

    def timer() -> float:
        activities = [getattr(torch.profiler.ProfilerActivity, kind)]
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            _repeat(step, job.case.calls)
            finish(job.device)
        events = (e for e in profile.events() if not e.is_user_annotation)
        total = sum(e.time_range.elapsed_us() for e in events if e.device_type.name == kind)
        return total / job.case.calls

    return timer


def kernel_times(job: Job) -> Times:
    """This comes last, because the profiler leaves launches slower."""
    timers = {name: _kernel_timer(step, job) for name, step in _prepared.items()}
    times = medians(timers, job.scale.pick(_PROFILED_TURNS, 1))
    _free()
    return times
