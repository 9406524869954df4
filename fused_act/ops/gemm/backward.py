"""The backward of ``linear_act`` and ``mlp``, and what it saves.

One kernel computes the first projections, but autograd sees the graph that F.linear would leave:

    x ─ _InputGradient ┬ _Projection (gate) ┬ _Output (the activation, and any last projection)
                       └ _Projection (up) ──┘

A single weight's ``_Projection`` takes x itself. Each weight joins at a node with one output, and
each node computes only what this backward pass asks for. Pipelining's split backward needs both.

csrc_registry/gemm_autograd.h records the same graph. A checkpoint may run its forward in one and
its recomputation in the other, so both must save the same tensors in the same order.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_act.backends.problems import Tensors
from fused_act.formula.variants import Formula, Math
from fused_act.internals import pytorch
from fused_act.ops.checks import needs_gradient
from fused_act.ops.encoding import DecodedActivation, op_of
from fused_act.ops.gemm import gemm_ops
from fused_act.ops.gemm.gemm_ops import LINEAR_ACT_FOR_BACKWARD, GemmOp
from fused_act.ops.gemm.operands import (
    BackwardOperands,
    MlpOperands,
    PairedOperands,
    as_matrix,
    is_transposed,
    linear,
    weight_gradient,
)
from fused_act.ops.plans import Options, Plan

# In older versions, holding a Python Function's node does not keep it alive.
NODES_OWN_THEMSELVES = torch.__version__ >= "2.14"
# A bias's gradient is summed in the kernel that writes its pre-activation's. It reaches the bias's
# own node as this attribute of that gradient.
_COLUMN_SUMS = "_fused_act_column_sums"


class _Setup(NamedTuple):
    """What the backward knows of its forward, besides the saved tensors."""

    options: Options
    formula: Formula
    recompute: bool
    weights: int  # of the first projections
    sums_biases: bool  # whether a bias of theirs requires grad
    last_is_transposed: bool  # A saved-tensor hook may give w_out back in another layout.


def recorder(
    linear_act: GemmOp,
    example: MlpOperands,
    options: Options,
    learnable: Tensors = (),
    planned: bool = False,
) -> Plan:
    """Returns a forward that records autograd's graph, for operands like the example.

    If it is ``planned``, its GEMM skips the dispatcher.
    """
    options = dict(options)
    recompute, formula = options.pop("recompute", False), op_of(options)._signature.formula
    # If only the last projection requires grad, the value is all that the backward needs.
    before_last = *example._replace(w_out=None, b_out=None), *learnable
    frozen = not recompute and not needs_gradient(before_last)
    op = linear_act if frozen or recompute or formula.saves_output else LINEAR_ACT_FOR_BACKWARD

    def through_dispatcher(operands: MlpOperands) -> list[Tensor]:
        return op.dispatch((*operands, *learnable), options)

    project = op.make_plan(example, options) if planned else through_dispatcher
    if frozen:
        return lambda operands: [linear(project(operands)[0], operands.w_out, operands.b_out)]
    sums_biases = needs_gradient([example.b_in, example.b_up])
    transposed = example.w_out is not None and is_transposed(example.w_out)
    setup = _Setup(options, formula, recompute, len(example.projections), sums_biases, transposed)
    return functools.partial(_forward, setup, project, learnable)


def _forward(setup: _Setup, project: Plan, learnable: Tensors, operands: Any) -> list[Tensor]:
    x, w_in, b_in, w_up, b_up, w_out, b_out, _ = operands
    if x.ndim > 2 and not x.is_contiguous():  # F.linear would save a copy too
        x = as_matrix(x).view(x.shape)
        operands = operands._replace(x=x)
    with torch.set_grad_enabled(False):
        *computed, value = project(operands)
    # F.linear saves views, which keep their memory when something assigns to a tensor's .data.
    w_in, saved_x = w_in[...], x if x.ndim == 2 else x[...]
    if w_up is None:
        result = computed[0] if computed else placeholder(value, w_in)
        preactivations = [_Projection.apply((result, saved_x, True), x, w_in, b_in)]
    else:
        w_up = w_up[...]
        preactivations = computed or [placeholder(value, w_in) for _ in range(2)]
        if x.requires_grad:
            known = preactivations, setup.options["backend"], w_in, w_up
            preactivations = [*_InputGradient.apply(known, x)]
        for i, (w, b) in enumerate(((w_in, b_in), (w_up, b_up))):
            if w.requires_grad or (b is not None and b.requires_grad):
                source = preactivations[i]
                preactivations[i] = _Projection.apply(
                    (source.detach(), saved_x, False), source, w, b
                )
    to_recompute = None
    if setup.recompute:
        b_in, b_up = (b if b is None else b[...] for b in (b_in, b_up))
        to_recompute = MlpOperands(saved_x, w_in, b_in, w_up, b_up)
    w_out = w_out if w_out is None else w_out[...]
    # A checkpoint stops recomputing once all is saved, which a Function does only when it returns.
    # In a node of its own, the last matmul is skipped then, as eager's is.
    apart = w_out is not None and pytorch.saved_tensors_are_hooked()
    result, _ = _Output.apply(
        (setup, value, to_recompute, apart), w_out, b_out, *preactivations, *learnable
    )
    return [LastMatmul.apply(lambda: linear(value, w_out, b_out), result) if apart else result]


def placeholder(like: Tensor, weight: Tensor) -> Tensor:
    """Takes the place, in autograd's graph, of a projection's result that is not saved."""
    return like.new_empty_strided((*like.shape[:-1], weight.shape[0]), [0] * like.ndim)


# Each Function's first argument is a tuple, whose tensors are not inputs to autograd. One that is
# saved keeps its own history, through which a second derivative finds its way.


class _InputGradient(pytorch.SingleLevelFunction):
    """Sums the gate's and the up's share in one GEMM, where autograd would add a pass."""

    @staticmethod
    def forward(ctx: Any, known: Any, x: Tensor) -> tuple[Tensor, ...]:
        preactivations, ctx.backend, *weights = known
        ctx.save_for_backward(*weights)
        ctx.set_materialize_grads(False)
        return tuple(preactivations)

    @staticmethod
    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        terms = [(g, weight) for g, weight in zip(grads, ctx.saved_tensors) if g is not None]
        with pytorch.without_autocast():
            if len(terms) < 2:
                return None, _input_gradient(*terms[0]) if terms else None
            operands = PairedOperands(*terms[0], *terms[1])
            return None, gemm_ops.PAIRED_MATMUL(operands, activation="linear", backend=ctx.backend)


class _Projection(pytorch.SingleLevelFunction):
    """F.linear's backward. Unless its ``source`` is x, it hands its gradient on unchanged."""

    @staticmethod
    def forward(ctx: Any, known: Any, source: Tensor, weight: Tensor, bias: Any) -> Any:
        result, x, ctx.from_x = known
        ctx.transposed = is_transposed(weight)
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
                (_input_gradient(grad, weight) if needs_source else None) if ctx.from_x else grad,
                weight_gradient(grad, x, ctx.transposed) if needs_weight else None,
                _column_sums(grad) if needs_bias else None,
            )


class _Output(pytorch.SingleLevelFunction):
    """Its inputs are any last projection's tensors, the pre-activations, and the activation's."""

    @staticmethod
    def forward(ctx: Any, known: Any, w_out: Any, b_out: Any, *tensors: Tensor) -> Any:
        ctx.setup, value, to_recompute, apart = known
        weights = ctx.setup.weights
        if to_recompute:
            saved = to_recompute
        elif ctx.setup.formula.saves_output:
            saved, ctx.placeholder = (value,), tensors[0]
        else:
            saved = tensors[:weights]
        # An empty output, which owns this node once it is unpacked.
        owner = None if NODES_OWN_THEMSELVES else saved[0].new_empty(0)
        ctx.save_for_backward(w_out, owner, *tensors[weights:], *saved)
        ctx.set_materialize_grads(False)
        if w_out is None:
            return value, owner
        # Detached, as F.linear may give a view, which callers could then not update in place.
        result = placeholder(value, w_out) if apart else linear(value, w_out, b_out).detach()
        return result, owner

    @staticmethod
    @pytorch.hidden_from_dynamo
    def backward(ctx: Any, incoming: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if (grad := incoming) is None:
            return (None,) * len(ctx.needs_input_grad)
        setup, (w_out, owner, *rest) = ctx.setup, ctx.saved_tensors
        needed = pytorch.gradients_needed(ctx)
        needs_w_out, needs_b_out, *needs = needed[1:]
        trainable = needs[setup.weights :]
        learnable, saved = rest[: len(trainable)], rest[len(trainable) :]
        options = {**setup.options, "learnable": learnable}
        check_formula(setup.formula, options)
        w_out_grad = b_out_grad = None
        with pytorch.without_autocast():
            if w_out is None:
                gradients = _activation(options).backward(grad, saved, trainable)
            else:
                if setup.formula.saves_output and not setup.recompute and torch.is_grad_enabled():
                    # The value was saved without a history, which a second derivative needs.
                    known = setup, saved[0].detach(), None, False
                    saved = [_Output.apply(known, None, None, ctx.placeholder, *learnable)[0]]
                grad = grad.contiguous()  # once, for all of its uses
                gradients, w_out_grad = _through_last_projection(
                    setup, grad, w_out, saved, options, needs, needs_w_out
                )
                b_out_grad = as_matrix(grad).sum(0) if needs_b_out else None
        if owner is not None and pytorch.backward_may_be_split():
            # Between its halves it keeps each node's incoming gradient, but lets the graph go.
            skips_any = needed != list(ctx.needs_input_grad)
            for tensor in (*gradients[: setup.weights], *[incoming] * skips_any):
                vars(tensor)["_fused_act_graph"] = owner
        found = iter(gradients)
        own = [next(found, None) if need else None for need in [True] * setup.weights + trainable]
        return None, w_out_grad, b_out_grad, *own


class LastMatmul(pytorch.SingleLevelFunction):
    """Computes an MLP's result, and hands its gradient to the placeholder."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], _placeholder: Tensor) -> Tensor:
        return compute().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _activation(options: Options) -> DecodedActivation:
    return DecodedActivation.decode(options, options["learnable"])


def check_formula(then: Formula, options: Options) -> None:
    """The GEMM ops know an activation by its name alone."""
    now = op_of(options)._signature.formula

    def meaning(formula: Formula) -> object:
        given = _activation(options).options
        variant, scalars = formula.select(given)
        named = [parameter.name for parameter in formula.parameters if parameter.name in given]
        return formula.saves_output, named, scalars, Math(variant, output_mask=()).steps

    if now is not then and meaning(now) != meaning(then):
        raise RuntimeError(f"{now.name} was defined again after this forward. Repeat the forward.")


def _through_last_projection(
    setup: _Setup,
    grad: Tensor,
    w_out: Tensor,
    saved: Tensors,
    options: Options,
    needs: list[bool],
    needs_w_out: bool,
) -> tuple[list[Tensor], Tensor | None]:
    """The gradients of the pre-activations and the activation's tensors, and that of ``w_out``."""
    gradients: list[Tensor] = []
    if not (any(needs) or needs_w_out):
        return gradients, None
    value = saved[0] if setup.formula.saves_output else None
    if setup.recompute:
        *saved, value = LINEAR_ACT_FOR_BACKWARD(MlpOperands(*saved)._replace(after=grad), **options)
        saved = [value] if setup.formula.saves_output else saved
    if any(needs):
        return_value = needs_w_out and value is None
        operands = BackwardOperands(grad, w_out, *saved)
        # A second derivative needs sums with a history, and Dynamo cannot trace the attribute.
        biased = setup.sums_biases and not (torch.is_grad_enabled() or is_dynamo_compiling())
        mask = [biased, *needs[setup.weights :]]
        op = gemm_ops.MLP_BACKWARD_SUMS if any(mask) else gemm_ops.MLP_BACKWARD
        extras: Options = {"output_mask": mask} if any(mask) else {}
        results = iter(op(operands, **options, **extras, return_value=return_value))
        gradients = [next(results) for _ in saved]
        value = next(results) if return_value else value
        for gradient in gradients if biased else ():
            sums = next(results)
            if not gradient.is_inference():  # whose changes no version would show
                vars(gradient)[_COLUMN_SUMS] = sums, pytorch.version_of(gradient)
        parameters = itertools.compress(options["learnable"], mask[1:])
        gradients += [result.to(parameter.device) for parameter, result in zip(parameters, results)]
    if not needs_w_out:
        return gradients, None
    value = _activation(options).forward(saved) if value is None else value
    return gradients, weight_gradient(grad, value, setup.last_is_transposed)


def _input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return (as_matrix(grad) @ weight).view(*grad.shape[:-1], weight.shape[-1])


def _column_sums(grad: Tensor) -> Tensor:
    """Those that came with the gradient hold unless autograd has added another to it in place."""
    if not is_dynamo_compiling() and (found := vars(grad).pop(_COLUMN_SUMS, None)):
        sums: Tensor = found[0]
        if found[1] == pytorch.version_of(grad):
            return sums
    return as_matrix(grad).sum(0)
