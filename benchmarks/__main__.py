"""``python -m benchmarks``: measures the elementwise ops, and writes their tables and plot."""

import functools

import torch
from tqdm import tqdm

from benchmarks import accuracy, command, report, timing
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
    with timing.capturable_stream():
        kernels = _time_kernels(workloads)
    return {
        "machine": command.machine("liger-kernel"),
        "kernels": kernels,
        "real": accuracy.on_real_activations(_SWIGLU.contenders()),
        "accuracy": accuracy.over_every_value(),
    }


def main() -> None:
    parser = command.parser("python -m benchmarks", __doc__)
    parser.add_argument("ops", nargs="*", help="time only these ops")
    arguments = parser.parse_args()
    workloads = [w for w in all_workloads() if w.op in (arguments.ops or [w.op])]
    if unknown := set(arguments.ops) - {workload.op for workload in workloads}:
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    compilations = [functools.partial(timing.precompile, workload) for workload in workloads]
    results = command.run(arguments, compilations, lambda: _measure(workloads))
    report.write(results, arguments.output)
    print(f"Wrote measurements.md and measurements.svg to {arguments.output}")


if __name__ == "__main__":
    main()
