"""Where transformers, compressed-tensors and torchao keep FP8 weights. None of them is imported."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.internals import cpython, huggingface, nn_modules

_Block = tuple[int | None, int | None]
# The data, its scale and the block that shares one. Otherwise, why no GEMM of ours may read it.
Found = tuple[Tensor, Tensor, _Block] | str
Reader = Callable[[Any], Found]

QUANTIZER_CLASSES = {
    "transformers.quantizers.quantizer_finegrained_fp8": "FineGrainedFP8HfQuantizer",
    "transformers.quantizers.quantizer_compressed_tensors": "CompressedTensorsHfQuantizer",
}
FOUR_BITS = "its weights are 4-bit, which no kernel of ours reads"
WIDENED = "its weights have 16 bits or more"
_WEIGHT_ONLY = "its scheme keeps the activations finer than an FP8 GEMM would"
_UNKNOWN = "its forward is not a known one"
_ROWWISE_MODULE = "transformers.integrations.compressed_tensors"
_ROUNDS = "quantization_enabled"
_QDQ_FILE = os.path.join("compressed_tensors", "quantization", "lifecycle", "forward.py")
# A later release whose forward reads any other attribute may compute something else.
_FINEGRAINED_READS = {
    *("weight", "weight_scale_inv", "block_size", "bias", "activation_scale"),
    *("element_size", "linear", "_deepgemm_disabled"),
}
_ROWWISE_READS = {"weight", "weight_scale", "bias", "dtype", "reshape", "shape", "t", "unsqueeze"}
_EXPERTS_READS = {
    *("num_experts", "has_gate", "activation_scheme", "act_fn", "linear", "nn", "functional"),
    *("dtype", "float32", "greater", "index_add_", "no_grad", "nonzero", "one_hot", "permute"),
    *("sum", "to", "view", "where", "zeros_like", huggingface.GATE_METHOD),
    *(
        f"{stack}_proj{part}"
        for stack in ("gate_up", "up", "down")
        for part in ("", "_scale_inv", "_activation_scale")
    ),
}
# Pickles hold these two attributes.
_TRAINS, _HELD_HOOK = "_fused_act_trains", "_fused_act_held_hook"


def reader_of(layer: nn.Module) -> Reader | None:
    """None unless it is a linear layer that one of those libraries has quantised."""
    if not isinstance(layer, nn.Linear):
        return None
    kind = getattr(type(layer), "_unpatched", type(layer))
    home, read = huggingface.home_of(kind.forward), cpython.attributes_read(kind.forward)
    if home == huggingface.FP8_MODULE:
        return _finegrained if read == _FINEGRAINED_READS else _unknown
    if home == _ROWWISE_MODULE:
        return _rowwise if read == _ROWWISE_READS else _unknown
    if not nn_modules.is_plain_subclass(kind):
        return None
    if is_compressed(layer):
        return _compressed
    return _torchao if _is_float8_tensor(nn_modules.stored_weight(layer)) else None


def trains_in_fp8(layer: object) -> bool:
    """Whether it is the layer with which torchao replaces an nn.Linear for FP8 training."""
    kind = type(layer)
    return (kind.__module__, kind.__name__) == ("torchao.float8.float8_linear", "Float8Linear")


def is_fp8_class(kind: Any) -> bool:
    homes = huggingface.FP8_MODULE, _ROWWISE_MODULE
    return issubclass(kind, nn.Linear) and huggingface.home_of(kind.forward) in homes


def _unknown(layer: nn.Module) -> Found:
    return _UNKNOWN


def _finegrained(layer: Any) -> Found:
    """Despite its name, the scale multiplies."""
    weight = layer.weight
    block = layer.block_size or (None, None)
    return _why_not_fp8(weight) or _of_layer(layer, weight, layer.weight_scale_inv, block)


def _rowwise(layer: Any) -> Found:
    weight = layer.weight
    return _why_not_fp8(weight) or _of_layer(layer, weight, layer.weight_scale.t(), (1, None))


def _compressed(layer: Any) -> Found:
    if not is_compressed(layer):
        return "it has been decompressed"
    scheme = layer.quantization_scheme
    weights, inputs = scheme.weights, scheme.input_activations
    if weights is None or weights.num_bits != 8 or weights.type != "float":
        return FOUR_BITS if weights and weights.num_bits == 4 else "its weights are not FP8"
    blocks = {"tensor": (None, None), "channel": (1, None), "block": weights.block_structure}
    if (block := blocks.get(weights.strategy)) is None or not weights.symmetric:
        return "its scales are not symmetric ones for blocks, channels or the tensor"
    rounds = inputs is not None and layer.__dict__.get(_ROUNDS, True)
    if not rounds or inputs.num_bits != 8 or inputs.type != "float":
        return _WEIGHT_ONLY
    if not _is_as_coarse(inputs.group_size if "group" in inputs.strategy else None, block):
        return _WEIGHT_ONLY
    if scheme.output_activations is not None:
        return "its scheme quantises its result too"
    return _why_not_fp8(layer.weight) or _of_layer(layer, layer.weight, layer.weight_scale, block)


def _torchao(layer: Any) -> Found:
    if not _is_float8_tensor(weight := layer.weight):
        return f"its weight is a {type(weight).__name__}"
    for name in getattr(weight, "optional_tensor_data_names", ()):
        if getattr(weight, name) is not None:
            return f"its weight also has {name}"
    data, inputs = weight.qdata, weight.act_quant_kwargs
    block = tuple(weight.block_size or data.shape)
    if block != (128, 128):
        block = tuple(None if size == whole else size for size, whole in zip(block, data.shape))
    if inputs is None:
        return _WEIGHT_ONLY
    if not _is_as_coarse(getattr(inputs.granularity, "block_size", [None])[-1], block):
        return _WEIGHT_ONLY
    if inputs.hp_value_lb is not None or inputs.hp_value_ub is not None:
        return "its scheme bounds the activations' scales"
    return _why_not_fp8(data) or _of_layer(layer, data, weight.scale, block)


def _is_float8_tensor(weight: object) -> bool:
    return type(weight).__name__ == "Float8Tensor" and hasattr(weight, "act_quant_kwargs")


def _is_as_coarse(group: int | None, block: Any) -> bool:
    """Ours has a scale for each 128 activations if the weight's scales divide K, or else a row."""
    return group is None or (group >= 128 and block[1] is not None)


def _why_not_fp8(data: Tensor) -> str | None:
    if data.dtype == torch.float8_e4m3fn:
        return None
    if data.dtype.itemsize > 1:
        return WIDENED
    return FOUR_BITS if data.dtype == torch.int8 else f"its weights are {data.dtype}"


def _of_layer(layer: Any, data: Tensor, scale: Tensor, block: Any) -> Found:
    _refuse_cut(layer, data.shape[0], layer.out_features, block[0])
    _refuse_cut(layer, data.shape[1], layer.in_features, block[1])
    return data, _with_dimensions(scale, 2), (block[0], block[1])


def _with_dimensions(scale: Tensor, count: int) -> Tensor:
    for _ in range(count - scale.ndim):
        scale = scale.unsqueeze(-1)
    return scale


def _refuse_cut(module: nn.Module, own: int, whole: int, block: int | None) -> None:
    """transformers shards the scales as if they were rows, so their shape may well fit."""
    if own != whole and block is not None and own % block:
        raise ValueError(
            f"Tensor parallelism cuts a block of this {type(module).__name__}'s FP8 scales: a rank "
            f"has {own} of {whole} features, which is no multiple of {block}. Use fewer ranks."
        )


def why_experts_are_unknown(kind: type) -> str | None:
    read = cpython.attributes_read(huggingface.experts_loop(kind))
    return None if "down_proj_scale_inv" in read and read <= _EXPERTS_READS else _UNKNOWN


def stack_of(experts: Any, name: str) -> Found:
    """For FP8Experts."""
    data, scale = nn_modules.tensors(experts, (name, f"{name}_scale_inv"))
    if reason := _why_not_fp8(data):
        return reason
    scale, (rows, columns) = _with_dimensions(scale, 3), experts.block_size or (None, None)
    if name == "down_proj":
        _refuse_cut(experts, data.shape[2], experts.intermediate_dim, columns)
        return data, scale, (rows, columns)
    inner = data.shape[1] // (2 if experts.has_gate else 1)
    _refuse_cut(experts, inner, experts.intermediate_dim, rows)
    if experts.has_gate and rows is None and scale.shape[1] == 2:
        rows = inner  # Gate and up each have a scale.
    elif experts.has_gate and rows and inner % rows and scale.shape[1] == 2 * -(-inner // rows):
        return "gate ends inside a block, and its scales do not say where those of up begin"
    return data, scale, (rows, columns)


def has_mxfp4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Mxfp4GptOssExperts"


# compressed-tensors gives each layer a forward that rounds its input and then calls its class's.
# The model gets a hook, which turns all weights into 16 bits at its first call.


def is_compressed(module: nn.Module) -> bool:
    return bool(module.__dict__.get("quantization_status") == "compressed")


def has_rounding_forward(layer: nn.Module) -> bool:
    return cpython.file_of(layer.__dict__.get("forward")).endswith(_QDQ_FILE)


def rounding_switch(is_ours: Callable[[nn.Module], bool]) -> dict[str, property]:
    """For our subclass. An input that had been rounded already would be rounded twice."""

    def is_on(layer: nn.Module) -> bool:
        return layer.__dict__.get(_ROUNDS, True) and not is_ours(layer)

    def write(layer: nn.Module, value: bool) -> None:
        layer.__dict__[_ROUNDS] = value

    return {_ROUNDS: property(is_on, write, lambda layer: layer.__dict__.pop(_ROUNDS))}


def will_decompress(model: nn.Module) -> bool:
    return "ct_decompress_hook" in vars(model)


def next_call_decompresses(model: nn.Module) -> bool:
    return will_decompress(model) and _HELD_HOOK not in vars(model)


def hold_decompression(model: Any, holds: bool) -> None:
    state, hooks = vars(model), nn_modules.pre_hooks_of(model)
    held, handle = state.pop(_HELD_HOOK, None), state.get("ct_decompress_hook")
    if handle is not None and (hook := hooks.pop(handle.id, held)):
        if holds:
            state[_HELD_HOOK] = hook
        else:
            hooks[handle.id] = hook


def set_trainable(model: nn.Module, trains: bool) -> None:
    """Trainer asks the model's quantizer whether gradients pass through its layers."""
    if (quantizer := vars(model).get("hf_quantizer")) is not None:
        vars(quantizer).pop(_TRAINS, None)
        if trains:
            vars(quantizer)[_TRAINS] = True


def heed_trainable(module: ModuleType) -> None:
    kind = getattr(module, QUANTIZER_CLASSES[module.__name__])
    own = kind.is_trainable.fget
    kind.is_trainable = property(functools.wraps(own)(lambda q: _TRAINS in vars(q) or own(q)))
