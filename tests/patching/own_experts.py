"""Stacked experts with gates of their own, and checks of a fused copy against the stock one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa

transformers = pytest.importorskip("transformers", reason="needs transformers")
families = pytest.importorskip("tests.patching.families")
moe = pytest.importorskip("transformers.integrations.moe")
routed, step, moe_calls = families.routed, families.experts_step, families.moe_calls

IMPLEMENTATIONS = ["eager", "batched_mm", "grouped_mm"]
WAYS = ["patch", "fused_act"]


@moe.use_experts_implementation
class Own(nn.Module):
    """Experts whose gate is `body(self, packed)`."""

    def __init__(self, config, body, **members):
        super().__init__()
        self.num_experts, self.body, self.limit = 4, body, 5.0
        self.gate_up_proj = nn.Parameter(torch.randn(4, 48, 16) / 4)
        self.down_proj = nn.Parameter(torch.randn(4, 16, 24) / 4)
        for name, member in ({"act_fn": nn.SiLU()} | members).items():
            setattr(self, name, member)

    def _apply_gate(self, packed):
        return self.body(self, packed)

    def forward(self, x, ids, weights):
        value = self._apply_gate(torch.einsum("th,tkih->tki", x, self.gate_up_proj[ids]))
        return torch.einsum("tki,tkhi,tk->th", value, self.down_proj[ids], weights)


def clamped(m, h):
    gate, up = h.chunk(2, -1)
    return m.act_fn(gate.clamp(max=m.limit)) * up


def up_first(m, h):
    up, gate = h.split(24, dim=-1)
    return up * m.act_fn(gate)


def learned(m, h):
    gate, up = h.chunk(2, -1)
    return gate * torch.sigmoid(m.log_beta.exp() * gate) * up


def normed(m, h):
    return F.layer_norm(clamped(m, h), [24])


def own(body, kind=Own, implementation="grouped_mm", **members):
    config = transformers.PreTrainedConfig(experts_implementation=implementation)
    return kind(config, body, **members)


def use(implementation, *modules):
    for module in modules:
        module.config._experts_implementation = implementation


def fused_twin(stock, way="patch", **options):
    twin = copy.deepcopy(stock)
    if way == "patch":
        fa.patch(twin, **options)
    elif isinstance(twin, transformers.PreTrainedModel):
        twin.set_experts_implementation(way)
    else:
        use(way, twin)
    return twin


def assert_same(ours, stock, inputs=None):
    inputs = inputs or routed(stock)
    assert families.worst_error(step(ours, *inputs), step(stock, *inputs)) < 2e-5


def assert_fused(ours, stock):
    assert_same(ours, stock)
    assert moe_calls(ours, *routed(stock)) == 1
