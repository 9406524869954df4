"""The compiler back end under DDP and FSDP2 on two gloo ranks, beside the eager model."""

import copy
import logging
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fused_act.compiler import compile_graph
from tests.compiler.cases import Pass
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401

pytest.importorskip("transformers", reason="needs transformers")

from tests.compiler.models import Fused, assert_close, assert_fused, results, tiny


@on_ranks(2)
def test_layers_that_are_compiled_and_then_sharded():
    model, inputs, _ = tiny("llama", "cpu")
    batches = [inputs | {"input_ids": row[None]} for row in inputs["input_ids"]]
    each = [results(model, batch) for batch in batches]
    expected = {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}
    expected["output"] = each[dist.get_rank()]["output"]

    backend = Pass()
    for layer in model.model.layers:
        layer.compile(backend=backend)
        fully_shard(layer, mesh=mesh(2))
    fully_shard(model, mesh=mesh(2))
    for _ in range(2):  # the second step gathers the weights into memory that was freed
        sharded = results(model, batches[dist.get_rank()])
        whole = {name: t if name == "output" else t.full_tensor() for name, t in sharded.items()}
        assert_close(whole, expected)
    assert_fused(backend.lines, Fused(1))


def under_ddp(model):
    """Each weight fills a bucket, as a large model's does."""
    torch.compiler.reset()
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1
    return DistributedDataParallel(model, bucket_cap_mb=1e-4)


class Stack(torch.nn.ModuleList):
    def forward(self, x):
        for mlp in self:
            x = x + mlp(x)
        return x


def llama_mlps():
    return Stack(layer.mlp for layer in tiny("llama", "cpu")[0].model.layers)


@pytest.mark.parametrize(("dynamic", "autocast"), [(False, False), (True, True)])
@on_ranks(2)
def test_ddp_cuts_the_graph_between_fused_mlps(dynamic, autocast):
    stock, log = llama_mlps(), Pass()
    ours = copy.deepcopy(stock)
    compiled = torch.compile(under_ddp(ours), backend="fused_act", dynamic=dynamic)
    logger = logging.getLogger("fused_act.compiler")
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    for tokens in (5, 7)[: 1 + dynamic]:
        xs = torch.randn(2, 3, tokens, stock[0].hidden_size)
        for model in (stock, ours):
            model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            y, expected = compiled(xs[dist.get_rank()]), stock(xs)
        y.square().mean().backward()
        expected.square().mean().backward()
        gradients = ({name: p.grad for name, p in m.named_parameters()} for m in (ours, stock))
        assert_close(*gradients, tolerance=2e-2 if autocast else 1e-4)
    logger.removeHandler(log)
    assert_fused(log.lines, Fused(2))
    # The last MLP has a node of its own, so its gradients are reduced while the first's are made.
    nodes, pending = set(), [y.grad_fn]
    while pending:
        nodes.add(node := pending.pop())
        pending += [each for each, _ in node.next_functions if each]
    assert sum("CompiledFunction" in node.name() for node in nodes) >= 2


@on_ranks(2)
def test_a_back_end_that_gets_only_ddps_pieces_warns_once():
    model = llama_mlps()
    compiled = torch.compile(under_ddp(model), backend=lambda *graph: compile_graph(*graph))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(torch.randn(5, model[0].hidden_size)).sum().backward()
    assert sum("call fa.patch(model) first" in str(each.message) for each in caught) == 1
