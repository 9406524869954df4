"""fa.patch on transformers' models, and with the libraries around them."""

import copy
import io

import pytest
import torch
from packaging.version import Version

import fused_act as fa
from tests.patching.blocks import frozen_calls

transformers = pytest.importorskip("transformers", reason="needs transformers")
families = pytest.importorskip("tests.patching.families")

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the dark forest."


@pytest.fixture
def tokens(device):
    return torch.randint(3, 100, (2, 8), device=device)


def pair(family, device, **settings):
    stock = families.tiny_model(family, **settings).to(device)
    patched = copy.deepcopy(stock)
    fa.patch(patched)
    return stock, patched


def assert_same(patched, stock, tokens):
    results = (families.logits_and_gradients(model, tokens) for model in (patched, stock))
    assert max(families.distance(*results)) < 2e-5


def fused_calls(model, tokens):
    with frozen_calls(model) as calls:
        model(input_ids=tokens, use_cache=False)
    return {name.partition("_")[0] if "patched" in name else name for name in calls.ours}


def pretrained(name, device):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name}, which cannot be downloaded: {str(error)[:80]}")
    return model.to(device), tokenizer(TEXT, return_tensors="pt").input_ids.to(device)


def fine_tune(model, tokens):
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 5e-4), []
    for _ in range(4):
        torch.manual_seed(0)  # for GPT-2's dropout
        optimizer.zero_grad()
        losses.append(model(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize(
    ("name", "blocks", "call"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 30, "mlp"), ("openai-community/gpt2", 12, "mlp")],
)
def test_a_real_model(name, blocks, call, device):
    stock, tokens = pretrained(name, device)
    patched = copy.deepcopy(stock)
    assert len(fa.patch(patched).patched) == blocks
    assert fused_calls(patched, tokens) == {call}
    results, expected = (families.logits_and_gradients(m, tokens) for m in (patched, stock))
    assert max(families.distance(results, expected)) < 1e-4
    generated = [
        m.generate(tokens[:, :6], max_new_tokens=6, do_sample=False) for m in (patched, stock)
    ]
    assert torch.equal(*generated)

    # In 16 bits the two round differently, so both are judged by float32.
    with torch.no_grad():
        halves = [copy.deepcopy(m).bfloat16()(tokens).logits for m in (patched, stock)]
    errors = [(half.log_softmax(-1) - expected["logits"].log_softmax(-1)).norm() for half in halves]
    assert errors[0] < 1.5 * errors[1]

    del results, expected
    losses = fine_tune(patched, tokens), fine_tune(stock, tokens)
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    assert losses[0][-1] < 0.95 * losses[0][0]


def test_nine_in_ten_families_are_fused_and_none_is_wrong():
    outcomes = families.sweep()
    print(families.summary(outcomes))
    fused, missed = (len(outcomes[f"gated, {how}"]) for how in ("fused", "not all fused"))
    assert outcomes["wrong"] == []
    assert fused >= 0.9 * (fused + missed) >= 60
    fused, *missed = (len(outcomes[f"experts, {how}"]) for how in ("fused", "not fused", "not run"))
    # In 5.17, Aria and LongCat still do their own matmuls, which leaves 48 of 54.
    share = 0.9 if Version(transformers.__version__) >= Version("5.27") else 0.88
    assert fused >= share * (fused + sum(missed)) >= 36


@pytest.mark.parametrize(
    ("family", "calls"),
    [
        ("llama", {"mlp"}),
        ("phi3", {"mlp"}),
        ("gpt2", {"mlp"}),
        ("bert", {"linear_act"}),
        ("bitnet", {"linear_act"}),
        ("falcon_h1", {"mlp"}),
        ("apertus", {"_mlp_learnable"}),
    ],
)
def test_each_kind_of_mlp(family, calls, tokens, device):
    stock, patched = pair(family, device)
    assert fused_calls(patched, tokens) == calls
    assert_same(patched.train(), stock.train(), tokens)


def test_a_vision_transformer(device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "image_size": 32}
    model = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=2, **sizes)).to(device)
    pixels = torch.randn(2, 3, 32, 32, device=device)
    expected = model(pixels).last_hidden_state
    assert len(fa.patch(model).patched) >= 2
    torch.testing.assert_close(model(pixels).last_hidden_state, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, tokens, device):
    stock, patched = pair("llama", device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(patched.train(), stock.train(), tokens)


@pytest.mark.parametrize("first", ["patch", "offload"])
def test_offloading_before_or_after(first, tokens, device):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    stock, model = pair("llama", "cpu")
    if first == "offload":
        fa.unpatch(model)
    accelerate.cpu_offload(model, device)
    if first == "offload":
        fa.patch(model)
    expected = stock.to(device)(tokens).logits
    assert fused_calls(model, tokens) == {"swiglu"}
    torch.testing.assert_close(model(tokens).logits, expected)
    fa.unpatch(model)
    assert fused_calls(model, tokens) == set()
    torch.testing.assert_close(model(tokens).logits, expected)


def test_saving_pickling_and_exporting_load_in_a_new_process(python, tmp_path):
    stock, patched = pair("llama", "cpu", use_cache=False)
    tokens, program = torch.randint(3, 100, (2, 8)), io.BytesIO()
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    exported = torch.export.export(patched, (tokens,))
    assert "fused_act.mlp" in exported.graph_module.code
    torch.export.save(exported, program)
    torch.save((patched, program.getvalue(), tokens, patched(tokens)[0]), tmp_path / "saved")
    printed = python(
        f"""
        import io, sys, torch
        model, program, tokens, logits = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
        host_time = sys.modules["fused_act.matching.host_time"]
        host_time.LIMITS = host_time.Limits()  # as in this process
        exported = torch.export.load(io.BytesIO(program)).module()
        print([torch.equal(each(tokens)[0], logits) for each in (model, exported)])
        """
    )
    assert printed == "[True, True]"


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("family", ["llama", "apertus", "gpt_oss"])
def test_torch_compile_has_no_graph_break(family, tokens, device):
    stock, patched = pair(family, device)
    for model in (stock, patched) if family == "gpt_oss" else ():
        model.set_experts_implementation("batched_mm")
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same(patched, stock, tokens)
