"""Experts on two gloo ranks, beside the same experts in one process."""

import copy
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import fused_act as fa
from tests.support.calls import Calls
from tests.support.environment import ROOT
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401

EXPERTS, HIDDEN, WIDTH = 6, 16, 24


def documented_example():
    page = (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"## Expert parallelism\n.*?```py\n(.*?)```", page, re.S)[1], namespace)
    return namespace["expert_parallel_moe"]


def in_one_process(x, ids, weights, w_in, w_out):
    gate, up = torch.einsum("th,tkih->tki", x, w_in[ids]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, w_out[ids], weights)


@pytest.mark.parametrize(
    ("tokens", "chosen"),
    [((7, 12), EXPERTS), ((7, 12), EXPERTS // 2), ((0, 9), EXPERTS), ((9, 0), EXPERTS // 2)],
    ids=["uneven", "one_receives_none", "one_sends_none", "one_is_idle"],
)
@on_ranks(2)
def test_the_documented_all_to_all(tokens, chosen):
    rank, count = dist.get_rank(), sum(tokens)
    ids = torch.rand(count, chosen).argsort()[:, :2]
    shapes = (count, HIDDEN), ids.shape, (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def own_parts(x, weights, w_in, w_out):
        return [t.split(tokens)[rank] for t in (x, weights)] + [
            t.chunk(2)[rank] for t in (w_in, w_out)
        ]

    local = [part.detach().requires_grad_() for part in own_parts(*whole)]
    y = documented_example()(local[0], ids.split(tokens)[rank], *local[1:])
    expected = in_one_process(whole[0], ids, *whole[1:])
    torch.testing.assert_close(y, expected.split(tokens)[rank], rtol=1e-9, atol=1e-9)
    gradients = torch.autograd.grad(y.square().sum(), local)
    expected = own_parts(*torch.autograd.grad(expected.square().sum(), whole))
    torch.testing.assert_close(list(gradients), expected, rtol=1e-9, atol=1e-7)


def whole_gradients(module):
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    return {k: g.full_tensor() if hasattr(g, "full_tensor") else g for k, g in gradients.items()}


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_the_layer_under_data_parallelism(wrapper):
    alone = fa.nn.Experts(EXPERTS, HIDDEN, WIDTH, bias=True, dtype=torch.float64)
    layer = copy.deepcopy(alone)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(layer)
    else:
        model = fully_shard(layer, mesh=mesh(2))
    x = torch.randn(2, 5, HIDDEN, dtype=torch.float64)
    inputs = x, torch.randint(EXPERTS, (2, 5, 2)), torch.rand(2, 5, 2)
    model(*(tensor[dist.get_rank()] for tensor in inputs)).square().mean().backward()
    alone(*inputs).square().mean().backward()
    torch.testing.assert_close(
        whole_gradients(layer), whole_gradients(alone), rtol=1e-9, atol=1e-12
    )


def sharded(stock, plan, **options):
    """Loads the model as a user would, with one of transformers' own plans."""
    from transformers.distributed import DistributedConfig

    if plan == "tensor":
        styles = {".gate_up_proj": "packed_colwise", ".down_proj": "rowwise", "": "moe_tp_experts"}
        rules = {f"model.layers.*.mlp.experts{name}": style for name, style in styles.items()}
        settings = {"tp_plan": rules}
    elif hasattr(DistributedConfig, "ep_size"):
        settings = {"ep_size": 2, "tp_plan": {}}
    else:
        settings = {"enable_expert_parallel": True}
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        stock.save_pretrained(folders[0])
        dist.barrier()
        config = DistributedConfig(tp_size=2, **settings)
        model = type(stock).from_pretrained(folders[0], distributed_config=config, **options)
        dist.barrier()
    return model


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would take a GPU for each rank")
@pytest.mark.parametrize(
    ("family", "plan", "way"),
    [
        ("qwen3_moe", "tensor", "patch"),
        ("qwen3_moe", "experts", "patch"),
        ("qwen3_moe", "experts", "fused_act"),
        ("gpt_oss", "experts", "patch"),
    ],
)
@on_ranks(2)
def test_transformers_parallelism(family, plan, way):
    from tests.patching import families

    def fused_calls():
        with Calls() as calls, torch.no_grad():
            logits = model(tokens).logits
        assert families.worst_error([logits], [expected["logits"]]) < 2e-5
        return calls.ours.count("moe")

    def local_results():
        results = families.logits_and_gradients(model, tokens).items()
        return {name: t.to_local() if hasattr(t, "to_local") else t for name, t in results}

    stock, tokens = families.tiny_model(family), torch.randint(3, 100, (2, 8))
    expected = families.logits_and_gradients(stock, tokens)
    model = sharded(stock, plan, experts_implementation=None if way == "patch" else way)
    assert hasattr(model.model.layers[0].mlp.experts.down_proj, "full_tensor")
    if way == "patch":
        assert "model.layers.0.mlp.experts" in fa.patch(model).patched
    assert fused_calls() == 2
    ours = local_results()
    for name in ("model.embed_tokens.weight", "model.layers.0.post_attention_layernorm.weight"):
        assert families.worst_error([ours[name]], [expected[name]]) < 1e-4
    fa.unpatch(model)
    model.set_experts_implementation("grouped_mm")
    assert fused_calls() == 0
    theirs = local_results()
    names = [name for name in theirs if ".mlp." in name]
    assert families.worst_error(*([t[name] for name in names] for t in (ours, theirs))) < 1e-4
