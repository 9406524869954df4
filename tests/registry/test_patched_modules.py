"""The registry runs a patched MLP and tests its guards, and follows every change as Python does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from tests.patching.awkward import assert_alike, twins
from tests.patching.blocks import (
    BLOCKS,
    HIDDEN,
    WIDTH,
    Block,
    gpt_oss,
    is_served,
    large_input,
    llama,
)
from tests.support.calls import Calls

pytestmark = pytest.mark.native


@pytest.fixture
def x(device):
    return large_input(device)


def biased_llama():
    return Block(llama, up=nn.Linear(HIDDEN, WIDTH))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["chunked", "gpt_oss", "in_place", "no_dropout"])
def test_a_whole_mlp_is_served(name, grad, x):
    block = BLOCKS[name][0]()
    block.up = nn.Linear(HIDDEN, WIDTH)
    stock, patched, _ = twins(block.to(x))
    with torch.set_grad_enabled(grad):
        assert is_served(patched, x)
    assert assert_alike(stock, patched, x) == 4


def double(module, inputs, output):
    return 2 * output


def hook(name):
    return lambda m, patch: m.get_submodule(name).register_forward_hook(double)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def plain_attribute(m, patch):
    """As FSDP leaves a weight."""
    weight = 2 * m.gate.weight.detach()
    del m.gate.weight
    m.gate.weight = weight


CHANGES = {
    "first_hook": hook("gate"),
    "last_hook": hook("down"),
    "activation_hook": hook("act"),
    "pre_hook": lambda m, patch: m.up.register_forward_pre_hook(lambda _, given: 2 * given[0]),
    "own_forward": lambda m, patch: setattr(m.act, "forward", torch.tanh),
    "other_activation": lambda m, patch: setattr(m, "act", nn.Tanh()),
    "subclass": lambda m, patch: setattr(m.up, "__class__", Doubled),
    "other_body": lambda m, patch: setattr(m, "body", gpt_oss),
    "one_bias": lambda m, patch: setattr(m.up, "bias", None),
    "pruning": lambda m, patch: prune.l1_unstructured(m.down, "weight", 0.5),
    "plain_attribute": plain_attribute,
    "F.silu": lambda m, patch: patch.setattr(F, "silu", lambda x, inplace: x.tanh()),
    "F.linear": lambda m, patch: patch.setattr(F, "linear", lambda x, w, b: x @ w.T),
    "Linear.forward": lambda m, patch: patch.setattr(
        nn.Linear, "forward", lambda layer, x: x @ layer.weight.T
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_a_served_call(name, x, monkeypatch):
    stock, patched, _ = twins(biased_llama().to(x))
    assert is_served(patched, x)
    before = stock(x)
    for module in (stock, patched):
        CHANGES[name](module, monkeypatch)
    assert not torch.allclose(stock(x), before)
    assert assert_alike(stock, patched, x) == 4


def test_a_changed_value(x):
    stock, patched, _ = twins(Block(gpt_oss).to(x))
    stock.limit = patched.limit = float("7")  # an equal object
    assert is_served(patched, x)
    stock.limit = patched.limit = 1.0
    assert assert_alike(stock, patched, x) == 4


def test_backward_and_global_hooks_fire(x):
    _, patched, _ = twins(biased_llama().to(x))
    seen = []
    with patched.down.register_full_backward_hook(lambda m, *_: seen.append(m)):
        patched(x.requires_grad_()).sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        patched(x)
    assert seen == [patched.down, patched.gate, patched.act, patched.up, patched.down, patched]
    assert is_served(patched, x)


def test_a_mode_and_a_profiler_see_the_op(x):
    _, patched, _ = twins(biased_llama().to(x))
    with torch.no_grad(), Calls() as calls:
        patched(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert is_served(patched, x)
    assert calls.ours == ["mlp"]
    assert [event.name for event in profile.events()].count("fused_act::mlp") == 2


def test_the_ambient_back_end_is_read_at_each_call(monkeypatch):
    block, x = biased_llama(), torch.randn(3, HIDDEN)
    fa.patch(block)
    assert is_served(block, x)
    with fa.backend("cute"), pytest.raises(RuntimeError, match="'cute' cannot serve"):
        block(x)
    monkeypatch.setenv("FUSED_ACT_BACKEND", "fastest")
    with pytest.raises(ValueError, match="FUSED_ACT_BACKEND must be one of"):
        block(x)


def test_a_hook_that_goes_before_a_checkpoints_recomputation(x):
    stock, patched, _ = twins(biased_llama().to(x))
    gradients = []
    for module in (stock, patched):
        with module.gate.register_forward_hook(lambda *_: None):
            value = checkpoint(module, x.requires_grad_(), use_reentrant=False)
        gradients.append(torch.autograd.grad(value.sum(), x))
    torch.testing.assert_close(*gradients)
