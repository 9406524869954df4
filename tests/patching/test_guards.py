"""A patched block stays right when hooks, wrappers and settings change around it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.patching.blocks import (
    HIDDEN,
    Block,
    Snake,
    assert_same,
    fused_calls,
    large_input,
    llama,
    pair,
    past_a_write,
    step,
    up_first,
)


@pytest.fixture
def x(device):
    return large_input(device)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, copy.deepcopy(base)

    def forward(self, x):
        return self.base(x) + 0.5 * self.extra(F.dropout(x, 0.5))


def doubling(module, inputs, output):
    return 2 * output


LATER = {
    "gate_hook": (lambda m: m.gate.register_forward_hook(doubling), ["swiglu"]),
    "down_hook": (lambda m: m.down.register_forward_hook(doubling), ["linear_act"]),
    "own_hook": (lambda m: m.register_forward_hook(doubling), ["mlp"]),
    "activation_hook": (lambda m: m.act.register_forward_hook(doubling), []),
    "adapters": (
        lambda m: [setattr(m, name, Adapter(getattr(m, name))) for name in ("gate", "up")],
        ["swiglu"],
    ),
    "weight_norm": (lambda m: nn.utils.parametrizations.weight_norm(m.up), ["swiglu"]),
    "other_activation": (lambda m: setattr(m, "act", nn.Tanh()), []),
    "other_body": (lambda m: setattr(m, "body", up_first), []),
    "unused_setting": (lambda m: setattr(m, "limit", 3.0), ["mlp"]),
}


@pytest.mark.parametrize("name", LATER)
def test_what_arrives_after_patching_takes_effect(name, x):
    stock, patched, _ = pair(lambda: Block(llama), x)
    change, calls = LATER[name]
    for module in (stock, patched):
        change(module)
    assert_same(patched, stock, x)
    assert fused_calls(patched, x) == calls


def with_settings(m, x):
    for layer in m.layers:
        x = layer(x)
    value = F.dropout(llama(m, x), m.drop.p, m.drop.training) * getattr(m, "gain", 1.0)
    return value * m.table["scale"] if m.mask is None else value * m.mask


@pytest.mark.parametrize(
    "change",
    [
        lambda m, x: setattr(m, "gain", 2.0),
        lambda m, x: setattr(m, "mask", x[0, 0]),
        lambda m, x: setattr(m.drop, "p", 0.9),
        lambda m, x: m.drop.eval(),
        lambda m, x: m.layers.append(nn.Tanh()),
        lambda m, x: m.table.update(scale=3.0),
    ],
)
def test_whatever_the_forward_read_may_change(change, x):
    def make():
        members = {"layers": nn.ModuleList(), "drop": nn.Dropout(0.3), "table": {"scale": 2.0}}
        block = Block(with_settings, **members)
        block.register_buffer("mask", None)
        return block

    stock, patched, _ = pair(make, x)
    assert fused_calls(patched, x) == ["mlp"]
    for module in (stock, patched):
        change(module, x)
    assert_same(patched, stock, x)


def test_no_projection_moves_past_a_write_and_zero_keeps_its_gradient(x):
    stock, patched, _ = pair(lambda: Block(past_a_write, between=nn.Dropout(1.0, True)), x)
    with torch.no_grad():
        torch.testing.assert_close(patched(x), stock(x))
    stock, patched, _ = pair(
        lambda: Block(lambda m, x: torch.where((h := m.up(x)) >= 0, h, 0) + 1), x
    )
    assert_same(patched, stock, 0 * x)


def test_a_wider_parameter_still_widens_the_result(device):
    x = torch.randn(4, HIDDEN, device=device)
    stock, patched, _ = pair(lambda: Block(lambda m, x: m.act(m.gate(x)), act=Snake()), x)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(patched(x), stock(x))


def test_recompute_never_repeats_a_hook(x):
    _, patched, _ = pair(lambda: Block(llama), x, recompute=True)
    calls = []
    patched.gate.register_forward_hook(lambda *_: calls.append(1))
    step(patched, x)
    assert calls == [1]


def test_projections_are_called_in_the_models_order(x):
    stock, patched, _ = pair(lambda: Block(up_first), x)
    for module in (stock, patched):
        module.gate, module.up = Adapter(module.gate), Adapter(module.up)
    assert_same(patched, stock, x)


def test_a_config_that_changes_and_a_global_hook(x):
    class Config:
        def __init__(self):
            self.gain = 2.0

    stock, patched, _ = pair(lambda: Block(lambda m, x: llama(m, x) * m.c.gain, c=Config()), x)
    with nn.modules.module.register_module_forward_hook(doubling):
        assert_same(patched, stock, x)
    stock.c.gain = patched.c.gain = 3.0
    assert_same(patched, stock, x)
