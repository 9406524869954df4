"""The forward of an MLP with low-rank terms, as a sequence of steps.

Each term is a K segment of a fused GEMM if there is one. Otherwise the base's matmul runs as it
is, and the activation's kernel adds the term.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.problems import Tensors, split
from fused_act.formula.variants import Math
from fused_act.ops.gemm.call import GemmCall
from fused_act.ops.gemm.operands import as_dense, as_matrix, linear, named
from fused_act.ops.lora.factors import Copier, FirstFactors, keep_of
from fused_act.ops.lora.lora_call import LoraCall, padded_rank
from fused_act.ops.lora.steps import Product, Steps, Term


def dense_rows(tensor: Tensor) -> Tensor:
    """A copy costs little beside the GEMMs, and so strides never change a kernel or a bit."""
    return as_matrix(as_dense(tensor))


def shaped(call: LoraCall, matrix: Tensor) -> Tensor:
    """With x's dimensions, against which the activation's tensors broadcast."""
    return matrix.view(*call.operands.x.shape[:-1], matrix.shape[1])


def first_terms(thin_in: Tensor, first: FirstFactors) -> list[Term]:
    return [Term(each.part, thin_in[:, each.columns], each.b) for each in first.each]


class ForwardPass:
    def __init__(self, example: LoraCall, backend: str) -> None:
        problem = example.problem
        select.check_request(backend, problem)
        self._steps, self._variant = Steps(problem, backend), problem.math.variant
        self._layout = example.layout
        # If so, what is saved lacks the terms, which spares the forward from writing it again.
        self._defers = bool(example.bases) or select.adds_terms_after_gemms(problem.device)
        self._fuses = not self._defers and example.thin_dtype == example.dtype

    def _parts(self, tensors: Tensors) -> list[Tensor]:
        return list(split(tensors[0], self._layout) if self._layout else tensors)

    def first_half(self, call: LoraCall, saves: bool) -> list[Tensor]:
        """Returns ``call.intermediates``, or at least their first two unless it ``saves``."""
        copier = Copier(call)
        first, last_a = copier.first(), copier.last_a()
        self._steps.copy("first factors", copier.copies)
        return self._first_half(call, dense_rows(call.operands.x), first, last_a, saves)

    def _first_half(
        self, call: LoraCall, x: Tensor, first: FirstFactors, last_a: Tensor, saves: bool
    ) -> list[Tensor]:
        saves = saves and not (call.bases or call.saves_output)
        thin_in, last = self._thin_in(x, first), call.adapters[2]
        thin_out = x.new_empty((len(x), padded_rank(last)), dtype=call.thin_dtype)
        if self._fuses and (outputs := self._fused_first(call, x, thin_in, first, saves)):
            *saved, value = map(as_matrix, outputs)
        else:
            saved = list(map(dense_rows, call.bases)) or [
                linear(x, *each) for each in call.projections
            ]
            value = self._activate(call, saved, first_terms(thin_in, first), saves)
        if last is not None:
            product = Product(0, False, last_a.T, thin_out, keep_of(last))
            self._steps.multiply("value", [value], [product])
        return [value, thin_out, thin_in, *saved * saves]

    def _thin_in(self, x: Tensor, first: FirstFactors) -> Tensor:
        if not first.each:
            return first.a.new_empty((len(x), 0))
        products: list[tuple[Tensor, Tensor | None]] = [(first.a, None)]
        if any(each.keep is not None for each in first.each):
            products = list({each.place: (each.a, each.keep) for each in first.each}.values())
        thin = [a.new_empty((len(x), len(a))) for a, _ in products]
        taken = [Product(0, False, a.T, total, keep) for (a, keep), total in zip(products, thin)]
        self._steps.multiply("x", [x], taken)
        return thin[0] if len(thin) == 1 else torch.cat(thin, 1)

    def _fused_first(
        self, call: LoraCall, x: Tensor, thin: Tensor, first: FirstFactors, saves: bool
    ) -> list[Tensor] | None:
        a, b = {"x": shaped(call, x)}, [named(call.operands, "w_in", "w_up")]
        if first.each:
            a["thin"] = thin
            b.append({f"lora_b[{part}]": each for part, each in enumerate(first.b)})
        widths = {f"saved[{i}]": width for i, width in enumerate(call.widths * saves)}
        biases = named(call.operands, "b_in", "b_up")
        gemm = GemmCall(call.activation, a, b, call.n, widths | {"value": call.n}, biases)
        return self._steps.gemm("first", gemm)

    def _activate(
        self, call: LoraCall, bases: list[Tensor], terms: Sequence[Term], saves: bool
    ) -> Tensor:
        """Unless the terms are deferred, it adds them to the ``bases`` that it ``saves``."""
        parts = self._parts(bases)
        if terms and not self._variant.tensor_names:
            value, math = bases[0].new_empty(parts[0].shape), Math(self._variant)
            stored = {t.matrix: parts[t.matrix] for t in terms if saves and not self._defers}
            stored[len(parts)] = value
            if self._steps.in_one_pass("terms", math, parts, terms, stored, ()):
                return value
        must_stay = bool(call.bases) or (saves and self._defers)
        return as_matrix(call.activation.forward(self._with_terms(call, bases, terms, must_stay)))

    def _with_terms(
        self, call: LoraCall, matrices: Tensors, terms: Sequence[Term], copies: bool
    ) -> list[Tensor]:
        matrices = [each.clone() if copies and terms else each for each in matrices]
        self._steps.add_terms("first terms", self._parts(matrices), terms)
        return [shaped(call, each) for each in matrices]

    def last_half(self, call: LoraCall, value: Tensor, thin: Tensor) -> Tensor:
        pairs, copier = [(dense_rows(value), call.operands.w_out)], Copier(call)
        if (b := copier.last_b()) is not None:
            self._steps.copy("last factor", copier.copies)
            pairs.append((dense_rows(thin), b))
        return self._steps.sum_of_matmuls("last", pairs, call.operands.b_out)
