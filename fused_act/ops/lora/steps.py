"""The steps of which the LoRA passes consist, each as a kernel of ours or as ATen's matmuls."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.low_rank import (
    CopyOperands,
    FactorCopiesProblem,
    LowRankProblem,
    ProductOperands,
    TermOperands,
)
from fused_act.backends.problems import Operand, PointwiseProblem, Tensors, is_aligned
from fused_act.formula.variants import Math
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.gemm.call import GemmCall
from fused_act.ops.gemm.gemm_ops import fused_recipe
from fused_act.ops.replay import Launch, launch


class Term(NamedTuple):
    """Adds ``keep * (thin @ factor.T)`` to a matrix."""

    matrix: int
    thin: Tensor  # (M, rank)
    factor: Tensor  # (N, rank)
    keep: Tensor | None = None

    def add_to(self, matrix: Tensor) -> None:
        if self.keep is not None:
            matrix.addcmul_(self.thin @ self.factor.T, self.keep)
        elif self.thin.dtype == matrix.dtype:
            matrix.addmm_(self.thin, self.factor.T)
        else:
            matrix.add_(self.thin @ self.factor.T)


class Product(NamedTuple):
    """Writes ``scale * (keep * result) @ factor``, or the same of the transposed result."""

    result: int
    transposed: bool
    factor: Tensor
    total: Tensor  # it or its transpose is new and contiguous
    keep: Tensor | None = None
    scale: float = 1.0

    def take_from(self, result: Tensor) -> None:
        result = (result if self.keep is None else result * self.keep).to(self.factor.dtype)
        result = result.T if self.transposed else result
        if self.total.dtype == result.dtype:
            self.total.addmm_(result, self.factor, beta=0, alpha=self.scale)
        else:
            wide = torch.promote_types(self.total.dtype, result.dtype)
            torch.mul((result @ self.factor).to(wide), self.scale, out=self.total)


class FactorCopy(NamedTuple):
    """Fills the target with zeros, and from its ``first`` column on with the scaled source."""

    source: Tensor
    target: Tensor
    first: int = 0
    scale: float = 1.0

    def make(self) -> None:
        source, target, first, scale = self
        if source.shape != target.shape:
            target = target.zero_().narrow(1, first, source.shape[1])
        torch.mul(source.to(torch.promote_types(source.dtype, target.dtype)), scale, out=target)

    def operands(self, position: int) -> CopyOperands:
        sides = (
            Operand(str(position + i), 0, t.stride(), False, t.dtype)
            for i, t in enumerate((self.source, self.target))
        )
        (source, target), (length, rank) = sides, self.source.shape
        return CopyOperands(
            source, target, length, rank, self.target.shape[1], self.first, self.scale
        )


class Steps:
    """Holds the kernels of one plan, by the names of its steps. All tensors here are matrices."""

    def __init__(self, example: PointwiseProblem, backend: str) -> None:
        self._example, self._backend = example, backend
        self._identity = DecodedActivation.decode({"activation": "linear", "backend": backend})
        self._runs: dict[Hashable, Launch | None] = {}

    def gemm(self, step: str, call: GemmCall) -> list[Tensor] | None:
        """None if no fused GEMM is expected to beat cuBLAS."""
        if self._runs.get(step, True) is None:
            return None
        tensors = {**call.a, **call.biases, **call.saved, **call.parameters}
        tensors |= {name: b for segment in call.b for name, b in segment.items()}
        outputs = call.allocate()
        if step not in self._runs:
            recipe = fused_recipe(call, outputs, self._backend)
            names = [*tensors, *call.output_names]
            self._runs[step] = recipe and recipe.bind(names, self._example.device)
        if (run := self._runs[step]) is None:
            return None
        launch(run, (*tensors.values(), *outputs))
        return outputs

    def sum_of_matmuls(
        self, step: str, pairs: Sequence[tuple[Tensor, Tensor]], bias: Tensor | None = None
    ) -> Tensor:
        """``Σ a @ b.T + bias``, in the dtype of the first pair. A thin pair must be the last."""
        (*others, (a, b)), dtype = pairs, pairs[0][0].dtype
        if others and a.dtype == dtype:
            n, biases = b.shape[0], {} if bias is None else {"bias": bias}
            lefts = {f"a{i}": left for i, (left, _) in enumerate(pairs)}
            rights = [{f"b{i}": right} for i, (_, right) in enumerate(pairs)]
            call = GemmCall(self._identity, lefts, rights, n, {"value": n}, biases)
            if outputs := self.gemm(step, call):
                return outputs[0]
        # The thin one comes first, since a large matmul hides the reading of the total.
        total = a @ b.T if bias is None else torch.addmm(bias.to(a.dtype).contiguous(), a, b.T)
        total = total.to(dtype)
        for a, b in others:
            total.addmm_(a, b.T)
        return total

    def copy(self, step: str, copies: Sequence[FactorCopy]) -> None:
        tensors = [tensor for each in copies for tensor in each[:2]]
        if step not in self._runs:
            operands = tuple(each.operands(2 * i) for i, each in enumerate(copies))
            problem = FactorCopiesProblem(self._example, operands)
            self._runs[step] = self._bound(problem, tensors) if len(copies) > 1 else None
        if (run := self._runs[step]) is not None:
            launch(run, tensors)
        else:
            for each in copies:
                each.make()

    def _bound(
        self, problem: LowRankProblem | FactorCopiesProblem, tensors: Tensors
    ) -> Launch | None:
        """The problem names its tensors by their positions."""
        kernel = select.choose_low_rank(self._backend, problem)
        names = [str(i) for i in range(len(tensors))]
        return kernel and kernel.prepare().bind(names, self._example.device)

    def add_terms(self, step: str, matrices: Tensors, terms: Sequence[Term]) -> None:
        """In place."""
        stored = {term.matrix: matrices[term.matrix] for term in terms}
        if terms and not self.in_one_pass(step, None, matrices, terms, stored, ()):
            for term in terms:
                term.add_to(matrices[term.matrix])

    def multiply(self, step: str, matrices: Tensors, products: Sequence[Product]) -> None:
        """Reads each matrix once for all of its products, where that pays."""
        for i, matrix in enumerate(matrices):
            own = [each._replace(result=0) for each in products if each.result == i]
            for some in own, [each for each in own if each.transposed]:
                if some and self.in_one_pass((step, i, len(some)), None, [matrix], (), {}, some):
                    own = [] if some is own else [each for each in own if not each.transposed]
                    break
            for product in own:
                product.take_from(matrix)

    def in_one_pass(
        self,
        step: Hashable,
        math: Math | None,
        matrices: Tensors,
        terms: Sequence[Term],
        stored: Mapping[int, Tensor],
        products: Sequence[Product],
    ) -> bool:
        """Runs a ``LowRankProblem``, or returns False if no kernel takes it."""
        if self._runs.get(step, True) is None:
            return False
        tensors: list[Any] = [*matrices, *stored.values()]
        tensors += [t for term in terms for t in (term.thin, term.factor, term.keep)]
        tensors += [t for each in products for t in (each.factor, each.total, each.keep)]
        if step not in self._runs:
            problem = self._problem(math, tensors, matrices, terms, stored, products)
            self._runs[step] = self._bound(problem, tensors)
        if (run := self._runs[step]) is not None:
            launch(run, tensors)
        return run is not None

    def _problem(
        self,
        math: Math | None,
        tensors: list[Any],
        matrices: Tensors,
        terms: Sequence[Term],
        stored: Mapping[int, Tensor],
        products: Sequence[Product],
    ) -> LowRankProblem:
        positions, masks = iter(range(len(tensors))), dict[int, str]()

        def operand(tensor: Tensor | None) -> Any:
            """In the order of ``tensors``. Except for masks, one object now may be two later."""
            name = str(next(positions))
            if tensor is None:
                return None
            name = masks.setdefault(id(tensor), name) if tensor.dtype == torch.bool else name
            return Operand(name, 0, tensor.stride(), is_aligned(tensor), tensor.dtype)

        sources = tuple(map(operand, matrices))
        targets = tuple((i, operand(tensor)) for i, tensor in stored.items())
        added = tuple(
            TermOperands(term.matrix, term.thin.shape[1], *map(operand, term[1:])) for term in terms
        )
        taken: tuple[list[ProductOperands], ...] = [], []
        for each in products:
            factor, total, keep = map(operand, (each.factor, each.total, each.keep))
            rank = each.factor.shape[1]
            product = ProductOperands(each.result, rank, factor, keep, each.scale, total)
            taken[each.transposed].append(product)
        pointwise = dataclasses.replace(
            self._example,
            math=math or Math(self._identity.variant),
            scalars=self._example.scalars if math else (),
            shape=matrices[0].shape,
        )
        return LowRankProblem(pointwise, sources, added, targets, tuple(taken[0]), tuple(taken[1]))
