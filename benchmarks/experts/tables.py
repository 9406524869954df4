"""The tables of the part `experts`. A figure that failed leaves its cell blank."""

from collections.abc import Callable, Mapping

from benchmarks.common.page import table
from benchmarks.experts import rows
from benchmarks.experts.rows import LIMIT, OURS, Row, Run

Cells = dict[str, str]
Figures = Mapping[str, float]


def _best_of(peer: str, figures: Figures) -> dict[str, float]:
    """Replaces a peer's forms with the least of their figures."""
    forms = [value for name, value in figures.items() if name.startswith(peer)]
    others = {name: value for name, value in figures.items() if not name.startswith(peer)}
    return others | ({peer: min(forms)} if forms else {})


def _over(base: str, times: Figures) -> Cells:
    if base not in times:
        return {}
    ratios = {name: f"{time / times[base]:.3f}" for name, time in times.items() if name != base}
    return {f"{base}, µs": f"{times[base]:.{int(times[base] < 100)}f}"} | ratios


def _ratio(first: str, second: str, figures: Figures) -> Cells:
    if not (figures.get(first) and figures.get(second)):
        return {}
    return {f"{first} over {second}": f"{figures[first] / figures[second]:.3f}"}


def _amounts(figures: Figures) -> Cells:
    return {name: f"{value:.0f}" for name, value in figures.items()}


def _training_time(figures: Figures) -> Cells:
    times = _best_of("SonicMoE", figures)
    return _over(LIMIT, times) | _ratio(OURS, "SonicMoE", times)


def _training_memory(figures: Figures) -> Cells:
    return _amounts(_best_of("SonicMoE", figures))


def _form_time(figures: Figures) -> Cells:
    times = {"plain SwiGLU" if name == OURS else name: time for name, time in figures.items()}
    return _over(LIMIT, times) | _ratio(rows.REAL_FORM, "plain SwiGLU", times)


def _graph_time(figures: Figures) -> Cells:
    return _over(rows.FLOOR, _best_of("transformers", figures))


def _eager_time(figures: Figures) -> Cells:
    times = _best_of("transformers", figures)
    return _amounts(times) | _ratio(OURS, "transformers", times)


def _model_memory(figures: Figures) -> Cells:
    return _amounts(figures) | _ratio("patched", "stock", figures)


# For each kind of row: a title, and its tables' quantities, corners and cells.
_LAYOUTS: dict[str, tuple[str, list[tuple[str, str, Callable[[Figures], Cells]]]]] = {
    "training": (
        "Training, over dense batched GEMMs of the same FLOPs",
        [
            (rows.FORWARD, "forward, without gradients", _training_time),
            (rows.BOTH, "forward and backward", _training_time),
            (rows.SAVED, "MiB saved, besides the inputs", _training_memory),
            (rows.PEAK, "MiB at the peak, besides inputs and results", _training_memory),
        ],
    ),
    "form": (
        "gpt-oss's form: clamped, interleaved, transposed and biased",
        [(quantity, quantity, _form_time) for quantity in (rows.FORWARD, rows.BOTH)],
    ),
    "decode": (
        "Decode at Qwen3-30B-A3B's shape",
        [
            (rows.IN_A_GRAPH, "in a CUDA graph, over reading the experts touched", _graph_time),
            (rows.EAGER, "an eager call's wall time, µs", _eager_time),
        ],
    ),
    "model": (
        "A patched model",
        [
            (rows.STEP, "a training step, over stock", lambda times: _over("stock", times)),
            (rows.PEAK, "MiB at the peak, besides the weights", _model_memory),
        ],
    ),
}


def tables(runs: Mapping[Row, Run]) -> list[str]:
    blocks = []
    for kind, (title, layouts) in _LAYOUTS.items():
        chosen = {row: run for row, run in runs.items() if row.table == kind}
        if not chosen:
            continue
        blocks.append(f"### {title}")
        if kind == "training":
            shapes = "; ".join(f"{row.name}: {row.shape}" for row in chosen)
            blocks.append(f"Tokens, hidden, intermediate, experts and top-k are {shapes}.")
        for quantity, corner, cells in layouts:
            lines = {row.name: cells(run.figures.get(quantity, {})) for row, run in chosen.items()}
            blocks += [table(corner, lines)] if any(lines.values()) else []
    for row, run in runs.items():
        blocks += [f"**{row}, {name} failed:** {error}" for name, error in run.failures.items()]
        blocks += [f"**{row} failed:** {run.interruption}"] if run.interruption else []
    return blocks
