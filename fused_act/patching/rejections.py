"""The inputs for which a forward raises, as its ``assert``s on their shapes tell.

They are tested before the fused forward runs. The module's own forward then raises its own error.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph

from fused_act.backends import aten

# The tests on the way to one error, in order, each with its outcome. A test takes the inputs.
Rejection = list[tuple[Graph, bool]]


class Rejections:
    def __init__(self, rejections: Sequence[Rejection]) -> None:
        self._ways = [
            [(aten.function_of(test), outcome) for test, outcome in way] for way in rejections
        ]

    def apply_to(self, *inputs: Any) -> bool:
        try:
            for way in self._ways:
                for test, outcome in way:
                    # Dynamo needs a branch to settle a symbolic outcome, and bool() is none.
                    if (not outcome) if test(*inputs) else outcome:
                        break
                else:
                    return True
        except Exception:  # as for a dimension that an input lacks
            return True
        return False
