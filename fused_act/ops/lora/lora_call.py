"""The named operands of the LoRA ops, their checks, and the shapes of their outputs."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends.problems import VECTOR, PointwiseProblem
from fused_act.formula.variants import Math
from fused_act.ops.checks import FLOAT_DTYPES, check_float, given, on_two_devices
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.gemm.operands import (
    MlpOperands,
    check_alike,
    check_last_projection,
    check_shape,
    forward_call,
    named,
    value_width,
)
from fused_act.ops.plans import Options
from fused_act.ops.pointwise.calls import parameter_roles


class LoRA(NamedTuple):
    """Adds ``scale * (x @ a.T) @ b.T`` to a projection of ``linear_act`` or ``mlp``.

    Args:
        a: (rank, in_features), as PEFT's ``lora_A`` has it, in any float dtype.
        b: (out_features, rank).
        scale: Usually ``lora_alpha / rank``.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Adapter(NamedTuple):
    """Adds ``scale * ((x * keep) @ a.T) @ b.T``."""

    a: Tensor
    b: Tensor
    scale: float
    keep: Tensor | None = None  # dropout's mask


class LoraOperands(NamedTuple):
    x: Tensor
    w_in: Tensor | None = None
    b_in: Tensor | None = None
    w_up: Tensor | None = None
    b_up: Tensor | None = None
    w_out: Tensor | None = None
    b_out: Tensor | None = None
    # In place of all the weights, the results of the first base layers.
    base_in: Tensor | None = None
    base_up: Tensor | None = None
    lora_a_in: Tensor | None = None
    lora_b_in: Tensor | None = None
    lora_a_up: Tensor | None = None
    lora_b_up: Tensor | None = None
    lora_a_out: Tensor | None = None
    lora_b_out: Tensor | None = None
    keep_in: Tensor | None = None
    keep_up: Tensor | None = None
    keep_out: Tensor | None = None
    # What the forward leaves for the backward. A thin tensor is scale * (input @ a.T).
    thin_out: Tensor | None = None
    thin_in: Tensor | None = None
    saved: Tensor | None = None
    saved_up: Tensor | None = None
    grad: Tensor | None = None
    grad_thin: Tensor | None = None


PLACES = ("in", "up", "out")
FORWARD_FIELDS = LoraOperands._fields[: LoraOperands._fields.index("thin_out")]
DIFFERENTIABLE = FORWARD_FIELDS[: -len(PLACES)]
LAST_PROJECTION = ("w_out", "b_out", "lora_a_out", "lora_b_out")


def padded_rank(adapter: Adapter | None) -> int:
    """A thin tensor's rows are whole vectors."""
    return 0 if adapter is None else (adapter.a.shape[0] + VECTOR - 1) // VECTOR * VECTOR


def adapters_of(operands: LoraOperands, scales: Sequence[float] | None) -> list[Adapter | None]:
    first = LoraOperands._fields.index("lora_a_in")
    factors: Any = operands[first : first + 2 * len(PLACES)]
    keeps = operands.keep_in, operands.keep_up, operands.keep_out
    found = zip(factors[::2], factors[1::2], scales or [1.0] * len(PLACES), keeps)
    return [None if each[0] is None else Adapter(*each) for each in found]


@dataclasses.dataclass(frozen=True)
class LoraCall:
    operands: Any  # LoraOperands
    activation: DecodedActivation
    adapters: Sequence[Adapter | None]  # one for each of PLACES
    n: int  # the value's width
    thin_dtype: torch.dtype  # of the thin tensors, and of the adapters in their matmuls
    outputs: Sequence[tuple[Sequence[int], torch.dtype]] = ()

    @property
    def bases(self) -> list[Tensor]:
        return given(self.operands.base_in, self.operands.base_up)

    @property
    def projections(self) -> list[tuple[Tensor, Tensor | None]]:
        """The weight and bias of each first projection, unless the bases' results are given."""
        operands = self.operands
        return list(zip(given(operands.w_in, operands.w_up), (operands.b_in, operands.b_up)))

    @property
    def widths(self) -> list[int]:
        """Of the pre-activations: one, a packed one, or the gate's and the up's."""
        return [t.shape[-1] for t in self.bases] or [w.shape[0] for w, _ in self.projections]

    @property
    def dtype(self) -> torch.dtype:
        """Of the pre-activations and the value."""
        return (self.bases or [self.operands.x])[0].dtype

    @property
    def saves_output(self) -> bool:
        return self.activation.op._signature.formula.saves_output

    @property
    def layout(self) -> str | None:
        return None if self.widths[0] == self.n else self.activation.options.get("layout")

    @property
    def first_ranks(self) -> list[int]:
        """The columns that gate and up have in ``thin_in``. A packed projection's serves both."""
        return [padded_rank(each) for each in self.adapters[:2]]

    @property
    def differentiable(self) -> list[Any]:
        return [*self.operands[: len(DIFFERENTIABLE)], *given(*self.activation.learnable)]

    def rows_of(self, width: int, dtype: torch.dtype | None = None) -> Any:
        return (*self.operands.x.shape[:-1], width), dtype or self.dtype

    @property
    def results(self) -> list[Any]:
        """Without w_out it is the value, and then any thin tensor of the last adapter."""
        if self.operands.w_out is not None:
            return [self.rows_of(self.operands.w_out.shape[0])]
        return [self.rows_of(self.n), *self.intermediates[1:2] * (self.adapters[2] is not None)]

    @property
    def intermediates(self) -> list[Any]:
        """The value, ``thin_out``, ``thin_in``, and the pre-activations unless others serve."""
        ranks = padded_rank(self.adapters[2]), sum(self.first_ranks)
        widths = () if self.bases or self.saves_output else self.widths
        thin = [self.rows_of(rank, self.thin_dtype) for rank in ranks]
        return [self.rows_of(self.n), *thin, *map(self.rows_of, widths)]

    def gradients(self, mask: Sequence[bool]) -> list[Any]:
        return [(t.shape, t.dtype) for t in itertools.compress(self.differentiable, mask)]

    def allocate(self) -> list[Tensor]:
        return [self.operands.x.new_empty(shape, dtype=dtype) for shape, dtype in self.outputs]

    @property
    def problem(self) -> PointwiseProblem:
        x, (op, options) = self.operands.x, self.activation
        variant, scalars = op._signature.formula.select(options)
        shape = torch.Size((math.prod(x.shape[:-1]), self.n))
        precision = options.get("precision", "accurate")
        return PointwiseProblem(
            Math(variant), scalars, None, precision, shape, self.dtype, x.device
        )


def checked_call(operands: Any, activation: DecodedActivation, options: Options) -> LoraCall:
    x, name = operands.x, "linear_act" if operands.w_out is None else "mlp"
    if operands.base_in is not None:
        n = _check_bases(name, operands, activation)
    elif operands.w_in is None or operands.base_up is not None:
        raise ValueError(f"{name}: give w_in, or the results of the base layers.")
    else:
        n = forward_call(name, MlpOperands(*operands[:7]), activation).n
    if operands.w_out is not None:
        check_last_projection(operands, n)
    elif operands.b_out is not None:
        raise ValueError(f"{name}: b_out needs w_out.")
    scales = options.get("lora_scales")
    if scales is not None and len(scales) != len(PLACES):
        raise ValueError(f"{name}: lora_scales needs a number for each of {PLACES}.")
    adapters = adapters_of(operands, scales)
    call = LoraCall(operands, activation, adapters, n, x.dtype)
    widths = [*call.widths, None][:2]
    widths.append(None if operands.w_out is None else operands.w_out.shape[0])
    for place, inputs, outputs in zip(PLACES, (x.shape[-1], x.shape[-1], n), widths):
        _check_adapter(name, operands, place, inputs, outputs)
    dtype = options.get("thin_dtype") or _thin_dtype(call.dtype, adapters)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name}: thin_dtype must be one of {FLOAT_DTYPES}, not {dtype}.")
    return dataclasses.replace(call, thin_dtype=dtype)


def _thin_dtype(dtype: torch.dtype, adapters: Sequence[Adapter | None]) -> torch.dtype:
    """Outside autocast no loss is scaled, so a wider adapter's gradient may underflow float16."""
    dtypes = {t.dtype for each in adapters if each is not None for t in (each.a, each.b)}
    return torch.float32 if dtype == torch.float16 and dtypes - {dtype} else dtype


def _check_bases(name: str, operands: Any, activation: DecodedActivation) -> int:
    x, bases = operands.x, named(operands, "base_in", "base_up")
    if given(*operands[1:7]) or not x.ndim or not operands.base_in.ndim:
        raise ValueError(f"{name}: the base layers' results need rows of x, and no weights.")
    check_float(name, "x", x)
    check_alike(name, bases)
    if x.device != operands.base_in.device:
        raise on_two_devices(name, x=x.device, base_in=operands.base_in.device)
    width = operands.base_in.shape[-1]
    for label, tensor in bases.items():
        check_shape(name, label, tensor, (*x.shape[:-1], width), "x")
    n = value_width(name, len(bases), width, activation)
    parameter_roles(activation.variant, activation.options, (*x.shape[:-1], n), x.device)
    return n


def _check_adapter(name: str, operands: Any, place: str, inputs: int, outputs: int | None) -> None:
    x, label = operands.x, {"in": "the first", "up": "the up", "out": "the last"}[place] + " LoRA"
    a, b, keep = (getattr(operands, f"{part}_{place}") for part in ("lora_a", "lora_b", "keep"))
    if a is None and b is None and keep is None:
        return
    if a is None or b is None:
        raise ValueError(f"{name}: {label} needs both a and b.")
    if place == "up" and outputs is None:
        raise ValueError(f"{name}: a pair of LoRAs needs a (gate, up) pair of weights.")
    for part, tensor in ("a", a), ("b", b):
        check_float(name, f"{label}'s {part}", tensor)
        if tensor.device != x.device:
            raise on_two_devices(name, x=x.device, **{f"{label}'s {part}": tensor.device})
    fits = a.ndim == b.ndim == 2 and a.shape[0] == b.shape[1] and a.shape[1] == inputs
    if not fits or (outputs is not None and b.shape[0] != outputs) or not a.shape[0]:
        raise ValueError(
            f"{name}: {label}'s a must be (rank, {inputs}) and its b ({outputs or 'outputs'}, "
            f"rank), with a rank of at least 1, but they are {tuple(a.shape)} and {tuple(b.shape)}."
        )
    check_shape(name, f"keep_{place}", keep, (*x.shape[:-1], inputs), "its input")
    if keep is not None and (keep.dtype, keep.device) != (torch.bool, x.device):
        raise TypeError(f"{name}: keep_{place} must be torch.bool on {x.device}.")


def check_given(name: str, call: LoraCall, expected: dict[str, Any]) -> None:
    """Checks what an earlier op made. The kernels trust its shape and dtype."""
    for label, (shape, dtype) in expected.items():
        tensor, device = getattr(call.operands, label), call.operands.x.device
        if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
            raise ValueError(f"{name}: {label} must be {tuple(shape)}, {dtype} and on {device}.")
