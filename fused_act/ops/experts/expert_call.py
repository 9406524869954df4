"""The named operands of the experts' ops, their checks, and the shapes of their outputs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_act.backends.problems import PointwiseProblem
from fused_act.formula.variants import Math
from fused_act.ops.checks import check_float, check_strided, given, on_two_devices
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.gemm.operands import check_alike, check_shape, named, value_width
from fused_act.ops.pointwise.calls import parameter_roles

# What may have a gradient, in the order of ``output_mask``. The activation's tensors follow.
DIFFERENTIABLE = ("x", "scale", "w_in", "w_out", "b_in", "b_out", "w_up", "b_up")
BEFORE_ACTIVATION = ("x", "w_in", "w_up")  # whose gradients the second half of a backward gives
WEIGHTS = ("w_in", "w_up", "w_out")


class ExpertOperands(NamedTuple):
    x: Tensor  # (..., H), or (R, H) if it is sorted by expert
    routing: Tensor  # the ids (..., K), or the offsets (E,)
    scale: Tensor | None  # the slots' weights (..., K), or any scales (R,) of the sorted rows
    w_in: Tensor  # (E, N, H), or (E, 2N, H) if gate and up are packed
    w_out: Tensor  # (E, outputs, N)
    b_in: Tensor | None = None
    b_out: Tensor | None = None
    w_up: Tensor | None = None  # (E, N, H), if w_in is the gate's alone
    b_up: Tensor | None = None
    # A backward has the result's gradient, and the sorted pre-activations unless it recomputes. Its
    # second half has their gradients instead.
    grad: Tensor | None = None
    saved: Tensor | None = None
    saved_up: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class ExpertsCall:
    operands: ExpertOperands
    activation: DecodedActivation
    presorted: bool
    n: int
    # Whether its last outputs are the sorted pre-activations, or in a backward their gradients.
    returns_rows: bool = False
    output_mask: Sequence[bool] | None = None  # of a backward

    @property
    def rows(self) -> int:
        return math.prod(
            self.operands.x.shape[:1] if self.presorted else self.operands.routing.shape
        )

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.operands.x.shape[:-1], self.operands.w_out.shape[1]

    @property
    def problem(self) -> PointwiseProblem:
        (op, options), x = self.activation, self.operands.x
        variant, scalars = op._signature.formula.select(options)
        packed = op._takes_up and self.operands.w_up is None
        return PointwiseProblem(
            Math(variant),
            scalars,
            options["layout"] if packed else None,
            options.get("precision", "accurate"),
            torch.Size((self.rows, self.n)),
            x.dtype,
            x.device,
        )

    @functools.cached_property
    def differentiable(self) -> dict[str, Tensor | None]:
        own = {name: getattr(self.operands, name) for name in DIFFERENTIABLE}
        learnable = enumerate(given(*self.activation.learnable))
        return own | {f"learnable[{i}]": tensor for i, tensor in learnable}

    @functools.cached_property
    def needed(self) -> dict[str, Tensor]:
        """The tensors whose gradients a backward returns."""
        masked = itertools.compress(self.differentiable.items(), self.output_mask or ())
        return {name: tensor for name, tensor in masked if tensor is not None}

    def allocate(self) -> list[Tensor]:
        new = self.operands.x.new_empty
        gradients = [
            new(t.mT.shape).mT
            if name in WEIGHTS and is_transposed(t)
            else new(t.shape, dtype=t.dtype)
            for name, t in self.needed.items()
        ]
        return (gradients if self.output_mask else [new(self.result_shape)]) + self.allocate_rows()

    def allocate_rows(self) -> list[Tensor]:
        weights = given(self.operands.w_in, self.operands.w_up) if self.returns_rows else []
        return [self.operands.x.new_empty(self.rows, weight.shape[1]) for weight in weights]


def is_transposed(weight: Tensor) -> bool:
    """Its gradient is then laid out alike, or autograd would copy it."""
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def checked_call(
    operands: ExpertOperands, activation: DecodedActivation, presorted: bool
) -> ExpertsCall:
    name, x, w_in, w_out = "grouped_mlp" if presorted else "moe", *operands[:1], *operands[3:5]
    check_alike(name, named(operands, "x", *operands._fields[3:]))
    if (x.ndim != 2 if presorted else not x.ndim) or w_in.ndim != 3 or w_in.shape[2] != x.shape[-1]:
        raise ValueError(
            f"{name}: x must be ({'rows' if presorted else '...'}, features) and w_in (experts, "
            f"outputs, features), but they are {tuple(x.shape)} and {tuple(w_in.shape)}. Pass "
            "weights that are stored the other way as w.mT."
        )
    weights, biases = named(operands, "w_in", "w_up"), named(operands, "b_in", "b_up")
    check_shape(name, "w_up", operands.w_up, w_in.shape, "the gate's")
    for label, bias in biases.items():
        check_shape(name, label, bias, w_in.shape[:2], "w_in's experts and rows")
    if biases and (operands.b_in is None or len(biases) != len(weights)):
        raise ValueError(f"{name}: give a bias for each weight, or none.")
    experts, n = w_in.shape[0], value_width(name, len(weights), w_in.shape[1], activation)
    if w_out.ndim != 3 or w_out.shape[0] != experts or w_out.shape[2] != n:
        raise ValueError(
            f"{name}: the activation of {experts} experts gives {n} features, so w_out must be "
            f"({experts}, outputs, {n}), not {tuple(w_out.shape)}."
        )
    check_shape(name, "b_out", operands.b_out, w_out.shape[:2], "w_out's experts and rows")
    check_routing(name, operands, presorted)
    parameter_roles(activation.variant, activation.options, (1, n), x.device)
    return ExpertsCall(operands, activation, presorted, n)


def check_routing(name: str, operands: ExpertOperands, presorted: bool) -> None:
    x, routing, scale = operands[:3]
    labels = ("offsets", "row_scale") if presorted else ("expert_ids", "expert_weights")
    check_strided(name, routing)
    if routing.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: {labels[0]} must be int32 or int64, not {routing.dtype}.")
    if presorted:
        check_shape(name, "offsets", routing, operands.w_in.shape[:1], "w_in's experts")
    elif routing.ndim != x.ndim or routing.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name}: expert_ids must be {(*x.shape[:-1], 'top_k')} to match x, "
            f"not {tuple(routing.shape)}. For top-1, unsqueeze it.".replace("'", "")
        )
    if scale is not None:
        check_float(name, labels[1], scale)
        rows = (x.shape[0], 1)[: max(scale.ndim, 1)]
        shape, source = (rows, "x's rows") if presorted else (routing.shape, "expert_ids")
        check_shape(name, labels[1], scale, shape, source)
    elif not presorted:
        raise TypeError(f"{name}: expert_weights must be a tensor, not None.")
    for label, tensor in zip(labels, (routing, scale)):
        if tensor is not None and tensor.device != x.device:
            raise on_two_devices(name, x=x.device, **{label: tensor.device})


def check_backward(name: str, call: ExpertsCall, may_recompute: bool) -> None:
    operands = call.operands
    check_shape(name, "grad", operands.grad, call.result_shape, "the result")
    saved = named(operands, "saved", "saved_up")
    expected = ["saved", "saved_up"][: 1 + (operands.w_up is not None)]
    if list(saved) != expected and (saved or not may_recompute):
        raise ValueError(f"{name}: it needs {' and '.join(expected)}, one for each first weight.")
    for label, tensor in saved.items():
        check_shape(
            name, label, tensor, (call.rows, operands.w_in.shape[1]), "the routing and w_in"
        )
    if len(call.output_mask or ()) != len(call.differentiable):
        raise ValueError(
            f"{name}: output_mask needs an entry for {', '.join(call.differentiable)}."
        )


def check_offsets(offsets: Tensor, rows: int) -> None:
    """Only on the CPU, since reading them would wait for a GPU."""
    if offsets.is_cpu:
        ends = [0, *offsets.tolist(), rows]
        if ends != sorted(ends):
            raise ValueError(
                f"grouped_mlp: offsets are the groups' cumulative ends, so they must not be "
                f"negative, fall or pass x's {rows} rows, but they are {offsets}. Pass "
                "counts.cumsum(0, dtype=torch.int32)."
            )
