"""MLPs and experts in FP8, served or trained, as speed-ups over the same call in bfloat16."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from benchmarks.common.meters import busy_times
from benchmarks.common.page import shape_name, table
from benchmarks.common.timing import Step, copies_for_cold_l2, each, gpu_times, precompile, select

BLOCKS = {"block": (128, 128), "row": (1, None)}
SHAPES = (8192, 4096, 14336), (16384, 2048, 8192), (32768, 1024, 3072)
QWEN3, DEEPSEEK = (2048, 768, 128), (7168, 2048, 32)
TOP_K, RANK = 8, 16
_MOST_IN_A_GRAPH = 1024  # tokens


class Row(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # tokens, hidden, intermediate and any experts
    scales: str = "block"

    def __str__(self) -> str:
        return f"{self.kind}, {shape_name(self.shape)}, {self.scales} scales"


ROWS = [
    *(Row("inference", shape, scales) for scales in BLOCKS for shape in SHAPES),
    *(Row("LoRA step", shape) for shape in SHAPES),
    *(Row("experts", (tokens, *QWEN3)) for tokens in (8, 64, 16384)),
    Row("experts", (8192, *DEEPSEEK)),
    *(Row("decode", (n, *shape[1:])) for shape in SHAPES[:2] for n in (1, 16, 64, 128, 256, 1024)),
]


def _with_cublas(x: Tensor, weights: Sequence[fa.QuantizedWeight], quantize: Callable) -> Step:
    """``quantize`` takes a matrix, whether to apply SwiGLU to it first, and the group's size."""
    kinds, group = F.ScalingType, weights[0].block[1]
    recipes = (kinds.BlockWise1x128, kinds.BlockWise128x128) if group else (kinds.RowWise,) * 2

    def project(matrix: Tensor, gated: bool, weight: fa.QuantizedWeight) -> Tensor:
        q, scale = quantize(matrix, gated, group)
        scales = scale, recipes[0], weight.scale.T, recipes[1]
        return F.scaled_mm(q, weight.data.T, *scales, use_fast_accum=not group)

    return lambda: project(project(x, False, weights[0]), True, weights[1])


def _act_quant(x: Tensor, gated: bool, group: int | None) -> tuple[Tensor, Tensor]:
    activation = "swiglu" if gated else None
    return fa.act_quant(x, activation=activation, group_size=group, column_major_scales=bool(group))


@torch.compile(dynamic=False)
def _compiled(x: Tensor, gated: bool, group: int | None) -> tuple[Tensor, Tensor]:
    gate, up = x.float().chunk(2, -1)
    value = F.silu(gate) * up if gated else x.float()
    groups = value.unflatten(-1, (-1, group or value.shape[-1]))
    scale = groups.abs().amax(-1).clamp(min=1e-10) / 448
    q = (groups / scale[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    return q, scale.T.contiguous().T if group else scale


def steps_of(row: Row, device: str = "cuda") -> dict[str, Step]:
    """Each gives y, or for a LoRA step x's gradient. The bfloat16 weights are the FP8 ones'."""
    (tokens, hidden, width, *stack), draw = row.shape, functools.partial(torch.randn, device=device)
    shapes = (2 * width, hidden), (hidden, width)
    weights = [draw(*stack, n, k, dtype=torch.bfloat16) / math.sqrt(k) for n, k in shapes]
    fp8 = [fa.QuantizedWeight.quantize(weight, BLOCKS[row.scales]) for weight in weights]
    weights, x = (
        [weight.dequantize(torch.bfloat16) for weight in fp8],
        draw(tokens, hidden).bfloat16(),
    )
    call = functools.partial(fa.mlp, x, activation="swiglu")
    if stack:
        scale, ids = draw(tokens, *stack).softmax(-1).topk(TOP_K)
        call = functools.partial(fa.moe, x, ids, scale, activation="swiglu")
    elif row.kind == "LoRA step":
        terms = [fa.LoRA(draw(RANK, k) / math.sqrt(k), draw(n, RANK) / 100) for n, k in shapes]
        leaves = [t.requires_grad_() for t in (x, *terms[0][:2], *terms[1][:2])]
        forward = functools.partial(call, lora_in=terms[0], lora_out=terms[1])

        def call(*own: Tensor) -> Tensor:
            return torch.autograd.grad(forward(*own), leaves, x.detach())[0]

    steps = {"bf16": functools.partial(call, *weights), "fused_act": functools.partial(call, *fp8)}
    if row.kind == "inference" and device == "cuda":
        steps["cuBLAS + act_quant"] = _with_cublas(x, fp8, _act_quant)
        steps["cuBLAS + torch.compile"] = _with_cublas(x, fp8, _compiled)
    return steps


def errors_of(steps: dict[str, Step]) -> dict[str, float]:
    exact, *others = (step().float() for step in steps.values())
    return {name: float((y - exact).norm() / exact.norm()) for name, y in zip([*steps][1:], others)}


def measure(row: Row, turns: int) -> dict[str, str]:
    torch.compiler.reset()
    errors = errors_of(steps := steps_of(row))
    assert max(errors.values()) < 0.1, errors
    if row.shape[0] > _MOST_IN_A_GRAPH:
        times = busy_times(steps, "cuda", turns)
    else:
        copies = copies_for_cold_l2(3 * math.prod(row.shape[1:]))
        times = gpu_times([steps, *(steps_of(row) for _ in range(copies - 1))], turns)
    cells = {"bf16, µs": f"{times['bf16']:.1f}", "error": f"{errors['fused_act']:.3f}"}
    return cells | {name: f"{times['bf16'] / times[name]:.2f}" for name in errors}


def _warm_up(row: Row) -> None:
    torch.compiler.reset()
    errors_of(steps_of(row))


def section(options: Namespace) -> list[str]:
    rows = select(ROWS, options.only)
    precompile([functools.partial(_warm_up, row) for row in rows], options.jobs, gib_each=10)
    cells = each(functools.partial(measure, turns=options.turns), rows)
    return [
        "Speed-ups over fused_act with bfloat16 weights. A shape is tokens × hidden × "
        f"intermediate, and any experts, of which a token takes {TOP_K}. The error is fused_act's, "
        "against that call.",
        table("SwiGLU", cells),
    ]
