"""Workloads that are timed beside torch.compile alone, each on inputs of its own making."""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from benchmarks import timing
from benchmarks.report import Results, shape_name
from benchmarks.workloads import Function, Workload


class Case(Workload):
    def contenders(self) -> dict[str, Function]:
        return {"fused_act": self.ours(), "torch.compile": self.compiled()}

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        return timing.random_fill(shape, position)

    def precompile(self) -> None:
        timing.precompile(self, fill=self.fill)

    def measure(self) -> dict[str, dict[str, float]]:
        return timing.time_kernels(self, self.contenders(), self.fill)


def measure_each(cases: Sequence[Case]) -> Results:
    rows = {}
    for case in tqdm(cases, "timing"):
        for direction, times in case.measure().items():
            rows[f"{case.label}, {shape_name(case.shape)}, {direction}"] = times
        torch.cuda.empty_cache()
    return rows
