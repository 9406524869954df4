"""One call for a stretch and its projections. It picks its depth as it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.backends.problems import Tensors
from fused_act.functional import is_wrapper
from fused_act.integrations.dtensor.rules import any_dtensor
from fused_act.internals.pytorch import is_untouched
from fused_act.matching.recognition import Match, tensor_keywords
from fused_act.nn.fusion import ALONE, BOTH, depth_of, eager_mlp, one_by_one, with_products
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.definition import Bound
from fused_act.ops.pointwise.calls import FLOAT_DTYPES
from fused_act.patching.guards import Path, fetch

# What ``eager_mlp`` takes after the module and its input.
Shortcut = tuple[tuple[str, ...], Bound, str, bool]


@dataclass(frozen=True, eq=False)
class Fusion:
    match: Match
    layout: str | None  # if its input is packed
    width: int | None  # of that input, if the layout holds for only one
    # The projections of its one input, the gate's first. Without any, it is given their results.
    firsts: tuple[Path, ...]
    up_comes_first: bool
    last: Path | None
    recompute: bool
    steps: int  # of the stretch
    in_place: bool  # is one of those steps
    # The stretch itself, for operands on which the op would differ from it.
    as_written: Callable[..., Any]
    # The types of device on which autocast changes the dtype that it gives.
    recast_on: tuple[str, ...]

    @property
    def built_in(self) -> bool:
        return self.match.op._signature.formula.built_in

    def layers(self, module: nn.Module) -> tuple[list[Any], Any]:
        return [fetch(module, path) for path in self.firsts], self.last and fetch(module, self.last)

    @property
    def options(self) -> dict[str, Any]:
        return self.match.options | ({"layout": self.layout} if self.layout else {})

    def shortcut(self) -> Shortcut | None:
        """None unless it is an MLP of the module's own children."""
        op, paths = self.match.op, [*self.firsts, self.last or ()]
        if op._signature.learnable or not self.firsts or any(len(path) != 1 for path in paths):
            return None
        names, bound = tuple(name for (name,) in paths), Bound(op, self.options)
        return names, bound, self.layout or "gate_up", self.recompute

    def function(self, arity: int) -> Any:
        """Of the module, that many inputs, and the tensor parameters."""
        op, options, layout = self.match.op, self.options, self.layout or "gate_up"
        fixed, shortcut = None if op._signature.learnable else Bound(op, options), self.shortcut()

        def fused(module: nn.Module, *operands: Tensor) -> Tensor:
            x, tensors = operands[0], operands[arity:]
            if shortcut and (value := eager_mlp(module, x, *shortcut)) is not None:
                return value

            def bound() -> Bound:
                return fixed or Bound(op, {**options, **tensor_keywords(tensors)})

            def activation(*inputs: Any) -> Any:
                if self._op_takes(inputs, tensors) and not self.writes_for_a_hook(firsts):
                    return bound()(*inputs)
                return self.as_written(*inputs, *tensors)

            firsts, last = self.layers(module)
            depth = as_in_forward(depth_of(firsts, last), module, self)
            if depth != ALONE and self._products_take(x, firsts[0].weight, tensors, depth):
                return with_products(x, firsts, last, depth, bound(), layout, self.recompute)
            return one_by_one(operands[:arity], firsts, last, activation, self.up_comes_first)

        return fused

    def writes_for_a_hook(self, firsts: list[Any]) -> bool:
        """A hook that keeps a projection's result sees what an in-place step writes to it."""
        return self.in_place and any(
            isinstance(x, nn.Module) and not is_untouched(x) for x in firsts
        )

    def _op_takes(self, inputs: Sequence[Any], tensors: Tensors) -> bool:
        x = inputs[0]
        for each in inputs:
            if not is_dense_float(each) or (each.dtype, each.device) != (x.dtype, x.device):
                return False
        return self._fits(x, x.shape[-1], tensors) and _keep_dtype(x, tensors)

    def _products_take(self, x: Any, weight: Tensor, tensors: Tensors, depth: int) -> bool:
        if not is_dense_float(x) or not self._fits(x, weight.shape[0], tensors):
            return False
        # Under autocast, the last projection hides the dtype to which tensors promote the value.
        return _keep_dtype(x, tensors) or (depth == BOTH and _autocast_is_on(x, ("cpu", "cuda")))

    def _fits(self, x: Tensor, width: int, tensors: Tensors) -> bool:
        if self.layout and (width % 2 or (self.width is not None and width != self.width)):
            return False
        if self.last is None and _autocast_is_on(x, self.recast_on):
            return False
        shapes = (), (1,), (width // 2 if self.layout else width,)
        return all(
            t.dtype in FLOAT_DTYPES and t.device == x.device and tuple(t.shape) in shapes
            for t in tensors
        )


def is_dense_float(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in FLOAT_DTYPES
        and x.layout == torch.strided
        and not x.is_nested
        and x.ndim > 0
        and (not is_wrapper(x) or any_dtensor([x]))
    )


def _autocast_is_on(x: Tensor, device_types: Sequence[str]) -> bool:
    return x.device.type in device_types and torch.is_autocast_enabled(x.device.type)


def _keep_dtype(x: Tensor, tensors: Tensors) -> bool:
    """A wider vector promotes PyTorch's result, but not an op's."""
    return all(not t.ndim or torch.promote_types(x.dtype, t.dtype) == x.dtype for t in tensors)
