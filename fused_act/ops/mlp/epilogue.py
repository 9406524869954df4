"""What follows a GEMM's K loop, and how it runs where the GEMM's kernel cannot take it."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.aten_grouped import wide
from fused_act.backends.low_rank import Product, Term
from fused_act.backends.operands import Operand
from fused_act.backends.problems import PointwiseProblem
from fused_act.backends.program import ByToken
from fused_act.ops.checks import given
from fused_act.ops.mlp import casts, low_rank
from fused_act.ops.mlp.casts import Uses
from fused_act.ops.mlp.sorted_rows import SortedRows
from fused_act.ops.mlp.workspace import Workspace

aten = torch.ops.aten


@dataclass(frozen=True)
class Store:
    """Rounds the accumulator."""

    bias: Operand | None = None
    scales: Operand | None = None  # which multiply each rounded row
    dtype: torch.dtype | None = None  # a wider one, which only ATen's GEMMs can give
    ranks: Operand | None = None  # the rank-r activation, or its gradient, that the product is


@dataclass(frozen=True)
class Activate:
    """Has an accumulator for each first projection, and applies the activation to them."""

    biases: Sequence[Operand] = ()
    keeps_preactivations: bool = False
    uses: tuple[Uses, Uses] = (Uses(), Uses())  # of each pre-activation, and of the value


@dataclass(frozen=True)
class Differentiate:
    """The accumulator is the value's gradient, and goes back through the activation."""

    saved: Sequence[Operand]  # the pre-activations, or the value
    # For each first projection: (rows, width), in one buffer or in two. They must be written.
    gradients: Sequence[Operand]
    missing_terms: Sequence[Term] = ()  # that the saved tensors lack
    scales: Operand | None = None  # which multiplied each row of the value
    # What else is needed: the value, products of it, and reductions of gradients.
    value: bool = False
    products: Sequence[Product] = ()
    biases: bool = False
    parameters: Sequence[bool] = ()
    scale_gradient: bool = False
    uses: tuple[Uses, Uses] = (Uses(), Uses())  # of each gradient, and of the value

    def problem(self, work: Workspace, value: bool) -> PointwiseProblem:
        """``value`` says whether the math computes that."""
        scaled, inputs = self.scales is not None, [True] * work.call.activation.formula.arity
        mask = *inputs, *self.parameters, *[self.scale_gradient] * scaled, value
        return work.activation(mask, scaled)

    def computes_value(self, work: Workspace) -> bool:
        return (self.value or bool(self.products)) and not work.call.saves_value


Epilogue = Store | Activate | Differentiate


@dataclass
class Results:
    value: Operand | None = None  # or for ``Store``, the product
    preactivations: Sequence[Operand] = ()
    # The reductions: each first bias's gradient, each needed parameter's, and each row's scale's.
    biases: Sequence[Operand] = ()
    parameters: Sequence[Operand] = ()
    scales: Operand | None = None
    products_left: Sequence[Product] = field(default=())  # that are still to take of the value


def _by_token(work: Workspace, matrices: Sequence[Operand]) -> Sequence[Operand | ByToken]:
    """The activation's tensors broadcast against x's dimensions."""
    needs_them = work.call.parameter_roles and not work.call.is_routed
    return [ByToken(each) for each in matrices] if needs_them else matrices


def _by_part(work: Workspace, terms: Sequence[Term]) -> list[Term]:
    """A packed projection's term is two: the gate's and the up's."""
    if not (terms and work.call.layout):
        return list(terms)
    halves = work.parts([terms[0].factor], 0)
    return [terms[0]._replace(matrix=i, factor=half) for i, half in enumerate(halves)]


def value_of(
    work: Workspace,
    inputs: Sequence[Operand],
    scales: Operand | None = None,
    uses: Uses | None = None,
) -> Operand:
    """If only its rows in FP8 are used, it is computed on demand, as it is or straight into FP8."""
    activation, value = work.call.activation, work.new_rows(work.call.sizes.n)
    keywords = {**activation.options, **({"row_scale": scales} if scales else {})}
    op, operands = activation.op._overload, _by_token(work, inputs)
    fill = functools.partial(work.program.call, op, *operands, returns=[value], **keywords)
    forms = () if uses is None or uses.as_it_is or work.call.parameter_roles else uses.forms
    if forms and not forms[0].transposed:
        work.program.on_demand(fill, value)
        casts.cast_result_of(work, value, forms[0], work.activation(), inputs)
    else:
        fill()
    return value


def activate(
    work: Workspace,
    bases: Sequence[Operand],
    terms: Sequence[Term],
    in_place: bool = False,
    keeps: bool = False,
    uses: Uses | None = None,
) -> Results:
    """Adds the terms and activates. If it ``keeps`` the sums, they replace the bases."""
    if terms and not work.call.parameter_roles:
        parts, own = work.parts(bases), _by_part(work, terms)
        stored = {term.matrix: parts[term.matrix] for term in own if keeps}
        value = stored[len(parts)] = work.new_rows(work.call.sizes.n)
        if low_rank.in_one_pass(work, work.activation(), parts, own, stored):
            return Results(value, bases)
    sums = _with_terms(work, bases, terms, in_place)
    return Results(value_of(work, sums, uses=uses), bases)


def _with_terms(
    work: Workspace, bases: Sequence[Operand], terms: Sequence[Term], in_place: bool
) -> Sequence[Operand]:
    if terms and not in_place:
        bases = [work.program.copy_of(base) for base in bases]
    low_rank.add_terms(work, bases, terms)
    return bases


def differentiate(
    work: Workspace,
    grad: Operand,
    term: Term | None,
    epilogue: Differentiate,
    rows: SortedRows | None,
) -> Results:
    """``grad`` and the term add up to the value's gradient."""
    results = _in_one_pass(work, grad, term, epilogue)
    if results is None:
        saved = _with_terms(work, epilogue.saved, epilogue.missing_terms, in_place=False)
        if term:
            is_input = grad.name in work.call.tensors
            (grad,) = _with_terms(work, [grad], [term], in_place=not is_input)
        results = _in_place_of_op(work, grad, saved, epilogue) or _in_pointwise_op(
            work, grad, saved, epilogue, rows
        )
    if epilogue.biases:
        results.biases = [column_sums(work, each, rows) for each in epilogue.gradients]
    return results


def column_sums(work: Workspace, matrix: Operand, rows: SortedRows | None) -> Operand:
    """A bias's gradient."""
    if rows:
        return rows.sums(matrix)
    like = matrix._replace(shape=matrix.shape[1:], dtype=work.total_dtype(matrix.dtype))
    return work.program.result_of(like, aten.sum.dim_IntList, matrix, [0], dtype=like.dtype)


def _in_one_pass(
    work: Workspace, grad: Operand, term: Term | None, epilogue: Differentiate
) -> Results | None:
    """Adds all terms on the way, and takes the products too if that pays."""
    saved, call = work.parts(epilogue.saved), work.call
    terms = _by_part(work, epilogue.missing_terms)
    terms += [term._replace(matrix=len(saved))] if term else []
    if not terms or call.parameter_roles:
        return None
    # The kernel's results are its matrices with their terms, and then the math's.
    matrices, computes_value = [*saved, grad], epilogue.computes_value(work)
    stored = dict(enumerate(work.parts(epilogue.gradients), len(matrices)))
    place, math = len(matrices) + len(saved), epilogue.problem(work, computes_value)
    products = [each._replace(result=place if computes_value else 0) for each in epilogue.products]
    for taken in [products, []] if products else [[]]:
        left = () if taken else epilogue.products
        is_stored = computes_value and bool(epilogue.value or left)
        value = work.new_rows(call.sizes.n) if is_stored else None
        targets = stored | ({place: value} if value else {})
        if low_rank.in_one_pass(work, math, matrices, terms, targets, taken):
            return Results(value, products_left=left)
    return None


def _in_place_of_op(
    work: Workspace, grad: Operand, saved: Sequence[Operand], epilogue: Differentiate
) -> Results | None:
    """Launches the pointwise op's kernel, so that a pair's gradients can share one buffer."""
    if work.call.parameter_roles or epilogue.scales or epilogue.gradients[0].is_contiguous:
        return None
    computes_value = epilogue.computes_value(work)
    value = work.new_rows(work.call.sizes.n) if computes_value else None
    inputs, outputs = [*saved, grad], given(*epilogue.gradients, value)
    dtypes = [each.dtype for each in (*inputs, *outputs)]
    kernel = select.kernel_for(work.backend, epilogue.problem(work, computes_value), dtypes)
    if not (recipe := kernel.recipe(*([t.on_meta() for t in side] for side in (inputs, outputs)))):
        return None
    work.program.launch(recipe, dict(enumerate([*inputs, *outputs])))
    return Results(value, products_left=epilogue.products)


def _in_pointwise_op(
    work: Workspace,
    grad: Operand,
    saved: Sequence[Operand],
    epilogue: Differentiate,
    rows: SortedRows | None,
) -> Results:
    program, activation, scales = work.program, work.call.activation, epilogue.scales
    trainable = itertools.compress(given(*activation.learnable), epilogue.parameters)
    parameters = [program.new(each.shape, each.dtype) for each in trainable]
    if rows and parameters:
        # The op sums over all rows. So the tail gets no gradient, and an input that is valid.
        rows.clear_tail(grad)
        scales, *saved = (
            program.result_of(each, _with_valid_tail, each, rows.routing.bounds)
            for each in given(scales, *saved)
        )
    results = Results(parameters=parameters, products_left=epilogue.products)
    if epilogue.scale_gradient:
        results.scales = program.new((work.rows,), wide(work.call.dtype))
    if epilogue.computes_value(work):
        results.value = work.new_rows(work.call.sizes.n)
    gradients = epilogue.gradients
    is_shared = len(gradients) == 2 and gradients[0].name == gradients[1].name
    written = [work.new_rows(each.shape[1]) for each in gradients] if is_shared else gradients
    program.call(
        activation.backward_op,
        *_by_token(work, [grad, *saved]),
        returns=given(*written, *parameters, results.scales, results.value),
        **activation.options,
        row_scale=scales,
        output_mask=activation.output_mask(epilogue.parameters, epilogue.scale_gradient),
        return_value=results.value is not None,
    )
    for target, source in zip(gradients, written) if is_shared else ():
        program.call(aten.copy_.default, target, source)
    for total in parameters if rows else ():
        program.call(_clear_without_rows, total, rows and rows.routing.bounds)
    return results


def _with_valid_tail(matrix: Tensor, bounds: Tensor) -> Tensor:
    row = torch.arange(len(matrix), device=matrix.device)
    return matrix[torch.where(row < bounds[-1], row, 0)]


def _clear_without_rows(total: Tensor, bounds: Tensor) -> None:
    total.masked_fill_(bounds[-1] == 0, 0)
