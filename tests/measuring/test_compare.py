"""What fa.compare measures, and what it leaves as it was."""

import copy
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from fused_act.measuring import comparing
from fused_act.measuring.turns import Timing
from tests.patching.blocks import HIDDEN, Block, llama
from tests.support.environment import HAS_GPU


class Growing(nn.Module):
    """It replaces its buffer and notes the size, as dynamic RoPE does."""

    def __init__(self):
        super().__init__()
        self.size, self.table = 0, nn.Buffer(torch.zeros(0))

    def forward(self, x):
        if len(x) > self.size:
            self.size, self.table = len(x), torch.ones_like(x)
        return x * self.table


@pytest.fixture
def model(device):
    layers = nn.BatchNorm1d(HIDDEN), Growing(), Block(llama), nn.Dropout(0.5)
    return nn.Sequential(*layers).to(device)


@pytest.fixture
def x(device):
    return torch.randn(8, HIDDEN, device=device, requires_grad=True)


def is_patched(model):
    return type(model[2]) is not Block


def state_of(model, x):
    tensors = [*model.state_dict().values(), *(t.grad for t in (x, *model.parameters()))]
    tensors += [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if HAS_GPU else ())]
    return (
        [
            None if each is None else (each.data_ptr() * each.is_cuda, each.tolist())
            for each in tensors
        ],
        [(type(module), dict(vars(module)).keys()) for module in model.modules()],
        [len(module._forward_pre_hooks) for module in model.modules()],
        (vars(model[2]).get("_fused_act_plan"), model[1].size),
        (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
    )


@pytest.mark.parametrize("was_patched", [False, True])
@pytest.mark.parametrize("failing_call", [None, 0, 3, 7])
def test_it_leaves_everything_as_it_was(was_patched, failing_call, model, x):
    if was_patched:
        fa.patch(model)
    model(x[:4]).square().sum().backward()
    model[2].up.weight.grad = None
    before, calls = state_of(model, x), []

    def step(model):
        y = model(x) * (1 + random.random() + np.random.rand())
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        calls.append(vars(model[2]).get("_fused_act_plan"))
        return y

    if failing_call is None:
        result = fa.compare(model, step, recompute=True)
        assert result.error < 1e-4  # so both had the same draws, and fresh gradients
        assert {plan and plan.recompute for plan in calls} == {True, False if was_patched else None}
        assert ("patched already" in result.verdict) == was_patched
    else:
        with pytest.raises(KeyboardInterrupt):
            fa.compare(model, step, recompute=True)
    assert state_of(model, x) == before


class Caching(nn.Module):
    """It keeps a table for the last length, in one of the ways that RoPEs do."""

    def __init__(self, way):
        super().__init__()
        self.way, self.length, self.block = way, None, Block(llama)
        self.register_buffer("table" if way == "a buffer of None" else "other", None)

    def forward(self, x):
        if self.length != len(x):
            self.length, table = len(x), torch.ones_like(x)
            self.table = nn.Buffer(table) if self.way == "a new buffer" else table
            self.pair = table, table
        return self.block(x * self.table * self.pair[0])


@pytest.mark.parametrize("way", ["a buffer of None", "a new buffer", "an attribute"])
@pytest.mark.parametrize("was_called", [False, True])
def test_a_modules_cache_stays_whole(way, was_called, x):
    model = Caching(way).to(x.device)
    if was_called:
        model(x[:1])
    keys = list(model.state_dict())
    assert fa.compare(model, lambda model: model(x)).error < 1e-4
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(model(x[:1]), model.block(x[:1]))


@pytest.mark.parametrize("training", [False, True])
def test_a_backward_that_is_still_to_come_can_run(training, model, x):
    model[1](x)
    model = model[:3].train(training)
    twin, loss = copy.deepcopy(model), model(x).square().sum()
    fa.compare(model, lambda model: model(x))
    expected = torch.autograd.grad(twin(x).square().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


def test_torchaos_layers_get_their_class_back():
    float8 = pytest.importorskip("torchao.float8")
    block = Block(
        llama, up=nn.Linear(HIDDEN, 32), gate=nn.Linear(HIDDEN, 32), down=nn.Linear(32, HIDDEN)
    )
    float8.convert_to_float8_training(block, config=float8.Float8LinearConfig(emulate=True))
    kind, keys, seen = type(block.up), set(vars(block.up)), set()
    fa.compare(block, lambda m: seen.add(type(m.up)) or m(torch.ones(16, HIDDEN)), fp8=True)
    assert seen == {kind, nn.Linear}
    assert (type(block.up), set(vars(block.up))) == (kind, keys)


def scaled_gradient(tensor, factor):
    return tensor.detach() + factor * (tensor - tensor.detach())


@pytest.mark.parametrize(
    ("wrong", "error", "where"),
    [
        (lambda m, x: m(x) + m(x).detach() / 2, 0.5, "the result"),
        (
            lambda m, x: m(scaled_gradient(x, 1.4)),
            0.4,
            "the gradient of an input of shape (8, 16)",
        ),
        (lambda m, x: m(x.detach()), 1, "the gradient of an input"),
        (lambda m, x: m(x) * math.nan, math.inf, "the result"),
    ],
)
def test_the_error_is_that_of_the_worst_tensor(wrong, error, where, model, x):
    result = fa.compare(model.eval(), lambda m: wrong(m, x) if is_patched(m) else m(x))
    assert result.error == pytest.approx(error, rel=1e-3)
    assert f", in {where}" in str(result)
    assert "The error is large" in result.verdict


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: m(x).softmax(-1),
        lambda m, x: m(x.detach().requires_grad_()).sum(),
        lambda m, x: checkpoint(m, x, use_reentrant=True),
        lambda m, x: F.pad(m(x).detach(), (0, 1), value=-math.inf),
        lambda m, x: m(x).argmax(-1),
    ],
    ids=["softmax", "a new leaf", "reentrant", "masked", "integers"],
)
def test_steps_of_other_kinds(step, model, x):
    assert fa.compare(model, lambda model: step(model, x)).error < 1e-4
    assert x.grad is None


def test_a_step_that_does_not_repeat_is_not_blamed_on_the_patch(model, x):
    sizes = iter(range(2, 99))
    result = fa.compare(model[2], lambda block: block(x.new_ones(next(sizes), HIDDEN)))
    assert "two steps of stock differ by inf" in result.verdict
    assert result.time > 0


@pytest.mark.parametrize("spread", [0.05, math.nan])
def test_a_small_drift_or_nans_are_noticed_too(spread, model, x):
    def step(block, generator):
        return block(x * (1 + spread * torch.randn(x.shape, generator=generator).to(x.device)))

    result = fa.compare(model[2], partial(step, generator=torch.Generator()))
    assert "The error says nothing" in result.verdict


@pytest.mark.parametrize(
    ("ratio", "noise", "verdict"),
    [
        (0.9, 0.01, "a step takes 10.0% less time"),
        (1.05, 0.01, "a step takes 5.0% more time"),
        (0.97, 0.04, "any change in time is too small to tell (under 4.0%)"),
    ],
)
def test_the_figures_and_the_verdict(ratio, noise, verdict, model, x, monkeypatch):
    monkeypatch.setattr(comparing, "take_turns", lambda *_: Timing(0.01, ratio, noise, 6))
    allocator = {
        "reset_peak_memory_stats": lambda device: None,
        "memory_allocated": lambda device: 2**30,
        "max_memory_allocated": lambda device: 2**30 + 2**20 * (300 if is_patched(model) else 400),
    }
    for name, function in allocator.items():
        monkeypatch.setattr(torch.get_device_module(x.device), name, function, raising=False)
    result = fa.compare(model, lambda model: model(x))
    assert (result.time, result.noise, result.peak_memory) == (ratio, noise, 0.75)
    assert f"\nPatched, {verdict}, and the peak memory is 25% lower.\n" in str(result)
    assert f"(10 ms -> {10 * ratio:g} ms)" in str(result)
    assert "(400 MiB -> 300 MiB" in str(result)


def test_our_own_layers_are_compared_with_and_without_fp8(x):
    layer = fa.nn.GatedMLP(HIDDEN, 32, device=x.device)
    with fa.backend("torch"):
        before, result = layer(x), fa.compare(layer, lambda block: block(x), fp8=True)
        assert torch.equal(layer(x), before)
    assert 0.02 < result.error < 0.15
    assert "fa.nn.GatedMLP; in FP8" in str(result)


def test_only_a_gpu_has_a_peak(model, x):
    tokens = x.detach().repeat(4096, 1)
    peak = fa.compare(model[2], lambda block: block(block(block(tokens))).sum()).peak_memory
    assert 0.3 < peak < 1 if HAS_GPU else peak is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: fa.compare([m], print), TypeError, "nn.Module, not list"),
        (lambda m, x: fa.compare(m, x), TypeError, "step must be a function of the model"),
        (lambda m, x: fa.compare(m, lambda m: [m(x)]), TypeError, "one tensor, not list"),
        (lambda m, x: fa.compare(m, lambda m: x.to("meta")), ValueError, "meta device"),
        (lambda m, x: fa.compare(m, lambda m: m(x).sum().backward() or x), ValueError, "not run"),
        (
            lambda m, x: fa.compare(m, partial(nn.Module.__call__, input=x.exp())),
            ValueError,
            "Detach",
        ),
        (lambda m, x: fa.compare(m, print, fast=True), TypeError, "keyword argument 'fast'"),
        (lambda m, x: fa.compare(nn.LazyLinear(1), print), ValueError, "lazy layers"),
    ],
)
def test_bad_input(call, error, message, model, x):
    with pytest.raises(error, match=message):
        call(model, x)
    assert not is_patched(model)


def test_it_refuses_what_would_hang_or_could_not_be_undone(model, monkeypatch):
    model.ct_decompress_hook = model.register_forward_pre_hook(print)
    with pytest.raises(ValueError, match="decompress this model's weights for good"):
        fa.compare(model, print)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="Run it in one process"):
        fa.compare(model[2], print)
