"""Decides which calls Inductor computes itself, and which call our kernels."""

import functools
import itertools
import json
from typing import Any

import torch

from fused_act.formula.listing import Listing
from fused_act.integrations.inductor import codegen
from fused_act.integrations.inductor.private_ops import pointwise, to_gpu
from fused_act.ops.checks import given
from fused_act.ops.family import LibraryOp
from fused_act.ops.mlp.passes import MlpOp
from fused_act.ops.plans import Arguments, settle
from fused_act.ops.pointwise.calls import PointwiseCall
from fused_act.ops.pointwise.registration import PointwiseOp


def connect(op: LibraryOp[Any]) -> None:
    is_pointwise = isinstance(op, PointwiseOp)
    if isinstance(op, MlpOp) and not op.takes_learnable:  # as which alone it has a CPU scalar
        return

    def decompose(*arguments: Any, **options: Any) -> object:
        tensors = op.flatten(arguments)
        call = op.describe(tensors, settle(options)) if is_pointwise else None
        if moved := _on_one_device(tensors):
            results = op.dispatch(moved, options)
            pairs = zip(results, call.gradient_of if call else [None] * len(results))
            return op.returned([t if like is None else t.to(like.device) for t, like in pairs])
        if call and options["backend"] == "auto" and _ties(call):
            return op.returned(_results(call))
        return NotImplemented

    for overload in op.overloads:
        codegen.add_decomposition(overload, decompose, exact_strides=not is_pointwise)


def _on_one_device(tensors: Arguments) -> Arguments | None:
    """Moves CPU scalars to the call's GPU. Returns None if nothing has to move."""
    found = {tensor.device for tensor in given(*tensors)}
    if len(found) != 2 or torch.device("cpu") not in found:
        return None
    (device,) = found - {torch.device("cpu")}
    return [t if t is None or t.device == device else to_gpu(t, device) for t in tensors]


def _ties(call: PointwiseCall) -> bool:
    """Inductor is slower with packed tensors, and takes more passes for a summed gradient."""
    problem = call.problem
    return (
        problem.layout is None
        and problem.dtype != torch.float64
        and problem.device.type in ("cpu", "cuda")
        and not any(role.one_per for role in problem.output_roles)
        and not problem.math.lacking("triton")
    )


def _results(call: PointwiseCall) -> list[torch.Tensor]:
    problem, listing = call.problem, call.problem.math.steps
    operands = [t.expand(problem.shape) for t in problem.operands(call.inputs)]
    # The scalars follow the operands, so as the first steps they keep their numbers.
    steps = [*(("constant", scalar) for scalar in problem.scalars), *listing.steps]
    output_mask = itertools.compress(enumerate(listing.results), problem.math.output_mask or [True])

    def compute(position: int, result: int, source: torch.Tensor | None) -> Any:
        formula = json.dumps(Listing(len(operands), steps, [result]), separators=(",", ":"))
        node = functools.partial(pointwise, operands, formula, problem.precision == "fast")
        if source is None:
            return node(problem.dtype, 0)
        if source.shape != problem.shape:
            return node(torch.float32, position).sum_to_size(source.shape).to(source.dtype)
        return node(source.dtype, position)

    return [compute(*pair, source) for pair, source in zip(output_mask, call.gradient_of)]
