"""The elementwise ops beside their peers: kernel time, a small call's host time, and accuracy."""

import contextlib
import functools
from argparse import Namespace

import torch

from benchmarks.common import closed_forms
from benchmarks.common.page import shape_name, table
from benchmarks.common.timing import Times, each, host_times, precompile, select
from benchmarks.common.worker import Worker
from benchmarks.common.workloads import (
    SHAPE,
    Function,
    Workload,
    randn,
    real_activations,
    training_step,
)
from benchmarks.pointwise.forms import Quantized, Routed, Snake

WORKLOADS = (
    Workload("swiglu"),
    Workload("swiglu", layout="gate_up"),
    Workload("swiglu_oai", layout="interleaved", parameters=(("limit", 7.0),)),
    Workload("geglu"),
    Quantized("swiglu"),
    Routed("swiglu", layout="gate_up"),
    Routed("gelu", parameters=(("approximate", "tanh"),)),
    Snake("snake"),
)
_SMALL = Workload("swiglu", (4, 14336))
_CONTENDERS = ("fused_act", "torch.compile", "Liger", "eager")
_WAYS = {"with the registry": True, "without it": False}


def _calls(turns: int) -> dict[str, Times]:
    contenders = _SMALL.contenders() | {"eager": _SMALL.formula()}
    *inputs, grad = (randn(*_SMALL.shape) for _ in range(3))
    forwards = {name: functools.partial(f, *inputs) for name, f in contenders.items()}
    both = {n: training_step(f, [x.clone() for x in inputs], grad) for n, f in contenders.items()}
    return {
        "forward, no grad": torch.no_grad()(host_times)(forwards, turns),
        "forward + backward": host_times(both, turns),
    }


def _worst_ulps(function: Function) -> dict[str, float]:
    *inputs, grad = real_activations()
    leaves = [x.clone().requires_grad_() for x in inputs]  # Liger overwrites them
    output = function(*leaves)
    results = [output.detach(), *torch.autograd.grad(output, leaves, grad)]
    exact = closed_forms.Case("swiglu").exact(inputs, grad, results[0])
    value, *gradients = (float(closed_forms.ulps(*pair).max()) for pair in zip(results, exact))
    return {"value": value, "gradient": max(gradients)}


def section(options: Namespace) -> list[str]:
    workloads = select(WORKLOADS, options.only)
    with contextlib.ExitStack() as stack:
        workers = {
            way: stack.enter_context(contextlib.closing(Worker(native, ())))
            for way, native in _WAYS.items()
        }
        warm = [worker.submit(_calls, 1) for worker in workers.values()]  # which compiles
        precompile([workload.precompile for workload in workloads], options.jobs)
        errors = {name: _worst_ulps(f) for name, f in Workload("swiglu").contenders().items()}
        for future in warm:
            future.result()
        calls = {
            f"{kind}, {way}": times
            for way, worker in workers.items()
            for kind, times in worker.submit(_calls, options.turns).result().items()
        }
    kernels = {
        f"{workload}, {direction}": times
        for workload, directions in each(lambda workload: workload.measure(), workloads).items()
        for direction, times in directions.items()
    }
    ulps = {kind: {name: errors[name][kind] for name in errors} for kind in ("value", "gradient")}
    tenths = "{:.1f}".format
    return [
        table(f"µs of kernels at {shape_name(SHAPE)}", kernels, tenths, (*_CONTENDERS, "limit")),
        table(f"µs on the host, SwiGLU at {shape_name(_SMALL.shape)}", calls, tenths, _CONTENDERS),
        table("SwiGLU's worst error on real data, in ulps", ulps, "{:.2f}".format, _CONTENDERS),
    ]
