"""Mixtures of experts beside their peers: training, decode and a patched model.

Each row is named "table: name", so `--only decode` measures one table and `--only Mixtral` one row.
"""

import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import os
import queue
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.common.quack_tiles import GROUPED_TILES
from benchmarks.common.timing import Step, log, select
from benchmarks.common.worker import Worker
from benchmarks.experts import rows as experts_rows
from benchmarks.experts import sonic as experts_sonic
from benchmarks.experts.inputs import Shape
from benchmarks.experts.rows import ROWS, Row, Run
from benchmarks.experts.tables import tables

# What the rows would import one by one while the GPU waits.
_IMPORTS = ("cutlass.cute", "tvm_ffi", "transformers.models.qwen3_moe.modeling_qwen3_moe")
_ANY_SHAPE = Shape(1024, 512, 384, 8, 2)  # QuACK's kernels do not depend on it


def _compile_jobs(rows: Sequence[Row]) -> dict[str, Step]:
    jobs = {str(row): functools.partial(experts_rows.compile_ours, row) for row in rows}
    shapes = [row.shape for row in rows if row.table == "training"]
    for shape in shapes:
        jobs[f"transformers, {shape}"] = functools.partial(experts_rows.compile_transformers, shape)
    if shapes and importlib.util.find_spec("sonicmoe"):
        trials = [(_ANY_SHAPE, tile) for tile in GROUPED_TILES]
        for form in experts_sonic.FORMS:
            for shape, tile in [*trials, *((shape, None) for shape in shapes)]:
                job = functools.partial(experts_sonic.compile_ahead, form, shape, tile)
                jobs[f"{form}, {tile or shape}"] = job
    return jobs


def _then_free(job: Step) -> Any:
    try:
        return job()
    finally:
        gc.collect()
        with contextlib.suppress(RuntimeError):  # after a CUDA error, which the job has reported
            torch.cuda.empty_cache()


def _compile(jobs: Mapping[str, Step], processes: int) -> experts_sonic.Usable:
    """Returns SonicMoE's tiles that ran. A job that fails, or ends its process, harms no other."""
    workers = [Worker(False, ()) for _ in range(min(processes or os.cpu_count() or 1, len(jobs)))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(name: str) -> experts_sonic.Usable:
        worker = idle.get()
        try:
            worker.recover()
            return worker.submit(_then_free, jobs[name]).result() or ()
        except RuntimeError as error:
            log(f"{name}: not compiled ahead ({error})")
            return ()
        finally:
            idle.put(worker)

    log(f"compiling {len(jobs)} cases in {len(workers)} processes")
    with ThreadPoolExecutor(len(workers)) as threads:
        usable = {pair for pairs in threads.map(run, jobs) for pair in pairs}
        list(threads.map(Worker.close, workers))
    log("compiled")
    return usable


def _measure(row: Row, run: Run, worker: Worker) -> Run:
    """A contender's CUDA error takes the row with it, which then starts again without that one."""
    while True:
        failed = len(run.failures)
        worker.recover()
        try:
            job = functools.partial(experts_rows.measure, row, run)
            run = worker.submit(_then_free, job).result()
        except RuntimeError as error:
            run.interruption = str(error)
        if not run.interruption or len(run.failures) == failed:
            break
    for quantity, figures in run.figures.items():
        log(f"{row}, {quantity}: " + "; ".join(f"{name} {n:.1f}" for name, n in figures.items()))
    print(*tables({row: run}), sep="\n\n", end="\n\n", file=sys.stderr, flush=True)
    return run


def _sonics_version(rows: Sequence[Row], has_sonic: bool) -> list[str]:
    if has_sonic:
        version = importlib.metadata.version
        return [f"SonicMoE is {version('sonic-moe')}, on QuACK {version('quack-kernels')}."]
    wanted = any(row.table == "training" for row in rows)
    return ["SonicMoE did not run. It needs `pip install --no-deps sonic-moe`."] * wanted


def section(options: Namespace) -> list[str]:
    rows = select(ROWS, options.only)
    jobs = _compile_jobs(rows)
    peers = ["sonicmoe"] * any(name.startswith("SonicMoE") for name in jobs)
    with contextlib.closing(Worker(True, [*_IMPORTS, *peers])) as worker:
        tiles = _compile(jobs, options.jobs)
        runs = {row: _measure(row, Run("cuda", options.turns, tiles), worker) for row in rows}
    return [*_sonics_version(rows, bool(tiles)), *tables(runs)]
