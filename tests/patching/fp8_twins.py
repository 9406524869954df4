"""FP8 layers of each library, and their twins, which have the same values in ordinary weights."""

import copy
import io
import json
from unittest import mock

import pytest
import torch
from torch import nn

import fused_act as fa
from tests.support.calls import Calls
from tests.support.environment import HAS_GPU

transformers = pytest.importorskip("transformers")
finegrained = pytest.importorskip("transformers.integrations.finegrained_fp8")

# A GPU quantises the activations too, and the CPU does not. Scales differ by factors of 2 to 8.
DTYPE, TOLERANCE = (torch.bfloat16, 0.12) if HAS_GPU else (torch.float32, 1e-4)
HIDDEN, WIDTH, BLOCK = 256, 384, (128, 128)


@pytest.fixture(autouse=True)
def no_hub_kernels(monkeypatch):
    def refuse():
        pytest.fail("a stock FP8 forward ran")

    monkeypatch.setattr(finegrained, "load_finegrained_fp8_kernel", refuse)
    monkeypatch.setenv("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", "1")


def error(actual, expected):
    actual, expected = actual.detach().float(), expected.detach().float()
    return float((actual - expected).norm() / expected.norm())


def quantized(shape, block=BLOCK, scale_dtype=torch.float32):
    """Its blocks differ in size, so that none could take another's scale."""
    data, scale, _ = fa.QuantizedWeight.quantize(torch.randn(shape) * shape[-1] ** -0.5, block)
    factors = 2.0 ** ((torch.arange(scale.numel()) + torch.randint(4, ())) % 4 - 2)
    return fa.QuantizedWeight(data, (scale * factors.view_as(scale)).to(scale_dtype), block)


def _finegrained(weight, **options):
    block = None if weight.block == (None, None) else weight.block
    layer = finegrained.FP8Linear(*weight.data.shape[::-1], block, **options)
    layer.weight.data = weight.data
    layer.weight_scale_inv.data = weight.scale.view_as(layer.weight_scale_inv)
    return layer


def _rowwise(weight):
    from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear

    layer = CompressedTensorsFP8Linear(*weight.data.shape[::-1])
    layer.weight.data, layer.weight_scale.data = weight.data, weight.scale.T.contiguous()
    return layer


def torchao_layer(weight, weight_only=False, **options):
    ao = pytest.importorskip("torchao.quantization.quantize_.workflows.float8.float8_tensor")
    block = [size or whole for size, whole in zip(weight.block, weight.data.shape)]
    inputs = None if weight_only else ao.QuantizeTensorToFloat8Kwargs(**options)
    tensor = ao.Float8Tensor(*weight[:2], block, act_quant_kwargs=inputs, dtype=DTYPE)
    layer = nn.Linear(*weight.data.shape[::-1], bias=False)
    layer.weight = nn.Parameter(tensor, requires_grad=False)
    return layer


# Each has a block, the scales' dtype, and what makes a layer of such a weight.
FORMATS = {
    "blocks": (BLOCK, torch.float32, _finegrained),
    "e8m0": (BLOCK, torch.float8_e8m0fnu, lambda w: _finegrained(w, scale_fmt="ue8m0")),
    "static": ((None, None), torch.float32, lambda w: _finegrained(w, activation_scheme="static")),
    "rowwise": ((1, None), torch.float32, _rowwise),
    "torchao_rows": ((1, None), torch.float32, torchao_layer),
    "torchao_blocks": (BLOCK, torch.float32, torchao_layer),
    "torchao_tensor": ((None, None), torch.float32, torchao_layer),
}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(HIDDEN, WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(WIDTH, HIDDEN)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    """A lone linear layer, and an MLP."""

    def __init__(self):
        super().__init__()
        self.lone, self.mlp = nn.Linear(HIDDEN, HIDDEN), Mlp()

    def forward(self, x):
        return self.mlp(self.lone(x))


def layers(form, device, names=("lone", "mlp.gate", "mlp.up", "mlp.down"), **options):
    """A model with those layers in FP8, and its twin."""
    (block, scale_dtype, make), twin = FORMATS[form], Layer().to(DTYPE)
    ours = copy.deepcopy(twin)
    for name in names:
        plain = twin.get_submodule(name)
        weight = quantized(plain.weight.shape, block, scale_dtype)
        plain.weight.data, layer = weight.dequantize(DTYPE), make(weight, **options)
        layer.bias = ours.get_submodule(name).bias
        ours.set_submodule(name, layer)
    return ours.to(device), twin.to(device)


def tokens(device, count=40):
    return torch.randn(count, HIDDEN, device=device, dtype=DTYPE, requires_grad=True)


def assert_close(ours, twin, x, *others):
    """In the result, and in the gradients of x and of any adapters."""

    def step(model):
        torch.manual_seed(1)
        y = model(x, *others)
        factors = [p for name, p in model.named_parameters() if "lora_" in name]
        return y, *torch.autograd.grad(y, [x, *factors], torch.randn_like(y))

    for actual, expected in zip(step(ours), step(twin), strict=True):
        assert actual.dtype == expected.dtype
        assert error(actual, expected) < TOLERANCE


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def count_calls(model, *inputs):
    with torch.no_grad(), Calls() as calls:
        model(*inputs)
    return len(calls.ours)


def qwen3_config(**settings):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "moe_intermediate_size": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
    return transformers.Qwen3MoeConfig(
        vocab_size=128, num_hidden_layers=2, **sizes | heads | experts | settings
    )


def save_qwen3(folder):
    """As Qwen's FP8 releases are laid out. It returns the twin."""
    from safetensors.torch import load_file, save_file

    automatic = transformers.AutoModelForCausalLM
    automatic.from_config(qwen3_config(), dtype=DTYPE).save_pretrained(folder)
    plain, fp8 = load_file(file := folder / "model.safetensors"), {}
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        weight = quantized(plain[name].shape)
        plain[name] = weight.dequantize(DTYPE)
        fp8 |= {name: weight.data, f"{name}_scale_inv": weight.scale}
    assert "model.layers.1.mlp.experts.3.gate_proj.weight_scale_inv" in fp8
    twin = transformers.Qwen3MoeForCausalLM.from_pretrained(
        None, config=qwen3_config(), state_dict=dict(plain), dtype=DTYPE
    )
    twin.name_or_path = str(folder)  # or PEFT would ask the Hub for its config
    save_file(plain | fp8, file, {"format": "pt"})
    config = json.loads((file := folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": BLOCK,
    }
    file.write_text(json.dumps(config))
    return twin


def stays_fp8():
    """Without a GPU, transformers would dequantise a checkpoint as it loads."""
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8"
    return mock.patch(f"{quantizer}.is_torch_xpu_available", return_value=not HAS_GPU)
