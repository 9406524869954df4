"""``fp8=`` on layers and patched models, and beside torchao's FP8 training."""

import copy
import io
import re

import pytest
import torch
from torch import nn

import fused_act as fa
from tests.mlp.modules import Llama
from tests.mlp.observing import assert_near, error_of, seeded, step
from tests.patching.peft_blocks import adapted, block_of, lora

SAVED = fa.FP8Recipe(saved=True)


def by_the_recipe(module, x):
    with fa.backend("torch"):
        return seeded(step, module, x)


def layer_like(block, **options):
    layer = fa.nn.GatedMLP(16, 24, bias=True, device=block.up_proj.weight.device, **options)
    layer.load_state_dict(block.state_dict())
    return layer


@pytest.fixture
def x(device):
    return torch.randn(2, 9, 16, device=device)


@pytest.mark.parametrize("recipe", [True, SAVED], ids=str)
def test_a_patched_block_switches_at_any_step(recipe, x):
    block = Llama().to(x.device)
    state, stock = copy.deepcopy(block.state_dict()), by_the_recipe(block, x)
    expected = by_the_recipe(layer_like(block, fp8=recipe), x)
    assert 0.02 < error_of(expected["x"], stock["x"]) < 0.1
    with fa.backend("torch"):
        assert str(fa.patch(block, fp8=recipe)).endswith(
            "projections; in FP8" + "; saved in FP8" * (recipe is SAVED)
        )
    torch.save(block, stored := io.BytesIO())
    for each in block, torch.load(io.BytesIO(stored.getvalue()), weights_only=False):
        assert_near(by_the_recipe(each, x), expected, 0)
    fa.patch(block)
    assert_near(by_the_recipe(block, x), stock, 1e-5)
    assert_near(block.state_dict(), state, 0)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_base_of_a_lora_runs_in_fp8(recompute, x):
    config = lora(["gate_proj", "down_proj"], lora_dropout=0.3 * recompute)
    block = block_of(adapted(Llama(), config)).to(x.device)
    stock = by_the_recipe(block, x)
    fa.patch(block, fp8=True, recompute=recompute)
    assert 0.01 < error_of(by_the_recipe(block, x)["x"], stock["x"]) < 0.1


def test_a_models_experts_run_in_fp8(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "moe_intermediate_size": 32, "num_experts": 4, "head_dim": 2}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=1, vocab_size=8)
    experts = transformers.Qwen3MoeModel(config).layers[0].mlp.experts.to(device)
    layer = fa.nn.Experts(4, 16, 32, fp8=True, device=device)
    experts.load_state_dict(layer.state_dict())
    weights, ids = torch.rand(9, 4, device=device).topk(2)
    inputs = torch.randn(9, 16, device=device), ids, weights
    stock = experts(*inputs)
    with fa.backend("torch"):
        assert str(fa.patch(experts, fp8=True)).endswith("and routing; in FP8")
        assert_near(experts(*inputs), layer(*inputs), 0)
        assert 0.02 < error_of(layer(*inputs), stock) < 0.1


class Sized(Llama):
    def __init__(self, hidden, width, dtype=torch.bfloat16):
        super().__init__()
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        for name, shape in shapes.items():
            setattr(self, f"{name}_proj", nn.Linear(*shape, device="meta", dtype=dtype))


@pytest.mark.parametrize(
    ("sizes", "remark"),
    [
        ((4096, 14336), r"not in FP8 on meta, but on Hopper from \d{3,4} tokens"),
        ((4096, 14336, torch.float32), r".* from \d+ tokens under autocast"),
        ((128, 256), "not in FP8: it is too narrow to gain"),
        ((4096, 14344), "not in FP8: its widths are not multiples of 16"),
        ((4096, 14336, torch.float64), "not in FP8: it needs 16 bits"),
    ],
)
def test_the_report_says_when_and_why_not(sizes, remark):
    assert re.search(f"; {remark}$", str(fa.patch(Sized(*sizes), fp8=True)))


@pytest.mark.hopper
def test_the_reports_size_is_that_from_which_it_runs_in_fp8(device):
    layer = fa.nn.GatedMLP(2048, 8192, device=device, dtype=torch.bfloat16)
    least = int(re.search(r"; in FP8 from (\d+) tokens$", str(fa.patch(layer, fp8=True)))[1])
    x = torch.randn(least, 2048, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        found = [layer(rows) for rows in (x, x[:-128])]
        fa.unpatch(layer)
        assert [error_of(y, layer(x[: len(y)])) > 0.03 for y in found] == [True, False]


def test_our_own_layers_are_switched_too(x):
    layer = fa.nn.GatedMLP(16, 24, bias=True, device=x.device)
    plain, expected = (by_the_recipe(each, x) for each in (layer, layer_like(layer, fp8=True)))
    assert fa.patch(nn.Sequential(layer, fa.nn.Experts(2, 16, 32)), fp8=True).patched == ["0", "1"]
    assert_near(by_the_recipe(layer, x), expected, 0)
    fa.unpatch(layer)
    assert_near(by_the_recipe(layer, x), plain, 0)


def test_a_hooked_projection_is_not_in_fp8():
    (block := Llama()).up_proj.register_forward_hook(lambda *_: None)
    assert str(fa.patch(block, fp8=True)).endswith("not in FP8, which needs fused projections")


def test_it_takes_over_torchaos_mlps_and_only_those():
    float8 = pytest.importorskip("torchao.float8")
    model, x = nn.Sequential(Sized(16, 32), nn.Linear(16, 16)), torch.randn(32, 16)
    for layer in filter(lambda each: isinstance(each, nn.Linear), model.modules()):
        layer.to_empty(device="cpu").float().reset_parameters()
    fa.patch(plain := copy.deepcopy(model[0]), fp8=True)
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    kinds, own = [type(each) for each in model.modules()], by_the_recipe(model[0], x)

    assert "with both projections" in str(fa.patch(model, fp8=True))
    assert_near(by_the_recipe(model[0], x), by_the_recipe(plain, x), 0)
    assert type(model[1]).__name__ == "Float8Linear"
    fa.patch(model)
    assert type(model[0].up_proj) is type(model[1])
    assert_near(by_the_recipe(model[0], x), own, 0.01)
    fa.patch(model, fp8=True)
    fa.unpatch(model := copy.deepcopy(model))
    assert [type(each) for each in model.modules()] == kinds


@pytest.mark.parametrize(
    ("hooked", "width", "taken"), [("up_proj", 32, 0), ("down_proj", 32, 2), (None, 24, 0)]
)
def test_torchao_keeps_the_layers_that_we_would_not_serve(hooked, width, taken):
    """Tensor parallelism works through hooks, too."""
    block = pytest.importorskip("torchao.float8").convert_to_float8_training(Sized(16, width))
    if hooked:
        getattr(block, hooked).register_forward_hook(lambda *_: None)
    assert str(fa.patch(block, fp8=True)).endswith("in torchao's FP8") == (not taken)
    assert [type(each) for each in block.children()].count(nn.Linear) == taken
