"""Every op's kernel time, beside its peers and the bandwidth limit."""

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.common.page import Rows, shape_name, table
from benchmarks.common.timing import each, precompile, select
from benchmarks.common.workloads import SHAPES, Workload, by_direction, every_op, real_data

_SHAPES = (*SHAPES, (8191, 11007))
_DECODE = Workload("swiglu", (16, 14336))
_CONTENDERS = ("fused_act", "torch.compile", "Liger", "eager")
_GATED = ("swiglu", "swiglu (gate_up)", "swiglu_oai (limit=7.0, interleaved)", "geglu")


class RealData(Workload):
    def __str__(self) -> str:
        return f"{self.label} (real data), {shape_name(self.shape)}"

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        return real_data(shape, position)


def _at_first_shape(results: Rows, *labels: str) -> Rows:
    found = {w.label: w for w in every_op(SHAPES[0]) if w in results}
    return {found[label]: results[found[label]] for label in labels if label in found}


def _over(peer: str, results: Rows) -> str:
    rows: dict[str, dict[str, str]] = {}
    for workload, times in results.items():
        cell = " / ".join(f"{t['fused_act'] / t[peer]:.3f}" for t in times.values())
        rows.setdefault(workload.label, {})[shape_name(workload.shape)] = cell
    return table("forward / backward", rows)


def _plot(figure: Any, results: Rows) -> None:
    labels = [workload.label.replace(" (", "\n(") for workload in results]
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), ("forward", "backward")):
        times = [directions[direction] for directions in results.values()]
        for offset, name in enumerate(_CONTENDERS):
            bars = {i + offset / 5: t[name] / t["limit"] for i, t in enumerate(times) if name in t}
            drawn = axes.barh(list(bars), [min(r, 3) for r in bars.values()], 0.19, label=name)
            axes.bar_label(drawn, [f"{r:.2f}" for r in bars.values()], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=direction, xlim=(0, 3.3), xlabel="time / bandwidth limit (cut off at 3)")
        axes.set_yticks([i + 0.3 for i in range(len(labels))], labels)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"bfloat16, {shape_name(SHAPES[0])}, {torch.cuda.get_device_name()}")


def section(options: Namespace) -> list[str]:
    from matplotlib.figure import Figure

    workloads = select([w for shape in _SHAPES for w in every_op(shape)], options.only)
    precompile([workload.precompile for workload in (*workloads, _DECODE)], options.jobs)
    results, extras = (
        each(lambda workload: workload.measure(workload.with_eager_and_liger()), cases)
        for cases in (workloads, [RealData("swiglu", SHAPES[0]), _DECODE])
    )
    figure = Figure(figsize=(10, 5), layout="constrained")
    _plot(figure, _at_first_shape(results, *_GATED, "gelu", "mish", "softplus"))
    figure.savefig(options.output / "measurements.svg", metadata={"Date": None})
    compared = by_direction({**_at_first_shape(results, *_GATED, "relu_sq"), **extras})
    return [
        "![Time over the bandwidth limit](measurements.svg)",
        "### Kernel time beside the peers",
        table("µs", compared, "{:.1f}".format, (*_CONTENDERS, "limit")),
        "### fused_act's time over the bandwidth limit",
        _over("limit", results),
        "### fused_act's time over torch.compile's",
        _over("torch.compile", results),
    ]
