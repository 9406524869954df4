"""Every form under each kind of checkpoint."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy

import fused_act as fa
from tests.mlp.forms import having, over, over_in_16_bits
from tests.mlp.modules import HIDDEN, TOKENS, WIDTH
from tests.mlp.observing import (
    CHECKPOINTS,
    assert_alike,
    assert_near,
    checkpointed,
    counting_flops,
    flops_of,
    seeded,
    selective,
    step,
)
from tests.support.calls import Calls, is_ours

pytestmark = pytest.mark.dispatch
aten = torch.ops.aten
MATMULS = [aten.mm.default, aten.addmm.default]
KINDS = {
    "plain": checkpointed,
    "reentrant": CHECKPOINTS["reentrant"],
    "recomputing_all": selective(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE),
    "saving_matmuls": selective(MATMULS),
    "saving_ours": selective(lambda _, op, *args, **kwargs: is_ours(op)),
}


def step_under(around):
    return lambda module, x: step(module, x, around(module))


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_changes_no_result(twins, kind):
    def observe(module, x):
        with Calls() as ops:
            results = step(module, x, KINDS[kind](module) if module is twins.ours else module)
        assert bool(ops.ours) == (module is twins.ours)
        return results

    assert_alike(twins, observe)


# Dropout and the others write to their own results, which such a policy forbids.
@over(having("experts"))
def test_a_policy_may_save_everything(twins):
    around, x = selective(lambda *_, **__: CheckpointPolicy.MUST_SAVE), twins.input()
    assert_near(seeded(step_under(around), twins.ours, x), seeded(step, twins.ours, x), 0)


@over_in_16_bits()
@pytest.mark.parametrize("kind", ["plain", "reentrant"])
def test_a_checkpoint_under_autocast_changes_no_bit(twins, kind):
    def observe(around):
        def cast(module):
            return torch.autocast(x.device.type, torch.bfloat16)(around(module))

        return seeded(step_under(cast), twins.ours, x)

    x = twins.input()
    result, expected = observe(KINDS[kind]), observe(lambda module: module)
    # A reentrant one's value is computed without gradients, and so perhaps by another kernel.
    assert_near(result.pop("value"), expected.pop("value"), 0.01 * (kind == "reentrant"))
    assert_near(result, expected, 0)


@over_in_16_bits(having("lora", but=["first_only"]))
def test_a_checkpoint_after_a_frozen_first_half_changes_no_bit(twins):
    def observe(around):
        torch.manual_seed(1)
        return step(module, x, torch.autocast(x.device.type, torch.bfloat16)(around(module)))

    module, x = twins.ours, twins.input()
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name.startswith("down") and "lora_" in name)
    assert_near(observe(checkpointed), observe(lambda module: module), 0)


def flops_of_a_step(twins, around=lambda module: module):
    return flops_of(seeded, step_under(around), twins.ours, twins.input())


@over(having("dense", "lora", but=["first_only", "recompute"]))
def test_a_checkpoint_does_not_repeat_the_last_matmul(twins):
    repeated = flops_of_a_step(twins, checkpointed) - flops_of_a_step(twins)
    assert 0 < repeated <= flops_of(twins.stock, twins.input()) - 2 * TOKENS * WIDTH * HIDDEN


@over(having(but=["opaque"]))
def test_a_policy_that_saves_our_ops_repeats_no_gemm(twins):
    assert flops_of_a_step(twins, KINDS["saving_ours"]) == flops_of_a_step(twins)


def every_other_matmul():
    seen = {False: 0, True: 0}

    def policy(context, op, *args, **kwargs):
        seen[context.is_recompute] += op in MATMULS
        return op in MATMULS and seen[context.is_recompute] % 2 == 1

    return policy


@over(having("dense", but=["recompute", "recipe"]))
@pytest.mark.parametrize("policy", [lambda: MATMULS, every_other_matmul], ids=["all", "half"])
def test_a_policy_saves_a_dense_mlps_matmuls_as_it_does_stocks(twins, policy):
    def observe(module, x):
        with counting_flops() as total:
            results = step(module, x, selective(policy())(module))
        return total(), results

    assert_alike(twins, observe)


@over(having("typical"))
@pytest.mark.parametrize("backends", [("triton", "auto"), ("auto", "triton")], ids=str)
def test_a_checkpoint_may_recompute_on_another_backend(twins, backends, triton_runs):
    def observe(module, x):
        def on_the_next_backend(x):
            with fa.backend(next(names)):
                return module(x)

        names = iter(backends)
        results = step(module, x, checkpointed(on_the_next_backend))
        assert next(names, None) is None
        return results

    assert_alike(twins.to(torch.bfloat16), observe)
