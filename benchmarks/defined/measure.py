"""The activations, written as their authors would, and their timing."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.linear import workloads as linear
from benchmarks.workloads import SHAPES, Function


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
class Defined(Case):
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
        values = timing.random_fill(shape, position)
        return values.mul_(0.2).exp_() if position >= self.inputs else values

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
CASES = (
    # A vocoder's late and early stages, as (batch, channels, samples).
    *(_snake(16, 96, 65536), _snake(64, 768, 2048), _snake(16, 96, 65536, precision="fast")),
    Defined("snake", SHAPES[0], learnable=(("alpha", SHAPES[0][1:]),)),
    *(Defined("xielu", shape, learnable=_SCALARS) for shape in SHAPES[::2]),
    *(Defined("capped_glu", shape) for shape in SHAPES[::2]),
)


def _mlp_steps(shape: linear.Shape) -> dict[tuple[str, str], timing.Step]:
    tokens, hidden, intermediate = shape
    x, grad = linear.random(tokens, hidden), linear.random(tokens, hidden)
    weights = [linear.random_weight(intermediate, hidden) for _ in range(2)]
    tensors = [x, *weights, linear.random_weight(hidden, intermediate)]

    def mlp(activation: object, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return fa.mlp(x, (gate, up), down, activation=activation)

    steps = {}
    for name, activation in (("capped GLU", _OPS["capped_glu"]), ("SwiGLU", fa.swiglu)):
        function = functools.partial(mlp, activation)
        steps["forward", name] = functools.partial(function, *tensors)
        steps["forward + backward", name] = linear.training_step(function, tensors, grad)
    return steps


def compile_mlp(shape: linear.Shape) -> None:
    for step in _mlp_steps(shape).values():
        step()


def measure_mlp(shape: linear.Shape) -> dict[str, dict[str, float]]:
    timers = {key: timing.graph_timer([step]) for key, step in _mlp_steps(shape).items()}
    results: dict[str, dict[str, float]] = {}
    for (direction, name), time in timing.medians(timers, 15).items():
        results.setdefault(direction, {})[name] = time
    return results
