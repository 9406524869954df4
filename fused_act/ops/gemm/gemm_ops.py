"""An op that is one GEMM with an activation as its epilogue, and those that a backward uses."""

import abc
import dataclasses
from typing import Any

from torch import Tensor

from fused_act.backends import select
from fused_act.backends.launches import Recipe
from fused_act.backends.problems import Tensors
from fused_act.internals import pytorch
from fused_act.ops.checks import given
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.family import AnyActivationOp
from fused_act.ops.gemm.call import GemmCall
from fused_act.ops.gemm.operands import (
    LINEAR_LABELS,
    BackwardOperands,
    MlpOperands,
    PairedOperands,
    as_dense,
    as_matrix,
    backward_call,
    forward_call,
    is_dense,
    linear,
    paired_call,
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
    has_matmul = matmuls_may_be_saved = True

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
        streamed = [names.index(name) for name in (*call.a, *call.saved)]
        if not all(is_dense(tensors[i]) for i in streamed):

            def copied(tensors: Any) -> Arguments:
                return tuple(as_dense(t) if i in streamed else t for i, t in enumerate(tensors))

            plan = self.make_plan(copied(tensors), options)
            return lambda tensors: plan(copied(tensors))

        outputs = call.allocate()
        if (recipe := fused_recipe(call, outputs, options["backend"])) is None:
            return lambda tensors: [t.contiguous() for t in self.unfused(tensors, options)]
        run = recipe.bind([*names, *call.output_names], call.first.device)
        layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in outputs]

        def launch(tensors: Any) -> list[Tensor]:
            new = tensors[0].new_empty_strided
            outputs = [new(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]
            run((*tensors, *outputs))
            return outputs

        return launch


def fused_recipe(call: GemmCall, outputs: Tensors, backend: str) -> Recipe | None:
    """None leaves the call to cuBLAS and a pointwise kernel. What has a's rows must be dense."""
    problem = call.gemm_problem(outputs) if outputs[0].numel() else None
    kernel = None if problem is None else select.choose_gemm(backend, problem)
    return None if kernel is None else kernel.prepare()


class _LinearActForBackward(GemmOp):
    """Returns a pre-activation for each weight, and then the value."""

    operands = MlpOperands

    def describe(self, tensors: Arguments, options: Options) -> GemmCall:
        call = forward_call("linear_act", *self.decode(tensors, options))
        widths = {f"x @ {name}.T": weight.shape[0] for name, weight in call.b[0].items()}
        return dataclasses.replace(call, output_widths={**widths, **call.output_widths})

    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        operands, activation = self.decode(tensors, options)
        preactivations = [linear(operands.x, *pair) for pair in operands.projections]
        return [*preactivations, activation.forward(preactivations)]


class _MlpBackward(GemmOp):
    """An activation's own backward op, with ``grad @ w_out`` as its incoming gradient."""

    operands = BackwardOperands

    def describe(self, tensors: Arguments, options: Options) -> GemmCall:
        return backward_call(*self.decode(tensors, options), options)

    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        (grad, w_out, *saved), activation = self.decode(tensors, options)
        saved, return_value = given(*saved), options.get("return_value", False)
        biased, *trainable = options.get("output_mask", [False])
        results = activation.backward(grad @ w_out, saved, trainable, return_value=return_value)
        gradients, value = results[: len(saved)], [results.pop()] if return_value else []
        biases = [as_matrix(gradient).sum(0) for gradient in gradients if biased]
        return [*gradients, *value, *biases, *(t.to(grad.device) for t in results[len(saved) :])]


class _PairedMatmul(GemmOp):
    operands = PairedOperands

    def describe(self, tensors: Arguments, options: Options) -> GemmCall:
        return paired_call(*self.decode(tensors, options))

    def unfused(self, tensors: Arguments, options: Options) -> list[Tensor]:
        grad, w_in, grad_up, w_up = self.split(tensors)[0]
        total = as_matrix(grad) @ w_in
        # In place spares a copy, but FlopCounterMode would not count it.
        add = total.addmm if pytorch.dispatch_modes_active() else total.addmm_
        return [add(as_matrix(grad_up), w_up).view(*grad.shape[:-1], total.shape[-1])]


LINEAR_ACT_FOR_BACKWARD = _LinearActForBackward(
    f"_linear_act_for_backward({LINEAR_TENSORS}, Tensor? after=None, {OPTIONS}) -> Tensor[]",
    (*LINEAR_FIELDS, "after"),
)
_BACKWARD = (
    f"Tensor grad, Tensor w_out, Tensor x, Tensor? up=None, {OPTIONS}, bool return_value=False"
)
MLP_BACKWARD = _MlpBackward(f"_mlp_backward({_BACKWARD}) -> Tensor[]")
MLP_BACKWARD_SUMS = _MlpBackward(f"_mlp_backward_sums({_BACKWARD}, bool[] output_mask) -> Tensor[]")
PAIRED_MATMUL = _PairedMatmul(
    f"_paired_matmul(Tensor grad, Tensor w_in, Tensor grad_up, Tensor w_up, {OPTIONS}) -> Tensor"
)
