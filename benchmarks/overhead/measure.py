"""The measurements. Those that depend on how a process starts run in new ones."""

import compileall
import functools
import json
import os
import statistics
import subprocess
import sys
from typing import Any

import torch
from torch import Tensor

import fused_act as fa
from benchmarks import timing
from benchmarks.workloads import SHAPES, Function, Workload, all_workloads

SMALL = Workload("swiglu", (4, 14336))
HANDED_OVER = [w for w in all_workloads() if w.shape == SHAPES[0] and not w.layout]

_CALLS = """
import json
from benchmarks.overhead import measure
print(json.dumps(measure.calls()))
"""
_START = """
import json, time, torch
start = time.perf_counter()
import fused_act
imported = time.perf_counter() - start
assert not torch.cuda.is_initialized()
x = torch.ones(4, 14336, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
torch.ops.fused_act.swiglu(x, x)
torch.cuda.synchronize()
print(json.dumps({"import": imported, "first call": time.perf_counter() - start}))
"""


def _in_new_process(program: str, native: bool) -> Any:
    variables = {**os.environ, "FUSED_ACT_NATIVE": str(int(native))}
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=variables))


def calls() -> dict[str, dict[str, float]]:
    ours = {"torch.ops": torch.ops.fused_act.swiglu, "fa.swiglu": fa.swiglu}
    peers = SMALL.contenders()
    del peers["fused_act"]
    return timing.time_calls(ours | peers, SMALL.shape)


def calls_in_new_process(native: bool) -> dict[str, dict[str, float]]:
    return _in_new_process(_CALLS, native)


def start_up(native: bool) -> dict[str, float]:
    """Seconds. Timing the calls has warmed the caches."""
    compileall.compile_dir(fa.__path__[0], quiet=1)  # as pip does
    runs = [_in_new_process(_START, native) for _ in range(3)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _regions(workload: Workload) -> dict[str, Function]:
    """The activation between elementwise neighbours, which add no memory traffic of their own."""
    op = functools.partial(getattr(torch.ops.fused_act, workload.op), **dict(workload.parameters))
    plain = workload.eager()

    # Two functions, so that neither call has to try the other's guards first.
    def with_op(x: Tensor, *up: Tensor) -> Tensor:
        return op(2 * x, *[t + 1 for t in up]) * x

    def with_plain(x: Tensor, *up: Tensor) -> Tensor:
        return plain(2 * x, *[t + 1 for t in up]) * x

    torch.compiler.reset()
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    return {"fused_act": compiled(with_op), "plain": compiled(with_plain)}


def precompile(workload: Workload) -> None:
    timing.precompile(workload, list(_regions(workload).values()))


def small_region() -> dict[str, dict[str, float]]:
    return timing.time_calls(_regions(SMALL), SMALL.shape)


def large_region(workload: Workload) -> dict[str, dict[str, float]]:
    torch.cuda.empty_cache()
    with timing.capturable_stream():
        return timing.time_kernels(workload, _regions(workload))
