"""The functions that fuse any activation with its neighbours: GEMMs, or rounding to FP8."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends.problems import pack, split
from fused_act.internals import nn_modules
from fused_act.ops.checkpoints import as_in_forward
from fused_act.ops.checks import check_is_tensor, given, is_wrapper
from fused_act.ops.experts.expert_call import ExpertOperands
from fused_act.ops.experts.expert_ops import GROUPED_MLP, MOE, ExpertsForward
from fused_act.ops.gemm.dispatch import run_fused, run_unfused
from fused_act.ops.gemm.operands import MlpOperands
from fused_act.ops.lora.entry import run_with_weights
from fused_act.ops.lora.lora_call import Adapter, LoRA
from fused_act.ops.names import DEFAULT_LAYOUT, Activation, keywords, resolve_with_layout
from fused_act.ops.pointwise.signature import Layout
from fused_act.ops.quantize import ACT_QUANT, QuantizeOperands

_Weight = Tensor | Sequence[Tensor]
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
) -> Tensor:
    """``activation(F.linear(x, weight, bias))``, with the activation inside the GEMM's kernel.

    Args:
        weight: Has nn.Linear's shape. For a gated activation it is packed, or a (gate, up) pair.
        bias: Likewise.
        activation: An op, ``op.bind(...)``, a layer of ``fa.nn``, one of torch's activations, a
            name, or None for the identity.
        layout: How a packed weight or bias divides into gate and up.
        lora: A low-rank term. For a pair of weights it is a pair too, and either may be None.
    """
    return _run("linear_act", x, weight, None, bias, None, activation, layout, False, lora, None)


def mlp(
    x: Tensor,
    w_in: _Weight,
    w_out: Tensor,
    b_in: _Bias = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
    recompute: bool = False,
    lora_in: _LoRAs = None,
    lora_out: LoRA | None = None,
) -> Tensor:
    """``F.linear(linear_act(x, w_in, b_in, ...), w_out, b_out)``, fused in the backward too.

    It saves x and the pre-activations for the backward. With ``recompute`` it saves only x, and
    the backward repeats the first GEMM. ``lora_in`` is ``linear_act``'s ``lora``, and ``lora_out``
    adds a low-rank term to the last projection.
    """
    check_is_tensor("mlp", "w_out", w_out)
    if b_out is not None:
        check_is_tensor("mlp", "b_out", b_out)
    return _run(
        "mlp", x, w_in, w_out, b_in, b_out, activation, layout, recompute, lora_in, lora_out
    )


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_in: _Weight,
    w_out: Tensor,
    b_in: _Bias = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
    recompute: bool = False,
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
    """
    check_is_tensor("moe", "expert_ids", expert_ids)
    check_is_tensor("moe", "expert_weights", expert_weights)
    weights, options = (w_in, w_out, b_in, b_out), (activation, layout, recompute)
    return _run_experts(MOE, x, expert_ids, expert_weights, *weights, *options)


def grouped_mlp(
    x: Tensor,
    offsets: Tensor,
    w_in: _Weight,
    w_out: Tensor,
    b_in: _Bias = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation,
    layout: Layout = DEFAULT_LAYOUT,
    row_scale: Tensor | None = None,
    recompute: bool = False,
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
    weights, options = (w_in, w_out, b_in, b_out), (activation, layout, recompute)
    return _run_experts(GROUPED_MLP, x, offsets, row_scale, *weights, *options)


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
    operands = QuantizeOperands(x, up, bias, row_scale, scale)
    result: tuple[Tensor, Tensor] = ACT_QUANT(operands, **options)
    return result


def _run(
    name: str,
    x: Tensor,
    w_in: _Weight,
    w_out: Tensor | None,
    b_in: _Bias,
    b_out: Tensor | None,
    activation: Activation,
    layout: str,
    recompute: bool,
    lora_in: _LoRAs,
    lora_out: LoRA | None,
) -> Tensor:
    packed = isinstance(w_in, Tensor) or isinstance(b_in, Tensor)
    bound, layout = resolve_with_layout(name, activation, layout, packed, stacklevel=3)
    check_is_tensor(name, "x", x)
    weights, biases = _weights_and_biases(name, w_in, b_in, layout)
    w_up, b_up = (weights[1], biases[1]) if len(weights) == 2 else (None, None)
    operands = MlpOperands(x, weights[0], biases[0], w_up, b_up, w_out, b_out)
    if bound is None and w_up is not None:
        raise ValueError(f"{name}: a (gate, up) pair needs a gated activation, not None.")
    watched = as_in_forward(nn_modules.linear_is_watched())
    if lora_in is not None or lora_out is not None:
        adapters = _adapters(name, lora_in, lora_out, len(weights))
        if any(each is not None for each in adapters):
            return run_with_weights(operands, adapters, bound, layout, recompute, watched)
    if watched or bound is None:
        return run_unfused(operands, bound, layout, recompute)
    result: Tensor = run_fused(operands, bound, layout, recompute)
    return result


def _adapters(name: str, first: _LoRAs, last: LoRA | None, weights: int) -> list[Adapter | None]:
    """Returns the gate's or the only first one, the up's and the last one."""
    is_pair = isinstance(first, (tuple, list)) and not isinstance(first, LoRA)
    loras: list[Any] = [*first, last] if is_pair else [first, None, last]  # type: ignore[misc]
    for lora in loras:
        if lora is None:
            continue
        if not isinstance(lora, LoRA):
            raise TypeError(f"{name}: a LoRA must be fa.LoRA(a, b), not {type(lora).__name__}.")
        check_is_tensor(name, "a LoRA's a", lora.a)
        check_is_tensor(name, "a LoRA's b", lora.b)
        if not isinstance(lora.scale, (numbers.Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(
                f"{name}: a LoRA's scale must be a number, not {type(lora.scale).__name__}. "
                "Multiply its b by a tensor instead."
            )
    if len(loras) != 3 or (first is not None and is_pair != (weights == 2)):
        raise ValueError(
            f"{name}: one first weight takes one LoRA, and a (gate, up) pair of weights takes a "
            "pair, of which either may be None."
        )
    return [each if each is None else Adapter(each.a, each.b, float(each.scale)) for each in loras]


def _run_experts(
    op: ExpertsForward,
    x: Tensor,
    routing: Tensor,
    scale: Tensor | None,
    w_in: _Weight,
    w_out: Tensor,
    b_in: _Bias,
    b_out: Tensor | None,
    activation: Activation,
    layout: str,
    recompute: bool,
) -> Tensor:
    name, packed = op.name, isinstance(w_in, Tensor) or isinstance(b_in, Tensor)
    bound, layout = resolve_with_layout(name, activation, layout, packed, stacklevel=3)
    check_is_tensor(name, "x", x)
    check_is_tensor(name, "w_out", w_out)
    if b_out is not None:
        check_is_tensor(name, "b_out", b_out)
    weights, biases = _weights_and_biases(name, w_in, b_in, layout, stacked=True)
    w_up, b_up = (weights[1], biases[1]) if len(weights) == 2 else (None, None)
    operands = ExpertOperands(x, routing, scale, weights[0], w_out, biases[0], b_out, w_up, b_up)
    options = keywords(bound, layout)
    options["activation"] = options["activation"] or "linear"
    if _hides_its_memory(weights[0]) or _hides_its_memory(w_up) or _hides_its_memory(w_out):
        return op.run_unfused(operands, options, recompute)
    result: Tensor = op(operands, **options, recompute=recompute)
    return result


def _hides_its_memory(weight: Tensor | None) -> bool:
    """A collective's pending result is a wrapper too, but turns into a plain tensor for any op."""
    return is_wrapper(weight) and type(weight).__name__ != "AsyncCollectiveTensor"


def _weights_and_biases(
    name: str, weight: _Weight, bias: _Bias, layout: str, stacked: bool = False
) -> tuple[list[Any], list[Any]]:
    """Returns one or two of each. If their forms differ, the bias is converted: it is small."""
    weights, biases = _one_or_two(name, "weight", weight), _one_or_two(name, "bias", bias)
    for tensor in weights:
        check_is_tensor(name, "a weight", tensor)
    if not (present := given(*biases)):
        return weights, [None] * len(weights)
    for tensor in present:
        check_is_tensor(name, "a bias", tensor)
    biases = [torch.zeros_like(present[0]) if b is None else b for b in biases]
    # The op reports a weight of the wrong rank.
    if len(biases) != len(weights) and weights[0].ndim == 2 + stacked:
        biases = _regrouped(name, biases, weights[0].shape[: 1 + stacked], len(weights), layout)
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
    if not isinstance(value, (tuple, list, torch.nn.ParameterList)):
        return [value]
    if len(value) != 2:
        raise ValueError(
            f"{name}: {label} must be a tensor or a (gate, up) pair, not {len(value)}."
        )
    return list(value)
