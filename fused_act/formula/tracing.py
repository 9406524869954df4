"""Traces a function of tensors, autograd included, down to the primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fused_act.formula.isolation import in_clean_state
from fused_act.formula.listing import Listing
from fused_act.formula.translation import UnsupportedOperation, translate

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


class _RefuseHiddenGradients(torch.overrides.TorchFunctionMode):
    """The graph cannot record that autograd was off, so its second derivative would be wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_grad_enabled():
            raise UnsupportedOperation(
                "it uses torch.no_grad or an autograd.Function. Use .detach(), or backward=."
            )
        return func(*args, **(kwargs or {}))


def trace(
    name: str, function: Callable[..., _Tensors], arguments: int, *, differentiable: bool
) -> Listing:
    """Traces ``function`` over that many float32 tensors."""

    def checked(*tensors: torch.Tensor) -> _Tensors:
        # Anomaly mode is not thread-local, and its checks read values.
        with torch.autograd.set_detect_anomaly(False), _RefuseHiddenGradients():
            results = function(*tensors)
        for result in results:
            if not isinstance(result, torch.Tensor):
                raise TypeError(f"it must return a tensor, not {type(result).__name__}")
        return results

    def run() -> Listing:
        from torch.fx.experimental.proxy_tensor import make_fx

        # Without dimensions, a function that looks at a shape fails instead of freezing it.
        examples = [
            torch.ones((), dtype=torch.float32, requires_grad=differentiable)
            for _ in range(arguments)
        ]
        recorded = make_fx(checked, {})(*examples)  # without a table, detach becomes alias
        # Autograd's formulas update tensors in place. A second pass rewrites that, and decomposes.
        functional = torch.func.functionalize(recorded)
        module = make_fx(functional, _decompositions())(*(x.detach() for x in examples))
        return translate(module)

    try:
        return in_clean_state(run)
    except UnsupportedOperation as error:
        raise NotImplementedError(f"{name}: {error}") from None
    except (RuntimeError, TypeError, IndexError) as error:
        raise RuntimeError(
            f"{name} cannot be traced as an elementwise formula. Inputs and float parameters are "
            "0-d tensors while tracing: use torch.where instead of `if`, torch functions instead "
            f"of `math`, and no shapes or indexing. The cause: {error}"
        ) from error


def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions, get_decompositions

    aten = torch.ops.aten
    table: dict[Any, Callable[..., Any]] = dict(core_aten_decompositions())
    extra = [aten.clamp, aten.elu, aten.gelu, aten.hardtanh, aten.leaky_relu, aten.relu]
    table |= get_decompositions(extra)
    # `translate` has its own rule for each of these.
    for own in (aten.detach, aten.sigmoid_backward, aten.ones_like, aten.zeros_like):
        table.pop(own.default, None)
    return table
