"""An op that is one GEMM with an activation as its epilogue, and the two that a backward uses."""

import abc
import dataclasses
from typing import Any

import torch
from torch import Tensor

from fused_act.backends import registry, select
from fused_act.backends.problems import GemmLaunch, is_aligned
from fused_act.ops.checks import given
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.family import AnyActivationOp
from fused_act.ops.gemm.operands import (
    LINEAR_LABELS,
    BackwardOperands,
    GemmCall,
    MlpOperands,
    backward_call,
    forward_call,
    linear,
)
from fused_act.ops.plans import Arguments, Options, Plan

LINEAR_TENSORS = (
    "Tensor x, Tensor weight, Tensor? bias=None, Tensor? up_weight=None, Tensor? up_bias=None"
)
LINEAR_FIELDS = ("x", *LINEAR_LABELS)
OPTIONS = (
    '*, str activation, float[]? scalars=None, str layout="gate_up", str precision="accurate", '
    "str? backend=None"
)


class GemmOp(AnyActivationOp[GemmCall]):
    has_matmul = True

    @abc.abstractmethod
    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        """Computes the outputs of a checked call with matmuls and a pointwise op."""

    def decode(self, tensors: Arguments, options: Options) -> tuple[Any, DecodedActivation]:
        operands, learnable = self.split(tensors)
        return operands, DecodedActivation.decode(options, learnable)

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        self.describe(tensors, options)
        return self.unfused(tensors, options)

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        call, options = self.describe(tensors, options), dict(options)
        names = [*self.operands._fields, *call.parameters]

        # A copy costs little beside the GEMM, and so strides never change the kernel or a bit.
        streamed = [names.index(name) for name in (call.a_name, *call.saved)]
        if not all(_is_dense(tensors[i]) for i in streamed):

            def copied(tensors: Any) -> Arguments:
                return tuple(_dense(t) if i in streamed else t for i, t in enumerate(tensors))

            plan = self.make_plan(copied(tensors), options)
            return lambda tensors: plan(copied(tensors))

        outputs = call.allocate()
        problem = call.gemm_problem(outputs) if outputs[0].numel() else None
        if kernel := problem and select.choose_gemm(options["backend"], problem):
            positions = {name: i for i, name in enumerate(names)}
            positions |= {name: i for i, name in enumerate(call.output_widths, -len(outputs))}
            return _launching(kernel.prepare(), positions, outputs)
        return lambda tensors: [t.contiguous() for t in self.unfused(tensors, options)]


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.is_contiguous()) and is_aligned(tensor)


def _dense(tensor: Tensor) -> Tensor:
    return tensor if _is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _launching(kernel: GemmLaunch, positions: dict[str, int], examples: list[Tensor]) -> Plan:
    """``positions`` locates each operand among the op's tensors or, if negative, its outputs."""
    places = [(positions[each.name], each.offset) for each in kernel.sources + kernel.targets]
    shapes, strides = [tuple(t.shape) for t in examples], [t.stride() for t in examples]
    launch, count = kernel.launcher, len(kernel.sources)

    def plan(tensors: Any) -> list[Tensor]:
        outputs = [*map(tensors[0].new_empty_strided, shapes, strides)]
        tensors = (*tensors, *outputs)
        addresses = tuple([tensors[i].data_ptr() + offset for i, offset in places])
        launch(addresses[:count], addresses[count:])
        return outputs

    if kernel.raw and (module := registry.load().module):
        native: Plan = module.gemm_plan(kernel.raw, kernel.programs, places, shapes, plan)
        return native
    return plan


class _LinearActForBackward(GemmOp):
    """Returns a pre-activation for each weight, and then the value."""

    operands = MlpOperands

    def describe(self, tensors: Arguments, options: Options) -> GemmCall:
        call = forward_call("linear_act", *self.decode(tensors, options))
        widths = {f"x @ {name}.T": weight.shape[0] for name, weight in call.b.items()}
        return dataclasses.replace(call, output_widths={**widths, **call.output_widths})

    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        operands, activation = self.decode(tensors, options)
        preactivations = [linear(operands.x, *pair) for pair in operands.projections]
        return [*preactivations, activation.forward(preactivations)]


class _MlpBackward(GemmOp):
    """An activation's own backward op, with ``grad @ w_out`` as its incoming gradient."""

    operands = BackwardOperands

    def describe(self, tensors: Arguments, options: Options) -> GemmCall:
        return backward_call(*self.decode(tensors, options), options.get("return_value", False))

    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        (grad, w_out, *saved), activation = self.decode(tensors, options)
        return_value = options.get("return_value", False)
        return activation.backward(grad @ w_out, given(*saved), return_value=return_value)


LINEAR_ACT_FOR_BACKWARD = _LinearActForBackward(
    f"_linear_act_for_backward({LINEAR_TENSORS}, Tensor? after=None, {OPTIONS}) -> Tensor[]",
    (*LINEAR_FIELDS, "after"),
)
MLP_BACKWARD = _MlpBackward(
    "_mlp_backward(Tensor grad, Tensor w_out, Tensor x, Tensor? up=None, "
    f"{OPTIONS}, bool return_value=False) -> Tensor[]"
)
