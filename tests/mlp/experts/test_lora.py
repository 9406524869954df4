"""LoRA on experts, against merged weights in float64."""

import pytest
import torch

import fused_act as fa
from tests.mlp.experts.cases import (
    COUNTS,
    Mixture,
    assert_same_bits,
    gradient_for,
    on_each_backend,
    poison_unused,
    poisoned_memory,  # noqa: F401
    step,
    transposed,
)
from tests.mlp.observing import error_of
from tests.support.environment import HAS_GPU

pytestmark = pytest.mark.usefixtures("poisoned_memory")
SCALES = {"": 2.0, "_up": -0.7, "_out": 1.3}
# On a GPU: several tiles, a partial step of K, and an expert whose rows end a row into a tile.
SIZES, MANY = ((200, 136, 328), (129, 0, 300, 1)) if HAS_GPU else ((24, 40, 32), COUNTS)


class Adapted(Mixture):
    """Each weight "w…" may have the factors "lora_a…" and "lora_b…"."""

    def with_factors(self, t, ranks, dtype=torch.float32):
        """b is dense along the experts, as PEFT's is."""
        for suffix, rank in zip([*self.suffixes, "_out"], ranks[-len(self.suffixes) - 1 :]):
            if rank is not None:
                experts, outputs, inputs = (weight := t["w" + suffix]).shape
                a = torch.randn(experts, rank, inputs) / inputs**0.5
                b = torch.randn(outputs, rank, experts).permute(2, 0, 1) / (4 * max(rank, 1)) ** 0.5
                for name, factor in ("lora_a", a), ("lora_b", b):  # which any dtype holds
                    t[name + suffix] = factor.bfloat16().to(weight.device, dtype)
        return t

    def terms(self, t):
        gate, up, down = (
            fa.LoRA(t["lora_a" + s], t["lora_b" + s], scale) if "lora_a" + s in t else None
            for s, scale in SCALES.items()
        )
        return {"lora_in": (gate, up) if "w_up" in t else gate, "lora_out": down}

    def merged(self, t):
        weights = {
            "w" + s: t["w" + s] + scale * t["lora_b" + s] @ t["lora_a" + s]
            for s, scale in SCALES.items()
            if "lora_a" + s in t
        }
        return self.eager(t | weights)

    def check(self, t, frozen=(), grad=None, spoil=lambda t, grad: None):
        grad = gradient_for(t) if grad is None else grad
        wide = {name: each if name == "routing" else each.double() for name, each in t.items()}
        exact = step(self.merged, wide, grad.double(), frozen)
        spoil(t, grad)
        results = step(self.ours, t, grad, frozen)
        assert results.keys() == exact.keys()
        for name, result in results.items():
            assert result.dtype == t.get(name, grad).dtype, name
            limit = max(3 * torch.finfo(grad.dtype).eps, 1e-5)
            assert error_of(result, exact[name]) < limit, name
        return results


QWEN, PAIR = Adapted(), Adapted(form="pair")
GPT_OSS = Adapted("grouped_mlp", "geglu", "interleaved")
BASE = ("w", "w_up", "w_out", "b", "b_up", "b_out")


def tensors_of(mixture, device, ranks, dtype=torch.bfloat16, factors=torch.float32, **options):
    options = {"counts": MANY, "sizes": SIZES, "biases": ()} | options
    return mixture.with_factors(mixture.tensors(device, dtype, **options), ranks, factors)


@on_each_backend(
    interpreted=2,
    ranks=[(16, 16), (1, 128), (40, 7), (None, 16), (16, None), (0, 16)],
)
def test_any_rank_on_one_stack_or_both(backend, ranks, device):
    QWEN.check(tensors_of(QWEN, device, ranks), frozen=BASE)


@on_each_backend(interpreted=1, ranks=[(3, 24, 8), (None, 8, None)])
def test_a_pair_has_a_rank_for_each(backend, ranks, device):
    PAIR.check(tensors_of(PAIR, device, ranks, factors=torch.bfloat16))


@on_each_backend(interpreted=1, stored=[transposed, dict])
def test_gate_and_up_may_alternate_in_a_weight_with_biases(backend, stored, device):
    t = tensors_of(GPT_OSS, device, (16, 16), biases=("b", "b_out"))
    GPT_OSS.check(stored(t), frozen=BASE)


@on_each_backend(interpreted=1, dtypes=[(torch.float16, torch.float32), (torch.float32,) * 2])
def test_other_dtypes(backend, dtypes, device):
    QWEN.check(tensors_of(QWEN, device, (16, 16), *dtypes), frozen=BASE)


@on_each_backend(interpreted=2, mixture=[QWEN, GPT_OSS])
def test_rows_without_an_expert_and_an_expert_without_rows_give_zeros(backend, mixture, device):
    t = tensors_of(mixture, device, (16, 16), unused=60)
    results = mixture.check(t, BASE, spoil=lambda t, grad: poison_unused(mixture, t, grad))
    for name in filter(lambda name: name.startswith("lora"), t):
        assert not results[name][1].any()
        assert results[name][0].any()


@pytest.mark.parametrize("mixture", [QWEN, PAIR, GPT_OSS], ids=str)
def test_a_few_tokens_are_not_sorted(mixture, on_triton, device, monkeypatch):
    monkeypatch.delattr("fused_act.backends.triton.routing.TritonRouter.sort")
    monkeypatch.delattr("fused_act.backends.triton.routing.TritonRouter.from_offsets")
    t = tensors_of(mixture, device, (5, 16, 16), counts=(3, 0, 1, 18), unused=2)
    mixture.check(t, frozen=t)


@on_each_backend(interpreted=1, suffix=["", "_out"])
def test_an_update_below_the_bases_last_bit_counts(backend, suffix, device):
    """The base's two products cancel, and merged weights would round to the base again."""
    mixture, width = Adapted(kind="identity"), 16
    t = mixture.tensors(device, sizes=(width,) * 3, biases=())
    t["x"].fill_(1), t["scale"].fill_(0.5)
    t["w" if suffix else "w_out"].copy_(torch.eye(width))
    t["w" + suffix].copy_(torch.tensor([1.0, -1.0]).repeat(width, width // 2))
    t["lora_a" + suffix] = t["w"].new_ones(4, 1, width)
    t["lora_b" + suffix] = t["w"].new_full((4, width, 1), 2**-12 / SCALES[suffix])
    value = step(mixture.ours, t, gradient_for(t))["value"]
    torch.testing.assert_close(value, torch.full_like(value, width * 2**-12))


def test_recompute_changes_no_bit(device):
    t = tensors_of(QWEN, device, (16, 16))
    grad = gradient_for(t)
    results = [step(each.ours, t, grad, BASE) for each in (QWEN, Adapted(recompute=True))]
    assert_same_bits(*results)
