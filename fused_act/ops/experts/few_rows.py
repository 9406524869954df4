"""A forward of a few rows as one recipe, which the C++ registry can run too."""

from typing import Any

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.grouping import FewTokensProblem
from fused_act.backends.launches import Recipe
from fused_act.backends.problems import Operand
from fused_act.ops.checks import given
from fused_act.ops.experts.expert_call import ExpertOperands, ExpertsCall, check_offsets
from fused_act.ops.experts.grouped_gemms import GroupedGemm, numbered, plain_epilogue
from fused_act.ops.gemm.operands import as_dense, as_matrix, named
from fused_act.ops.plans import Plan


def recipe_for(call: ExpertsCall, backend: str) -> Recipe | None:
    """It names the call's operands by their fields, the parameters by number, and then "y".

    x, the routing and the scales must be contiguous and aligned.
    """
    operands, parameters = call.operands, given(*call.activation.learnable)
    x, routing, scale, w_in, w_out, *_ = operands
    if not (call.rows and w_in.numel() and w_out.numel()):
        return None
    if any(parameter.device != x.device for parameter in parameters):
        return None

    def scratch(width: int) -> Tensor:
        return torch.empty(call.rows, width, dtype=x.dtype, device="meta")

    value, width = {"value": scratch(call.n)}, w_out.shape[1]
    first = GroupedGemm(
        {"x": as_matrix(x)},
        [named(operands, "w_in", "w_up")],
        value,
        named(operands, "b_in", "b_up"),
        parameters=numbered("parameter", parameters),
    )
    scaled = call.presorted and scale is not None
    last = GroupedGemm(
        value,
        [named(operands, "w_out")],
        {"y" if call.presorted else "results": scratch(width)},
        named(operands, "b_out"),
        scales={"scale": scratch(1).flatten().to(scale.dtype)}
        if scale is not None and scaled
        else {},
    )
    problem = FewTokensProblem(
        first.problem(call.problem),
        last.problem(plain_epilogue(x, call.rows, width, scaled)),
        Operand("routing", 0, (1,), True, routing.dtype),
        None if scale is None or call.presorted else Operand("scale", 0, (1,), True, scale.dtype),
        top_k=1 if call.presorted else routing.shape[-1],
    )
    kernel = select.choose_few_tokens(backend, problem)
    return kernel and kernel.prepare()


def make_plan(call: ExpertsCall, backend: str) -> Plan | None:
    if (recipe := recipe_for(call, backend)) is None:
        return None
    parameters = numbered("parameter", given(*call.activation.learnable))
    run = recipe.bind([*ExpertOperands._fields, *parameters, "y"], call.operands.x.device)
    shape, presorted = call.result_shape, call.presorted

    def plan(tensors: Any) -> list[Tensor]:
        x, routing, scale, *others = tensors
        x, routing, scale = (
            as_dense(x),
            as_dense(routing),
            scale if scale is None else as_dense(scale),
        )
        if presorted:
            check_offsets(routing, len(x))
        y = x.new_empty(shape)
        run((x, routing, scale, *others, y))
        return [y]

    return plan
