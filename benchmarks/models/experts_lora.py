"""An expert block's training step with PEFT's float32 adapters on both of its frozen stacks."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import peft
import torch
from torch import Tensor, bfloat16, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssMLP

from benchmarks.common.meters import side_by_side
from benchmarks.common.page import table
from benchmarks.common.timing import each, select
from benchmarks.models.contenders import copies
from benchmarks.models.steps import Scale, qwen3_expert_block


class Row(NamedTuple):
    name: str
    make: Callable[[int, int], nn.Module]
    sizes: tuple[int, int]
    tokens: int

    def __str__(self) -> str:
        return f"{self.name}, {self.tokens} tokens"


def _gpt_oss(hidden: int, intermediate: int) -> nn.Module:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_local_experts": 32}
    block = GptOssMLP(GptOssConfig(**sizes, experts_implementation="grouped_mm"))
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    return block


_BLOCKS = (
    ("Qwen3-30B-A3B", lambda *sizes: qwen3_expert_block(*sizes)[1], (2048, 768)),
    ("gpt-oss-20b", _gpt_oss, (2880, 2880)),
)
ROWS = tuple(Row(*block, tokens) for block in _BLOCKS for tokens in (2048, 16384))


def _step(block: nn.Module, leaves: list[Tensor], grad: Tensor) -> list[Tensor]:
    y = block(leaves[0])
    y = y[0] if isinstance(y, tuple) else y  # gpt-oss also returns the router's scores
    return [y.detach(), *torch.autograd.grad(y, leaves, grad)]


def measure(row: Row, turns: int, scale: Scale = Scale.FULL, device: str = "cuda") -> str:
    tokens, hidden, intermediate = scale.pick((row.tokens, *row.sizes), (16, 32, 16))
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    # By default B starts at zero, and with it A's gradient.
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    with torch.device(device):
        block = row.make(hidden, intermediate).bfloat16().requires_grad_(False)
        frozen = copies(block, ["patched"])["patched"]
        peft.get_peft_model(block, config)
        x, grad = (torch.randn(1, tokens, hidden, dtype=bfloat16) for _ in range(2))
    x.requires_grad_()
    factors = [p for p in block.parameters() if p.requires_grad]
    steps = {"frozen, patched": functools.partial(_step, frozen, [x], grad)}
    for name, model in copies(block, ["stock", "patched"]).items():
        steps[f"PEFT, {name}"] = functools.partial(_step, model, [x, *factors], grad)
    rows = side_by_side(steps, "PEFT, stock", device, turns, scale.pick(5, 1))
    ours, gradients = rows["PEFT, patched"], sum(p.nbytes for p in factors) / 2**20
    ours["less the factors' gradients"] = f"{float(ours['peak, MiB']) - gradients:.0f}"
    return table(str(row), rows)


def section(options: Namespace) -> list[str]:
    return [
        "Each block has its router, and its adapters have rank 16. Times are wall times of a "
        f"forward and backward, the medians of {options.turns} turns. The error is the largest "
        "among the result and the gradients, relative to PEFT's.",
        *each(lambda row: measure(row, options.turns), select(ROWS, options.only)).values(),
    ]
