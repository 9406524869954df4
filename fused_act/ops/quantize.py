"""The op ``act_quant``, which rounds an activation to FP8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends import devices, select
from fused_act.backends.operands import dense_strides
from fused_act.backends.problems import FP8_DTYPES, GROUP_SIZES, QuantizeProblem, Tensors
from fused_act.internals import pytorch
from fused_act.ops.checks import check_float, given, needs_gradient
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.family import LibraryOp, Redispatch, with_learnable
from fused_act.ops.plans import Arguments, Options, Plan
from fused_act.ops.pointwise.calls import forward_call

# The scale is a static one. The activation's own tensors follow these.
_OPERANDS = ("x", "up", "bias", "row_scale", "scale")
_OPTIONS = (
    '*, str? activation, float[]? scalars=None, str layout="gate_up", str precision="accurate", '
    "str? backend=None, ScalarType? dtype=None, int? group_size=None, bool power_of_two=False, "
    "bool column_major_scales=False) -> (Tensor, Tensor)"
)


class QuantizeCall(NamedTuple):
    problem: QuantizeProblem
    inputs: Tensors  # the activation's, and then any static scale
    scale_shape: tuple[int, ...]

    @property
    def scale_strides(self) -> list[int]:
        if not self.problem.column_major:
            return list(dense_strides(self.scale_shape))
        return [*dense_strides(self.scale_shape[:-1]), self.problem.padded_rows]

    def allocate(self) -> list[Tensor]:
        value, shape = self.problem.pointwise, self.scale_shape
        q = torch.empty(value.shape, dtype=self.problem.dtype, device=value.device)
        if not self.problem.column_major:
            return [q, q.new_empty(shape, dtype=torch.float32)]
        # empty_strided would leave out the last column's padding.
        storage = q.new_empty(shape[-1] * self.problem.padded_rows, dtype=torch.float32)
        return [q, storage.as_strided_(shape, self.scale_strides)]


class ActQuant(LibraryOp[QuantizeCall]):
    """The activation's tensors need a twin op. An overload would be ambiguous to ``opcheck``."""

    def __init__(self) -> None:
        tensors = "Tensor x" + "".join(f", Tensor? {name}=None" for name in _OPERANDS[1:])
        twin = f"_act_quant_learnable({with_learnable(tensors)}, {_OPTIONS}"
        self.register("fused_act", f"act_quant({tensors}, {_OPTIONS}", twin)

    def flatten(self, arguments: Sequence[Any]) -> Arguments:
        if len(arguments) > len(_OPERANDS):
            return (*arguments[:-1], *arguments[-1])
        return (*arguments, *[None] * (len(_OPERANDS) - len(arguments)))

    def dispatch(self, tensors: Arguments, options: Options) -> list[Tensor]:
        if learnable := list(tensors[len(_OPERANDS) :]):
            return list(self.overloads[1](*tensors[: len(_OPERANDS)], learnable, **options))
        return list(self.overloads[0](*tensors, **options))

    def describe(self, tensors: Arguments, options: Options) -> QuantizeCall:
        x, up, bias, row_scale, scale, *learnable = tensors
        name = "linear" if options["activation"] is None else options["activation"]
        activation = DecodedActivation.decode({**options, "activation": name}, learnable)
        signature = activation.op._signature
        if up is not None and signature.formula.arity == 1:
            raise ValueError(
                "act_quant: up needs a gated activation, such as 'swiglu', but "
                f"{signature.formula.name.lstrip('_')} takes one input."
            )
        inputs = *(x, up)[: signature.formula.arity], *activation.learnable, bias, row_scale
        value = forward_call(signature, inputs, activation.options)
        problem = QuantizeProblem(
            value.problem,
            options.get("dtype") or FP8_DTYPES[0],
            options.get("group_size"),
            static=scale is not None,
            power_of_two=options.get("power_of_two", False),
            column_major=options.get("column_major_scales", False),
        )
        _check_format(problem)
        if scale is None:
            return QuantizeCall(problem, value.inputs, (*value.problem.shape[:-1], problem.groups))
        _check_static_scale(problem, scale)
        return QuantizeCall(problem, [*value.inputs, scale], tuple(scale.shape))

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        call = self.describe(tensors, options)._replace(inputs=())  # a plan must hold no tensor
        run = select.kernel_for(options["backend"], call.problem).prepare()
        device = call.problem.pointwise.device
        elsewhere = any(tensor.device != device for tensor in given(*tensors))

        def plan(tensors: Arguments) -> list[Tensor]:
            x, up, bias, row_scale, scale, *learnable = tensors
            inputs, outputs = given(x, up, *learnable, bias, row_scale, scale), call.allocate()
            run([devices.moved(t, device) for t in inputs] if elsewhere else inputs, outputs)
            return outputs

        return plan

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        raise RuntimeError(
            "act_quant has no derivative, but an input needs a gradient. Call it under "
            "torch.no_grad(), or detach the input."
        )

    def transform(
        self, tensors: Arguments, options: Options, redispatch: Redispatch
    ) -> list[Tensor]:
        differentiated = needs_gradient(tensors) or pytorch.has_tangent(tensors)
        return self.composite(tensors, options) if differentiated else redispatch()


def _check_format(problem: QuantizeProblem) -> None:
    shape, group_size = problem.pointwise.shape, problem.group_size
    if problem.dtype not in FP8_DTYPES:
        raise TypeError(f"act_quant: dtype must be one of {FP8_DTYPES}, not {problem.dtype}.")
    if group_size not in (None, *GROUP_SIZES):
        raise ValueError(
            f"act_quant: group_size must be None or one of {GROUP_SIZES}, not {group_size}."
        )
    if not shape:
        raise ValueError("act_quant: x needs at least one dimension.")
    if group_size and shape[-1] % group_size:
        raise ValueError(
            f"act_quant: group_size {group_size} must divide the activation's width, "
            f"{shape[-1]}. Use another, or None for a scale a row."
        )


def _check_static_scale(problem: QuantizeProblem, scale: Tensor) -> None:
    if problem.group_size or problem.power_of_two or problem.column_major:
        raise ValueError(
            "act_quant: a static scale is used as it is, for the whole tensor. Leave out either "
            "scale, or group_size, power_of_two and column_major_scales."
        )
    check_float("act_quant", "scale", scale)
    device = problem.pointwise.device
    if scale.numel() != 1 or scale.device not in (device, torch.device("cpu")):
        raise ValueError(
            f"act_quant: scale must be one number on {device}, not {tuple(scale.shape)} on "
            f"{scale.device}."
        )


ACT_QUANT = ActQuant()
