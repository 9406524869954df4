"""The CPU's tables, with a column for each dtype and number of threads."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.common.page import Rows, shape_name, table
from benchmarks.cpu import rows as cpu_rows
from benchmarks.cpu.rows import Figures, Row

Results = Mapping[Row, Figures]
# For each row and column, the ratios that share a cell.
_Ratios = dict[str, dict[str, list[float]]]

_OVER_EAGER = ("fused_act", "eager")
_EXTREMES = [(name, "ordinary") for name in ("huge", "tail", "near tail")]


def _ratios(results: Results, rows: Sequence[Row], *pairs: tuple[str, str]) -> _Ratios:
    return {
        str(row): {
            column: [times[a] / times[b] for times in kinds.values() for a, b in pairs]
            for column, kinds in results[row].items()
        }
        for row in rows
        if row in results
    }


def _summary(ratios: _Ratios, reduce: Callable[[Iterable[float]], float]) -> dict[str, list[float]]:
    rows = list(ratios.values())
    return {c: list(map(reduce, zip(*(row[c] for row in rows)))) for c in rows[0]}


def _cell(ratios: list[float]) -> str:
    return " / ".join(f"{ratio:.2f}" for ratio in ratios)


def tables(results: Results, without_registry: Results, first_calls: Rows) -> list[str]:
    gated = [*cpu_rows.GATED, *cpu_rows.FORMS, cpu_rows.FRESH_PAGES]
    if one_input := _ratios(results, cpu_rows.ONE_INPUT, _OVER_EAGER):
        one_input |= {
            "**geometric mean**": _summary(one_input, statistics.geometric_mean),
            "**worst**": _summary(one_input, max),
        }
    calls = _ratios(results, cpu_rows.CALLS, _OVER_EAGER)
    for label, row in _ratios(without_registry, cpu_rows.CALLS, _OVER_EAGER).items():
        calls[label] = {column: calls[label][column] + row[column] for column in row}
    ratios = {
        "gated, over eager": _ratios(results, gated, _OVER_EAGER),
        "gated, over torch.compile": _ratios(
            results, cpu_rows.GATED, ("fused_act", "torch.compile")
        ),
        "one input, over eager": one_input,
        "over eager: with the registry / without it": calls,
        "over ordinary inputs: huge / tail / near tail": _ratios(
            results, cpu_rows.EXTREMES, *_EXTREMES
        ),
        "over stock: patched / stock again": _ratios(
            results, cpu_rows.MODELS, ("patched", "stock"), ("stock again", "stock")
        ),
    }
    return [
        f"Ops run at {shape_name(cpu_rows.LARGE)}, and one token is "
        f"{shape_name(cpu_rows.ONE_TOKEN)}. Unless its table says otherwise, a cell is the "
        "forward / the forward and backward.",
        *(table(corner, rows, _cell) for corner, rows in ratios.items() if rows),
        *([table("a first call, seconds", first_calls, "{:.2f}".format)] if first_calls else []),
    ]
