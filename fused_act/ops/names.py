"""Everything that ``activation=`` may be given, and the op that it means."""

import warnings
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from fused_act import activations
from fused_act.backends.problems import LAYOUTS
from fused_act.backends.select import scope
from fused_act.ops.definition import Bound, Op, find_op
from fused_act.ops.encoding import ALIASES, encode
from fused_act.ops.layer import Layer

Activation = Op | Bound | torch.nn.Module | str | None

_OPS = {name: find_op("fused_act", name) for name in activations.__all__}  # type: ignore[attr-defined]
_NAMES: dict[str, Bound | None] = {
    **{name: op.bind() for name, op in _OPS.items() if not op._always_check},
    **{name: find_op("fused_act", op).bind(**options) for name, (op, options) in ALIASES.items()},
    "linear": None,
}
# transformers' other names.
_LEARNABLE = ("prelu", "xielu")


class _NotGiven(str):
    """A default that reads as its value in a signature, and that no caller's string is."""


DEFAULT_LAYOUT: str = _NotGiven("gate_up")


def built_in_ops() -> list[Op]:
    return list(dict.fromkeys([*_OPS.values(), *(bound._op for bound in _NAMES.values() if bound)]))


def resolve(activation: Activation) -> Bound | None:
    """None is the identity."""
    if isinstance(activation, str):
        if activation in _NAMES:
            return _NAMES[activation]
        if activation in _OPS:
            return _OPS[activation].bind()  # raises, naming the parameter that it needs
        if activation in _LEARNABLE:
            raise ValueError(
                f"{activation!r} has parameters to learn, which a name cannot hold. Write it with "
                "fa.define, and pass op.module(...)."
            )
        raise ValueError(f"Unknown activation {activation!r}. Use an op, or: {', '.join(_NAMES)}.")
    if activation is None or isinstance(activation, Bound):
        return activation
    if isinstance(activation, Op):
        return activation.bind()
    if isinstance(activation, Layer):
        return activation._bound()
    namespace, _, name = str(activation).removesuffix(".default").partition(".")
    if namespace in ("fused_act", "fused_act_user"):  # as in torch.ops.fused_act.swiglu
        return find_op(namespace, name).bind()
    raise TypeError(
        "activation must be an op such as fa.swiglu, op.bind(...), op.module(...), a layer of "
        f"fa.nn, a name or None, not {activation!r}. fa.define makes an op of a function."
    )


def resolve_with_layout(
    name: str, activation: Activation, layout: str, packed: bool, stacklevel: int
) -> tuple[Bound | None, str]:
    """For a function that has a ``layout`` of its own, which matters if something is ``packed``.

    Returns that layout too, as a plain string. ``stacklevel`` counts from this function's caller.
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
        raise ValueError(
            f"{name}: the activation has layout={own_layout!r}, but the call has {layout!r}. "
            "Give the call that layout too."
        )
    return bound, layout


def keywords(bound: Bound | None, layout: str) -> dict[str, Any]:
    """For an op that serves every activation."""
    options: dict[str, Any]
    options = {"activation": None} if bound is None else encode(bound._op, bound._options)
    if layout != "gate_up":
        options["layout"] = layout
    # Read here too, so that Dynamo sees an fa.backend block inside a compiled function.
    if scope.backend is not None and options.get("backend") is None:
        options["backend"] = scope.backend
    return options
