"""Every form of MLP, beside the stock module that it replaces. A new form adds a line to FORMS.

Each module is called with x alone. The forms share their sizes and most of their activations,
since a GPU compiles kernels for each.
"""

import copy
import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

import fused_act as fa
from tests.mlp.modules import (
    GELU,
    HIDDEN,
    LEADING,
    WIDTH,
    Bert,
    Dense,
    GptOss,
    Identity,
    Learnable,
    Llama,
    Mixture,
    SwiGLU,
    Tanh,
    in_fp8,
)
from tests.support.environment import HAS_GPU


def with_peft(way="weights", dropout=0.0):
    from tests.patching.peft_blocks import adapted, block_of, lora, on  # which takes seconds

    names, patterns = ["gate_proj", "up_proj", "down_proj"], {"up_proj": 1, "down_proj": 5}
    config = lora(names, lora_dropout=dropout, rank_pattern=patterns, alpha_pattern={"up_proj": 2})
    return block_of(adapted(on(way, Llama()), config))


# Each of these makes ours from a copy of the stock module.


def by_function(module, **options):
    module.options = options
    return module


def by_layer(module, **options):
    if isinstance(module, Llama):
        layer = fa.nn.GatedMLP(HIDDEN, WIDTH, bias=True, **options)
    else:
        layer = fa.nn.MLP(HIDDEN, WIDTH, "relu", **options)
    layer.load_state_dict(module.state_dict())
    return layer


def by_patch(module, **options):
    assert fa.patch(module, **options).patched == [""]
    return module


@dataclasses.dataclass(frozen=True)
class Form:
    """`having` finds it by its tags. Those that do not explain themselves:

    typical      stands for its family where a test is slow
    adapted      its experts have LoRA
    fp8          its weights are frozen in FP8
    recipe       has fp8=True, which at these sizes changes its graph and no number
    first_only   has no last projection
    opaque       its first base layers must be called
    checkpoints  it recomputes through a checkpoint, whose limits it shares
    """

    tags: str
    stock: Callable
    fuse: Callable = by_function

    def has(self, tag):
        return tag in self.tags.split()


FORMS = {
    "pair": Form("dense typical", Dense),
    "packed": Form("dense unbiased", lambda: Dense(layout="gate_up", bias=False)),
    "ungated": Form("dense", lambda: Dense(GELU)),
    "saves_output": Form("dense", lambda: Dense(Tanh)),
    "learnable": Form("dense learnable", lambda: Dense(Learnable)),
    "linear_act": Form("dense first_only", lambda: Dense(last=False)),
    "linear_act_saves_output": Form("dense first_only", lambda: Dense(Tanh, last=False)),
    "recompute": Form("dense recompute", lambda: Dense(GptOss, "interleaved")),
    "gated_layer": Form("dense", Llama, by_layer),
    "layer": Form("dense", Bert, by_layer),
    "patched_gated": Form("dense", Llama, by_patch),
    "patched": Form("dense", Bert, by_patch),
    "lora": Form("lora typical", lambda: Dense(lora=True)),
    "lora_linear_act": Form("lora first_only", lambda: Dense(Tanh, last=False, lora=True)),
    "lora_recompute": Form(
        "lora learnable recompute", lambda: Dense(Learnable, "interleaved", lora=True)
    ),
    "peft": Form("lora peft", with_peft, by_patch),
    "peft_dropout": Form("lora peft dropout", lambda: with_peft(dropout=0.3), by_patch),
    "peft_recompute": Form(
        "lora peft dropout recompute checkpoints", lambda: with_peft(dropout=0.3), by_patch
    ),
    "peft_opaque": Form(
        "lora peft dropout opaque typical", lambda: with_peft("bases", 0.3), by_patch
    ),
    "peft_opaque_recompute": Form(
        "lora peft dropout opaque recompute checkpoints", lambda: with_peft("bases", 0.3), by_patch
    ),
    "moe": Form("experts unbiased typical", lambda: Mixture(layout="gate_up", bias=False)),
    "moe_pair": Form("experts learnable", lambda: Mixture(Learnable)),
    "moe_transposed": Form("experts", lambda: Mixture(GptOss, "interleaved", transposed=True)),
    "moe_recompute": Form("experts recompute", lambda: Mixture(layout="gate_up")),
    "grouped_mlp": Form("experts", lambda: Mixture(layout="gate_up", presorted=True)),
    "grouped_mlp_recompute": Form(
        "experts recompute", lambda: Mixture(GptOss, "interleaved", True, True, presorted=True)
    ),
    "moe_lora": Form(
        "experts adapted unbiased typical", lambda: Mixture(SwiGLU, "gate_up", False, lora=True)
    ),
    "moe_lora_pair": Form("experts adapted", lambda: Mixture(lora=True)),
    "grouped_mlp_lora_recompute": Form(
        "experts adapted recompute", lambda: Mixture(GptOss, "interleaved", *[True] * 4)
    ),
    "recipe": Form("dense recipe", Dense),
    "recipe_patched": Form("dense recipe", Bert, by_patch),
    "recipe_moe_lora": Form(
        "experts adapted unbiased recipe", lambda: Mixture(SwiGLU, "gate_up", False, lora=True)
    ),
    "fp8": Form("fp8", lambda: in_fp8(Dense())),
    "fp8_linear": Form(
        "fp8 lora first_only", lambda: in_fp8(Dense(Identity, last=False, lora=True))
    ),
    "fp8_lora_recompute": Form(
        "fp8 lora recompute", lambda: in_fp8(Dense(GptOss, "interleaved", lora=True))
    ),
    "fp8_moe_lora": Form(
        "fp8 experts adapted unbiased typical",
        lambda: in_fp8(Mixture(SwiGLU, "gate_up", False, True, lora=True)),
    ),
}
if not importlib.util.find_spec("peft"):
    FORMS = {name: form for name, form in FORMS.items() if not form.has("peft")}


def having(*tags, but=()):
    """The forms with any of those tags, or without tags all, except those with any of `but`."""
    return [
        name
        for name, form in FORMS.items()
        if (not tags or any(map(form.has, tags))) and not any(map(form.has, but))
    ]


def over(names):
    return pytest.mark.parametrize("twins", [n for n in names if n in FORMS], indirect=True)


def over_in_16_bits(names=FORMS):
    """A GPU would compile for seconds for each form, so it takes the typical ones."""
    return over(name for name in names if not HAS_GPU or FORMS[name].has("typical"))


class Twins(NamedTuple):
    form: Form
    stock: nn.Module
    ours: nn.Module

    def to(self, *where):
        return Twins(self.form, self.stock.to(*where), self.ours.to(*where))

    def input(self, *leading):
        like = next(self.stock.parameters())
        return torch.randn(*leading or LEADING, HIDDEN, device=like.device).to(like.dtype)


@functools.cache
def _originals(name):
    form = FORMS[name]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        stock = form.stock()
        options = {"recompute": True} if form.has("recompute") else {}
        options |= {"fp8": True} if form.has("recipe") else {}
        return stock, form.fuse(copy.deepcopy(stock), **options)


def make_twins(name, device="cpu"):
    """In float32, and with the same weights under the same names."""
    return Twins(FORMS[name], *map(copy.deepcopy, _originals(name))).to(device)


def weights_of(module):
    """The projections' weights, biases and factors."""
    named = module.named_parameters()
    return {name: p for name, p in named if not name.startswith(("act.", "router."))}


def adapted_layers(module):
    return [layer for layer in module.modules() if hasattr(layer, "lora_A")]
