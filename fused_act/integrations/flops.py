"""What ``FlopCounterMode`` counts for an MLP's op: its matmuls, as it does for separate layers."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from fused_act.ops.family import LibraryOp
from fused_act.ops.mlp.backward import AFTER_ACTIVATION
from fused_act.ops.mlp.operands import source_of
from fused_act.ops.mlp.passes import MlpOp

_Shapes = Mapping[str, Sequence[int]]


def _flops(op: MlpOp, *arguments: Any, **options: Any) -> int:
    """Every slot counts, since telling which have no expert would wait for the GPU."""
    shapes: _Shapes = op.named(arguments[: len(op.fields)])
    wanted = op.wanted(shapes, options)
    needed = {source_of(name) for name in wanted if name.startswith("grad_")}
    matrices = _going_forward(shapes, {*wanted}, needed) + _going_back(shapes, needed)
    by_token = next(
        name for name in ("grad_pre", "grad_y", "grad_value", "x", "value") if name in shapes
    )
    rows = shapes[by_token][: -2 if by_token == "grad_pre" else -1]
    if "routing" in shapes and not op.presorted(options):
        rows = shapes["routing"]
    return 2 * math.prod(rows) * sum(_elements(shapes, name) for name in matrices)


def _elements(shapes: _Shapes, name: str) -> int:
    """Of one matrix, or 0 if there is none. The zeros that pad a rank do not count."""
    if name in shapes:
        return math.prod(shapes[name][-2:])
    if name in ("w_in", "w_up") and "grad_pre" in shapes:  # whose gradient does not need it
        *_, firsts, width = shapes["grad_pre"]
        return width * shapes["x"][-1] * (name == "w_in" or firsts == 2)
    is_last = name == "w_out" and "grad_y" in shapes
    return shapes["grad_y"][-1] * shapes["value"][-1] if is_last else 0


def _going_forward(shapes: _Shapes, wanted: set[str], needed: set[str]) -> list[str]:
    """The matrices of whatever the pass needs of the forward, and is not given."""
    is_first_half = "grad_pre" in shapes
    has_first = is_first_half or not shapes.keys().isdisjoint(("pre_in", "value"))
    runs_first = not has_first and "x" in shapes and bool(needed - {"b_out"} or not needed)
    matrices = ["w_in", "w_up"] * runs_first
    matrices += ["lora_b_in", "lora_b_up"] * (runs_first and not ("rank_in" in shapes and needed))
    if "rank_in" not in shapes and (runs_first or needed & {"lora_b_in", "lora_b_up"}):
        matrices += "lora_a_in", "lora_a_up"
    if "rank_out" not in shapes and (wanted & {"y", "rank_out"} or "lora_b_out" in needed):
        matrices.append("lora_a_out")
    return matrices + ["w_out", "lora_b_out"] * ("y" in wanted)


def _going_back(shapes: _Shapes, needed: set[str]) -> list[str]:
    """A matrix counts once for its own gradient, and once if its input needs one."""
    matrices = [name for name in needed if name.startswith(("w_", "lora_"))]
    is_deep = "grad_pre" not in shapes and bool(needed - AFTER_ACTIVATION)
    for place, passes_on in ("in", "x" in needed), ("up", "x" in needed), ("out", is_deep):
        has_result = place != "out" or "grad_y" in shapes
        if passes_on:
            matrices += [name for name in (f"w_{place}", f"lora_a_{place}") if name in shapes]
        matrices += [f"lora_b_{place}"] * (
            has_result and (passes_on or f"lora_a_{place}" in needed)
        )
    return matrices


def connect(op: LibraryOp[Any]) -> None:
    if isinstance(op, MlpOp):
        register_flop_formula(op.overloads[0].overloadpacket)(functools.partial(_flops, op))
