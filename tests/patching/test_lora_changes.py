"""A patched block follows PEFT's state, leaves what it does not know to PEFT, and reports that."""

import contextlib
import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.patching.blocks import BLOCKS, Block, fused_calls, llama
from tests.patching.peft_blocks import (
    ALL,
    WEIGHTS,
    assert_as_stock,
    block_of,
    lora,
    lora_calls,
    peft,
    some_input,
    twins,
)


@pytest.fixture
def x(device):
    return some_input(device)


def add_adapter(model, targets=("gate",), **options):
    torch.manual_seed(3)
    model.add_adapter("other", lora(targets, **options))


def switch(model):
    add_adapter(model, r=7)
    model.set_adapter("other")


def rescale(model):
    block_of(model).up.set_scale("default", 0.25)
    block_of(model).down.scaling["default"] = 3


def disable_after_merging(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


def merge_and_unmerge(model):
    model.merge_adapter()
    model.unmerge_adapter()


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (add_adapter, [WEIGHTS]),
        (switch, [("weights", "100")]),
        (rescale, [WEIGHTS]),
        (merge_and_unmerge, [WEIGHTS]),
        (lambda model: block_of(model).up.merge(), [("weights", "101")]),
        (lambda model: model.merge_adapter(), []),
        (lambda model: model.base_model.disable_adapter_layers(), []),
        (disable_after_merging, []),
        (lambda model: model.base_model.delete_adapter("default"), []),
        (lambda model: model.merge_and_unload(), []),
    ],
)
def test_a_change_follows_at_the_next_call(change, calls, x):
    stock, patched, _ = twins(x)
    assert_as_stock(patched, stock, x, [WEIGHTS])
    change(stock), change(patched)
    assert_as_stock(block_of(patched), block_of(stock), x, calls)
    if not calls:
        assert fused_calls(block_of(patched), x) == ["mlp"]


def test_disabling_for_a_while(x):
    stock, patched, _ = twins(x)
    with stock.disable_adapter(), patched.disable_adapter():
        assert_as_stock(patched, stock, x, [])
    assert_as_stock(patched, stock, x, [WEIGHTS])


def doubled(module):
    module.register_forward_hook(lambda _, inputs, y: 2 * y)


def with_options(**options):
    def change(model, layer):
        torch.manual_seed(3)
        layer.update_layer("default", 3, lora_alpha=5, config=lora(**options))
        layer.to(layer.base_layer.weight)

    return change


def two_adapters(model, layer):
    add_adapter(model, [name for name in ALL if getattr(block_of(model), name) is layer])
    model.base_model.set_adapter(["default", "other"])


def own_forward(model, layer):
    layer.forward = lambda x: 2 * type(layer).forward(layer, x)


def with_dropout(dropout):
    return lambda model, layer: layer.lora_dropout.update({"default": dropout()})


def parametrized(model, layer):
    nn.utils.parametrize.register_parametrization(layer.lora_B.default, "weight", nn.Tanh())


THROUGH_PEFT = {
    "dora": (with_options(use_dora=True), "its adapter is a variant, such as DoRA"),
    "bias": (with_options(lora_bias=True), "its adapter has a bias"),
    "two": (two_adapters, "it has several active adapters"),
    "hook": (lambda _, layer: doubled(layer), "it has a hook"),
    "forward": (own_forward, "it has a hook"),
    "hook_on_a": (lambda _, layer: doubled(layer.lora_A.default), "its lora_A or lora_B has"),
    "parametrized": (parametrized, "its lora_A or lora_B has"),
    "hook_on_dropout": (lambda _, layer: doubled(layer.lora_dropout.default), "its lora_dropout"),
    "drops_all": (with_dropout(lambda: nn.Dropout(1.0)), "its lora_dropout"),
    "other_dropout": (with_dropout(lambda: nn.AlphaDropout(0.2)), "its lora_dropout"),
    "tensor_scaling": (
        lambda _, layer: layer.scaling.update(default=torch.tensor(0.5)),
        "its scaling is not a number",
    ),
    "no_cast": (
        lambda _, layer: setattr(layer, "cast_input_dtype_enabled", False),
        "its input's cast is disabled",
    ),
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(("name", "call"), [("up", ("bases", "101")), ("down", ("weights", "110"))])
@pytest.mark.parametrize("case", THROUGH_PEFT)
def test_one_layer_runs_through_peft_and_the_others_stay_fused(case, name, call, x):
    change, reason = THROUGH_PEFT[case]
    stock, patched, _ = twins(x, config=lora(lora_dropout=0.3))
    for model in (stock, patched):
        change(model, getattr(block_of(model), name))
    assert_as_stock(patched, stock, x, [call])
    assert f"(PEFT runs {name}: {reason}" in str(fa.patch(patched))


def test_a_batch_of_mixed_adapters(x):
    stock, patched, _ = twins(x)
    add_adapter(stock, ALL), add_adapter(patched, ALL)

    def call(model, x):
        return model.eval()(x, adapter_names=["other", "__base__"])

    assert_as_stock(patched, stock, x, [], call=call)


def test_a_forward_that_another_library_has_replaced(x, monkeypatch):
    stock, patched, _ = twins(x)
    original = peft.tuners.lora.Linear.forward
    replacement = functools.wraps(original)(lambda self, x: 2 * original(self, x))
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", replacement)
    assert_as_stock(patched, stock, x, [])
    assert "alone (PEFT runs gate, up, down: its forward is not a known" in str(fa.patch(patched))


def test_another_method_of_pefts(x):
    config = peft.IA3Config(
        target_modules=ALL, feedforward_modules=["down"], init_ia3_weights=False
    )
    stock, patched, report = twins(x, config=config)
    assert "alone (gate is a peft.tuners.ia3.layer.Linear)" in report
    assert_as_stock(patched, stock, x, [])


def test_a_global_hook_sees_every_layer(x):
    model = peft.get_peft_model(fa.nn.MLP(x.shape[-1], 8).to(x), lora(["fc1", "fc2"]))
    seen, layer = [], block_of(model).fc1
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(x)
        with model.disable_adapter():
            model(x)
    assert (seen.count(layer), seen.count(layer.lora_A.default)) == (2, 1)


def test_an_adapter_on_another_device_is_left_to_peft(x):
    _, patched, _ = twins(x)
    block_of(patched).down.lora_B.to("meta")
    with lora_calls() as calls, contextlib.suppress(RuntimeError):  # which some devices raise
        patched(x)
    assert calls == [("weights", "110")]


def test_the_report(x):
    assert twins(x)[2].endswith("swiglu, with both projections and LoRA")
    assert twins(x, BLOCKS["norm"][0]())[2].endswith("swiglu, with the first projection and LoRA")
    block = Block(llama)
    doubled(block.up)
    assert twins(x, block)[2].endswith("swiglu, with LoRA (up.base_layer has a hook)")
    _, patched, _ = twins(x)
    patched.merge_adapter()
    assert str(fa.patch(patched)).endswith("swiglu, with both projections")


def test_the_report_of_a_gate_that_broadcasts(x):
    report = twins(x, BLOCKS["broadcast"][0]())[2]
    assert report.endswith("alone (a weight is sparse, or a projection broadcasts)")


def test_an_override_of_linear_sees_the_adapters(x, monkeypatch):
    stock, patched, _ = twins(x)
    monkeypatch.setattr(F, "linear", lambda *args, linear=F.linear: linear(*args).tanh())
    assert_as_stock(patched, stock, x, [])
    assert "PEFT runs gate, up, down: a mode or an override of F.linear" in str(fa.patch(patched))


def test_a_reference_pass_between_the_forward_and_the_backward(x):
    stock, patched, _ = twins(x, config=lora(lora_dropout=0.3), recompute=True)

    def call(model, x):
        value = model(x)
        with torch.no_grad(), model.disable_adapter():
            reference = model(x)
        model.eval()  # which the recomputed masks must not follow
        return value - reference

    assert_as_stock(patched, stock, x, [WEIGHTS], call=call)


def test_copying_pickling_and_unpatching(x):
    stock, patched, _ = twins(x)
    file = io.BytesIO()
    torch.save(patched, file)
    file.seek(0)
    for model in (copy.deepcopy(patched), torch.load(file, weights_only=False)):
        assert_as_stock(model, stock, x, [WEIGHTS])
    fa.unpatch(patched)
    assert_as_stock(patched, stock, x, [])
