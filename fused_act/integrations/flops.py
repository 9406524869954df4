"""What ``FlopCounterMode`` counts for a linear op: its products, as it does for nn.Linear."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from fused_act.internals.optional import Integration
from fused_act.internals.pytorch import OpOverload

_COUNTER = Integration("FlopCounterMode", "it leaves out the linear ops' matmuls")


def register(op: OpOverload, weights: Sequence[int]) -> None:
    """Every token of the first argument meets each of the weights at those positions once."""

    def count(*shapes: Any, **_options: Any) -> Any:
        given = [shape for i, shape in enumerate(shapes) if i in weights and shape is not None]
        return 2 * math.prod(shapes[0][:-1]) * sum(map(math.prod, given))

    def add_formula(counter: ModuleType) -> None:
        counter.register_flop_formula(op.overloadpacket)(count)
        _COUNTER.on_failure(lambda: counter.flop_registry.pop(op.overloadpacket))

    # The counter's module imports Triton, so this waits for whoever needs it.
    _COUNTER.when_imported("torch.utils.flop_counter", add_formula)
