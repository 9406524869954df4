"""Forward and backward with ``fp8=True``, as speed-ups over the same call without it."""

import copy
import functools
import math
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_act as fa
from benchmarks.common.meters import busy_times, mebibytes
from benchmarks.common.page import shape_name, table
from benchmarks.common.timing import Step, each, precompile, select
from benchmarks.mlp.fp8 import DEEPSEEK, QWEN3, SHAPES, TOP_K

RECIPES = {"bf16": False, "fp8=True": True, "saved=True": fa.FP8Recipe(saved=True)}
TORCHAO = "tensorwise", "rowwise", "rowwise_with_gw_hp"
_Forward = Callable[[], tuple[Tensor, list[Tensor]]]  # gives y and the leaves


class Row(NamedTuple):
    shape: tuple[int, ...]  # tokens, hidden, intermediate and any experts
    is_brief: bool = False

    def __str__(self) -> str:
        return shape_name(self.shape)


ROWS = [*map(Row, SHAPES), *(Row((n, *QWEN3)) for n in (16384, 65536)), Row((8192, *DEEPSEEK))]
SMALL = [Row((n, *shape[1:]), True) for shape in SHAPES[::2] for n in (64, 512, 1024, 2048, 4096)]


class _Stock(nn.Module):
    def __init__(self, w_in: Tensor, w_out: Tensor) -> None:
        super().__init__()
        self.first, self.last = (nn.Linear(*w.shape[::-1], False, "meta") for w in (w_in, w_out))
        self.first.weight, self.last.weight = nn.Parameter(w_in), nn.Parameter(w_out)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.first(x).chunk(2, -1)
        return self.last(F.silu(gate) * up)


def _with_torchao(stock: _Stock, x: Tensor, recipe: str) -> _Forward:
    from torchao import float8

    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    block = float8.convert_to_float8_training(copy.deepcopy(stock), config=config)
    compiled = torch.compile(block, dynamic=False)
    return lambda: (compiled(x), [x, *block.parameters()])


def forwards_of(row: Row, device: str = "cuda") -> dict[str, _Forward]:
    """The first is in float32, or for experts, whose step would take too long, in bfloat16."""
    (tokens, hidden, width, *stack), bf16 = row.shape, torch.bfloat16
    shapes = (tokens, hidden), (*stack, 2 * width, hidden), (*stack, hidden, width)
    x, *weights = (torch.randn(shape, device=device, dtype=bf16) for shape in shapes)
    x, weights = (
        x.requires_grad_(),
        [w.div_(math.sqrt(w.shape[-1])).requires_grad_() for w in weights],
    )
    leaves, call = [x, *weights], functools.partial(fa.mlp, x, *weights)
    if stack:
        scale, ids = torch.randn(tokens, *stack, device=device).softmax(-1).topk(TOP_K)
        call = functools.partial(fa.moe, x, ids, scale.requires_grad_(), *weights)
        leaves.append(scale)
    forwards: dict[str, _Forward] = {
        name: lambda fp8=fp8: (call(activation="swiglu", fp8=fp8), leaves)
        for name, fp8 in [*RECIPES.items()][: 2 if row.is_brief else None]
    }
    if stack or row.is_brief:
        return {"exact": forwards["bf16"], **forwards}
    stock = _Stock(*weights)
    wide, x_wide = copy.deepcopy(stock).float(), x.detach().float().requires_grad_()
    forwards = {"exact": lambda: (wide(x_wide), [x_wide, *wide.parameters()]), **forwards}
    peers = TORCHAO if device == "cuda" else ()
    return forwards | {f"torchao {each}": _with_torchao(stock, x, each) for each in peers}


def steps_of(forwards: dict[str, _Forward]) -> dict[str, Step]:
    """Each gives the gradients, from a dy of their usual size."""
    grad = torch.randn_like(forwards["bf16"]()[0]) * 1e-4

    def step(forward: _Forward) -> tuple[Tensor, ...]:
        y, leaves = forward()
        return torch.autograd.grad(y, leaves, grad.to(y.dtype))

    return {name: functools.partial(step, forward) for name, forward in forwards.items()}


def errors_of(steps: dict[str, Step]) -> dict[str, float]:
    """The largest among each one's gradients."""
    exact = steps.pop("exact")()
    return {
        name: max(
            float((a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32))
            for a, b in zip(step(), exact)
        )
        for name, step in steps.items()
    }


def _saved(forward: _Forward) -> float:
    held, _, (y, _) = mebibytes(forward, "cuda")
    return held - y.nbytes / 2**20


def measure(row: Row, turns: int) -> dict[str, str]:
    torch.compiler.reset()
    errors = errors_of(steps := steps_of(forwards := forwards_of(row)))
    assert max(errors.values()) < 0.12, errors
    times = busy_times(steps, "cuda", turns, 10 if row.is_brief else 2)
    cells, saved = {"bf16, ms": f"{times['bf16'] / 1e3:.2f}"}, _saved(forwards["bf16"])
    for name in [*steps][1:]:
        more = f" ({errors[name]:.1%}, {_saved(forwards[name]) / saved:.2f})"
        cells[name] = f"{times['bf16'] / times[name]:.2f}{more * (not row.is_brief)}"
    return cells


def whole_model() -> dict[str, str]:
    from benchmarks.models import steps  # which needs transformers

    with torch.device("cuda"):
        setup = steps.llama_training(steps.Scale.FULL)
    result = fa.compare(setup.model, setup.forward, fp8=True)
    figures = {"time": result.time, "noise": result.noise, "peak memory": result.peak_memory}
    return {name: f"{value:.3f}" for name, value in figures.items()}


def _warm_up(row: Row, names: tuple[str, ...]) -> None:
    torch.compiler.reset()
    steps = steps_of(forwards_of(row))
    for name in steps.keys() & names:
        steps[name]()


def section(options: Namespace) -> list[str]:
    rows = select([*ROWS, *SMALL], options.only)
    jobs = [(row, tuple(RECIPES)) for row in rows]
    jobs += [(row, (f"torchao {each}",)) for row in ROWS[:3] if row in rows for each in TORCHAO]
    warm_ups = [functools.partial(_warm_up, *job) for job in jobs]
    precompile(warm_ups, options.jobs, ["benchmarks.models.steps"], gib_each=10)
    cells = each(functools.partial(measure, turns=options.turns), rows)
    large, small = (
        {r: c for r, c in cells.items() if r.is_brief == brief} for brief in (False, True)
    )
    return [
        "Speed-ups of forward + backward over fused_act in bfloat16, with every cast. A shape is "
        f"tokens × hidden × intermediate, and any experts, of which a token takes {TOP_K}. In "
        "brackets are the largest error of a gradient, against float32 or for experts bfloat16, "
        "and what is saved for the backward besides x and the weights, over bfloat16's.",
        table("SwiGLU", large),
        "Few tokens, in eager calls. A pass that would not gain stays in bfloat16.",
        table("few tokens", small),
        table("over stock", {"Llama, training with fp8=True": whole_model()}),
    ]
