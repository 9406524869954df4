"""Fine-tunes transformers' models with LoRA and QLoRA, patched and stock."""

import copy
import pickle

import pytest
import torch

import fused_act as fa
from tests.patching.peft_blocks import (
    BASES,
    WEIGHTS,
    assert_as_stock,
    assert_near,
    lora_calls,
    peft,
    results,
    saved_activations,
)

transformers = pytest.importorskip("transformers", reason="needs transformers")
families = pytest.importorskip("tests.patching.families")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Wombats file their taxes in March, and the heron audits them."


@pytest.fixture
def tokens(device):
    return torch.randint(3, 100, (2, 8), device=device)


def with_lora(model, **options):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "lora_dropout": 0.1} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def assert_same_step(patched, stock, tokens, call, tolerance=1e-4):
    with lora_calls() as calls:
        actual = families.logits_and_gradients(patched, tokens)
    assert_near(actual, families.logits_and_gradients(stock, tokens), tolerance)
    assert set(calls) == {call}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("first", ["patch", "peft"])
@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("llama", WEIGHTS),
        ("phi3", ("weights", "101")),
        ("gpt_neox", ("weights", "101")),
        ("gpt2", ("weights", "101")),
        ("bert", ("weights", "100")),
    ],
)
def test_each_kind_of_mlp(family, call, first, tokens, device):
    stock = families.tiny_model(family).to(device)
    patched = copy.deepcopy(stock)
    if first == "patch":
        fa.patch(patched)
    stock, patched = (with_lora(model, init_lora_weights=False) for model in (stock, patched))
    if first == "peft":
        assert "LoRA" in str(fa.patch(patched))
    assert_same_step(patched, stock, tokens, call)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, tokens, device):
    stock = with_lora(families.tiny_model("llama").to(device), init_lora_weights=False)
    patched = copy.deepcopy(stock)
    fa.patch(patched)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.enable_input_require_grads()
    assert_same_step(patched, stock, tokens, WEIGHTS)


def test_offloaded_bases(tokens, device):
    hooks = pytest.importorskip("accelerate.hooks", reason="needs accelerate")
    stock = with_lora(families.tiny_model("llama").to(device), init_lora_weights=False)
    patched = copy.deepcopy(stock)
    for name, module in patched.named_modules():
        if ".mlp." in name and name.endswith("base_layer"):
            hooks.add_hook_to_module(module, hooks.AlignDevicesHook(device, offload=True))
            assert module.weight.is_meta
    assert "with LoRA (gate_proj.base_layer has a hook)" in str(fa.patch(patched))
    assert_same_step(patched, stock, tokens, BASES)


def quantisation(kind):
    if kind == "torchao":
        int8 = pytest.importorskip("torchao.quantization", reason="needs torchao")
        # Or it changes Inductor's settings for every later test.
        return transformers.TorchAoConfig(int8.Int8WeightOnlyConfig(set_inductor_config=False))
    pytest.importorskip("bitsandbytes", reason="needs bitsandbytes")
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def load(name, kind, device, dtype=torch.float32):
    options = {"quantization_config": quantisation(kind)} if kind else {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(name, dtype=dtype, device_map={"": device}, **options)


@pytest.fixture
def quantised_mlps(device, tmp_path):
    """Makes a stock MLP with LoRA, its twin, and an input."""

    def make(kind, dtype=torch.float32, prepared=False):
        families.tiny_model("llama").save_pretrained(tmp_path)
        models = [load(tmp_path, kind, device, dtype) for _ in range(2)]
        for model in models:
            if prepared:
                peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
            with_lora(model, init_lora_weights=False)
        x = torch.randn(7, 9, model.config.hidden_size, device=device, dtype=model.dtype)
        return *(model.model.layers[0].mlp for model in models), x

    return make


@pytest.mark.parametrize("setting", ["float32", "bfloat16", "prepared"])
@pytest.mark.parametrize(
    ("kind", "obstacle"),
    [("nf4", "Linear4bit"), ("int8", "Linear8bitLt"), ("torchao", "base_layer's weight is a")],
)
def test_quantised_bases(kind, obstacle, setting, quantised_mlps):
    dtype = torch.float32 if setting == "float32" else torch.bfloat16
    stock, patched, x = quantised_mlps(kind, dtype, setting == "prepared" and kind != "torchao")
    assert obstacle in (report := str(fa.patch(patched)))
    assert "with LoRA (" in report

    def call(mlp, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=setting == "prepared"):
            return mlp(x)

    # In 8 bits, the last layer rounds its input, so a change in the last bit can grow.
    tolerance = 1e-4 if setting == "float32" and kind != "int8" else 0.03
    assert_as_stock(patched, stock, x, [BASES], tolerance, call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_qlora_as_under_cudas_autocast(dtype, quantised_mlps, monkeypatch):
    """There, PEFT's 4-bit layer casts neither its input nor its term. The CPU's stands in."""
    stock, patched, x = quantised_mlps("nf4", dtype)
    fa.patch(patched)
    if not x.is_cuda:
        enabled = torch.is_autocast_enabled
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind="cpu": enabled(kind))
        monkeypatch.setattr("fused_act.nn.lora_layers._keeps_dtype", lambda x: True)

    def call(mlp, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return mlp(x)

    assert_as_stock(patched, stock, x, [BASES], 0.03, call)


@pytest.mark.parametrize("kind", ["nf4", "torchao"])
def test_what_the_backward_keeps_over_quantised_bases(kind, quantised_mlps):
    stock, patched, x = quantised_mlps(kind)
    hidden, width = stock.hidden_size, stock.intermediate_size
    fa.patch(patched)
    expected = [hidden, width, width, 8, 2 * 8], [hidden, hidden, width]
    assert saved_activations(patched, x) == list(map(sorted, expected))
    fa.patch(patched, recompute=True)
    assert saved_activations(patched, x) == [[hidden], []]
    assert_as_stock(patched, stock, x, [BASES], 1e-4)


@pytest.mark.usefixtures("no_compiled_graphs")
def test_qlora_is_pickled_and_compiled(quantised_mlps):
    stock, patched, x = quantised_mlps("nf4")
    fa.patch(patched)
    loaded = pickle.loads(pickle.dumps(patched))
    assert_as_stock(loaded, stock, x, [BASES], 1e-4)
    loaded.compile(fullgraph=True, backend="aot_eager")
    assert_near(results(loaded, x), results(stock, x), 1e-4)


def fine_tune(model, tokens):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(parameters, 1e-3), []
    torch.manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize(("kind", "call"), [(None, WEIGHTS), ("nf4", BASES)], ids=["lora", "qlora"])
def test_fine_tuning_a_real_model(kind, call, device, python, tmp_path):
    try:
        base = load(SMOL, kind, device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"needs {SMOL}, which cannot be downloaded: {str(error)[:80]}")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)
    # With adapters on the MLPs alone, the loss falls only through the fused blocks.
    model = with_lora(base, r=16, lora_alpha=32, target_modules=r".*mlp\.\w+_proj")
    start = copy.deepcopy(peft.get_peft_model_state_dict(model))
    expected = fine_tune(model, tokens)

    peft.set_peft_model_state_dict(model, start)
    assert len(fa.patch(model).patched) == 30
    with lora_calls() as calls:
        losses = fine_tune(model, tokens)
    assert calls == [call] * 30 * len(losses)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert losses[-1] < 0.7 * losses[0]

    model.save_pretrained(tmp_path)
    printed = python(
        f"""
        import sys, peft, torch, transformers
        nf4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        config = {kind!r} and transformers.BitsAndBytesConfig(**nf4)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            {SMOL!r}, dtype=torch.float32, device_map={str(device)!r}, quantization_config=config
        )
        model = peft.PeftModel.from_pretrained(base, {str(tmp_path)!r})
        tokens = torch.tensor({tokens.tolist()}, device=base.device)
        print(model(input_ids=tokens, labels=tokens).loss.item(), "fused_act" in sys.modules)
        """
    )
    loaded, imported = printed.split()[-2:]
    with torch.no_grad():
        loss = model.eval()(input_ids=tokens, labels=tokens).loss.item()
    assert (float(loaded), imported) == (pytest.approx(loss, rel=1e-2 if kind else 1e-4), "False")
    assert loss < losses[-1]
