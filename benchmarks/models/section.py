"""Whole models, patched over stock, with the registry and without it."""

import contextlib
import functools
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import Any

from benchmarks.common.timing import log, precompile, select
from benchmarks.common.worker import Worker
from benchmarks.models import timing as model_timing
from benchmarks.models.cases import DEEP_LLAMA, WORKLOADS, Case
from benchmarks.models.tables import Results, cells, tables

_FIRST_PATCH = "a process's first fa.patch"
_MODELS = ("llama", "qwen3_moe", "bert", "vit", "whisper", "gpt2")
# What the rows would import one by one while the GPU waits.
_IMPORTS = (
    *(f"transformers.models.{name}.modeling_{name}" for name in _MODELS),
    *("peft", "liger_kernel.transformers.swiglu", "torch._inductor.compile_fx", "tvm_ffi"),
)


def _compile(case: Case, contender: str) -> None:
    try:
        model_timing.compile_kernels(case, contender)
    except Exception as error:  # if it recurs when the row is measured, the row says so
        log(f"{case}, {contender}: not compiled ahead ({type(error).__name__}: {error})")


def _build_and_compile(cases: Sequence[Case], jobs: int) -> None:
    """The registry takes about as long as the kernels, which do not depend on it."""
    slowest_first = sorted(cases, key=lambda case: (not case.compiled, not case.new_token_counts))
    steps = [
        functools.partial(_compile, case, name)
        for case in slowest_first
        for name in ("patched", *case.extra_contenders, *["stock"] * case.compiled)
    ]
    with subprocess.Popen([sys.executable, "-m", "fused_act", "build"]):
        try:
            precompile(steps, jobs, gib_each=6)
        except RuntimeError as error:  # a process died, or its GPU context did
            log(f"the rows must compile what is left ({error})")


def _measure(case: Case, workers: Sequence[Worker]) -> Results:
    """The workers prepare together, and are timed one after the other."""
    names = {True: ("patched", *case.extra_contenders), False: ("patched",)}
    results: dict[bool, Any] = {}
    for worker in workers:
        worker.recover()
    prepared = [
        worker.submit(model_timing.prepare, case, names[worker.native]) for worker in workers
    ]
    wait(prepared)
    for worker, future in zip(workers, prepared):
        try:
            future.result()
            measured = worker.submit(model_timing.measure, case, names[worker.native])
            results[worker.native] = measured.result()
        except RuntimeError as error:
            results[worker.native] = str(error)
            log(f"{case} FAILED {'with' if worker.native else 'without'} the registry: {error}")
    row = Results(results[True], results[False])
    log(f"{case}: {cells(row)}")
    return row


def _check_registry(workers: Sequence[Worker]) -> None:
    """This also waits for their imports, which must not run beside a timing."""
    answers = [worker.submit(model_timing.has_registry) for worker in workers]
    if any(answer.result() != worker.native for worker, answer in zip(workers, answers)):
        sys.exit("The registry did not load. Run `python -m fused_act build`.")


def _first_patch(worker: Worker) -> str:
    try:
        outcome = f"takes {worker.submit(model_timing.first_patch_seconds).result():.1f} s"
    except RuntimeError as error:
        outcome = f"failed: {error}"
    log(text := f"A process's first `fa.patch`, of a Llama with 80 layers, {outcome}.")
    return text


@contextlib.contextmanager
def _workers_for(
    cases: Sequence[Case], imports: Sequence[str], jobs: int
) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as stack:
        started = (contextlib.closing(Worker(native, imports)) for native in (True, False))
        workers = [stack.enter_context(worker) for worker in started]
        _build_and_compile(cases, jobs)
        _check_registry(workers)
        yield workers


def measure(cases: Sequence[Case], imports: Sequence[str], jobs: int) -> dict[Case, Results]:
    with _workers_for(cases, imports, jobs) as workers:
        return {case: _measure(case, workers) for case in cases}


def section(options: Namespace) -> list[str]:
    chosen = select([*WORKLOADS, *DEEP_LLAMA, _FIRST_PATCH], options.only)
    cases = [case for case in chosen if isinstance(case, Case)]
    with _workers_for(cases, _IMPORTS, options.jobs) as workers:
        notes = [_first_patch(workers[0])] if _FIRST_PATCH in chosen else []
        results = {case: _measure(case, workers) for case in cases}
    return [*tables(results), *notes]
