"""A checkpoint's recomputation must save the tensors that its forward saved.

Whether a call is fused depends on hooks and modes, which may come or go between the two.
"""

import weakref
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from fused_act.ops import internals

_Choice = TypeVar("_Choice")
_choices = weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]()


def as_in_forward(choice: _Choice, *choosers: object) -> _Choice:
    """The choice itself, but in a recomputation the one that they made in the forward."""
    if is_dynamo_compiling() or (found := internals.current_checkpoint()) is None:
        return choice
    region, recomputing = found
    made, key = _choices.setdefault(region, {}), tuple(map(id, choosers))
    if not recomputing:
        made[key] = choice
    earlier: _Choice = made.get(key, choice)
    return earlier
