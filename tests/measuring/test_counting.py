"""The calls that fa.compare counts as fused are those in which an op of ours runs."""

import copy

import pytest
import torch
from torch import nn

import fused_act as fa
from fused_act.patching import kernel_gaps
from tests.patching.blocks import HIDDEN, Block, fused_calls, is_served, llama, ungated
from tests.support.small_calls import IN_PYTHON, SHIPPED, use_limits

pytestmark = pytest.mark.dispatch


class WithOption(Block):
    def forward(self, x, unused=None):
        return llama(self, x)


class Widening(nn.Linear):
    def forward(self, x):
        return super().forward(x).double()


@pytest.fixture
def x(device):
    return torch.randn(8, HIDDEN, device=device)


def counts_of(model, step):
    (counts,) = fa.compare(model, step).calls.values()
    return dict(counts)


def test_calls_are_counted_by_block_and_by_reason(x):
    blocks = nn.ModuleList([WithOption(llama), WithOption(llama)])
    model = nn.ModuleDict({"blocks": blocks, "spare": Block(llama)}).to(x.device)
    result = fa.compare(model, lambda _: blocks[1](blocks[0](blocks[0].forward(x=blocks[0](x))), 1))
    assert result.calls == {
        "blocks.0": {"fused": 3},
        "blocks.1": {"the call passes more than x": 1},
        "spare": {},
    }
    assert str(result).splitlines()[-4:] == [
        "modules   calls  in one step",
        "blocks.*      3  fused",
        "blocks.*      1  declined: the call passes more than x",
        "spare         0  never called",
    ]


@pytest.mark.native
def test_the_registrys_calls_count_and_it_is_unwatched_afterwards(x):
    fa.patch(block := Block(ungated).to(x.device))
    assert is_served(block, x)
    plan = dict(vars(block._fused_act_plan))
    assert counts_of(block, lambda block: block(x)) == {"fused": 1}
    assert vars(block._fused_act_plan) == plan
    assert is_served(block, x)


@pytest.mark.parametrize("trains", [False, True])
def test_small_calls(trains, x, monkeypatch):
    """The registry takes some that Python would decline."""
    use_limits(monkeypatch, SHIPPED)
    block = Block(ungated).to(x.device)
    with torch.set_grad_enabled(trains):
        ((why, count),) = counts_of(block, lambda block: block(x)).items()
    assert count == 1
    assert why.startswith("it is too small" if IN_PYTHON else "fused")
    assert ("fused_act build" in why) == IN_PYTHON


def test_a_device_without_kernels(x, monkeypatch):
    monkeypatch.setattr(kernel_gaps, "_with_kernels", set())
    monkeypatch.setattr(kernel_gaps, "_lacks_kernels", lambda device: True)
    result = fa.compare(Block(llama).to(x.device), lambda block: block(x))
    assert result.calls == {"": {kernel_gaps.remedy(x.device.type): 1}}
    assert result.error == 0


def test_a_hook_that_the_step_adds(x):
    def step(block):
        with block.act.register_forward_hook(lambda *_: None):
            return block(x)

    (why,) = counts_of(Block(llama).to(x.device), step)
    assert why.startswith("a hook was added")


def test_operands_that_the_op_does_not_take(x):
    block = Block(llama, up=Widening(HIDDEN, 24), down=nn.Linear(24, HIDDEN).double()).to(x.device)
    (why,) = counts_of(block, lambda block: block(x))
    assert why.startswith("its operands' dtypes")
    fa.patch(block)
    assert not fused_calls(block, x)


def test_a_model_with_nothing_to_fuse(x, monkeypatch):
    monkeypatch.setattr("fused_act.measuring.turns._seconds", lambda *_: 1.0)
    with pytest.warns(UserWarning, match="nothing to fuse"):
        result = fa.compare(nn.Linear(HIDDEN, 2).to(x.device), lambda model: model(x))
    assert result.verdict == "No call was fused, so fa.patch gains nothing on this step."


@pytest.mark.usefixtures("no_compiled_graphs")
def test_a_compiled_model_has_one_graph_for_each_side(x):
    graphs = []
    block = Block(llama).to(x.device)
    model = torch.compile(block, backend=lambda graph, _: graphs.append(graph) or graph)
    assert counts_of(model, lambda model: model(x)) == {"fused": 1}
    assert ["fused_act" in graph.code for graph in graphs] == [False, True]


@pytest.mark.parametrize("with_lora", [False, True])
def test_experts(with_lora, device):
    peft = pytest.importorskip("peft")
    from tests.patching.own_experts import own, routed, up_first

    experts = own(up_first).to(device)
    model, (x, ids, weights) = nn.ModuleDict({"experts": experts}), routed(experts)
    if with_lora:
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        peft.inject_adapter_in_model(config, model)
    before = copy.copy(vars(experts))
    counts = counts_of(
        model, lambda m: sum(m.experts(x, each, weights) for each in (ids.short(), ids))
    )
    assert sorted((why[:12], n) for why, n in counts.items()) == [("fused", 1), ("its operands", 1)]
    assert vars(experts).keys() == before.keys()


def test_fp8_layers(device):
    from tests.patching import fp8_twins

    model, x = fp8_twins.layers("blocks", device)[0], fp8_twins.tokens(device, 4)
    fa.patch(model)  # since their own forward needs kernels from the Hub
    result = fa.compare(model, lambda model: model(x), recompute=True)
    assert result.calls == {"lone": {"fused": 1}, "mlp": {"fused": 1}}
    assert result.error < 0.01
