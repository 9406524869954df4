"""Registers ``act_quant`` with torch.library: its checks, its outputs, and its kernels."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends import devices, select
from fused_act.backends.problems import FP8_DTYPES as DTYPES
from fused_act.backends.problems import GROUP_SIZES, PointwiseProblem
from fused_act.backends.problems import QuantizeProblem as Quantization
from fused_act.integrations.dtensor import axes, rules
from fused_act.integrations.inductor import decompositions
from fused_act.internals import pytorch
from fused_act.ops import plans
from fused_act.ops.encoding import DecodedActivation, op_of
from fused_act.ops.family import flattened, with_twin
from fused_act.ops.pointwise.autograd import needs_gradient
from fused_act.ops.pointwise.calls import (
    Arguments,
    check_strided,
    check_tensor,
    forward_call,
    given,
)

_SCHEMA = (
    "act_quant(Tensor x, Tensor? up=None, Tensor? bias=None, Tensor? row_scale=None, "
    'Tensor? scale=None, *, str? activation, float[]? scalars=None, str layout="gate_up", '
    'str precision="accurate", str? backend=None, ScalarType? dtype=None, int? group_size=None, '
    "bool power_of_two=False, bool column_major_scales=False) -> (Tensor, Tensor)"
)
_TENSORS = 5

_Plan = Callable[[Arguments], tuple[Tensor, Tensor]]
_plans = plans.Plans[_Plan]()


class _Call(NamedTuple):
    problem: PointwiseProblem
    how: Quantization
    scale_shape: tuple[int, ...]

    @property
    def scale_strides(self) -> list[int]:
        if not self.how.column_major:
            return axes.dense_strides(self.scale_shape)
        rows = self.scale_shape[:-1]
        return [*axes.dense_strides(rows), self.how.padded_rows]

    def allocate(self) -> tuple[Tensor, Tensor]:
        device, shape = self.problem.device, self.scale_shape
        q = torch.empty(self.problem.shape, dtype=self.how.dtype, device=device)
        if not self.how.column_major:
            return q, torch.empty(shape, dtype=torch.float32, device=device)
        strides = self.scale_strides
        # Not empty_strided, which would leave out the last column's padding.
        storage = torch.empty(shape[-1] * strides[-1], dtype=torch.float32, device=device)
        return q, storage.as_strided_(shape, strides)


def _with_identity(options: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**options, "activation": "linear"} if options["activation"] is None else options


def _describe(arguments: Arguments, options: Mapping[str, Any]) -> _Call:
    x, up, bias, row_scale, scale = (*arguments, None, None, None, None)[:_TENSORS]
    activation = DecodedActivation.decode(_with_identity(options), arguments[_TENSORS:])
    signature = activation.op._signature
    if up is not None and signature.formula.arity == 1:
        raise ValueError(
            "act_quant: up needs a gated activation, such as 'swiglu', but "
            f"{signature.formula.name.lstrip('_')} takes one input."
        )
    tensors = *(x, up)[: signature.formula.arity], *activation.learnable, bias, row_scale
    problem = forward_call(signature, tensors, activation.options).problem
    how = Quantization(
        problem,
        options.get("dtype") or DTYPES[0],
        options.get("group_size"),
        scale is not None,
        options.get("power_of_two", False),
        options.get("column_major_scales", False),
    )
    _check_quantization(problem, how)
    if scale is None:
        return _Call(problem, how, (*problem.shape[:-1], how.groups))
    if how.group_size or how.power_of_two or how.column_major:
        raise ValueError(
            "act_quant: a static scale is used as it is, for the whole tensor. Leave out either "
            "scale, or group_size, power_of_two and column_major_scales."
        )
    check_tensor("act_quant", "scale", scale)
    if scale.numel() != 1 or scale.device not in (problem.device, torch.device("cpu")):
        raise ValueError(
            f"act_quant: scale must be one number on {problem.device}, not {tuple(scale.shape)} on "
            f"{scale.device}."
        )
    return _Call(problem, how, tuple(scale.shape))


def _check_quantization(problem: PointwiseProblem, how: Quantization) -> None:
    if how.dtype not in DTYPES:
        raise TypeError(f"act_quant: dtype must be one of {DTYPES}, not {how.dtype}.")
    if how.group_size not in (None, *GROUP_SIZES):
        raise ValueError(
            f"act_quant: group_size must be None or one of {GROUP_SIZES}, not {how.group_size}."
        )
    if not problem.shape:
        raise ValueError("act_quant: x needs at least one dimension.")
    if how.group_size and problem.shape[-1] % how.group_size:
        raise ValueError(
            f"act_quant: group_size {how.group_size} must divide the activation's width, "
            f"{problem.shape[-1]}. Use another, or None for a scale a row."
        )


def _make_plan(arguments: Arguments, options: Mapping[str, Any]) -> _Plan:
    call = _describe(arguments, options)
    run = select.choose(options["backend"], call.how).prepare()
    device = call.problem.device
    elsewhere = any(tensor.device != device for tensor in given(*arguments))

    def plan(arguments: Arguments) -> tuple[Tensor, Tensor]:
        inputs = given(*arguments[:2], *arguments[_TENSORS:], *arguments[2:_TENSORS])
        outputs = call.allocate()
        run([devices.moved(t, device) for t in inputs] if elsewhere else inputs, outputs)
        return outputs

    return plan


def _run(arguments: Arguments, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    # A new definition of the activation replaces its signature.
    signature = op_of(_with_identity(options))._signature
    key = (*plans.plan_key(arguments, plans.settle(options)), signature)
    return (_plans.get(key) or _plans.add(key, _make_plan(arguments, options)))(arguments)


@pytorch.hidden_from_dynamo
def _device_kernel(*arguments: Any, **options: Any) -> Any:
    check_strided("act_quant", *flattened(arguments))
    return _run(flattened(arguments), options)


def _autograd_kernel(op: pytorch.OpOverload) -> Callable[..., Any]:
    @pytorch.hidden_from_dynamo
    def kernel(keyset: pytorch.KeySet, /, *arguments: Any, **options: Any) -> Any:
        tensors = flattened(arguments)
        if needs_gradient(tensors) or pytorch.has_tangent(tensors):
            raise RuntimeError(
                "act_quant has no derivative, but an input needs a gradient. Call it under "
                "torch.no_grad(), or detach the input."
            )
        if pytorch.is_plain(keyset):
            return _run(tensors, options)
        options = plans.settle_and_guard(options)
        return pytorch.below_autograd(op, keyset, *arguments, **options)

    return kernel


def _fake(*arguments: Any, **options: Any) -> Any:
    call = _describe(flattened(arguments), plans.settle_and_guard(options))
    if options["backend"] != "auto":
        select.check_request(options["backend"], call.how)
    plans.note_traced(call.problem, options["backend"])
    return call.allocate()


def _division(arguments: Arguments, options: Mapping[str, Any]) -> axes.Division:
    problem, how, scale_shape = call = _describe(arguments, options)
    inputs, shared, learnable = arguments[:2], arguments[2:4], arguments[_TENSORS:]
    # In the problem's order, the tensor parameters come before the bias. In the op's they are last.
    roles = zip(given(*inputs, *learnable, *shared), problem.input_roles)
    found = [axes.axes_of(tensor, role, problem.shape) for tensor, role in roles]
    start = len(given(*inputs))
    end = start + len(learnable)
    ordered = [*found[:start], *found[end:], *[{}] * how.static, *found[start:end]]

    whole, pieces = axes.same_axes(len(problem.shape)), axes.packed_pieces(problem)
    if not how.static and problem.layout in (None, "interleaved"):
        pieces[len(problem.shape) - 1] = scale_shape[-1]  # all that shares a scale is on one rank
    q = axes.Output(whole, problem.shape, how.dtype, axes.dense_strides(problem.shape))
    scale = axes.Output({} if how.static else whole, scale_shape, torch.float32, call.scale_strides)
    return axes.Division(ordered, [q, scale], pieces)


_library = torch.library.Library("fused_act", "FRAGMENT")
for _schema in with_twin(_SCHEMA):
    _name = _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
    _op = getattr(torch.ops.fused_act, _name).default
    _library.impl(_op, _device_kernel, "CompositeExplicitAutograd")
    _library.impl(_op, _autograd_kernel(_op), "Autograd", with_keyset=True)
    torch.library.register_fake(_op, _fake, lib=_library)
    rules.register_on_shards(_op.name(), _division)
    decompositions.offer_cpu_scalars(_op)
