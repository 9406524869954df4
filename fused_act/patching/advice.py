"""Guesses whether the compiler would fuse an MLP that ``fa.patch`` cannot. Only the report asks."""

import inspect
import re
from typing import Any

from torch import nn

from fused_act.internals import cpython, nn_modules
from fused_act.ops.checks import FLOAT_DTYPES, ORDINARY
from fused_act.patching import survey

USE_THE_COMPILER = 'use torch.compile(model, backend="fused_act")'
_ACTIVATION = re.compile("elu|silu|mish|swish|sigmoid|tanh|softplus")


def compiler_fuses_children(module: nn.Module) -> bool:
    """For an MLP of the module's own projections."""
    pairs = survey.mlps_of_children(module)
    has_plain_pair = any(all(map(_has_plain_weights, pair)) for pair in pairs)
    return has_plain_pair and _has_open_activation(_names_in_forward(module))


def compiler_fuses_parameters(module: nn.Module) -> bool:
    """For a module that does its own matmuls. A stack of matrices needs a grouped one."""
    names = _names_in_forward(module)
    is_stacked = any(parameter.ndim > 2 for parameter in module.parameters())
    is_known = not is_stacked or any(name.endswith("grouped_mm") for name in names)
    return is_known and _has_plain_weights(module) and _has_open_activation(names)


def next_projection(parent: nn.Module, module: nn.Module, width: int) -> nn.Module | None:
    """The plain projection of that many inputs with which the module's next sibling starts."""
    siblings = list(parent.children())
    later = siblings[siblings.index(module) + 1 :]
    found = next((each for each in later if not isinstance(each, (nn.Dropout, nn.Identity))), None)
    if found is not None and not survey.is_projection(found):
        found = next(found.children(), None)
    if found is None or (features := survey.features_of(found)) is None:
        return None
    return found if features[0] == width and _has_plain_weights(found) else None


def _has_plain_weights(module: nn.Module) -> bool:
    """False if they are quantised or sharded."""
    plain = [type(p) in ORDINARY and p.dtype in FLOAT_DTYPES for p in module.parameters()]
    return all(plain) and any(p.ndim > 1 for p in module.parameters())


def _has_open_activation(names: set[str]) -> bool:
    """The compiler does not look into a custom autograd.Function, which ``apply`` calls."""
    return "apply" not in names and any(map(_ACTIVATION.search, names))


def _names_in_forward(module: nn.Module) -> set[str]:
    """Those that its forward reads, with its helpers and its children that have none themselves."""
    names, seen = set[str](), set[tuple[int, int]]()
    pending: list[tuple[nn.Module, Any]] = [_with_forward(module)]
    while pending:
        owner, function = pending.pop()
        function = inspect.unwrap(getattr(function, "__func__", function))
        names.add(str(getattr(function, "__name__", "")))
        if (key := (id(owner), id(function))) in seen or not inspect.isfunction(function):
            continue
        seen.add(key)
        attributes, variables = cpython.attributes_read(function), cpython.globals_read(function)
        names |= attributes
        values = [inspect.getattr_static(owner, name, None) for name in attributes]
        values += map(function.__globals__.get, variables)
        pending += [(owner, value) for value in values if inspect.isroutine(value)]
        children = nn_modules.children_of(owner)
        for child in (children[name] for name in attributes if children.get(name) is not None):
            pending += [] if nn_modules.children_of(child) else [_with_forward(child)]
    return names


def _with_forward(module: nn.Module) -> tuple[nn.Module, Any]:
    """A ScriptModule's class raises if it is asked for its forward."""
    return module, inspect.getattr_static(type(module), "forward")
