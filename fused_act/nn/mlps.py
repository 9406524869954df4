"""The MLP layers of ``fa.nn``."""

import torch
from torch import Tensor, nn

from fused_act.functional import recomputed
from fused_act.internals.pytorch import is_untouched
from fused_act.nn.fusion import ALONE, BOTH, FIRST, depth_of, eager_mlp, one_by_one, with_products
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.definition import Bound
from fused_act.ops.names import Activation, resolve


class _Block(nn.Module):
    _projections: tuple[str, ...]

    def __init__(self, activation: Activation, recompute: bool) -> None:
        super().__init__()
        bound, inputs = resolve(activation), len(self._projections) - 1
        if (1 if bound is None else bound._op._signature.formula.arity) != inputs:
            examples = "one input, such as 'gelu'", "gate and up, such as 'swiglu' or 'geglu'"
            raise ValueError(
                f"{type(self).__name__} needs an activation of {examples[inputs - 1]}, "
                f"not {activation!r}."
            )
        if isinstance(activation, Bound) and any(
            map(torch.is_tensor, activation._options.values())
        ):
            raise TypeError(
                f"{type(self).__name__} would not train, move or save the tensors of op.bind(...). "
                "Pass op.module(...) instead."
            )
        self.activation, self.recompute = activation, recompute

    def forward(self, x: Tensor) -> Tensor:
        activation, recompute, names = self.activation, self.recompute, self._projections
        is_layer = isinstance(activation, nn.Module)
        bound = None if is_layer else resolve(activation)
        if bound and (value := eager_mlp(self, x, names, bound, "gate_up", recompute)) is not None:
            return value
        *firsts, last = [getattr(self, name) for name in names]
        depth = ALONE if is_layer and not is_untouched(activation) else depth_of(firsts, last)
        depth = as_in_forward(depth, self)
        if depth == BOTH or (depth == FIRST and not recompute):
            return with_products(x, firsts, last, depth, resolve(activation), "gate_up", recompute)

        def unfused(x: Tensor) -> Tensor:
            return one_by_one([x], firsts, last, activation if is_layer else bound)

        return recomputed(unfused, x) if recompute else unfused(x)

    def extra_repr(self) -> str:
        shown = (
            [] if isinstance(self.activation, nn.Module) else [f"activation={self.activation!r}"]
        )
        return ", ".join(shown + ["recompute=True"] * self.recompute)


class GatedMLP(_Block):
    """``down_proj(activation(gate_proj(x), up_proj(x)))``. It loads a Llama MLP's state_dict.

    With ``recompute``, the backward keeps only the input and repeats the first two products.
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
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute)
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)


class MLP(_Block):
    """``fc2(activation(fc1(x)))``.

    With ``recompute``, the backward keeps only the input and repeats the first product.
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
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute)
        self.fc1 = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.fc2 = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
