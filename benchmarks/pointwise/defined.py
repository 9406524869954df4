"""Activations made with fa.define, beside torch.compile and inside an MLP."""

import functools
from argparse import Namespace
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from benchmarks.common.page import table, with_ratios
from benchmarks.common.timing import Step, Times, each, gpu_times, precompile
from benchmarks.common.workloads import (
    SHAPES,
    Function,
    Workload,
    by_direction,
    measure_each,
    randn,
    training_step,
)
from benchmarks.mlp.training import MLP_SHAPES, Shape, fused_mlp, random_weight


def snake(x: Tensor, *, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


def xielu(
    x: Tensor, *, alpha_p: Tensor, alpha_n: Tensor, beta: float = 0.5, eps: float = -1e-6
) -> Tensor:
    alpha_p, alpha_n = F.softplus(alpha_p), beta + F.softplus(alpha_n)
    negative = (torch.expm1(torch.clamp(x, max=eps)) - x) * alpha_n + beta * x
    return torch.where(x > 0, alpha_p * x * x + beta * x, negative)


def capped_glu(gate: Tensor, up: Tensor, *, cap: float = 30.0) -> Tensor:
    return cap * torch.tanh(gate / cap) * torch.sigmoid(gate) * up


_FUNCTIONS = {function.__name__: function for function in (snake, xielu, capped_glu)}
_OPS = {name: fa.define(function) for name, function in _FUNCTIONS.items()}


@dataclass(frozen=True)
class Defined(Workload):
    """Its tensor parameters all get gradients."""

    learnable: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @property
    def label(self) -> str:
        shapes = [f"{name} {shape}" for name, shape in self.learnable[:1]]
        return ", ".join([super().label, *shapes])

    @property
    def inputs(self) -> int:
        return 1 if self.learnable else 2

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [*super().input_shapes, *(shape for _, shape in self.learnable)]

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        return randn(*shape).mul_(0.2).exp_() if position >= self.inputs else randn(*shape)

    def _by_position(self, function: Function) -> Function:
        inputs, names = self.inputs, [name for name, _ in self.learnable]
        return lambda *tensors: function(*tensors[:inputs], **dict(zip(names, tensors[inputs:])))

    def ours(self) -> Function:
        return self._by_position(functools.partial(_OPS[self.op], **dict(self.parameters)))

    def eager(self) -> Function:
        return self._by_position(_FUNCTIONS[self.op])


def _snake(*shape: int, **options: str) -> Defined:
    return Defined("snake", shape, None, tuple(options.items()), (("alpha", (shape[1], 1)),))


_SCALARS = ("alpha_p", (1,)), ("alpha_n", (1,))
_CASES = (
    # A vocoder's late and early stages, as (batch, channels, samples).
    *(_snake(16, 96, 65536), _snake(64, 768, 2048), _snake(16, 96, 65536, precision="fast")),
    Defined("snake", SHAPES[0], learnable=(("alpha", SHAPES[0][1:]),)),
    *(Defined("xielu", shape, learnable=_SCALARS) for shape in SHAPES[::2]),
    *(Defined("capped_glu", shape) for shape in SHAPES[::2]),
)


def _mlp_steps(shape: Shape) -> dict[tuple[str, str], Step]:
    tokens, hidden, intermediate = shape
    x, grad = randn(tokens, hidden), randn(tokens, hidden)
    weights = [random_weight(intermediate, hidden) for _ in range(2)]
    tensors = [x, *weights, random_weight(hidden, intermediate)]
    steps = {}
    for name, activation in (("capped GLU", _OPS["capped_glu"]), ("SwiGLU", fa.swiglu)):
        function = functools.partial(fused_mlp, activation=activation)
        steps["forward", name] = functools.partial(function, *tensors)
        steps["forward + backward", name] = training_step(function, tensors, grad)
    return steps


def _compile_mlp(shape: Shape) -> None:
    for step in _mlp_steps(shape).values():
        step()


def _measure_mlp(shape: Shape) -> dict[str, Times]:
    results: dict[str, Times] = {}
    for (direction, name), time in gpu_times([_mlp_steps(shape)], 15).items():
        results.setdefault(direction, {})[name] = time
    return results


def section(options: Namespace) -> list[str]:
    mlps = [functools.partial(_compile_mlp, shape) for shape in MLP_SHAPES]
    precompile([*mlps, *(case.precompile for case in _CASES)], options.jobs)
    return [
        "### Alone",
        table("µs", with_ratios(measure_each(_CASES))),
        "### Inside `fa.mlp` (tokens, hidden, intermediate)",
        table("µs", with_ratios(by_direction(each(_measure_mlp, MLP_SHAPES)))),
    ]
