"""The tables of the part `models`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.common.page import table
from benchmarks.models.cases import DEEP_LLAMA, HOST_BOUND, WORKLOADS, Case
from benchmarks.models.timing import Result

_WITHOUT = "without the registry"
_RATIOS = ("patched", _WITHOUT, "noise")
_DEEP_COLUMNS = ("stock", "patched", _WITHOUT, "with recompute", "Liger", "noise")


class Results(NamedTuple):
    """A case's result in each process, or the error's text."""

    with_registry: Result | str
    without_registry: Result | str


def cells(results: Results) -> dict[str, str]:
    """Every figure of a case. Each time is over that of the stock model in the same process."""
    first, second = results
    failed = isinstance(second, str)
    row = {_WITHOUT: "failed" if failed else f"{second.figures['patched'].timing.ratio:.3f}"}
    if isinstance(first, str):
        return {"patched": "failed"} | row
    for name, figures in first.figures.items():
        row[name] = f"{figures.timing.ratio:.3f}"
        if figures.peak_bytes:
            row["peak memory" + f", {name}" * (name != "patched")] = f"{figures.peak_memory:.3f}"
            row["stock's peak, GiB"] = f"{figures.peak_bytes[0] / 2**30:.2f}"
    return row | {
        "stock, ms": f"{1e3 * first.figures['patched'].timing.stock:.3f}",
        "noise": f"{max(figures.timing.noise for figures in first.figures.values()):.3f}",
        "MLPs fused": str(first.fused),
    }


def _deep_rows(rows: Mapping[Case, dict[str, str]]) -> dict[str, dict[str, str]]:
    deep = {}
    for case, row in rows.items():
        deep[case.name] = row | ({"stock": f"{row['stock, ms']} ms"} if "stock, ms" in row else {})
        if case == DEEP_LLAMA[0] and "peak memory" in row:
            peaks = {name: row[f"peak memory, {name}"] for name in case.extra_contenders}
            stock = row["stock's peak, GiB"] + " GiB"
            deep[f"{case}, peak memory"] = {"stock": stock, "patched": row["peak memory"], **peaks}
    return deep


def tables(results: Mapping[Case, Results]) -> list[str]:
    def rows(cases: Sequence[Case]) -> dict[Case, dict[str, str]]:
        return {case: cells(results[case]) for case in cases if case in results}

    layouts = {
        "Workloads": (rows(WORKLOADS), ("stock, ms", *_RATIOS, "peak memory", "MLPs fused")),
        "Small steps": (rows(HOST_BOUND), ("stock, ms", *_RATIOS)),
        "A Llama with 16 layers": (_deep_rows(rows(DEEP_LLAMA)), _DEEP_COLUMNS),
    }
    blocks = []
    for title, (chosen, columns) in layouts.items():
        if chosen:
            blocks += [f"### {title}", table("over stock", chosen, columns=columns)]
    for case, outcomes in results.items():
        errors = dict.fromkeys(text.splitlines()[0] for text in outcomes if isinstance(text, str))
        blocks += [f"**{case} failed:** {error}" for error in errors]
    return blocks
