"""The functions that fuse any activation with its neighbours: GEMMs, or rounding to FP8."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends.problems import pack, split
from fused_act.internals import nn_modules
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.checks import check_is_tensor, given
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import Adapter, BlockScale, ExpertChoice, LoRA, Mlp, Projection
from fused_act.ops.mlp.quantized_weight import QuantizedWeight, normalized
from fused_act.ops.mlp.recipe import Fp8, recipe_of
from fused_act.ops.names import DEFAULT_LAYOUT, Activation, keywords, resolve_with_layout
from fused_act.ops.pointwise.signature import Layout
from fused_act.ops.quantize import ACT_QUANT

_OneWeight = Tensor | QuantizedWeight
_Weight = _OneWeight | Sequence[_OneWeight]
_Bias = Tensor | Sequence[Tensor | None] | None
_LoRAs = LoRA | Sequence[LoRA | None] | None


def linear_act(
    x: Tensor,
    weight: _Weight,
    bias: _Bias = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
    lora: _LoRAs = None,
    fp8: Fp8 = False,
) -> Tensor:
    """``activation(F.linear(x, weight, bias))``, with the activation inside the GEMM's kernel.

    Args:
        weight: Has nn.Linear's shape. For a gated activation it is packed, or a (gate, up) pair.
            Here and in the other functions, any weight may be a ``QuantizedWeight``.
        bias: Likewise.
        activation: An op, ``op.bind(...)``, a layer of ``fa.nn``, one of torch's activations, a
            name, or None for the identity.
        layout: How a packed weight or bias divides into gate and up.
        lora: A low-rank term. For a pair of weights it is a pair too, and either may be None.
        fp8: True or an ``FP8Recipe`` lets the GEMMs of ordinary weights run in FP8, where that is
            faster. The other functions take it too.
    """
    return _run("linear_act", x, (weight, bias, lora), None, None, activation, layout, False, fp8)


def mlp(
    x: Tensor,
    w_in: _Weight,
    w_out: _OneWeight,
    b_in: _Bias = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
    recompute: bool = False,
    lora_in: _LoRAs = None,
    lora_out: LoRA | None = None,
    fp8: Fp8 = False,
) -> Tensor:
    """``F.linear(linear_act(x, w_in, b_in, ...), w_out, b_out)``, fused in the backward too.

    It saves x and the pre-activations for the backward. With ``recompute`` it saves only x, the
    backward repeats the first GEMM, and both passes take a long input in tiles of tokens.
    ``lora_in`` is ``linear_act``'s ``lora``, and ``lora_out`` adds a low-rank term to the last
    projection.
    """
    first, last = (w_in, b_in, lora_in), (w_out, b_out, lora_out)
    return _run("mlp", x, first, last, None, activation, layout, recompute, fp8)


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_in: _Weight,
    w_out: _OneWeight,
    b_in: _Bias = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
    recompute: bool = False,
    lora_in: _LoRAs = None,
    lora_out: LoRA | None = None,
    fp8: Fp8 = False,
) -> Tensor:
    """``Σ_k expert_weights[t, k] · mlp_e(x[t])`` for each token t, with ``e = expert_ids[t, k]``.

    Args:
        x: (..., H).
        expert_ids: (..., K), int32 or int64. An id outside [0, E) adds nothing.
        expert_weights: (..., K), in any float dtype.
        w_in: (E, 2I, H) packed by ``layout``, a (gate, up) pair of (E, I, H), or (E, I, H) if the
            activation is not gated. Like ``w_out``, it may be a transposed view.
        w_out: (E, H, I).
        b_in: (E, 2I), a pair, or (E, I).
        b_out: (E, H).
        activation: As for ``mlp``.
        layout: How a packed weight or bias divides into gate and up.
        recompute: The backward repeats the first GEMM, so that the pre-activation is not saved.
        lora_in: As for ``mlp``, with a stack for each factor: a is (E, r, H), and b (E, 2I, r) for
            a packed weight.
        lora_out: Likewise, (E, r, I) and (E, H, r).
    """
    check_is_tensor("moe", "expert_ids", expert_ids)
    check_is_tensor("moe", "expert_weights", expert_weights)
    first, last = (w_in, b_in, lora_in), (w_out, b_out, lora_out)
    routing = ExpertChoice(expert_ids, expert_weights, False)
    return _run("moe", x, first, last, routing, activation, layout, recompute, fp8)


def grouped_mlp(
    x: Tensor,
    offsets: Tensor,
    w_in: _Weight,
    w_out: _OneWeight,
    b_in: _Bias = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
    row_scale: Tensor | None = None,
    recompute: bool = False,
    lora_in: _LoRAs = None,
    lora_out: LoRA | None = None,
    fp8: Fp8 = False,
) -> Tensor:
    """``moe`` for rows that are sorted by expert already, as after an all-to-all.

    Args:
        x: (R, H).
        offsets: (E,) on x's device: where each expert's rows end, as for ``F.grouped_mm``. Rows
            past the last offset give zeros.
        row_scale: (R,), which multiplies each row's whole result.
    """
    check_is_tensor("grouped_mlp", "offsets", offsets)
    if row_scale is not None:
        check_is_tensor("grouped_mlp", "row_scale", row_scale)
    first, last = (w_in, b_in, lora_in), (w_out, b_out, lora_out)
    routing = ExpertChoice(offsets, row_scale, True)
    return _run("grouped_mlp", x, first, last, routing, activation, layout, recompute, fp8)


def act_quant(
    x: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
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
        activation: An op, ``op.bind(...)``, a layer of ``fa.nn``, one of torch's activations, a
            name, or None for the identity.
        layout: How a packed x and its bias divide into gate and up.
        bias: Is added to a single or packed x first.
        row_scale: One value for each row, which multiplies the activation.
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
    op = ACT_QUANT.overloads[1 if "learnable" in options else 0]
    result: tuple[Tensor, Tensor] = op(x, up, bias, row_scale, scale, **options)
    return result


def _run(
    name: str,
    x: Tensor,
    first: tuple[_Weight, _Bias, _LoRAs],
    last: tuple[_OneWeight, Tensor | None, LoRA | None] | None,
    routing: ExpertChoice[Tensor] | None,
    activation: Activation,
    layout: Layout,
    recompute: bool,
    fp8: Fp8,
) -> Tensor:
    w_in, b_in, lora_in = first
    packed = isinstance(w_in, (Tensor, QuantizedWeight)) or isinstance(b_in, Tensor)
    bound, layout = resolve_with_layout(name, activation, layout, packed, stacklevel=3)
    check_is_tensor(name, "x", x)
    weights, biases = _weights_and_biases(name, w_in, b_in, layout, routing is not None)
    adapters = _first_adapters(name, lora_in, len(weights))
    mlp = Mlp(x, _projection(name, weights[0], biases[0], adapters[0]), None, None, routing)
    mlp.recipe = recipe_of(name, fp8)
    if len(weights) == 2:
        if bound is None:
            raise ValueError(f"{name}: a (gate, up) pair needs a gated activation, not None.")
        mlp.up = _projection(name, weights[1], biases[1], adapters[1])
    if last is not None:
        w_out, b_out, lora_out = last
        check_is_tensor(name, "w_out", _data_of(w_out))
        if b_out is not None:
            check_is_tensor(name, "b_out", b_out)
        mlp.down = _projection(name, w_out, b_out, _adapter(name, lora_out))
    if routing is None and not mlp.has_fp8 and as_in_forward(nn_modules.linear_is_watched()):
        return entry.run_unfused(mlp, bound, layout, recompute)
    result: Tensor = entry.run(mlp, bound, layout, recompute)
    return result


def _data_of(weight: Any) -> Any:
    return weight.data if isinstance(weight, QuantizedWeight) else weight


def _projection(
    name: str, weight: _OneWeight, bias: Tensor | None, lora: Adapter[Tensor] | None
) -> Projection[Tensor]:
    if not isinstance(weight, QuantizedWeight):
        return Projection(weight, bias, lora)
    data, scale, block = normalized(name, weight)
    return Projection(data, bias, lora, None, BlockScale(scale, block))


def _first_adapters(name: str, loras: _LoRAs, weights: int) -> Sequence[Adapter[Tensor] | None]:
    if loras is None:
        return None, None
    is_pair = isinstance(loras, (tuple, list)) and not isinstance(loras, LoRA)
    adapters = [_adapter(name, each) for each in (loras if is_pair else [loras])]
    if len(adapters) != weights or is_pair != (weights == 2):
        raise ValueError(
            f"{name}: one first weight takes one LoRA, and a (gate, up) pair of weights takes a "
            "pair, of which either may be None."
        )
    return adapters


def _adapter(name: str, lora: object) -> Adapter[Tensor] | None:
    if lora is None:
        return None
    if not isinstance(lora, LoRA):
        raise TypeError(f"{name}: a LoRA must be fa.LoRA(a, b), not {type(lora).__name__}.")
    check_is_tensor(name, "a LoRA's a", lora.a)
    check_is_tensor(name, "a LoRA's b", lora.b)
    if not isinstance(lora.scale, (numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(
            f"{name}: a LoRA's scale must be a number, not {type(lora.scale).__name__}. "
            "Multiply its b by a tensor instead."
        )
    return Adapter(lora.a, lora.b, float(lora.scale))


def _weights_and_biases(
    name: str, weight: _Weight, bias: _Bias, layout: str, stacked: bool
) -> tuple[list[Any], list[Any]]:
    """Returns one or two of each. If their forms differ, the bias is converted: it is small."""
    weights, biases = _one_or_two(name, "weight", weight), _one_or_two(name, "bias", bias)
    for tensor in weights:
        check_is_tensor(name, "a weight", _data_of(tensor))
    if not (present := given(*biases)):
        return weights, [None] * len(weights)
    for tensor in present:
        check_is_tensor(name, "a bias", tensor)
    biases = [torch.zeros_like(present[0]) if b is None else b for b in biases]
    # The op reports a weight of the wrong rank.
    if len(biases) != len(weights) and (first := _data_of(weights[0])).ndim == 2 + stacked:
        biases = _regrouped(name, biases, first.shape[: 1 + stacked], len(weights), layout)
    return weights, (biases * 2)[: len(weights)]


def _regrouped(
    name: str, biases: list[Any], rows: Sequence[int], weights: int, layout: str
) -> list[Any]:
    total = rows[-1] * weights
    if total % 2 or any(bias.shape != (*rows[:-1], total // len(biases)) for bias in biases):
        raise ValueError(
            f"{name}: a gate's and an up's {total} weight rows need as many biases, packed or in "
            f"two halves, not {[tuple(bias.shape) for bias in biases]}."
        )
    if len(biases) == 1:
        return list(split(biases[0], layout))
    return [pack(biases[0], biases[1], layout)]


def _one_or_two(name: str, label: str, value: Any) -> list[Any]:
    if not isinstance(value, (tuple, list, torch.nn.ParameterList)) or isinstance(
        value, QuantizedWeight
    ):
        return [value]
    if len(value) != 2:
        raise ValueError(
            f"{name}: {label} must be a tensor or a (gate, up) pair, not {len(value)}."
        )
    return list(value)
