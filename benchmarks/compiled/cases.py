"""The rows of the part `compiled`."""

from functools import partial

from torch import bfloat16

from benchmarks.models import steps
from benchmarks.models.cases import Case

# These also have their compile times measured.
MAIN = (
    Case("relu² block", steps.functional_block_training, 21, calls=20),
    Case("BERT-base, training on 32 × 512", steps.bert_training, 15, calls=4),
    Case("ViT-B", partial(steps.vit_training, dtype=bfloat16), 15, calls=4),
    Case("GPT-2", steps.gpt2_training, 15, calls=4),
    Case("Llama, training", steps.llama_training, 13, calls=2),
)
OTHERS = (
    Case("Llama, LoRA under autocast", steps.llama_lora, 11, calls=2),
    Case("Llama, checkpointing", partial(steps.llama_training, checkpointing=True), 9, calls=2),
    Case("BERT-base, with a mask", partial(steps.bert_training, masked=True), 15, calls=4),
    Case("DiT-XL", steps.dit_training, 15, calls=3),
    Case("Whisper-small", steps.whisper_training, 11, calls=2),
    Case("flan-t5-base", steps.t5_training, 11, calls=3),
    Case("SwiGLU with a norm", steps.normed_mlp_training, 15, calls=10),
    Case("experts", steps.grouped_experts_training, 15, calls=6),
    Case("BERT-base, inference on 1 × 128", steps.bert_inference, 41, calls=10),
    Case(
        "BERT-base, inference on 32 × 512",
        partial(steps.bert_inference, shape=(32, 512)),
        turns=15,
        calls=10,
    ),
    Case("Llama, one-token forward", partial(steps.llama_one_token, layers=4), 41, calls=10),
    Case(
        "BERT-base, training on 2 × 128", partial(steps.bert_training, shape=(2, 128)), 31, calls=4
    ),
)
CASES = (*MAIN, *OTHERS)
