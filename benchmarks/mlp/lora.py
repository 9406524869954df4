"""An MLP's training step with LoRA, over the four bare cuBLAS GEMMs of its frozen base."""

import functools
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.common.page import table
from benchmarks.common.timing import Step, each, gpu_times, precompile, select
from benchmarks.mlp.lora_rows import ROWS, Row, Workload
from benchmarks.mlp.training import MLP_SHAPES, Shape

_IMPORTS = ("peft", "transformers.models.llama.modeling_llama", "cutlass.cute", "tvm_ffi")


class Cell(NamedTuple):
    row: Row
    shape: Shape

    def __str__(self) -> str:
        return f"{self.row}: {self.shape}"


class Result(NamedTuple):
    bare_microseconds: float
    over_bare: dict[str, float]
    saved: dict[str, float]


def _compile(cell: Cell) -> None:
    workload = Workload(cell.shape, "cuda")
    workload.step(cell.row, workload.model(cell.row))


def measure(rows: Sequence[Row], shape: Shape, turns: int, device: str = "cuda") -> Result:
    torch.compiler.reset()
    workload = Workload(shape, device)
    models = {row: workload.model(row) for row in rows}
    steps: dict[Any, Step] = {r: functools.partial(workload.step, r, m) for r, m in models.items()}
    times = gpu_times([steps | {"bare": workload.bare()}], turns)
    return Result(
        times["bare"],
        {str(row): times[row] / times["bare"] for row in rows},
        {str(row): workload.saved(row, model) for row, model in models.items()},
    )


def tabulate(results: Mapping[Shape, Result]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for shape, (bare, ratios, saved) in results.items():
        rows.setdefault("cuBLAS alone, µs", {})[str(shape)] = f"{bare:.0f}"
        for name, ratio in ratios.items():
            rows.setdefault(name, {"saved": f"{saved[name]:.2f}"})[str(shape)] = f"{ratio:.3f}"
    return table("tokens, hidden, intermediate", rows, columns=[*map(str, results), "saved"])


def section(options: Namespace) -> list[str]:
    cells = select([Cell(row, shape) for shape in MLP_SHAPES for row in ROWS], options.only)
    kernels = [cell for cell in cells if cell.row.patched or cell.row.compiled]
    kernels.sort(key=lambda cell: not cell.row.compiled)  # the slowest start first
    precompile([functools.partial(_compile, cell) for cell in kernels], options.jobs, _IMPORTS)
    results = each(
        lambda shape: measure([c.row for c in cells if c.shape == shape], shape, options.turns),
        dict.fromkeys(cell.shape for cell in cells),
    )
    return [
        "Forward and backward, over the four frozen GEMMs. The last column counts the tensors of "
        "tokens × intermediate that the first shape saves.",
        tabulate(results),
    ]
