"""The ops ``moe`` and ``grouped_mlp``, the helpers that they share, and their autograd."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends import devices
from fused_act.internals import pytorch
from fused_act.ops import autocast
from fused_act.ops.checkpoints import recomputed
from fused_act.ops.encoding import DecodedActivation, op_of
from fused_act.ops.experts import composite, few_rows
from fused_act.ops.experts.expert_call import (
    BEFORE_ACTIVATION,
    DIFFERENTIABLE,
    ExpertOperands,
    ExpertsCall,
    check_backward,
    check_offsets,
    checked_call,
)
from fused_act.ops.experts.grouped_gemms import Runners, bucket_of
from fused_act.ops.experts.passes import Passes
from fused_act.ops.family import AnyActivationOp, Redispatch
from fused_act.ops.gemm.backward import check_formula
from fused_act.ops.gemm.gemm_ops import OPTIONS
from fused_act.ops.plans import Arguments, Options, Plan, PlanCache, plan_key

_runners = PlanCache[Runners]()


class ExpertsOp(AnyActivationOp[ExpertsCall]):
    operands = ExpertOperands
    has_matmul = True
    presorted = False  # unless an option says otherwise

    def describe(self, tensors: Arguments, options: Options) -> ExpertsCall:
        operands, learnable = self.split(tensors)
        activation = DecodedActivation.decode(options, learnable)
        return checked_call(operands, activation, options.get("presorted", self.presorted))

    def run_pass(self, passes: Passes, call: ExpertsCall) -> list[Tensor]:
        return passes.forward(call)

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        """It has no use for sorted rows, and so gives zeros for them."""
        with pytorch.untraced():
            call = self.describe(tensors, options)
        results = composite.backward(call) if call.output_mask else [composite.forward(call)]
        return results + [rows.zero_() for rows in call.allocate_rows()]

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        example = self.describe(tensors, options)
        x, options = example.operands.x, dict(options)
        device, empty = x.device, not (example.rows and len(example.operands.w_in))
        passes = Passes(example, options["backend"], self._runners_for(example, options))
        fixed = example.presorted, example.n, example.returns_rows, example.output_mask

        def plan(tensors: Arguments) -> list[Tensor]:
            operands, learnable = self.split(tensors)
            learnable = [devices.moved(tensor, device) for tensor in learnable]
            call = ExpertsCall(operands, DecodedActivation.decode(options, learnable), *fixed)
            if call.presorted:
                check_offsets(operands.routing, call.rows)
            return [t.zero_() for t in call.allocate()] if empty else self.run_pass(passes, call)

        return plan

    def _runners_for(self, call: ExpertsCall, options: Options) -> Runners:
        """Nearby row counts share their GEMMs, since after an all-to-all each count is new."""
        _, scale, *weights = call.differentiable.values()
        key = self, plan_key(weights, options), scale is None, bucket_of(call.rows)
        found = _runners.get(key)
        return _runners.add(key, {}) if found is None else found


class ExpertsForward(ExpertsOp):
    def __init__(self, schema: str, fields: tuple[str, ...], presorted: bool) -> None:
        self.presorted = presorted
        super().__init__(schema, fields)

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        few = few_rows.make_plan(self.describe(tensors, options), options["backend"])
        return few or super().make_plan(tensors, options)

    def record(
        self, tensors: Arguments, options: Options, redispatch: Redispatch | None
    ) -> list[Tensor]:
        operands, learnable = self.split(tensors)
        own = [getattr(operands, name) for name in DIFFERENTIABLE]
        known = self, operands.routing, options, redispatch is None
        return [_ExpertsFunction.apply(known, *own, *learnable)]

    def follows_autocast(self, key: str) -> bool:
        return True

    def autocast(self, tensors: Arguments, options: Options, device_type: str) -> list[Tensor]:
        operands, learnable = self.split(tensors)
        return super().autocast((*_cast(operands, device_type), *learnable), options, device_type)

    def run_unfused(self, operands: ExpertOperands, options: Options, recompute: bool) -> Tensor:
        """For weights of a tensor subclass, which knows F.linear but not our op."""
        device_type, learnable = operands.x.device.type, options.get("learnable", ())
        if device_type in autocast.KEYS and torch.is_autocast_enabled(device_type):
            operands = _cast(operands, device_type)

        def unfused(x: Tensor) -> Tensor:
            return self.composite((*operands._replace(x=x), *learnable), options)[0]

        return recomputed(unfused, operands.x) if recompute else unfused(operands.x)


def _cast(operands: ExpertOperands, device_type: str) -> ExpertOperands:
    cast = ExpertOperands(*autocast.cast_for_matmul(operands._replace(scale=None), device_type))
    return cast._replace(scale=operands.scale)


class _ForBackward(ExpertsOp):
    """Returns the result, and then each sorted pre-activation unless the backward recomputes."""

    def describe(self, tensors: Arguments, options: Options) -> ExpertsCall:
        call = super().describe(tensors, options)
        return dataclasses.replace(call, returns_rows=not options["recompute"])


class _BackwardHalf(ExpertsOp):
    """Returns its share of the gradients in ``output_mask``.

    The first half appends the pre-activations' gradients, if the second has any work.
    """

    def __init__(self, name: str, is_first: bool) -> None:
        self.is_first = is_first
        tensors = f"{_SHARED}, Tensor grad, Tensor? saved, Tensor? saved_up"
        options = f"{_LAST}, bool presorted, bool[] output_mask"
        super().__init__(f"{name}({tensors}, {options}) -> Tensor[]")

    def share(self, mask: Sequence[bool]) -> list[bool]:
        names = itertools.chain(DIFFERENTIABLE, itertools.repeat("learnable"))
        return [
            need and (name in BEFORE_ACTIVATION) != self.is_first for need, name in zip(mask, names)
        ]

    def describe(self, tensors: Arguments, options: Options) -> ExpertsCall:
        call, mask = super().describe(tensors, options), list(options["output_mask"])
        continues = self.is_first and self.share(mask) != mask
        call = dataclasses.replace(call, returns_rows=continues, output_mask=self.share(mask))
        check_backward(self.name, call, may_recompute=self.is_first)
        return call

    def run_pass(self, passes: Passes, call: ExpertsCall) -> list[Tensor]:
        return passes.backward(call) if self.is_first else passes.input_backward(call)


class _ExpertsFunction(pytorch.SingleLevelFunction):
    """Its inputs are the ``DIFFERENTIABLE`` operands, and then the activation's tensors."""

    @staticmethod
    def forward(ctx: Any, known: Any, *tensors: Any) -> Tensor:
        op, routing, options, is_plain = known
        own, learnable = tensors[: len(DIFFERENTIABLE)], tensors[len(DIFFERENTIABLE) :]
        operands = ExpertOperands(routing=routing, **dict(zip(DIFFERENTIABLE, own)))
        ctx.options = {**options, "presorted": op.presorted}
        ctx.formula = op_of(options)._signature.formula
        recompute = ctx.options.pop("recompute", False)
        # With recompute too it is the helper, so that few tokens get the same bits either way.
        run = FOR_BACKWARD.run if is_plain else FOR_BACKWARD.dispatch
        result, *saved = run((*operands, *learnable), {**ctx.options, "recompute": recompute})
        ctx.save_for_backward(routing, *[*saved, None, None][:2], *tensors)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        mask = pytorch.gradients_needed(ctx)[1:]
        if grad is None or not any(mask):
            return (None,) * (1 + len(mask))
        routing, rows, up_rows, *tensors = ctx.saved_tensors
        pytorch.release_saved_tensors(ctx)
        own, learnable = dict(zip(DIFFERENTIABLE, tensors)), tensors[len(DIFFERENTIABLE) :]
        check_formula(ctx.formula, {**ctx.options, "learnable": learnable})
        gradients: list[Tensor | None] = [None] * len(mask)
        # In two ops, so that the pre-activations are freed before w_in's gradient is allocated.
        for op in (BACKWARD, INPUT_BACKWARD) if any(INPUT_BACKWARD.share(mask)) else (BACKWARD,):
            operands = ExpertOperands(
                routing=routing, grad=grad, saved=rows, saved_up=up_rows, **own
            )
            with pytorch.without_autocast():
                found = iter(op(operands, learnable, **ctx.options, output_mask=mask))
            for i in itertools.compress(range(len(mask)), op.share(mask)):
                gradients[i] = next(found).to(tensors[i].device)
            rows, up_rows = next(found, None), next(found, None)
        return None, *gradients


_WEIGHTS = "Tensor w_in, Tensor w_out, Tensor? b_in, Tensor? b_out, Tensor? w_up, Tensor? b_up"
_FIELDS = ExpertOperands._fields[:9]
_LAST = f"Tensor[] learnable, {OPTIONS}"
_SHARED = f"Tensor x, Tensor routing, Tensor? scale, {_WEIGHTS}"

MOE = ExpertsForward(
    f"moe(Tensor x, Tensor expert_ids, Tensor expert_weights, {_WEIGHTS}, {_LAST}, "
    "bool recompute=False) -> Tensor",
    _FIELDS,
    presorted=False,
)
GROUPED_MLP = ExpertsForward(
    f"grouped_mlp(Tensor x, Tensor offsets, Tensor? row_scale, {_WEIGHTS}, {_LAST}, "
    "bool recompute=False) -> Tensor",
    _FIELDS,
    presorted=True,
)
FOR_BACKWARD: ExpertsOp = _ForBackward(
    f"_experts_for_backward({_SHARED}, {_LAST}, bool presorted, bool recompute) -> Tensor[]",
    _FIELDS,
)
BACKWARD = _BackwardHalf("_experts_backward", is_first=True)
INPUT_BACKWARD = _BackwardHalf("_experts_input_backward", is_first=False)
