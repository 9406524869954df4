"""A dry run of a formula, which reports what is not elementwise by the call its author wrote.

It takes microseconds for each operation, where tracing takes milliseconds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from fused_act.formula.recording import LocalMode
from fused_act.formula.substitutes import Substitutes

MAX_NODES = 2000

OUTSIDE = "Do that outside the op, and pass the result as an input or a torch.Tensor parameter."
_REDUCTION = f"which reduces over elements. {OUTSIDE}"
_RANDOMNESS = f"which is random. {OUTSIDE}"
_SHAPE = "but a formula sees one element and no shapes. Pass the number as a float parameter."
_NUMBER = (
    "which needs a Python number, but inputs and float parameters are tensors here. Use torch's "
    "functions instead of `math`'s, and a str or bool parameter to choose a form."
)
_INDEXING = (
    "which indexes or rearranges elements. Use torch.where for a mask, take (gate, up) to split "
    "a tensor, and pass a tensor parameter in the shape that broadcasts."
)
_REFUSED = {
    **dict.fromkeys(("item", "tolist", "numpy", "__array__"), _NUMBER),
    **dict.fromkeys(("__float__", "__int__", "__index__"), _NUMBER),
    **dict.fromkeys(("numel", "nelement", "dim", "ndim", "ndimension", "stride"), _SHAPE),
    **dict.fromkeys(("__len__", "__iter__"), _SHAPE),
}
_SAME_ELEMENTS = ("alias", "detach", "expand", "view", "lift_fresh")


class Mistake(Exception):
    """The message completes "<the op's name>: ..."."""


class _NoShape(tuple[int, ...]):
    """A shape that may be passed on, for instance to torch.zeros, but not read."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Mistake(f"it reads a tensor's shape, {_SHAPE}")

    __getitem__ = __iter__ = __len__ = numel = _refuse


class _Calls(torch.overrides.TorchFunctionMode):
    """Sees the functions that the author calls."""

    current = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = self.current = (func.__self__ if func.__name__ == "__get__" else func).__name__
        # The graph cannot record that autograd was off, so its second derivative would be wrong.
        if not torch.is_grad_enabled():
            raise Mistake(
                "it uses torch.no_grad or an autograd.Function. Use .detach(), or backward=."
            )
        if name == "__bool__":
            raise Mistake(
                "it branches on a tensor's value in Python. Use torch.where instead of `if`, "
                "& and | instead of `and` and `or`, and torch.maximum instead of `max`."
            )
        if name in ("__getitem__", "__setitem__") and args[1] is not ...:
            raise Mistake(f"it uses [...] ({name}), {_INDEXING}")
        if name in _REFUSED:
            raise Mistake(f"it calls {name}, {_REFUSED[name]}")
        if name in ("shape", "size") and len(args) == 1 and not kwargs:
            return _NoShape()
        try:
            result = func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError, ValueError) as error:
            raise Mistake(
                f"it calls {name}, which fails on single elements ({error}). {OUTSIDE}"
            ) from error
        if isinstance(result, torch.Tensor) and result.ndim:
            raise Mistake(f"it calls {name}, on or for a tensor with dimensions. {OUTSIDE}")
        return result


class _Operations(LocalMode):
    """Sees the operations that those calls decompose into."""

    def __init__(self, calls: _Calls, decompositions: Mapping[Any, Any], limit: int) -> None:
        super().__init__()
        self._calls, self._decompositions, self._remaining = calls, decompositions, limit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prims"):
            raise Mistake(f"it calls the custom op {func}. Write that with torch's functions.")
        with self:  # inside a decomposition, ops such as `to` arrive whole
            result = func.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        name = func.__name__.partition(".")[0]
        for refused, reason in (
            (torch.Tag.nondeterministic_seeded in func.tags, _RANDOMNESS),
            (torch.Tag.reduction in func.tags, _REDUCTION),
            (torch.Tag.data_dependent_output in func.tags, _NUMBER),
            (func.is_view and name not in _SAME_ELEMENTS, _INDEXING),
        ):
            if refused:
                raise Mistake(f"it calls {self._calls.current} ({func}), {reason}")
        if func in self._decompositions:
            with self:
                result = self._decompositions[func](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        self._remaining -= name != "detach"  # autograd adds those
        if self._remaining < 0:
            raise Mistake(
                f"its graph has more than {MAX_NODES} nodes, too many for one kernel. Shorten its "
                "loops, or split it into several ops."
            )
        return func(*args, **(kwargs or {}))


def rehearse(
    function: Callable[..., Sequence[Any]],
    examples: Sequence[torch.Tensor],
    decompositions: Mapping[Any, Any],
) -> None:
    # A derivative is several times as large as its function, whose own size has been checked.
    limit = MAX_NODES * (50 if examples[0].requires_grad else 1)
    with Substitutes(), _Calls() as calls, _Operations(calls, decompositions, limit):
        results = function(*examples)
    for result in results:
        if not isinstance(result, torch.Tensor):
            raise Mistake(f"it must return a tensor, not {type(result).__name__}.")
