"""The call that replaces an elementwise subgraph and its projections, at any fusion level."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_act.backends.problems import Tensors
from fused_act.internals.nn_modules import children, is_untouched, stored_weight
from fused_act.matching.recognition import Match
from fused_act.nn import fusion
from fused_act.nn.fusion import ALONE, BOTH, is_dense_float, level_of_call
from fused_act.nn.lora_block import LoraBlock
from fused_act.ops.checks import FLOAT_DTYPES
from fused_act.ops.definition import Bound
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import Mlp
from fused_act.ops.mlp.recipe import FP8Recipe
from fused_act.patching.guards import Path, fetch


class Request(NamedTuple):
    """``fa.patch``'s options."""

    recompute: bool = False
    fp8: FP8Recipe | None = None


@dataclass(frozen=True, eq=False)
class Fusion:
    match: Match  # whose options have the layout
    fixed: Bound | None  # the same, unless the op takes tensors
    layout: str | None  # if its input is packed
    width: int | None  # of that input, if the layout holds for only one
    # The projections of its one input, the gate's first. Without any, it is given their results.
    firsts: tuple[Path, ...]
    up_comes_first: bool
    last: Path | None
    request: Request
    steps: int  # of the subgraph
    in_place: bool  # whether one of those steps is
    # The subgraph itself, for operands on which the op would differ from it.
    as_written: Callable[..., Any]
    # The types of device on which autocast changes the dtype that it gives.
    recast_on: tuple[str, ...]
    has_likes: bool  # which are other tensors that give their dtype to a cast in the subgraph
    casts_for_last: bool  # whether the value is cast to the last weight's dtype, as in T5

    @property
    def names(self) -> tuple[str, ...] | None:
        """The projections' names, if it has first ones, and all are the module's own children."""
        paths = [*self.firsts, *filter(None, [self.last])]
        is_flat = self.firsts and all(len(path) == 1 for path in paths)
        return tuple(name for (name,) in paths) if is_flat else None

    def layers(self, module: nn.Module, x: Tensor | None = None) -> list[Any]:
        """As ``nn.fusion`` takes them. If T5's cast does anything to x, the last one has it."""
        layers: list[Any] = [path and fetch(module, path) for path in (*self.firsts, self.last)]
        if not self.casts_for_last:
            return layers
        # Only plain layers are known to give x's dtype, or autocast's.
        level, operands, _, terms = fusion.fusion_level(layers, x)
        if level == BOTH and terms is None:
            like = operands.gate.weight if x is None else x
            if is_dense_float(like) and last_cast_is_idle(layers[-1], like):
                return layers
        return [*layers[:-1], functools.partial(_call_in_own_dtype, layers[-1])]

    def function(self) -> Callable[[nn.Module, Tensors, Tensors, Tensors], Tensor]:
        """The function takes the module, and the subgraph's inputs, tensors and likes."""
        names = self.names if self.last and not self.casts_for_last else None
        layout, has_last = self.layout or "gate_up", self.last is not None
        recompute, recipe = self.request
        is_tested = self.layout or self.has_likes or (self.recast_on and not has_last)

        def fused(module: nn.Module, inputs: Tensors, tensors: Tensors, likes: Tensors) -> Tensor:
            x, bound = inputs[0], self.fixed or self.match.bind(tensors)
            layers = children(module, names) if names else self.layers(module, x)
            level, found, layers, terms = level_of_call(layers, x, module, self)
            if level != ALONE and (is_tested or tensors):
                level = level if self._gemm_takes(found, tensors, likes, level) else ALONE
            if level != ALONE:
                found.recipe = recipe
            if level != ALONE and terms is None:
                y: Tensor | None = entry.run(
                    found, bound, layout, recompute and level == BOTH, _accepts
                )
                if y is not None:
                    return y if level == BOTH or not has_last else layers[-1](y)

            # A last LoRA layer that does not cast its input shows if autocast has widened that.
            last = terms[-1] if terms else None
            keeps_dtype = last is not None and last.dtype is None

            def op_takes(inputs: Tensors) -> bool:  # A checkpoint keeps it, so it holds no term.
                shows = keeps_dtype and inputs[0].dtype != torch.float32
                if (shows or not has_last) and _autocast_is_on(inputs[0], self.recast_on):
                    return False
                return self._op_takes(inputs, tensors, likes) and not self.writes_for_a_hook(layers)

            def as_written(*inputs: Tensor) -> Any:
                return self.as_written(*inputs, *tensors, *likes)

            def activation(*inputs: Tensor) -> Any:
                return (bound if op_takes(inputs) else as_written)(*inputs)

            if terms is None:
                return fusion.layer_by_layer(inputs, layers, activation, self.up_comes_first)
            block = LoraBlock(
                layers, terms, bound, layout, op_takes, as_written, self.up_comes_first
            )
            return block.run(x, level, found, recompute and has_last)

        return fused

    def writes_for_a_hook(self, layers: Sequence[object]) -> bool:
        """A hook that keeps a projection's result sees what an in-place step writes to it."""
        return self.in_place and any(
            isinstance(x, nn.Module) and not is_untouched(x) for x in layers[:-1]
        )

    def _op_takes(self, inputs: Tensors, tensors: Tensors, likes: Tensors) -> bool:
        x = inputs[0]
        for each in (*inputs, *likes):
            if not is_dense_float(each) or (each.dtype, each.device) != (x.dtype, x.device):
                return False
        return self.fits(x, x.shape[-1], tensors) and _keep_dtype(x, tensors)

    def _gemm_takes(self, mlp: Mlp[Tensor], tensors: Tensors, likes: Tensors, level: int) -> bool:
        x, weight = mlp.x, mlp.gate.weight
        assert weight is not None
        if not is_dense_float(x) or not self.fits(x, weight.shape[0], tensors):
            return False
        if self.last is None and _autocast_is_on(x, self.recast_on):
            return False
        for like in likes:
            if like.device != x.device or not cast_is_idle(like.dtype, x, level == BOTH):
                return False
        # Under autocast, the last projection hides the dtype to which tensors promote the value.
        return _keep_dtype(x, tensors) or (level == BOTH and _autocast_is_on(x, ("cpu", "cuda")))

    def fits(self, x: Tensor, width: int, tensors: Tensors) -> bool:
        """Whether the layout and the tensors suit an input of that width."""
        if self.layout and (width % 2 or (self.width is not None and width != self.width)):
            return False
        shapes = (), (1,), (width // 2 if self.layout else width,)
        return len(tensors) == 0 or all(
            t.dtype in FLOAT_DTYPES and t.device == x.device and tuple(t.shape) in shapes
            for t in tensors
        )


def cast_is_idle(dtype: torch.dtype, x: Tensor, is_projected: bool) -> bool:
    """Whether a cast to that dtype does nothing to an activation of x's plain projections.

    If its result ``is_projected`` by a plain layer too, autocast undoes a cast to float32.
    """
    kind = "cuda" if x.is_cuda else x.device.type  # which makes a new string each time
    if kind == "meta" or not torch.is_autocast_enabled(kind) or x.dtype == torch.float64:
        return dtype == x.dtype
    return dtype == torch.get_autocast_dtype(kind) or (is_projected and dtype == torch.float32)


def last_cast_is_idle(last: nn.Module, x: Tensor) -> bool:
    """For T5's cast of the activation to the dtype of the last projection's weight."""
    weight = stored_weight(last)
    return weight is not None and cast_is_idle(weight.dtype, x, True)


def _call_in_own_dtype(layer: nn.Linear, value: Tensor) -> Any:
    return layer(value.to(layer.weight.dtype))


def _accepts(mlp: Mlp[Tensor]) -> bool:
    return is_dense_float(mlp.x) and fusion.has_regular_weights(mlp)


def _autocast_is_on(x: Tensor, device_types: Sequence[str]) -> bool:
    return (
        bool(device_types)
        and x.device.type in device_types
        and torch.is_autocast_enabled(x.device.type)
    )


def _keep_dtype(x: Tensor, tensors: Tensors) -> bool:
    """A wider vector promotes PyTorch's result, but not an op's."""
    return all(not t.ndim or torch.promote_types(x.dtype, t.dtype) == x.dtype for t in tensors)
