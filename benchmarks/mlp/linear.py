"""SwiGLU's `fa.linear_act` without gradients, over its bare GEMM, from decoding to a prefill."""

import functools
from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from benchmarks.common.quack_tiles import DENSE_TILES, Tile
from benchmarks.common.timing import (
    Step,
    Times,
    copies_for_cold_l2,
    each,
    gpu_times,
    precompile,
    select,
)
from benchmarks.common.workloads import randn
from benchmarks.mlp.training import MLP_SHAPES, Shape, over_bare, random_weight

SHAPES = (
    *MLP_SHAPES,
    *(shape._replace(tokens=n) for shape in MLP_SHAPES[:2] for n in (1, 16, 64, 256)),
)


def _packed(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = F.linear(x, weight).chunk(2, -1)
    return F.silu(gate) * up


_compiled = torch.compile(_packed, fullgraph=True, dynamic=False)


def _quack(x: Tensor, interleaved: Tensor, tile: Tile) -> Tensor:
    from quack.gemm_interface import gemm_act

    return gemm_act(x, interleaved.T, store_preact=False, **tile.options())[1]


def steps_of(shape: Shape) -> dict[str, Step]:
    """Ours and eager take a Llama's two weights. The others get the one that suits them."""
    x = randn(shape.tokens, shape.hidden)
    gate, up = (random_weight(shape.intermediate, shape.hidden) for _ in range(2))
    packed, interleaved = torch.cat([gate, up]), torch.stack([gate, up], 1).flatten(0, 1)
    return {
        "fused_act": lambda: fa.linear_act(x, (gate, up), activation="swiglu"),
        **{f"QuACK, {t}": functools.partial(_quack, x, interleaved, t) for t in DENSE_TILES},
        "torch.compile": lambda: _compiled(x, packed),
        "eager": lambda: F.silu(F.linear(x, gate)) * F.linear(x, up),
        "bare": lambda: F.linear(x, packed),
    }


def _check(shape: Shape) -> None:
    torch.compiler.reset()
    results = {name: step() for name, step in steps_of(shape).items() if name != "bare"}
    for name, y in results.items():
        if not torch.dist(y, results["eager"]) < 0.02 * y.norm():
            raise ValueError(f"{name} is wrong at {shape}")


def _measure(shape: Shape, turns: int) -> Times:
    torch.compiler.reset()
    copies = copies_for_cold_l2(4 * shape.hidden * shape.intermediate)
    return gpu_times([steps_of(shape) for _ in range(copies if shape.tokens < 1024 else 1)], turns)


def section(options: Namespace) -> list[str]:
    shapes = select(SHAPES, options.only)
    imports = ("quack.gemm_interface", "torch._inductor.compile_fx")
    precompile([functools.partial(_check, shape) for shape in shapes], options.jobs, imports)
    times = each(functools.partial(_measure, turns=options.turns), shapes)
    return ["SwiGLU's `fa.linear_act` without gradients, over the bare GEMM.", over_bare(times)]
