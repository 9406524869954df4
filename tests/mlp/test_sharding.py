"""Every form on two gloo ranks, beside its stock twin in one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.func import functional_call

import fused_act as fa
from fused_act.ops.mlp import token_tiles
from tests.mlp.forms import FORMS, make_twins
from tests.mlp.observing import (
    TOLERANCES,
    assert_near,
    loss_of,
    seeded,
    step,
    trainable,
)
from tests.support.dtensors import S0, S1, R, collectives, spread, whole
from tests.support.plans import own_plans
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401

pytestmark = pytest.mark.dispatch
TOLERANCE = TOLERANCES[torch.float64]
WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda module: fully_shard(module, mesh=mesh(2), reshard_after_forward=True),
}


@pytest.mark.parametrize("tokens", [(10, 7), (10, 0)], ids=["uneven", "one_is_idle"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", FORMS)
@on_ranks(2)
def test_data_parallel_training(name, wrapper, tokens):
    def backward(module, x):
        loss_of(module(x)).backward()
        return x.grad

    twins, rank = make_twins(name).to(torch.float64), dist.get_rank()
    for module in twins.stock, twins.ours:
        if twins.form.has("learnable"):  # FSDP takes no scalar.
            module.act.beta = nn.Parameter(module.act.beta.detach()[None])
    model = WRAPPERS[wrapper](twins.ours)
    # A parameter without a gradient would fail the second step.
    for inputs in [[twins.input(count) for count in tokens] for _ in range(2)]:
        expected = [seeded(backward, twins.stock, x) for x in inputs]
        assert_near(seeded(backward, model, inputs[rank]), expected[rank], TOLERANCE)
    averages = {name: p.grad / 2 for name, p in trainable(twins.stock).items()}
    assert_near({n: whole(p.grad) for n, p in trainable(twins.ours).items()}, averages, TOLERANCE)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2)
def test_data_parallel_training_rounds_to_fp8_as_one_process_does(wrapper):
    """The forms are too small to gain, but this backend follows the recipe at any size."""

    def gradients(fp8, inputs, wrap=lambda module: module):
        torch.manual_seed(0)
        model = wrap(layer := fa.nn.GatedMLP(128, 256, fp8=fp8))
        with fa.backend("torch"):
            for x in inputs:
                (model(x).square().sum() / len(inputs)).backward()
        return torch.cat([whole(p.grad).flatten() for p in layer.parameters()])

    inputs = torch.randn(2, 130, 128, generator=torch.Generator().manual_seed(0))
    actual = gradients(True, inputs[dist.get_rank(), None], WRAPPERS[wrapper])
    assert torch.dist(actual, gradients(True, inputs)) < 1e-5 * actual.norm()
    assert 0.01 < torch.dist(actual, gradients(False, inputs)) / actual.norm() < 0.1


@on_ranks(2)
def test_tiles_add_no_collective_to_projections_that_are_sharded_apart():
    def run(least_rows):
        model, twins = make_twins("patched_gated").ours, make_twins("patched_gated")
        fa.patch(model, recompute=True)
        for module in model.gate_proj, model.up_proj, model.down_proj, model:
            WRAPPERS["fsdp"](module)
        x = twins.input((100, 5000)[dist.get_rank()])
        with pytest.MonkeyPatch.context() as patch, own_plans(), collectives() as counts:
            patch.setattr(token_tiles, "BYTES_ELSEWHERE", 1)
            patch.setattr(token_tiles, "LEAST_ROWS_OF_A_WEIGHT", least_rows)
            found = seeded(step, model, x)
        assert_near(found["x"], seeded(step, twins.stock, x)["x"], TOLERANCES[x.dtype])
        return counts

    assert run(128) == run(10**6) != {}


def by_features(name):
    """Tensor parallelism: the first projections by their outputs, and the last by its inputs."""
    if name.startswith("down"):
        return S1 if name.endswith("weight") and "lora_B" not in name else R
    return R if name == "x" or "lora_A" in name else S0


PLACEMENTS = {
    "replicated": lambda name: R,
    "by_tokens": lambda name: S0 if name == "x" else R,
    "by_features": by_features,
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", ["pair", "ungated", "linear_act", "lora", "lora_linear_act"])
@on_ranks(2)
def test_dtensors(name, placement):
    twins, place = make_twins(name).to(torch.float64), PLACEMENTS[placement]
    x = twins.input(4)
    expected = seeded(step, twins.stock, x)
    named = {"x": x, **dict(twins.ours.named_parameters())}
    leaves = {name: spread(t.detach(), place(name)).requires_grad_() for name, t in named.items()}
    x, own = leaves["x"], {name: t for name, t in leaves.items() if name != "x"}
    value = whole(functional_call(twins.ours, own, x))
    loss_of(value).backward()
    results = {"value": value} | {name: whole(t.grad) for name, t in leaves.items()}
    assert_near(results, expected, TOLERANCE)
    with torch.inference_mode():
        assert_near(whole(functional_call(twins.ours, own, x)), expected["value"], TOLERANCE)
    if name == "lora":
        check_the_op_itself(twins.ours, own, x, expected["value"])


def check_the_op_itself(module, tensors, x, expected):
    def of(layer, *names):
        return [tensors[f"{layer}.{name}"] for name in names]

    base, factors = ("weight", "bias"), ("lora_A.default.weight", "lora_B.default.weight")
    first = of("first.0", *base) + of("first.1", *base)
    first += of("first.0", *factors) + of("first.1", *factors)
    scales = [layer.scaling["default"] for layer in (*module.first, module.down)]
    value = torch.ops.fused_act.lora_mlp(
        x, *first, *of("down", *base, *factors), [], activation="swiglu", lora_scales=scales
    )
    assert_near(whole(value), expected, TOLERANCE)
