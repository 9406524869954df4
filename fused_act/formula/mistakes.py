"""Finds what is not elementwise while a formula runs, and names the call that its author wrote."""

from typing import Any, NoReturn

import torch

from fused_act.internals.pytorch import OpOverload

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


class Examiner(torch.overrides.TorchFunctionMode):
    """Sees the functions that the author calls, and is shown the ops that they come down to."""

    _current = "an in-place function"  # which is decomposed only after the formula has run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = self._current = (func.__self__ if func.__name__ == "__get__" else func).__name__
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

    def examine(self, op: OpOverload) -> None:
        if op.namespace not in ("aten", "prims"):
            raise Mistake(f"it calls the custom op {op}. Write that with torch's functions.")
        for refused, reason in (
            (torch.Tag.nondeterministic_seeded in op.tags, _RANDOMNESS),
            (torch.Tag.reduction in op.tags, _REDUCTION),
            (torch.Tag.data_dependent_output in op.tags, _NUMBER),
            (op.is_view and op.overloadpacket.__name__ not in _SAME_ELEMENTS, _INDEXING),
        ):
            if refused:
                raise Mistake(f"it calls {self._current} ({op}), {reason}")
