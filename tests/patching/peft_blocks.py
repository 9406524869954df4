"""Blocks with PEFT's adapters, and how a patched one is compared with its stock twin."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from fused_act.nn import lora_block
from fused_act.ops.mlp import entry
from tests.patching.blocks import HIDDEN, Block, llama

peft = pytest.importorskip("peft", reason="needs peft")

ALL = ("gate", "up", "down")
# Each call of the ops: the way that it takes, and which of the three places have an adapter.
WEIGHTS, BASES = ("weights", "111"), ("bases", "111")
each_dropout = pytest.mark.parametrize("p", [0.0, 0.3])
each_way = pytest.mark.parametrize("way", ["weights", "bases"])


class Opaque(nn.Linear):
    """Like a quantised layer, its weight is not the matrix that it applies."""

    def forward(self, x):
        return F.linear(x, self.weight.flip(0), self.bias)


def on(way, block):
    """Over bases, the first layers are opaque. The last is plain, so its dropout is fused too."""
    for name, layer in block.named_children():
        if way == "bases" and name in ("gate", "up", "packed", "gate_proj", "up_proj", "fc1"):
            layer.__class__ = Opaque
    return block


def lora(targets=ALL, **options):
    """Its terms are as large as the bases' results, and each projection has a rank of its own."""
    defaults = {"r": 4, "lora_alpha": 6, "init_lora_weights": False}
    for option, values in ("rank_pattern", {"up": 1, "down": 5}), ("alpha_pattern", {"up": 2}):
        defaults[option] = {name: value for name, value in values.items() if name in targets}
    return peft.LoraConfig(target_modules=list(targets), **defaults | options)


def adapted(block, config=None):
    return peft.get_peft_model(block, config or lora()).train()


def twins(x, block=None, config=None, **options):
    """The stock model, a patched copy and the report."""
    stock = adapted((Block(llama) if block is None else block).to(x), config)
    patched = copy.deepcopy(stock)
    return stock, patched, str(fa.patch(patched, **options))


def block_of(model):
    return model.base_model.model


def some_input(device, dtype=torch.float64):
    return torch.randn(2, 5, HIDDEN, device=device, dtype=dtype)


@contextlib.contextmanager
def lora_calls():
    calls = []

    def record(way, *adapters):
        calls.append((way, "".join("0" if each is None else "1" for each in adapters)))

    def run(mlp, *others):
        record("weights", *(each and each.lora for each in (mlp.gate, mlp.up, mlp.down)))
        return entry.run(mlp, *others)

    def run_over_bases(x, firsts, last, out, *others):
        record("bases", *[*(each.lora for each in firsts), None][:2], out)
        return entry.run_over_bases(x, firsts, last, out, *others)

    with mock.patch.object(lora_block, "entry", mock.Mock(run=run, run_over_bases=run_over_bases)):
        yield calls


def results(model, x, call=None):
    """The value, every gradient, and the generator's next numbers."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    value = (call or type(model).__call__)(model, x)
    leaves = {"x": x} | {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(value.square().sum(), [*leaves.values()], allow_unused=True)
    found = {name: each for name, each in zip(leaves, gradients) if each is not None}
    return {"value": value.detach(), **found, "next": torch.rand(8, device=x.device)}


def saved_activations(model, x):
    """The width of each tensor with x's rows that the backward keeps. Masks are listed apart."""
    found, rows = {}, x.shape[:-1].numel()

    def pack(tensor):
        if tensor.ndim > 1 and tensor.shape[:-1].numel() == rows:
            found[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x.detach().requires_grad_())
    widths = [
        (t.dtype == torch.bool, t.untyped_storage().nbytes() // t.element_size() // rows)
        for t in found.values()
    ]
    return [sorted(n for is_mask, n in widths if is_mask == masks) for masks in (False, True)]


def assert_near(actual, expected, tolerance):
    """Each tensor is judged by its own size."""
    assert actual.keys() == expected.keys()
    for name, exact in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (exact.dtype, exact.shape), name
        error, size = (actual[name].double() - exact.double()).norm(), exact.double().norm()
        assert error <= tolerance * size, (name, float(error / size))


def assert_as_stock(patched, stock, x, calls, tolerance=1e-10, call=None):
    """``calls`` lists the different calls that our LoRA ops must get."""
    with lora_calls() as made:
        actual = results(patched, x, call)
    assert_near(actual, results(stock, x, call), tolerance)
    assert list(dict.fromkeys(made)) == calls
