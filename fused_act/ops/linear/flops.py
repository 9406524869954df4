"""What ``FlopCounterMode`` counts for a linear op: its products, as it does for nn.Linear."""

import math
from collections.abc import Sequence
from typing import Any

import wrapt

from fused_act.ops.internals import OpOverload


def register(op: OpOverload, weights: Sequence[int]) -> None:
    """Every token of the first argument meets each of the weights at those positions once."""

    def count(*shapes: Any, **_options: Any) -> Any:
        given = [shape for i, shape in enumerate(shapes) if i in weights and shape is not None]
        return 2 * math.prod(shapes[0][:-1]) * sum(map(math.prod, given))

    # The counter's module imports Triton, so this waits for whoever needs it.
    wrapt.register_post_import_hook(
        lambda counter: counter.register_flop_formula(op.overloadpacket)(count),
        "torch.utils.flop_counter",
    )
