"""Trains a small Llama from scratch in bfloat16 and with its MLPs in FP8, and plots the losses.

    python -m benchmarks.models.fp8_loss

The text is the source of Python's standard library, by the Python Software Foundation, as bytes.
"""

import argparse
import math
import multiprocessing
import random
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

import fused_act as fa
from benchmarks.common.page import DOCS, table

BATCH, LENGTH, RATE, WARM_UP = 16, 512, 6e-4, 0.1
CONFIG = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
CONFIG |= {"num_attention_heads": 12, "vocab_size": 256, "use_cache": False}
_POINTS, _HELD_OUT_BATCHES = 10, 16


class Run(NamedTuple):
    seed: int  # of the weights and of the order of the text
    fp8: bool | fa.FP8Recipe = False


RUNS = {
    "bf16": Run(0),
    "bf16, another seed": Run(1),
    "fp8=True": Run(0, True),
    "saved=True": Run(0, fa.FP8Recipe(saved=True)),
}


def windows() -> tuple[Tensor, Tensor]:
    """For training, and from every twentieth file, for the held-out loss."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in root.rglob("*.py") if "-packages" not in str(path))
    random.Random(0).shuffle(files)

    def cut(paths: list[Path]) -> Tensor:
        text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, paths))), dtype=torch.uint8)
        return text.unfold(0, LENGTH, LENGTH)

    return cut([path for i, path in enumerate(files) if i % 20]), cut(files[::20])


def train(run: Run, steps: int, device: str = "cuda") -> dict[int, float]:
    """The held-out loss after so many steps, in bfloat16 for every run."""
    torch.manual_seed(run.seed)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, int(WARM_UP * steps), steps)
    text, held_out = (each.to(device) for each in windows())
    epochs = math.ceil(steps * BATCH / len(text))
    order = torch.cat([torch.randperm(len(text)) for _ in range(epochs)]).to(device)
    stride = max(len(held_out) // (_HELD_OUT_BATCHES * BATCH), 1)
    held_out, losses = held_out[::stride][: _HELD_OUT_BATCHES * BATCH].split(BATCH), {}
    fa.patch(model, fp8=run.fp8)

    def loss_of(tokens: Tensor, backend: str) -> Tensor:
        with torch.autocast(device, torch.bfloat16), fa.backend(backend):
            return model(tokens.long(), labels=tokens.long()).loss

    # A backend that is named runs FP8 at any size, and Triton's never does.
    forced, plain = ("cute", "triton") if device == "cuda" else ("torch", "auto")
    for step, rows in enumerate(order.split(BATCH)[:steps], 1):
        loss_of(text[rows], forced).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if not step % max(steps // _POINTS, 1):
            with torch.no_grad():
                losses[step] = float(torch.stack([loss_of(t, plain) for t in held_out]).mean())
            print(run, step, f"{losses[step]:.4f}", flush=True)
    return losses


def plot(losses: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for name, curve in losses.items():
        left.plot(curve.keys(), curve.values(), label=name)
        right.plot(curve.keys(), [100 * (curve[i] / losses["bf16"][i] - 1) for i in curve])
    left.set(xlabel="step", ylabel="held-out loss, nats a byte")
    right.set(xlabel="step", ylabel="over bf16's, %")
    left.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path, default=DOCS / "fp8_loss.svg")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(len(RUNS)) as pool:
        curves = pool.starmap(train, [(run, options.steps) for run in RUNS.values()])
    finals = {name: [*curve.values()][-1] for name, curve in zip(RUNS, curves)}
    cells = {
        name: {"held-out loss": f"{loss:.4f}", "over bf16's": f"{loss / finals['bf16'] - 1:+.2%}"}
        for name, loss in finals.items()
    }
    print(f"{torch.cuda.get_device_name()}, {windows()[0].numel()} bytes of text")
    print(table("MLPs", cells))
    plot(dict(zip(RUNS, curves)), options.plot)


if __name__ == "__main__":
    main()
