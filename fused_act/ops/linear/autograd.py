"""The backward of ``linear_act`` and ``mlp``, and what it keeps."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends.job import Tensors
from fused_act.formula.definition import Formula, Math
from fused_act.ops import internals
from fused_act.ops.activation import Activation, call, op_of, saves_output
from fused_act.ops.autograd import needs_gradient
from fused_act.ops.calls import given
from fused_act.ops.linear import execution
from fused_act.ops.linear.calls import BLOCK, LAYER, Block, Layer, linear

_Forward = Callable[[Any], Tensor]
# From an op's tensors and options, the forward of any tensors like those. If ``planned``, that
# skips the dispatcher.
Prepare = Callable[[Any, Mapping[str, Any], bool], _Forward]


class _Setup(NamedTuple):
    """All of a forward but its tensors."""

    options: Mapping[str, Any]
    formula: Formula
    recompute: bool
    project: execution.Plan  # gives any pre-activations to keep, and then the value


def prepare_linear_act(example: Any, options: Mapping[str, Any], planned: bool) -> _Forward:
    setup, absent = _set_up(example, options, planned), [None] * (LAYER - len(example))
    return lambda tensors: _Function.apply(setup, None, None, *tensors, *absent)[0]


def prepare_mlp(example: Any, options: Mapping[str, Any], planned: bool) -> _Forward:
    absent: list[Any] = [None] * (BLOCK - len(example))
    first = *Block(*example[:BLOCK]).layer, *example[BLOCK:]
    # If only the last layer learns, the value is all that it needs.
    frozen = not needs_gradient(first) and not options.get("recompute")
    setup = _set_up(first, options, planned, value_only=frozen)

    def mlp(tensors: Sequence[Any]) -> Any:
        x, w_in, w_out, b_in, b_out, *others = [*tensors, *absent]
        if frozen:
            return linear(setup.project((x, w_in, b_in, *others))[0], w_out, b_out)
        result, product, *_ = _Function.apply(setup, w_out, b_out, x, w_in, b_in, *others)
        return result if product is None else _LastProduct.apply(result, product)

    return mlp


def _set_up(
    example: Any, options: Mapping[str, Any], planned: bool, value_only: bool = False
) -> _Setup:
    options = dict(options)
    recompute, formula = options.pop("recompute", False), op_of(options)._signature.formula
    keeps = not (value_only or recompute or formula.saves_output)

    def through_op(tensors: Any) -> Any:
        layer, learnable = tensors[:LAYER], tensors[LAYER:]
        if keeps:
            return call("_linear_act_for_backward", *layer, None, learnable=learnable, **options)
        return [call("linear_act", *layer, learnable=learnable, **options)]

    executor = execution.KEEPING if keeps else execution.LAYER
    project = executor.plan(example, options) if planned else through_op
    return _Setup(options, formula, recompute, project)


class _Function(internals.SingleLevelFunction):
    """A layer, and the last projection if there is one.

    It returns the result and None, or the arguments of ``_LastProduct``. What it keeps it also
    returns, so that a second derivative can find its way back through that.
    """

    @staticmethod
    def forward(ctx: Any, setup: _Setup, w_out: Any, b_out: Any, *tensors: Any) -> tuple[Any, ...]:
        *kept, value = setup.project(tensors)
        x, weight, _, up_weight, _, *learnable = tensors
        ctx.setup, ctx.weights = setup, 1 if up_weight is None else 2
        if not setup.recompute:
            needs_x, needs_weight, _, needs_up_weight = ctx.needs_input_grad[3:7]
            x = x if needs_weight or needs_up_weight else None
            weights = (weight, None, up_weight, None) if needs_x else (None,) * 4
            tensors, kept = (x, *weights, *learnable), kept or [value]
        ctx.save_for_backward(w_out, *tensors, *kept)
        ctx.set_materialize_grads(False)
        if w_out is None:
            return value, None, *[tensor for tensor in kept if tensor is not value]
        # Detached, as F.linear may give a view, which callers could then not update in place.
        if not internals.saved_tensors_are_hooked():
            return linear(value, w_out, b_out).detach(), None, *kept
        shape = (*value.shape[:-1], w_out.shape[0])
        stand_in = value.new_empty_strided(shape, [0] * len(shape))
        return stand_in, lambda: linear(value, w_out, b_out).detach(), *kept

    @staticmethod
    @internals.hidden_from_dynamo
    def backward(
        ctx: Any, grad: Tensor | None, _: None, *kept_grads: Tensor | None
    ) -> tuple[Any, ...]:
        w_out, *saved = ctx.saved_tensors
        needs_w_out, needs_b_out, *needs = ctx.needs_input_grad[1:]
        layer, kept, learning = Layer(*saved[:LAYER]), saved[len(needs) :], needs[LAYER:]
        options = {**ctx.setup.options, "learnable": saved[LAYER : len(needs)]}
        _check_formula(ctx.setup.formula, options)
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
        return None, w_out_grad, b_out_grad, *own


class _LastProduct(internals.SingleLevelFunction):
    """Computes an MLP's result, and hands its gradient to the stand-in.

    A checkpoint stops recomputing once all is saved, which a Function does only when it returns.
    Being apart, this product is skipped then, as eager's is.
    """

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, product: Callable[[], Tensor]) -> Tensor:
        return product()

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
