"""The back end "fused_act" over plain torch.compile. Rows compile together and are timed alone."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common.timing import log, select
from benchmarks.common.worker import Worker
from benchmarks.compiled import timing as compiled_timing
from benchmarks.compiled.cases import CASES, MAIN
from benchmarks.compiled.tables import Row, compile_cells, step_cells, tables
from benchmarks.compiled.timing import BACKENDS, Job

# What every row needs. The first step of either back end would import Inductor.
_IMPORTS = ("transformers.modeling_utils", "torch._inductor.compile_fx")


def _start(caches: Path | None) -> Worker:
    if caches is None:
        return Worker(True, _IMPORTS)
    inductor, triton = (str(caches / name) for name in ("inductor", "triton"))
    return Worker(True, _IMPORTS, TORCHINDUCTOR_CACHE_DIR=inductor, TRITON_CACHE_DIR=triton)


def _close(workers: Sequence[Worker]) -> None:
    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(Worker.close, workers))


@contextlib.contextmanager
def _one_for_each_backend(caches: Path) -> Iterator[dict[str, Worker]]:
    workers = {name: _start(caches / name) for name in BACKENDS}
    try:
        yield workers
    finally:
        _close(list(workers.values()))


@contextlib.contextmanager
def _noting_failure(row: Row, what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        row.errors.append(f"{what}: {str(error).splitlines()[0]}")
        log(f"{row.job.case} FAILED in {what}: {error}")


def _time_first_steps(row: Row, state: str, workers: dict[str, Worker]) -> None:
    first_step = compiled_timing.first_step_seconds
    futures = {name: worker.submit(first_step, row.job, name) for name, worker in workers.items()}
    row.first_steps[state] = {name: future.result() for name, future in futures.items()}
    log(f"{row.job.case}: {compile_cells(row)}")


def _compile_cold(row: Row, worker: Worker, caches: Path) -> None:
    """Each back end starts with our kernels alone, and the row's process gets what both made."""
    with _one_for_each_backend(caches) as cold:
        worker.submit(compiled_timing.cache_our_kernels, row.job).result()
        if (ours := caches / "row" / "triton").exists():
            for name in BACKENDS:
                shutil.copytree(ours, caches / name / "triton", dirs_exist_ok=True)
        _time_first_steps(row, "cold", cold)
    for name in BACKENDS:
        shutil.copytree(caches / name, caches / "row", copy_function=_add, dirs_exist_ok=True)


def _add(source: str, target: str) -> None:
    """Writing over a library that the row's process has loaded would crash it."""
    if not os.path.exists(target):
        shutil.copy2(source, target)


def _prepare(row: Row, worker: Worker) -> None:
    with _noting_failure(row, "compiling"):
        worker.recover()
        row.compiled = worker.submit(compiled_timing.prepare, row.job).result()
        log(f"{row.job.case}: {row.compiled}")
    if not row.compiled:
        worker.close()  # frees its memory


def _compile(row: Row, worker: Worker, caches: Path | None) -> None:
    if caches is None:
        worker.submit(os.nice, 10)  # leaves the cores to the compiles that are timed
    else:
        with _noting_failure(row, "the cold compile"):
            _compile_cold(row, worker, caches)
    if not (caches and row.first_steps):
        _prepare(row, worker)
        return
    with _noting_failure(row, "the warm compile"), _one_for_each_backend(caches) as warm:
        _prepare(row, worker)  # while those two import
        _time_first_steps(row, "warm", warm)


def _time(row: Row, worker: Worker) -> None:
    with _noting_failure(row, "timing"):
        row.wall = worker.submit(compiled_timing.wall_times, row.job).result()
        row.kernels = worker.submit(compiled_timing.kernel_times, row.job).result()
    log(f"{row.job.case}: {step_cells(row)}")


def measure(jobs: Sequence[Job], at_once: int = 0, build: Sequence[str] = ()) -> list[Row]:
    """The command `build` runs while the processes start, before they import fused_act."""
    rows, main = [Row(job) for job in jobs], {case.name for case in MAIN}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        caches = [Path(folder, str(i)) if j.case.name in main else None for i, j in enumerate(jobs)]
        workers = [_start(path and path / "row") for path in caches]
        stack.callback(_close, workers)
        if build:
            subprocess.run(build, check=False)  # the tables say if the registry is off
        log(f"compiling {len(rows)} rows")
        with ThreadPoolExecutor(at_once or os.cpu_count()) as threads:
            list(threads.map(_compile, rows, workers, caches))
        for row, worker in zip(rows, workers):
            if not row.compiled and "out of memory" in str(row.errors):  # beside the other rows
                row.errors = [text for text in row.errors if not text.startswith("compiling")]
                worker.restart()
                _prepare(row, worker)
        for row, worker in zip(rows, workers):
            if row.compiled:
                _time(row, worker)
    return rows


def section(options: Namespace) -> list[str]:
    jobs = [Job(case) for case in select(CASES, options.only)]
    return tables(measure(jobs, options.jobs, [sys.executable, "-m", "fused_act", "build"]))
