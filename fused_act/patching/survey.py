"""Tells what kind of layer a module is, and whether it may hold an MLP."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch import Size, nn

from fused_act.internals import cpython, huggingface, nn_modules, peft
from fused_act.matching.nodes import ACTIVATIONS
from fused_act.nn.experts_layer import Experts
from fused_act.nn.mlps import MLP, GatedMLP

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_ACTIVATION = re.compile(r"(^|_)act(\d|_|$)|activ|[eig]lu(?![a-z])|swish|nonlin")
_QUERY_AND_KEY = [rf"(\b|_)w?({each})(\b|_)" for each in ("q|query", "k|kv|key")]
_MLP = re.compile(r"mlp|fc|ff|up|down|linear\d|w\d")


def features_of(module: nn.Module) -> tuple[int, int] | None:
    """The in and out features of nn.Linear, its LoRA and quantised forms, and GPT-2's Conv1D."""
    _, module = peft.unwrapped(module)  # whose wrappers have features, be it a router or experts
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    return None


def is_projection(module: nn.Module) -> bool:
    return features_of(module) is not None


def is_torch_layer(module: nn.Module) -> bool:
    """Whether it is a layer of torch.nn without children, which changes no Python state."""
    return type(module).__module__.startswith("torch.nn.") and not nn_modules.children_of(module)


def _projections(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, _CONTAINERS):
            yield from _projections(child)
        elif is_projection(child):
            yield child


def is_candidate(module: nn.Module) -> bool:
    """Whether its forward may hold an activation between projections."""
    if huggingface.is_experts(type(module)):
        return True
    fusable = next(_projections(module), None) is not None and not peft.unwrapped(module)[0]
    return fusable and not isinstance(module, (MLP, GatedMLP, *_CONTAINERS))


def is_block(module: nn.Module) -> bool:
    """False for a LoRA layer, which has projections too, and for a model with blocks inside."""
    inner = (child for child in module.modules() if child is not module)
    return not is_projection(module) and not any(
        is_candidate(child) and not is_projection(child) for child in inner
    )


def is_attention(module: nn.Module) -> bool:
    """By its name, or by those of its layers, if none of them is named like an MLP's."""
    names = " ".join(name for name, _ in module.named_children())
    has_keys = all(re.search(each, names) for each in _QUERY_AND_KEY) and not _MLP.search(names)
    return (has_keys or type(module).__name__.endswith(("Attention", "Attn"))) and is_block(module)


def is_norm(module: nn.Module) -> bool:
    """Adaptive ones too, which project their conditioning."""
    return bool(re.search("Norm(?!.*(?i:mlp|ffn|feed))", type(module).__name__))


# The rest are guesses from sizes and names. They decide only which modules have a row in a report.


def _names_an_activation(module: nn.Module) -> bool:
    """In its forward, in a method or function that this calls, or among its children."""
    names = _names_in(inspect.getattr_static(type(module), "forward"))
    for value in [inspect.getattr_static(module, name, None) for name in names]:
        names |= _names_in(value) if inspect.isroutine(value) else set()
    names |= {type(child).__name__.lower() for child in module.children()}
    return any(name in ACTIVATIONS or _ACTIVATION.search(name) for name in names)


def _names_in(function: Any) -> set[str]:
    function = inspect.unwrap(function)
    own = getattr(function, "__name__", "")
    return {own, *cpython.attributes_read(function), *cpython.globals_read(function)}


def layers_of_mlps(module: nn.Module) -> list[nn.Module]:
    """Each projection that another could follow.

    That one takes its width, half of it, or as in FLUX, its width beside attention's result.
    """
    # A model's own projections may only lead into its blocks and out of them.
    if is_projection(module) or not (is_block(module) or _names_an_activation(module)):
        return []
    shapes = [(layer, *pair) for layer in _projections(module) if (pair := features_of(layer))]
    chains = [
        (first, narrow, inner)
        for (first, narrow, wide), (_, inner, outer) in itertools.permutations(shapes, 2)
        if wide in (inner, 2 * inner, inner - narrow) and (narrow == outer or narrow < inner)
    ]
    # As in Mamba, a convolution may mix the tokens between the two, or those of q, k and v.
    layers = [child for child in module.children() if isinstance(child, nn.Conv1d)]
    convolved, hidden = {each.in_channels for each in layers}, {narrow for _, narrow, _ in chains}
    is_mixer = any(narrow <= inner and inner in convolved for _, narrow, inner in chains)
    is_mixer |= any(1 < each.groups == each.in_channels not in hidden for each in layers)
    return [] if is_mixer else [first for first, _, _ in chains]


def may_be_first_half(module: nn.Module) -> bool:
    """Whether it has an activation, and only one projection or a gate and an up."""
    first, *others = map(features_of, _projections(module))
    return others in ([], [first]) and _names_an_activation(module)


def has_mlp_of_parameters(module: nn.Module) -> bool:
    """Whether two of its matrices or stacks share a size, as in experts without nn.Linear."""
    if is_projection(module) or is_torch_layer(module) or isinstance(module, Experts):
        return False
    own = [p.shape for name, p in module.named_parameters(recurse=False) if "bias" not in name]
    # A square stack of its own is a block-diagonal matrix.
    shapes: list[Size] = [s for s in own if len(s) == 2 or (len(s) == 3 and s[1] != s[2])]
    for child in module.children():  # a stack of experts for each projection
        stacks = [p.shape for p in child.parameters(recurse=False) if p.ndim == 3]
        shapes += stacks if len(stacks) == 1 and not is_torch_layer(child) else []
    weights = [shape for shape in shapes if min(shape) > 1]
    shares = any({*a[-2:]} & {*b[-2:]} for a, b in itertools.combinations(weights, 2))
    return shares and (3 in map(len, weights) or _names_an_activation(module))


def has_mlp_of_convolutions(module: nn.Module) -> bool:
    layers = [child for child in module.children() if isinstance(child, _CONVOLUTIONS)]
    pointwise = len(layers) == 2 and all(set(layer.kernel_size) == {1} for layer in layers)
    follows = pointwise and layers[0].out_channels % layers[1].in_channels == 0
    return follows and is_block(module) and _names_an_activation(module)
