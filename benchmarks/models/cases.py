"""The rows of the parts `models` and `host`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import float32

from benchmarks.models import steps
from benchmarks.models.steps import Scale, Setup


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[Scale], Setup]
    turns: int = 0  # 0 leaves these two to fa.compare
    calls: int = 1  # in a turn. One short step alone would mostly time the host's waking up.
    compiled: bool = False
    new_token_counts: bool = False  # which run out, and so limit the turns
    extra_contenders: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name


_autocast_llama = partial(steps.llama_training, dtype=float32)
WORKLOADS = (
    Case("Llama, bf16", steps.llama_training),
    Case("Llama, float32 under autocast", _autocast_llama),
    Case(
        "Llama, float32 under autocast, checkpointing",
        partial(_autocast_llama, checkpointing=True),
    ),
    Case("Llama, selective checkpointing", steps.llama_selective_checkpointing),
    Case("Llama, LoRA under autocast", steps.llama_lora),
    Case("generation, bf16", steps.llama_generation),
    Case("generation, float32 under autocast", partial(steps.llama_generation, dtype=float32)),
    Case("one MLP called 16 times, float32 under autocast", steps.repeated_mlp_training),
    Case("16 MLPs with new token counts", steps.expert_loop_training, 13, new_token_counts=True),
    Case("BERT-base, training", steps.bert_training),
    Case("ViT-B, float32 under autocast", steps.vit_training),
    Case("Whisper-small", steps.whisper_training),
    Case("DiT-XL", steps.dit_training),
    Case("GPT-2", steps.gpt2_training),
    Case("two compiled relu² blocks under autocast", steps.squared_relu_training, compiled=True),
)

_deep = partial(Case, extra_contenders=("with recompute", "Liger"))
DEEP_LLAMA = (
    _deep("16 layers, training", partial(steps.llama_training, layers=16)),
    _deep("16 layers, one-token forward", partial(steps.llama_one_token, layers=16)),
)


_PLAIN = {"SwiGLU MLP": {"make": steps.gated_mlp}, "biased GELU MLP": {"make": steps.gelu_mlp}}
_LORA = {
    "SwiGLU MLP with LoRA": {"make": steps.gated_mlp, "adapt": steps.add_lora},
    "SwiGLU MLP with LoRA over opaque bases": {
        "make": steps.gated_mlp,
        "adapt": partial(steps.add_lora, opaque_bases=True),
    },
}
_EXPERTS = {"Qwen3-30B's expert block": {"make": steps.qwen3_expert_block}}


def _host_bound(
    kinds: Mapping[str, Mapping[str, Any]],
    tokens: int,
    around: range,
    hidden: int,
    intermediate: int,
) -> list[Case]:
    # A long run soon meets each of our buckets of 32 counts. Here, untimed steps do.
    warm = [count for count in around if not count % 32]
    others = tuple(count for count in around if count % 32)
    cases = []
    for kind, options in kinds.items():
        name = f"{kind}, {hidden} → {intermediate}"
        build = partial(steps.single_mlp_training, sizes=(hidden, intermediate), **options)
        cases += [
            Case(f"{name}, {tokens} tokens", partial(build, tokens=(tokens,)), 31, calls=20),
            Case(
                f"{name}, a new count from {others[0]} to {others[-1]}",
                partial(build, tokens=others, warm_tokens=warm),
                turns=11,
                calls=3,
                new_token_counts=True,
            ),
        ]
    return cases


HOST_BOUND = (
    Case("BERT-base, inference on 128 tokens", steps.bert_inference, 301),
    Case("SwiGLU MLP with LoRA, 576 → 1536, one token's forward", steps.lora_one_token, 31, 20),
    *_host_bound(_PLAIN, 64, range(17, 257), 256, 512),
    *_host_bound(_PLAIN, 512, range(384, 641), 2048, 768),
    *_host_bound(_PLAIN, 1024, range(896, 1153), 768, 3072),  # large enough for the fused GEMM
    *_host_bound(_LORA, 256, range(64, 385), 576, 1536),
    *_host_bound(_EXPERTS, 256, range(160, 353), 2048, 768),
    *_host_bound(_EXPERTS, 1024, range(928, 1121), 2048, 768),
)
CASES = (*WORKLOADS, *DEEP_LLAMA, *HOST_BOUND)
