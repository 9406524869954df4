"""Which calls Inductor gets, and the node that stands for each of their results in its graph.

A formula stays one node until code is generated. Spelled out in ATen, its float32 intermediates
could be kept for the backward, and its special functions would be libdevice's slower ones.
"""

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch

from fused_act.backends import aten
from fused_act.backends.problems import Tensors
from fused_act.formula.listing import Listing, to_graph
from fused_act.integrations.inductor import cpu_scalars
from fused_act.internals import pytorch
from fused_act.internals.optional import Integration
from fused_act.ops.plans import Executor, settle
from fused_act.ops.pointwise.calls import Call

INDUCTOR = Integration("Inductor", "compiled code calls its ops without fusing them with others")

_library = torch.library.Library("_fused_act", "FRAGMENT")
# The operands have one shape. ``formula`` is a Listing with one result, computed in float32.
_library.define(
    "pointwise(Tensor[] operands, str formula, bool fast, ScalarType dtype, int like) -> Tensor",
    tags=(torch.Tag.pointwise, torch.Tag.flexible_layout),
)
pointwise = torch.ops._fused_act.pointwise.default


def graph_of(formula: str) -> torch.fx.Graph:
    return to_graph(Listing(*json.loads(formula)))


@torch.library.register_fake(pointwise, lib=_library)
def _allocate(
    operands: Tensors, formula: str, fast: bool, dtype: torch.dtype, like: int
) -> torch.Tensor:
    return torch.empty_like(operands[like], dtype=dtype)


def _evaluate(operands: Tensors, formula: str, *options: Any) -> torch.Tensor:
    """For Inductor's constant folding, and compilers that borrow its decompositions."""
    (result,) = aten.function_of(graph_of(formula))(*(x.float() for x in operands))
    output: torch.Tensor = _allocate(operands, formula, *options)
    return output.copy_(result)


_library.impl(pointwise, _evaluate, "CompositeExplicitAutograd")


def offer(op: pytorch.OpOverload, executor: Executor) -> None:
    """Importing Inductor takes seconds, so this waits for whoever does, if they have not yet."""

    def decompose(*arguments: Any, **options: Any) -> Any:
        call = executor.describe(arguments, settle(options))
        if moved := cpu_scalars.on_one_device(arguments):
            results = op(*moved, **options)
            if call.problem.math.output_mask is None:
                return results
            pairs = zip(results, call.gradient_of)
            return [t if source is None else t.to(source.device) for t, source in pairs]
        if options["backend"] != "auto" or not _ties(call):
            return NotImplemented
        results = _results(call)
        return results[0] if call.problem.math.output_mask is None else results

    _register(op, decompose, exact_strides=False)


def offer_cpu_scalars(op: pytorch.OpOverload) -> None:
    """For an op that always keeps its kernel, and whose outputs are on the GPU if an input is."""

    def decompose(*arguments: Any, **options: Any) -> Any:
        moved = cpu_scalars.on_one_device(arguments)
        return op(*moved, **options) if moved else NotImplemented

    _register(op, decompose, exact_strides=True)


def _register(op: pytorch.OpOverload, decompose: Callable[..., Any], exact_strides: bool) -> None:
    def add(_module: Any) -> None:
        from fused_act.integrations.inductor import codegen

        codegen.add_decomposition(op, decompose, exact_strides)

    INDUCTOR.when_imported("torch._inductor.lowering", add)


def _ties(call: Call) -> bool:
    """Inductor is slower with packed tensors, and takes more passes for a summed gradient."""
    problem = call.problem
    return (
        problem.layout is None
        and problem.dtype != torch.float64
        and problem.device.type in ("cpu", "cuda")
        and not any(role.one_per for role in problem.output_roles)
        and not problem.math.lacking("triton")
    )


def _results(call: Call) -> list[torch.Tensor]:
    problem = call.problem
    listing, operands = (
        problem.math.steps,
        [t.expand(problem.shape) for t in problem.operands(call.inputs)],
    )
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
