"""An op's arguments, and their spelling as torch.library schemas and as a Python signature."""

import functools
import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from fused_act.backends.problems import LAYOUTS, PRECISIONS
from fused_act.backends.select import BACKEND_NAMES
from fused_act.formula.parameters import Parameter, one_of
from fused_act.formula.variants import Formula

Layout = Literal["gate_up", "up_gate", "interleaved"]
# Tensors that every op takes after its inputs.
SHARED_TENSORS = ("bias", "row_scale")


@dataclass(frozen=True, eq=False)
class Signature:
    formula: Formula
    default_layout: str | None  # None unless the op is gated

    @property
    def namespace(self) -> str:
        # Apart, so that a later built-in never collides with a user's op.
        return "fused_act" if self.formula.built_in else "fused_act_user"

    @property
    def backward_name(self) -> str:
        return f"_{self.formula.name.lstrip('_')}_backward"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return (*("x", "up")[: self.formula.arity], *self.learnable, *SHARED_TENSORS)

    @functools.cached_property
    def learnable(self) -> dict[str, Parameter]:
        """The tensor parameters. They are positional in a schema, so that autograd sees them."""
        return {p.name: p for p in self.formula.parameters if p.learnable}

    @functools.cached_property
    def options(self) -> dict[str, Parameter]:
        """The keyword-only arguments: the formula's own, then those that all ops share."""
        layout = Parameter("layout", str, self.default_layout, domain=one_of(*LAYOUTS))
        parameters = (
            *(parameter for parameter in self.formula.parameters if not parameter.learnable),
            *([layout] if self.default_layout else []),
            Parameter("precision", str, "accurate", domain=one_of(*PRECISIONS)),
            Parameter("backend", str, None, optional=True, domain=one_of(*BACKEND_NAMES)),
        )
        return {parameter.name: parameter for parameter in parameters}

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Checks all keyword arguments but the shared tensors."""
        name = self.formula.name
        for key, value in options.items():
            if key in self.options:
                self.options[key].check(name, value)
            elif key in self.learnable:
                self.learnable[key].check(name, value)
            elif key not in SHARED_TENSORS:
                known = ", ".join([*self.learnable, *self.options])
                raise TypeError(f"{name} has no option {key!r}. It has {known}.")
        for parameter in self.formula.parameters:
            if parameter.required and parameter.name not in options:
                raise TypeError(f"{name}: {parameter.name} is required. Pass it by keyword.")

    def schemas(self) -> tuple[str, str]:
        """Returns the schemas of the forward and the backward op.

        The backward takes the forward's arguments, with the output as ``x`` if that is what the op
        saves. It returns a gradient for each tensor that is given and set in ``output_mask`` (one
        entry for each tensor argument of the forward), and then the forward value if asked.
        """
        tensors = ["Tensor x", *(f"Tensor? {name}=None" for name in self.tensor_names[1:])]
        arguments = ", ".join([*tensors, "*", *map(self._declare, self.options.values())])
        extras = "bool[]? output_mask=None, bool return_value=False"
        return (
            f"{self.formula.name}({arguments}) -> Tensor",
            f"{self.backward_name}(Tensor grad, {arguments}, {extras}) -> Tensor[]",
        )

    def _declare(self, parameter: Parameter) -> str:
        declaration = f"{parameter.kind.__name__}{'?' * parameter.optional} {parameter.name}"
        default = parameter.default
        if parameter.required:
            return declaration
        if default is None or parameter.kind is bool:
            return f"{declaration}={default}"
        if parameter.kind is float and math.isfinite(default):
            return f"{declaration}={float(default)!r}"
        if parameter.kind is str and re.fullmatch(r"[\w .+-]*", default, re.ASCII):
            return f'{declaration}="{default}"'
        raise ValueError(
            f"{self.formula.name}: a schema cannot hold {parameter.name}'s default {default!r}. "
            "Use None, a finite number, or a string of letters and digits."
        )

    def python(self) -> inspect.Signature:
        """The signature of ``fa.<name>``, for help(), inspect and the generated stubs."""
        declare = inspect.Parameter
        inputs = [Parameter("x", Tensor), Parameter("up", Tensor, None, optional=True)]
        shared = [Parameter(name, Tensor, None, optional=True) for name in SHARED_TENSORS]
        groups = {
            declare.POSITIONAL_OR_KEYWORD: inputs[: self.formula.arity],
            declare.KEYWORD_ONLY: [*self.learnable.values(), *shared, *self.options.values()],
        }
        parameters = [
            declare(p.name, kind, default=p.default, annotation=p.annotation)
            for kind, group in groups.items()
            for p in group
        ]
        return inspect.Signature(parameters, return_annotation=Tensor)
