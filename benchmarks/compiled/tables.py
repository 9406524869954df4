"""The tables of the part `compiled`."""

import dataclasses
from collections.abc import Mapping, Sequence

from benchmarks.common.page import table
from benchmarks.common.timing import Times
from benchmarks.compiled.timing import Compiled, Job


@dataclasses.dataclass
class Row:
    """What has been measured of a job so far."""

    job: Job
    compiled: Compiled | None = None
    wall: Times = dataclasses.field(default_factory=dict)
    kernels: Times = dataclasses.field(default_factory=dict)
    first_steps: dict[str, Times] = dataclasses.field(default_factory=dict)  # cold and warm
    errors: list[str] = dataclasses.field(default_factory=list)


def _ratio(values: Mapping[str, float], name: str = "fused") -> str:
    return f"{values[name] / values['stock']:.3f}" if values.get("stock") else ""


def step_cells(row: Row) -> dict[str, str]:
    if not (row.compiled and row.wall):
        return {"stock, ms": "failed"}
    return {
        "stock, ms": f"{row.wall['stock'] / 1e3:.3f}",
        "time": _ratio(row.wall),
        "stock again": _ratio(row.wall, "stock again"),
        "kernels": _ratio(row.kernels),
        "peak memory": _ratio(row.compiled.peak_mebibytes),
        "MLPs fused": str(row.compiled.both_gemms + row.compiled.first_gemm),
        "first GEMM only": str(row.compiled.first_gemm),
    }


def compile_cells(row: Row) -> dict[str, str]:
    cells = {}
    for caches, seconds in row.first_steps.items():
        cells |= {f"stock {caches}, s": f"{seconds['stock']:.1f}", caches: _ratio(seconds)}
    return cells


def tables(rows: Sequence[Row]) -> list[str]:
    blocks = []
    for title, cells in (("A step", step_cells), ("Compile time", compile_cells)):
        if chosen := {row.job.case: figures for row in rows if (figures := cells(row))}:
            blocks += [f"### {title}", table("over plain `torch.compile`", chosen)]
    reasons = dict.fromkeys(row.compiled.why_no_registry for row in rows if row.compiled)
    blocks += [f"The registry is off: {reason.rstrip('.')}." for reason in reasons if reason]
    return blocks + [f"**{row.job.case} failed:** {error}" for row in rows for error in row.errors]
