"""Patched LoRA blocks with hooks in checkpoints, PEFT's state under compilation, and FSDP2."""

import copy

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from tests.patching.blocks import HIDDEN, Block, Layer, llama
from tests.patching.peft_blocks import (
    ALL,
    BASES,
    WEIGHTS,
    adapted,
    assert_near,
    block_of,
    each_dropout,
    each_way,
    lora,
    lora_calls,
    on,
    results,
    some_input,
    twins,
)
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401


@pytest.fixture
def x(device):
    return some_input(device)


def accumulated(model, x, call):
    """A reentrant checkpoint does not support ``autograd.grad``."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    call(x).square().sum().backward()
    return {"x": x.grad} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("part", ["up", "up.base_layer", "down.lora_A.default"])
@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
def test_a_recomputation_repeats_the_forwards_choice(hooked_in, part, x):
    stock, patched, _ = twins(x, config=lora(lora_dropout=0.3))
    register = block_of(patched).get_submodule(part).register_forward_hook

    def call(x):
        handle = register(lambda *_: None) if hooked_in == "forward" else None
        value = checkpoint(patched, x, use_reentrant=False)
        handle.remove() if handle else register(lambda *_: None)
        return value

    with lora_calls() as calls:
        assert_near(accumulated(patched, x, call), accumulated(stock, x, stock), 1e-10)
    assert calls == [calls[0]] * 2
    assert (calls[0] == WEIGHTS) == (hooked_in == "backward")


def recording(graphs):
    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return backend


@pytest.mark.usefixtures("no_compiled_graphs")
@each_way
@each_dropout
@pytest.mark.parametrize("recompute", [False, True])
def test_layers_that_are_compiled_one_by_one_share_a_graph(recompute, p, way, x):
    layers = nn.Sequential(*(Layer(on(way, Block(llama))) for _ in range(3)))
    stock, patched, _ = twins(x, layers, lora(lora_dropout=p), recompute=recompute)
    backend = recording(graphs := [])
    for layer in block_of(patched):
        layer.compile(fullgraph=True, backend=backend)
    # Or on a GPU, a compiled checkpoint draws from generators of its own.
    with torch._inductor.config.patch(fallback_random=True):
        assert_near(results(patched, x), results(stock, x), 1e-10)
    (graph,) = graphs
    assert "fused_act" in graph
    assert "peft/tuners/lora/layer.py" not in graph  # which it would quote if it had traced that


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("own_layer", [False, True])
def test_a_compiled_block_follows_pefts_state(own_layer, x):
    block = fa.nn.GatedMLP(HIDDEN, 24) if own_layer else Block(llama)
    names = block._projections if own_layer else ALL
    stock = adapted(block.to(x), lora(names))
    stock.add_adapter("other", lora(names[1:], r=2))
    patched = copy.deepcopy(stock)
    if not own_layer:
        fa.patch(patched)
    block_of(patched).compile(fullgraph=True, backend="aot_eager")
    changes = [
        lambda model: None,
        lambda model: model.set_adapter("other"),
        lambda model: getattr(block_of(model), names[1]).set_scale("other", 0.5),
        lambda model: getattr(block_of(model), names[1]).set_scale("other", 0.25),
        lambda model: model.merge_adapter(),
    ]
    for change in changes:
        change(stock), change(patched)
        assert_near(results(patched, x), results(stock, x), 1e-10)


def sharded(*parts, **options):
    def shard(model):
        for name, module in reversed([*block_of(model).named_modules()]):
            if name.endswith(parts):
                fully_shard(module, mesh=mesh(2), **options)
        fully_shard(block_of(model), mesh=mesh(2), **options)
        return model

    return shard


WRAPPERS = {
    "ddp": (nn.parallel.DistributedDataParallel, [WEIGHTS]),
    "fsdp": (sharded(), [WEIGHTS]),
    "fsdp_bases": (sharded("base_layer"), [BASES]),
    "fsdp_adapters": (sharded("lora_A.default", "lora_B.default"), []),
    "fsdp_layers": (sharded("up"), [("bases", "101")]),
    "fsdp_float32": (sharded(mp_policy=MixedPrecisionPolicy(torch.float32)), [WEIGHTS]),
}


@pytest.mark.parametrize(("patch_first", "recompute"), [(False, False), (True, True)])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2)
def test_data_parallel_training(wrapper, patch_first, recompute):
    (wrap, expected), x = WRAPPERS[wrapper], some_input("cpu")
    stock, patched, _ = twins(x, recompute=recompute)
    if not patch_first:
        fa.unpatch(patched)
    model = wrap(patched)
    if not patch_first:
        assert ("LoRA" in str(fa.patch(model))) == bool(expected)
    with lora_calls() as calls:
        for _ in range(2):
            model(x[dist.get_rank()]).square().mean().backward()
            stock(x).square().mean().backward()
    assert list(dict.fromkeys(calls)) == expected
    ours, theirs = (
        {name: p.grad for name, p in each.named_parameters() if p.requires_grad}
        for each in (patched, stock)
    )
    whole = {name: g.full_tensor() if "fsdp" in wrapper else g for name, g in ours.items()}
    assert_near(whole, theirs, 1e-5 if "float32" in wrapper else 1e-10)
