"""A formula as its author gave it, and the pieces of math that kernels are built from."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fused_act.formula import cache, listing, tracing
from fused_act.formula.parameters import Parameter, check_identifier, read_parameter


@dataclass(frozen=True, eq=False)
class Formula:
    name: str
    function: Callable[..., torch.Tensor]
    backward: Callable[..., Any] | None
    saves_output: bool
    arity: int
    parameters: tuple[Parameter, ...]

    @property
    def built_in(self) -> bool:
        return str(self.function.__module__).startswith("fused_act.")

    def keeps_output(self, *, scaled: bool) -> bool:
        """Whether the backward gets the output for the input. A scale of 0 would erase it."""
        return self.saves_output and not scaled

    def select(self, options: Mapping[str, Any]) -> tuple["Variant", tuple[float, ...]]:
        """Splits a call's parameters into those that shape the graph and the run-time floats."""
        flags, scalars = {}, {}
        for parameter in self.parameters:
            value = options.get(parameter.name, parameter.default)
            if parameter.kind is float and value is not None:
                scalars[parameter.name] = float(value)
            else:
                flags[parameter.name] = value
        return Variant(self, tuple(flags.items()), tuple(scalars)), tuple(scalars.values())


@dataclass(frozen=True)
class Variant:
    """A formula with its strings, bools and Nones fixed."""

    formula: Formula
    flags: tuple[tuple[str, Any], ...]
    scalar_names: tuple[str, ...]


@dataclass(frozen=True)
class Math:
    """What one kernel computes for each element.

    Its operands are the inputs, then a bias for each if it is ``biased``, then the row's scale if
    it is ``scaled``. Forward (``wanted`` is None) maps ``(*operands, *scalars)`` to ``(value,)``.
    Backward maps ``(*operands, grad, *scalars)`` to the ``wanted`` ones of ``(*gradients, value)``.
    """

    variant: Variant
    wanted: tuple[bool, ...] | None = None
    biased: bool = False
    scaled: bool = False

    @property
    def name(self) -> str:
        direction = "forward" if self.wanted is None else "backward"
        return f"fused_act_{self.variant.formula.name}_{direction}"

    @property
    def steps(self) -> listing.Listing:
        return _steps(self.variant, self.wanted is not None, self.biased, self.scaled)

    def graph(self) -> torch.fx.Graph:
        return listing.to_graph(self.steps, self.wanted)


@functools.cache
def _steps(variant: Variant, backward: bool, biased: bool, scaled: bool) -> listing.Listing:
    formula, arity = variant.formula, variant.formula.arity
    operands = arity * (1 + biased) + scaled
    from_output = backward and formula.keeps_output(scaled=scaled)

    def function_of_tensors(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        scalars = tensors[operands + backward :]
        parameters = dict(variant.flags) | dict(zip(variant.scalar_names, scalars))
        inputs, row_scale = tensors[:arity], tensors[operands - 1]
        if biased and not from_output:
            inputs = tuple(x + bias for x, bias in zip(inputs, tensors[arity:]))
        value = inputs[0] if from_output else formula.function(*inputs, **parameters)
        result = value * row_scale if scaled else value
        if not backward:
            return (result,)
        grad = tensors[operands]
        inner = grad * row_scale if scaled else grad
        gradients = _gradients(formula, inner, inputs, value, parameters)
        return (*gradients * (1 + biased), *([grad * value] if scaled else []), result)

    def trace() -> listing.Listing:
        arguments = operands + backward + len(variant.scalar_names)
        return tracing.trace(formula.name, function_of_tensors, arguments, differentiable=backward)

    # Only a built-in's inputs are all known. A user's function may read any global or helper.
    if formula.built_in:
        return cache.load_or_trace((formula.name, variant.flags, backward, biased, scaled), trace)
    return trace()


def _gradients(
    formula: Formula,
    grad: torch.Tensor,
    inputs: tuple[torch.Tensor, ...],
    value: torch.Tensor,
    parameters: Mapping[str, Any],
) -> tuple[torch.Tensor, ...]:
    if formula.backward is None:
        return tuple(tracing.gradients(value, inputs, grad))
    given = formula.backward(grad, *([value] if formula.saves_output else inputs), **parameters)
    gradients = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if len(gradients) != formula.arity:
        raise TypeError(f"backward must return {formula.arity} gradients, not {len(gradients)}")
    return gradients


def read_formula(
    function: Callable[..., torch.Tensor],
    name: str,
    backward: Callable[..., Any] | None,
    saves: str,
) -> Formula:
    check_identifier(name, "the name of an op (see define's name=)")
    declared = inspect.signature(function).parameters.values()
    keywords = [p for p in declared if p.kind is p.KEYWORD_ONLY]
    inputs = [p for p in declared if p.kind is not p.KEYWORD_ONLY]
    if len(inputs) not in (1, 2) or any(
        p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.default is not p.empty for p in inputs
    ):
        raise TypeError(
            f"{name}: a formula takes one or two tensors, then keyword-only parameters. "
            f"Write it like def {name}(x, *, alpha=1.0)."
        )
    if saves not in ("input", "output"):
        raise ValueError(f"{name}: saves must be 'input' or 'output', not {saves!r}.")
    if saves == "output" and (backward is None or len(inputs) != 1):
        raise ValueError(f"{name}: saves='output' needs one input and a backward(grad, output).")
    annotations = typing.get_type_hints(function, include_extras=True) if keywords else {}
    parameters = tuple(read_parameter(name, p, annotations.get(p.name)) for p in keywords)
    return Formula(name, function, backward, saves == "output", len(inputs), parameters)
