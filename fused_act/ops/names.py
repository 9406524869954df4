"""Everything that ``activation=`` may be given, and the op that it means."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fused_act.backends.problems import LAYOUTS
from fused_act.backends.select import scope
from fused_act.ops.definition import Bound, Op, find_op
from fused_act.ops.encoding import BY_NAME, encode
from fused_act.ops.layer import Layer
from fused_act.ops.pointwise.signature import Layout

Activation = Op | Bound | nn.Module | Callable[..., Tensor] | str | None

_PUBLIC_OPS: dict[str, Op] = {}
# Maps torch's functions, and its modules' forward methods, to an op and the attributes to read.
_BY_TORCH_FUNCTION: dict[object, tuple[Op | Bound | None, list[str]]] = {}


class _NotGiven(str):
    """A default that reads as its value in a signature, and that no caller's string is."""


DEFAULT_LAYOUT = cast(Layout, _NotGiven("gate_up"))


def register(
    ops: Mapping[str, Op],
    aliases: Mapping[str, Bound | None],
    torch_activations: Mapping[tuple[object, ...], Op | Bound | None],
) -> None:
    """Takes the tables of activations.py, which this module lies below and cannot import."""
    _PUBLIC_OPS.update(ops)
    BY_NAME.update({name: op.bind() for name, op in ops.items() if not op._always_check})
    BY_NAME.update(aliases)
    for forms, op in torch_activations.items():
        for form in forms:
            function = getattr(form, "forward", form)
            _BY_TORCH_FUNCTION[function] = op, getattr(form, "__constants__", [])


def built_in_ops() -> list[Op]:
    """Returns the ops that have a name, without those that only serve torch's activations."""
    named = [bound._op for bound in BY_NAME.values() if bound]
    return list(dict.fromkeys([*_PUBLIC_OPS.values(), *named]))


def resolve(activation: Activation) -> Bound | None:
    """Returns None for the identity. It runs in every MLP call, and Dynamo traces it."""
    if isinstance(activation, str):
        if activation in BY_NAME:
            return BY_NAME[activation]
        if activation in _PUBLIC_OPS:
            return _PUBLIC_OPS[activation].bind()  # raises, naming the parameter that it needs
        raise ValueError(
            f"Unknown activation {activation!r}. Use an op, or: {', '.join(BY_NAME)}. If it has "
            "parameters to learn, write it with fa.define and pass op.module(...)."
        )
    if activation is None or isinstance(activation, Bound):
        return activation
    if isinstance(activation, Op):
        return activation.bind()
    if isinstance(activation, Layer):
        return _resolve_layer(activation)
    return _resolve_torch(activation)


def _resolve_layer(layer: Any) -> Bound:
    if not type(layer).forward.__module__.startswith("fused_act.") or layer._split_dim() != -1:
        raise ValueError(
            f"{type(layer).__name__} cannot be fused with a matmul: it has its own forward, or "
            "splits a dimension other than the last."
        )
    options = layer._options()
    if "layout" in layer.__dict__:  # even the op's default, since the call's default may differ
        options["layout"] = layer.layout
    return Bound(layer._op, options)


def _resolve_torch(activation: object) -> Bound | None:
    function, options = activation, {}
    if isinstance(activation, nn.Module) and "forward" not in activation.__dict__:
        function = type(activation).forward
    elif isinstance(activation, functools.partial) and not activation.args:
        function, options = activation.func, dict(activation.keywords)
    if isinstance(function, Hashable) and function in _BY_TORCH_FUNCTION:
        op, attributes = _BY_TORCH_FUNCTION[function]
        options.update({name: getattr(activation, name) for name in attributes})
        options.pop("inplace", None)
        if options.pop("dim", -1) != -1:
            raise ValueError("GLU can be fused only along the last dimension. Give it dim=-1.")
        return None if op is None else op.bind(**options)
    namespace, _, name = str(activation).removesuffix(".default").partition(".")
    if namespace in ("fused_act", "fused_act_user"):  # as in torch.ops.fused_act.swiglu
        return find_op(namespace, name).bind()
    raise TypeError(
        f"activation={activation!r} cannot be fused. Pass a name, None, an op such as fa.swiglu, "
        "op.bind(...), a layer of fa.nn, or one of torch's stateless elementwise activations "
        "with its stock forward. fa.define makes an op of any other elementwise function, and "
        "op.module(...) holds its weights. Apply anything else after F.linear."
    )


def call_module(activation: nn.Module, *inputs: Tensor) -> Any:
    """Calls an activation's module, so that its hooks fire, on x or on (gate, up)."""
    if isinstance(activation, nn.GLU):
        return activation(torch.cat(inputs[::-1], -1))
    if getattr(activation, "inplace", False) and not isinstance(activation, Layer):
        return activation(inputs[0].clone())
    return activation(*inputs)


def resolve_with_layout(
    name: str, activation: Activation, layout: Layout, packed: bool, stacklevel: int
) -> tuple[Bound | None, Layout]:
    """Also checks the call's ``layout``, which matters only if one of its tensors is ``packed``.

    Returns the layout to use, as a plain string. ``stacklevel`` counts from this function's caller.
    """
    if not_given := layout is DEFAULT_LAYOUT:
        layout = "gate_up"
    elif layout not in LAYOUTS:
        raise ValueError(f"{name}: layout must be one of {LAYOUTS}, not {layout!r}.")
    bound = resolve(activation)
    if not_given and packed and bound is not None:
        usual = bound._op._signature.default_layout or layout
        # Dynamo cannot trace a warning.
        if usual != layout and "layout" not in bound._options and not is_dynamo_compiling():
            warnings.warn(
                f"{name} splits packed tensors as 'gate_up', but {bound._op.__name__} alone splits "
                f"them as {usual!r}. Pass layout={usual!r} to match it, or layout='gate_up' to "
                "keep this result.",
                stacklevel=stacklevel + 1,
            )
    own_layout = layout if bound is None else bound._options.get("layout", layout)
    if own_layout != layout and packed:
        if not_given and not isinstance(activation, (Bound, Layer)):  # torch's GLU
            return bound, own_layout
        raise ValueError(
            f"{name}: the activation has layout={own_layout!r}, but the call has {layout!r}. "
            "Give the call that layout too."
        )
    return bound, layout


def keywords(bound: Bound | None, layout: str) -> dict[str, Any]:
    """Returns the keyword arguments for an op that serves every activation."""
    options: dict[str, Any]
    options = {"activation": None} if bound is None else encode(bound._op, bound._options)
    if layout != "gate_up":
        options["layout"] = layout
    # Read here too, so that Dynamo sees an fa.backend block inside a compiled function.
    if scope.backend is not None and options.get("backend") is None:
        options["backend"] = scope.backend
    return options
