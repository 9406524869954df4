"""An MLP's training step, over the six bare cuBLAS GEMMs that it needs."""

import functools
import math
from argparse import Namespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from benchmarks.common.page import Rows, best_forms, over, table
from benchmarks.common.quack_tiles import DENSE_TILES, Tile
from benchmarks.common.timing import Step, each, gpu_times, precompile, select
from benchmarks.common.workloads import randn, training_step


class Shape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


class Network(NamedTuple):
    """SwiGLU with separate gate and up weights, or exact GELU with biases."""

    name: str
    shape: Shape
    gated: bool = True

    def __str__(self) -> str:
        return f"{self.name}: {self.shape}"


MLP_SHAPES = (Shape(8192, 4096, 14336), Shape(16384, 2048, 8192), Shape(32768, 1024, 3072))
NETWORKS = (
    *map(Network, ("Llama 3 8B", "Llama 3.2 1B", "Qwen3 0.6B"), MLP_SHAPES),
    Network("Llama 3 70B", Shape(2048, 8192, 28672)),
    Network("BERT base (GELU)", Shape(16384, 768, 3072), gated=False),
)
_QUACK = {f"QuACK + cuBLAS, {tile}": tile for tile in DENSE_TILES}


def random_weight(n: int, k: int) -> Tensor:
    return randn(n, k).mul_(k**-0.5)


def _fused_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, **options: Any) -> Tensor:
    return fa.mlp(x, (gate, up), down, **options)


def _swiglu_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _gelu_mlp(x: Tensor, w_in: Tensor, w_out: Tensor, b_in: Tensor, b_out: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, w_in, b_in)), w_out, b_out)


def _liger_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return F.linear(LigerSiLUMulFunction.apply(F.linear(x, gate), F.linear(x, up)), down)


def _quack_with_cublas(
    x: Tensor, w_in: Tensor, w_out: Tensor, grad: Tensor, tile: Tile
) -> tuple[Tensor, ...]:
    """Its two fused kernels, and cuBLAS for the rest, which is faster than its own MLP."""
    from quack.gemm_interface import gemm_act, gemm_dact

    saved, value = gemm_act(x, w_in.T, **tile.options())
    output = value @ w_out.T
    gradient, value = gemm_dact(grad, w_out, saved, **tile.options())
    return output, grad.T @ value, gradient @ w_in, gradient.T @ x


def _contenders(network: Network) -> list[str]:
    peers = [*_QUACK, "Liger"] if network.gated else []
    return ["fused_act", *peers, "torch.compile", "eager", "recompute", "bare"]


def _steps(network: Network) -> dict[str, Step]:
    """A forward and backward for each contender. Nothing is compiled until a step runs."""
    tokens, hidden, intermediate = network.shape
    x, grad = randn(tokens, hidden), randn(tokens, hidden)
    w_in = random_weight(intermediate * (1 + network.gated), hidden)
    w_out = random_weight(hidden, intermediate)
    if network.gated:
        tensors = [x, *(half.clone() for half in w_in.chunk(2)), w_out]
        ours, eager = functools.partial(_fused_mlp, activation="swiglu"), _swiglu_mlp
    else:
        tensors = [x, w_in, w_out, randn(intermediate), randn(hidden)]
        ours, eager = functools.partial(fa.mlp, activation="gelu"), _gelu_mlp
    torch.compiler.reset()
    functions = {
        "fused_act": ours,
        "Liger": _liger_mlp,
        "torch.compile": torch.compile(eager, fullgraph=True, dynamic=False),
        "eager": eager,
        "recompute": functools.partial(ours, recompute=True),
    }
    steps = {name: training_step(function, tensors, grad) for name, function in functions.items()}
    for name, tile in _QUACK.items():
        steps[name] = functools.partial(_quack_with_cublas, x, w_in, w_out, grad, tile)
    # The six GEMMs have gate and up in one weight, and nothing between them.
    value, gradient = randn(tokens, intermediate), randn(tokens, len(w_in))
    steps["bare"] = lambda: [
        *(x @ w_in.T, value @ w_out.T),
        *(grad @ w_out, grad.T @ value, gradient @ w_in, gradient.T @ x),
    ]
    return {name: steps[name] for name in _contenders(network)}


def _compile(network: Network, contender: str) -> None:
    _steps(network)[contender]()


def over_bare(results: Rows) -> str:
    """A table of the bare GEMMs' time, and of each contender's time over it."""
    rows = {name: over("bare", best_forms(row), "cuBLAS alone") for name, row in results.items()}
    return table("tokens, hidden, intermediate", rows)


def section(options: Namespace) -> list[str]:
    networks = select(NETWORKS, options.only)
    # Each contender compiles in a job of its own, and the slowest to compile start first.
    order = ("torch.compile", *_QUACK, "fused_act", "recompute", "Liger")
    pairs = [(n, name) for name in order for n in reversed(networks) if name in _contenders(n)]
    peers = ("quack.gemm_interface", "liger_kernel.ops.swiglu", "torch._inductor.compile_fx")
    precompile([functools.partial(_compile, *pair) for pair in pairs], options.jobs, peers)
    quickest_first = sorted(networks, key=lambda network: math.prod(network.shape))
    times = each(lambda network: gpu_times([_steps(network)], options.turns), quickest_first)
    return [
        "Forward and backward, over the six bare GEMMs.",
        over_bare({network: times[network] for network in networks}),
    ]
