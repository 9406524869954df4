"""The named operands of the GEMM ops, and their checks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends.problems import is_aligned
from fused_act.internals.pytorch import aten_linear
from fused_act.ops.checks import check_float, on_two_devices
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.gemm.call import GemmCall, Named
from fused_act.ops.plans import Options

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


class PairedOperands(NamedTuple):
    """x's gradient is ``grad @ w_in + grad_up @ w_up``."""

    grad: Tensor  # (..., K), of the gate's pre-activation
    w_in: Tensor  # (K, N)
    grad_up: Tensor
    w_up: Tensor


def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    # With a strided bias, F.linear takes another path on CUDA, which rounds differently.
    result: Tensor = aten_linear(x, weight, None if bias is None else bias.contiguous())
    return result


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(0) == 1) and bool(weight.stride(1) != 1)


def weight_gradient(grad: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """In the weight's own layout, as autograd would otherwise copy it into that."""
    grad, x = as_matrix(grad), as_matrix(x)
    return (x.T @ grad).T if transposed else grad.T @ x


def is_dense(tensor: Any) -> bool:
    return bool(tensor.is_contiguous()) and is_aligned(tensor)


def as_dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def named(operands: Any, *names: str) -> Named:
    return {name: t for name in names if (t := getattr(operands, name)) is not None}


def forward_call(name: str, operands: MlpOperands, activation: DecodedActivation) -> GemmCall:
    """Checks x and the first projections, and describes their GEMM."""
    x, weight = operands.x, operands.w_in
    labels = {key: own if name == "linear_act" else key for key, own in LINEAR_LABELS.items()}
    weights, biases = named(operands, "w_in", "w_up"), named(operands, "b_in", "b_up")
    check_alike(name, {"x": x} | {labels[key]: t for key, t in named(operands, *labels).items()})
    if not x.ndim or weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"{name}: x must be (..., features) and {labels['w_in']} (outputs, features), as in "
            f"nn.Linear, but they are {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    check_shape(name, labels["b_in"], operands.b_in, weight.shape[:1], f"{labels['w_in']}'s rows")
    check_shape(name, labels["w_up"], operands.w_up, weight.shape, "the gate's")
    check_shape(name, labels["b_up"], operands.b_up, weight.shape[:1], f"{labels['w_up']}'s rows")
    if biases and (operands.b_in is None or len(biases) != len(weights)):
        raise ValueError(f"{name}: give a bias for each weight, or none.")
    n = value_width(name, len(weights), weight.shape[0], activation)
    return GemmCall(activation, {"x": x}, [weights], n, {"value": n}, biases)


def check_last_projection(operands: Any, n: int) -> None:
    check_alike("mlp", named(operands, "x", "w_out", "b_out"))
    if operands.w_out.ndim != 2 or operands.w_out.shape[1] != n:
        raise ValueError(
            f"mlp: the activation gives {n} features, so w_out must be (outputs, {n}), "
            f"not {tuple(operands.w_out.shape)}."
        )
    check_shape("mlp", "b_out", operands.b_out, operands.w_out.shape[:1], "w_out's rows")


def backward_call(
    operands: BackwardOperands, activation: DecodedActivation, options: Options
) -> GemmCall:
    name, grad, saved = "_mlp_backward", operands.grad, named(operands, "x", "up")
    check_alike(name, named(operands, *operands._fields))
    if not grad.ndim or not operands.x.ndim:
        raise ValueError(f"{name}: grad and x need at least one dimension.")
    width = operands.x.shape[-1]
    n = value_width(name, len(saved), width, activation)
    check_shape(name, "w_out", operands.w_out, (grad.shape[-1], n), "grad and x")
    for label, tensor in saved.items():
        check_shape(name, label, tensor, (*grad.shape[:-1], width), "grad")
    widths = {f"grad_{label}": width for label in saved}
    widths |= {"value": n} if options.get("return_value") else {}
    weight, sums = {"w_out": operands.w_out.T}, options.get("output_mask", ())
    call = GemmCall(activation, {"grad": grad}, [weight], n, widths, saved=saved, sums=sums)
    if "output_mask" in options and len(sums) != 1 + len(call.parameters):
        raise ValueError(f"{name}: output_mask needs an entry for the bias and for each parameter.")
    return call


def paired_call(operands: PairedOperands, activation: DecodedActivation) -> GemmCall:
    name, (grad, w_in, grad_up, w_up) = "_paired_matmul", operands
    check_alike(name, named(operands, *operands._fields))
    if not grad.ndim or w_in.ndim != 2 or activation.op.__name__ != "_identity":
        raise ValueError(f"{name}: it takes rows, matrices and activation='linear'.")
    n = w_in.shape[1]
    check_shape(name, "w_in", w_in, (grad.shape[-1], n), "grad")
    check_shape(name, "grad_up", grad_up, grad.shape, "grad")
    check_shape(name, "w_up", w_up, w_in.shape, "w_in")
    a, b = named(operands, "grad", "grad_up"), [{"w_in": w_in.T}, {"w_up": w_up.T}]
    return GemmCall(activation, a, b, n, {"value": n})


def check_alike(name: str, tensors: Named) -> None:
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


def check_shape(
    name: str, label: str, tensor: Tensor | None, shape: Sequence[int], source: str
) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(
            f"{name}: {label} must be {tuple(shape)} to match {source}, not {tuple(tensor.shape)}."
        )


def value_width(name: str, inputs: int, width: int, activation: DecodedActivation) -> int:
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
