"""A transformers model and a step for it, as ``python -m fused_act compare`` describes them."""

import os
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.measuring.stepping import StepFunction
from fused_act.measuring.turns import best_device

# The first of transformers' tasks that knows a model is taken. BERT is also a causal LM to it.
_TASKS = {
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SpeechSeq2Seq": "SPEECH_SEQ_2_SEQ",
    "MaskedLM": "MASKED_LM",
    "CausalLM": "CAUSAL_LM",
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
    "ImageClassification": "IMAGE_CLASSIFICATION",
}
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_STACKS = ("text_config", "encoder", "decoder")  # A vision tower stays whole.
_OWN_STEP = "Load it yourself, and call fa.compare with a step of your own."


def load(flags: Namespace) -> tuple[nn.Module, StepFunction, str]:
    """Also returns a line that says what a step is."""
    if flags.model.startswith((".", os.sep)) and not os.path.exists(flags.model):
        raise FileNotFoundError("there is no such folder.")
    import transformers  # which the library itself does not need

    device = best_device()
    on_cpu = device.type == "cpu"
    dtype = getattr(torch, flags.dtype or ("float32" if on_cpu else "bfloat16"))
    config = transformers.AutoConfig.from_pretrained(flags.model)
    tasks = (
        getattr(transformers, f"AutoModelFor{task}")
        for task, mapping in _TASKS.items()
        if type(config) in getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING")
    )
    if (task := next(tasks, None)) is None:
        raise ValueError(f"No input is known for a {config.model_type} model. {_OWN_STEP}")
    if flags.layers:
        stacks = [getattr(config, name) for name in config.sub_configs if name in _STACKS]
        for stack in stacks or [config]:
            _keep_layers(stack, flags.layers)
        transformers.logging.set_verbosity_error()  # or it lists the weights that are left out
    length = _length(config, flags.length, 128 if on_cpu else 2048)
    if flags.random_weights:
        with device:
            model = task.from_config(config, dtype=dtype)
    else:
        model = task.from_pretrained(flags.model, config=config, dtype=dtype).to(device)
    with device:
        inputs = _inputs(model, flags.batch or (1 if on_cpu else 4), length, dtype)
    shape = " x ".join(map(str, inputs[model.main_input_name].shape))
    kind = "a forward" if flags.inference else "a forward and backward"
    description = f"{type(model).__name__}, {dtype}, on {device}: {kind} on {shape}"
    if flags.random_weights and getattr(config, "quantization_config", None):
        description += "\nThe random weights are not quantised, unlike the checkpoint's."
    if flags.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if flags.lora:
        import peft

        # By default B starts at zero, and with it A's gradient.
        adapters = peft.LoraConfig(
            r=flags.lora, target_modules="all-linear", init_lora_weights=False
        )
        model = peft.get_peft_model(model, adapters)
    if flags.inference and not config.is_encoder_decoder:  # whose decoder reads the labels
        del inputs["labels"]
    # PEFT's adapters are float32, and trainers run them under autocast.
    casts = bool(flags.lora) and dtype != torch.float32

    def step(model: nn.Module) -> Tensor:
        region = torch.autocast(device.type, dtype if casts else None, enabled=casts)
        with region, torch.set_grad_enabled(not flags.inference):
            output = model(**inputs)
        result: Tensor = output.logits if flags.inference else output.loss
        return result

    return model.train(not flags.inference), step, description


def _keep_layers(config: Any, count: int) -> None:
    if hasattr(config, "depths"):
        raise ValueError("--layers cannot cut a model that has stages of different widths.")
    depths = {name: getattr(config, name) for name in _DEPTHS if hasattr(config, name)}
    if count > (most := max(depths.values(), default=0)):
        raise ValueError(f"--layers is {count}, but the model's config has {most} layers.")
    for name, value in vars(config).items():
        if isinstance(value, list) and len(value) == most and "layer" in name:  # as layer_types
            del value[count:]
    if shared := getattr(config, "num_kv_shared_layers", 0):  # which are the last ones
        config.num_kv_shared_layers = max(shared - (most - count), 0)
    for name, depth in depths.items():
        setattr(config, name, min(depth, count))


def _length(config: Any, asked: int | None, usual: int) -> int:
    text = config.get_text_config()
    limits = (
        getattr(text, f"max_{name}", 0) for name in ("target_positions", "position_embeddings")
    )
    if (most := next(filter(None, limits), 0)) <= 0:
        return asked or usual
    if asked and asked > most:
        raise ValueError(f"--length is {asked}, but the model has {most} positions.")
    return asked or min(usual, most // 8 * 8)  # RoBERTa reserves two of its 514


def _inputs(model: Any, batch: int, length: int, dtype: torch.dtype) -> dict[str, Any]:
    config, name = model.config, model.main_input_name
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", 224)
    if name == "pixel_values" and hasattr(vision, "num_channels") and isinstance(side, int):
        images = torch.randn(batch, vision.num_channels, side, side, dtype=dtype)
        return {name: images, "labels": torch.randint(config.num_labels, (batch,))}
    if name == "input_ids":
        x = tokens = torch.randint(config.get_text_config().vocab_size, (batch, length))
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        tokens = torch.randint(config.vocab_size, (batch, length))
        x = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)
    else:
        raise ValueError(f"No input is known for this model's {name}. {_OWN_STEP}")
    return {name: x, "labels": tokens} | ({"use_cache": False} if model.can_generate() else {})
