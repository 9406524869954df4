"""The backward of ``linear_act`` and ``mlp``, and what it keeps.

One kernel computes the first layer, but autograd sees the graph that F.linear would leave:

    x ─ _InputGradient ┬ _Projection (gate) ┬ _Output (the activation, and any last projection)
                       └ _Projection (up) ──┘

A single weight's ``_Projection`` takes x itself. Each weight joins at a node with one output, and
each node computes only what this backward pass asks for. Pipelining's split backward needs both.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends.problems import Tensors
from fused_act.formula.variants import Formula, Math
from fused_act.internals import pytorch
from fused_act.ops.encoding import DecodedActivation, op_of
from fused_act.ops.family import call
from fused_act.ops.gemm import execution
from fused_act.ops.gemm.operands import BLOCK, LAYER, Block, linear
from fused_act.ops.pointwise.autograd import needs_gradient

_Forward = Callable[[Any], Tensor]
# From an op's tensors and options, the forward of any tensors like those. If ``planned``, that
# skips the dispatcher.
Prepare = Callable[[Any, Mapping[str, Any], bool], _Forward]

# In older versions, holding a Python Function's node does not keep it alive.
_NODES_OWN_THEMSELVES = torch.__version__ >= "2.14"


class _Setup(NamedTuple):
    """All of a forward but its tensors."""

    options: Mapping[str, Any]
    formula: Formula
    recompute: bool
    weights: int  # of the first layer
    project: execution.Plan  # gives any pre-activations to keep, and then the value


def prepare_linear_act(example: Any, options: Mapping[str, Any], planned: bool) -> _Forward:
    absent = [None] * (LAYER - len(example))
    setup = _set_up([*example, *absent], options, planned)
    return lambda tensors: _forward(setup, None, None, (*tensors, *absent))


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
        return _forward(setup, w_out, b_out, (x, w_in, b_in, *others))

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
    return _Setup(options, formula, recompute, 1 if example[3] is None else 2, project)


def _forward(setup: _Setup, w_out: Any, b_out: Any, tensors: tuple[Any, ...]) -> Tensor:
    x, weight, bias, up_weight, up_bias, *learnable = tensors
    if x.ndim > 2 and not x.is_contiguous():  # a copy, where F.linear would save one
        x = _rows(x).view(x.shape)
    with torch.set_grad_enabled(False):
        *kept, value = setup.project((x, *tensors[1:]))
    # F.linear saves views, which keep their memory when something assigns to a tensor's .data.
    weight, saved_x = weight[...], x if x.ndim == 2 else x[...]
    if up_weight is None:
        result = kept[0] if kept else _placeholder(value, weight)
        preactivations = [_Projection.apply((result, saved_x, True), x, weight, bias)]
    else:
        up_weight = up_weight[...]
        preactivations = kept or [_placeholder(value, weight) for _ in range(2)]
        if x.requires_grad:
            preactivations = [*_InputGradient.apply((preactivations, weight, up_weight), x)]
        for i, (w, b) in enumerate(((weight, bias), (up_weight, up_bias))):
            if w.requires_grad or (b is not None and b.requires_grad):
                source = preactivations[i]
                preactivations[i] = _Projection.apply(
                    (source.detach(), saved_x, False), source, w, b
                )
    layer: tuple[Any, ...] = ()
    if setup.recompute:
        bias, up_bias = (b if b is None else b[...] for b in (bias, up_bias))
        layer = saved_x, weight, bias, up_weight, up_bias
    w_out = w_out if w_out is None else w_out[...]
    # A checkpoint stops recomputing once all is saved, which a Function does only when it returns.
    # Being apart, the last product is skipped then, as eager's is.
    apart = w_out is not None and pytorch.saved_tensors_are_hooked()
    result, _ = _Output.apply(
        (setup, value, layer, apart), w_out, b_out, *preactivations, *learnable
    )
    return _LastProduct.apply((value, w_out, b_out), result) if apart else result  # type: ignore[no-any-return]


def _placeholder(like: Tensor, weight: Tensor) -> Tensor:
    """Stands in autograd's graph for a projection's result that is not kept."""
    return like.new_empty_strided((*like.shape[:-1], weight.shape[0]), [0] * like.ndim)


# Each Function's first argument is a tuple, whose tensors are no inputs to autograd. One that is
# saved keeps its own history, through which a second derivative finds its way.


class _InputGradient(pytorch.SingleLevelFunction):
    """Sums the gate's and the up's share in the second GEMM, where autograd would add a pass."""

    @staticmethod
    def forward(ctx: Any, known: Any, x: Tensor) -> tuple[Tensor, ...]:
        preactivations, *weights = known
        ctx.save_for_backward(*weights)
        ctx.set_materialize_grads(False)
        return tuple(preactivations)

    @staticmethod
    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        terms = [(g, weight) for g, weight in zip(grads, ctx.saved_tensors) if g is not None]
        with pytorch.without_autocast():
            return None, _input_gradient(*terms) if terms else None


class _Projection(pytorch.SingleLevelFunction):
    """F.linear's backward. Unless its ``source`` is x, it hands its gradient on unchanged."""

    @staticmethod
    def forward(ctx: Any, known: Any, source: Tensor, weight: Tensor, bias: Any) -> Any:
        result, x, ctx.from_x = known
        _, needs_source, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(
            x if needs_weight else None, weight if needs_source and ctx.from_x else None
        )
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        _, needs_source, needs_weight, needs_bias = pytorch.gradients_needed(ctx)
        with pytorch.without_autocast():
            return (
                None,
                (_input_gradient((grad, weight)) if needs_source else None) if ctx.from_x else grad,
                _rows(grad).T @ _rows(x) if needs_weight else None,
                _rows(grad).sum(0) if needs_bias else None,
            )


class _Output(pytorch.SingleLevelFunction):
    """Its inputs are any last projection's tensors, the pre-activations, and the activation's."""

    @staticmethod
    def forward(ctx: Any, known: Any, w_out: Any, b_out: Any, *tensors: Tensor) -> Any:
        ctx.setup, value, layer, apart = known
        weights = ctx.setup.weights
        if layer:
            kept = layer
        elif ctx.setup.formula.saves_output:
            kept, ctx.placeholder = (value,), tensors[0]
        else:
            kept = tensors[:weights]
        # An empty output, which owns this node once it is unpacked.
        owner = None if _NODES_OWN_THEMSELVES else kept[0].detach()[:0]
        ctx.save_for_backward(w_out, owner, *tensors[weights:], *kept)
        ctx.set_materialize_grads(False)
        if w_out is None:
            return value, owner
        # Detached, as F.linear may give a view, which callers could then not update in place.
        result = _placeholder(value, w_out) if apart else linear(value, w_out, b_out).detach()
        return result, owner

    @staticmethod
    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, incoming: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if (grad := incoming) is None:
            return (None,) * len(ctx.needs_input_grad)
        setup, (w_out, owner, *saved) = ctx.setup, ctx.saved_tensors
        needed = pytorch.gradients_needed(ctx)
        needs_w_out, needs_b_out, *needs = needed[1:]
        learning = needs[setup.weights :]
        learnable, kept = saved[: len(learning)], saved[len(learning) :]
        options = {**setup.options, "learnable": learnable}
        _check_formula(setup.formula, options)
        w_out_grad = b_out_grad = None
        with pytorch.without_autocast():
            if w_out is None:
                gradients = _activation(options).backward(grad, kept, learning)
            else:
                if setup.formula.saves_output and not setup.recompute and torch.is_grad_enabled():
                    # The value was saved without a history, which a second derivative needs.
                    known = setup, kept[0].detach(), (), False
                    kept = [_Output.apply(known, None, None, ctx.placeholder, *learnable)[0]]
                grad = grad.contiguous()  # once, for all of its uses
                gradients, w_out_grad = _through_last_layer(
                    setup, grad, w_out, kept, options, needs, needs_w_out
                )
                b_out_grad = _rows(grad).sum(0) if needs_b_out else None
        if owner is not None and pytorch.backward_may_be_split():
            # Between its halves it keeps each node's incoming gradient, but lets the graph go.
            skips_any = needed != list(ctx.needs_input_grad)
            for tensor in (*gradients[: setup.weights], *[incoming] * skips_any):
                vars(tensor)["_fused_act_graph"] = owner
        found = iter(gradients)
        own = [
            next(found, None) if output_mask else None
            for output_mask in [True] * setup.weights + learning
        ]
        return None, w_out_grad, b_out_grad, *own


class _LastProduct(pytorch.SingleLevelFunction):
    """Computes an MLP's result, and hands its gradient to the placeholder."""

    @staticmethod
    def forward(ctx: Any, known: Any, placeholder: Tensor) -> Tensor:
        return linear(*known).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _activation(options: Mapping[str, Any]) -> DecodedActivation:
    return DecodedActivation.decode(options, options["learnable"])


def _check_formula(then: Formula, options: Mapping[str, Any]) -> None:
    """The fused products know an activation by its name alone."""
    now = op_of(options)._signature.formula

    def meaning(formula: Formula) -> object:
        variant, scalars = formula.select(_activation(options).options)
        return formula.saves_output, scalars, Math(variant, output_mask=()).steps

    if now is not then and meaning(now) != meaning(then):
        raise RuntimeError(f"{now.name} was defined again after this forward. Repeat the forward.")


def _through_last_layer(
    setup: _Setup,
    grad: Tensor,
    w_out: Tensor,
    kept: Tensors,
    options: Mapping[str, Any],
    needs: list[bool],
    needs_w_out: bool,
) -> tuple[list[Tensor], Tensor | None]:
    """The gradients of the pre-activations and the activation's tensors, and that of ``w_out``."""
    gradients: list[Tensor] = []
    if not (any(needs) or needs_w_out):
        return gradients, None
    value = kept[0] if setup.formula.saves_output else None
    if setup.recompute:
        *kept, value = call("_linear_act_for_backward", *kept, grad, **options)
        kept = [value] if setup.formula.saves_output else kept
    if any(needs):
        extras: dict[str, Any] = {"return_value": needs_w_out and value is None}
        # The GEMM's epilogue has no sums, and the elementwise kernel does.
        if any(learning := needs[setup.weights :]):
            gradients = _activation(options).backward(grad @ w_out, kept, learning, **extras)
        else:
            gradients = call("_mlp_backward", grad, w_out, *(*kept, None)[:2], **options, **extras)
        value = gradients.pop() if extras["return_value"] else value
    if not needs_w_out:
        return gradients, None
    value = _activation(options).forward(kept) if value is None else value
    return gradients, _rows(grad).T @ _rows(value)


def _input_gradient(first: tuple[Tensor, Tensor], *others: tuple[Tensor, Tensor]) -> Tensor:
    """The sum of ``grad @ weight`` over such pairs."""
    total = _rows(first[0]) @ first[1]
    for grad, weight in others:
        # In place spares a copy, but FlopCounterMode would not count it.
        add = total.addmm if pytorch.dispatch_modes_active() else total.addmm_
        total = add(_rows(grad), weight)
    return total.view(*first[0].shape[:-1], total.shape[-1])


def _rows(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
