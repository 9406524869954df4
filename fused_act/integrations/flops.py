"""What ``FlopCounterMode`` counts for a GEMM op: its matmuls, as it does for nn.Linear."""

import functools
import math
from types import ModuleType
from typing import Any

from fused_act.internals.optional import Integration
from fused_act.ops.experts.expert_call import DIFFERENTIABLE
from fused_act.ops.experts.expert_ops import INPUT_BACKWARD, ExpertsOp
from fused_act.ops.family import LibraryOp
from fused_act.ops.gemm.gemm_ops import GemmOp
from fused_act.ops.lora import lora_call, lora_ops

_COUNTER = Integration("FlopCounterMode", "it leaves out its ops' matmuls")
_WEIGHTS = ("w_in", "w_up", "w_out")


def _dense_flops(op: GemmOp, *shapes: Any, **_options: Any) -> Any:
    """Every token of the first argument meets each weight once."""
    weights = [s for name, s in zip(op.fields, shapes) if name in _WEIGHTS and s is not None]
    return 2 * math.prod(shapes[0][:-1]) * sum(map(math.prod, weights))


def _expert_flops(op: ExpertsOp, *shapes: Any, **options: Any) -> Any:
    """Every slot counts, since telling which have no expert would wait for the GPU."""
    given = {name: shape for name, shape in zip(op.fields, shapes) if shape is not None}
    first, weights = [name for name in ("w_in", "w_up") if name in given], list(_WEIGHTS)
    if mask := options.get("output_mask"):
        needed = {name for name, need in zip(DIFFERENTIABLE, mask) if need}
        inner = bool(needed - {"w_out", "b_out"}) or any(mask[len(DIFFERENTIABLE) :])
        if op is INPUT_BACKWARD:
            weights = [*needed.intersection(first), *first * ("x" in needed)]
        else:
            recomputes = "saved" not in given and (inner or "w_out" in needed)
            weights = ["w_out"] * (inner + ("w_out" in needed)) + first * recomputes
    presorted = options.get("presorted", op.presorted)
    rows = given["x"][0] if presorted else math.prod(given["routing"])
    return 2 * rows * sum(math.prod(given[name][1:]) for name in weights if name in given)


def _lora_flops(op: lora_ops.LoraOp, *shapes: Any, **options: Any) -> Any:
    """Those of separate layers. The zeros that pad a rank do not count."""
    given = {name: shape for name, shape in zip(op.fields, shapes) if shape is not None}
    first = ["w_in", "w_up", "lora_a_in", "lora_b_in", "lora_a_up", "lora_b_up", "lora_a_out"]
    last = ["w_out", "lora_b_out"] * ("w_out" in given)  # without w_out, the caller multiplies by b
    if op is lora_ops.BACKWARD:
        matrices = _lora_backward(options["output_mask"], first + last)
        matrices += first * ("thin_in" not in given)
    else:
        matrices = first * (op is not lora_ops.LAST_HALF) + last * (op is not lora_ops.FIRST_HALF)
    per_row = sum(math.prod(given[name]) for name in matrices if name in given)
    return 2 * math.prod(given["x"][:-1]) * per_row


def _lora_backward(mask: list[bool], matrices: list[str]) -> list[str]:
    """A matrix counts once for its own gradient, and once if its input needs one."""
    needed = {name for name, need in zip(lora_call.DIFFERENTIABLE, mask) if need}
    inner = bool(needed - {*lora_call.LAST_PROJECTION}) or any(
        mask[len(lora_call.DIFFERENTIABLE) :]
    )

    def passes_on(name: str) -> bool:
        if name.startswith("lora_b") and name.replace("_b_", "_a_") in needed:
            return True
        return inner if name.endswith("_out") else "x" in needed

    return [name for name in matrices for _ in range((name in needed) + passes_on(name))]


_FORMULAS: dict[type, Any] = {
    GemmOp: _dense_flops,
    ExpertsOp: _expert_flops,
    lora_ops.LoraOp: _lora_flops,
}


def connect(op: LibraryOp[Any]) -> None:
    formula = next((each for kind, each in _FORMULAS.items() if isinstance(op, kind)), None)
    if formula is None:
        return

    def add_formula(counter: ModuleType) -> None:
        packets = [overload.overloadpacket for overload in op.overloads]
        counter.register_flop_formula(packets)(functools.partial(formula, op))
        _COUNTER.on_failure(lambda: list(map(counter.flop_registry.pop, packets)))

    # The counter's module imports Triton, so this waits for whoever needs it.
    _COUNTER.when_imported("torch.utils.flop_counter", add_formula)
