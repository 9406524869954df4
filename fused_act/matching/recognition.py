"""Finds the built-in op that is the same function as an elementwise graph, or defines a new op."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from fused_act.backends import aten
from fused_act.formula import cache, tracing
from fused_act.matching import LeftAlone, algebra, first_line
from fused_act.matching.nodes import name_of, spelling
from fused_act.ops.definition import Bound, Op, define
from fused_act.ops.names import built_in_ops

_NON_FINITE = (math.inf, -math.inf, math.nan, 0.5)
_UNWRITTEN_BOUNDS = (1.0, 3.0, 6.0)  # of hardtanh, hardswish and relu6


class Match(NamedTuple):
    op: Op
    options: dict[str, Any]
    label: str
    swapped: bool = False  # the graph's first input is the op's second

    def with_tensors(self, tensors: Sequence[object]) -> dict[str, Any]:
        """Its options with the graph's tensor parameters, or with their nodes."""
        return {**self.options, **{f"tensor_{i}": tensor for i, tensor in enumerate(tensors)}}

    def bind(self, tensors: Sequence[Tensor]) -> Bound:
        return Bound(self.op, self.with_tensors(tensors))


_matches: dict[tuple[object, ...], Match] = {}


def recognise(graph: Graph, arity: int) -> Match:
    """The graph takes ``arity`` inputs, then any tensor parameters, and returns a 1-tuple.

    It has no casts and writes to no input. Raises ``LeftAlone`` if no op can compute it.
    """
    key = (arity, *spelling(graph))
    if key not in _matches:
        try:
            _matches[key] = _match(graph, arity, cache.digest(key)[:12])
        except (RuntimeError, TypeError, ValueError) as error:
            raise LeftAlone(f"its activation cannot be fused ({first_line(error)})") from None
    return _matches[key]


def _match(graph: Graph, arity: int, digest: str) -> Match:
    tensors = len(graph.find_nodes(op="placeholder")) - arity
    run, numbers = aten.function_of(graph), _numbers(graph)
    probes, non_finite = _probes(arity, tensors, numbers), _grid(_NON_FINITE, arity, tensors)
    _check_is_differentiable(run, probes)
    expected = _with_gradients(lambda *operands: run(*operands)[0], probes)

    def agrees(match: Match) -> bool:
        """Checks the match numerically, which also compares the derivatives."""

        def fused(*operands: Tensor) -> Tensor:
            return match.bind(operands[arity:])(*operands[:arity][:: -1 if match.swapped else 1])

        # 1 + tanh and 1 + erf have only this absolute accuracy in their tails.
        floor = 1e-13 * math.prod(probe.abs().clamp(min=1) for probe in probes[:arity])
        return all(
            ((a - b).abs() <= 1e-8 * b.abs() + floor)[b.isfinite()].all()
            for a, b in zip(_with_gradients(fused, probes), expected)
        ) and torch.equal(fused(*non_finite).isfinite(), run(*non_finite)[0].isfinite())

    for match in () if tensors else _equal_built_ins(graph, arity, numbers):
        if agrees(match):
            return match
    names = ", ".join(dict.fromkeys(name_of(n) for n in graph.nodes if n.op.startswith("call")))
    match = Match(_defined(run, arity, tensors, f"patched_{digest}"), {}, f"an op of {names}")
    if not agrees(match):
        raise LeftAlone("its fused activation gives other numbers")
    return match


def _check_is_differentiable(run: Callable[..., Any], probes: list[Tensor]) -> None:
    """An op gives every operand a gradient, and an optimizer tells zeros from None."""
    operands = [probe.clone().requires_grad_() for probe in probes]
    (value,) = run(*operands)
    if value.dtype != torch.float64:
        raise LeftAlone("its activation gives no floats")
    if not value.requires_grad or any(
        gradient is None
        for gradient in torch.autograd.grad(value.sum(), operands, allow_unused=True)
    ):
        raise LeftAlone("its activation passes no gradient to one of its operands")


def _numbers(graph: Graph) -> list[float]:
    """The magnitudes of the graph's constants, which are the candidates for a limit or an alpha."""
    arguments = (x for node in graph.nodes for x in (*node.args, *node.kwargs.values()))
    sizes = {abs(float(x)) for x in arguments if type(x) in (int, float)}
    return sorted(size for size in sizes if 0 < size < math.inf)


def _probes(arity: int, tensors: int, numbers: list[float]) -> list[Tensor]:
    """A grid of ordinary, huge and tiny inputs, with a point on and beside each constant.

    Spellings of one function, such as clamp and hardtanh, may differ in their gradient at a bound.
    """
    sizes = [10 ** (exponent / 3 + 0.01) for exponent in range(-9, 10)] + [1e-9, 1e5, 1e9, 1e15]
    sizes += [number * factor for number in numbers for factor in (0.99, 1, 1.01)]
    sizes += _UNWRITTEN_BOUNDS
    return _grid([0, *sizes, *(-size for size in sizes)], arity, tensors)


def _grid(values: Sequence[float], arity: int, tensors: int) -> list[Tensor]:
    inputs = torch.meshgrid(*[torch.tensor(values, dtype=torch.float64)] * arity, indexing="ij")
    return [*inputs, *(torch.tensor(0.3 + 0.4 * i, dtype=torch.float64) for i in range(tensors))]


def _with_gradients(function: Callable[..., Tensor], probes: list[Tensor]) -> list[Tensor]:
    inputs, tensors = (
        [p.clone().requires_grad_() for p in probes if bool(p.ndim) == dims]
        for dims in (True, False)
    )
    value = function(*inputs, *tensors)
    results = [value.detach(), *tracing.gradients(value, inputs, torch.ones_like(value))]
    if tensors:  # Their gradients are sums, in which huge terms would drown the others.
        ordinary = torch.stack(inputs).abs().amax(0) < 30
        results += tracing.gradients(value, tensors, ordinary.double())
    return results


def _equal_built_ins(graph: Graph, arity: int, numbers: list[float]) -> Iterator[Match]:
    inputs = algebra.variables(arity)
    if (form := algebra.form_of_graph(graph, inputs)) is None:
        return
    last_step = name_of(graph.output_node().all_input_nodes[0])
    for op in built_in_ops():
        formula, name = op._signature.formula, op.__name__.lstrip("_")
        # The caller may write to a result that PyTorch's own spelling does not save.
        if formula.arity != arity or (formula.saves_output and name != last_step):
            continue
        choices = [
            [p.default] * (not p.required) + (["none", "tanh"] if p.kind is str else numbers)
            for p in formula.parameters
        ]
        for values, swapped in itertools.product(
            itertools.product(*choices), (False, True)[:arity]
        ):
            options = {p.name: v for p, v in zip(formula.parameters, values) if v != p.default}
            if algebra.form_of_built_in(name, inputs[:: -1 if swapped else 1], options) == form:
                settings = ", ".join(f"{key}={value!r}" for key, value in options.items())
                yield Match(op, options, name + f"({settings})" * bool(options), swapped)


def _defined(run: Callable[..., Any], arity: int, tensors: int, name: str) -> Op:
    names = [f"tensor_{i}" for i in range(tensors)]

    def formula(*inputs: Tensor, **keywords: Tensor) -> Any:
        return run(*inputs, *(keywords[name] for name in names))[0]

    declare = inspect.Parameter
    declared = [declare(name, declare.POSITIONAL_OR_KEYWORD) for name in ("x", "up")[:arity]]
    declared += [declare(name, declare.KEYWORD_ONLY) for name in names]
    formula.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
    formula.__annotations__ = dict.fromkeys(names, Tensor)
    formula.__module__ = "patched"  # This makes it a user's op, and not a built-in.
    return define(formula, name=name)
