"""``fa.nn.Experts``: the MLPs of a mixture of experts, with their weights stacked."""

import torch
from torch import Tensor, nn

from fused_act import functional
from fused_act.backends.problems import Tensors, split
from fused_act.internals import nn_modules
from fused_act.nn.mlps import check_has_no_loose_tensors, reset_children, shown_options
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import ExpertChoice, Mlp, Projection
from fused_act.ops.mlp.recipe import Fp8, FP8Recipe, recipe_of
from fused_act.ops.names import (
    DEFAULT_LAYOUT,
    Activation,
    call_module,
    resolve,
    resolve_with_layout,
)
from fused_act.ops.pointwise.signature import Layout

_GATED = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
_UNGATED = "up_proj", "down_proj", "up_proj_bias", "down_proj_bias"


class Experts(nn.Module):
    """``fa.moe`` with its parameters. It loads the state_dict of transformers' stacked experts.

    They are ``gate_up_proj`` (E, 2I, H), packed by ``layout``, and ``down_proj`` (E, H, I). If the
    activation is not gated, the first is ``up_proj`` (E, I, H). A bias has its weight's name with
    ``_bias``. With ``recompute``, only the input and the routing are saved for the backward.
    """

    __module__ = "fused_act.nn"  # the name that pickles hold
    fp8: Fp8 = False  # for pickles that have no such attribute
    _fused_act_recipe: FP8Recipe | None = None  # fa.patch's, which takes its place

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation = "swiglu",
        bias: bool = False,
        *,
        layout: Layout = DEFAULT_LAYOUT,
        recompute: bool = False,
        fp8: Fp8 = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        bound, self.layout = resolve_with_layout("Experts", activation, layout, True, stacklevel=2)
        check_has_no_loose_tensors(self, activation)
        recipe_of("Experts", fp8)
        self.num_experts, self.fp8 = num_experts, fp8
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.has_gate = bound is not None and bound._op._signature.formula.arity == 2
        width = intermediate_size * (2 if self.has_gate else 1)
        shapes = (width, hidden_size), (hidden_size, intermediate_size), (width,), (hidden_size,)
        for name, shape in zip(_GATED if self.has_gate else _UNGATED, shapes):
            parameter = None
            if bias or len(shape) == 2:
                empty = torch.empty(num_experts, *shape, device=device, dtype=dtype)
                parameter = nn.Parameter(empty)
            self.register_parameter(name, parameter)
        self.reset_parameters()
        # Only now, since an activation that is shared or trained already must keep its values.
        self.activation, self.recompute = activation, recompute

    def reset_parameters(self) -> None:
        """Gives each expert the distribution of an nn.Linear of its size. Resets the activation."""
        reset_children(self)
        fan_ins = (self.hidden_size, self.intermediate_size) * 2
        for tensor, fan_in in zip(self._tensors(), fan_ins):
            if tensor is not None:
                limit = max(fan_in, 1) ** -0.5
                nn.init.uniform_(tensor, -limit, limit)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x is (..., H). Each token's K experts and their weights are (..., K)."""
        activation = self.activation
        if isinstance(activation, nn.Module) and as_in_forward(
            not nn_modules.is_untouched(activation), activation
        ):  # a hook on the activation must still fire
            return self._expert_by_expert(activation, x, ids, weights)
        return functional.moe(
            x,
            ids,
            weights,
            *self._tensors(),
            activation=activation,
            layout=self.layout,
            recompute=self.recompute,
            fp8=self._fused_act_recipe or self.fp8,
        )

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return nn_modules.tensors(self, _GATED if self.has_gate else _UNGATED)  # type: ignore[no-any-return]

    def _expert_by_expert(
        self, activation: nn.Module, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        """Calls the activation once, on a row for each routed slot, sorted by expert."""
        w_in, w_out, b_in, b_out = self._tensors()
        routing = ExpertChoice(ids, weights, False)
        mlp = Mlp(x, Projection(w_in, b_in), None, Projection(w_out, b_out), routing)

        def activate(inputs: Tensors) -> Tensor:
            parts = split(inputs[0], self.layout) if self.has_gate else inputs
            return call_module(activation, *parts)  # type: ignore[no-any-return]

        return entry.run_unfused(mlp, resolve(activation), self.layout, self.recompute, activate)

    def extra_repr(self) -> str:
        sizes = [str(self.num_experts), str(self.hidden_size), str(self.intermediate_size)]
        bias = ["bias=True"] * (self.down_proj_bias is not None)
        layout = [f"layout={self.layout!r}"] * (self.has_gate and self.layout != "gate_up")
        return ", ".join(sizes + shown_options(self) + bias + layout)
