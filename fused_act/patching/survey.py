"""Tells what kind of layer a module is, and whether it may hold an MLP."""

import itertools
from collections.abc import Iterator

from torch import nn

from fused_act.internals import huggingface, nn_modules, peft
from fused_act.nn.experts_layer import Experts
from fused_act.nn.mlps import MLP, GatedMLP

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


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


def layers_of_mlps(module: nn.Module) -> list[nn.Module]:
    """Each projection that widens its input, if another takes that width or half of it."""
    layers = () if is_projection(module) else _projections(module)
    shapes = [(layer, *pair) for layer in layers if (pair := features_of(layer))]
    return [
        first
        for (first, narrow, wide), (_, inner, outer) in itertools.permutations(shapes, 2)
        if wide in (inner, 2 * inner) and (narrow == outer or narrow < inner)
    ]


def has_mlp_of_parameters(module: nn.Module) -> bool:
    """Whether two of its matrices or stacks share a size, as in experts without nn.Linear."""
    if is_projection(module) or is_torch_layer(module) or isinstance(module, Experts):
        return False
    weights = [p.shape[-2:] for p in module.parameters(recurse=False) if p.ndim in (2, 3)]
    for child in module.children():  # a stack of experts for each projection
        stacks = [p.shape[-2:] for p in child.parameters(recurse=False) if p.ndim == 3]
        weights += stacks if len(stacks) == 1 and not is_torch_layer(child) else []
    sizes = [set(shape) for shape in weights if min(shape) > 1]
    return any(a & b for i, a in enumerate(sizes) for b in sizes[:i])


def has_mlp_of_convolutions(module: nn.Module) -> bool:
    layers = [child for child in module.children() if isinstance(child, _CONVOLUTIONS)]
    pointwise = all(set(layer.kernel_size) == {1} for layer in layers)
    return pointwise and len(layers) == 2 and layers[0].out_channels % layers[1].in_channels == 0
