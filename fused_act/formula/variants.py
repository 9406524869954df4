"""A formula as its author gave it, and the pieces of math that kernels are built from."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fused_act.formula import cache, listing, tracing
from fused_act.formula.lowering import Target, lower, steps_of
from fused_act.formula.mistakes import Mistake
from fused_act.formula.parameters import Parameter, check_identifier, read_parameter
from fused_act.formula.primitives import per_channel, primitive_name

_Tensors = Sequence[torch.Tensor]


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
        return _is_built_in(self.function)

    @property
    def is_identity(self) -> bool:
        return self.name == "_identity"

    def needs_output(self, *, scaled: bool) -> bool:
        """Whether the output is saved instead of the input. A row scale of 0 would erase it."""
        return self.saves_output and not scaled

    def select(self, options: Mapping[str, Any]) -> tuple["Variant", tuple[float, ...]]:
        """Splits a call's parameters into those that shape the graph and the run-time floats."""
        flags, scalars, tensors = {}, {}, []
        for parameter in self.parameters:
            value = options.get(parameter.name, parameter.default)
            if value is None or parameter.kind in (str, bool):
                flags[parameter.name] = value
            elif parameter.learnable:
                tensors.append(parameter.name)
            else:
                scalars[parameter.name] = float(value)
        variant = Variant(self, tuple(flags.items()), tuple(scalars), tuple(tensors))
        return variant, tuple(scalars.values())


@dataclass(frozen=True)
class Variant:
    """A formula with its strings, bools and Nones fixed."""

    formula: Formula
    flags: tuple[tuple[str, Any], ...]
    scalar_names: tuple[str, ...]
    tensor_names: tuple[str, ...]

    def keywords(self, tensors: _Tensors, scalars: _Tensors) -> dict[str, Any]:
        """What the function takes besides its inputs."""
        named = zip((*self.tensor_names, *self.scalar_names), (*tensors, *scalars), strict=True)
        return dict((*self.flags, *named))

    def is_prelu_weight(self, name: str) -> bool:
        graph = Math(self).graph()
        marks = [node for node in graph.nodes if node.target is per_channel]
        position = self.formula.arity + self.tensor_names.index(name)
        return graph.find_nodes(op="placeholder")[position] in listing.ancestors(*marks)


@dataclass(frozen=True)
class Math:
    """What one kernel computes for each element.

    Its operands are the inputs, the tensor parameters, a bias for each input if it is ``biased``,
    and the row's scale if it is ``scaled``. Forward (``output_mask`` is None) maps ``(*operands,
    *scalars)`` to ``(value,)``. Backward maps ``(*operands, grad, *scalars)`` to those of
    ``(*gradients, value)`` that are set in ``output_mask``.
    """

    variant: Variant
    output_mask: tuple[bool, ...] | None = None
    biased: bool = False
    scaled: bool = False

    @property
    def name(self) -> str:
        direction = "forward" if self.output_mask is None else "backward"
        return f"fused_act_{self.variant.formula.name.lstrip('_')}_{direction}"

    @property
    def steps(self) -> listing.Listing:
        return _steps(self.variant, self.output_mask is not None, self.biased, self.scaled)

    @property
    def primitives(self) -> set[str]:
        """The names of those that it may use, before they are lowered."""
        return {step[0] for step in self.steps.steps}

    def graph(self) -> torch.fx.Graph:
        return listing.to_graph(self.steps, self.output_mask)

    def lowered(self, target: Target) -> torch.fx.Graph:
        graph, variant = self.graph(), self.variant
        arguments = graph.find_nodes(op="placeholder")
        tensors = arguments[variant.formula.arity :][: len(variant.tensor_names)]
        lower(graph, target, [*tensors, *arguments[len(arguments) - len(variant.scalar_names) :]])
        return graph

    def lacking(self, backend: str) -> str | None:
        """The name of a primitive in it that the back end, "triton" or "cute", lacks."""
        return _lacking(self, backend)


@functools.cache
def _lacking(math: Math, backend: str) -> str | None:
    steps = steps_of(math.lowered(Target(capability=0)))
    missing = [primitive_name(node) for node, row in steps.items() if not getattr(row, backend)]
    return min(missing, default=None)


@functools.cache
def _steps(variant: Variant, backward: bool, biased: bool, scaled: bool) -> listing.Listing:
    formula, arity = variant.formula, variant.formula.arity
    first_bias = arity + len(variant.tensor_names)
    operands = first_bias + arity * biased + scaled
    from_output = backward and formula.needs_output(scaled=scaled)

    def function_of_tensors(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parameters = variant.keywords(tensors[arity:first_bias], tensors[operands + backward :])
        inputs, row_scale = tensors[:arity], tensors[operands - 1]
        if biased and not from_output:
            inputs = tuple(x + bias for x, bias in zip(inputs, tensors[first_bias:]))
        value = inputs[0] if from_output else formula.function(*inputs, **parameters)
        result = value * row_scale if scaled else value
        if not backward:
            return (result,)
        grad = tensors[operands]
        inner = grad * row_scale if scaled else grad
        gradients = _gradients(variant, inner, inputs, value, parameters)
        return (
            *gradients,
            *gradients[: arity * biased],
            *([grad * value] if scaled else []),
            result,
        )

    def trace() -> listing.Listing:
        leaves, floats = (operands + 1) * backward, len(variant.scalar_names)
        count = operands + backward + floats
        return tracing.trace(formula.name, function_of_tensors, count, leaves=leaves, floats=floats)

    # Only a built-in's inputs are all known. A user's function may read any global or helper.
    if formula.built_in:
        return cache.load_or_trace((formula.name, variant.flags, backward, biased, scaled), trace)
    return trace()


def _gradients(
    variant: Variant,
    grad: torch.Tensor,
    inputs: _Tensors,
    value: torch.Tensor,
    parameters: Mapping[str, Any],
) -> _Tensors:
    """The inputs' gradients, and then each element's share of the tensor parameters' gradients."""
    formula, arity = variant.formula, variant.formula.arity
    tensors = [parameters[name] for name in variant.tensor_names]
    if formula.backward is None:
        return tracing.gradients(value, [*inputs, *tensors], grad)
    given = formula.backward(grad, *([value] if formula.saves_output else inputs), **parameters)
    gradients = list(given) if isinstance(given, (tuple, list)) else [given]
    declared = [parameter.name for parameter in formula.parameters if parameter.learnable]
    if len(gradients) not in (arity, arity + len(declared)):
        more = f", then optionally those of {', '.join(declared)}" * bool(declared)
        raise Mistake(f"backward must return {arity} gradients{more}, not {len(gradients)}.")
    shares = dict(zip(declared, gradients[arity:]))
    for name, tensor in zip(variant.tensor_names, tensors):
        if shares.get(name) is None and formula.saves_output:
            raise Mistake(f"with saves='output', backward must also return {name}'s gradient.")
        if shares.get(name) is None:
            (shares[name],) = tracing.gradients(value, [tensor], grad)
    return [*gradients[:arity], *(shares[name] for name in variant.tensor_names)]


def _is_built_in(function: Callable[..., Any]) -> bool:
    return str(function.__module__).startswith("fused_act.")


def read_formula(
    function: Callable[..., torch.Tensor],
    name: str,
    backward: Callable[..., Any] | None,
    saves: str,
) -> Formula:
    if not _is_built_in(function):  # a built-in that is not public starts with an underscore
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
