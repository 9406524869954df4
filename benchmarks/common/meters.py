"""Time and memory of steps that are too large to hold in CUDA graphs. A CPU gets wall time."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from benchmarks.common.timing import Step, Timer, Times, host_timer, medians


def finish(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def wall_timer(step: Step, device: str) -> Timer:
    def timer() -> float:
        finish(device)
        start = time.perf_counter()
        step()
        finish(device)
        return 1e6 * (time.perf_counter() - start)

    return timer


def busy_timer(step: Step, device: str, calls: int = 2) -> Timer:
    """An untimed call comes first, which keeps the GPU busy while the others are submitted."""
    if device != "cuda":
        return wall_timer(step, device)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def timer() -> float:
        for event, count in zip(events, (1, calls)):
            for _ in range(count):
                step()
            event.record()
        finish(device)
        return 1e3 * events[0].elapsed_time(events[1]) / calls

    return timer


def busy_times(steps: Mapping[Any, Step], device: str, turns: int, calls: int = 2) -> Times:
    return medians({name: busy_timer(step, device, calls) for name, step in steps.items()}, turns)


def mebibytes(step: Step, device: str) -> tuple[float, float, Any]:
    """What the step leaves allocated, the most that it allocates at once, and its result."""
    if device != "cuda":
        return 0.0, 0.0, step()
    torch.cuda.reset_peak_memory_stats()
    # Unlike the allocated bytes, these leave out the slack of a cached block that was reused.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result, after = step(), torch.cuda.memory_stats()
    held, peak = (after[f"requested_bytes.all.{name}"] - before for name in ("current", "peak"))
    return held / 2**20, peak / 2**20, result


def side_by_side(
    steps: Mapping[str, Step], exact: str, device: str, turns: int, calls: int
) -> dict[str, dict[str, str]]:
    """A row of cells for each step. Its error is against `exact`, if it has as many results."""
    expected, rows = steps[exact](), {}
    for name, step in steps.items():
        step()  # the first also compiles, and allocates what is kept
        _, peak, results = mebibytes(step, device)
        rows[name] = {"peak, MiB": f"{peak:.0f}"}
        if name != exact and len(results) == len(expected):
            errors = [(a - b).norm() / b.norm() for a, b in zip(results, expected)]
            rows[name]["error"] = f"{torch.stack([e.float() for e in errors]).max():.4f}"
    timers = {name: host_timer(s, calls, False, device == "cuda") for name, s in steps.items()}
    times = medians(timers, turns)
    first = next(iter(times.values()))
    return {
        name: {"ms": f"{time / 1e3:.2f}", "over the first": f"{time / first:.3f}"} | rows[name]
        for name, time in times.items()
    }
