"""The real and fake kernels of the linear ops. As for elementwise ops, a call's plan is kept."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends import choice
from fused_act.backends.product import is_aligned
from fused_act.ops import execution
from fused_act.ops.activation import op_of
from fused_act.ops.calls import Arguments
from fused_act.ops.linear.calls import Call

Kernel = Callable[[Arguments, Mapping[str, Any]], list[Tensor]]
_Describe = Callable[[Arguments, Mapping[str, Any]], Call]
_Plan = Callable[[Any], list[Tensor]]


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
        self._plans = execution.Plans[_Plan]()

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
            *execution.options_key(options),
            op_of(options)._signature,  # which a new definition replaces
        )
        plan = self._plans.get(key) or self._plans.add(key, self._plan(arguments, dict(options)))
        return plan(arguments)

    def fake(self, arguments: Arguments, options: Mapping[str, Any]) -> list[Tensor]:
        call = self.describe(arguments, options)
        execution.note_traced(call.job(), options["backend"])
        return call.allocate()

    def _plan(self, arguments: Arguments, options: dict[str, Any]) -> _Plan:
        call = self.describe(arguments, options)
        outputs, run = call.allocate(), None
        if outputs[0].numel() and (product := call.product(outputs)):
            run = choice.prepare_product(options["backend"], product)
        unfused = self.unfused
        if run is None:
            return lambda arguments: [t.contiguous() for t in unfused(arguments, options)]
        shapes = [tuple(output.shape) for output in outputs]
        dtype, device = call.x.dtype, call.x.device
        order = [i for i in self._order if i < len(arguments) and arguments[i] is not None]
        order += range(self.own, len(arguments))

        def plan(arguments: Any) -> list[Tensor]:
            outputs = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
            run([arguments[i] for i in order], outputs)
            return outputs

        return plan


def _made_dense(tensor: Tensor) -> Tensor:
    """A copy costs little beside the product, and so strides never change the kernel or a bit."""
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
