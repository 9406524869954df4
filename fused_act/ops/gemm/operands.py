"""The linear ops' tensors: their checks, their outputs, and their description as a product."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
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
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.pointwise.calls import Arguments, check_tensor, given, parameter_roles


class Layer(NamedTuple):
    """The tensors of ``linear_act``, in its schema's order."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    up_weight: Tensor | None = None
    up_bias: Tensor | None = None

    @property
    def weights(self) -> list[Tensor]:
        return given(self.weight, self.up_weight)

    @property
    def biases(self) -> list[Tensor]:
        return given(self.bias, self.up_bias)

    def preactivations(self) -> list[Tensor]:
        biases = self.bias, self.up_bias
        return [linear(self.x, weight, bias) for weight, bias in zip(self.weights, biases)]


class Block(NamedTuple):
    """The tensors of ``mlp``, in its schema's order."""

    x: Tensor
    w_in: Tensor
    w_out: Tensor
    b_in: Tensor | None = None
    b_out: Tensor | None = None
    w_up: Tensor | None = None
    b_up: Tensor | None = None

    @property
    def layer(self) -> Layer:
        return Layer(self.x, self.w_in, self.b_in, self.w_up, self.b_up)


# How many tensors each op has of its own. A kernel's further arguments are the activation's.
LAYER, BLOCK, KEEPING, BACKWARD = len(Layer._fields), len(Block._fields), len(Layer._fields) + 1, 4


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # With a strided bias, F.linear takes another path on CUDA, which rounds differently.
    result: Tensor = aten_linear(x, weight, None if bias is None else bias.contiguous())
    return result


def _check_layer(name: str, layer: Layer, activation: DecodedActivation) -> int:
    """Returns the width of the value."""
    x, weight = layer.x, layer.weight
    labels = Layer._fields if name == "linear_act" else ("x", "w_in", "b_in", "w_up", "b_up")
    _check_alike(name, dict(zip(labels, layer)))
    if not x.ndim or weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"{name}: x must be (..., features) and {labels[1]} (outputs, features), as in "
            f"nn.Linear, but they are {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    _check_shape(name, labels[2], layer.bias, weight.shape[:1], f"{labels[1]}'s rows")
    _check_shape(name, labels[3], layer.up_weight, weight.shape, "the gate's")
    _check_shape(name, labels[4], layer.up_bias, weight.shape[:1], f"{labels[3]}'s rows")
    if layer.biases and (layer.bias is None or len(layer.biases) != len(layer.weights)):
        raise ValueError(f"{name}: give a bias for each weight, or none.")
    return _value_width(name, layer.weights, 0, activation)


def _check_last_layer(block: Block, width: int) -> None:
    w_out = block.w_out
    _check_alike("mlp", {"x": block.x, "w_out": w_out, "b_out": block.b_out})
    if w_out.ndim != 2 or w_out.shape[1] != width:
        raise ValueError(
            f"mlp: the activation gives {width} features, so w_out must be (outputs, {width}), "
            f"not {tuple(w_out.shape)}."
        )
    _check_shape("mlp", "b_out", block.b_out, w_out.shape[:1], "w_out's rows")


def _check_alike(name: str, tensors: Mapping[str, Tensor | None]) -> None:
    (first_label, first), *_ = tensors.items()
    assert first is not None
    for label, tensor in tensors.items():
        if tensor is None:
            continue
        check_tensor(name, label, tensor)
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{name}: {first_label} is {first.dtype} and {label} is {tensor.dtype}. "
                "Convert them to one dtype, or use autocast."
            )
        if tensor.device != first.device:
            raise ValueError(
                f"{name}: {first_label} is on {first.device} and {label} is on {tensor.device}. "
                "Move them to one device."
            )


def _check_shape(name: str, label: str, tensor: Tensor | None, shape: Any, source: str) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(
            f"{name}: {label} must be {tuple(shape)} to match {source}, not {tuple(tensor.shape)}."
        )


def _value_width(name: str, tensors: Tensors, dim: int, activation: DecodedActivation) -> int:
    """Of one or two weights or pre-activations, whose features lie along ``dim``."""
    width = tensors[0].shape[dim]
    activation.op._signature.check_options(activation.options)
    what = activation.op.__name__
    if not activation.op._takes_up:
        if len(tensors) == 2:
            raise ValueError(
                f"{name}: a (gate, up) pair needs a gated activation, such as 'swiglu' or 'geglu', "
                f"but {what} takes one input."
            )
        return width
    if len(tensors) == 2:
        return width
    if "layout" not in activation.options:
        raise ValueError(f"{name}: {what} takes two inputs. Pass a pair of weights.")
    if width % 2:
        raise ValueError(
            f"{name}: a single weight is split into gate and up for {what}, so it must have an "
            f"even number of rows, not {width}. Pass a (gate, up) pair, or fix the size."
        )
    return width // 2


@dataclasses.dataclass(frozen=True)
class Call:
    """A checked product with its activation. Real and fake kernels share this."""

    activation: DecodedActivation
    x: Tensor
    weights: Tensors  # each (width, depth), or packed
    biases: Tensors
    kept: Tensors  # none, going forward
    width: int
    output_widths: list[int]

    def __post_init__(self) -> None:
        self._parameter_roles()

    def _parameter_roles(self) -> tuple[Role, ...]:
        if not self.activation.learnable:
            return ()
        variant, shape = self.activation.variant, (*self.x.shape[:-1], self.width)
        return parameter_roles(variant, self.activation.options, shape, self.x.device)

    def allocate(self) -> list[Tensor]:
        return [self.x.new_empty((*self.x.shape[:-1], width)) for width in self.output_widths]

    def problem(self) -> PointwiseProblem:
        op, options = self.activation
        formula = op._signature.formula
        variant, scalars = formula.select(options)
        returns_value = len(self.output_widths) > len(self.kept)
        frozen = [False] * len(variant.tensor_names)
        output_mask = (*[True] * formula.arity, *frozen, returns_value) if self.kept else None
        packed = len(self.kept or self.weights) < formula.arity
        return PointwiseProblem(
            Math(variant, output_mask),
            scalars,
            options["layout"] if packed else None,
            options.get("precision", "accurate"),
            torch.Size((math.prod(self.x.shape[:-1]), self.width)),
            self.x.dtype,
            self.x.device,
        )

    def product(self, outputs: Tensors) -> GemmProblem | None:
        """For a runner whose inputs are x, the weights, the biases, what was kept and parameters.

        None if a parameter is not one number, or one for each column, on x's device.
        """
        problem, sources = self.problem(), itertools.count(1)
        learnable = list(zip(given(*self.activation.learnable), self._parameter_roles()))
        if any(role.one_per == "channel" or t.device != problem.device for t, role in learnable):
            return None

        def parts(tensors: Tensors, dim: int) -> tuple[Operand, ...]:
            return tuple(
                part
                for tensor in tensors
                for part in parts_of(
                    next(sources),
                    tensor.view(problem.shape[0], tensor.shape[-1]) if dim else tensor,
                    None if tensor.shape[dim] == self.width else problem.layout,
                    dim,
                )
            )

        weights, biases = parts(self.weights, 0), parts(self.biases, 0)
        kept = parts(self.kept, -1)
        vectors = [tensor.reshape(-1).expand(self.width) for tensor, _ in learnable]
        parameters = parts(vectors, 0)
        return GemmProblem(
            problem,
            (
                Segment(
                    Operand("0", 0, (self.x.shape[-1], 1), True, self.x.dtype),
                    weights,
                    self.x.shape[-1],
                ),
            ),
            biases,
            kept,
            parameters,
            parts(outputs, -1),
        )


def layer_call(arguments: Any, options: Mapping[str, Any], *, keeps: bool = False) -> Call:
    activation = DecodedActivation.decode(options, arguments[KEEPING if keeps else LAYER :])
    return _forward_call("linear_act", Layer(*arguments[:LAYER]), activation, keeps)


def block_call(arguments: Any, options: Mapping[str, Any]) -> Call:
    """Checks all of ``mlp``, and describes its first layer."""
    block, activation = (
        Block(*arguments[:BLOCK]),
        DecodedActivation.decode(options, arguments[BLOCK:]),
    )
    call = _forward_call("mlp", block.layer, activation, keeps=False)
    _check_last_layer(block, call.width)
    return call


def _forward_call(name: str, layer: Layer, activation: DecodedActivation, keeps: bool) -> Call:
    width = _check_layer(name, layer, activation)
    widths = [weight.shape[0] for weight in layer.weights if keeps]
    return Call(activation, layer.x, layer.weights, layer.biases, (), width, [*widths, width])


def backward_call(arguments: Arguments, options: Mapping[str, Any]) -> Call:
    name, activation = "_mlp_backward", DecodedActivation.decode(options, arguments[BACKWARD:])
    grad, w_out, *kept = given(*arguments[:BACKWARD])
    _check_alike(name, dict(zip(("grad", "w_out", "x", "up"), arguments)))
    if not grad.ndim or not kept[0].ndim:
        raise ValueError(f"{name}: grad and x need at least one dimension.")
    width = _value_width(name, kept, -1, activation)
    _check_shape(name, "w_out", w_out, (grad.shape[-1], width), "grad and x")
    for label, tensor in zip(("x", "up"), kept):
        _check_shape(name, label, tensor, (*grad.shape[:-1], kept[0].shape[-1]), "grad")
    widths = [tensor.shape[-1] for tensor in kept] + [width] * options.get("return_value", False)
    return Call(activation, grad, [w_out.T], (), kept, width, widths)


def parts_of(source: int, tensor: torch.Tensor, layout: str | None, dim: int) -> list[Operand]:
    halves = split(tensor.movedim(dim, -1), layout) if layout else ()
    views = [half.movedim(-1, dim) for half in halves] or [tensor]
    return [
        Operand(str(source), v.data_ptr() - tensor.data_ptr(), v.stride(), is_aligned(v), v.dtype)
        for v in views
    ]
