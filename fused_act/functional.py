"""``fa.linear_act`` and ``fa.mlp``: an activation fused with the matrix products around it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fused_act.backends.problems import pack, split
from fused_act.integrations.onnx import plain_quantize  # noqa: F401
from fused_act.internals import pytorch
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.definition import Bound
from fused_act.ops.family import call
from fused_act.ops.gemm import (
    eager,
    gemm_ops,  # noqa: F401
    operands,
)
from fused_act.ops.names import DEFAULT_LAYOUT, Activation, keywords, resolve_with_layout
from fused_act.ops.pointwise.calls import given

_Weight = Tensor | Sequence[Tensor]
_Bias = Tensor | Sequence[Tensor | None] | None


def linear_act(
    x: Tensor,
    weight: _Weight,
    bias: _Bias = None,
    *,
    activation: Activation,
    layout: str = DEFAULT_LAYOUT,
) -> Tensor:
    """``activation(F.linear(x, weight, bias))``, with the activation inside the product's kernel.

    Args:
        weight: Has nn.Linear's shape. For a gated activation it is packed, or a (gate, up) pair.
        bias: Likewise.
        activation: An op, ``op.bind(...)``, a layer of ``fa.nn``, a name, or None for the identity.
        layout: How a packed weight or bias divides into gate and up.
    """
    bound, layout, layer = _read("linear_act", x, weight, bias, activation, layout)
    watched = as_in_forward(linear_is_watched())
    if not watched and (value := eager.run(layer, bound, layout)) is not None:
        return value
    if watched or bound is None or any(map(is_wrapper, layer)):
        return _unfused("linear_act", layer, bound, layout)
    result: Tensor = call("linear_act", *layer, **keywords(bound, layout))
    return result


def mlp(
    x: Tensor,
    w_in: _Weight,
    w_out: Tensor,
    b_in: _Bias = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation,
    layout: str = DEFAULT_LAYOUT,
    recompute: bool = False,
) -> Tensor:
    """``F.linear(linear_act(x, w_in, b_in, ...), w_out, b_out)``, fused in the backward too.

    The backward keeps x and the pre-activations. With ``recompute`` it keeps only x, and repeats
    the first product.
    """
    bound, layout, layer = _read("mlp", x, w_in, b_in, activation, layout)
    _check_is_tensor("mlp", "w_out", w_out)
    if b_out is not None:
        _check_is_tensor("mlp", "b_out", b_out)
    block = operands.Block(
        x, layer.weight, w_out, layer.bias, b_out, layer.up_weight, layer.up_bias
    )
    watched = as_in_forward(linear_is_watched())
    if not watched and (value := eager.run(block, bound, layout, recompute)) is not None:
        return value
    if watched or bound is None or any(map(is_wrapper, block)):

        def unfused(x: Tensor) -> Tensor:
            return F.linear(_unfused("mlp", layer._replace(x=x), bound, layout), w_out, b_out)

        return recomputed(unfused, x) if recompute else unfused(x)
    result: Tensor = call("mlp", *block, **keywords(bound, layout), recompute=recompute)
    return result


def act_quant(
    x: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation,
    layout: str = DEFAULT_LAYOUT,
    bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int | None = None,
    scale: Tensor | None = None,
    power_of_two: bool = False,
    column_major_scales: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns ``(q, scale)``, with ``activation(x, up) ≈ q * scale``. It has no derivative.

    Args:
        activation: An op, ``op.bind(...)``, a layer of ``fa.nn``, a name, or None for the identity.
        layout: How a packed x and its bias divide into gate and up.
        bias: Is added to a single or packed x first.
        row_scale: One value a row, which multiplies the activation.
        dtype: ``float8_e4m3fn``, ``float8_e5m2`` or ``float8_e4m3fnuz``.
        group_size: 32, 64 or 128 columns share a scale. With None, a row does.
        scale: A static scale to use instead, a tensor of one element. Larger values saturate.
        power_of_two: Rounds each scale up to a power of two.
        column_major_scales: Puts the scales of neighbouring rows side by side in memory.
    """
    if isinstance(scale, (int, float)):
        raise TypeError("act_quant: scale must be a tensor. Pass torch.tensor(scale).")
    bound, layout = resolve_with_layout("act_quant", activation, layout, up is None, stacklevel=2)
    options = keywords(bound, layout)
    options.update(dtype=dtype, group_size=group_size)
    options.update(power_of_two=power_of_two, column_major_scales=column_major_scales)
    result: tuple[Tensor, Tensor] = call("act_quant", x, up, bias, row_scale, scale, **options)
    return result


def recomputed(function: Any, x: Tensor) -> Tensor:
    """What ``recompute`` means where the ops cannot be used."""
    infers = not torch.compiler.is_dynamo_compiling() and torch.is_inference_mode_enabled()
    saves = torch.is_grad_enabled() and not infers
    result: Tensor = checkpoint(function, x, use_reentrant=False) if saves else function(x)
    return result


def linear_is_watched() -> bool:
    """Whether an override or a TorchFunctionMode would miss a call of F.linear."""
    return F.linear is not pytorch.aten_linear or pytorch.has_function_mode()


def is_wrapper(tensor: Tensor | None) -> bool:
    """A quantised or sharded tensor, which knows F.linear but not our ops."""
    kind = type(tensor)
    if tensor is None or kind is Tensor or kind is torch.nn.Parameter:
        return False
    # Fake tensors are subclasses too, but leave functions alone, as a Parameter does.
    intercepts = kind.__torch_function__ is not torch.nn.Parameter.__torch_function__  # type: ignore[union-attr]
    return intercepts or hasattr(kind, "__tensor_flatten__")


def _unfused(name: str, layer: operands.Layer, bound: Bound | None, layout: str) -> Tensor:
    if bound is None:
        if layer.up_weight is not None:
            raise ValueError(f"{name}: a (gate, up) pair needs a gated activation, not None.")
        return F.linear(layer.x, layer.weight, layer.bias)
    packed: dict[str, Any] = {"layout": layout} if bound._op._signature.default_layout else {}
    pairs = zip(layer.weights, (layer.bias, layer.up_bias))
    return bound(*[F.linear(layer.x, weight, bias) for weight, bias in pairs], **packed)


def _read(
    name: str, x: Tensor, weight: _Weight, bias: _Bias, activation: Activation, layout: str
) -> tuple[Bound | None, str, operands.Layer]:
    packed = isinstance(weight, Tensor) or isinstance(bias, Tensor)
    bound, layout = resolve_with_layout(name, activation, layout, packed, stacklevel=3)
    return bound, layout, _layer(name, x, weight, bias, layout)


def _layer(name: str, x: Tensor, weight: _Weight, bias: _Bias, layout: str) -> operands.Layer:
    """With the bias in the weight's form. It is the bias that is converted: it is small."""
    weights, biases = _one_or_two(name, "weight", weight), _one_or_two(name, "bias", bias)
    _check_is_tensor(name, "x", x)
    for tensor in weights:
        _check_is_tensor(name, "a weight", tensor)
    present = given(*biases)
    if not present:
        biases = [None] * len(weights)
    else:
        for tensor in present:
            _check_is_tensor(name, "a bias", tensor)
        biases = [torch.zeros_like(present[0]) if b is None else b for b in biases]
    if len(biases) != len(weights):
        biases = _regrouped(name, biases, weights[0].shape[0] * len(weights), layout)
    return operands.Layer(x, *[tensor for pair in zip(weights, biases) for tensor in pair])


def _regrouped(name: str, biases: list[Any], total: int, layout: str) -> list[Any]:
    if total % 2 or any(bias.shape != (total // len(biases),) for bias in biases):
        raise ValueError(
            f"{name}: a gate's and an up's {total} weight rows need as many biases, packed or in "
            f"two halves, not {[tuple(bias.shape) for bias in biases]}."
        )
    if len(biases) == 1:
        return list(split(biases[0], layout))
    return [pack(biases[0], biases[1], layout)]


def _one_or_two(name: str, label: str, value: Any) -> list[Any]:
    if not isinstance(value, (tuple, list, torch.nn.ParameterList)):
        return [value]
    if len(value) != 2:
        raise ValueError(
            f"{name}: {label} must be a tensor or a (gate, up) pair, not {len(value)}."
        )
    return list(value)


def _check_is_tensor(name: str, label: str, value: Any) -> None:
    if not isinstance(value, (Tensor, torch.fx.Proxy)):
        fix = " Pass its .weight." if isinstance(value, torch.nn.Module) else ""
        raise TypeError(f"{name}: {label} must be a tensor, not {type(value).__name__}.{fix}")
