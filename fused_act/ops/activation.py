"""How an op's schema carries an activation, whichever it is.

``activation`` reads like a call: ``"swiglu_oai(alpha, limit)"``, ``"gelu(approximate='tanh')"``.
Bare names take their values from ``scalars``, in order, since torch.compile cannot put a traced
float in a string. Exported programs hold this format, so it lasts.
"""

import ast
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fused_act.backends.job import Tensors
from fused_act.formula.definition import Variant
from fused_act.formula.parameters import RESERVED_NAMES
from fused_act.ops.definition import Op, find_op

_SHARED_OPTIONS = ("layout", "precision", "backend")


def encode(op: Op, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that stand for the op with those options. Dynamo traces this."""
    signature, keywords = op._signature, {}
    name = op.__name__ if signature.formula.built_in else f"{signature.namespace}.{op.__name__}"
    names, flags, scalars = [], [], []
    for key, value in options.items():
        if key in _SHARED_OPTIONS:
            keywords[key] = value
        elif signature.options[key].kind is float and value is not None:
            names.append(key)
            scalars.append(float(value))
        else:
            flags.append(f"{key}={value!r}")
    keywords["activation"] = f"{name}({', '.join(names + flags)})" if names or flags else name
    return {**keywords, "scalars": scalars} if scalars else keywords


@functools.cache
def _parse(text: str) -> tuple[Op, tuple[str, ...], dict[str, Any]]:
    name, _, rest = text.partition("(")
    namespace, _, name = name.rpartition(".")
    try:
        call: Any = ast.parse(f"_({rest or ')'}", mode="eval").body
        names = tuple(argument.id for argument in call.args)
        flags = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError(f"activation must look like 'swiglu(limit=7.0)', not {text!r}.") from None
    if shared := RESERVED_NAMES.intersection([*names, *flags]):
        raise ValueError(f"activation holds the op's own parameters, and {min(shared)} is not one.")
    return find_op(namespace or "fused_act", name), names, flags


def op_of(options: Mapping[str, Any]) -> Op:
    return _parse(options["activation"])[0]


def saves_output(options: Mapping[str, Any]) -> bool:
    return op_of(options)._signature.formula.saves_output


class Activation(NamedTuple):
    """An elementwise op with the keyword arguments that another op's call gives it."""

    op: Op
    options: dict[str, Any]

    @classmethod
    def decode(cls, options: Mapping[str, Any]) -> "Activation":
        op, names, flags = _parse(options["activation"])
        scalars = options.get("scalars") or ()
        if len(scalars) != len(names):
            raise ValueError(f"{options['activation']} needs {len(names)} scalars, not {scalars}.")
        own = {**flags, **dict(zip(names, scalars))}
        own |= {key: options[key] for key in ("precision", "backend") if key in options}
        if op._signature.default_layout:
            own["layout"] = options.get("layout", "gate_up")
        return cls(op, own)

    @property
    def variant(self) -> Variant:
        return self.op._signature.formula.select(self.options)[0]

    def forward(self, inputs: Tensors) -> torch.Tensor:
        return self.op._overload(*inputs, **self.options)

    def backward(self, grad: torch.Tensor, kept: Tensors, **extras: Any) -> list[torch.Tensor]:
        return list(self.op._registration.backward_op(grad, *kept, **self.options, **extras))
