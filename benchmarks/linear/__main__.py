"""``python -m benchmarks.linear``: measures the linear ops on this GPU, and writes their tables."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import command, timing
from benchmarks.linear import measure, report, workloads
from benchmarks.linear.measure import DECODE_TOKENS, SWEPT_SIZES, SWEPT_TOKENS
from benchmarks.linear.workloads import NETWORKS, SHAPES, Shape
from benchmarks.report import Results, shape_name
from benchmarks.workloads import SHAPES as ELEMENTWISE_SHAPES


def _each(function: Callable[[Any], Any], cases: Iterable[Any], label: Any = str) -> Results:
    results = {}
    for case in tqdm(list(cases), function.__name__):
        results[label(case)] = function(case)
        torch.cuda.empty_cache()
    return results


def _measure() -> Results:
    decoded = [shape._replace(tokens=tokens) for shape in SHAPES for tokens in DECODE_TOKENS]
    with timing.capturable_stream():
        results = {
            "linear_act": _each(measure.linear_act, SHAPES),
            "training": _each(measure.training, NETWORKS, lambda n: f"{n.label}: {n.shape}"),
            "decode": _each(measure.decode, decoded),
            "elementwise": _each(measure.cute_elementwise, ELEMENTWISE_SHAPES, shape_name),
            "sweep": {
                str(tokens): _each(
                    measure.auto_over_unfused, [Shape(tokens, *size) for size in SWEPT_SIZES]
                )
                for tokens in SWEPT_TOKENS
            },
        }
    machine = command.machine("nvidia-cutlass-dsl", "quack-kernels", "liger-kernel")
    return {"machine": machine, "call": measure.one_token_call(), **results}


def main() -> None:
    arguments = command.parser("python -m benchmarks.linear", __doc__).parse_args()
    jobs = [functools.partial(measure.compile_network, network) for network in NETWORKS]
    jobs += [functools.partial(measure.compile_quack, c) for c in workloads.QUACK_CONFIGURATIONS]
    results = command.run(arguments, jobs, _measure)
    command.write(arguments, "measurements-linear.md", report.markdown(results))


if __name__ == "__main__":
    main()
