"""The MLPs that are measured, and each contender's way to compute them."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa

Step = Callable[[], Any]


class Shape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SHAPES = (Shape(8192, 4096, 14336), Shape(16384, 2048, 8192), Shape(32768, 1024, 3072))
# Each as (tile rows, tile columns, ping-pong, cluster rows, cluster columns): all that QuACK's own
# tuner tries for a gated activation on Hopper.
QUACK_CONFIGURATIONS = [
    (*tile, *cluster)
    for tile, cluster in itertools.product(
        [(128, n, True) for n in (128, 160, 192)]
        + [(192, 128, True), (128, 224, False), (128, 256, False)]
        + [(256, n, False) for n in (128, 160, 192)],
        [(2, 1), (1, 2)],
    )
]
QUACK_PING_PONG = (128, 192, True, 2, 1)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def random_weight(rows: int, columns: int) -> Tensor:
    return random(rows, columns).mul_(columns**-0.5)


def quack_options(configuration: tuple[Any, ...]) -> dict[str, Any]:
    from quack.gemm_config import GemmConfig

    names = ("tile_m", "tile_n", "pingpong", "cluster_m", "cluster_n")
    config = GemmConfig(**dict(zip(names, configuration)), is_dynamic_persistent=False)
    return {"activation": "swiglu", "config": config, "tuned": False, "dynamic_scheduler": False}


def quack_linear_act(x: Tensor, packed: Tensor, configuration: tuple[Any, ...]) -> Step:
    from quack.gemm_interface import gemm_act

    options = quack_options(configuration)
    return functools.partial(gemm_act, x, packed.T, store_preact=False, **options)


def _swiglu_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _gelu_mlp(x: Tensor, w_in: Tensor, w_out: Tensor, b_in: Tensor, b_out: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, w_in, b_in)), w_out, b_out)


def _liger_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return F.linear(LigerSiLUMulFunction.apply(F.linear(x, gate), F.linear(x, up)), down)


def training_step(function: Callable[..., Tensor], tensors: list[Tensor], grad: Tensor) -> Step:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]

    def step() -> Any:
        return torch.autograd.grad(function(*leaves), leaves, grad)

    return step


@dataclass(frozen=True)
class Network:
    """SwiGLU with separate gate and up weights, or exact GELU with biases."""

    label: str
    shape: Shape
    gated: bool = True

    def training_steps(self) -> dict[str, Step]:
        """A forward and backward for each contender, with gradients for every tensor."""
        tokens, hidden, intermediate = self.shape
        x, grad = random(tokens, hidden), random(tokens, hidden)
        w_in = random_weight(intermediate * (1 + self.gated), hidden)
        w_out = random_weight(hidden, intermediate)
        if self.gated:
            tensors = [x, *(half.clone() for half in w_in.chunk(2)), w_out]
        else:
            tensors = [x, w_in, w_out, random(intermediate), random(hidden)]
        eager = _swiglu_mlp if self.gated else _gelu_mlp
        torch.compiler.reset()
        functions = {
            "fused_act": self._ours,
            "recompute": functools.partial(self._ours, recompute=True),
            "torch.compile": torch.compile(eager, fullgraph=True, dynamic=False),
            "eager": eager,
        } | ({"Liger": _liger_mlp} if self.gated else {})
        steps = {name: training_step(f, tensors, grad) for name, f in functions.items()}
        steps["bare"] = _bare_products(x, w_in, w_out, grad)
        return steps | (_quack_steps(x, w_in, w_out, grad) if self.shape in SHAPES else {})

    def _ours(self, x: Tensor, *parameters: Tensor, recompute: bool = False) -> Tensor:
        if self.gated:
            gate, up, down = parameters
            return fa.mlp(x, (gate, up), down, activation="swiglu", recompute=recompute)
        return fa.mlp(x, *parameters, activation="gelu", recompute=recompute)


def _bare_products(x: Tensor, w_in: Tensor, w_out: Tensor, grad: Tensor) -> Step:
    """The six products of a step, with gate and up in one weight, and nothing between them."""
    value, gradient = random(len(x), w_out.shape[1]), random(len(x), len(w_in))
    return lambda: [
        *(x @ w_in.T, value @ w_out.T),
        *(grad @ w_out, grad.T @ value, gradient @ w_in, gradient.T @ x),
    ]


def _quack_steps(x: Tensor, w_in: Tensor, w_out: Tensor, grad: Tensor) -> dict[str, Step]:
    from quack.gemm_interface import gemm_act, gemm_dact
    from quack.mlp import mlp_func

    options = quack_options(QUACK_PING_PONG)

    def with_cublas() -> Any:
        kept, value = gemm_act(x, w_in.T, **options)
        output = value @ w_out.T
        gradient, value = gemm_dact(grad, w_out, kept, **options)
        return output, grad.T @ value, gradient @ w_in, gradient.T @ x

    untuned = functools.partial(mlp_func, activation="swiglu", tuned=False)
    return {"QuACK": training_step(untuned, [x, w_in, w_out], grad), "QuACK + cuBLAS": with_cublas}


NETWORKS = (
    *map(Network, ("Llama 3 8B", "Llama 3.2 1B", "Qwen3 0.6B"), SHAPES),
    Network("Llama 2 7B", Shape(4096, 4096, 11008)),
    Network("Qwen2.5 7B", Shape(4096, 3584, 18944)),
    Network("Llama 3 70B", Shape(2048, 8192, 28672)),
    Network("SmolLM2 135M", Shape(16384, 576, 1536)),
    Network("BERT base (GELU)", Shape(16384, 768, 3072), gated=False),
)
