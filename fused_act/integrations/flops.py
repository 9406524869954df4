"""What ``FlopCounterMode`` counts for an MLP's op: its matmuls, as it does for separate layers."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fused_act.ops.family import LibraryOp
from fused_act.ops.mlp.backward import AFTER_ACTIVATION
from fused_act.ops.mlp.operands import source_of
from fused_act.ops.mlp.passes import MlpOp
from fused_act.ops.plans import settle

_Given = Mapping[str, Tensor]


def _flops(op: MlpOp, *arguments: Any, out_val: object = None, **options: Any) -> int:
    """Every slot counts, since telling which have no expert would wait for the GPU."""
    call = op.describe(op.flatten(arguments), settle(options))
    given, wanted = call.tensors, {*call.wanted}
    needed = {source_of(name) for name in wanted if name.startswith("grad_")}
    is_first_half = "grad_pre" in given or (call.is_lone_projection and bool(needed))
    matrices = _going_forward(given, wanted, needed, is_first_half) + _going_back(given, needed)
    # The zeros that pad a rank do not count.
    shapes = [call.shape_of(name) for name in matrices if name in given or name in needed]
    return 2 * call.sizes.rows * sum(math.prod(shape[-2:]) for shape in shapes)


def _going_forward(
    given: _Given, wanted: set[str], needed: set[str], is_first_half: bool
) -> list[str]:
    """The matrices of whatever the pass needs of the forward, and is not given."""
    has_first = is_first_half or not given.keys().isdisjoint(("pre_in", "value"))
    runs_first = not has_first and "x" in given and bool(needed - {"b_out"} or not needed)
    matrices = ["w_in", "w_up"] * runs_first
    matrices += ["lora_b_in", "lora_b_up"] * (runs_first and not ("rank_in" in given and needed))
    if "rank_in" not in given and (runs_first or needed & {"lora_b_in", "lora_b_up"}):
        matrices += "lora_a_in", "lora_a_up"
    if "rank_out" not in given and (wanted & {"y", "rank_out"} or "lora_b_out" in needed):
        matrices.append("lora_a_out")
    return matrices + ["w_out", "lora_b_out"] * ("y" in wanted)


def _going_back(given: _Given, needed: set[str]) -> list[str]:
    """A matrix counts once for its own gradient, and once if its input needs one."""
    matrices = [name for name in needed if name.startswith(("w_", "lora_"))]
    is_deep = "grad_pre" not in given and bool(needed - AFTER_ACTIVATION)
    for place, passes_on in ("in", "x" in needed), ("up", "x" in needed), ("out", is_deep):
        has_result = place != "out" or "grad_y" in given
        if passes_on:
            matrices += [name for name in (f"w_{place}", f"lora_a_{place}") if name in given]
        matrices += [f"lora_b_{place}"] * (
            has_result and (passes_on or f"lora_a_{place}" in needed)
        )
    return matrices


def connect(op: LibraryOp[Any]) -> None:
    if isinstance(op, MlpOp):
        register = register_flop_formula(op.overloads[0].overloadpacket, get_raw=True)
        register(functools.partial(_flops, op))
