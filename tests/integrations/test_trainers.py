"""Runs the examples of docs/trainers.md, each beside the same program without fused_act."""

import collections
import copy
import os
import re
from unittest import mock

import pytest
import torch

import fused_act as fa
from tests.support.environment import HAS_GPU, ROOT

transformers = pytest.importorskip("transformers", reason="needs transformers")
accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
families = pytest.importorskip("tests.patching.families")

PAGE = (ROOT / "docs" / "trainers.md").read_text(encoding="utf-8")
# By the heading above each.
EXAMPLES = dict(re.findall(r"^##+ (\w+)\n.*?```py\n(.*?)```", PAGE, re.S | re.M))
STEPS, LAYERS = 2, 2
SETTINGS = {"max_steps": STEPS, "per_device_train_batch_size": 4, "optim": "sgd"}
SETTINGS |= {"learning_rate": 0.1, "save_strategy": "no", "dataloader_pin_memory": False}
SETTINGS |= {"tf32": False}  # or compiling would turn it on for all later tests
# Liger's other kernels need a GPU.
LIGER = dict.fromkeys(("rope", "rms_norm", "fused_linear_cross_entropy"), HAS_GPU)

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


@pytest.fixture(autouse=True)
def _leaves_no_trace(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with (
        mock.patch.dict(os.environ, CI="1"),  # with which TRL sends no telemetry
        mock.patch.object(torch, "compile", torch.compile),  # which Lightning's import replaces
        # Inductor has its own tests, and would take a minute here.
        mock.patch("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph),
    ):
        yield
    accelerate.state.AcceleratorState._reset_state(True)


def needs(package):
    return pytest.importorskip(package, reason=f"needs {package}")


def run(example, names):
    """Counts the ops of ours that it calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        exec(example, names)
    events = (event.name() for event in profile.profiler.kineto_results.events())
    return collections.Counter(name for name in events if name.startswith("fused_act::"))


def train(example, model, **names):
    """What the example adds to a copy's weights, and its count of MLPs' backward passes."""
    accelerate.state.AcceleratorState._reset_state(True)
    model = copy.deepcopy(model).train()
    before = {p: p.detach().clone() for p in model.parameters()}
    ids = torch.randint(3, 100, (4 * STEPS, 16), generator=torch.manual_seed(0))
    dataset = [{"input_ids": row, "labels": row} for row in ids]
    given = {"fa": fa, "transformers": transformers, "model": model, "dataset": dataset}
    given["arguments"] = transformers.TrainingArguments(**SETTINGS, liger_kernel_config=LIGER)
    given["loader"] = torch.utils.data.DataLoader(dataset, 4)
    given["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    calls = run(example, given | names)
    # An adapter's first factor starts at random, and its second at 0.
    trained = (p for name, p in model.named_parameters() if "lora_A" not in name)
    updates = [(p.detach().cpu() - before.get(p, 0)).flatten() for p in trained]
    return torch.cat(updates), calls["fused_act::_mlp_backward_pass"]


def assert_trains_alike(example, model, tolerance=1e-3, stock_example=None, **names):
    ours, passes = train(example, model, **names)
    with mock.patch.object(fa, "patch"), mock.patch.object(torch.nn.Module, "compile"):
        stock, stocks_passes = train(stock_example or example, model, **names)
    assert stocks_passes == 0
    assert passes >= STEPS * LAYERS
    assert (ours - stock).norm() < tolerance * stock.norm()


@pytest.fixture(scope="module")
def llama():
    return families.tiny_model("llama", num_hidden_layers=LAYERS, initializer_range=0.1)


def test_every_example_has_a_test():
    names = ["Trainer", "Compiling", "Liger", "TRL", "accelerate", "Lightning", "diffusers"]
    assert list(EXAMPLES) == [*names, "torchtitan"]
    assert PAGE.count("```") == 2 * len(EXAMPLES)


@pytest.mark.parametrize("heading", ["Trainer", "Compiling"])
def test_trainer(heading, llama):
    assert_trains_alike(EXAMPLES[heading], llama)


def test_trainer_compiles_a_patched_model_but_refuses_our_backends_name(llama):
    arguments = transformers.TrainingArguments(**SETTINGS, torch_compile=True)
    assert train(EXAMPLES["Trainer"], llama, arguments=arguments)[1] >= STEPS * LAYERS
    arguments = transformers.TrainingArguments(**SETTINGS, torch_compile_backend="fused_act")
    with pytest.raises(ValueError, match=r"(?i)fused_act"):
        transformers.Trainer(llama, arguments)


@pytest.fixture
def liger():
    """It also replaces the classes and functions in a family's module."""
    needs("liger_kernel.transformers")
    modules = (needs(f"transformers.models.{f}.modeling_{f}") for f in ("llama", "qwen3_moe"))
    with mock.patch.dict(vars(next(modules))), mock.patch.dict(vars(next(modules))):
        yield needs("transformers.integrations.liger").apply_liger_kernel


def test_liger(llama, liger):
    assert_trains_alike(EXAMPLES["Liger"], llama, 0.02 if HAS_GPU else 1e-3, EXAMPLES["Trainer"])


@pytest.mark.parametrize("with_lora", [False, True])
def test_liger_takes_all_but_the_fused_blocks(with_lora, liger):
    model = families.tiny_model("qwen3_moe")
    first, second = model.model.layers
    fa.patch(first)
    if with_lora:
        peft = needs("peft")
        config = peft.LoraConfig(target_parameters=["experts.down_proj"], target_modules=[])
        peft.inject_adapter_in_model(config, first)
    liger(model, {"fused_linear_cross_entropy": False})
    modules = first.mlp.experts, first.input_layernorm, second.mlp.experts
    assert ["forward" in vars(module) for module in modules] == [False, True, True]
    reason = fa.patch(model).skipped["model.layers.1.mlp.experts"]
    assert reason == "liger_kernel has replaced its forward"


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
def test_ligers_own_mlp_is_not_told_to_compile(llama, liger):
    mlp = needs("liger_kernel.transformers").LigerSwiGLUMLP(llama.config)
    assert fa.patch(mlp).skipped[""].startswith("it is Liger's: give Liger swiglu=False")


def test_trl(llama):
    trl, tokenizers = needs("trl"), needs("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    dataset = needs("datasets").Dataset.from_dict({"input_ids": torch.randint(3, 100, (8, 16))})
    config = trl.SFTConfig(**SETTINGS, bf16=False)
    assert_trains_alike(
        EXAMPLES["TRL"], llama, dataset=dataset, tokenizer=tokenizer, sft_config=config
    )


def test_accelerate(llama):
    assert_trains_alike(EXAMPLES["accelerate"], llama, 0.1)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning(llama):
    needs("lightning")
    # Adam would magnify the rounding errors of small gradients.
    with mock.patch("torch.optim.AdamW", lambda weights: torch.optim.SGD(weights, 0.1)):
        assert_trains_alike(EXAMPLES["Lightning"], llama, 0.1)


def test_diffusers(device):
    diffusers, models = needs("diffusers"), needs("tests.compiler.models")
    parts = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=models.tiny("flux", device, layers=1).model,
        **parts,
    )
    with pytest.raises(TypeError, match=r"not FluxPipeline\. .* holds: pipe\.transformer\.$"):
        fa.patch(pipe)
    shapes = {"prompt_embeds": (1, 5, 24), "pooled_prompt_embeds": (1, 12), "latents": (1, 4, 4)}
    inputs = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    inputs |= {"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "latent"}
    expected, names = pipe(**inputs).images, {"fa": fa, "pipe": pipe, "inputs": inputs}
    assert run(EXAMPLES["diffusers"], names)["fused_act::linear_act"] >= 1
    torch.testing.assert_close(names["images"], expected, rtol=1e-3, atol=1e-4)


def test_torchtitan(monkeypatch, tmp_path, device):
    """It needs no more than this, with torchtitan 0.4's pins:

    pip install --no-deps torchtitan spmd_types torch_remat torch_checkpointing attn-gym einops
    """
    titan = needs("torchtitan.config")
    (tmp_path / "fused.py").write_text(EXAMPLES["torchtitan"])
    monkeypatch.syspath_prepend(tmp_path)
    flavors, parallelism = needs("torchtitan.models.llama3"), needs("torchtitan.config.parallelism")
    config = flavors.build_model_config("debugmodel", parallelism=parallelism.ParallelismConfig())
    stock = config.layers[0].feed_forward.build().to(device)
    with pytest.warns(UserWarning, match="nothing to fuse"):
        fa.patch(stock)
    replaced = titan.apply_overrides(titan.OverrideConfig(imports=["fused.fused_mlp"]), config)
    assert len(replaced) == len(config.layers)
    ours = config.layers[0].feed_forward.build().to(device)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(8, config.dim, device=device, requires_grad=True)

    def step(block):
        return (y := block(x)), torch.autograd.grad(y.square().sum(), [x, *block.parameters()])

    torch.testing.assert_close(step(ours), step(stock), rtol=1e-3, atol=1e-4)
