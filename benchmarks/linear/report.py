"""Turns a run's measurements into the docs' tables."""

import statistics
from collections.abc import Sequence

from benchmarks.report import Results, preamble, table

_PEERS = ("QuACK", "QuACK + cuBLAS", "Liger", "torch.compile", "eager")


def _over_bare(title: str, rows: Results, names: Sequence[str]) -> str:
    def cells(times: dict[str, float]) -> list[str]:
        ratios = [f"{times[name] / times['bare']:.3f}" if name in times else "" for name in names]
        return [f"{times['bare']:.{int(times['bare'] < 100)}f}", *ratios]

    body = [[label, *cells(times)] for label, times in rows.items()]
    return table([title, "cuBLAS alone, µs", *names], body)


def _sweep(sweep: Results) -> str:
    def cell(ratios: list[float]) -> str:
        return f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})"

    kinds = ("pair", "packed", "backward")
    rows = [
        [tokens, *(cell([size[kind] for size in sizes.values()]) for kind in kinds)]
        for tokens, sizes in sweep.items()
    ]
    return table(["tokens", "gate and up", "packed weight", "backward"], rows)


def markdown(results: Results) -> str:
    sizes = "tokens, hidden, intermediate"
    elementwise = results["elementwise"]
    layouts = list(next(iter(elementwise.values())))
    limits = [
        [shape, *(" / ".join(f"{r:.3f}" for r in ratios[layout]) for layout in layouts)]
        for shape, ratios in elementwise.items()
    ]
    call = results["call"]
    sections = [
        "# Measurements of the linear ops",
        preamble(results["machine"], "#linear-ops"),
        "## MLP forward and backward, over its six bare products",
        _over_bare(sizes, results["training"], ("fused_act", *_PEERS, "recompute")),
        "## SwiGLU `linear_act`, over its bare product",
        _over_bare(sizes, results["linear_act"], ("fused_act", "QuACK", "cuBLAS + fa.swiglu")),
        "## The same at decode sizes",
        _over_bare(sizes, results["decode"], ("fused_act", "eager")),
        f"A one-token call of `GatedMLP(1024, 3072)` takes the host {call['fused_act']:.0f} µs, "
        f"and eager {call['eager']:.0f} µs.",
        '## `"auto"` over cuBLAS with the elementwise kernel',
        "The geometric mean over ten models' sizes, and the worst of them.",
        _sweep(results["sweep"]),
        "## CuTe's elementwise SwiGLU, over the bandwidth limit",
        table(["forward / backward", *layouts], limits),
    ]
    return "\n\n".join(sections) + "\n"
