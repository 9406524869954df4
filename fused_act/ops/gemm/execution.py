"""The real and fake kernels of the linear ops. As for elementwise ops, a call's plan is kept."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends import registry, select
from fused_act.backends.problems import is_aligned
from fused_act.ops import plans
from fused_act.ops.encoding import op_of
from fused_act.ops.gemm import operands, unfused
from fused_act.ops.pointwise.calls import Arguments

Kernel = Callable[[Arguments, Mapping[str, Any]], list[Tensor]]
_Describe = Callable[[Arguments, Mapping[str, Any]], operands.Call]
Plan = Callable[[Any], list[Tensor]]


class Executor:
    """Runs one fused product, below autograd."""

    def __init__(
        self,
        describe: _Describe,
        unfused: Kernel,
        own: int,
        order: Sequence[int],
        dense: Sequence[int] = (0,),
    ) -> None:
        """``order`` lists which of the op's ``own`` tensors a runner takes, before any others.

        Only the ``dense`` ones may be copied.
        """
        self.describe, self.unfused, self.own = describe, unfused, own
        self._order, self._dense = order, dense
        self._plans = plans.Plans[Plan]()

    def run(self, arguments: Arguments, options: Mapping[str, Any]) -> list[Tensor]:
        """For strided tensors, and hashable options that name a back end."""
        arguments = [
            _made_dense(t) if t is not None and i in self._dense else t
            for i, t in enumerate(arguments)
        ]
        key = (
            *[
                t if t is None else (t.shape, t.stride(), t.dtype, t.device, is_aligned(t))
                for t in arguments
            ],
            *plans.options_key(options),
            op_of(options)._signature,  # which a new definition replaces
        )
        plan = self._plans.get(key) or self._plans.add(key, self.plan(arguments, options))
        return plan(arguments)

    def fake(self, arguments: Arguments, options: Mapping[str, Any]) -> list[Tensor]:
        call = self.describe(arguments, options)
        plans.note_traced(call.problem(), options["backend"])
        return call.allocate()

    def plan(self, arguments: Arguments, options: Mapping[str, Any]) -> Plan:
        """For tensors like these, whose ``dense`` ones are contiguous and aligned."""
        call, options = self.describe(arguments, options), dict(options)
        outputs, kernel, composed = call.allocate(), None, self.unfused
        if outputs[0].numel() and (product := call.product(outputs)):
            chosen = select.choose_gemm(options["backend"], product)
            kernel = chosen and chosen.prepare()
        if kernel is None:
            return lambda arguments: [t.contiguous() for t in composed(arguments, options)]
        order = [i for i in self._order if i < len(arguments) and arguments[i] is not None]
        order += [*range(self.own, len(arguments)), *range(-len(outputs), 0)]
        places = [(order[int(part.name)], part.offset) for part in kernel.sources + kernel.targets]
        shapes, strides = [tuple(t.shape) for t in outputs], [t.stride() for t in outputs]
        launch, count = kernel.launcher, len(kernel.sources)

        def plan(arguments: Any) -> list[Tensor]:
            outputs = [*map(arguments[0].new_empty_strided, shapes, strides)]
            tensors = (*arguments, *outputs)
            addresses = tuple([tensors[i].data_ptr() + offset for i, offset in places])
            launch(addresses[:count], addresses[count:])
            return outputs

        if kernel.raw and (module := registry.load().module):
            native: Plan = module.product_plan(kernel.raw, kernel.programs, places, shapes, plan)
            return native
        return plan


def _made_dense(tensor: Tensor) -> Tensor:
    """A copy costs little beside the product, and so strides never change the kernel or a bit."""
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


_keeping_call = functools.partial(operands.layer_call, keeps=True)
EXECUTORS = LAYER, BLOCK, KEEPING, BACKWARD = (
    Executor(operands.layer_call, unfused.linear_act, operands.LAYER, (0, 1, 3, 2, 4)),
    Executor(operands.block_call, unfused.first_layer, operands.BLOCK, (0, 1, 5, 3, 6)),
    Executor(_keeping_call, unfused.linear_act_for_backward, operands.KEEPING, (0, 1, 3, 2, 4)),
    Executor(
        operands.backward_call, unfused.mlp_backward, operands.BACKWARD, (0, 1, 2, 3), (0, 2, 3)
    ),
)
