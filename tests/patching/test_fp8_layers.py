"""fa.patch on the FP8 linear layers of transformers, compressed-tensors and torchao."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from fused_act.matching import host_time
from fused_act.patching import kernel_gaps
from tests.patching import fp8_twins
from tests.patching.fp8_twins import (
    DTYPE,
    FORMATS,
    TOLERANCE,
    assert_close,
    count_calls,
    error,
    finegrained,
    layers,
    no_hub_kernels,  # noqa: F401
    pickled,
    tokens,
)
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:fa.patch found nothing")
FUSED = "swiglu in FP8, with both projections"


def rows(report):
    return report._fusions


def patched(form, device, **options):
    ours, twin = layers(form, device)
    fa.patch(ours, **options)
    return ours, twin


@pytest.mark.parametrize("form", FORMATS)
def test_each_format(form, device):
    (ours, twin), x = layers(form, device), tokens(device)

    def state():
        named = ours.named_parameters()
        modules = [(type(module), {*vars(module)}) for module in ours.modules()]
        return modules, [*ours.state_dict()], [(n, id(p), p.requires_grad) for n, p in named]

    before = state()
    assert rows(fa.patch(ours)) == {"lone": "a linear layer in FP8", "mlp": FUSED}
    assert_close(ours, twin, x)
    assert count_calls(ours, x) == 2
    assert state()[1:] == before[1:]
    ours(x).sum().backward()
    trained = [name for name, p in ours.named_parameters() if p.grad is not None]
    assert trained == ["lone.bias", "mlp.down.bias"]
    fa.unpatch(ours)
    assert state() == before


@pytest.mark.parametrize("form", ["blocks", "torchao_rows"])
def test_copies_and_pickles_are_patched(form, device):
    (ours, twin), x = patched(form, device), tokens(device)
    for other in (copy.deepcopy(ours), pickled(ours)):
        assert_close(other, twin, x)
        assert count_calls(other, x) == 2


def test_the_weights_are_read_at_each_call(device):
    ours, twin = patched("blocks", device)
    ours(x := tokens(device))
    other, twin = layers("blocks", device)
    for assign in (False, True):
        ours.load_state_dict(other.state_dict(), assign=assign)
        assert_close(ours, twin, x)
        other, twin = layers("blocks", device)


def test_weights_that_were_cast_do_not_lose_their_scales(device):
    ours = patched("blocks", device)[0].to(DTYPE)
    for module in (ours.lone, ours.mlp):
        with pytest.raises(TypeError, match="have been cast"):
            module(tokens(device))


def test_no_call_needs_the_stock_layers(device, monkeypatch):
    (ours, twin), x = patched("blocks", device), tokens(device, 1)
    monkeypatch.setattr(host_time, "LIMITS", host_time.Limits(2**34, 2**37, 2**30))
    monkeypatch.setattr(host_time, "is_launched", lambda x: True)
    assert count_calls(ours, x) == 2
    hook = ours.mlp.gate.register_forward_hook(lambda *arguments: arguments[-1] * 2)
    twin.mlp.gate.weight.data *= 2
    assert rows(fa.patch(ours))["mlp"] == "swiglu in FP8, alone (gate has a hook)"
    assert_close(ours, twin, x)
    hook.remove()
    twin.mlp.gate.weight.data /= 2
    monkeypatch.setattr(kernel_gaps, "_with_kernels", set())
    monkeypatch.setattr(kernel_gaps, "_lacks_kernels", lambda device: True)
    assert count_calls(ours, x) == 4
    assert_close(ours, twin, x)


@pytest.mark.parametrize(
    ("names", "row"),
    [
        (["mlp.down"], FUSED),
        (["mlp.gate", "mlp.up"], FUSED),
        (["mlp.gate"], "swiglu in FP8, alone (only one of gate and up is FP8)"),
    ],
)
def test_fp8_beside_ordinary_layers(names, row, device):
    ours, twin = layers("blocks", device, names)
    assert rows(fa.patch(ours)) == {"mlp": row}
    assert_close(ours, twin, tokens(device))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_lora(dropout, recompute, device):
    peft = pytest.importorskip("peft")
    names = ["lone", "gate", "up", "down"]
    config = peft.LoraConfig(target_modules=names, lora_dropout=dropout, init_lora_weights=False)
    ours, twin = (peft.inject_adapter_in_model(config, m) for m in layers("blocks", device))
    for model in (ours, twin):
        torch.manual_seed(2)
        for name, factor in model.named_parameters():
            if "lora_" in name:
                factor.data = 0.05 * torch.randn(factor.shape, device=device)
    assert rows(fa.patch(ours, recompute=recompute))["mlp"] == f"{FUSED} and LoRA"
    assert_close(ours, twin, x := tokens(device))
    assert count_calls(ours, x) == 2


def test_a_checkpoint_keeps_its_choice_when_a_hook_arrives(device):
    (ours, twin), x = patched("blocks", device), tokens(device)
    y = checkpoint(ours, x, use_reentrant=False)
    ours.mlp.gate.register_forward_hook(lambda *_: None)
    (actual,), (expected,) = (torch.autograd.grad(z.square().sum(), x) for z in (y, twin(x)))
    assert error(actual, expected) < TOLERANCE


def test_autocast_and_a_bias_of_another_dtype(device):
    (ours, twin), x = patched("blocks", device), tokens(device).float()
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        results = [ours(x)]
    with torch.no_grad():
        ours.lone.bias.data = ours.lone.bias.float()
        for y in (*results, ours(x.bfloat16())):
            assert y.dtype == torch.bfloat16
            assert error(y, twin(x.to(DTYPE))) < max(TOLERANCE, 0.02)


@pytest.mark.parametrize("form", ["blocks", "torchao_rows"])
@pytest.mark.usefixtures("no_compiled_graphs")
def test_compile(form, device):
    ours, twin = patched(form, device)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(compiled, twin, x := tokens(device))
    with torch.no_grad():
        assert error(compiled(x), twin(x)) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"weight_only": True}, "keeps the activations finer"), ({"hp_value_ub": 9.0}, "bounds")],
)
def test_other_schemes_of_torchao_are_left_alone(options, reason, device):
    ours, _ = layers("torchao_rows", device, **options)
    report = fa.patch(ours)
    assert reason in report.skipped["lone"]
    assert rows(report) == {"mlp": "swiglu, alone (gate's weight is a Float8Tensor)"}
    assert type(ours.lone) is nn.Linear


def test_other_layers_of_transformers_are_left_alone():
    model = nn.ModuleList(finegrained.FP8Linear(256, 256, (128, 128)) for _ in range(3))
    model[0].weight = nn.Parameter(torch.empty(256, 128, dtype=torch.int8), requires_grad=False)
    model[1].weight.data = model[1].weight.bfloat16()
    model[2].block_size = 64, 64
    model.append(finegrained.FP8GroupedLinear(256, 256, 2, (128, 128)))
    reasons = ["4-bit", "16 bits or more", "must be (4, 4), not (2, 2)", "not a known one"]
    for reason, row in zip(reasons, fa.patch(model).skipped.values(), strict=True):
        assert reason in row


def compressed(device, preset, **presets):
    """The twin is what compressed-tensors decompresses."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization

    model, groups = fp8_twins.Layer().to(DTYPE), {}
    for name in ("lone", "mlp.gate", "mlp.up", "mlp.down"):
        groups[name] = quantization.preset_name_to_scheme(presets.get(name, preset), [name])
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups)
    )
    for name, tensor in model.named_parameters():
        if name.endswith("scale"):
            tensor.data.uniform_(-12, -9).exp2_()
    (compressor := ModelCompressor()).compress_model(model.to(device))
    compressor.decompress_model(twin := copy.deepcopy(model))
    for layer in twin.modules():
        vars(layer).pop("forward", None)
    return model, twin


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8_DYNAMIC", "FP8"])
def test_compressed_tensors(preset, device):
    (ours, twin), x = compressed(device, preset), tokens(device)
    assert rows(fa.patch(ours)) == {"lone": "a linear layer in FP8", "mlp": FUSED}
    for model in (ours, copy.deepcopy(ours)):
        assert_close(model, twin, x)
        assert (count_calls(model, x), model.lone.weight.dtype) == (2, torch.float8_e4m3fn)
    fa.unpatch(ours)
    ours(x)
    assert ours.lone.weight.dtype == DTYPE  # as a stock model's is after its first call


@pytest.mark.parametrize(("preset", "reason"), [("W8A16", "not FP8"), ("W4A16", "4-bit")])
def test_one_other_layer_makes_compressed_tensors_decompress_all(preset, reason, device):
    ours, _ = compressed(device, "FP8_DYNAMIC", lone=preset)
    stock, report, x = copy.deepcopy(ours), fa.patch(ours), tokens(device)
    assert reason in report.skipped["lone"]
    assert "will decompress" in report.skipped["mlp.gate"]
    assert rows(report) == {"mlp": "swiglu, alone (compressed-tensors runs gate)"}
    with torch.no_grad():
        assert error(ours(x), stock(x)) < max(TOLERANCE, 0.02)
    # That call has decompressed it, and left each layer a forward but no hook.
    assert "compressed_tensors has replaced the forward of gate" in rows(fa.patch(ours))["mlp"]


def test_a_weight_only_scheme_of_compressed_tensors_is_left_alone(device):
    ours, _ = compressed(device, "FP8_DYNAMIC")
    ours.lone.quantization_scheme.input_activations = None
    assert "keeps the activations finer" in fa.patch(ours).skipped["lone"]


@on_ranks(2)
def test_fsdp():
    for each_layer in (False, True):
        (ours, twin), x = layers("blocks", "cpu"), tokens("cpu")
        ours.requires_grad_(False)
        fa.patch(ours)
        for module in (*(ours.mlp.children() if each_layer else ()), ours.lone, ours.mlp, ours):
            fully_shard(module, mesh=mesh(2))
        assert "FP8" in rows(fa.patch(ours))["mlp"]
        assert_close(ours, twin, x)


@on_ranks(2)
def test_tensor_parallelism_is_right_or_refuses_to_cut_a_block():
    from transformers.distributed.tensor_parallel import ColwiseParallel

    def sharded(weight):
        layer, style = FORMATS["blocks"][2](weight), ColwiseParallel()
        layer._hf_quantized_needs_local_tp = True
        for name in ("weight", "weight_scale_inv"):
            style.shard_param(layer, name, mesh(2))
        style.install_forward(layer, mesh(2))
        assert fa.patch(layer).patched == [""]
        return layer

    weight, x = fp8_twins.quantized((512, 256)), tokens("cpu").detach()
    expected = (x @ weight.dequantize(DTYPE).T).chunk(2, -1)[dist.get_rank()]
    assert error(sharded(weight)(x), expected) < TOLERANCE
    # Each rank's 240 rows get two of the four scales, so the shapes fit.
    with pytest.raises(ValueError, match=r"cuts a block.*240 of 480"):
        sharded(fp8_twins.quantized((480, 256)))(x)
