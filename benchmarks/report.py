"""Turns a run's measurements into the docs' tables and plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.workloads import DECODE_SHAPE, ODD_SHAPE, SHAPES

Results = dict[str, Any]

_DIRECTIONS = ("forward", "backward")
_CONTENDERS = ("fused_act", "torch.compile", "Liger", "eager")
_PLOTTED = ("swiglu", "swiglu (gate_up)", "swiglu_oai (limit=7.0, interleaved)", "geglu")
_PLOTTED += ("gelu", "mish", "softplus")


def shape_name(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def preamble(machine: str, section: str = "") -> str:
    method = f"[performance.md](performance.md{section}) gives the method."
    return f"Written by `make bench` on {machine}.\n{method}"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    columns = list(header)
    lines = [columns, ["---"] + ["--:"] * (len(columns) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def times_and_ratios(
    rows: Results, names: Sequence[str] = ("fused_act", "torch.compile", "limit")
) -> str:
    """Each one's time, and then the first one's over each other's."""

    def cells(times: dict[str, float]) -> list[str]:
        ratios = [f"{times[names[0]] / times[name]:.3f}" for name in names[1:]]
        return [*_cells(times, names), *ratios]

    header = ["µs", *names, *(f"over {name}" for name in names[1:])]
    return table(header, [[label, *cells(times)] for label, times in rows.items()])


def _cells(values: dict[str, float], names: Sequence[str]) -> list[str]:
    return [f"{values[name]:.1f}" if name in values else "" for name in names]


def _times(kernels: Results, labels: Iterable[tuple[str, str]]) -> str:
    names = (*_CONTENDERS, "limit")
    rows = [
        [f"{label}, {shape}, {direction}", *_cells(kernels[shape][label][direction], names)]
        for label, shape in labels
        if label in kernels.get(shape, ())
        for direction in _DIRECTIONS
    ]
    return table(["µs", *names], rows)


def _ratios(kernels: Results, peer: str) -> str:
    shapes = [shape_name(shape) for shape in (*SHAPES, ODD_SHAPE)]

    def cell(times: Results) -> str:
        return " / ".join(f"{times[d]['fused_act'] / times[d][peer]:.3f}" for d in _DIRECTIONS)

    labels = [label for label in kernels.get(shapes[0], ()) if label in kernels[shapes[-1]]]
    rows = [[label, *(cell(kernels[shape][label]) for shape in shapes)] for label in labels]
    return table(["forward / backward", *shapes], rows)


def markdown(results: Results) -> str:
    kernels, first = results["kernels"], shape_name(SHAPES[0])
    compared = [(label, first) for label in (*_PLOTTED[:4], "relu_sq", "swiglu (real data)")]
    compared.append(("swiglu", shape_name(DECODE_SHAPE)))
    real = [[name, *(f"{e:.2f}" for e in errors)] for name, errors in results["real"].items()]
    accuracy = [
        [name, *(f"{e:.2f}" for e in errors[:4]), *(f"{e:.0e}" for e in errors[4:])]
        for name, errors in results["accuracy"].items()
    ]
    kinds = [f"{d} {kind}" for d in ("bf16", "fp16", "fast") for kind in ("value", "gradient")]
    sections = [
        "# Measurements",
        preamble(results["machine"]),
        "![Time over the bandwidth limit](measurements.svg)",
        "## Kernel time beside the peers",
        _times(kernels, compared),
        "## fused_act's time over the bandwidth limit",
        _ratios(kernels, "limit"),
        "## fused_act's time over torch.compile's",
        _ratios(kernels, "torch.compile"),
        "## SwiGLU's worst error on real activations",
        table(["bf16 ulps", "value", "gradient"], real),
        "## Worst error over every finite input",
        "In ulps, except for `fast`, whose scale [ops.md](ops.md#precision) gives.",
        table(["op", *kinds], accuracy),
    ]
    return "\n\n".join(sections) + "\n"


def plot(results: Results, path: Path) -> None:
    kernels = results["kernels"].get(shape_name(SHAPES[0]), {})
    labels = [label for label in _PLOTTED if label in kernels]
    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), _DIRECTIONS):
        for offset, name in enumerate(_CONTENDERS):
            times = [kernels[label][direction] for label in labels]
            bars = {i + offset / 5: t[name] / t["limit"] for i, t in enumerate(times) if name in t}
            drawn = axes.barh(list(bars), [min(r, 3) for r in bars.values()], 0.19, label=name)
            axes.bar_label(drawn, [f"{r:.2f}" for r in bars.values()], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=direction, xlim=(0, 3.3), xlabel="time / bandwidth limit (cut off at 3)")
        axes.set_yticks(
            [i + 0.3 for i in range(len(labels))], [s.replace(" (", "\n(") for s in labels]
        )
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"bfloat16, {shape_name(SHAPES[0])}, {results['machine'].partition(',')[0]}")
    figure.savefig(path, metadata={"Date": None})


def write(results: Results, directory: Path) -> None:
    (directory / "measurements.md").write_text(markdown(results), encoding="utf-8")
    plot(results, directory / "measurements.svg")
