"""Puts the C++ registry's kernels in front of the MLP ops' Python ones, and answers misses."""

from functools import partial
from typing import Any

from fused_act.backends import registry
from fused_act.backends.program import BUCKET_WIDTHS
from fused_act.integrations.registry.graphs import NativeGraph
from fused_act.integrations.registry.programs import (
    NativeProgram,
    ambient_backend,
    by_keyword,
    native_program,
)
from fused_act.internals import dynamo
from fused_act.ops import plans
from fused_act.ops.family import LibraryOp
from fused_act.ops.mlp import token_tiles
from fused_act.ops.mlp.passes import MlpOp
from fused_act.ops.mlp.programs import least_rank
from fused_act.ops.mlp.whole import WholeMlpOp

# Never cleared, like the graphs themselves, which are known by their identity.
_graphs: dict[tuple[MlpOp, int], NativeGraph] = {}


def connect(op: LibraryOp[Any]) -> None:
    if (module := registry.load().module) and isinstance(op, MlpOp):
        module.attach_bucketed(
            op.overloads[0].name(),
            partial(_make_entry, op),
            least_ranks=[least_rank(name) for name in op.fields],
            widths=BUCKET_WIDTHS,
            capacity=plans.MAX_PLANS,
            ambient=ambient_backend(),
        )


@dynamo.hidden_from_dynamo
def _make_entry(
    op: MlpOp, values: list[Any], learns: bool, hooked: bool, under_autocast: bool
) -> NativeGraph | NativeProgram | None:
    """Returns None for a call that is left to Python."""
    arguments, options = by_keyword(op.keywords, values)
    tensors, options = op.flatten(arguments), plans.settle(options)
    try:
        call = op.describe(tensors, options)
    except (TypeError, ValueError, LookupError):  # Python raises it again, or has another way.
        return None
    if not isinstance(op, WholeMlpOp):
        if learns:
            return None
    elif under_autocast and op.widens(tensors, options, call.device.type):
        return None
    elif learns:
        graph = op.graph_for(tensors, options, hooked)
        return _graphs.get((op, id(graph))) or _graphs.setdefault(
            (op, id(graph)), NativeGraph(op, graph)
        )
    if token_tiles.tokens_of_a_tile(call):  # beside which Python's time is nothing
        return None
    program, holds_for_any_settings = op.program_for(call, op.input_names(tensors), options)
    return native_program(program) if holds_for_any_settings else None
