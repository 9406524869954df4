"""The MLP layers of ``fa.nn``."""

from typing import Any

import torch
from torch import Tensor, nn

from fused_act.linear import mlp, recomputed
from fused_act.names import Activation, resolve
from fused_act.ops.definition import Bound
from fused_act.ops.internals import has_hooks


class _Block(nn.Module):
    def __init__(self, activation: Activation, recompute: bool, inputs: int) -> None:
        super().__init__()
        bound = resolve(activation)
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

    def _run(self, x: Tensor, firsts: list[Any], last: Any) -> Tensor:
        activation = self.activation
        hooked = isinstance(activation, nn.Module) and has_hooks(activation)
        if not hooked and all(map(_is_plain_linear, (*firsts, last))):
            w_in, b_in = [layer.weight for layer in firsts], [layer.bias for layer in firsts]
            return mlp(
                x,
                w_in if len(firsts) == 2 else w_in[0],
                last.weight,
                b_in if len(firsts) == 2 else b_in[0],
                last.bias,
                activation=activation,
                recompute=self.recompute,
            )
        function = activation if isinstance(activation, nn.Module) else resolve(activation)

        def unfused(x: Tensor) -> Tensor:
            inputs = [layer(x) for layer in firsts]
            result: Tensor = last(inputs[0] if function is None else function(*inputs))
            return result

        return recomputed(unfused, x) if self.recompute else unfused(x)

    def extra_repr(self) -> str:
        shown = (
            [] if isinstance(self.activation, nn.Module) else [f"activation={self.activation!r}"]
        )
        return ", ".join(shown + ["recompute=True"] * self.recompute)


def _is_plain_linear(layer: nn.Module) -> bool:
    """Reading the weight of any other would bypass LoRA, quantisation, offloading or a hook."""
    return type(layer) is nn.Linear and "forward" not in layer.__dict__ and not has_hooks(layer)


class GatedMLP(_Block):
    """``down_proj(activation(gate_proj(x), up_proj(x)))``. It loads a Llama MLP's state_dict.

    With ``recompute``, the backward keeps only the input and repeats the first two products.
    """

    __module__ = "fused_act.nn"  # the name that pickles hold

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
        super().__init__(activation, recompute, inputs=2)
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, [self.gate_proj, self.up_proj], self.down_proj)


class MLP(_Block):
    """``fc2(activation(fc1(x)))``.

    With ``recompute``, the backward keeps only the input and repeats the first product.
    """

    __module__ = "fused_act.nn"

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
        super().__init__(activation, recompute, inputs=1)
        self.fc1 = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.fc2 = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, [self.fc1], self.fc2)
