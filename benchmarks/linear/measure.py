"""The measurements. Times are in microseconds."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

import fused_act as fa
from benchmarks import timing
from benchmarks.linear import workloads
from benchmarks.linear.workloads import Network, Shape, Step, random, random_weight
from benchmarks.workloads import Workload
from fused_act.backends.problems import LAYOUTS

Times = dict[Any, float]

DECODE_TOKENS = (1, 16, 64)
# As (hidden, intermediate). The choice of kernel was not fitted to the last four.
SWEPT_SIZES = (
    *((4096, 14336), (2048, 8192), (1024, 3072), (8192, 28672), (3584, 18944), (7168, 2048)),
    *((5120, 13824), (1536, 8960), (896, 4864), (2048, 1408)),
)
SWEPT_TOKENS = (1, 16, 48, 64, 128, 200, 256, 512, 1000, 2048, 4096)


def compile_network(network: Network) -> None:
    for step in network.training_steps().values():
        step()
    torch.cuda.empty_cache()


def compile_quack(configuration: tuple[Any, ...]) -> None:
    workloads.quack_linear_act(random(512, 512), random(512, 512), configuration)()


def _race(steps: dict[Any, list[Step]], turns: int) -> Times:
    timers = {name: timing.graph_timer(rotation) for name, rotation in steps.items()}
    return timing.medians(timers, turns)


def _cold_weights(shape: Shape) -> list[torch.Tensor]:
    """Enough packed weights that a pass over them is several times any L2 cache."""
    count = math.ceil(160e6 / (4 * shape.hidden * shape.intermediate))
    return [random_weight(2 * shape.intermediate, shape.hidden) for _ in range(count)]


def _ours(x: torch.Tensor, weight: Any) -> Step:
    return functools.partial(fa.linear_act, x, weight, activation="swiglu")


def linear_act(shape: Shape) -> Times:
    x = random(shape.tokens, shape.hidden)
    packed = random_weight(2 * shape.intermediate, shape.hidden)
    pair = [half.clone() for half in packed.chunk(2)]
    quack = {c: [workloads.quack_linear_act(x, packed, c)] for c in workloads.QUACK_CONFIGURATIONS}
    # The winner runs again, since the least of many noisy times is too low.
    for survivors, turns in ((4, 3), (1, 11)):
        times = _race(quack, turns)
        quack = {c: quack[c] for c in sorted(times, key=times.__getitem__)[:survivors]}
    steps = {
        "fused_act": [_ours(x, pair)],
        "QuACK": quack.popitem()[1],
        "cuBLAS + fa.swiglu": [lambda: fa.swiglu(x @ packed.T)],
        "bare": [lambda: x @ packed.T],
    }
    return _race(steps, 41)


def training(network: Network) -> Times:
    steps = {name: [step] for name, step in network.training_steps().items()}
    return _race(steps, 15)


def decode(shape: Shape) -> Times:
    x = random(shape.tokens, shape.hidden)

    def steps(packed: torch.Tensor) -> dict[str, Step]:
        gate, up = packed.chunk(2)
        return {
            "fused_act": _ours(x, (gate, up)),
            "eager": lambda: F.silu(x @ gate.T) * (x @ up.T),
            "bare": lambda: x @ packed.T,
        }

    return _race(_by_name([steps(weight) for weight in _cold_weights(shape)]), 41)


def auto_over_unfused(shape: Shape) -> Times:
    """For each fused product, "auto"'s time over that of cuBLAS and the elementwise kernel."""
    x = random(shape.tokens, shape.hidden)
    kept = [random(shape.tokens, shape.intermediate) for _ in range(2)]
    ops = torch.ops.fused_act

    def steps(packed: torch.Tensor) -> dict[Any, Step]:
        gate, up = packed.chunk(2)
        w_out = gate.view(shape.hidden, shape.intermediate)
        return {
            ("pair", True): _ours(x, (gate, up)),
            ("pair", False): lambda: fa.swiglu(x @ gate.T, x @ up.T),
            ("packed", True): _ours(x, packed),
            ("packed", False): lambda: fa.swiglu(x @ packed.T),
            ("backward", True): lambda: ops._mlp_backward(
                x, w_out, *kept, activation="swiglu", return_value=True
            ),
            ("backward", False): lambda: ops._swiglu_backward(x @ w_out, *kept, return_value=True),
        }

    times = _race(_by_name([steps(weight) for weight in _cold_weights(shape)]), 9)
    return {kind: times[kind, True] / times[kind, False] for kind, _ in times}


def _by_name(rotation: list[dict[Any, Step]]) -> dict[Any, list[Step]]:
    return {name: [steps[name] for steps in rotation] for name in rotation[0]}


def cute_elementwise(shape: tuple[int, int]) -> dict[str, list[float]]:
    """SwiGLU's time over the bandwidth limit, forward and backward, for each layout."""
    ratios = {}
    for layout in (None, *LAYOUTS):
        workload = Workload("swiglu", shape, layout, (("backend", "cute"),))
        times = timing.time_kernels(workload, {"cute": workload.ours()})
        ratios[layout or "split"] = [each["cute"] / each["limit"] for each in times.values()]
    return ratios


def one_token_call() -> Times:
    """Wall time of a layer that is too small to occupy the GPU."""
    layer, x = fa.nn.GatedMLP(1024, 3072, device="cuda", dtype=torch.bfloat16), random(1, 1, 1024)
    steps = {
        "fused_act": lambda: layer(x),
        "eager": lambda: layer.down_proj(F.silu(layer.gate_proj(x)) * layer.up_proj(x)),
    }
    with torch.no_grad():
        return timing.medians({name: timing.host_timer(s) for name, s in steps.items()}, 21)
