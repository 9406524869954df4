"""The named operands of the GEMM ops, their checks, and their description as a GEMM problem."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends.problems import (
    GemmProblem,
    Operand,
    PointwiseProblem,
    Role,
    Segment,
    Tensors,
    is_aligned,
    split,
)
from fused_act.formula.variants import Math
from fused_act.internals.pytorch import aten_linear
from fused_act.ops.checks import check_float, given, on_two_devices
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.pointwise.calls import parameter_roles

_Named = Mapping[str, Tensor]
# What the schemas of linear_act and its helper call these operands.
LINEAR_LABELS = {"w_in": "weight", "b_in": "bias", "w_up": "up_weight", "b_up": "up_bias"}


class MlpOperands(NamedTuple):
    """The tensors of a forward. ``linear_act`` is the part of an MLP that comes before w_out."""

    x: Tensor  # (..., K)
    w_in: Tensor  # (N, K), or (2N, K) if gate and up are packed
    b_in: Tensor | None = None
    w_up: Tensor | None = None  # (N, K), if w_in is the gate's alone
    b_up: Tensor | None = None
    w_out: Tensor | None = None  # (outputs, N)
    b_out: Tensor | None = None
    # It is never read. It stops torch.compile from moving a recomputation into the forward.
    after: Tensor | None = None

    @property
    def projections(self) -> list[tuple[Tensor, Tensor | None]]:
        """The weight and bias of each first projection."""
        up = [] if self.w_up is None else [(self.w_up, self.b_up)]
        return [(self.w_in, self.b_in), *up]


class BackwardOperands(NamedTuple):
    grad: Tensor  # (..., K), of the MLP's result
    w_out: Tensor  # (K, N)
    x: Tensor  # (..., N) or packed: the saved pre-activation, or the saved value
    up: Tensor | None = None


def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    # With a strided bias, F.linear takes another path on CUDA, which rounds differently.
    result: Tensor = aten_linear(x, weight, None if bias is None else bias.contiguous())
    return result


@dataclasses.dataclass(frozen=True)
class GemmCall:
    """``a @ b.T`` with an activation, or its derivative, as the epilogue."""

    activation: DecodedActivation
    a_name: str
    a: Tensor  # (..., K)
    b: _Named  # each (N, K), or packed
    biases: _Named
    saved: _Named  # what a backward loads
    n: int
    output_widths: Mapping[str, int]

    def __post_init__(self) -> None:
        self._parameter_roles()

    def _parameter_roles(self) -> tuple[Role, ...]:
        if not self.activation.learnable:
            return ()
        variant, shape = self.activation.variant, (*self.a.shape[:-1], self.n)
        return parameter_roles(variant, self.activation.options, shape, self.a.device)

    @property
    def parameters(self) -> _Named:
        return {f"learnable[{i}]": t for i, t in enumerate(given(*self.activation.learnable))}

    def allocate(self) -> list[Tensor]:
        return [self.a.new_empty((*self.a.shape[:-1], n)) for n in self.output_widths.values()]

    @property
    def problem(self) -> PointwiseProblem:
        """The epilogue's part, which fake tensors can describe too."""
        op, options = self.activation
        formula = op._signature.formula
        variant, scalars = formula.select(options)
        frozen = [False] * len(variant.tensor_names)
        mask = *[True] * formula.arity, *frozen, "value" in self.output_widths
        return PointwiseProblem(
            Math(variant, mask if self.saved else None),
            scalars,
            options["layout"] if len(self.saved or self.b) < formula.arity else None,
            options.get("precision", "accurate"),
            torch.Size((math.prod(self.a.shape[:-1]), self.n)),
            self.a.dtype,
            self.a.device,
        )

    def gemm_problem(self, outputs: Tensors) -> GemmProblem | None:
        """None unless each parameter is one number, or one for each column, on a's device."""
        epilogue, k = self.problem, self.a.shape[-1]
        for tensor, role in zip(self.parameters.values(), self._parameter_roles()):
            if role.one_per == "channel" or tensor.device != epilogue.device:
                return None

        def operands(tensors: _Named, dim: int) -> tuple[Operand, ...]:
            """N lies along ``dim``. A packed tensor gives two operands."""
            found = []
            for name, tensor in tensors.items():
                views: Tensors = [tensor.view(-1, tensor.shape[-1]) if dim else tensor]
                if epilogue.layout and tensor.shape[dim] != self.n:
                    halves = split(views[0].movedim(dim, -1), epilogue.layout)
                    views = [half.movedim(-1, dim) for half in halves]
                for view in views:
                    offset = view.data_ptr() - tensor.data_ptr()
                    found.append(Operand(name, offset, view.stride(), is_aligned(view), view.dtype))
            return tuple(found)

        a = Operand(self.a_name, 0, (k, 1), aligned=True, dtype=self.a.dtype)
        vectors = {name: t.reshape(-1).expand(self.n) for name, t in self.parameters.items()}
        return GemmProblem(
            epilogue,
            segments=(Segment(a, operands(self.b, 0), k),),
            biases=operands(self.biases, 0),
            saved=operands(self.saved, -1),
            parameters=operands(vectors, 0),
            outputs=operands(dict(zip(self.output_widths, outputs)), -1),
        )


def _named(operands: Any, *names: str) -> _Named:
    return {name: t for name in names if (t := getattr(operands, name)) is not None}


def forward_call(name: str, operands: MlpOperands, activation: DecodedActivation) -> GemmCall:
    """Checks x and the first projections, and describes their GEMM."""
    x, weight = operands.x, operands.w_in
    labels = {key: own if name == "linear_act" else key for key, own in LINEAR_LABELS.items()}
    weights, biases = _named(operands, "w_in", "w_up"), _named(operands, "b_in", "b_up")
    _check_alike(name, {"x": x} | {labels[key]: t for key, t in _named(operands, *labels).items()})
    if not x.ndim or weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"{name}: x must be (..., features) and {labels['w_in']} (outputs, features), as in "
            f"nn.Linear, but they are {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    _check_shape(name, labels["b_in"], operands.b_in, weight.shape[:1], f"{labels['w_in']}'s rows")
    _check_shape(name, labels["w_up"], operands.w_up, weight.shape, "the gate's")
    _check_shape(name, labels["b_up"], operands.b_up, weight.shape[:1], f"{labels['w_up']}'s rows")
    if biases and (operands.b_in is None or len(biases) != len(weights)):
        raise ValueError(f"{name}: give a bias for each weight, or none.")
    n = _value_width(name, len(weights), weight.shape[0], activation)
    return GemmCall(activation, "x", x, weights, biases, {}, n, {"value": n})


def check_last_projection(operands: Any, n: int) -> None:
    _check_alike("mlp", _named(operands, "x", "w_out", "b_out"))
    if operands.w_out.ndim != 2 or operands.w_out.shape[1] != n:
        raise ValueError(
            f"mlp: the activation gives {n} features, so w_out must be (outputs, {n}), "
            f"not {tuple(operands.w_out.shape)}."
        )
    _check_shape("mlp", "b_out", operands.b_out, operands.w_out.shape[:1], "w_out's rows")


def backward_call(
    operands: BackwardOperands, activation: DecodedActivation, return_value: bool
) -> GemmCall:
    name, grad, saved = "_mlp_backward", operands.grad, _named(operands, "x", "up")
    _check_alike(name, _named(operands, *operands._fields))
    if not grad.ndim or not operands.x.ndim:
        raise ValueError(f"{name}: grad and x need at least one dimension.")
    width = operands.x.shape[-1]
    n = _value_width(name, len(saved), width, activation)
    _check_shape(name, "w_out", operands.w_out, (grad.shape[-1], n), "grad and x")
    for label, tensor in saved.items():
        _check_shape(name, label, tensor, (*grad.shape[:-1], width), "grad")
    widths = {f"grad_{label}": width for label in saved} | ({"value": n} if return_value else {})
    return GemmCall(activation, "grad", grad, {"w_out": operands.w_out.T}, {}, saved, n, widths)


def _check_alike(name: str, tensors: _Named) -> None:
    (first_label, first), *_ = tensors.items()
    for label, tensor in tensors.items():
        check_float(name, label, tensor)
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{name}: {first_label} is {first.dtype} and {label} is {tensor.dtype}. "
                "Convert them to one dtype, or use autocast."
            )
        if tensor.device != first.device:
            raise on_two_devices(name, **{first_label: first.device, label: tensor.device})


def _check_shape(
    name: str, label: str, tensor: Tensor | None, shape: Sequence[int], source: str
) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(
            f"{name}: {label} must be {tuple(shape)} to match {source}, not {tuple(tensor.shape)}."
        )


def _value_width(name: str, inputs: int, width: int, activation: DecodedActivation) -> int:
    """N, for one or two pre-activations of that width."""
    op = activation.op
    op._signature.check_options(activation.options)
    if inputs == 2 and not op._takes_up:
        raise ValueError(
            f"{name}: a (gate, up) pair needs a gated activation, such as 'swiglu' or 'geglu', "
            f"but {op.__name__} takes one input."
        )
    if inputs == 2 or not op._takes_up:
        return width
    if "layout" not in activation.options:
        raise ValueError(f"{name}: {op.__name__} takes two inputs. Pass a pair of weights.")
    if width % 2:
        raise ValueError(
            f"{name}: a single weight is split into gate and up for {op.__name__}, so it must have "
            f"an even number of rows, not {width}. Pass a (gate, up) pair, or fix the size."
        )
    return width // 2
