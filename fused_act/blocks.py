"""The MLP layers of ``fa.nn``."""

from typing import Any

import torch
from torch import Tensor, nn

from fused_act.linear import linear_act, mlp, recomputed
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
        if isinstance(activation, nn.Module) and has_hooks(activation):
            return _one_by_one(x, firsts, last, activation, self.recompute)
        return through_layers(x, firsts, last, activation, "gate_up", self.recompute)

    def extra_repr(self) -> str:
        shown = (
            [] if isinstance(self.activation, nn.Module) else [f"activation={self.activation!r}"]
        )
        return ", ".join(shown + ["recompute=True"] * self.recompute)


def is_plain_linear(layer: nn.Module) -> bool:
    """Reading the weight of any other would bypass LoRA, quantisation, offloading or a hook."""
    return type(layer) is nn.Linear and "forward" not in layer.__dict__ and not has_hooks(layer)


def through_layers(
    x: Tensor,
    firsts: list[Any],
    last: Any,
    activation: Activation,
    layout: str,
    recompute: bool,
    up_comes_first: bool = False,
) -> Tensor:
    """``last(activation(*firsts(x)))``, fused as deeply as they allow. ``last`` may be None."""
    plain = all(map(is_plain_linear, firsts)) and firsts[0].out_features == firsts[-1].out_features
    if not plain or (recompute and last is not None and not is_plain_linear(last)):
        function = activation if isinstance(activation, nn.Module) else resolve(activation)
        return _one_by_one(x, firsts, last, function, recompute, up_comes_first)
    weight, bias = [layer.weight for layer in firsts], [layer.bias for layer in firsts]
    if len(firsts) == 1:
        weight, bias = weight[0], bias[0]
    options: dict[str, Any] = {"activation": activation, "layout": layout}
    if last is not None and is_plain_linear(last):
        return mlp(x, weight, last.weight, bias, last.bias, recompute=recompute, **options)
    value = linear_act(x, weight, bias, **options)
    return value if last is None else last(value)


def project(x: Tensor, firsts: list[Any], up_comes_first: bool) -> list[Tensor]:
    """In the model's own order, which decides what its hooks see and LoRA's dropout draws."""
    order = -1 if up_comes_first else 1
    return [layer(x) for layer in firsts[::order]][::order]


def _one_by_one(
    x: Tensor,
    firsts: list[Any],
    last: Any,
    function: Any,
    recompute: bool,
    up_comes_first: bool = False,
) -> Tensor:
    def unfused(x: Tensor) -> Any:
        inputs = project(x, firsts, up_comes_first)
        value = inputs[0] if function is None else function(*inputs)
        return value if last is None else last(value)

    result: Tensor = recomputed(unfused, x) if recompute and last is not None else unfused(x)
    return result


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
