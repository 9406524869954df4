"""Traces a function of tensors, which may call autograd, down to the primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fused_act.formula.isolation import in_clean_state
from fused_act.formula.listing import Listing
from fused_act.formula.mistakes import Examiner, Mistake
from fused_act.formula.recording import record
from fused_act.formula.substitutes import Substitutes
from fused_act.formula.translation import translate

_Tensors = Sequence[torch.Tensor]


def gradients(
    value: torch.Tensor, inputs: _Tensors, grad: torch.Tensor, *, create_graph: bool = False
) -> _Tensors:
    """``torch.autograd.grad``, with zeros where the value does not depend on an input."""
    if not value.requires_grad:
        return [torch.zeros_like(grad) for _ in inputs]
    return torch.autograd.grad(
        value, inputs, grad, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )


def slope_first(function: Callable[..., torch.Tensor]) -> Callable[..., _Tensors]:
    """Autograd's derivative of ``function``, multiplied in an order that cannot overflow early.

    Backpropagation through ``gate * sigmoid(gate) * up`` forms ``grad * up * gate``, which may be
    infinite, and then multiplies it by the sigmoid's slope, which may be zero. Differentiating the
    backward pass once more reverses that order, so the small factors come first.
    """

    def backward(grad: torch.Tensor, *inputs: torch.Tensor, **parameters: Any) -> _Tensors:
        value = function(*inputs, **parameters)
        unused = torch.ones_like(grad, requires_grad=True)
        # Slopes reach 1.13, so only half of one can multiply the largest finite `up`.
        half = torch.full_like(grad, 0.5)
        return [
            gradients(backpropagated, [unused], half)[0] * grad * 2
            for backpropagated in gradients(value, inputs, unused, create_graph=True)
        ]

    return backward


def trace(
    name: str, function: Callable[..., _Tensors], arguments: int, *, leaves: int, floats: int
) -> Listing:
    """Traces it on ``arguments`` float32 scalars.

    The first ``leaves`` of them require grad, and the last ``floats`` stand for Python's.
    """

    def run() -> Listing:
        examples = [
            torch.ones((), dtype=torch.float32, requires_grad=i < leaves) for i in range(arguments)
        ]
        # Anomaly mode is not thread-local, and its checks read values.
        with torch.autograd.set_detect_anomaly(False):
            recorded = record(as_written, examples, examiner)
        # Autograd's formulas update tensors in place. A second pass rewrites that.
        with torch.no_grad():
            functional = torch.func.functionalize(recorded.forward)
            return translate(record(functional, examples, Examiner()))

    def as_written(*tensors: torch.Tensor) -> _Tensors:
        with Substitutes(tensors[arguments - floats :]), examiner:
            return function(*tensors)

    examiner = Examiner()
    try:
        return in_clean_state(run)
    except Mistake as error:
        raise NotImplementedError(f"{name}: {error}") from error.__cause__
    except (RuntimeError, TypeError, IndexError) as error:
        raise RuntimeError(
            f"{name} cannot be traced as an elementwise formula, whose inputs and float parameters "
            f"are 0-d tensors. The cause: {error}"
        ) from error
