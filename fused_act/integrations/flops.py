"""What ``FlopCounterMode`` counts for a GEMM op: its matmuls, as it does for nn.Linear."""

import math
from types import ModuleType
from typing import Any

from fused_act.internals.optional import Integration
from fused_act.ops.family import LibraryOp
from fused_act.ops.gemm.gemm_ops import GemmOp

_COUNTER = Integration("FlopCounterMode", "it leaves out the linear ops' matmuls")
_WEIGHTS = ("w_in", "w_up", "w_out")


def connect(op: LibraryOp[Any]) -> None:
    if not isinstance(op, GemmOp):
        return

    def count(*shapes: Any, **_options: Any) -> Any:
        """Every token of the first argument meets each weight once."""
        weights = [s for name, s in zip(op.fields, shapes) if name in _WEIGHTS and s is not None]
        return 2 * math.prod(shapes[0][:-1]) * sum(map(math.prod, weights))

    def add_formula(counter: ModuleType) -> None:
        packets = [overload.overloadpacket for overload in op.overloads]
        counter.register_flop_formula(packets)(count)
        _COUNTER.on_failure(lambda: list(map(counter.flop_registry.pop, packets)))

    # The counter's module imports Triton, so this waits for whoever needs it.
    _COUNTER.when_imported("torch.utils.flop_counter", add_formula)
