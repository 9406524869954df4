"""A whole Llama: stock, with Liger's SwiGLU, and patched."""

import copy
import functools
import time
import types
from argparse import Namespace
from collections.abc import Callable
from unittest import mock

import torch
import transformers
from torch import nn

import fused_act as fa
from benchmarks.page import table
from benchmarks.timing import Step, Timer, Times, host_timer, medians
from fused_act.backends import registry
from fused_act.ops.gemm import dispatch

_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
_IN_PYTHON = "without the registry"


def _llama(sizes: dict[str, int], device: str) -> nn.Module:
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=32000, **heads, **sizes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _contenders(liger_forward: Callable[..., torch.Tensor]) -> dict[str, nn.Module]:
    """They share their weights. A second stock model shows the noise."""
    stock = _llama(_SIZES, "cuda")
    names = ("fused_act", _IN_PYTHON, "with recompute", "Liger", "stock again")
    models = {name: copy.deepcopy(stock, {id(p): p for p in stock.parameters()}) for name in names}
    fa.patch(models["fused_act"])
    fa.patch(models[_IN_PYTHON])
    fa.patch(models["with recompute"], recompute=True)
    for layer in models["Liger"].model.layers:
        layer.mlp.forward = types.MethodType(liger_forward, layer.mlp)
    return models | {"stock": stock}


def _step(model: nn.Module, tokens: torch.Tensor) -> None:
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    model.zero_grad()


def _peak(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - weights) / 2**30


def _in_python(timer: Timer) -> Timer:
    """The guard and the plan are all that the registry does for an MLP with fused GEMMs."""
    guard = mock.patch.object(dispatch, "fingerprint", dispatch.fingerprint_in_python)
    return guard(
        mock.patch.object(registry, "load", mock.Mock(return_value=registry.Status(None)))(timer)
    )


def _milliseconds(steps: dict[str, Step], turns: int) -> Times:
    timers = {name: host_timer(step, calls=1) for name, step in steps.items()}
    timers[_IN_PYTHON] = _in_python(timers[_IN_PYTHON])
    return {name: time / 1e3 for name, time in medians(timers, turns).items()}


def section(options: Namespace) -> list[str]:
    from liger_kernel.transformers.swiglu import LigerSwiGLUMLP

    large, start = _llama(_LLAMA_70B, "meta"), time.perf_counter()
    fa.patch(large)
    seconds = time.perf_counter() - start

    models = _contenders(LigerSwiGLUMLP.forward)
    tokens = torch.randint(32000, (4, 2048), device="cuda")
    steps = {name: functools.partial(_step, model, tokens) for name, model in models.items()}
    rows = {"step on 4 × 2048 tokens, ms": _milliseconds(steps, 11)}
    rows["peak above the weights, GiB"] = {name: _peak(step) for name, step in steps.items()}
    with torch.no_grad():
        steps = {name: functools.partial(m.eval(), tokens[:1, :1]) for name, m in models.items()}
        rows["one-token forward, ms"] = _milliseconds(steps, 201)
    cells = {
        label: {name: f"{value:.2f} ({value / row['stock']:.3f})" for name, value in row.items()}
        for label, row in rows.items()
    }
    return [
        table("(and over stock)", cells),
        f"A process's first `fa.patch`, of a Llama with 80 layers, takes {seconds:.1f} s.",
    ]
