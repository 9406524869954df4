"""The steps that LoRA adds. Each is one kernel where that pays, and else ATen's matmuls."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fused_act.backends.aten_grouped import add_product
from fused_act.backends.low_rank import (
    FactorCopiesProblem,
    FactorCopy,
    LowRankProblem,
    Product,
    Term,
)
from fused_act.backends.operands import Operand
from fused_act.backends.problems import PointwiseProblem, Segment
from fused_act.ops.mlp.workspace import Workspace

aten = torch.ops.aten


class Terms(NamedTuple):
    """Each term's ``matrix`` is the number of the projection to which it adds."""

    each: Sequence[Term] = ()
    together: Segment | None = None  # the same sums as more of a GEMM's K, if no mask prevents it


NO_TERMS = Terms()


class Factors:
    """Copies of the adapters as the kernels take them: in one dtype, with whole vectors of rank.

    Gate's and up's lie side by side, and each b is zero for the other's ranks.
    """

    def __init__(self, work: Workspace) -> None:
        self._work, self._call = work, work.call
        self._copies: list[FactorCopy] = []
        self._made: dict[tuple[str, float], Operand] = {}

    def _places_beside(self, place: str) -> Sequence[str]:
        return ["out"] if place == "out" else self._call.first_places

    def a(self, place: str) -> Operand:
        """(ranks, inputs), of the last adapter or of both first ones."""
        places, call = self._places_beside(place), self._call
        if (key := (f"a_{places[0]}", 1.0)) not in self._made:
            *stack, _, inputs = call.shape_of(f"w_{place}")
            shape = *stack, sum(map(call.rank, places)), inputs
            a = self._made[key] = self._work.program.new(shape, call.rank_dtype(place))
            for each in filter(call.rank, places):
                own = a.narrow(-2, *call.rank_columns(each))
                self._copies.append(FactorCopy(call.tensors[f"lora_a_{each}"].mT, own.mT))
        return self._made[key]

    def b(self, place: str, scaled: bool) -> Operand:
        """(outputs, ranks). In a forward it takes the scale, lest ``x @ a.T`` overflow."""
        call, lora = self._call, self._call.projection(place).lora
        scale = lora.scale if lora and scaled else 1.0
        if (key := (f"b_{place}", scale)) not in self._made:
            ranks = sum(map(call.rank, self._places_beside(place)))
            shape = *call.shape_of(f"w_{place}")[:-1], ranks
            b = self._made[key] = self._work.program.new(shape, call.rank_dtype(place))
            source = lora.b if lora else b.narrow(-1, 0, 0)
            self._copies.append(FactorCopy(source, b, call.rank_columns(place)[0], scale))
        return self._made[key]

    def fill(self) -> None:
        """Makes all copies in one launch, before any other step."""
        work, copies = self._work, tuple(self._copies)
        with work.program.at_the_start():
            if copies and work.launch(FactorCopiesProblem(work.activation(), copies)):
                return
            for source, target, first, scale in copies:
                if source.shape != target.shape:
                    work.program.call(aten.zero_.default, target)
                    target = target.narrow(-1, first, source.shape[-1])
                if scale == 1:
                    work.program.call(aten.copy_.default, target, source)
                else:
                    wide = torch.promote_types(source.dtype, target.dtype)
                    scaled = work.program.converted(source, wide)
                    scaled = work.program.result_of(scaled, aten.mul.Scalar, scaled, scale)
                    work.program.call(aten.copy_.default, target, scaled)


def in_one_pass(
    work: Workspace,
    math: PointwiseProblem | None,
    matrices: Sequence[Operand],
    terms: Sequence[Term] = (),
    stored: Mapping[int, Operand] | None = None,
    products: Sequence[Product] = (),
) -> bool:
    """Launches a ``LowRankProblem``, or returns False if no kernel takes it."""
    pointwise = dataclasses.replace(math, layout=None) if math else work.identity(matrices[0].shape)
    by_row = tuple(each for each in products if not each.transposed)
    by_column = tuple(each for each in products if each.transposed)
    targets = tuple((stored or {}).items())
    problem = LowRankProblem(pointwise, tuple(matrices), tuple(terms), targets, by_row, by_column)
    return work.launch(problem) is not None


def add_terms(work: Workspace, matrices: Sequence[Operand], terms: Sequence[Term]) -> None:
    """In place."""
    program, stored = work.program, {term.matrix: matrices[term.matrix] for term in terms}
    if not terms or in_one_pass(work, None, matrices, terms, stored):
        return
    for matrix, ranks, factor, keep in ((matrices[term.matrix], *term[1:]) for term in terms):
        if keep is None and ranks.dtype == matrix.dtype:
            program.call(aten.addmm_.default, matrix, ranks, factor.mT)
            continue
        like = matrix._replace(dtype=ranks.dtype)
        product = program.result_of(like, aten.mm.default, ranks, factor.mT)
        if keep is None:
            program.call(aten.add_.Tensor, matrix, product)
        else:
            program.call(aten.addcmul_.default, matrix, product, keep)


def multiply(work: Workspace, matrix: Operand, products: Sequence[Product]) -> None:
    """Reads the matrix once for all of its products, where that pays."""
    products = [each._replace(result=0) for each in products if each.rank]
    for some in products, [each for each in products if each.transposed]:
        if some and in_one_pass(work, None, [matrix], products=some):
            products = [each for each in products if each not in some]
            break
    for _, transposed, factor, total, keep, scale in products:
        program = work.program
        source = program.result_of(matrix, aten.mul.Tensor, matrix, keep) if keep else matrix
        source = program.converted(source, factor.dtype)
        if transposed and work.call.is_tile:
            program.call(add_product, total, source.mT, factor, scale, False)
            continue
        is_direct = total.dtype == factor.dtype
        result = total if is_direct else program.new(total.shape, factor.dtype)
        operands = result, source.mT if transposed else source, factor
        program.call(aten.addmm_.default, *operands, beta=0, alpha=scale)
        if not is_direct:
            program.call(aten.copy_.default, total, result)


def side_by_side(work: Workspace, matrices: Sequence[Operand]) -> Operand:
    if len(matrices) == 1:
        return matrices[0]
    like = matrices[0]._replace(shape=(matrices[0].shape[0], sum(t.shape[1] for t in matrices)))
    return work.program.result_of(like, aten.cat.default, list(matrices), 1)
