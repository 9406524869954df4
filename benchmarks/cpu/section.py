"""The CPU's kernels over eager PyTorch: ops, small calls, patched models and a first call."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence

import torch._inductor.config

from benchmarks.common.page import Rows
from benchmarks.common.timing import select
from benchmarks.common.worker import Worker
from benchmarks.cpu import host as cpu_host
from benchmarks.cpu.rows import CALLS, FRESH_PAGES, ROWS, Row, measure
from benchmarks.cpu.tables import Results, tables

_FIRST_CALL = "first call"
# ATen's call traces the formula and its derivative, so the next one has only its kernels to make.
_START = """
import json, time, torch, fused_act as fa
x, seconds = torch.ones(1, 4096, requires_grad=True), {}
(2 * x).backward(x)  # PyTorch imports SymPy in its first backward from a given gradient
def timed(name, step):
    start = time.perf_counter()
    result = step()
    seconds[name] = time.perf_counter() - start
    return result
timed("tracing", lambda: fa.swiglu(x, x, backend="torch").backward(x))
y = timed("then the forward", lambda: fa.swiglu(x, x))
timed("then the backward", lambda: y.backward(x))
print(json.dumps(seconds))
"""


def first_calls() -> Rows:
    with tempfile.TemporaryDirectory() as cache:
        command, variables = [sys.executable, "-c", _START], {"FUSED_ACT_CACHE_DIR": cache}
        return {
            f"swiglu, {state} cache": json.loads(
                subprocess.check_output(command, env=os.environ | variables)
            )
            for state in ("cold", "warm")
        }


def _in_new_process(rows: Sequence[Row], native: bool, set_up: Callable[[], None]) -> Results:
    if not rows:
        return {}
    with contextlib.closing(Worker(native, [])) as worker:
        worker.submit(set_up).result()
        return {row: worker.submit(measure, row).result() for row in rows}


def section(options: Namespace) -> list[str]:
    chosen = select([*ROWS, _FIRST_CALL], options.only)
    rows = [row for row in ROWS if row in chosen]
    # Or Inductor would compile each kernel again for each number of threads.
    torch._inductor.config.cpp.dynamic_threads = True
    cpu_host.reuse_pages()
    results = {row: measure(row) for row in rows if row != FRESH_PAGES}
    if FRESH_PAGES in rows:
        results |= _in_new_process([FRESH_PAGES], True, cpu_host.use_fresh_pages)
    in_python = _in_new_process([row for row in CALLS if row in rows], False, cpu_host.reuse_pages)
    return tables(results, in_python, first_calls() if _FIRST_CALL in chosen else {})
