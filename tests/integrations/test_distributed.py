"""Layers under DDP, FSDP2 and tensor parallelism on gloo ranks, against a single process."""

import collections
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

import fused_act as fa
from tests.support import learnable
from tests.support.dtensors import S0, close, collectives, randn, whole
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401


def make_model(kind):
    snake = learnable.snake.module(alpha=1 + torch.rand(12))
    makers = {
        "gated": lambda: fa.nn.GatedMLP(6, 12, bias=True),
        "recomputed": lambda: fa.nn.GatedMLP(6, 12, "geglu", recompute=True),
        "plain": lambda: fa.nn.MLP(6, 12),
        "learnable": lambda: fa.nn.MLP(6, 12, snake),
        "layer": lambda: nn.Sequential(
            collections.OrderedDict(fc1=nn.Linear(6, 12), activation=snake, fc2=nn.Linear(12, 6))
        ),
    }
    return makers[kind]().double()


MODELS = ["gated", "recomputed", "plain", "learnable", "layer"]


def compare_training(model, reference, replicas=1, replica=0):
    """Two steps, in which each replica has its part of the batch."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for _ in range(2):
        x = randn(4, 3, 6).requires_grad_()
        expected = reference(x)
        expected.square().mean().backward()
        part = x.detach().chunk(replicas)[replica].requires_grad_()
        value = whole(model(part))
        value.square().mean().backward()
        close(value, expected.chunk(replicas)[replica])
        close(part.grad / replicas, x.grad.chunk(replicas)[replica])
        close([whole(p.grad) for p in model.parameters()], [p.grad for p in reference.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.dispatch
@on_ranks(2)
def test_ddp(kind):
    reference = make_model(kind)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference))
    compare_training(model, reference, 2, dist.get_rank())


@pytest.mark.parametrize("each_child", [False, True])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.dispatch
@on_ranks(2)
def test_fsdp(kind, each_child):
    reference = make_model(kind)
    model = copy.deepcopy(reference)
    for module in (*(model.children() if each_child else ()), model):
        fully_shard(module, mesh=mesh(2), reshard_after_forward=True)
    compare_training(model, reference, 2, dist.get_rank())


@on_ranks(2)
def test_fsdp_initialises_from_the_meta_device():
    alpha = torch.arange(1.0, 14.0)
    with torch.device("meta"):
        model = fa.nn.MLP(6, 13, learnable.snake.module(alpha=alpha)).to("meta")
    fully_shard(model, mesh=mesh(2))
    model.to_empty(device="cpu").reset_parameters()
    close(whole(model.activation.alpha), alpha)


def parallelized(reference, on, use_local_output):
    model, plan = copy.deepcopy(reference), {}
    for name, child in model.named_children():
        if isinstance(child, nn.Linear):
            style = RowwiseParallel if name in ("down_proj", "fc2") else ColwiseParallel
            plan[name] = style(use_local_output=use_local_output)
        else:
            child.alpha = nn.Parameter(distribute_tensor(child.alpha.detach(), on, [S0]))
    return parallelize_module(model, on, plan)


@pytest.mark.parametrize(
    ("kind", "use_local_output"),
    [*itertools.product(MODELS, [False]), *itertools.product(MODELS[:3], [True])],
)
@pytest.mark.dispatch
@on_ranks(2)
def test_tensor_parallelism(kind, use_local_output):
    reference = make_model(kind)
    model = parallelized(reference, mesh(2), use_local_output)
    compare_training(model, reference)

    model.recompute = False  # CommDebugMode loses track of modules that run in the backward
    # One sum of the result, and one of x's gradient for each matmul that takes x.
    with collectives() as forward:
        loss = whole(model(randn(4, 6).requires_grad_())).sum()
    with collectives() as backward:
        loss.backward()
    assert forward == {"all_reduce": 1}, forward
    assert backward == {"all_reduce": 2 if isinstance(model, fa.nn.GatedMLP) else 1}, backward


@on_ranks(2)
def test_a_sharded_parameter_refuses_local_outputs():
    model = parallelized(make_model("learnable"), mesh(2), use_local_output=True)
    with pytest.raises(TypeError, match="is mixed with DTensors"):
        model(randn(4, 6))


@pytest.mark.dispatch
@on_ranks(2)
def test_compiled_tensor_parallelism():
    reference = make_model("gated")
    model = parallelized(reference, mesh(2), use_local_output=False)
    compare_training(torch.compile(model, backend="aot_eager", fullgraph=True), reference)


@pytest.mark.parametrize("kind", ["gated", "learnable"])
@on_ranks(4)
def test_fsdp_over_tensor_parallelism(kind):
    on, reference = mesh(2, 2, names=("data", "tensor")), make_model(kind)
    model = parallelized(reference, on["tensor"], use_local_output=False)
    fully_shard(model, mesh=on["data"])
    compare_training(model, reference, 2, on["data"].get_local_rank())
