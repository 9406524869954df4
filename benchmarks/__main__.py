"""``python -m benchmarks``: measures on this GPU, and writes the docs' tables and plot."""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import accuracy, report, timing
from benchmarks.workloads import SHAPES, Workload, all_workloads

_SWIGLU = Workload("swiglu", SHAPES[0])


def _time_kernels(workloads: list[Workload]) -> report.Results:
    kernels: report.Results = {}
    for workload in tqdm(workloads, "timing"):
        times = timing.time_kernels(workload, workload.contenders())
        kernels.setdefault(report.shape_name(workload.shape), {})[workload.label] = times
        torch.cuda.empty_cache()

    real = accuracy.real_activations()

    def tiled(shape: tuple[int, int], position: int) -> torch.Tensor:
        source, count = real[position].flatten(), shape[0] * shape[1]
        return source.repeat(count // len(source) + 1)[:count].view(shape)

    times = timing.time_kernels(_SWIGLU, _SWIGLU.contenders(), tiled)
    kernels.setdefault(report.shape_name(_SWIGLU.shape), {})["swiglu (real data)"] = times
    return kernels


def _measure(workloads: list[Workload]) -> report.Results:
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        kernels = _time_kernels(workloads)
    versions = [f"{p} {importlib.metadata.version(p)}" for p in ("torch", "triton", "liger-kernel")]
    return {
        "machine": ", ".join([torch.cuda.get_device_name(), *versions]),
        "kernels": kernels,
        "calls": timing.time_calls(_SWIGLU.contenders(), (4, 14336)),
        "real": accuracy.on_real_activations(_SWIGLU.contenders()),
        "accuracy": accuracy.over_every_value(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("ops", nargs="*", help="time only these ops")
    parser.add_argument("--output", type=Path, default=Path("docs"), help="default: docs")
    parser.add_argument("--json", type=Path, help="also write the raw measurements here")
    parser.add_argument("--jobs", type=int, help="compiling processes, 4 GiB of GPU memory each")
    arguments = parser.parse_args()
    workloads = [w for w in all_workloads() if w.op in (arguments.ops or [w.op])]
    if unknown := set(arguments.ops) - {workload.op for workload in workloads}:
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU. `python -m fused_act` runs anywhere.")
    arguments.output.mkdir(parents=True, exist_ok=True)

    jobs = arguments.jobs or max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] >> 32))
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(tqdm(pool.map(timing.precompile, workloads), "compiling", len(workloads)))
    results = _measure(workloads)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    report.write(results, arguments.output)
    print(f"Wrote measurements.md and measurements.svg to {arguments.output}")


if __name__ == "__main__":
    main()
