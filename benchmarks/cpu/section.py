"""The CPU's kernels over eager PyTorch and torch.compile, on two threads."""

import contextlib
import functools
import math
from argparse import Namespace
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common.closed_forms import Case
from benchmarks.common.page import shape_name, table
from benchmarks.common.timing import Step, cpu_times, log, select
from benchmarks.common.worker import Worker
from benchmarks.common.workloads import Workload, real_activations, training_step
from benchmarks.cpu import host as cpu_host

LARGE, ONE_TOKEN = (512, 4096), (1, 4096)
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}


class Row(NamedTuple):
    op: str
    shape: tuple[int, int] = LARGE
    peer: str = "eager"
    registry: bool = True

    def __str__(self) -> str:
        notes = ", one token" * (self.shape[0] == 1), ", without the registry" * (not self.registry)
        return f"{self.op} over {self.peer}{''.join(notes)}"


ROWS = (
    *map(Row, ("mish", "geglu", "swiglu", "relu", "gelu")),
    Row("swiglu", peer="torch.compile"),
    *(Row(op, ONE_TOKEN, registry=on) for on in (True, False) for op in ("swiglu", "relu")),
)


def _steps(row: Row, dtype: torch.dtype) -> list[dict[str, Step]]:
    """A forward for each side, and unless it is one token's, a forward and backward."""
    workload, count = Workload(row.op, row.shape), math.prod(row.shape)

    def filled(real: Tensor) -> Tensor:
        return real.flatten().repeat(count // real.numel() + 1)[:count].view(row.shape).to(dtype)

    *inputs, grad = map(filled, real_activations("cpu"))
    inputs = inputs[: workload.inputs]
    Case(row.op).check([x[:8] for x in inputs], grad[:8])  # a wrong kernel must not be timed
    peer = workload.formula() if row.peer == "eager" else workload.with_compile()[row.peer]
    functions = {"fused_act": workload.ours(), row.peer: peer}
    if row.shape[0] == 1:
        return [{name: functools.partial(f, *inputs) for name, f in functions.items()}]
    leaves = [x.detach().requires_grad_() for x in inputs]
    return [
        {name: functools.partial(f, *leaves) for name, f in functions.items()},
        {name: training_step(f, inputs, grad) for name, f in functions.items()},
    ]


def measure(row: Row, seconds: float = 0.5) -> dict[str, str]:
    cells = {}
    for name, dtype in DTYPES.items():
        times = [cpu_times(steps, seconds) for steps in _steps(row, dtype)]
        cells[name] = " / ".join(f"{t['fused_act'] / t[row.peer]:.2f}" for t in times)
    log(f"{row}: {cells}")
    return cells


def section(options: Namespace) -> list[str]:
    rows, results = select(ROWS, options.only), {}
    for registry in dict.fromkeys(row.registry for row in rows):
        with contextlib.closing(Worker(registry, ())) as worker:
            worker.submit(cpu_host.reuse_pages).result()
            worker.submit(torch.set_num_threads, 2).result()
            own = [row for row in rows if row.registry == registry]
            results |= {row: worker.submit(measure, row).result() for row in own}
    return [table(f"forward / with the backward, at {shape_name(LARGE)}", results)]
