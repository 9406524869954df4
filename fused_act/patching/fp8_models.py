"""Takes a model's FP8 linear layers, and tells the libraries that made them."""

from torch import nn

from fused_act.internals import huggingface, quantizers
from fused_act.internals.optional import Integration
from fused_act.matching import LeftAlone
from fused_act.nn.fp8_layers import is_taken
from fused_act.patching import swap
from fused_act.patching.fused_call import Request

_TRAINER = Integration("transformers' quantizers", "Trainer may refuse a patched FP8 model")


def take_linears(model: nn.Module) -> dict[nn.Module, str | None]:
    """Maps each quantised linear layer to None, or to the reason why it is left alone."""
    reasons: dict[nn.Module, str | None] = {}
    for layer in model.modules():
        if quantizers.reader_of(layer):
            reasons[layer] = _take(layer)
        elif is_taken(layer):
            swap.remove(layer)
    for owner in filter(quantizers.will_decompress, model.modules()):
        compressed = [*filter(quantizers.is_compressed, owner.modules())]
        quantizers.hold_decompression(owner, holds := all(map(is_taken, compressed)))
        for layer in filter(is_taken, () if holds else compressed):
            swap.remove(layer)
            reasons[layer] = "compressed-tensors will decompress it, with the layers left alone"
    return reasons


def _take(layer: nn.Module) -> str | None:
    try:
        swap.install(layer, Request())
    except LeftAlone as reason:
        swap.remove(layer)
        return str(reason)
    return None


def allow_training(model: nn.Module, patched: set[nn.Module]) -> None:
    """Only if gradients pass through every FP8 layer."""
    for owner in filter(lambda module: "hf_quantizer" in vars(module), model.modules()):
        layers = [
            each
            for each in owner.modules()
            if quantizers.reader_of(each) or huggingface.is_fp8_experts(type(each))
        ]
        quantizers.set_trainable(owner, bool(layers) and patched.issuperset(layers))


def release(module: nn.Module) -> None:
    quantizers.hold_decompression(module, False)
    quantizers.set_trainable(module, False)


for _module in quantizers.QUANTIZER_CLASSES:
    _TRAINER.when_imported(_module, quantizers.heed_trainable)
