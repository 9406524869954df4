"""Subclasses of nn.Linear and GPT-2's Conv1D are fused, as long as a call is one plain GEMM."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from tests.patching.awkward import assert_alike, twins
from tests.patching.blocks import (
    HIDDEN,
    WIDTH,
    Block,
    assert_runs,
    assert_same,
    compiled_with_ops,
    fused_calls,
    large_input,
    llama,
    pair,
    step,
)
from tests.support.calls import Calls

pytestmark = pytest.mark.dispatch


class Initialised(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.2)
        nn.init.normal_(self.bias)


def conv1d(inputs, outputs):
    utilities = pytest.importorskip("transformers.pytorch_utils", reason="needs transformers")
    layer = utilities.Conv1D(outputs, inputs)
    Initialised.reset_parameters(layer)
    return layer


def block_of(make):
    sizes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    return Block(llama, **{name: make(*pair) for name, pair in sizes.items()})


def lora_over(make):
    peft = pytest.importorskip("peft", reason="needs PEFT")
    config = peft.LoraConfig(target_modules=["gate", "up", "down"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, block_of(make))


each_kind = pytest.mark.parametrize("make", [Initialised, conv1d])


@pytest.fixture
def x(device):
    return large_input(device)


@each_kind
@pytest.mark.parametrize("recompute", [False, True])
def test_it_is_fused_with_both_projections(make, recompute, x):
    stock, patched, report = twins(block_of(make).to(x), recompute=recompute)
    assert str(report).endswith("swiglu, with both projections")
    assert_runs(patched, x, ["mlp"])
    assert assert_alike(stock, patched, x) == 4


@each_kind
def test_a_layer_of_ours_fuses_it_too(make, x):
    stock, layer = block_of(make).to(x), fa.nn.GatedMLP(HIDDEN, WIDTH)
    del stock.packed
    layer.gate_proj, layer.up_proj, layer.down_proj = stock.gate, stock.up, stock.down
    assert fused_calls(layer, x) == ["mlp"]
    assert_same(layer, stock, x)


@each_kind
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_it_is_fused_as_loras_base(make, x):
    stock, patched, report = pair(lambda: lora_over(make), x)
    assert str(report).endswith("with both projections and LoRA")
    for module in (stock, patched):
        module.requires_grad_()
    assert_same(patched, stock, x)


def test_kinds_may_be_mixed_and_equal_blocks_may_differ_in_kind(x):
    mixed = Block(llama, gate=conv1d(HIDDEN, WIDTH), up=Initialised(HIDDEN, WIDTH))
    blocks = nn.Sequential(block_of(nn.Linear), block_of(conv1d), mixed)
    stock, patched, _ = twins(blocks.to(x))
    for block in patched:
        assert_runs(block, x, ["mlp"])
    assert_same(patched, stock, x / 15)


def doubled(name):
    def override(kind, patch):
        original = getattr(kind, name)
        patch.setattr(kind, name, lambda *args: 2 * original(*args))

    return override


def doubled_weight(name):
    def look_up(self, attribute):
        if attribute == "weight":
            return 2 * self._parameters["weight"]
        return getattr(nn.Module, name)(self, attribute)

    return lambda kind, patch: patch.setattr(kind, name, look_up)


OVERRIDES = {
    **{name: doubled(name) for name in ("forward", "__call__", "_call_impl")},
    **{name: doubled_weight(name) for name in ("__getattr__", "__getattribute__")},
    "property": lambda kind, patch: patch.setattr(
        kind, "bias", property(lambda self: 2 * self._parameters["bias"]), raising=False
    ),
}


@each_kind
@pytest.mark.parametrize("first", ["patch", "override"])
@pytest.mark.parametrize("name", OVERRIDES)
def test_a_class_that_does_more_is_called(name, first, make, x, monkeypatch):
    stock, patched, _ = twins(block_of(make).to(x))
    before = patched(x)
    OVERRIDES[name](type(stock.gate), monkeypatch)
    if first == "override":
        assert "swiglu, alone (gate is a " in str(fa.patch(patched))
    assert not torch.allclose(stock(x), before)
    assert fused_calls(patched, x) == ["swiglu"]
    assert_same(patched, stock, x)


def test_an_override_of_addmm_is_called(x, monkeypatch):
    stock, patched, _ = twins(block_of(conv1d).to(x))
    patched(x)
    monkeypatch.setattr(torch, "addmm", lambda bias, a, b: a @ b - bias)
    assert_same(patched, stock, x)


def test_another_class_of_that_name_is_called(x):
    class Conv1D(nn.Module):
        def __init__(self, nx, nf):
            super().__init__()
            self.nx, self.nf = nx, nf
            self.weight, self.bias = nn.Parameter(torch.randn(nx, nf)), nn.Parameter(torch.ones(nf))

        def forward(self, x):
            return x @ self.weight - self.bias

    stock, patched, _ = twins(block_of(Conv1D).to(x))
    assert fused_calls(patched, x) == ["swiglu"]
    assert_same(patched, stock, x)


def test_a_parametrization_runs_once_in_a_call(x):
    block = block_of(Initialised)
    parametrizations.spectral_norm(block.gate)
    stock, patched, _ = twins(block.to(x))
    assert assert_alike(stock, patched, x) == 4


def test_a_lazy_layer_is_fused_once_it_has_weights(x):
    model = nn.Sequential(nn.Linear(HIDDEN, WIDTH), nn.GELU(), nn.Linear(WIDTH, HIDDEN)).to(x)
    fa.patch(model)
    model[2] = nn.LazyLinear(HIDDEN, device=x.device, dtype=x.dtype)
    torch.testing.assert_close(model(x), model[2](model[1](model[0](x))))
    assert_runs(model, x, ["mlp"])


@each_kind
def test_a_hook_fires_and_may_go_before_a_recomputation(make, x):
    stock, patched, _ = twins(block_of(make).to(x))
    for hooked in ("forward", "backward"):
        gradients = []
        for module in (stock, patched):
            if hooked == "forward":
                with module.down.register_forward_hook(lambda *_: None):
                    value = checkpoint(module, x.requires_grad_(), use_reentrant=False)
                gradients.append(torch.autograd.grad(value.sum(), x))
            else:
                value = checkpoint(module, x.requires_grad_(), use_reentrant=False)
                with module.down.register_forward_hook(lambda *_: None):
                    gradients.append(torch.autograd.grad(value.sum(), x))
        torch.testing.assert_close(*gradients)
    for module in (stock, patched):
        module.up.register_forward_hook(lambda _, given, y: 2 * y)
    assert_same(patched, stock, x)


@pytest.mark.parametrize("autocast", [False, True])
def test_conv1ds_gradients_have_its_weights_layout(autocast, device):
    x = torch.randn(40, HIDDEN, device=device)
    stock, patched, _ = pair(lambda: block_of(conv1d), x)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        (_, found), (_, expected) = step(patched, x), step(stock, x)
    for gradient, exact in zip(found, expected):
        assert gradient.is_contiguous()
        assert (gradient - exact).norm() <= (0.02 if autocast else 1e-5) * exact.norm()


@pytest.mark.usefixtures("on_hoppers_gemm")
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("with_lora", [False, True])
def test_the_gemm_kernel_takes_conv1d(with_lora, device):
    def make():
        return lora_over(conv1d) if with_lora else block_of(conv1d)

    x = torch.randn(40, HIDDEN, device=device, dtype=torch.bfloat16)
    stock, patched, _ = pair(make, x)
    (value, found), (expected, exact) = step(patched, x), step(stock.float(), x.float())
    for a, b in zip((value, *found), (expected, *exact)):
        assert (a - b).norm() <= 0.02 * b.norm()


@pytest.mark.parametrize("watched", [False, True])
def test_autocast_casts_each_weight_of_conv1d_once(watched, device):
    x = torch.randn(4, HIDDEN, device=device, dtype=torch.bfloat16)
    _, patched, _ = pair(lambda: block_of(conv1d), x.float())
    with torch.autocast(device.type, torch.bfloat16):
        if watched:
            with Calls():
                patched(x)
        else:
            patched(x)
        with Calls() as calls:
            patched(x), patched.gate(x)
    assert "_to_copy" not in calls.names


@each_kind
@pytest.mark.parametrize("name", ["forward", "__call__", "property"])
@pytest.mark.usefixtures("no_compiled_graphs")
def test_it_compiles_whole_and_follows_its_class(name, make, x, monkeypatch):
    stock, patched, _ = twins(block_of(make).to(x))
    compiled, graphs = compiled_with_ops(patched)
    assert_same(compiled, stock, x)
    OVERRIDES[name](type(stock.gate), monkeypatch)
    assert_same(compiled, stock, x)
    assert graphs == [["mlp"], ["swiglu"]]
