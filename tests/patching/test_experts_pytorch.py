"""Fused stacked experts with autocast, checkpoints, compilation, saving and offloading."""

import copy
import gc
import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from fused_act.patching import swap
from tests.patching.own_experts import (
    IMPLEMENTATIONS,
    WAYS,
    assert_fused,
    assert_same,
    clamped,
    families,
    fused_twin,
    learned,
    moe_calls,
    normed,
    own,
    routed,
    step,
    up_first,
    use,
)
from tests.support.calls import Calls

pytestmark = pytest.mark.filterwarnings("ignore:fa.patch found nothing")


def assert_same_model(ours, stock, tokens):
    results, expected = (families.logits_and_gradients(model, tokens) for model in (ours, stock))
    assert max(families.distance(results, expected)) < 2e-5
    names = [name for name in expected if ".experts." in name]
    assert families.worst_error(*([t[name] for name in names] for t in (results, expected))) < 1e-4


@pytest.fixture
def tokens(device):
    return torch.randint(3, 100, (2, 8), device=device)


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_repeats_its_forward_though_a_hook_came(way, device):
    stock = own(clamped).to(device)
    ours, (x, ids, weights) = fused_twin(stock, way), routed(stock)
    y = checkpoint(ours, x.requires_grad_(), ids, weights, use_reentrant=False)
    ours.act_fn.register_forward_hook(lambda *_: None)
    gradients = torch.autograd.grad(y.square().sum(), x)
    assert families.worst_error(gradients, step(stock, x, ids, weights)[1:2]) < 2e-5


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_stock_dtypes_and_accuracy(implementation, weights, dtype, device):
    stock = families.tiny_experts("mixtral").to(device, weights)
    use(implementation, stock)
    x, ids, scores = routed(stock, 0.5, 64)
    patched, inputs = fused_twin(stock), (x.to(dtype), ids, scores.float())
    exact = copy.deepcopy(stock).float()(inputs[0].float(), *inputs[1:])
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = patched(*inputs), stock(*inputs)
        assert moe_calls(patched, *inputs) == 1
    assert ours.dtype == theirs.dtype == dtype
    errors = [families.worst_error([y], [exact]) for y in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1] + 1e-6


def test_recompute_saves_no_row_of_an_expert(device):
    stock = families.tiny_experts("mixtral").to(device)
    inputs = routed(stock, tokens=64)

    def saved_bytes(module):
        saved, weights = {}, {p.untyped_storage().data_ptr() for p in module.parameters()}

        def pack(tensor):
            if tensor.untyped_storage().data_ptr() not in weights:
                saved[tensor.data_ptr(), tensor.shape] = tensor  # both halves save x
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            module(*inputs)
        return sum(tensor.nbytes for tensor in saved.values())

    recomputing = fused_twin(stock, recompute=True)
    assert_fused(recomputing, stock)
    copied = saved_bytes(copy.deepcopy(recomputing))
    assert copied == saved_bytes(recomputing) < 1.5 * inputs[0].nbytes
    assert 2 * copied < saved_bytes(fused_twin(stock)) < saved_bytes(stock)


def test_on_the_meta_device(device):
    stock = families.tiny_experts("gpt_oss").to(device)
    patched = copy.deepcopy(stock).to("meta")
    assert fa.patch(patched).patched == [""]
    patched.load_state_dict(stock.state_dict(), assign=True)
    assert_fused(patched, stock)


def test_pickles_of_today_and_of_a_patched_gate(device):
    stock = families.tiny_experts("gpt_oss").to(device)

    class AsReleased:
        """What 0.5.0 and 0.6.0 stored."""

        def __reduce__(self):
            plan = {"_fused_act_plan": {"method": "_apply_gate", "recompute": False}}
            return swap.new_module, (type(stock), "_apply_gate"), vars(stock) | plan

    for stored in (fused_twin(stock), fused_twin(stock, "fused_act"), AsReleased()):
        assert_fused(pickle.loads(pickle.dumps(stored)), stock)


@pytest.mark.parametrize("way", WAYS)
def test_a_model_trains_generates_and_saves(way, tokens, device, tmp_path):
    stock = families.tiny_model("qwen3_moe").to(device)
    ours = fused_twin(stock, way)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with Calls() as calls:
        assert torch.equal(ours.generate(tokens, **options), stock.generate(tokens, **options))
    assert sum("moe" in name for name in calls.ours) == 2 * 4
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    ours.gradient_checkpointing_enable()
    assert_same_model(ours.train(), stock.train(), tokens)


@pytest.mark.parametrize("first", ["patch", "offload"])
def test_offloading_before_or_after(first, device):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    stock = families.tiny_experts("mixtral")
    ours = fused_twin(stock) if first == "patch" else copy.deepcopy(stock)
    accelerate.cpu_offload(ours, device)
    if first == "offload":
        assert fa.patch(ours).patched == [""]
    inputs = routed(stock.to(device))
    with Calls() as calls, torch.no_grad():
        assert families.worst_error([ours(*inputs)], [stock(*inputs)]) < 2e-5
    assert calls.ours == ["moe"]


class CountingBackend:
    def __init__(self):
        self.fused_calls = []  # for each graph

    def __call__(self, graph, inputs):
        self.fused_calls.append(len(re.findall(r"torch\.ops\.fused_act\._?moe", graph.code)))
        return graph


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("way", WAYS)
def test_equal_layers_share_one_graph_and_others_get_their_own(way, device):
    backend, layers = CountingBackend(), []
    for limit in (2.5, 2.5, 3.5, 2.5):
        gc.collect()
        stock = own(clamped, limit=limit).to(device)
        layers.append(ours := fused_twin(stock, way))  # what they share lives as long as they do
        ours.compile(fullgraph=True, backend=backend)
        assert_same(ours, stock)
    assert backend.fused_calls == [1, 1]


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("way", WAYS)
def test_one_graph_with_several_kinds_of_experts(way, device):
    def chain(stack, x, *routing):
        return sum(experts(x, *routing) for experts in stack)

    beta = nn.Parameter(torch.randn(24))
    stock = nn.ModuleList([own(up_first), own(learned, log_beta=beta), own(normed)]).to(device)
    ours, inputs = copy.deepcopy(stock), routed(stock[0])
    fa.patch(ours) if way == "patch" else use(way, *ours)
    y = torch.compile(chain, fullgraph=True, backend=(backend := CountingBackend()))(ours, *inputs)
    assert backend.fused_calls == [2]
    results = [
        [value, *torch.autograd.grad(value.square().sum(), list(stack.parameters()))]
        for value, stack in ((y, ours), (chain(stock, *inputs), stock))
    ]
    assert families.worst_error(*results) < 2e-5


def test_an_exported_program_holds_only_built_in_activations(device):
    for body, is_built_in in ((up_first, True), (clamped, False)):
        stock = own(body, implementation="batched_mm").to(device)
        inputs, file = routed(stock), io.BytesIO()
        program = torch.export.export(fused_twin(stock), inputs)
        assert ("fused_act.moe" in program.graph_module.code) == is_built_in
        torch.export.save(program, file)
        y = torch.export.load(file).module()(*inputs)
        assert families.worst_error([y], [stock(*inputs)]) < 2e-5
