"""transformers' FP8 experts, and a checkpoint as it ships: loaded, patched, served and tuned."""

import copy
import re

import pytest
import torch
from torch import nn

import fused_act as fa
from fused_act.patching import kernel_gaps
from tests.patching import fp8_twins
from tests.patching.fp8_twins import (
    BLOCK,
    DTYPE,
    HIDDEN,
    TOLERANCE,
    assert_close,
    count_calls,
    error,
    finegrained,
    no_hub_kernels,  # noqa: F401
    pickled,
    quantized,
    tokens,
    transformers,
)
from tests.support.environment import ROOT

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fa.patch found nothing")
FUSED = "swiglu in FP8, with the experts' projections"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


class Holder(nn.Module):
    def __init__(self, config):
        super().__init__()
        models = transformers.models.qwen3_moe.modeling_qwen3_moe
        self.config, self.experts = config, models.Qwen3MoeExperts(config).to(DTYPE)

    def forward(self, x, ids, weights):
        return self.experts(x, ids, weights)


def experts(device, block=BLOCK, inner=128, implementation="eager", **settings):
    """Gate and up are quantised apart, as a checkpoint's are."""
    twin = Holder(fp8_twins.qwen3_config(moe_intermediate_size=inner))
    ours, twin.config._experts_implementation = copy.deepcopy(twin), "eager"
    ours.config._experts_implementation = implementation
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **settings)
    (root := nn.ModuleDict({"mlp": ours})).config = ours.config
    finegrained.replace_with_fp8_linear(root, [], config, True)
    form = block or (None, None), ours.experts.down_proj_scale_inv.dtype
    shapes = {"gate_up_proj": [(4, inner, HIDDEN)] * 2, "down_proj": [(4, HIDDEN, inner)]}
    ours.to_empty(device="cpu")
    for name, parts in shapes.items():
        parts = [quantized(shape, *form) for shape in parts]
        for i, suffix in enumerate(("", "_scale_inv")):
            getattr(ours.experts, name + suffix).data = torch.cat([p[i] for p in parts], 1)
        getattr(twin.experts, name).data = torch.cat([p.dequantize(DTYPE) for p in parts], 1)
    return ours.to(device), twin.to(device)


def routed(device, count=40):
    weights, ids = torch.rand(count, 4, device=device).topk(2)
    return tokens(device, count), ids, weights.to(DTYPE)


def with_lora(*models):
    config = peft.LoraConfig(target_modules=[], target_parameters=STACKS)
    for model in models:
        peft.inject_adapter_in_model(config, model)
        torch.manual_seed(2)
        for name, factor in model.named_parameters():
            if "lora_" in name:
                factor.data = 0.05 * torch.randn(factor.shape, device=factor.device)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scale_fmt": "ue8m0", "implementation": "grouped_mm"},
        {"block": None, "activation_scheme": "static"},
    ],
    ids=["blocks", "e8m0", "static"],
)
def test_experts(settings, device, monkeypatch):
    ours, twin = experts(device, **settings)
    assert f"{FUSED} and routing" in str(fa.patch(ours))
    experts(device)  # which gives their class another forward
    assert_close(ours, twin, *routed(device))
    assert_close(pickled(ours), twin, *routed(device))
    monkeypatch.setattr(kernel_gaps, "_with_kernels", set())
    monkeypatch.setattr(kernel_gaps, "_lacks_kernels", lambda device: True)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert count_calls(ours, *routed(device, 1)) == 1
    with pytest.raises(TypeError, match="have been cast"):
        ours.to(DTYPE)(*routed(device))


@pytest.mark.parametrize("way", ["patch", "fused_act"])
@pytest.mark.usefixtures("no_compiled_graphs")
def test_lora_on_experts(way, device):
    ours, twin = experts(device, implementation="eager" if way == "patch" else way)
    with_lora(ours, twin)
    if way == "patch":
        assert f"{FUSED}, routing and LoRA" in str(fa.patch(ours))
    inputs = routed(device)
    assert_close(ours, twin, *inputs)
    assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True), twin, *inputs)


def test_experts_under_autocast_give_the_dtype_of_x(device):
    (ours, twin), (x, *routing) = experts(device), routed(device)
    fa.patch(ours, recompute=True)
    with torch.autocast(device.type, torch.bfloat16):
        y = ours(x.float(), *routing)
    assert y.dtype == torch.float32
    assert error(y, twin(x, *routing)) < max(TOLERANCE, 0.02)


def test_peft_may_not_merge_an_adapter_into_fp8_data(device):
    ours, _ = experts(device)
    with_lora(ours)
    ours.experts.get_base_layer().register_forward_hook(lambda *_: None)
    assert "its LoRA raises" in str(fa.patch(ours))
    with pytest.raises(RuntimeError, match=r"have a hook\. PEFT would add it"):
        ours(*routed(device))


def test_a_rank_may_not_hold_part_of_a_block(device):
    ours, _ = experts(device)
    fa.patch(ours)
    first, last = ours.experts.gate_up_proj, ours.experts.down_proj
    first.data, last.data = first.data[:, :128], last.data[..., :64]
    with pytest.raises(ValueError, match=r"cuts a block.*64 of 128"):
        ours(*routed(device))


def test_scales_that_could_be_laid_out_in_two_ways_are_left_alone():
    assert "gate ends inside a block" in fa.patch(experts("cpu", inner=200)[0]).skipped["experts"]


def test_fp4_experts_are_left_to_transformers(monkeypatch):
    ours, _ = experts("cpu", implementation="fused_act")
    packed = torch.empty(4, 256, HIDDEN // 2, dtype=torch.int8)
    ours.experts.gate_up_proj = nn.Parameter(packed, requires_grad=False)
    assert "4-bit" in fa.patch(ours).skipped["experts"]
    interface = finegrained.ALL_FP8_EXPERTS_FUNCTIONS
    default = "auto" if "auto" in interface else "grouped_mm"
    monkeypatch.setitem(type(interface)._global_mapping, default, lambda *_: "their kernel")
    with pytest.warns(UserWarning, match="4-bit"):
        assert ours(*routed("cpu")) == "their kernel"


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    torch.manual_seed(0)
    return (folder := tmp_path_factory.mktemp("qwen3")), fp8_twins.save_qwen3(folder)


def load(folder, device):
    with fp8_twins.stays_fp8():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device)


def test_a_checkpoint_gives_its_twins_logits(qwen3, device):
    model, twin = load(qwen3[0], device), qwen3[1].to(device)
    dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    assert [*dtypes.values()].count(torch.float8_e4m3fn) == 13
    report = fa.patch(model)
    assert (len(report.patched), str(report).count("in FP8")) == (10, 6)
    assert set(report.skipped.values()) == {"it is attention"}
    ids = torch.randint(128, (4, 16), device=device)
    with torch.no_grad():
        actual, expected = (each(ids).logits.float() for each in (model, twin))
    # Not the worst, since FP8's noise sends a few tokens to another expert.
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.75) < TOLERANCE
    assert {name: tensor.dtype for name, tensor in model.state_dict().items()} == dtypes


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing", "ignore:'pin_memory'")
def test_the_manuals_examples_generate_and_train(qwen3, device, tmp_path):
    page = (ROOT / "docs" / "fp8.md").read_text(encoding="utf-8")
    serve, tune, _ = re.findall(r"```py\n(.*?)```", page, re.S)
    ids = torch.randint(128, (8, 16))
    names = {"name": qwen3[0], "prompt": ids[:1].to(device)}
    names["dataset"] = [{"input_ids": row, "labels": row} for row in ids]
    names["arguments"] = transformers.TrainingArguments(
        tmp_path, max_steps=6, learning_rate=3e-3, logging_steps=1, gradient_checkpointing=True
    )
    with fp8_twins.stays_fp8():
        exec(serve.replace('"cuda"', repr(str(device))), names)
    assert names["tokens"].shape == (1, 16 + 8)

    def gain(names):
        torch.manual_seed(1)
        exec(tune, names)
        losses = [entry["loss"] for entry in names["trainer"].state.log_history[:-1]]
        return losses[0] - losses[-1]

    twins_gain = gain(twins := names | {"model": copy.deepcopy(qwen3[1]).to(device)})
    assert twins_gain > 0.1
    assert gain(names) == pytest.approx(twins_gain, rel=0.1)
    factors = {n: p for n, p in names["model"].named_parameters() if "lora_B" in n}
    # Whether "all-linear" reaches a dense MLP beside the experts depends on PEFT's version.
    assert [*factors] == [n for n, _ in twins["model"].named_parameters() if "lora_B" in n]
    assert [sum(part in n for n in factors) for part in ("self_attn", "experts")] == [8, 2]
    assert all(factor.abs().max() > 0 for factor in factors.values())


def test_a_model_is_called_trainable_only_while_all_its_fp8_layers_are_patched(qwen3, device):
    model = load(qwen3[0], device)
    stock = model.hf_quantizer.is_trainable  # which it is in later releases
    fa.patch(model)
    assert copy.deepcopy(model).hf_quantizer.is_trainable
    fa.unpatch(model)
    assert model.hf_quantizer.is_trainable == stock
    model.model.layers[0].self_attn.q_proj.forward = print
    fa.patch(model)
    assert model.hf_quantizer.is_trainable == stock
