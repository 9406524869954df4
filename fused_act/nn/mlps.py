"""The MLP layers of ``fa.nn``."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fused_act.internals import nn_modules
from fused_act.nn.fusion import (
    ALONE,
    BOTH,
    FIRST,
    has_regular_weights,
    layer_by_layer,
    level_of_call,
)
from fused_act.nn.lora_block import LoraBlock
from fused_act.ops.checkpoints import as_in_forward, recomputed
from fused_act.ops.checks import check_is_tensor
from fused_act.ops.definition import Bound
from fused_act.ops.layer import Layer
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import Mlp
from fused_act.ops.mlp.recipe import Fp8, FP8Recipe, recipe_of
from fused_act.ops.names import Activation, call_module, resolve


def _accepts(operands: Mlp[Tensor]) -> bool:
    check_is_tensor("mlp", "x", operands.x)
    return has_regular_weights(operands)


def check_has_no_loose_tensors(layer: nn.Module, activation: Activation) -> None:
    if isinstance(activation, Bound) and any(map(torch.is_tensor, activation._options.values())):
        raise TypeError(
            f"{type(layer).__name__} would not train, move or save the tensors of op.bind(...). "
            "Pass op.module(...) instead."
        )


def reset_children(layer: nn.Module) -> None:
    for child in layer.children():
        if reset := getattr(child, "reset_parameters", None):
            reset()


def shown_options(layer: Any) -> list[str]:
    """For ``extra_repr``. An activation that is a module has a line of its own."""
    is_child = isinstance(layer.activation, nn.Module)
    shown = [] if is_child else [f"activation={layer.activation!r}"]
    shown += ["recompute=True"] * bool(layer.recompute)
    return shown + [f"fp8={layer.fp8!r}"] * (layer.fp8 is not False)


class _MLPLayer(nn.Module):
    _projections: tuple[str, ...]
    fp8: Fp8 = False  # for pickles that have no such attribute
    _fused_act_recipe: FP8Recipe | None = None  # fa.patch's, which takes its place

    def __init__(self, activation: Activation, recompute: bool, fp8: Fp8) -> None:
        super().__init__()
        bound, inputs = resolve(activation), len(self._projections) - 1
        if (1 if bound is None else bound._op._signature.formula.arity) != inputs:
            examples = "one input, such as 'gelu'", "gate and up, such as 'swiglu' or 'geglu'"
            raise ValueError(
                f"{type(self).__name__} needs an activation of {examples[inputs - 1]}, "
                f"not {activation!r}."
            )
        check_has_no_loose_tensors(self, activation)
        recipe_of(type(self).__name__, fp8)
        self.activation, self.recompute, self.fp8 = activation, recompute, fp8

    def reset_parameters(self) -> None:
        """Resets the projections, and any tensors of the activation."""
        reset_children(self)

    def forward(self, x: Tensor) -> Tensor:
        activation, recompute = self.activation, self.recompute
        layers = nn_modules.children(self, self._projections)
        level, operands, bases, terms = level_of_call(layers, x, self)
        if level != ALONE:
            operands.recipe = self._fused_act_recipe or recipe_of("mlp", self.fp8)
        must_call = isinstance(activation, nn.Module) and as_in_forward(
            not nn_modules.is_untouched(activation), activation
        )
        if must_call:  # a hook on the activation must still fire
            level = ALONE
        elif terms is None:
            layers = bases
        elif (bound := resolve(activation)) is None:
            level = ALONE
        else:
            check_is_tensor("mlp", "x", x)
            block = LoraBlock(bases, terms, bound, "gate_up", lambda _: True, bound)
            return block.run(x, level, operands, recompute)
        if level == BOTH or (level == FIRST and not recompute):
            value = entry.run(operands, resolve(activation), "gate_up", recompute, _accepts)
            if value is not None:
                y: Tensor = value if level == BOTH else layers[-1](value)
                return y
        if isinstance(activation, nn.Module) and (
            must_call
            or isinstance(activation, Layer)
            or as_in_forward(nn_modules.modules_are_watched(), self, activation)
        ):
            function: Any = functools.partial(call_module, activation)
        else:
            function = resolve(activation)

        def unfused(x: Tensor) -> Tensor:
            return layer_by_layer([x], layers, function)

        return recomputed(unfused, x) if recompute else unfused(x)

    def extra_repr(self) -> str:
        return ", ".join(shown_options(self))


class GatedMLP(_MLPLayer):
    """``down_proj(activation(gate_proj(x), up_proj(x)))``. It loads a Llama MLP's state_dict.

    The output has ``out_features``, which is ``hidden_size`` by default. With ``recompute``, only
    the input is saved, and the backward repeats the first two matmuls.
    """

    __module__ = "fused_act.nn"  # the name that pickles hold
    _projections = "gate_proj", "up_proj", "down_proj"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation = "swiglu",
        bias: bool = False,
        *,
        out_features: int | None = None,
        recompute: bool = False,
        fp8: Fp8 = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute, fp8)
        outputs = hidden_size if out_features is None else out_features
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, outputs, bias, device, dtype)


class MLP(_MLPLayer):
    """``fc2(activation(fc1(x)))``.

    The output has ``out_features``, which is ``hidden_size`` by default. With ``recompute``, only
    the input is saved, and the backward repeats the first matmul.
    """

    __module__ = "fused_act.nn"
    _projections = "fc1", "fc2"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation = "gelu",
        bias: bool = True,
        *,
        out_features: int | None = None,
        recompute: bool = False,
        fp8: Fp8 = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute, fp8)
        outputs = hidden_size if out_features is None else out_features
        self.fc1 = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.fc2 = nn.Linear(intermediate_size, outputs, bias, device, dtype)
