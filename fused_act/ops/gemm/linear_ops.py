"""The ops ``linear_act`` and ``mlp``."""

import dataclasses

from torch import Tensor

from fused_act.internals.pytorch import aten_linear
from fused_act.ops import autocast
from fused_act.ops.family import Redispatch
from fused_act.ops.gemm import backward
from fused_act.ops.gemm.call import GemmCall
from fused_act.ops.gemm.gemm_ops import (
    LINEAR_ACT_FOR_BACKWARD,
    LINEAR_FIELDS,
    LINEAR_TENSORS,
    OPTIONS,
    GemmOp,
)
from fused_act.ops.gemm.operands import MlpOperands, check_last_projection, forward_call, linear
from fused_act.ops.plans import Arguments, Options, Plan


class _DifferentiableGemm(GemmOp):
    operands = MlpOperands

    def record(
        self, tensors: Arguments, options: Options, redispatch: Redispatch | None
    ) -> list[Tensor]:
        self.describe(tensors, options)
        operands, learnable = self.split(tensors)
        return backward.recorder(LINEAR_ACT, operands, options, learnable)(operands)

    def follows_autocast(self, key: str) -> bool:
        return True

    def autocast(self, tensors: Arguments, options: Options, device_type: str) -> list[Tensor]:
        operands, learnable = self.split(tensors)
        tensors = (*autocast.cast_for_matmul(operands, device_type), *learnable)
        if self is LINEAR_ACT:  # an MLP's last matmul would narrow a widened value again
            call = self.describe(tensors, options)
            if autocast.widens(call.activation.variant, call.first.dtype, device_type):
                return self.unfused(tensors, options)
        return super().autocast(tensors, options, device_type)


class _LinearAct(_DifferentiableGemm):
    def describe(self, tensors: Arguments, options: Options) -> GemmCall:
        return forward_call("linear_act", *self.decode(tensors, options))

    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        return LINEAR_ACT_FOR_BACKWARD.unfused(tensors, options)[-1:]


class _Mlp(_DifferentiableGemm):
    """``linear_act``, followed by a plain matmul."""

    def describe(self, tensors: Arguments, options: Options) -> GemmCall:
        operands, activation = self.decode(tensors, options)
        call = forward_call("mlp", operands, activation)
        check_last_projection(operands, call.n)
        return dataclasses.replace(call, output_widths={"result": operands.w_out.shape[0]})

    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        operands, _ = self.split(tensors)
        return [linear(LINEAR_ACT.unfused(tensors, options)[0], operands.w_out, operands.b_out)]

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        self.describe(tensors, options)
        first, bias = LINEAR_ACT.make_plan(tensors, options), self.split(tensors)[0].b_out
        last = aten_linear if bias is None or bias.is_contiguous() else linear
        w_out, b_out = map(MlpOperands._fields.index, ("w_out", "b_out"))
        return lambda tensors: [last(first(tensors)[0], tensors[w_out], tensors[b_out])]


LINEAR_ACT: GemmOp = _LinearAct(f"linear_act({LINEAR_TENSORS}, {OPTIONS}) -> Tensor", LINEAR_FIELDS)
MLP: GemmOp = _Mlp(
    "mlp(Tensor x, Tensor w_in, Tensor w_out, Tensor? b_in=None, Tensor? b_out=None, "
    f"Tensor? w_up=None, Tensor? b_up=None, {OPTIONS}, bool recompute=False) -> Tensor",
    ("x", "w_in", "w_out", "b_in", "b_out", "w_up", "b_up"),
)
