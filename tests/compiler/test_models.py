"""The compiler's pass on whole models: it fuses every MLP, and the results are eager's."""

import logging

import pytest
import torch

import fused_act as fa
from fused_act.compiler.fusion_pass import fuse
from tests.compiler import cases as compiler_cases
from tests.compiler.cases import Pass

pytest.importorskip("transformers", reason="needs transformers")

import transformers

from tests.compiler.models import (
    FAMILIES,
    Example,
    Fused,
    assert_close,
    assert_fused,
    errors,
    on_device,
    results,
    tiny,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


@pytest.fixture(autouse=True)
def _float32_convolutions(monkeypatch):
    # In TF32, a last bit that differs before a patch embedding's gradient grows a thousandfold.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def compare(example, reference=None):
    """Returns the ops of ours that the graph calls."""
    model, inputs, mlps = example
    backend, expected = Pass(), results(model, inputs, reference)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(results(model, inputs, compiled), expected)
    assert_fused(backend.lines, mlps)
    assert "_modules" not in backend.outcome.log  # which is in Dynamo's paths through PEFT
    return backend.outcome.ops


@pytest.mark.parametrize("family", FAMILIES)
def test_every_mlp_is_fused(family, device):
    example = tiny(family, device, layers=1 if family == "flux" else 2)
    ops = compare(example)
    assert sorted(ops) == ["linear_act"] * example.mlps.first + ["mlp"] * example.mlps.both


def test_the_tolerance_tells_one_gelu_from_the_other(device):
    model, inputs, _ = tiny("bert", device)
    expected = results(model, inputs)
    model.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.GELU("tanh")
    with pytest.raises(AssertionError, match=r"0\.intermediate\.dense\.weight"):
        assert_close(results(model, inputs), expected)


_ONLY_WITH_A_GPU = ("flan-t5", "t5", "whisper", "bart", "opt", "nn.TransformerEncoder", "vit")


@pytest.mark.parametrize(
    "family",
    ["bert", "gpt2", *(pytest.param(name, marks=pytest.mark.gpu) for name in _ONLY_WITH_A_GPU)],
)
def test_with_inductor(family, device, caplog):
    model, inputs, mlps = tiny(family, device, layers=1)
    compiled = torch.compile(model, backend="fused_act", fullgraph=True)
    with caplog.at_level(logging.INFO, "fused_act.compiler"):
        assert_close(results(model, inputs, compiled), results(model, inputs))
    assert_fused(caplog.messages, mlps)


def pretrained(name, device):
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"needs {name}, which cannot be downloaded: {str(error)[:80]}")
    config, inputs = model.config, {"input_ids": 1000 + tokens()}
    layers = config.num_hidden_layers
    if config.model_type == "whisper":
        inputs = {"input_features": torch.randn(1, config.num_mel_bins, 3000)}
        layers += config.decoder_layers
    elif config.model_type == "t5":
        layers += config.num_decoder_layers
    if config.is_encoder_decoder:
        batch = len(*inputs.values())
        inputs |= {"decoder_input_ids": 1000 + tokens(5)[:batch], "use_cache": False}
    pooler = int(config.model_type == "bert")  # a projection and tanh
    return Example(model.to(device), on_device(inputs, device), Fused(layers, pooler))


@pytest.mark.parametrize(
    "name", ["openai/whisper-tiny", "google/flan-t5-small", "google-bert/bert-base-uncased"]
)
def test_a_real_model(name, device, caplog):
    def fused_and_eager(graph, inputs):
        fuse(graph)
        return graph

    model, inputs, mlps = pretrained(name, device)
    compiled = torch.compile(model, backend=fused_and_eager, fullgraph=True)
    with caplog.at_level(logging.INFO, "fused_act.compiler"):
        assert_close(results(model, inputs, compiled), results(model, inputs), 2e-4)
    assert_fused(caplog.messages, mlps)


@pytest.mark.parametrize(
    ("family", "is_between"), [("flan-t5", True), ("nn.TransformerEncoder", True), ("gpt2", False)]
)
def test_dropout_before_the_last_projection_leaves_that_one_out(family, is_between, device):
    model, inputs, mlps = tiny(family, device, layers=1)
    compare(Example(model.train(), inputs, Fused(0, mlps.both) if is_between else mlps))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_is_fused_with_its_low_rank_terms(family, dropout, device):
    peft = pytest.importorskip("peft", reason="needs peft")
    model, inputs, mlps = tiny(family, device)
    config = peft.LoraConfig(
        target_modules="all-linear", lora_dropout=dropout, lora_alpha=6, init_lora_weights=False
    )
    ops = compare(Example(peft.get_peft_model(model, config).train(), inputs, mlps))
    assert ops == ["_any_mlp" if dropout else "lora_mlp"] * mlps.both


def test_transformers_stacked_experts(device):
    # In 5.17, a row mask always comes between the first projection and the activation.
    transformers = pytest.importorskip("transformers", "5.27", reason="needs transformers")
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    config = transformers.MixtralConfig(hidden_size=16, intermediate_size=32, num_local_experts=4)
    config._experts_implementation = "grouped_mm"
    experts, ids = MixtralExperts(config), torch.rand(8, 4, device=device).topk(2).indices

    def routed(x, scales, w_in, w_out):
        weights = {"gate_up_proj": w_in, "down_proj": w_out}
        return torch.func.functional_call(experts, weights, (x, ids, scales))

    shapes = (8, 16), (8, 2), (4, 64, 16), (4, 16, 32)
    inputs = compiler_cases.tensors(*shapes, dtype=torch.bfloat16, device=device)
    assert compiler_cases.compare(routed, inputs).ops == ["grouped_mlp"]


@pytest.mark.parametrize("family", ["flan-t5", "bert", "gpt2", "llama"])
def test_under_autocast_it_is_as_accurate_as_eager(family, device):
    model, inputs, mlps = tiny(family, device, layers=1)
    backend, exact = Pass(), results(model, inputs)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    actual, eager = (results(model, inputs, call, autocast=True) for call in (compiled, model))
    assert_fused(backend.lines, mlps)
    assert actual["output"].dtype == eager["output"].dtype
    # The two round differently, so both are judged by float32.
    ours, theirs = errors(actual, exact), errors(eager, exact)
    assert [name for name in exact if not ours[name] < 2 * theirs[name] + 0.005] == []


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_dynamic_shapes_need_one_graph(family, device):
    model, inputs, mlps = tiny(family, device, layers=1)
    backend = Pass()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape, stance in ((3, 7), "default"), ((5, 11), "fail_on_recompile"):
        inputs["input_ids"] = torch.randint(3, 100, shape, device=device)
        with torch.compiler.set_stance(stance):
            assert_close(results(model, inputs, compiled), results(model, inputs))
    # Dynamo starts again once it has seen which floats must be constants.
    assert_fused(set(backend.lines), mlps)


# Not Llama: with the package `kernels`, its attention has a side effect that Dynamo refuses here.
@pytest.mark.parametrize(("family", "reentrant"), [("bert", False), ("gpt2", True)])
def test_gradient_checkpointing(family, reentrant, device):
    example = tiny(family, device)
    example.model.config.use_cache = False
    example.model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    example.model.disable_input_require_grads()  # that hook would break the graph
    # On a GPU, a compiled checkpoint does not draw eager's dropout masks.
    reference = torch.compile(example.model, backend="aot_eager") if device.type == "cuda" else None
    assert compare(example, reference) == ["mlp"] * 2


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_a_patched_model_ends_with_whole_mlps(family, device):
    model, inputs, mlps = tiny(family, device)
    backend, expected = Pass(), results(model, inputs)
    assert len(fa.patch(model).patched) == mlps.both
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(results(model, inputs, compiled), expected)
    assert backend.outcome.ops == ["mlp"] * mlps.both


def test_layers_compiled_alone_share_one_graph(device, caplog):
    model, inputs, _ = tiny("llama", device, layers=3)
    expected = results(model, inputs)
    for layer in model.model.layers:
        layer.compile(backend="fused_act", fullgraph=True)
    with caplog.at_level(logging.INFO, "fused_act.compiler"):
        assert_close(results(model, inputs), expected)
    assert_fused(caplog.messages, Fused(1))
