"""How an activation is passed to an op that serves every activation.

``activation`` reads like a call: ``"swiglu_oai(alpha, limit)"``, ``"gelu(approximate='tanh')"``.
Bare names take their values from ``scalars``, in order, since torch.compile cannot put a traced
float in a string. Tensor parameters take theirs from ``learnable``, in the order of the formula's
signature. Exported programs contain this format, so it must not change.
"""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fused_act.backends.problems import Tensors
from fused_act.formula.parameters import RESERVED_NAMES
from fused_act.formula.variants import Formula, Variant
from fused_act.internals.pytorch import OpOverload
from fused_act.ops.definition import Bound, Op, find_op

_SHARED_OPTIONS = ("layout", "precision", "backend")
# What each name of an activation means. activations.py fills it, and None is the identity.
BY_NAME: dict[str, Bound | None] = {}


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
    if text in BY_NAME:
        bound = BY_NAME[text] or find_op("fused_act", "_identity").bind()
        return bound._op, (), bound._options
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
        own |= {"backend": options["backend"]} if "backend" in options else {}
        # The schema's default must not override a name such as "silu-tanh".
        if options.get("precision", "accurate") != "accurate":
            own["precision"] = options["precision"]
        if op._signature.default_layout:
            own["layout"] = options.get("layout", "gate_up")
        return cls(op, own)

    @property
    def formula(self) -> Formula:
        return self.op._signature.formula

    @property
    def variant(self) -> Variant:
        return self.formula.select(self.options)[0]

    @property
    def learnable(self) -> list[Any]:
        """In the order of the op's schema, with None for each that is not given."""
        return [self.options.get(name) for name in self.op._signature.learnable]

    def with_learnable(self, tensors: Sequence[object]) -> "DecodedActivation":
        """Replaces the tensor parameters that are given."""
        return self._replace(options=self.options | dict(zip(self.variant.tensor_names, tensors)))

    def forward(self, inputs: Tensors, **extras: Any) -> torch.Tensor:
        return self.op._overload(*inputs, **self.options, **extras)

    @property
    def backward_op(self) -> OpOverload:
        return self.op._registration.backward.overloads[0]

    def output_mask(self, trainable: Sequence[bool], scale: bool = False) -> list[bool]:
        """For the inputs, those of the given tensor parameters that learn, and a row's scale."""
        flags = iter(trainable)
        parameters = [tensor is not None and next(flags) for tensor in self.learnable]
        return [*[True] * self.formula.arity, *parameters, False, scale]
