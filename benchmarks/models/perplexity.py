"""What FP8 MLPs cost a real model in accuracy, on the CPU: python -m benchmarks.models.perplexity

The text is the Python language reference, by the Python Software Foundation, as `help()` has it.
"""

import functools
import platform
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_act as fa
from benchmarks.common.page import table

MODEL, WINDOWS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 512
# On the CPU, "auto" leaves the activations in 16 bits, and "torch" follows the recipe.
ROWS = {
    "bf16": None,
    "128 × 128 blocks, weights only": ((128, 128), "auto"),
    "128 × 128 blocks, activations too": ((128, 128), "torch"),
    "rows, weights only": ((1, None), "auto"),
    "rows, activations too": ((1, None), "torch"),
}


def _in_fp8(mlp: nn.Module, block: tuple[int, int | None], backend: str, x: Tensor) -> Tensor:
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    gate, up, down = (fa.QuantizedWeight.quantize(layer.weight, block) for layer in layers)
    with fa.backend(backend):
        return fa.mlp(x, (gate, up), down, activation="swiglu")


@torch.no_grad()
def measure(model: nn.Module, windows: Tensor) -> dict[str, dict[str, str]]:
    totals = {name: torch.zeros(3) for name in ROWS}
    for ids in windows:
        stock = None
        for name, form in ROWS.items():
            for layer in model.model.layers:
                vars(layer.mlp).pop("forward", None)
                if form:
                    layer.mlp.forward = functools.partial(_in_fp8, layer.mlp, *form)
            ours = model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
            stock = ours if stock is None else stock
            divergence = F.kl_div(ours, stock, reduction="batchmean", log_target=True)
            same = (ours.argmax(-1) == stock.argmax(-1)).float().mean()
            totals[name] += torch.stack([F.nll_loss(ours, ids[1:]), divergence, same])
    means = {name: total / len(windows) for name, total in totals.items()}
    return {
        name: {
            "perplexity": f"{loss.exp():.2f}",
            "KL from bf16, nats": f"{divergence:.4f}",
            "same top token": f"{same:.1%}",
        }
        for name, (loss, divergence, same) in means.items()
    }


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    windows = ids[0].unfold(0, LENGTH, ids.shape[1] // WINDOWS)[:WINDOWS]
    print(
        f"{windows.numel()} tokens, Python {platform.python_version()}, torch {torch.__version__}"
    )
    print(table("MLPs", measure(model, windows)))


if __name__ == "__main__":
    main()
