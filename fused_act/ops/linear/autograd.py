"""The backward of ``linear_act`` and ``mlp``, and what it keeps."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends.job import Tensors
from fused_act.formula.definition import Formula, Math
from fused_act.ops import internals
from fused_act.ops.activation import Activation, call, op_of, saves_output
from fused_act.ops.autograd import needs_gradient
from fused_act.ops.calls import given
from fused_act.ops.linear.calls import BLOCK, LAYER, Block, Layer, linear


def linear_act(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    tensors = *Layer(*arguments[:LAYER]), *arguments[LAYER:]
    return [_Function.apply(options, False, None, None, *tensors)[0]]


def mlp(arguments: Any, options: Mapping[str, Any]) -> list[Tensor]:
    block, learnable, options = Block(*arguments[:BLOCK]), arguments[BLOCK:], dict(options)
    recompute, tensors = options.pop("recompute", False), (*block.layer, *learnable)
    if not needs_gradient(tensors) and not recompute:
        # Only the last layer learns, and the value is all that it needs.
        value = call("linear_act", *block.layer, learnable=learnable, **options)
        return [linear(value, block.w_out, block.b_out)]
    outputs = _Function.apply(options, recompute, block.w_out, block.b_out, *tensors)
    return [_LastProduct.apply(*outputs[:2])]


def _project(layer: Layer, options: Mapping[str, Any], keeps: bool) -> tuple[Tensors, Tensor]:
    """What the activation's backward needs, if asked, and the value."""
    if keeps and not saves_output(options):
        *preactivations, value = call("_linear_act_for_backward", *layer, None, **options)
        return preactivations, value
    value = call("linear_act", *layer, **options)
    return [value] * keeps, value


class _Function(torch.autograd.Function):
    """A layer, and the backward of the last projection if there is one.

    It returns the value, or the arguments of ``_LastProduct``. What it keeps it also returns, so
    that a second derivative can find its way back through that.
    """

    @staticmethod
    def forward(
        ctx: Any, options: Any, recompute: bool, w_out: Any, b_out: Any, *tensors: Any
    ) -> tuple[Any, ...]:
        layer, learnable = Layer(*tensors[:LAYER]), tensors[LAYER:]
        needed = Layer(*ctx.needs_input_grad[4 : 4 + LAYER])
        kept, value = _project(layer, {**options, "learnable": learnable}, keeps=not recompute)
        if not recompute:
            weights = (layer.weight, layer.up_weight) if needed.x else (None, None)
            x = layer.x if needed.weight or needed.up_weight else None
            tensors = x, weights[0], None, weights[1], None, *learnable
        ctx.save_for_backward(w_out, *tensors, *kept)
        ctx.options, ctx.weights = options, len(layer.weights)
        ctx.formula = op_of(options)._signature.formula
        ctx.set_materialize_grads(False)
        if w_out is None:
            return value, None, *[tensor for tensor in kept if tensor is not value]
        shape = (*value.shape[:-1], w_out.shape[0])
        stand_in = value.new_empty_strided(shape, [0] * len(shape))
        return stand_in, lambda: linear(value, w_out, b_out), *kept

    @staticmethod
    @internals.hidden_from_dynamo
    def backward(
        ctx: Any, grad: Tensor | None, _: None, *kept_grads: Tensor | None
    ) -> tuple[Any, ...]:
        w_out, *saved = ctx.saved_tensors
        needs_w_out, needs_b_out, *needs = ctx.needs_input_grad[2:]
        layer, kept, learning = Layer(*saved[:LAYER]), saved[len(needs) :], needs[LAYER:]
        options = {**ctx.options, "learnable": saved[LAYER : len(needs)]}
        _check_formula(ctx.formula, options)
        with internals.without_autocast():
            w_out_grad = b_out_grad = None
            # Those of the pre-activations, and then of the activation's tensors that learn.
            gradients: Sequence[Tensor] = []
            if grad is not None and w_out is None:
                gradients = _activation(options).backward(grad, kept, learning)
            elif grad is not None:
                grad = grad.contiguous()  # once, for all of its uses
                gradients, w_out_grad = _through_last_layer(
                    grad, w_out, layer, kept, options, needs, needs_w_out
                )
                b_out_grad = _rows(grad).sum(0) if needs_b_out else None
            if given(*kept_grads):
                gradients = _add_second_order(gradients, kept_grads, kept, options, learning)
            own = _layer_gradients(gradients[: ctx.weights], layer, needs)
        learned = iter(gradients[ctx.weights :])
        own += [next(learned, None) if learns else None for learns in learning]
        return None, None, w_out_grad, b_out_grad, *own


class _LastProduct(torch.autograd.Function):
    """Computes an MLP's result, and hands its gradient to the stand-in.

    A checkpoint stops recomputing once all is saved, which a Function does only when it returns.
    Being apart, this product is skipped then, as eager's is.
    """

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, product: Callable[[], Tensor]) -> Tensor:
        # Detached, as F.linear may give a view, which callers could then not update in place.
        return product().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _activation(options: Mapping[str, Any]) -> Activation:
    return Activation.decode(options, options["learnable"])


def _check_formula(then: Formula, options: Mapping[str, Any]) -> None:
    """The fused products know an activation by its name alone."""
    now = op_of(options)._signature.formula

    def meaning(formula: Formula) -> object:
        variant, scalars = formula.select(_activation(options).options)
        return formula.saves_output, scalars, Math(variant, wanted=()).steps

    if now is not then and meaning(now) != meaning(then):
        raise RuntimeError(f"{now.name} was defined again after this forward. Repeat the forward.")


def _through_last_layer(
    grad: Tensor,
    w_out: Tensor,
    layer: Layer,
    kept: Tensors,
    options: Mapping[str, Any],
    needs: list[bool],
    needs_w_out: bool,
) -> tuple[Tensors, Tensor | None]:
    """The activation's gradients, and that of ``w_out``."""
    value = kept[0] if kept and saves_output(options) else None
    if not kept and (any(needs) or needs_w_out):
        *kept, value = call("_linear_act_for_backward", *layer, grad, **options)
        kept = [value] if saves_output(options) else kept
    gradients, learning = [], needs[LAYER:]
    if any(needs):
        extras: dict[str, Any] = {"return_value": needs_w_out and value is None}
        if any(learning):  # the GEMM's epilogue has no sums, and the elementwise kernel does
            gradients = _activation(options).backward(grad @ w_out, kept, learning, **extras)
        else:
            gradients = call("_mlp_backward", grad, w_out, *(*kept, None)[:2], **options, **extras)
        value = gradients.pop() if extras["return_value"] else value
    return gradients, _rows(grad).T @ _rows(value) if needs_w_out and value is not None else None


def _add_second_order(
    gradients: Tensors,
    kept_grads: Sequence[Any],
    kept: Tensors,
    options: Mapping[str, Any],
    learning: list[bool],
) -> list[Tensor]:
    extras = [torch.zeros_like(t) if grad is None else grad for grad, t in zip(kept_grads, kept)]
    if saves_output(options):
        extras = _activation(options).backward(extras[0], kept, learning)
    sums = [a + b for a, b in zip(gradients, extras)]
    return [*sums, *gradients[len(sums) :], *extras[len(sums) :]]


def _layer_gradients(gradients: Sequence[Any], layer: Layer, needs: list[bool]) -> list[Any]:
    """In the order of a layer's tensors. A frozen one costs no product."""
    results: list[Tensor | None] = [None] * len(layer)
    for i, gradient in enumerate(map(_rows, gradients)):
        weight, bias = 1 + 2 * i, 2 + 2 * i
        if needs[weight]:
            results[weight] = gradient.T @ _rows(layer.x)
        if needs[bias]:
            results[bias] = gradient.sum(0)
    if needs[0] and gradients:
        total = _rows(gradients[0]) @ layer.weight
        if layer.up_weight is not None:
            # In place spares a copy, but FlopCounterMode would not count it.
            add = total.addmm if internals.dispatch_modes_active() else total.addmm_
            total = add(_rows(gradients[1]), layer.up_weight)
        results[0] = total.view(*gradients[0].shape[:-1], total.shape[-1])
    return results


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
