"""How an op's schema carries an activation, whichever it is.

``activation`` reads like a call: ``"swiglu_oai(alpha, limit)"``, ``"gelu(approximate='tanh')"``.
Bare names take their values from ``scalars``, in order, since torch.compile cannot put a traced
float in a string. Those of tensors take theirs from ``learnable``, in the order of the formula's
signature; each op has a twin with that argument. Exported programs hold this format, so it lasts.
"""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fused_act.backends.problems import Tensors
from fused_act.formula.parameters import RESERVED_NAMES
from fused_act.formula.variants import Variant
from fused_act.ops.definition import Op, find_op

_SHARED_OPTIONS = ("layout", "precision", "backend")
_TANH_GELUS = (
    *("gelu_tanh_approx", "gelu_new", "gelu_fast", "gelu_accurate"),
    *("gelu_pytorch_tanh", "gelu_python_tanh"),
)
# The names that transformers and QuACK use, each with our op and its options.
ALIASES: dict[str, tuple[str, dict[str, str]]] = {
    **dict.fromkeys(_TANH_GELUS, ("gelu", {"approximate": "tanh"})),
    "gelu_python": ("gelu", {}),
    "relu2": ("relu_sq", {}),
    "swish": ("silu", {}),
    "linear": ("_identity", {}),
    **{
        name: (f"_{name}", {})
        for name in ("gelu_10", "hardswish", "laplace", "leaky_relu", "relu6", "sqrtsoftplus")
    },
    **{f"{name}-tanh": (name, {"precision": "fast"}) for name in ("silu", "swiglu", "swiglu_oai")},
}


def encode(op: Op, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of ``call`` for the op with those options. Dynamo traces this."""
    signature, keywords = op._signature, {}
    name = op.__name__ if signature.formula.built_in else f"{signature.namespace}.{op.__name__}"
    names = [key for key in signature.learnable if options.get(key) is not None]
    if names:
        keywords["learnable"] = [options[key] for key in names]
    flags, scalars = [], []
    for key, value in options.items():
        if key in _SHARED_OPTIONS:
            keywords[key] = value
        elif key in signature.learnable:
            continue
        elif signature.options[key].kind is float and value is not None:
            names.append(key)
            scalars.append(float(value))
        else:
            flags.append(key + "=" + repr(value))  # on Python 3.14, Dynamo 2.11 drops a !r
    if scalars:
        keywords["scalars"] = scalars
    text = f"{name}({', '.join(names + flags)})" if names or flags else name
    return {**keywords, "activation": text}


@functools.cache
def _parse(text: str) -> tuple[Op, tuple[str, ...], dict[str, Any]]:
    if text in ALIASES:
        return find_op("fused_act", ALIASES[text][0]), (), ALIASES[text][1]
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


class DecodedActivation(NamedTuple):
    """An elementwise op with the keyword arguments that another op's call gives it."""

    op: Op
    options: dict[str, Any]

    @classmethod
    def decode(
        cls, options: Mapping[str, Any], learnable: Sequence[Any] = ()
    ) -> "DecodedActivation":
        op, names, flags = _parse(options["activation"])
        tensor_names = [name for name in op._signature.learnable if name in names]
        scalar_names = [name for name in names if name not in tensor_names]
        own = dict(flags)
        for kind, keys, values in (
            ("scalars", scalar_names, options.get("scalars") or ()),
            ("tensors", tensor_names, learnable),
        ):
            if len(keys) != len(values):
                raise ValueError(
                    f"{options['activation']} needs {len(keys)} {kind}, not {len(values)}."
                )
            own |= zip(keys, values)
        own |= {key: options[key] for key in ("precision", "backend") if key in options}
        if op._signature.default_layout:
            own["layout"] = options.get("layout", "gate_up")
        return cls(op, own)

    @property
    def variant(self) -> Variant:
        return self.op._signature.formula.select(self.options)[0]

    @property
    def learnable(self) -> list[Any]:
        """In the order of the op's schema, with None for each that is not given."""
        return [self.options.get(name) for name in self.op._signature.learnable]

    def forward(self, inputs: Tensors) -> torch.Tensor:
        return self.op._overload(*inputs, **self.options)

    def backward(
        self, grad: torch.Tensor, kept: Tensors, learning: Sequence[bool] = (), **extras: Any
    ) -> list[torch.Tensor]:
        """The gradients of what was kept, and then of the given tensors that are ``learning``."""
        if learnable := self.learnable:
            flags = iter(learning)
            mask = [tensor is not None and next(flags, False) for tensor in learnable]
            extras["output_mask"] = [
                *[True] * self.op._signature.formula.arity,
                *mask,
                False,
                False,
            ]
        return list(
            self.op._registration.backward.overloads[0](grad, *kept, **self.options, **extras)
        )
