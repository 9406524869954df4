"""An op as plain PyTorch code, in which no size is fixed."""

import math
from typing import Any

import torch
from torch import Tensor

from fused_act.backends import aten
from fused_act.backends.problems import PointwiseProblem, Tensors
from fused_act.formula.listing import ancestors, constant, interpret
from fused_act.formula.lowering import steps_of
from fused_act.integrations.onnx.spellings import SPELLINGS
from fused_act.internals.pytorch import is_tracing, untraced
from fused_act.ops.family import LibraryOp
from fused_act.ops.plans import Arguments, Options
from fused_act.ops.quantize import QuantizeCall


def outputs(op: LibraryOp[Any], tensors: Arguments, options: Options) -> list[Tensor]:
    """The code may call our other ops."""
    if op.has_matmul:
        return op.composite(tensors, options)
    with untraced():
        call = op.describe(tensors, options)
    problem = call.problem.pointwise
    inputs = [t if t.device == problem.device else t.to(problem.device) for t in call.inputs]
    results = _evaluate(problem, inputs)
    if isinstance(call, QuantizeCall):  # ONNX has FP8 from opset 19
        if is_tracing():
            raise NotImplementedError(
                "act_quant: the TorchScript exporter cannot cast to FP8. Export with dynamo=True."
            )
        scaled, scale = aten.quantize(call.problem, results[0], inputs, _next_power_of_two)
        return [scaled.to(call.problem.dtype), scale.clone()]
    if problem.math.output_mask is None:
        return [cast(results[0], problem.dtype)]
    return list(call.rounded(aten.packed(problem, results)))


def _evaluate(problem: PointwiseProblem, inputs: Tensors) -> list[Tensor]:
    """The math's results at full size, before rounding."""
    formula, graph = problem.math.variant.formula, problem.math.graph()
    operands = [cast(t, problem.arithmetic_dtype) for t in problem.operands(inputs)]

    def number(value: float) -> Tensor:
        return constant(value, operands[0])

    def apply(name: str, arguments: list[Tensor]) -> Tensor:
        if name not in SPELLINGS:
            raise NotImplementedError(
                f"{formula.name} cannot be exported: ONNX has no operator for {name}. "
                "Write the formula without it."
            )
        return SPELLINGS[name](*arguments)

    results = interpret(graph, [*operands, *map(number, problem.scalars)], number, apply)
    own = graph.find_nodes(op="placeholder")[: formula.arity]
    for i, node in enumerate(list(graph.nodes)[-1].args[0]):
        # An input that the formula ignores still has a say in the result's shape.
        read = ancestors(node, within={*own, *steps_of(graph)})
        if ignored := [x for x, argument in zip(operands, own) if argument not in read]:
            results[i] = torch.broadcast_tensors(results[i], *ignored)[0]
    return results


def _next_power_of_two(scale: Tensor) -> Tensor:
    """ONNX cannot read a float's bits."""
    nearest = torch.pow(2.0, torch.round(scale.log() / math.log(2)))
    return torch.where(nearest < scale, 2 * nearest, nearest)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """TorchScript's tracer would record a cast that does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
