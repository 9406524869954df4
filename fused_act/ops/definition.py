"""``fa.define``, the one way in which an op comes to exist."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
from torch.compiler import is_dynamo_compiling

from fused_act.backends import registry
from fused_act.backends.problems import LAYOUTS
from fused_act.backends.select import scope
from fused_act.formula.variants import read_formula
from fused_act.ops.layer import OpLayer
from fused_act.ops.pointwise.registration import PointwiseForward
from fused_act.ops.pointwise.signature import SHARED_TENSORS, Layout, Signature
from fused_act.ops.snapshot import Snapshot, differ, snapshot_of

_Function = Callable[..., torch.Tensor]
_Backward = Callable[..., torch.Tensor | Sequence[torch.Tensor | None]]
_defined: dict[tuple[str, str], "Op"] = {}
_snapshots: dict[tuple[str, str], Snapshot] = {}


class Op:
    """A fused activation: ``op(x, [up,] *, <its parameters>, [layout,] precision, backend)``."""

    __name__: str

    def __init__(self, signature: Signature) -> None:
        self._registration = PointwiseForward(signature)
        self._adopt(signature)

    def _adopt(self, signature: Signature) -> None:
        self._signature = signature
        self._overload: _Function = self._registration.overloads[0]
        native = registry.load().module
        self._plain = native and native.plain_function(self._registration.overloads[0].name())
        self.__name__ = signature.formula.name
        self.__signature__ = signature.python()
        # help() shows no signature for a callable object, so the docstring starts with it.
        summary = inspect.getdoc(signature.formula.function) or ""
        self.__doc__ = f"{self.__name__}{self.__signature__}\n\n{summary}"
        # A call without options needs no check, unless one is required.
        self._always_check = any(p.required for p in signature.formula.parameters)
        self._takes_up = signature.formula.arity == 2

    def __call__(
        self, /, x: torch.Tensor, up: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        if up is not None and not self._takes_up:
            raise TypeError(f"{self.__name__} takes one tensor. Pass its options by keyword.")
        # The dispatcher would turn a tensor into a float unnoticed, and lose its gradient.
        if options or self._always_check:
            self._signature.check_options(options)
        # Read here too, so that Dynamo sees an fa.backend block inside a compiled function.
        if scope.backend is not None and options.get("backend") is None:
            options["backend"] = scope.backend
        if not (options or is_dynamo_compiling()) and self._plain:
            value: torch.Tensor | None = self._plain(x, up)
            if value is not None:
                return value
        return self._overload(x, **options) if up is None else self._overload(x, up, **options)

    def bind(self, /, **options: Any) -> "Bound":
        """Returns this op with some of its options set, to call or to pass as ``activation=``."""
        return Bound(self, options)

    def module(self, /, **parameters: Any) -> torch.nn.Module:
        """Returns a layer that calls this op with these parameters and options.

        A tensor becomes a learnable ``nn.Parameter`` of the layer, unless it is an ``nn.Buffer``.
        """
        return OpLayer(self, parameters)

    def __repr__(self) -> str:
        return f"<op {self._signature.namespace}.{self.__name__}>"

    def __reduce__(self) -> tuple[object, ...]:
        return find_op, (self._signature.namespace, self.__name__)


class Bound:
    """An op with some of its options. Pickles refer to it, so it keeps its name and place."""

    def __init__(self, op: Op, options: dict[str, Any]) -> None:
        op._signature.check_options(options)
        for name in SHARED_TENSORS:
            if name in options:
                raise TypeError(f"{op.__name__}: {name} cannot be bound. Pass it with the input.")
        self._op, self._options = op, options

    def __call__(
        self, /, x: torch.Tensor, up: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        return self._op(x, up, **{**self._options, **options})

    def bind(self, /, **options: Any) -> "Bound":
        return Bound(self._op, {**self._options, **options})

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{self._op.__name__}.bind({options})"

    def __reduce__(self) -> tuple[object, ...]:
        return Bound, (self._op, self._options)


def find_op(namespace: str, name: str) -> Op:
    """Pickles refer to this function, so it keeps its name and place."""
    if (namespace, name) not in _defined:
        raise LookupError(f"{namespace}.{name} is not defined. Import the module that defines it.")
    return _defined[namespace, name]


@overload
def define(
    fn: _Function,
    *,
    name: str | None = ...,
    backward: _Backward | None = ...,
    saves: Literal["input", "output"] = ...,
    gated: bool | None = ...,
    layout: Layout = ...,
) -> Op: ...


@overload
def define(
    *,
    name: str | None = ...,
    backward: _Backward | None = ...,
    saves: Literal["input", "output"] = ...,
    gated: bool | None = ...,
    layout: Layout = ...,
) -> Callable[[_Function], Op]: ...


def define(
    fn: _Function | None = None,
    *,
    name: str | None = None,
    backward: _Backward | None = None,
    saves: Literal["input", "output"] = "input",
    gated: bool | None = None,
    layout: Layout = "gate_up",
) -> Op | Callable[[_Function], Op]:
    """Makes a fused op, ``torch.ops.fused_act_user.<name>``, of an elementwise PyTorch function.

    Args:
        fn: Takes ``x`` or ``(gate, up)``, then keyword-only floats, bools, strings and learnable
            tensors. It is traced at the op's first call.
        name: The op's name; by default the function's.
        backward: ``backward(grad, *inputs, **parameters)`` returns each input's gradient, and
            optionally each tensor parameter's before it is summed. Autograd derives the rest.
        saves: With ``"output"``, the op saves its output, and ``backward`` gets that for the input.
        gated: Whether one packed tensor may stand for both inputs. By default, if there are two.
        layout: The default layout of packed input.
    """
    if fn is None:
        return functools.partial(
            define, name=name, backward=backward, saves=saves, gated=gated, layout=layout
        )
    formula = read_formula(
        fn, getattr(fn, "__name__", "") if name is None else name, backward, saves
    )
    if gated and formula.arity != 2:
        raise ValueError(f"{formula.name}: a gated formula takes two tensors, (gate, up).")
    if layout not in LAYOUTS:
        raise ValueError(f"{formula.name}: layout must be one of {LAYOUTS}, not {layout!r}.")
    signature = Signature(formula, layout if formula.arity == 2 and gated is not False else None)
    schemas = signature.schemas()  # raises on a bad default before an earlier definition is lost

    key = signature.namespace, formula.name
    if key not in _defined and hasattr(getattr(torch.ops, key[0]), formula.name):
        raise ValueError(f"torch.ops.{'.'.join(key)} is taken. Give this op another name.")
    if not formula.built_in:
        snapshot = snapshot_of(schemas, saves, fn, backward)
        if differ(_snapshots.get(key, {}), snapshot):
            warnings.warn(
                f"{formula.name} is already defined with another formula. This one replaces it, "
                "also in the layers and models that use it. To keep both, pass another name=.",
                stacklevel=2,
            )
        _snapshots[key] = snapshot
    if key in _defined:
        _defined[key]._registration.redefine(signature)
        _defined[key]._adopt(signature)
    else:
        _defined[key] = Op(signature)
    return _defined[key]
