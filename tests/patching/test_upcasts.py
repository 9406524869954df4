"""A block that chooses its GEMMs' dtype keeps it, whether it is patched or compiled."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.compiler.cases import Pass
from tests.patching.own_experts import (
    WAYS,
    Own,
    clamped,
    families,
    fused_twin,
    moe,
    moe_calls,
    own,
    routed,
    step,
    transformers,
    use,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:fa.patch found nothing", "ignore:fused_act leaves", "ignore:.*CUDA is not available"
)
# A GEMM in bfloat16 errs by 4e-3. A float32 one changes the last bit of a few bfloat16 results.
KEPT = 5e-4
BF16 = torch.bfloat16


def without_autocast(x):
    return torch.autocast(x.device.type, enabled=False)


def by_float(m, x):
    h = F.linear(x.float(), m.up.weight.float(), m.up.bias.float())
    return F.linear(F.gelu(h), m.down.weight.float()).to(x.dtype)


def by_to(m, x):
    h = x.to(torch.float32) @ m.up.weight.to(dtype=torch.float32).T
    return (F.gelu(h) @ m.down.weight.to(h).T).type_as(x)


def in_the_first(m, x):
    return m.down(F.gelu(F.linear(x.float(), m.up.weight.float())).to(x.dtype))


def in_the_last(m, x):
    return F.linear(F.relu(m.up(x)).float(), m.down.weight.float())


def in_a_low_rank_term(m, x):
    a, b = m.up.weight[:8].float(), m.down.weight[:8].float()
    return m.down(F.relu(m.up(x) + (30 * x.float() @ a.T @ b).to(x.dtype)))


def by_float32_layers(m, x):
    return m.down(F.gelu(m.up(x.float()))).to(x.dtype)


def by_a_float32_last_layer(m, x):
    return m.down(F.relu(m.up(x)).float())


def outside_autocast(m, x):
    with without_autocast(x):
        return m.down(F.gelu(m.up(x.float())))


def first_outside_autocast(m, x):
    with without_autocast(x):
        h = m.up(x)
    return m.down(F.relu(h))


def last_outside_autocast(m, x):
    value = F.relu(m.up(x))
    with without_autocast(x):
        return m.down(value.float())


def checkpointed_outside_autocast(m, x):
    with without_autocast(x):
        return torch.utils.checkpoint.checkpoint(by_float32_layers, m, x, use_reentrant=False)


# The layers that are in bfloat16. A block without an entry has none, and runs under autocast.
NARROW = {
    **dict.fromkeys((by_float, by_to, in_the_first, in_the_last), ("up", "down")),
    in_a_low_rank_term: ("up", "down"),
    by_float32_layers: (),
    by_a_float32_last_layer: ("up",),
}
OUTSIDE = [outside_autocast, first_outside_autocast, last_outside_autocast]


@pytest.mark.parametrize("way", ["patch", "compile"])
@pytest.mark.parametrize("body", [*NARROW, *OUTSIDE, checkpointed_outside_autocast])
def test_a_dense_block(body, way, device, no_compiled_graphs):
    stock = type("Block", (nn.Module,), {"forward": body})()
    stock.up, stock.down = nn.Linear(64, 128), nn.Linear(128, 64)
    stock.to(device)
    for name in NARROW.get(body, ()):
        getattr(stock, name).to(BF16)
    x = torch.randn(64, 64, device=device, dtype=BF16 if body in NARROW else torch.float32)

    def results(module, run):
        with torch.autocast(device.type, BF16, enabled=body not in NARROW):
            y = run(x)
        weights = module.up.weight, module.down.weight
        return [y, *torch.autograd.grad(y.float().square().sum(), weights)]

    ours = copy.deepcopy(stock)
    if way == "patch":
        fa.patch(ours)
    run = ours if way == "patch" else torch.compile(ours, backend=Pass(), fullgraph=True)
    actual, expected = results(ours, run), results(stock, stock)
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    # Under autocast, torch.compile traces every backward with it.
    count = 1 if way == "compile" and body not in NARROW else 3
    assert families.worst_error(actual[:count], expected[:count]) < KEPT


def looped(widen=lambda t: t, context=contextlib.nullcontext):
    def forward(self, x, ids, weights):
        with context(x):
            h = torch.einsum("th,tkih->tki", widen(x), widen(self.gate_up_proj[ids]))
            y = widen(self.down_proj)[ids] @ self._apply_gate(h)[..., None]
        return (y[..., 0] * weights[..., None]).sum(1).to(x.dtype)

    kind = moe.use_experts_implementation(type("Looped", (Own,), {"forward": forward}))
    return own(clamped, kind, "eager")


def privacy_filter():
    module = pytest.importorskip(
        "transformers.models.openai_privacy_filter.modeling_openai_privacy_filter"
    )
    config = transformers.OpenAIPrivacyFilterConfig(
        hidden_size=16, intermediate_size=24, num_local_experts=4, experts_implementation="eager"
    )
    experts = module.OpenAIPrivacyFilterExperts(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.25)
    return experts


UPCASTING = {
    "privacy_filter": privacy_filter,
    "to": lambda: looped(lambda t: t.to(torch.float32)),
    "only_bfloat16": lambda: looped(lambda t: t.float() if t.dtype == BF16 else t),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", UPCASTING)
def test_experts_that_upcast(name, way, device):
    stock = UPCASTING[name]().to(device)
    ours = fused_twin(stock, way)
    assert moe_calls(ours, *routed(stock)) == 1  # in float32, where it changes nothing
    inputs = routed(stock.to(BF16), 1.0)
    assert families.worst_error(step(ours.to(BF16), *inputs), step(stock, *inputs)) < KEPT


def test_the_report_and_a_warning_say_why(device):
    stock = privacy_filter().to(device, BF16)
    reason = fa.patch(copy.deepcopy(stock)).skipped[""]
    assert reason == "its forward multiplies torch.bfloat16 weights in another dtype"
    with pytest.warns(UserWarning, match="own forward with torch.bfloat16 or torch.float16, "):
        fused_twin(stock, "fused_act")(*routed(stock))
    use("grouped_mm", stock)  # which does not upcast
    assert moe_calls(fused_twin(stock), *routed(stock)) == 1


@pytest.mark.parametrize("way", WAYS)
def test_experts_that_turn_autocast_off(way, device):
    stock = looped(context=without_autocast).to(device)
    ours, inputs = fused_twin(stock, way), routed(stock, 1.0)
    assert moe_calls(ours, *inputs) == 1
    with torch.autocast(device.type, BF16):
        assert families.worst_error([ours(*inputs)], [stock(*inputs)]) < KEPT


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_experts_that_name_the_device_of_autocast(device_type):
    experts = looped(context=lambda _: torch.autocast(device_type, enabled=False))
    assert "(not under autocast, which its forward overrides)" in str(fa.patch(experts))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fusable", [False, True])
def test_compiled_experts_that_upcast(fusable, way, device, no_compiled_graphs):
    stock = UPCASTING["to"]().to(device, BF16)
    stock.act_fn = stock.act_fn if fusable else nn.Softmax(-1)
    ours, inputs = fused_twin(stock, way), routed(stock, 1.0)
    ours.compile(backend="aot_eager", fullgraph=True)
    assert families.worst_error(step(ours, *inputs), step(stock, *inputs)) < KEPT
