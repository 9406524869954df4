"""Patched models on two gloo ranks, beside the stock model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import fused_act as fa
from tests.ranks import mesh, on_ranks, pools  # noqa: F401
from tests.test_patch import HIDDEN, Block, clamped_after, llama


def each_child_too(model):
    for module in (model.gate, model.up, model.down, model):
        fully_shard(module, mesh=mesh(2))
    return model


def by_features(local):
    columns = parallel.ColwiseParallel(use_local_output=local)
    plan = {"gate": columns, "up": columns, "down": parallel.RowwiseParallel()}
    return lambda model: parallel.parallelize_module(model, mesh(2), plan)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=mesh(2)),
    "fsdp_each_child": each_child_too,
    "tp_local": by_features(local=True),
    "tp_dtensor": by_features(local=False),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("body", [llama, clamped_after])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2)
def test_a_patched_block_trains_as_the_stock_one(wrapper, body, patch_first):
    stock, x = Block(body).double(), 15 * torch.randn(2, 5, HIDDEN, dtype=torch.float64)
    del stock.packed
    block = copy.deepcopy(stock)
    if patch_first:
        assert fa.patch(block).patched
    model = WRAPPERS[wrapper](block)
    if not patch_first:
        assert fa.patch(model).patched
    rows = slice(None) if "tp" in wrapper else slice(dist.get_rank(), dist.get_rank() + 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        value = model(x[rows])
    assert any(event.name.startswith("fused_act") for event in profile.events())
    value.square().mean().backward()
    stock(x).square().mean().backward()
    torch.testing.assert_close(value, stock(x)[rows])
    for ours, theirs in zip(block.parameters(), stock.parameters(), strict=True):
        whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        torch.testing.assert_close(whole, theirs.grad)
