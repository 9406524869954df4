"""The rows of the part `compiled`."""

from benchmarks.models import steps
from benchmarks.models.cases import Case

CASES = (
    Case("experts", steps.grouped_experts_training, 15, calls=6),
    Case("relu² block", steps.functional_block_training, 21, calls=20),
    Case("Llama, LoRA under autocast", steps.llama_lora, 11, calls=2),
    Case("Llama, training", steps.llama_training, 13, calls=2),
    Case("BERT-base, training on 32 × 512", steps.bert_training, 15, calls=4),
    Case("GPT-2", steps.gpt2_training, 15, calls=4),
    Case("BERT-base, inference on 1 × 128", steps.bert_inference, 41, calls=10),
)
