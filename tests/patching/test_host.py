"""A patched block runs its own forward where the host's time decides, and ours is longer."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_act as fa
from tests.patching.blocks import BLOCKS, HIDDEN, Block, assert_same, large_input, llama, pair
from tests.support.calls import Calls
from tests.support.plans import own_plans
from tests.support.small_calls import IN_PYTHON, SHIPPED, use_limits

pytestmark = pytest.mark.dispatch
LIMIT = 1000 * HIDDEN**2  # a thousand tokens


@pytest.fixture
def x(device, monkeypatch):
    use_limits(monkeypatch, SHIPPED._replace(eager=LIMIT, selective=8 * LIMIT))
    return large_input(device)


def is_fused(module, x, grad):
    """Asks a profiler, since a mode would send the call through Python."""
    with torch.set_grad_enabled(grad), profile(activities=[ProfilerActivity.CPU]) as recorded:
        module(x)
    return any(event.name.startswith("fused_act") for event in recorded.events())


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["llama", "chunked", "in_place", "gpt_oss"])
def test_small_calls_need_the_registry_or_many_steps(name, grad, x):
    stock, patched, report = pair(BLOCKS[name][0], x)
    wins = not IN_PYTHON or name == "gpt_oss"
    assert is_fused(patched, x, grad) == wins
    assert ("python -m fused_act build" in repr(report)) == (not wins)
    assert is_fused(patched, x.repeat(1000, 1, 1), grad)
    assert_same(patched, stock, x)


@pytest.mark.parametrize(("tokens", "fused"), [(7999, False), (8000, True)])
def test_a_selective_checkpoint_needs_a_larger_call(tokens, fused, x):
    stock, patched, _ = pair(lambda: Block(llama), x)
    x = x.new_empty(tokens, HIDDEN).normal_().requires_grad_()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    selective = partial(checkpoint, patched, use_reentrant=False, context_fn=contexts)
    assert is_fused(selective, x, grad=True) == fused
    gradients = [torch.autograd.grad(block(x).sum(), x) for block in (selective, stock)]
    torch.testing.assert_close(*gradients)


def test_recompute_is_never_given_up(x):
    _, patched, _ = pair(lambda: Block(llama), x, recompute=True)
    assert is_fused(patched, x, grad=True)


def test_an_activation_alone_saves_too_few_launches_in_inference(x):
    block = Block(llama).to(x)
    block.gate.register_forward_hook(lambda *_: None)
    fa.patch(block)
    assert (is_fused(block, x, False), is_fused(block, x, True)) == (False, not IN_PYTHON)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 4096])
def test_a_cuda_graph_is_fused_though_its_warm_up_was_not(tokens, monkeypatch, device):
    use_limits(monkeypatch, SHIPPED)
    block = nn.Sequential(nn.Linear(256, 2048), nn.Hardswish(), nn.Linear(2048, 256))
    block.to(device, torch.bfloat16)
    x = torch.randn(tokens, 256, device=device, dtype=torch.bfloat16, requires_grad=True)

    def step():
        value = block(x)
        return value, *torch.autograd.grad(value, [x, *block.parameters()], value.detach())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with own_plans(), torch.cuda.stream(stream):
        expected = [result.detach() for result in step()]
        fa.patch(block)
        step()
        with torch.cuda.graph(graph, stream=stream), Calls() as captured:
            replayed = step()
    graph.replay()
    assert captured.ours
    for result, exact in zip(replayed, expected):
        assert (result.float() - exact).norm() <= 0.02 * exact.float().norm()
