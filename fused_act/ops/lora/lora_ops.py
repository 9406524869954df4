"""The ops ``lora_linear_act`` and ``lora_mlp``, the helpers that they share, and their autograd."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.internals import pytorch
from fused_act.ops import autocast
from fused_act.ops.checks import given, needs_gradient
from fused_act.ops.encoding import DecodedActivation, op_of
from fused_act.ops.family import AnyActivationOp, Redispatch
from fused_act.ops.gemm.backward import LastMatmul, check_formula, placeholder
from fused_act.ops.gemm.gemm_ops import OPTIONS
from fused_act.ops.lora import decomposed
from fused_act.ops.lora.backward_pass import LoraPasses
from fused_act.ops.lora.lora_call import (
    DIFFERENTIABLE,
    FORWARD_FIELDS,
    LAST_PROJECTION,
    LoraCall,
    LoraOperands,
    adapters_of,
    check_given,
    checked_call,
)
from fused_act.ops.plans import Arguments, Options, Plan
from fused_act.ops.replay import ReplayedPlan

_WITH_WEIGHTS = LoraOperands._fields.index("base_in")  # x, the weights and the biases


class LoraOp(AnyActivationOp[LoraCall]):
    operands = LoraOperands
    has_matmul = True

    def __init__(self, name: str, fields: Sequence[str], options: str, returns: str) -> None:
        always = "x", "grad", *("w_in", "w_out") * (not name.startswith("_"))
        tensors = "".join(f"Tensor{'?' * (each not in always)} {each}, " for each in fields)
        options = f"{OPTIONS}, float[]? lora_scales=None{options}"
        super().__init__(f"{name}({tensors}Tensor[] learnable, {options}) -> {returns}", fields)

    @abc.abstractmethod
    def outputs_of(self, call: LoraCall, options: Options) -> list[Any]:
        """Each output's shape and dtype. It checks the tensors that only this op has."""

    @abc.abstractmethod
    def run_pass(self, passes: LoraPasses, call: LoraCall, options: Options) -> Sequence[Tensor]:
        """Returns the outputs, with the rows of x in one dimension."""

    def describe(self, tensors: Arguments, options: Options) -> LoraCall:
        operands, learnable = self.split(tensors)
        with pytorch.untraced():
            call = checked_call(operands, DecodedActivation.decode(options, learnable), options)
            return dataclasses.replace(call, outputs=self.outputs_of(call, options))

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        example, options = self.describe(tensors, options), dict(options)
        passes, scales = LoraPasses(example, options["backend"]), options.get("lora_scales")
        n, thin_dtype, outputs = example.n, example.thin_dtype, example.outputs

        def plan(tensors: Arguments) -> list[Tensor]:
            operands, learnable = self.split(tensors)
            activation = DecodedActivation.decode(options, learnable)
            adapters = adapters_of(operands, scales)
            call = LoraCall(operands, activation, adapters, n, thin_dtype)
            results = self.run_pass(passes, call, options)
            # Detached, since callers could not update a view in place.
            return [t.view(shape).detach() for t, (shape, _) in zip(results, outputs)]

        return ReplayedPlan(plan)

    def run(self, tensors: Arguments, options: Options) -> list[Tensor]:
        with pytorch.without_autocast():
            return super().run(tensors, options)


class _LoraForward(LoraOp):
    def outputs_of(self, call: LoraCall, options: Options) -> list[Any]:
        return call.results

    def run_pass(self, passes: LoraPasses, call: LoraCall, options: Options) -> Sequence[Tensor]:
        value, thin, *_ = passes.first_half(call, saves=False)
        if call.operands.w_out is None:
            return value, thin
        return [passes.last_half(call, value, thin)]

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        return decomposed.forward(self.describe(tensors, options))

    def record(
        self, tensors: Arguments, options: Options, redispatch: Redispatch | None
    ) -> list[Tensor]:
        (operands, learnable), options = self.split(tensors), dict(options)
        recompute, is_plain = options.pop("recompute", False), redispatch is None
        before_last = operands._replace(**dict.fromkeys((*LAST_PROJECTION, "keep_out")))
        if not recompute and not needs_gradient((*before_last, *learnable)):
            return self._after_frozen_half(self.describe(tensors, options), before_last, options)
        # A checkpoint stops recomputing once all is saved, and so skips a later node's matmul.
        apart = operands.w_out is not None and pytorch.saved_tensors_are_hooked()
        last_half: list[Any] = []
        known = operands, options, recompute, is_plain, last_half if apart else None
        results = _LoraFunction.apply(known, *operands[: len(DIFFERENTIABLE)], *learnable)
        return [LastMatmul.apply(last_half[0], results[0])] if apart else list(results)

    def _after_frozen_half(self, call: LoraCall, first: Any, options: Options) -> list[Tensor]:
        """The value is all that the last projection's backward needs."""
        options = {**options, "thin_dtype": call.thin_dtype}
        (value,) = FORWARD(first, given(*call.activation.learnable), **options)
        return decomposed.results_from(call, value)

    def follows_autocast(self, key: str) -> bool:
        return True

    def autocast(self, tensors: Arguments, options: Options, device_type: str) -> list[Tensor]:
        """The adapters stay as they are, so that their gradients are not rounded."""
        operands, learnable = self.split(tensors)
        if operands.base_in is None:
            cast = autocast.cast_for_matmul(operands[:_WITH_WEIGHTS], device_type)
            operands = LoraOperands(*cast, *operands[_WITH_WEIGHTS:])
        if operands.x.dtype != torch.float64 and operands.x.device.type == device_type:
            options = {**options, "thin_dtype": torch.get_autocast_dtype(device_type)}
        tensors = (*operands, *learnable)
        if operands.w_out is None:  # a last matmul would narrow a widened value again
            variant = DecodedActivation.decode(options, learnable).variant
            if autocast.widens(variant, given(operands.base_in, operands.x)[0].dtype, device_type):
                return self.composite(tensors, options)
        with pytorch.without_autocast():
            return FORWARD.dispatch(tensors, options)


class _FirstHalf(LoraOp):
    def outputs_of(self, call: LoraCall, options: Options) -> list[Any]:
        return call.intermediates[: 2 if options["recompute"] else None]

    def run_pass(self, passes: LoraPasses, call: LoraCall, options: Options) -> Sequence[Tensor]:
        return passes.first_half(call, saves=not options["recompute"])

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        """The composite backward has no use for what is saved."""
        call = self.describe(tensors, options)
        value, unused = decomposed.value_of(call), (t.fill_(math.nan) for t in call.allocate()[2:])
        return [value, decomposed.padded_thin_of(call, value), *unused]


class _LastHalf(LoraOp):
    """It takes the value as ``saved``."""

    def outputs_of(self, call: LoraCall, options: Options) -> list[Any]:
        if call.operands.w_out is None:
            raise ValueError(f"{self.name}: it needs w_out.")
        check_given(self.name, call, dict(zip(("saved", "thin_out"), call.intermediates)))
        return call.results

    def run_pass(self, passes: LoraPasses, call: LoraCall, options: Options) -> Sequence[Tensor]:
        return [passes.last_half(call, call.operands.saved, call.operands.thin_out)]

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        operands = self.describe(tensors, options).operands
        return [decomposed.last_half(operands, operands.saved, operands.thin_out)]


class _LoraBackward(LoraOp):
    """Without ``thin_in``, it computes the first half again."""

    def outputs_of(self, call: LoraCall, options: Options) -> list[Any]:
        mask, tensors = options["output_mask"], call.differentiable
        if len(mask) != len(tensors) or any(need and t is None for need, t in zip(mask, tensors)):
            raise ValueError(f"{self.name}: output_mask needs an entry for each tensor.")
        expected = dict(zip(("grad", "grad_thin"), call.results))
        if call.operands.thin_in is not None:
            value, *others = call.intermediates
            others += [value] * (call.saves_output and not call.bases)
            expected |= zip(("thin_out", "thin_in", "saved", "saved_up"), others)
        check_given(self.name, call, expected)
        return call.gradients(mask)

    def run_pass(self, passes: LoraPasses, call: LoraCall, options: Options) -> Sequence[Tensor]:
        return passes.backward(call, options["output_mask"])

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        return decomposed.backward(self.describe(tensors, options), options["output_mask"])


class _LoraFunction(pytorch.SingleLevelFunction):
    """Its inputs are the ``DIFFERENTIABLE`` operands, and then the activation's tensors."""

    @staticmethod
    def forward(ctx: Any, known: Any, *tensors: Any) -> tuple[Tensor, ...]:
        operands, ctx.options, recompute, is_plain, last_half = known
        learnable = tensors[len(DIFFERENTIABLE) :]
        ctx.formula = op_of(ctx.options)._signature.formula

        def run(op: LoraOp, operands: LoraOperands, **options: Any) -> list[Tensor]:
            call = op.run if is_plain else op.dispatch
            return call((*operands, *learnable), {**ctx.options, **options})

        value, thin_out, *saved = run(FIRST_HALF, operands, recompute=recompute)
        if not recompute:
            uses_value = ctx.formula.saves_output and operands.base_in is None
            saved = [thin_out, *saved, *[value] * uses_value]
        ctx.save_for_backward(*learnable, *operands[: len(FORWARD_FIELDS)], *saved)
        ctx.learnable = len(learnable)
        if operands.w_out is None:
            return (value,) if operands.lora_a_out is None else (value, thin_out)
        last = functools.partial(run, LAST_HALF, operands._replace(saved=value, thin_out=thin_out))
        if last_half is None:
            return tuple(last())
        last_half.append(lambda: last()[0])
        return (placeholder(value, operands.w_out),)

    @staticmethod
    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        mask, saved = pytorch.gradients_needed(ctx)[1:], ctx.saved_tensors
        learnable, operands = saved[: ctx.learnable], LoraOperands(*saved[ctx.learnable :])
        tensors: list[Any] = [*operands[: len(DIFFERENTIABLE)], *learnable]
        if operands.w_out is None:  # the caller multiplies by b
            mask[DIFFERENTIABLE.index("lora_b_out")] = False
        if not any(mask):
            return (None,) * (1 + len(mask))
        check_formula(ctx.formula, {**ctx.options, "learnable": learnable})
        operands = operands._replace(**dict(zip(("grad", "grad_thin"), grads)))
        with pytorch.without_autocast():
            found = iter(BACKWARD(operands, learnable, **ctx.options, output_mask=mask))
        return None, *(next(found).to(t.device) if need else None for t, need in zip(tensors, mask))


_FIRST = "x", "w_in", "b_in", "w_up", "b_up", "lora_a_in", "lora_b_in", "lora_a_up", "lora_b_up"
_RECOMPUTE, _DTYPE = ", bool recompute=False", ", ScalarType? thin_dtype=None"

LORA_LINEAR_ACT = _LoraForward("lora_linear_act", _FIRST, "", "Tensor")
LORA_MLP = _LoraForward("lora_mlp", (*_FIRST, *LAST_PROJECTION), _RECOMPUTE, "Tensor")
FORWARD = _LoraForward("_lora_forward", FORWARD_FIELDS, _DTYPE + _RECOMPUTE, "Tensor[]")
FIRST_HALF = _FirstHalf("_lora_first_half", FORWARD_FIELDS, f"{_DTYPE}, bool recompute", "Tensor[]")
LAST_HALF = _LastHalf("_lora_last_half", (*FORWARD_FIELDS, "thin_out", "saved"), _DTYPE, "Tensor")
BACKWARD = _LoraBackward(
    "_lora_backward", LoraOperands._fields, f"{_DTYPE}, bool[] output_mask", "Tensor[]"
)
