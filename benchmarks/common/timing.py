"""Runs a part's cases, and times steps on the GPU, the host or the CPU, in microseconds."""

import contextlib
import importlib
import math
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch
import torch._functorch.config
import torch._inductor.config

# A backward is timed many times over, so it must leave its saved tensors alone.
torch._functorch.config.donated_buffer = False
# Inductor must pick its launch settings on a quiet GPU, not reuse those from precompiling.
torch._inductor.config.autotune_local_cache = False
torch._inductor.config.compile_threads = 1

_MIN_LAUNCHES = 4
_ROTATED_BYTES = 200e6
_MIN_CPU_TURN = 2e3  # microseconds, beside which reading the clock is nothing
_MIN_CPU_TURNS = 5
_START = time.perf_counter()

Step = Callable[[], Any]
Timer = Callable[[], float]
Times = dict[Any, float]
T = TypeVar("T")


def log(message: str) -> None:
    print(f"[{time.perf_counter() - _START:4.0f} s] {message}", file=sys.stderr, flush=True)


def select(cases: Iterable[T], only: Sequence[str]) -> list[T]:
    """The cases whose names contain any of the texts in `only`, or all if it is empty."""
    chosen = [c for c in cases if any(text.lower() in str(c).lower() for text in only or [""])]
    return chosen or sys.exit(f"No row contains {' or '.join(only)}.")


def _run_and_free(step: Step) -> None:
    # The processes share one GPU. What does not fit is compiled later, by the measuring process.
    with contextlib.suppress(torch.OutOfMemoryError):
        step()
    torch.cuda.empty_cache()


def precompile(
    steps: Sequence[Step], jobs: int, imports: Sequence[str] = (), gib_each: int = 4
) -> None:
    """Fills the compilers' caches on disk from many processes, which end before any timing.

    This process imports the modules in `imports` while it waits.
    """
    free_gib = torch.cuda.mem_get_info()[0] >> 30
    jobs = jobs or max(1, min(os.cpu_count() or 1, free_gib // gib_each))
    log(f"compiling {len(steps)} cases in up to {jobs} processes")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(_run_and_free, steps)
        for module in imports:
            importlib.import_module(module)
        list(results)  # raises a job's error
    log("compiled")


def side_stream(device: str = "cuda") -> contextlib.AbstractContextManager[None]:
    """For `gpu_times`, since the default stream cannot be captured."""
    return torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None)


def each(measure: Callable[[T], Any], cases: Iterable[T]) -> dict[T, Any]:
    """Each case's result, logged as it comes so that an interrupted run is not lost."""
    results = {}
    with side_stream():
        for case in cases:
            results[case] = measure(case)
            log(f"{case}: {results[case]}")
            torch.cuda.empty_cache()
    return results


def medians(timers: Mapping[Any, Timer], turns: int) -> Times:
    """The turns are shuffled, because a card under its power cap runs faster after a slow case."""
    times: dict[Any, list[float]] = {name: [] for name in timers}
    for _ in range(turns):
        for name in random.sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(values) for name, values in times.items()}


def _graph_timer(steps: Sequence[Step]) -> Timer:
    steps[0]()
    repeats = math.ceil(_MIN_LAUNCHES / len(steps))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(repeats):
        outputs = [step() for step in steps]  # alive together, so that outputs rotate too
        del outputs
    graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def timer() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / (repeats * len(steps))

    return timer


def copies_for_cold_l2(weight_bytes: int) -> int:
    """How many sets of weights a rotation needs."""
    return math.ceil(_ROTATED_BYTES / weight_bytes)


def gpu_times(rotation: Sequence[Mapping[Any, Step]], turns: int) -> Times:
    """Each step's time in a CUDA graph. It must be called under `each` or `side_stream`.

    `rotation` has the same steps once for each set of buffers, and a graph passes over all sets.
    It also holds the inputs alive, which a graph does not.
    """
    timers = {name: _graph_timer([steps[name] for steps in rotation]) for name in rotation[0]}
    return medians(timers, turns)


def host_timer(step: Step, calls: int, warm_up: bool = True, on_gpu: bool = True) -> Timer:
    synchronize = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize

    def timer() -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return 1e6 * (time.perf_counter() - start) / calls

    if warm_up:
        timer()
    return timer


def host_times(steps: Mapping[Any, Step], turns: int) -> Times:
    """Each step's wall time, for steps that are too small to occupy the GPU."""
    return medians({name: host_timer(step, 100) for name, step in steps.items()}, turns)


def cpu_times(steps: Mapping[Any, Step], seconds: float) -> Times:
    """Each step's wall time on the CPU, from as many turns as fit in about that many seconds."""
    once = {name: host_timer(step, 1, on_gpu=False) for name, step in steps.items()}
    guess = next(iter(once.values()))()
    calls = math.ceil(_MIN_CPU_TURN / guess)
    turns = max(_MIN_CPU_TURNS, round(1e6 * seconds / (guess * calls * len(steps))))
    timers = {n: host_timer(step, calls, warm_up=False, on_gpu=False) for n, step in steps.items()}
    return medians(timers, turns)
