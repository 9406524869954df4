"""Patched models on two gloo ranks and on one of NCCL, beside the stock model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import fused_act as fa
from tests.patching.blocks import HIDDEN, Block, clamped_after, llama
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401


def each_child_too(model, on):
    for module in (model.gate, model.up, model.down, model):
        fully_shard(module, mesh=on)
    return model


def by_features(local):
    columns = parallel.ColwiseParallel(use_local_output=local)
    plan = {"gate": columns, "up": columns, "down": parallel.RowwiseParallel()}
    return lambda model, on: parallel.parallelize_module(model, on, plan)


WRAPPERS = {
    "ddp": lambda model, on: nn.parallel.DistributedDataParallel(model),
    "fsdp": lambda model, on: fully_shard(model, mesh=on),
    "fsdp_each_child": each_child_too,
    "tp_local": by_features(local=True),
    "tp_dtensor": by_features(local=False),
}


def compare_training(wrapper, body, patch_first, on, dtype, **tolerances):
    stock = Block(body).to(on.device_type, dtype)
    x = 15 * torch.randn(on.size(), 5, HIDDEN, device=on.device_type, dtype=dtype)
    del stock.packed
    block = copy.deepcopy(stock)
    if patch_first:
        assert fa.patch(block).patched
    model = WRAPPERS[wrapper](block, on)
    if not patch_first:
        assert fa.patch(model).patched
    rows = slice(None) if "tp" in wrapper else slice(dist.get_rank(), dist.get_rank() + 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x[rows]).square().mean().div(2).backward()
    assert any(event.name.startswith("fused_act") for event in profile.events())
    value = model(x[rows])  # again, as the dispatcher is skipped only outside a profile
    value.square().mean().div(2).backward()
    torch.testing.assert_close(value, stock(x)[rows], **tolerances)
    stock(x).square().mean().backward()
    for ours, theirs in zip(block.parameters(), stock.parameters(), strict=True):
        whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        torch.testing.assert_close(whole, theirs.grad, **tolerances)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("body", [llama, clamped_after])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2)
def test_a_patched_block_trains_as_the_stock_one(wrapper, body, patch_first):
    compare_training(wrapper, body, patch_first, mesh(2), torch.float64)


@pytest.mark.gpu
def test_the_kernels_under_every_wrapper_on_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        on = dist.device_mesh.init_device_mesh("cuda", (1,))
        for wrapper in WRAPPERS:
            compare_training(wrapper, llama, True, on, torch.float32, rtol=1e-4, atol=1e-3)
    finally:
        dist.destroy_process_group()
