"""The limits on small calls, as they are shipped and as docs/models.md and compile.md give them."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fused_act as fa
from fused_act.matching import host_time
from fused_act.matching.host_time import Saving, compiled_limit, eager_limit
from tests.patching.blocks import HIDDEN, Block, fused_calls, llama
from tests.support.small_calls import SHIPPED, use_limits

FLAGS = "registry", "learnable", "grad", "recompute", "selective", "lora", "two_firsts"


@pytest.fixture
def flags_of(monkeypatch):
    """Reads a case's words. Its registry is there or not, whatever this process has."""
    monkeypatch.setattr(host_time, "LIMITS", SHIPPED)

    def read(case):
        assert set(case.split()) <= set(FLAGS)
        flags = SimpleNamespace(**{name: name in case.split() for name in FLAGS})
        status = SimpleNamespace(module=object() if flags.registry else None)
        monkeypatch.setattr(host_time, "registry", SimpleNamespace(load=lambda: status))
        return flags

    return read


def limit_of(flags, *steps):
    savings = [Saving(each, flags.learnable) for each in steps]
    return eager_limit(savings, flags.grad, flags.recompute, flags.selective, flags.lora)


@pytest.mark.parametrize(
    ("case", "most_steps", "limit"),
    [
        ("", 2, 2**34),
        ("registry", 2, 2**34),
        ("recompute", 2, 2**34),
        ("recompute selective", 2, 2**34),
        ("grad", 4, 2**34),
        ("grad registry", 1, 2**34),
        ("grad registry learnable", 4, 2**34),
        ("lora", 2, 2**30),
        ("lora registry learnable", 2, 2**30),
    ],
)
def test_an_eager_call_that_saves_few_steps(case, most_steps, limit, flags_of):
    flags = flags_of(case)
    assert limit_of(flags, most_steps) == limit_of(flags, 1, most_steps) == limit
    assert limit_of(flags, most_steps + 1) == limit_of(flags, 1, most_steps + 1) == 0


@pytest.mark.parametrize(
    ("case", "limit"),
    [
        ("grad recompute", 0),
        ("grad recompute selective", 0),
        ("grad lora", 0),
        ("grad lora selective", 0),
        ("lora registry", 0),
        ("selective", 2**37),
        ("selective grad registry", 2**37),
        ("selective lora registry", 2**30),
    ],
)
def test_an_eager_call_whatever_its_steps(case, limit, flags_of):
    flags = flags_of(case)
    assert limit_of(flags, 1) == limit_of(flags, 20) == limit


def test_lora_never_raises_the_limit(flags_of):
    for *chosen, steps in itertools.product(*[("", name) for name in FLAGS[:5]], range(1, 6)):
        case = " ".join(chosen)
        assert limit_of(flags_of(f"{case} lora"), steps) <= limit_of(flags_of(case), steps)


@pytest.mark.parametrize(
    ("case", "training", "inference"),
    [
        ("registry", 2**32, 2**30),
        ("registry two_firsts", 0, 0),
        ("registry two_firsts learnable", 2**34, 2**32),
        ("", 2**34, 2**32),
        ("two_firsts", 2**34, 2**32),
    ],
)
def test_a_compiled_call(case, training, inference, flags_of):
    flags = flags_of(case)
    limits = [compiled_limit(grad, flags.learnable, flags.two_firsts) for grad in (True, False)]
    assert limits == [training, inference]


def test_a_hidden_size_of_2048_is_small_under_4096_tokens(device, monkeypatch):
    use_limits(monkeypatch, SHIPPED)
    block = nn.Sequential(nn.Linear(2048, 8), nn.GELU(), nn.Linear(8, 8)).to(device)
    fa.patch(block)
    row = torch.randn(2048, device=device)
    # The mode that counts the calls keeps the registry from running the whole forward.
    assert fused_calls(block, row.expand(4095, -1)) == []
    assert fused_calls(block, row.expand(4096, -1)) == ["mlp"]


def test_no_call_on_the_cpu_is_small(monkeypatch):
    monkeypatch.setattr(host_time, "LIMITS", SHIPPED)
    block = Block(llama)
    assert "registry" not in repr(fa.patch(block))
    with torch.no_grad(), fa.backend("torch"):
        assert fused_calls(block, torch.randn(1, HIDDEN)) == ["mlp"]
