"""Which modules may hold an MLP. All that is known of transformers' experts is here."""

import inspect
from collections.abc import Iterator

from torch import nn

from fused_act.nn.mlps import MLP, GatedMLP

# transformers' stacked experts call this between their two grouped products.
_EXPERTS_METHOD = "_apply_gate"
_GROUPED = ("grouped_mm", "batched_mm", "auto")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def features_of(module: nn.Module) -> tuple[int, int] | None:
    """In and out, of nn.Linear, of its LoRA and quantised kin, and of GPT-2's Conv1D."""
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    return None


def is_projection(module: nn.Module) -> bool:
    return features_of(module) is not None


def is_torch_layer(module: nn.Module) -> bool:
    """One of torch.nn's without children, which keeps no state in Python."""
    return type(module).__module__.startswith("torch.nn.") and not module._modules


def _projections(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, _CONTAINERS):
            yield from _projections(child)
        elif is_projection(child):
            yield child


def method_of(module: nn.Module) -> str | None:
    """The one that may hold an activation between projections."""
    if hasattr(type(module), _EXPERTS_METHOD):
        return _EXPERTS_METHOD
    fusable = next(_projections(module), None) is not None
    return "forward" if fusable and not isinstance(module, (MLP, GatedMLP, *_CONTAINERS)) else None


def is_block(module: nn.Module) -> bool:
    """Unlike a LoRA layer, which is made of projections too, or a model with blocks of its own."""
    inner = (child for child in module.modules() if child is not module)
    return not is_projection(module) and not any(
        method_of(child) and not is_projection(child) for child in inner
    )


def has_mlp_of_children(module: nn.Module) -> bool:
    """One projection widens its input, and another takes that or its half."""
    shapes = [pair for pair in map(features_of, _projections(module)) if pair]
    return not is_projection(module) and any(
        wide in (inner, 2 * inner) and (narrow == outer or narrow < inner)
        for i, (narrow, wide) in enumerate(shapes)
        for inner, outer in shapes[:i] + shapes[i + 1 :]
    )


def has_mlp_of_parameters(module: nn.Module) -> bool:
    """As experts have that do their own products: two matrices or stacks with a size in common."""
    if is_projection(module) or is_torch_layer(module):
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


def is_attention(module: nn.Module) -> bool:
    """By its name, which only words the report of a module that is left alone anyway."""
    return type(module).__name__.endswith(("Attention", "Attn"))


def why_not_called(module: nn.Module, method: str) -> str | None:
    """None if a call of the module runs that method."""
    if method != _EXPERTS_METHOD:
        return None
    if not getattr(module, "has_gate", True):
        return "its experts have no gate, and only a gate is fused in stacked experts"
    name = getattr(getattr(module, "config", None), "_experts_implementation", None) or "eager"
    own_forward = inspect.unwrap(type(module).forward)
    if name in _GROUPED or (name == "eager" and method in own_forward.__code__.co_names):
        return None
    return (
        f"its {name!r} implementation does not call {method}: "
        "use model.set_experts_implementation('grouped_mm')"
    )
