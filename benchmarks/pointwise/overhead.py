"""The cost of a call, a compiled region and start-up. Calls and start-up get new processes."""

import compileall
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

import fused_act as fa
from benchmarks.common.page import shape_name, table
from benchmarks.common.timing import Times, each, host_times, precompile
from benchmarks.common.workloads import SHAPES, Function, Workload, every_op, randn, training_step

_SMALL = (4, 14336)
_WAYS = {"with the registry": "1", "without it": "0"}
_CALLS = """
import json
from benchmarks.pointwise.overhead import calls
print(json.dumps(calls()))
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
called = time.perf_counter() - start
print(json.dumps({"`import fused_act` after torch": imported, "first call": called}))
"""
_FIRST_STEP = """
import json
from benchmarks.pointwise.overhead import first_step
print(json.dumps(first_step({!r})))
"""


class Region(Workload):
    """The activation between elementwise neighbours, which add no memory traffic of their own."""

    def contenders(self) -> dict[str, Function]:
        op = functools.partial(getattr(torch.ops.fused_act, self.op), **dict(self.parameters))
        plain = self.eager()

        # There are two functions so that neither call has to try the other's guards first.
        def with_op(x: Tensor, *up: Tensor) -> Tensor:
            return op(2 * x, *[t + 1 for t in up]) * x

        def with_plain(x: Tensor, *up: Tensor) -> Tensor:
            return plain(2 * x, *[t + 1 for t in up]) * x

        torch.compiler.reset()
        compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
        return {"fused_act": compiled(with_op), "plain": compiled(with_plain)}


def _time_calls(contenders: dict[str, Function]) -> dict[str, Times]:
    *inputs, grad = (randn(*_SMALL) for _ in range(3))
    with torch.no_grad():
        forward = host_times({n: functools.partial(f, *inputs) for n, f in contenders.items()}, 41)
    both = {n: training_step(f, [x.clone() for x in inputs], grad) for n, f in contenders.items()}
    return {"forward, no grad": forward, "forward + backward": host_times(both, 15)}


def calls() -> dict[str, Times]:
    peers = Workload("swiglu", _SMALL).with_eager_and_liger()
    ours = {"torch.ops": torch.ops.fused_act.swiglu, "fa.swiglu": fa.swiglu}
    return _time_calls(ours | {name: peers[name] for name in ("eager", "torch.compile", "Liger")})


def first_step(form: str) -> float:
    """Seconds over the second step. PyTorch's own step has started CUDA, cuBLAS and autograd."""
    tokens, experts = 4 if form == "decode" else 4096, (8,) * (form == "experts")
    shapes = (tokens, 1024), (*experts, 6144, 1024), (*experts, 1024, 3072)
    x, w_in, w_out = (randn(*shape).requires_grad_(form != "decode") for shape in shapes)
    routing = torch.randint(8, (tokens, 2), device=x.device), randn(tokens, 2)

    def seconds(forward: Function) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        if (y := forward()).requires_grad:
            y.backward(x.detach())
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def fused() -> Tensor:
        if experts:
            return fa.moe(x, *routing, w_in, w_out, activation="swiglu")
        return fa.mlp(x, w_in, w_out, activation="swiglu")

    seconds(lambda: (x @ w_in.mT)[..., :3072].matmul(w_out.mT).view(-1, tokens, 1024).sum(0))
    return seconds(fused) - seconds(fused)


def _in_new_process(program: str, way: str) -> Any:
    variables = {**os.environ, "FUSED_ACT_NATIVE": _WAYS[way]}
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=variables))


def _start_up(way: str) -> dict[str, float]:
    """In seconds. Timing the calls has warmed the caches."""
    compileall.compile_dir(fa.__path__[0], quiet=1)  # as pip does
    runs = [_in_new_process(_START, way) for _ in range(3)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _first_steps(way: str) -> dict[str, float]:
    """The first process of each warms the caches."""
    times = {}
    for form in ("dense", "decode", "experts"):
        _, *warm = (_in_new_process(_FIRST_STEP.format(form), way) for _ in range(3))
        times[f"first {form} step over the second"] = min(warm)
    return times


def _over_eager(times: Times) -> dict[str, str]:
    cells = {name: f"{time:.1f} ({time / times['eager']:.2f}×)" for name, time in times.items()}
    return cells | {"eager": f"{times['eager']:.1f}"}


def _over_plain(times: Times) -> str:
    ours, plain = times["fused_act"], times["plain"]
    return f"{ours:.1f} / {plain:.1f} = {ours / plain:.3f}"


def section(options: Namespace) -> list[str]:
    regions = [Region(**vars(w)) for w in every_op(SHAPES[0]) if not w.layout]
    precompile([region.precompile for region in regions], options.jobs)
    eager_calls = {
        f"{kind}, {way}": _over_eager(times)
        for way in _WAYS
        for kind, times in _in_new_process(_CALLS, way).items()
    }
    start_up = {way: _start_up(way) | _first_steps(way) for way in _WAYS}
    small = {"swiglu": _time_calls(Region("swiglu", _SMALL).contenders())}
    large = {region.label: times for region, times in each(Region.measure, regions).items()}
    return [
        f"### A SwiGLU call at {shape_name(_SMALL)}",
        table("µs (over eager)", eager_calls),
        "### A compiled region: with our op / in plain PyTorch",
        table(f"µs a call at {shape_name(_SMALL)}", small, _over_plain),
        table(f"µs of kernels at {shape_name(SHAPES[0])}", large, _over_plain),
        "### A new process with warm caches",
        table("seconds", start_up, "{:.2f}".format),
    ]
