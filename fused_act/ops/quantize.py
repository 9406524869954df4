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


class QuantizeOperands(NamedTuple):
    x: Tensor
    up: Tensor | None = None
    bias: Tensor | None = None
    row_scale: Tensor | None = None
    scale: Tensor | None = None  # a static one


_OPERANDS = len(QuantizeOperands._fields)
_OPTIONS = (
    '*, str? activation, float[]? scalars=None, str layout="gate_up", str precision="accurate", '
    "str? backend=None, ScalarType? dtype=None, int? group_size=None, bool power_of_two=False, "
    "bool column_major_scales=False) -> (Tensor, Tensor)"
)


class QuantizeCall(NamedTuple):
    problem: QuantizeProblem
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


def decode_activation(options: Options, learnable: Any) -> DecodedActivation:
    name = "linear" if options["activation"] is None else options["activation"]
    return DecodedActivation.decode({**options, "activation": name}, learnable)


class ActQuant(LibraryOp[QuantizeCall]):
    """Its flat tensors are ``QuantizeOperands``, and then the activation's own.

    Those need a twin op, since an overload would make the op ambiguous to ``opcheck``.
    """

    def __init__(self) -> None:
        optional = ("up", "bias", "row_scale", "scale")
        tensors = "Tensor x" + "".join(f", Tensor? {name}=None" for name in optional)
        twin = with_learnable(tensors)
        self.register(
            "fused_act",
            f"act_quant({tensors}, {_OPTIONS}",
            f"_act_quant_learnable({twin}, {_OPTIONS}",
        )

    def split(self, tensors: Arguments) -> tuple[Any, Any]:
        return QuantizeOperands(*tensors[:_OPERANDS]), tensors[_OPERANDS:]  # type: ignore[arg-type]

    def flatten(self, arguments: Sequence[Any]) -> Arguments:
        learnable = arguments[_OPERANDS] if len(arguments) > _OPERANDS else ()
        return (*QuantizeOperands(*arguments[:_OPERANDS]), *learnable)

    def dispatch(self, tensors: Arguments, options: Options) -> list[Tensor]:
        return list(self(*self.split(tensors), **options))

    def __call__(self, operands: QuantizeOperands, learnable: Tensors = (), **options: Any) -> Any:
        if learnable:
            return self.overloads[1](*operands, list(learnable), **options)
        return self.overloads[0](*operands, **options)

    def describe(self, tensors: Arguments, options: Options) -> QuantizeCall:
        (x, up, bias, row_scale, scale), learnable = self.split(tensors)
        activation = decode_activation(options, learnable)
        signature = activation.op._signature
        if up is not None and signature.formula.arity == 1:
            raise ValueError(
                "act_quant: up needs a gated activation, such as 'swiglu', but "
                f"{signature.formula.name.lstrip('_')} takes one input."
            )
        inputs = *(x, up)[: signature.formula.arity], *activation.learnable, bias, row_scale
        problem = QuantizeProblem(
            forward_call(signature, inputs, activation.options).problem,
            options.get("dtype") or FP8_DTYPES[0],
            options.get("group_size"),
            static=scale is not None,
            power_of_two=options.get("power_of_two", False),
            column_major=options.get("column_major_scales", False),
        )
        _check_format(problem)
        if scale is None:
            return QuantizeCall(problem, (*problem.pointwise.shape[:-1], problem.groups))
        _check_static_scale(problem, scale)
        return QuantizeCall(problem, tuple(scale.shape))

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        call = self.describe(tensors, options)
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

    def vmap(self, batched: Arguments, options: Options) -> list[Tensor]:
        """The batch becomes more rows of one call, if the samples differ in nothing else."""
        (x, up, bias, row_scale, scale), learnable = self.split(batched)
        shared = given(bias, scale)  # whose stride is 0 if they are not batched
        ranks = {tensor.ndim for tensor in given(x, up)}
        if learnable or len(ranks) > 1 or x.ndim < 2 or any(t.stride(0) for t in shared):
            return super().vmap(batched, options)
        bias, scale = (t if t is None else _one_sample(t) for t in (bias, scale))
        q, scales = self.dispatch((x, up, bias, row_scale, scale), options)
        return [q, scales if scale is None else scales.expand(len(q), *scales.shape)]


def _one_sample(shared: Tensor) -> Tensor:
    return shared[0] if len(shared) else shared.new_zeros(shared.shape[1:])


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
