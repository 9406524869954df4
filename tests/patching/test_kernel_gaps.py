"""On a device without a kernel of ours, a patched module runs its own forward."""

import copy
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from fused_act.backends import select
from fused_act.patching import kernel_gaps
from tests.patching import own_experts, peft_blocks
from tests.patching.blocks import (
    BLOCKS,
    Block,
    assert_same,
    compiled_with_ops,
    fused_calls,
    is_served,
    large_input,
    llama,
    pair,
    step,
    ungated,
)
from tests.support.environment import HAS_GPU

KINDS = ("dense", "lora", "patched experts", "experts by name")


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(select, "has_kernels", lambda device: False)
    monkeypatch.setattr(kernel_gaps, "_with_kernels", set())
    kernel_gaps._auto_has_kernels.cache_clear()
    yield
    kernel_gaps._auto_has_kernels.cache_clear()


def twins(kind, device, **options):
    """The stock module, ours and their inputs."""
    x = large_input(device)
    if kind == "dense":
        return *pair(lambda: Block(llama), x, **options)[:2], [x.requires_grad_()]
    if kind == "lora":
        models = peft_blocks.twins(x, **options)[:2]
        return *map(peft_blocks.block_of, models), [x.requires_grad_()]
    stock = own_experts.own(own_experts.clamped).to(device)
    way = "patch" if kind == "patched experts" else "fused_act"
    x, *routing = own_experts.routed(stock)
    return stock, own_experts.fused_twin(stock, way, **options), [x.requires_grad_(), *routing]


def is_fused(module, inputs):
    """Asks a profiler, since a mode would keep the call from the registry."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
        module(*inputs)
    return any("fused_act::" in event.name for event in recorded.events())


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_named_back_end_fuses(kind, no_kernels, device):
    stock, ours, inputs = twins(kind, device)
    with fa.backend("torch"):
        assert is_fused(ours, inputs)
    assert not is_fused(ours, inputs)
    torch.testing.assert_close(ours(*inputs), stock(*inputs))


@pytest.mark.native
def test_the_registry_does_not_serve_it_though_it_has_before(request, device):
    x = large_input(device).float()
    stock, patched, _ = pair(lambda: Block(ungated), x)
    assert is_served(patched, x)
    request.getfixturevalue("no_kernels")
    assert not is_fused(patched, [x])
    torch.testing.assert_close(step(patched, x), step(stock, x), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_recompute_is_fused_only_with_gradients(kind, no_kernels, device):
    _, ours, inputs = twins(kind, device, recompute=True)
    assert is_fused(ours, inputs)
    with torch.no_grad():
        assert not is_fused(ours, inputs)


@pytest.mark.parametrize("backends", [("auto", "torch"), ("torch", "auto")], ids="-".join)
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_repeats_its_forward_under_another_back_end(kind, backends, no_kernels):
    """On the CPU, where a backward stays on this thread and so sees its back end."""
    stock, ours, inputs = twins(kind, "cpu")
    with fa.backend(backends[0]):
        y = checkpoint(ours, *inputs, use_reentrant=False)
    with fa.backend(backends[1]):
        (actual,) = torch.autograd.grad(y.sum(), inputs[0])
    (expected,) = torch.autograd.grad(stock(*inputs).sum(), inputs[0])
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_graph_follows_the_back_end(kind, no_kernels, no_compiled_graphs, device):
    stock, ours, inputs = twins(kind, device)
    if "experts" in kind:  # whose grouped matmul compiles only in bfloat16
        stock, ours, inputs[0] = stock.bfloat16(), ours.bfloat16(), inputs[0].bfloat16().detach()
    compiled, graphs = compiled_with_ops(ours)
    torch.testing.assert_close(compiled(*inputs), stock(*inputs))
    with fa.backend("torch"):
        compiled(*inputs)
    compiled(*inputs)
    assert list(map(bool, graphs)) == [False, True]


@pytest.mark.parametrize(
    ("device_type", "remedy"), [("cpu", "install a C++ compiler"), ("meta", "move the model")]
)
@pytest.mark.parametrize("recompute", [False, True])
def test_the_report_gives_the_reason_and_a_remedy(device_type, remedy, recompute, no_kernels):
    """The meta device stands in for one such as MPS."""
    experts = own_experts.own(own_experts.clamped)
    model = torch.nn.ModuleList([Block(llama), experts]).to(device_type)
    report = pickle.loads(pickle.dumps(fa.patch(model, recompute=recompute)))
    assert report.patched == ["0", "1"]
    _, *rows, last = repr(report).splitlines()
    calls = " in calls without gradients" * recompute
    ending = f"(no kernel on {device_type}: it runs its own forward{calls})"
    assert [row.endswith(ending) for row in rows] == [True, True]
    assert last.startswith(f"fused_act has no kernel on {device_type}: {remedy}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_cpu_with_a_compiler_fuses_even_one_token(dtype):
    x = large_input("cpu")[0, :1].to(dtype)
    _, patched, report = pair(lambda: Block(llama), x)
    assert "no kernel" not in repr(report)
    assert fused_calls(patched, x) == ["mlp"]


def test_a_model_is_fused_once_it_moves(no_kernels, monkeypatch):
    monkeypatch.setattr(select, "has_kernels", lambda device: device.type == "meta")
    x = large_input("cpu")
    stock, patched, _ = pair(BLOCKS["gpt_oss"][0], x)
    assert fused_calls(copy.deepcopy(patched).to("meta"), x.to("meta")) == ["mlp"]
    assert fused_calls(patched, x) == []
    assert_same(patched, stock, x)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_fake_gpu_is_taken_to_have_kernels(no_kernels):
    with FakeTensorMode():
        x = torch.empty(2, device="cuda")
    assert not kernel_gaps.declines(x, spares_memory=False)


def test_without_a_compiler_it_warns_once_and_not_for_the_meta_device(python):
    program = """
        import copy, warnings, torch, fused_act as fa
        from tests.patching.blocks import Block, fused_calls, large_input, llama, step
        from tests.patching.own_experts import clamped, own

        stock, x = Block(llama), large_input("cpu").float()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            def count():
                return sum("C++" in str(warning.message) for warning in caught)
            on_meta = torch.nn.ModuleList([Block(llama), own(clamped)]).to("meta")
            print(fa.patch(on_meta).patched, count())
            patched = copy.deepcopy(stock)
            print(repr(fa.patch(patched)).splitlines()[-1])
            torch.testing.assert_close(step(patched, x), step(stock, x), rtol=0, atol=0)
            print(fused_calls(patched, x))
            fa.patch(patched, recompute=True)
            torch.testing.assert_close(step(patched, x), step(stock, x), rtol=1e-3, atol=1e-2)
            print(fused_calls(patched, x), count())
    """
    assert python(program, CXX="/nonexistent").splitlines() == [
        "['0', '1'] 0",
        "fused_act has no kernel on cpu: install a C++ compiler, or name one in CXX",
        "[]",
        "['mlp'] 1",
    ]
