"""Blocks that are compiled one by one, as torchtitan, accelerate and diffusers do."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.patching.blocks import BLOCKS, HIDDEN, WIDTH, Block, Layer, Snake, llama, step, ungated

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


def _scaled_gelu(h, scale, power=2):
    return scale * F.gelu(h) ** power


def scaled_gelu(scale):
    return functools.partial(_scaled_gelu, scale=scale)


class ByMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = self.softened

    def softened(self, h):
        return F.softsign(h)

    def forward(self, h):
        return self.function(h)


@fa.define
def leaning(x, *, slope: torch.Tensor):
    return torch.where(x > 0, x, slope * x)


PATCHED = {
    "llama": lambda: Block(llama),
    "gpt_oss": BLOCKS["gpt_oss"][0],
    "no_built_in": lambda: Block(ungated, act=nn.ELU()),
    "learnable": lambda: Block(ungated, act=Snake()),
    "partial": lambda: Block(llama, act=functools.partial(F.gelu, approximate="tanh")),
    "lambda": lambda: Block(ungated, act=lambda h: F.gelu(h) ** 2),
    "method": lambda: Block(llama, act=ByMethod()),
    "sequential": lambda: nn.Sequential(
        nn.Linear(HIDDEN, WIDTH), nn.ELU(), nn.Linear(WIDTH, HIDDEN)
    ),
}
LAYERS = {
    "bound": lambda: fa.nn.GatedMLP(HIDDEN, WIDTH, fa.swiglu.bind(limit=7.0)),
    "own_op": lambda: fa.nn.MLP(HIDDEN, WIDTH, leaning.module(slope=torch.rand(WIDTH))),
}


def compile_each(layers, x):
    stock, graphs = copy.deepcopy(layers), []
    fa.unpatch(stock)

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    for layer, twin in zip(layers, stock, strict=True):
        compiled = torch.compile(layer, fullgraph=True, backend=record)
        torch.testing.assert_close(step(compiled, x), step(twin, x))
    assert all("torch.ops.fused_act" in code for code in graphs)
    return len(graphs)


@pytest.fixture
def x(device):
    return torch.randn(3, HIDDEN, device=device, dtype=torch.float64)


@pytest.mark.parametrize("name", PATCHED | LAYERS)
def test_equal_blocks_share_one_graph(name, x):
    layers = nn.ModuleList(Layer((PATCHED | LAYERS)[name]()) for _ in range(12)).to(x)
    if name in PATCHED:
        assert len(fa.patch(layers[:6]).patched + fa.patch(layers[6:]).patched) == 12
    layers[3] = copy.deepcopy(layers[3])
    assert compile_each(layers, x) == 1


def test_blocks_of_many_classes_are_not_counted_as_recompilations(x):
    blocks = nn.ModuleList(type(f"Block{i}", (Block,), {})(llama) for i in range(10)).to(x)
    fa.patch(blocks)
    assert compile_each(blocks, x) == 10


def test_blocks_that_differ_keep_their_own_numbers(x):
    layers = nn.ModuleList(Layer(Block(ungated, act=scaled_gelu(s))) for s in (0.5, 2.0, 0.5)).to(x)
    fa.patch(layers)
    assert compile_each(layers, x) == 2


def test_a_compiled_block_follows_a_change(x):
    stock = Block(ungated, act=scaled_gelu(0.5)).to(x)
    patched = copy.deepcopy(stock)
    fa.patch(patched)
    patched.compile(fullgraph=True, backend="eager")
    patched(x)
    stock.act = patched.act = scaled_gelu(3.0)
    torch.testing.assert_close(patched(x), stock(x))
