"""The call that replaces an elementwise subgraph and its projections, at any fusion level."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.backends.problems import Tensors
from fused_act.internals.nn_modules import children, is_untouched
from fused_act.matching.recognition import Match, tensor_keywords
from fused_act.nn.fusion import (
    ALONE,
    BOTH,
    Choice,
    fusion_level,
    has_regular_weights,
    is_dense_float,
    layer_by_layer,
    level_of_call,
)
from fused_act.nn.lora_block import LoraBlock
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.checks import FLOAT_DTYPES
from fused_act.ops.definition import Bound
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import Mlp
from fused_act.patching import casts
from fused_act.patching.guards import Path, fetch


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
    steps: int  # of the subgraph
    in_place: bool  # whether one of those steps is
    # The subgraph itself, for operands on which the op would differ from it.
    as_written: Callable[..., Any]
    # The types of device on which autocast changes the dtype that it gives.
    recast_on: tuple[str, ...]
    likes: int  # how many other tensors give their dtype to a cast in the subgraph
    casts_for_last: bool  # whether the value is cast to the last weight's dtype, as in T5

    @property
    def built_in(self) -> bool:
        return self.match.op._signature.formula.built_in

    @property
    def is_learnable(self) -> bool:
        return bool(self.match.op._signature.learnable)

    def layers(self, module: nn.Module) -> list[Any]:
        return [path and fetch(module, path) for path in (*self.firsts, self.last)]

    @property
    def options(self) -> dict[str, Any]:
        return self.match.options | ({"layout": self.layout} if self.layout else {})

    @property
    def names(self) -> tuple[str, ...] | None:
        """The projections' names, if it has first ones, and all are the module's own children."""
        paths = [*self.firsts, *filter(None, [self.last])]
        is_flat = self.firsts and all(len(path) == 1 for path in paths)
        return tuple(name for (name,) in paths) if is_flat else None

    @property
    def is_restricted(self) -> bool:
        """Whether ``accepts`` tests more than the op's own checks do. Most fusions are not."""
        return self.width is not None or bool(self.recast_on and not self.last)

    def accepts(self, operands: Mlp[Any]) -> bool:
        x, weight = operands.x, operands.gate.weight
        assert weight is not None
        return (
            is_dense_float(x)
            and has_regular_weights(operands)
            and self.fits(x, weight.shape[0], ())
        )

    def function(self, arity: int) -> Any:
        """The function takes the module, that many inputs, and the subgraph's tensors and likes."""
        if self.casts_for_last:
            return self._with_cast_for_last(arity)
        op, options, layout = self.match.op, self.options, self.layout or "gate_up"
        fixed = None if self.is_learnable else Bound(op, options)
        names = self.names if self.last else None
        restricted = not fixed or self.layout or self.likes or (not self.last and self.recast_on)

        def fused(module: nn.Module, *operands: Tensor) -> Any:
            x, tensors = operands[0], operands[arity:]
            bound = fixed or Bound(op, {**options, **tensor_keywords(self._split(tensors)[0])})
            layers = children(module, names) if names else self.layers(module)
            level, found, layers, terms = level_of_call(layers, x, module, self)
            if terms is not None:
                return self._with_lora(x, (level, found, layers, terms), bound, tensors)
            if level != ALONE and (not restricted or self._gemm_takes(found, tensors, level)):
                recompute = self.recompute and level == BOTH
                if (value := entry.run(found, bound, layout, recompute, self.accepts)) is not None:
                    return value if level == BOTH or not self.last else layers[-1](value)

            def activation(*inputs: Any) -> Any:
                if self._op_takes(inputs, tensors) and not self.writes_for_a_hook(layers):
                    return bound(*inputs)
                return self.as_written(*inputs, *tensors)

            return layer_by_layer(operands[:arity], layers, activation, self.up_comes_first)

        return fused

    def _with_cast_for_last(self, arity: int) -> Any:
        """Unless the cast does nothing, the last layer is called as it is."""
        with_last = replace(self, casts_for_last=False).function(arity)
        without_last = replace(self, casts_for_last=False, last=None).function(arity)

        def fused(module: nn.Module, x: Tensor, *others: Tensor) -> Any:
            layers = self.layers(module)
            if as_in_forward(self.drops_cast(layers, x), module, self):
                return with_last(module, x, *others)
            value = without_last(module, x, *others)
            return layers[-1](value.to(layers[-1].weight.dtype))

        return fused

    def drops_cast(self, layers: Sequence[Any], x: Any) -> bool:
        """Only plain layers are known to give x's dtype, or autocast's."""
        if not is_dense_float(x):
            return False
        level, _, _, terms = fusion_level(layers, x)
        return level == BOTH and terms is None and casts.last_cast_is_idle(layers[-1], x)

    def _split(self, others: Tensors) -> tuple[Tensors, Tensors]:
        """The activation's tensors, and its likes."""
        count = len(others) - self.likes
        return others[:count], others[count:]

    def _with_lora(self, x: Tensor, choice: Choice, bound: Bound, tensors: Tensors) -> Tensor:
        level, operands, bases, terms = choice
        assert terms is not None
        if level != ALONE and not self._gemm_takes(operands, tensors, level):
            level = ALONE

        def op_takes(inputs: Sequence[Tensor]) -> bool:
            # A last layer that does not cast its input shows whether autocast has widened that.
            shows, first = terms[-1] is not None and terms[-1].dtype is None, inputs[0]
            if shows and first.dtype != torch.float32 and _autocast_is_on(first, self.recast_on):
                return False
            return self._op_takes(inputs, tensors) and not self.writes_for_a_hook(bases)

        def as_written(*inputs: Tensor) -> Any:
            return self.as_written(*inputs, *tensors)

        layout = self.layout or "gate_up"
        block = LoraBlock(bases, terms, bound, layout, op_takes, as_written, self.up_comes_first)
        return block.run(x, level, operands, self.recompute and self.last is not None)

    def writes_for_a_hook(self, layers: Sequence[Any]) -> bool:
        """A hook that keeps a projection's result sees what an in-place step writes to it."""
        return self.in_place and any(
            isinstance(x, nn.Module) and not is_untouched(x) for x in layers[:-1]
        )

    def _op_takes(self, inputs: Sequence[Any], others: Tensors) -> bool:
        x, (tensors, likes) = inputs[0], self._split(others)
        for each in (*inputs, *likes):
            if not is_dense_float(each) or (each.dtype, each.device) != (x.dtype, x.device):
                return False
        return self.fits(x, x.shape[-1], tensors) and _keep_dtype(x, tensors)

    def _gemm_takes(self, operands: Mlp[Any], others: Tensors, level: int) -> bool:
        x, (tensors, likes) = operands.x, self._split(others)
        assert operands.gate.weight is not None
        if not is_dense_float(x) or not self.fits(x, operands.gate.weight.shape[0], tensors):
            return False
        for like in likes:
            if like.device != x.device or not casts.is_idle(like.dtype, x, level == BOTH):
                return False
        # Under autocast, the last projection hides the dtype to which tensors promote the value.
        return _keep_dtype(x, tensors) or (level == BOTH and _autocast_is_on(x, ("cpu", "cuda")))

    def fits(self, x: Tensor, width: int, tensors: Tensors) -> bool:
        if self.layout and (width % 2 or (self.width is not None and width != self.width)):
            return False
        if self.last is None and _autocast_is_on(x, self.recast_on):
            return False
        shapes = (), (1,), (width // 2 if self.layout else width,)
        return all(
            t.dtype in FLOAT_DTYPES and t.device == x.device and tuple(t.shape) in shapes
            for t in tensors
        )


def _autocast_is_on(x: Tensor, device_types: Sequence[str]) -> bool:
    return x.device.type in device_types and torch.is_autocast_enabled(x.device.type)


def _keep_dtype(x: Tensor, tensors: Tensors) -> bool:
    """A wider vector promotes PyTorch's result, but not an op's."""
    return all(not t.ndim or torch.promote_types(x.dtype, t.dtype) == x.dtype for t in tensors)
