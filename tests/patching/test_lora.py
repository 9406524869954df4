"""fa.patch and fa.nn's MLPs fuse PEFT's LoRA layers, and compute what PEFT does."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from fused_act.nn.lora_block import keep_mask
from tests.patching import blocks
from tests.patching.blocks import BLOCKS, HIDDEN, WIDTH, Block, llama
from tests.patching.peft_blocks import (
    ALL,
    BASES,
    WEIGHTS,
    adapted,
    assert_as_stock,
    block_of,
    each_dropout,
    each_way,
    lora,
    lora_calls,
    on,
    saved_activations,
    some_input,
    twins,
)
from tests.support.small_calls import IN_PYTHON, SHIPPED, use_limits


@pytest.fixture
def x(device):
    return some_input(device)


@each_way
@pytest.mark.parametrize("places", ["".join(c) for c in itertools.product("01", repeat=3)][1:])
def test_adapters_on_any_projections(places, way, x):
    config = lora([name for name, has in zip(ALL, places) if has == "1"], lora_dropout=0.3)
    stock, patched, _ = twins(x, on(way, Block(llama)), config)
    assert_as_stock(patched, stock, x, [(way, places)])


@each_way
@each_dropout
@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("llama", "111"),
        ("up_first", "111"),
        ("chunked", "101"),
        ("gpt_oss", "101"),
        ("clamped_after", "111"),
        ("in_place", "101"),
        ("snake", "101"),
        ("dropout", "110"),
        ("norm", "110"),
    ],
)
def test_each_kind_of_block(name, places, p, way, x):
    config = lora([*ALL, "packed"], lora_dropout=p)
    stock, patched, _ = twins(x, on(way, BLOCKS[name][0]()), config)
    for model in (stock, patched):
        block_of(model).act.requires_grad_()
    assert_as_stock(patched, stock, 5 * x, [(way, places)])
    places = "111" if name == "dropout" else places
    assert_as_stock(patched.eval(), stock.eval(), x, [(way, places)])


@pytest.mark.parametrize("name", ["broadcast", "by_position", "reused"])
def test_blocks_whose_terms_the_ops_cannot_take(name, x):
    stock, patched, _ = twins(x, BLOCKS[name][0](), lora([*ALL, "packed"], lora_dropout=0.3))
    assert_as_stock(patched, stock, x, [])


@each_way
def test_the_bases_may_learn_too(way, x):
    stock, patched, _ = twins(x, on(way, Block(llama)))
    assert_as_stock(patched.requires_grad_(), stock.requires_grad_(), x, [(way, "111")])


@each_way
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_our_own_layers(gated, recompute, way, x):
    block = (fa.nn.GatedMLP if gated else fa.nn.MLP)(HIDDEN, WIDTH, recompute=recompute)
    model = adapted(on(way, block).to(x), lora(block._projections, lora_dropout=0.3))

    def call(model, x):
        m = block_of(model)
        if model is not twin:
            return m(x)
        if gated:
            return m.down_proj(F.silu(m.gate_proj(x)) * m.up_proj(x))
        return m.fc2(F.gelu(m.fc1(x)))

    twin = copy.deepcopy(model)
    assert_as_stock(model, twin, x, [(way, "111" if gated else "101")], call=call)


@pytest.mark.parametrize("activation", ["linear", nn.GELU()], ids=["none", "hooked"])
def test_our_own_layer_without_an_activation_to_fuse(activation, x):
    seen = []
    model = adapted(fa.nn.MLP(HIDDEN, WIDTH, activation).to(x), lora(["fc1", "fc2"]))
    m, function = block_of(model), F.gelu if activation != "linear" else torch.clone
    if activation != "linear":
        m.activation.register_forward_hook(lambda *_: seen.append(True))
    torch.testing.assert_close(model(x), m.fc2(function(m.fc1(x))))
    assert seen == [True] * (activation != "linear")


@each_way
@each_dropout
@pytest.mark.parametrize(
    ("base", "adapters", "autocast"),
    [
        (torch.bfloat16, torch.float32, False),
        (torch.bfloat16, torch.float32, True),
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float32, torch.float32, True),
        (torch.float16, torch.float32, False),
    ],
    ids=str,
)
def test_the_dtypes_are_pefts(base, adapters, autocast, p, way, device):
    x = torch.randn(4, 16, HIDDEN, device=device, dtype=base)
    stock, patched, _ = twins(x, on(way, Block(llama)), lora(lora_dropout=p))
    for name, parameter in (*stock.named_parameters(), *patched.named_parameters()):
        parameter.data = parameter.data.to(adapters if "lora_" in name else base)

    def call(model, x):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return model(x)

    assert_as_stock(patched, stock, x, [(way, "111")], 0.03, call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.transpose(0, 1),
        lambda x: x[:, :, 1:],
        lambda x: x.flatten()[1:],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x[:0],
    ],
    ids=["dense", "transposed", "sliced", "unaligned", "expanded", "empty"],
)
def test_a_mask_is_the_one_that_dropout_draws(view, dtype, device):
    ones = view(torch.ones(6, 70, 96, device=device, dtype=dtype))

    def draws(function):
        torch.manual_seed(2)
        return function(), torch.rand(4, device=device)

    expected = draws(lambda: F.dropout(ones, 0.3) != 0)
    torch.testing.assert_close(draws(lambda: keep_mask(ones, 0.3)), expected, rtol=0, atol=0)


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "view", [lambda x: x.transpose(0, 1), lambda x: x[:, ::2], lambda x: x[0, 0]]
)
def test_dropout_on_an_input_in_any_layout(view, dtype, way, device):
    x = view(torch.randn(4, 16, HIDDEN, device=device, dtype=dtype))
    stock, patched, _ = twins(x, on(way, Block(llama)), lora(lora_dropout=0.3))
    assert_as_stock(patched, stock, x, [(way, "111")], 1e-4 if dtype == torch.float32 else 0.06)


@pytest.mark.parametrize("body", [llama, blocks.up_first])
@pytest.mark.parametrize(
    ("noisy", "call"), [("gate", BASES), ("up", BASES), ("down", ("weights", "110"))]
)
def test_a_base_layer_that_draws_random_numbers(noisy, call, body, x):
    stock, patched, _ = twins(x, Block(body), lora(lora_dropout=0.3))
    for model in (stock, patched):
        base = getattr(block_of(model), noisy).base_layer
        base.register_forward_hook(lambda _, inputs, y: y + torch.rand_like(y))
    assert_as_stock(patched, stock, x, [call])


def test_a_hook_on_a_base_layer_keeps_what_it_saw(x):
    stock, patched, _ = twins(x)
    seen = {stock: [], patched: []}
    for model, name in itertools.product(seen, ALL):
        base = getattr(block_of(model), name).base_layer
        base.register_forward_hook(lambda _, inputs, y, to=seen[model]: to.append((*inputs, y)))
    assert_as_stock(patched, stock, x, [BASES])
    with torch.no_grad():
        patched.eval()(x), stock.eval()(x)
    torch.testing.assert_close(seen[patched], seen[stock])


def test_bases_that_give_different_dtypes(x):
    stock, patched, _ = twins(x, config=lora(lora_dropout=0.3))
    for model in (stock, patched):
        block_of(model).gate.base_layer.register_forward_hook(lambda _, inputs, y: y.float())
    assert_as_stock(patched, stock, x, [], 1e-6)


class Sealed(nn.Module):
    """A projection with no weight to read."""

    def __init__(self, layer):
        super().__init__()
        self.inner, self.in_features, self.out_features = layer, *layer.weight.shape[::-1]

    def forward(self, x):
        return self.inner(x)

    @property
    def weight(self):
        raise AssertionError("its weight was read")


@pytest.mark.parametrize("recompute", [False, True])
def test_a_bases_weight_is_never_read(recompute, x):
    stock = adapted(Block(llama).to(x))
    patched = copy.deepcopy(stock)
    for name in ALL:
        layer = getattr(block_of(patched), name)
        layer.base_layer = Sealed(layer.base_layer)
    assert "with LoRA (gate.base_layer is a " in str(fa.patch(patched, recompute=recompute))
    assert_as_stock(patched, stock, x, [BASES])


@each_way
@each_dropout
def test_what_the_backward_keeps(p, way, device):
    x = torch.randn(101, HIDDEN, device=device, dtype=torch.float64)
    stock, patched, report = twins(x, on(way, Block(llama)), lora(lora_dropout=p), recompute=True)
    assert "no effect" not in report
    assert_as_stock(patched, stock, x, [(way, "111")])
    assert saved_activations(patched, x) == [[HIDDEN], []]
    fa.patch(patched)
    thin, masks = [8, 2 * 8], [HIDDEN, HIDDEN, WIDTH] if p else []  # each rank is padded to 8
    assert saved_activations(patched, x) == [sorted([HIDDEN, WIDTH, WIDTH, *thin]), masks]


@each_way
def test_a_rank_above_the_width_with_a_frozen_a(way, x):
    config = lora(r=256, use_rslora=True, lora_dropout=0.3)
    stock, patched, _ = twins(x, on(way, Block(llama)), config)
    for name, parameter in (*stock.named_parameters(), *patched.named_parameters()):
        parameter.requires_grad_("lora_B" in name)
    assert_as_stock(patched, stock, x, [(way, "111")])


@each_way
def test_no_tokens(way, x):
    stock, patched, _ = twins(x, on(way, Block(llama)), lora(lora_dropout=0.3))
    assert_as_stock(patched, stock, x[:0], [(way, "111")])


def test_our_own_layer_checks_its_input():
    model = adapted(fa.nn.MLP(HIDDEN, WIDTH), lora(["fc1"]))
    with pytest.raises(TypeError, match="x must be a"):
        model(None)


def test_peft_is_not_imported(python):
    program = """
        import sys, torch, fused_act as fa
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 4))
        model[0].register_forward_hook(lambda *_: None)  # so that a call looks for LoRA
        fa.patch(model)
        model(torch.ones(4)).sum().backward()
        print({"peft", "bitsandbytes", "torchao"} & sys.modules.keys())
        """
    assert python(program) == "set()"


def test_an_update_below_the_weights_last_bit_counts(device):
    x = torch.ones(4, 256, device=device, dtype=torch.bfloat16)
    block = nn.Sequential(nn.Linear(256, 32, False), nn.ReLU(), nn.Linear(32, 8, False))
    stock, patched, _ = twins(x, block, lora(["0"], r=1, lora_alpha=1))
    for model in (stock, patched):
        first = block_of(model)[0]
        first.base_layer.weight.data[:] = torch.tensor([1.0, -1.0]).repeat(128)
        nn.init.constant_(first.lora_A.default.weight, 2**-6)
        nn.init.constant_(first.lora_B.default.weight, 2**-6)
    assert stock(x).all()
    assert_as_stock(patched, stock, x, [("weights", "100")], 0.03)


def test_a_model_on_the_meta_device():
    model = adapted(Block(llama)).to("meta")
    assert "with both projections and LoRA" in str(fa.patch(model))
    assert model(torch.empty(3, HIDDEN, device="meta")).shape == (3, HIDDEN)


def test_a_small_call_is_fused_too(x, monkeypatch):
    use_limits(monkeypatch, SHIPPED)
    stock, patched, report = twins(x, Block(blocks.ungated))
    assert "registry" not in report
    assert_as_stock(patched, stock, x, [("weights", "101")])


@pytest.mark.dispatch
@pytest.mark.parametrize("tokens", [9, 10])
def test_decoding_is_left_to_peft_without_the_registry(tokens, x, monkeypatch):
    _, patched, _ = twins(x, Block(llama))
    use_limits(monkeypatch, SHIPPED._replace(lora_decoding=10 * HIDDEN**2))
    with torch.no_grad(), lora_calls() as found:
        patched(x.new_ones(tokens, HIDDEN))
    assert found == ([] if IN_PYTHON and tokens < 10 else [WEIGHTS])


def test_patching_before_peft(x):
    stock = Block(llama).to(x)
    patched = copy.deepcopy(stock)
    fa.patch(patched)
    patched(x)
    stock, patched = adapted(stock), adapted(patched)
    patched.load_state_dict(stock.state_dict())
    assert_as_stock(patched, stock, x, [WEIGHTS])
