"""An elementwise op as plain PyTorch code, in which no size is fixed."""

import torch
from torch import Tensor

from fused_act.backends.problems import PointwiseProblem, Tensors, pack
from fused_act.formula.listing import constant
from fused_act.formula.primitives import primitive_name
from fused_act.integrations.onnx.spellings import SPELLINGS
from fused_act.internals.pytorch import untraced
from fused_act.ops.plans import Arguments, Options
from fused_act.ops.pointwise.calls import sum_like
from fused_act.ops.pointwise.registration import PointwiseOp


def plain(op: PointwiseOp, tensors: Arguments, options: Options) -> list[Tensor]:
    with untraced():
        problem, inputs, gradient_of = op.describe(tensors, options)
    results, outputs = iter(_evaluate(problem, inputs)), []
    for source, role in zip(gradient_of, problem.output_roles):
        result = next(results)
        if problem.layout and role.packed:
            result = pack(result, next(results), problem.layout)
        if source is None:
            outputs.append(cast(result, problem.dtype))
            continue
        with untraced():
            shared = result.ndim != source.ndim or result.shape != source.shape
        outputs.append(cast(sum_like(result, source, role) if shared else result, source.dtype))
    return outputs


def _evaluate(problem: PointwiseProblem, inputs: Tensors) -> list[Tensor]:
    """The math's results at full size, before rounding."""
    inputs = [t if t.device == problem.device else t.to(problem.device) for t in inputs]
    operands = [cast(t, problem.arithmetic_dtype) for t in problem.operands(inputs)]
    graph = problem.math.graph()
    arguments = graph.find_nodes(op="placeholder")
    values = dict(zip(arguments, [*operands, *(constant(s, operands[0]) for s in problem.scalars)]))
    own = arguments[: problem.math.variant.formula.arity]
    reads = {node: {node} for node in arguments}
    *steps, output = graph.nodes
    for node in steps[len(arguments) :]:
        name = primitive_name(node)
        if node.target is constant:
            values[node], reads[node] = constant(node.args[0], operands[0]), set()
        elif name in SPELLINGS:
            values[node] = SPELLINGS[name](*(values[operand] for operand in node.args))
            reads[node] = {x for operand in node.args for x in reads[operand]}
        else:
            raise NotImplementedError(
                f"{problem.math.variant.formula.name} cannot be exported: ONNX has no operator for "
                f"{name}. Write the formula without it."
            )
    results = []
    for node in output.args[0]:
        # An input that the formula ignores still has a say in the result's shape.
        result, ignored = values[node], [values[x] for x in own if x not in reads[node]]
        results.append(torch.broadcast_tensors(result, *ignored)[0] if ignored else result)
    return results


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """TorchScript's tracer would record a cast that does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
