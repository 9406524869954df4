"""``python -m benchmarks.model``: times a Llama, stock and patched, into a page. And `patch`."""

import copy
import functools
import time
import types
from collections.abc import Callable
from unittest import mock

import torch
import transformers
from liger_kernel.transformers.swiglu import LigerSwiGLUMLP
from torch import nn

import fused_act as fa
from benchmarks import command, timing
from benchmarks.report import Results, preamble, table
from fused_act.backends import registry
from fused_act.ops.gemm import eager

_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
_IN_PYTHON = "without the registry"


def _llama(sizes: dict[str, int], device: str) -> nn.Module:
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=32000, **heads, **sizes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _contenders() -> dict[str, nn.Module]:
    """They share their weights. A second stock model shows the noise."""
    stock = _llama(_SIZES, "cuda")
    names = ("fused_act", _IN_PYTHON, "with recompute", "Liger", "stock again")
    models = {name: copy.deepcopy(stock, {id(p): p for p in stock.parameters()}) for name in names}
    fa.patch(models["fused_act"])
    fa.patch(models[_IN_PYTHON])
    fa.patch(models["with recompute"], recompute=True)
    for layer in models["Liger"].model.layers:
        layer.mlp.forward = types.MethodType(LigerSwiGLUMLP.forward, layer.mlp)
    return models | {"stock": stock}


def _step(model: nn.Module, tokens: torch.Tensor) -> None:
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    model.zero_grad()


def _peak(step: timing.Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - weights) / 2**30


def _in_python(timer: Callable[[], float]) -> Callable[[], float]:
    """The guard and the plan are all that the registry does for an MLP with fused products."""
    guard = mock.patch.object(eager, "fingerprint", eager.fingerprint_in_python)
    return guard(
        mock.patch.object(registry, "load", mock.Mock(return_value=registry.Status(None)))(timer)
    )


def _milliseconds(steps: dict[str, timing.Step], calls: int, turns: int) -> dict[str, float]:
    timers = {name: timing.host_timer(step, calls) for name, step in steps.items()}
    timers[_IN_PYTHON] = _in_python(timers[_IN_PYTHON])
    return {name: time / 1e3 for name, time in timing.medians(timers, turns).items()}


def _measure() -> Results:
    large, start = _llama(_LLAMA_70B, "meta"), time.perf_counter()
    fa.patch(large)
    results: Results = {"patch": time.perf_counter() - start}

    models, tokens = _contenders(), torch.randint(32000, (4, 2048), device="cuda")
    steps = {name: functools.partial(_step, model, tokens) for name, model in models.items()}
    rows = {"step on 4 × 2048 tokens, ms": _milliseconds(steps, 1, 11)}
    rows["peak above the weights, GiB"] = {name: _peak(step) for name, step in steps.items()}
    with torch.no_grad():
        steps = {name: functools.partial(m.eval(), tokens[:1, :1]) for name, m in models.items()}
        rows["one-token forward, ms"] = _milliseconds(steps, 1, 201)
    return results | {"rows": rows, "machine": command.machine("transformers", "liger-kernel")}


def _markdown(results: Results) -> str:
    rows = results["rows"]
    cells = [
        [label, *(f"{value:.2f} ({value / row['stock']:.3f})" for value in row.values())]
        for label, row in rows.items()
    ]
    sections = [
        "# Measurements of a whole model",
        preamble(results["machine"], "#a-whole-model"),
        table(["(and over stock)", *next(iter(rows.values()))], cells),
        f"A process's first `fa.patch`, of a Llama with 80 layers, takes {results['patch']:.1f} s.",
    ]
    return "\n\n".join(sections) + "\n"


def main() -> None:
    arguments = command.parser("python -m benchmarks.model", __doc__).parse_args()
    command.write(
        arguments, "measurements-model.md", _markdown(command.run(arguments, [], _measure))
    )


if __name__ == "__main__":
    main()
