"""The tables of the part `experts`. A figure that failed leaves its cell blank."""

from collections.abc import Mapping

from benchmarks.common.page import best_forms, over, table
from benchmarks.experts.rows import FLOOR, LIMIT, PEAK, TIME, Row, Run

Cells = dict[str, str]
Figures = Mapping[str, float]


def _amounts(figures: Figures) -> Cells:
    return {name: f"{value:.0f}" for name, value in figures.items()}


def _peak_memory(peaks: Figures) -> Cells:
    measured = peaks.get("stock") and "patched" in peaks
    return {"peak memory": f"{peaks['patched'] / peaks['stock']:.3f}"} if measured else {}


def tables(runs: Mapping[Row, Run]) -> list[str]:
    def figures(kind: str, quantity: str) -> dict[Row, Figures]:
        chosen = {row: run for row, run in runs.items() if row.table == kind}
        return {row: best_forms(run.figures.get(quantity, {})) for row, run in chosen.items()}

    layouts = {
        "training, over dense GEMMs: tokens, hidden, intermediate, experts, top-k": {
            f"{row.name}: {row.shape}": over(LIMIT, times)
            for row, times in figures("training", TIME).items()
        },
        "MiB at the peak, besides inputs and results": {
            row.name: _amounts(sizes) for row, sizes in figures("training", PEAK).items()
        },
        "decoding Qwen3-30B-A3B, over reading the experts": {
            row.name: over(FLOOR, times) for row, times in figures("decode", TIME).items()
        },
        "a model's training step, over stock": {
            row.name: over("stock", times) | _peak_memory(figures("model", PEAK)[row])
            for row, times in figures("model", TIME).items()
        },
    }
    blocks = [table(corner, lines) for corner, lines in layouts.items() if any(lines.values())]
    for row, run in runs.items():
        blocks += [f"**{row}, {name} failed:** {error}" for name, error in run.failures.items()]
        blocks += [f"**{row} failed:** {run.interruption}"] if run.interruption else []
    return blocks
