"""Tiny forms of well-known models, and how one that is compiled is compared with eager."""

from typing import NamedTuple

import pytest
import torch
import transformers
from torch import nn

from tests.patching import families

WIDTH, INNER = 32, 48
_SPECIAL_TOKENS = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}


class Fused(NamedTuple):
    """Numbers of MLPs, by the projections that were fused."""

    both: int
    first: int = 0


class Example(NamedTuple):
    model: nn.Module
    inputs: dict
    mlps: Fused


def tokens(length=8):
    return torch.randint(3, 100, (2, length))


def _t5(layers, activation):
    sizes = {"vocab_size": 100, "d_model": WIDTH, "d_ff": INNER, "d_kv": 8, "num_heads": 2}
    config = transformers.T5Config(num_layers=layers, feed_forward_proj=activation, **sizes)
    inputs = {"input_ids": tokens(), "decoder_input_ids": tokens(5), "use_cache": False}
    return Example(transformers.T5ForConditionalGeneration(config), inputs, Fused(2 * layers))


def _encoder_and_decoder(family, layers, source, **settings):
    sizes = {"layers": layers, "attention_heads": 2, "ffn_dim": INNER}
    settings |= {f"{half}_{k}": n for half in ("encoder", "decoder") for k, n in sizes.items()}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=100, d_model=WIDTH, **_SPECIAL_TOKENS, **settings
    )
    inputs = source | {"decoder_input_ids": tokens(5), "use_cache": False}
    return Example(transformers.AutoModel.from_config(config), inputs, Fused(2 * layers))


def _whisper(layers):
    audio = {"input_features": torch.randn(2, 6, 16)}
    return _encoder_and_decoder("whisper", layers, audio, num_mel_bins=6, max_source_positions=8)


def _causal(family, layers):
    model = families.tiny_model(family, num_hidden_layers=layers)
    return Example(model, {"input_ids": tokens(), "use_cache": False}, Fused(layers))


def _encoder(family, layers, inputs, **settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, **sizes, **settings
    )
    model = transformers.AutoModel.from_config(config, add_pooling_layer=False)
    return Example(model, inputs, Fused(layers))


def _pytorchs(layers):
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(WIDTH, 2, INNER, batch_first=True), layers
    )
    return Example(model, {"src": torch.randn(2, 8, WIDTH)}, Fused(layers))


def _diffusion(name, layers, latents, inputs=None, **settings):
    diffusers = pytest.importorskip("diffusers", reason="needs diffusers")
    model = getattr(diffusers, name)(
        num_layers=layers, num_attention_heads=2, attention_head_dim=16, in_channels=4, **settings
    )
    text = {"encoder_hidden_states": torch.randn(2, 5, 24), "timestep": torch.rand(2)}
    return model, {"hidden_states": torch.randn(latents), **text, **(inputs or {})}


def _flux(layers):
    inputs = {
        "pooled_projections": torch.randn(2, 12),
        "guidance": torch.rand(2),
        "img_ids": torch.rand(8, 3),
        "txt_ids": torch.rand(5, 3),
    }
    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 12, "axes_dims_rope": (4, 4, 8)}
    settings = {"num_single_layers": layers, "guidance_embeds": True, **sizes}
    parts = _diffusion("FluxTransformer2DModel", layers, (2, 8, 4), inputs, **settings)
    # A double block has two, and time, guidance and pooled text have one each. A single block
    # joins its activation to attention's result before the last projection.
    return Example(*parts, Fused(2 * layers + 3, first=layers))


def _sd3(layers):
    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 12, "caption_projection_dim": 32}
    inputs = {"pooled_projections": torch.randn(2, 12)}
    parts = _diffusion("SD3Transformer2DModel", layers, (2, 4, 4, 4), inputs, **sizes)
    # The last block has none for the text. Time and pooled text have one each.
    return Example(*parts, Fused(2 * layers - 1 + 2))


def _wan(layers):
    sizes = {"text_dim": 24, "ffn_dim": INNER, "freq_dim": 16, "rope_max_seq_len": 8}
    parts = _diffusion("WanTransformer3DModel", layers, (2, 4, 2, 4, 4), **sizes)
    return Example(*parts, Fused(layers + 2))  # time and text have one each


FAMILIES = {
    "flan-t5": lambda layers: _t5(layers, "gated-gelu"),
    "t5": lambda layers: _t5(layers, "relu"),
    "whisper": _whisper,
    "bart": lambda layers: _encoder_and_decoder("bart", layers, {"input_ids": tokens()}),
    "opt": lambda layers: _causal("opt", layers),
    "nn.TransformerEncoder": _pytorchs,
    "bert": lambda layers: _encoder("bert", layers, {"input_ids": tokens()}, vocab_size=100),
    "vit": lambda layers: _encoder(
        "vit", layers, {"pixel_values": torch.randn(2, 3, 8, 8)}, image_size=8, patch_size=4
    ),
    "gpt2": lambda layers: _causal("gpt2", layers),
    "llama": lambda layers: _causal("llama", layers),
    "flux": _flux,
    "sd3": _sd3,
    "wan": _wan,
}


def on_device(inputs, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def tiny(family, device, layers=2):
    """In evaluation mode. Its biases are not zero, and its pre-activations are about 1 in size."""
    model, inputs, mlps = FAMILIES[family](layers)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, WIDTH**-0.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.3)
    return Example(model.to(device).eval(), on_device(inputs, device), mlps)


def assert_fused(messages, expected):
    fused = [message for message in messages if message.startswith("fused ")]
    phrases = ("with both projections", "with the first projection")
    counts = Fused(*(sum(phrase in message for message in fused) for phrase in phrases))
    assert counts == expected, "\n".join(messages)


def results(model, inputs, call=None, autocast=False):
    """The outputs and every gradient, from `call` if it is given. Dropout repeats its draws."""
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
        output = (model if call is None else call)(**inputs)
    outputs = [output] if torch.is_tensor(output) else output.values()
    output = torch.cat([each.flatten() for each in outputs])
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    output.backward(weights.to(output))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **gradients}


def errors(actual, expected):
    """Each tensor's, relative to its own size."""
    assert actual.keys() == expected.keys()
    sizes = {name: float(tensor.float().norm()) for name, tensor in expected.items()}
    # A key's bias has no gradient but rounding errors, so it is judged by its weight's.
    for name in sizes:
        if sizes[name] < 1e-4 * (size := sizes.get(name.removesuffix("bias") + "weight", 0)):
            sizes[name] = size
    differences = {name: float((actual[name] - expected[name]).float().norm()) for name in sizes}
    return {name: error and error / sizes[name] for name, error in differences.items()}


def assert_close(actual, expected, tolerance=1e-4):
    wrong = {name: e for name, e in errors(actual, expected).items() if not e < tolerance}
    assert not wrong, f"relative errors: {wrong}"
