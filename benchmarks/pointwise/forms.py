"""An activation with a bias and row scales, with FP8 output, and with a learnable parameter."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fused_act as fa
from benchmarks.common.timing import Step
from benchmarks.common.workloads import Function, Workload, randn


class Form(Workload):
    def contenders(self) -> dict[str, Function]:
        return self.with_compile()


class Routed(Form):
    """With a bias and float32 row scales, which both get gradients."""

    @property
    def label(self) -> str:
        return f"{super().label} with a bias and row scales"

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        (x,) = super().input_shapes
        return [x, x[1:], x[:1]]

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        return randn(*shape).float() if position == 2 else randn(*shape)

    def ours(self) -> Function:
        op = super().ours()
        return lambda x, bias, scales: op(x, bias=bias, row_scale=scales)

    def eager(self) -> Function:
        plain = super().eager()
        return lambda x, bias, scales: (plain(x + bias) * scales[:, None]).to(x.dtype)


@dataclass(frozen=True)
class Quantized(Form):
    group_size: int = 128

    @property
    def label(self) -> str:
        return f"{super().label} to FP8 in groups of {self.group_size}"

    @property
    def tensors_moved(self) -> dict[str, float]:
        """It writes one byte for each element, and a float32 scale for each group."""
        return {"forward": self.inputs + (1 + 4 / self.group_size) / 2}

    @property
    def buffer_sets(self) -> int:
        """Every input is several times the L2 cache, so none needs to rotate."""
        return 1

    def ours(self) -> Function:
        return functools.partial(fa.act_quant, activation=self.op, group_size=self.group_size)

    def eager(self) -> Any:
        plain, group_size = super().eager(), self.group_size

        def unfused(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            groups = plain(*(x.float() for x in inputs)).unflatten(-1, (-1, group_size))
            scale = groups.abs().amax(-1).clamp(min=1e-10) / 448
            q = (groups / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2)
            return q, scale

        return unfused

    def steps(self, contenders: dict[str, Function]) -> dict[tuple[str, str], Step]:
        inputs = [randn(*shape) for shape in self.input_shapes]
        steps = {("forward", name): functools.partial(f, *inputs) for name, f in contenders.items()}
        add = functools.partial(torch.add, randn(*self.shape), randn(*self.shape))
        return steps | {("limit", "add"): add}


def snake(x: Tensor, *, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


_SNAKE = fa.define(snake)


class Snake(Form):
    """An op from fa.define, with a parameter for each column."""

    @property
    def inputs(self) -> int:
        return 1

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [self.shape, self.shape[1:]]

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        return randn(*shape).mul_(0.2).exp_() if position == 1 else randn(*shape)

    def ours(self) -> Function:
        return lambda x, alpha: _SNAKE(x, alpha=alpha)

    def eager(self) -> Function:
        return lambda x, alpha: snake(x, alpha=alpha)
