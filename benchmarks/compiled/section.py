"""The backend "fused_act" over plain torch.compile. Rows compile together and are timed alone."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common.page import table
from benchmarks.common.timing import log, select
from benchmarks.common.worker import Worker
from benchmarks.compiled import timing as compiled_timing
from benchmarks.compiled.cases import CASES
from benchmarks.compiled.timing import Job


def _ratio(values: Mapping[str, float], name: str = "fused") -> str:
    return f"{values[name] / values['stock']:.3f}" if values["stock"] else ""


def _compile(job: Job, worker: Worker) -> dict[str, float] | None:
    try:
        return worker.submit(compiled_timing.prepare, job).result()
    except RuntimeError as error:
        log(f"{job.case}: not compiled beside the other rows ({error})")
        worker.restart()  # frees its memory
        return None


def _cells(job: Job, worker: Worker, peaks: Mapping[str, float] | None) -> dict[str, str]:
    peaks = peaks or worker.submit(compiled_timing.prepare, job).result()
    times = worker.submit(compiled_timing.wall_times, job).result()
    return {
        "stock, ms": f"{times['stock'] / 1e3:.3f}",
        "time": _ratio(times),
        "stock again": _ratio(times, "stock again"),
        "peak memory": _ratio(peaks),
    }


def measure(jobs: Sequence[Job], at_once: int = 0) -> list[str]:
    rows, failures = {}, []
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(True, ()))) for _ in jobs]
        log(f"compiling {len(jobs)} rows")
        with ThreadPoolExecutor(at_once or os.cpu_count()) as threads:
            peaks = list(threads.map(_compile, jobs, workers))
        for job, worker, peak in zip(jobs, workers, peaks):
            try:
                rows[job.case] = _cells(job, worker, peak)
                log(f"{job.case}: {rows[job.case]}")
            except RuntimeError as error:
                failures.append(f"**{job.case} failed:** {str(error).splitlines()[0]}")
    return [table("over plain `torch.compile`", rows), *failures]


def section(options: Namespace) -> list[str]:
    return measure([Job(case) for case in select(CASES, options.only)], options.jobs)
