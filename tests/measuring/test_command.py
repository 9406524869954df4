"""python -m fused_act compare, on tiny models in folders."""

import re

import pytest

import fused_act as fa
from fused_act.__main__ import main

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
TEXT = SIZES | {"num_hidden_layers": 3, "vocab_size": 64, "max_position_embeddings": 18}
GEMMA = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "qwen2": TEXT | {"num_key_value_heads": 2},  # which lists a type for each layer
    "roberta": TEXT,
    "t5": {"d_model": 16, "d_ff": 32, "d_kv": 8, "vocab_size": 64, "decoder_start_token_id": 0},
    "vit": SIZES | {"image_size": 32},
    "clip_text_model": TEXT,
    "clip": {"text_config": TEXT, "vision_config": SIZES | {"num_hidden_layers": 1}},
    "xlnet": {"d_model": 16, "d_inner": 32, "n_head": 2, "d_head": 8, "vocab_size": 64},
    "t5gemma": {"encoder": GEMMA, "decoder": GEMMA, "vocab_size": 64},
    "gemma4_text": GEMMA | {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 0},
    "llama": TEXT | {"quantization_config": {"quant_method": "fp8"}},
    "convnext": {},
}


@pytest.fixture(autouse=True)
def _same_verbosity():
    verbosity = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(verbosity)


def saved_config(kind, folder):
    (config := transformers.AutoConfig.for_model(kind, **CONFIGS[kind])).save_pretrained(folder)
    return config


def fused_calls_in(printed):
    return sum(map(int, re.findall(r"(\d+)  fused$", printed, re.M)))


def test_saved_weights_with_fewer_layers(tmp_path, capsys):
    config = saved_config("qwen2", tmp_path)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert main(["compare", str(tmp_path), "--layers=2", "--batch=3", "--length=5"]) == 0
    printed = capsys.readouterr().out
    assert re.match(r"Qwen2ForCausalLM, .*a forward and backward on 3 x 5\n", printed)
    assert re.search(r"error +[\d.e-]+, in the gradient of model\.", printed)
    assert fused_calls_in(printed) == 2


@pytest.mark.parametrize(
    ("kind", "flags", "calls", "expected"),
    [
        ("qwen2", "--lora=4 --recompute --dtype=bfloat16", 1, "both projections and LoRA"),
        ("qwen2", "--inference", 1, "a forward on . x 16"),
        ("roberta", "--checkpointing", 1, "RobertaForMaskedLM"),
        ("t5", "--length=4", 2, "decoder.block"),
        ("vit", "", 1, "on . x 3 x 32 x 32"),
        ("clip", "", 1, "on . x 3 x 224 x 224"),
        ("xlnet", "", 1, "XLNet"),
        ("t5gemma", "", 2, "model.encoder"),
        ("gemma4_text", "", 1, "Gemma4"),
        ("llama", "", 1, "not quantised"),
    ],
)
def test_random_weights(kind, flags, calls, expected, tmp_path, capsys):
    saved_config(kind, tmp_path)
    assert main(["compare", str(tmp_path), "--random-weights", "--layers=1", *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert re.search(expected, printed)
    assert fused_calls_in(printed) == calls


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (None, "", "Cannot compare .*no such folder"),
        ("convnext", "--layers=1", "stages of different widths"),
        ("qwen2", "", "Cannot compare .*model.safetensors"),
        ("qwen2", "--layers=4", "--layers is 4, but the model's config has 3"),
        ("qwen2", "--length=19", "--length is 19, but the model has 18 positions"),
        ("clip_text_model", "", "No input is known .* fa.compare"),
    ],
)
def test_what_cannot_be_loaded(kind, flags, message, tmp_path):
    if kind:
        saved_config(kind, tmp_path / "model")
    with pytest.raises(SystemExit, match=message):
        main(["compare", str(tmp_path / "model"), *flags.split()])


def test_a_size_must_be_positive(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["compare", str(tmp_path), "--batch=0"])
    assert "--batch: invalid positive_integer value: '0'" in capsys.readouterr().err


def test_fp8_reaches_the_gemms(tmp_path, capsys):
    """This backend follows the recipe at any size."""
    saved_config("qwen2", tmp_path)
    with fa.backend("torch"):
        main(["compare", str(tmp_path), "--random-weights", "--layers=1", "--fp8"])
    printed = capsys.readouterr().out
    assert "; in FP8" in printed
    assert 0.02 < float(re.search(r"error +([\d.]+),", printed)[1]) < 0.2
