"""The fused forward GEMM, the decode kernel, the choice between kernels, and CuTe's SwiGLU."""

import functools
import math
import statistics
from argparse import Namespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from benchmarks.common.page import shape_name, table
from benchmarks.common.timing import Step, Times, each, gpu_times, host_times, precompile
from benchmarks.common.workloads import LAYOUTS, SHAPES, Workload, randn
from benchmarks.mlp.training import (
    MLP_SHAPES,
    QuackConfig,
    Shape,
    over_bare,
    quack_options,
    random_weight,
)
from fused_act.ops.mlp.passes import BACKWARD

_DECODE_TOKENS = (1, 16, 64)
# As (hidden, intermediate). The choice of kernel was not fitted to the last four.
_SWEPT_SIZES = (
    *((4096, 14336), (2048, 8192), (1024, 3072), (8192, 28672), (3584, 18944), (7168, 2048)),
    *((5120, 13824), (1536, 8960), (896, 4864), (2048, 1408)),
)
_SWEPT_TOKENS = (1, 16, 48, 64, 128, 200, 256, 512, 1000, 2048, 4096)
# These are all that QuACK's own tuner tries for a gated activation on Hopper.
_QUACK_TILES = [(128, n, True) for n in (128, 160, 192)] + [(192, 128, True)]
_QUACK_TILES += [(128, n, False) for n in (224, 256)] + [(256, n, False) for n in (128, 160, 192)]
_QUACK_CONFIGS = [(*tile, *cluster) for tile in _QUACK_TILES for cluster in ((2, 1), (1, 2))]


def _ours(x: Tensor, weight: Any) -> Step:
    return functools.partial(fa.linear_act, x, weight, activation="swiglu")


def _quack(x: Tensor, packed: Tensor, config: QuackConfig) -> Step:
    from quack.gemm_interface import gemm_act

    return functools.partial(gemm_act, x, packed.T, store_preact=False, **quack_options(config))


def _compile_quack(config: QuackConfig) -> None:
    _quack(randn(512, 512), randn(512, 512), config)()


def _cold_weights(shape: Shape) -> list[Tensor]:
    """Enough packed weights that a pass over them is several times any L2 cache."""
    count = math.ceil(160e6 / (4 * shape.hidden * shape.intermediate))
    return [random_weight(2 * shape.intermediate, shape.hidden) for _ in range(count)]


def _forward(shape: Shape) -> Times:
    x = randn(shape.tokens, shape.hidden)
    packed = random_weight(2 * shape.intermediate, shape.hidden)
    pair = [half.clone() for half in packed.chunk(2)]
    quack = {config: _quack(x, packed, config) for config in _QUACK_CONFIGS}
    # The winner runs again, since the least of many noisy times is too low.
    for survivors, turns in ((4, 3), (1, 11)):
        times = gpu_times([quack], turns)
        quack = {c: quack[c] for c in sorted(times, key=times.__getitem__)[:survivors]}
    steps = {
        "fused_act": _ours(x, pair),
        "QuACK": quack.popitem()[1],
        "cuBLAS + fa.swiglu": lambda: fa.swiglu(x @ packed.T),
        "bare": lambda: x @ packed.T,
    }
    return gpu_times([steps], 41)


def _decode(shape: Shape) -> Times:
    x = randn(shape.tokens, shape.hidden)

    def steps(packed: Tensor) -> dict[str, Step]:
        gate, up = packed.chunk(2)
        return {
            "fused_act": _ours(x, (gate, up)),
            "eager": lambda: F.silu(x @ gate.T) * (x @ up.T),
            "bare": lambda: x @ packed.T,
        }

    # One pass takes about 0.1 ms, so a delay of 10 µs between two graphs would add a tenth to it.
    return gpu_times(8 * [steps(weight) for weight in _cold_weights(shape)], 41)


def _auto_over_unfused(shape: Shape) -> dict[str, float]:
    """For each fused GEMM, "auto"'s time over that of cuBLAS and the elementwise kernel."""
    x = randn(shape.tokens, shape.hidden)
    saved = [randn(shape.tokens, shape.intermediate) for _ in range(2)]
    ops = torch.ops.fused_act
    wanted = {"activation": "swiglu", "backend": "auto", "wanted": "grad_pre,value"}

    def steps(packed: Tensor) -> dict[Any, Step]:
        gate, up = packed.chunk(2)
        w_out = gate.view(shape.hidden, shape.intermediate)
        given = {"grad_y": x, "w_out": w_out, "pre_in": saved[0], "pre_up": saved[1]}
        return {
            ("gate and up", True): _ours(x, (gate, up)),
            ("gate and up", False): lambda: fa.swiglu(x @ gate.T, x @ up.T),
            ("packed weight", True): _ours(x, packed),
            ("packed weight", False): lambda: fa.swiglu(x @ packed.T),
            ("backward", True): lambda: BACKWARD.invoke(given, wanted),
            ("backward", False): lambda: ops._swiglu_backward(x @ w_out, *saved, return_value=True),
        }

    times = gpu_times([steps(weight) for weight in _cold_weights(shape)], 9)
    return {kind: times[kind, True] / times[kind, False] for kind, _ in times}


def _sweep(tokens: int) -> dict[str, list[float]]:
    ratios = list(each(_auto_over_unfused, [Shape(tokens, *s) for s in _SWEPT_SIZES]).values())
    return {kind: [size[kind] for size in ratios] for kind in ratios[0]}


def _cute_over_limit(shape: tuple[int, int]) -> dict[str, str]:
    cells = {}
    for layout in LAYOUTS:
        workload = Workload("swiglu", shape, layout, (("backend", "cute"),))
        times = workload.measure({"cute": workload.ours()}).values()
        cells[layout or "split"] = " / ".join(f"{t['cute'] / t['limit']:.3f}" for t in times)
    return cells


@torch.no_grad()
def _one_token_call() -> Times:
    layer, x = fa.nn.GatedMLP(1024, 3072, device="cuda", dtype=torch.bfloat16), randn(1, 1, 1024)
    steps = {
        "fused_act": lambda: layer(x),
        "eager": lambda: layer.down_proj(F.silu(layer.gate_proj(x)) * layer.up_proj(x)),
    }
    return host_times(steps, 21)


def section(options: Namespace) -> list[str]:
    precompile([functools.partial(_compile_quack, c) for c in _QUACK_CONFIGS], options.jobs)
    forward = each(_forward, MLP_SHAPES)
    decode = each(_decode, [s._replace(tokens=m) for s in MLP_SHAPES for m in _DECODE_TOKENS])
    cute = each(_cute_over_limit, SHAPES)
    sweep = {tokens: _sweep(tokens) for tokens in _SWEPT_TOKENS}
    call = _one_token_call()
    return [
        "### SwiGLU `linear_act`, over its bare GEMM",
        over_bare(forward),
        "### The same at decode sizes",
        over_bare(decode),
        f"A one-token call of `GatedMLP(1024, 3072)` takes the host {call['fused_act']:.0f} µs, "
        f"and eager {call['eager']:.0f} µs.",
        '### `"auto"` over cuBLAS with the elementwise kernel',
        "Each cell has the geometric mean over ten models' sizes, and the worst of them.",
        table("tokens", sweep, lambda r: f"{statistics.geometric_mean(r):.2f} ({max(r):.2f})"),
        "### CuTe's elementwise SwiGLU, over the bandwidth limit",
        table("forward / backward", {shape_name(shape): row for shape, row in cute.items()}),
    ]
