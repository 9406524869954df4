"""The backward of an MLP with low-rank terms.

For a term ``thin @ b.T`` in a result whose gradient is g, the thin tensor's gradient is
``u = g @ b``. Then b's is ``g.T @ thin``, a's is ``scale * u.T @ x``, and x's has ``u @ a``.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_act.backends.problems import Tensors, pack
from fused_act.formula.variants import Math
from fused_act.ops.checks import given
from fused_act.ops.gemm.call import GemmCall
from fused_act.ops.gemm.operands import as_matrix
from fused_act.ops.lora.factors import Copier, Factors, FirstFactors, keep_of
from fused_act.ops.lora.forward_pass import ForwardPass, dense_rows, first_terms, shaped
from fused_act.ops.lora.lora_call import DIFFERENTIABLE, PLACES, LoraCall
from fused_act.ops.lora.steps import Product, Term


class _Inner(NamedTuple):
    """What the activation's backward is given."""

    saved: list[Tensor]
    terms: list[Term]  # that the saved tensors lack
    grad: Tensor  # of the result, or without w_out of the value
    last_term: Term | None  # of the value's gradient
    products: list[Product]  # of the gradients of gate and up, and then of the value
    trainable: Sequence[bool]  # among the activation's tensors
    returns_value: bool


class _Gradients:
    """Collects the gradients that are needed. Those of adapters are padded until the end."""

    def __init__(self, call: LoraCall, mask: Sequence[bool]) -> None:
        self._call, self.needed = call, list(itertools.compress(DIFFERENTIABLE, mask))
        self.found: dict[str, list[Tensor]] = {}  # a packed b's has two halves

    def of_b(self, place: int, result: int, thin: Tensor, outputs: int) -> list[Product]:
        if (name := f"lora_b_{PLACES[place]}") not in self.needed:
            return []
        total = getattr(self._call.operands, name).new_empty((outputs, thin.shape[1]))
        self.found.setdefault(name, []).append(total)
        return [Product(result, True, thin, total)]

    def of_a(self, place: int, result: int, u: Tensor, keep: Tensor | None) -> list[Product]:
        adapter = self._call.adapters[place]
        if adapter is None or (name := f"lora_a_{PLACES[place]}") not in self.needed:
            return []
        self.found[name] = [total := adapter.a.new_empty((u.shape[1], adapter.a.shape[1]))]
        return [Product(result, True, u, total.T, keep, adapter.scale)]

    def in_order(self) -> list[Tensor]:
        return [self._finished(name, getattr(self._call.operands, name)) for name in self.needed]

    def _finished(self, name: str, like: Tensor) -> Tensor:
        parts, layout = self.found.get(name) or [torch.zeros_like(like)], self._call.layout
        whole = pack(parts[0].T, parts[1].T, layout).T if layout and parts[1:] else parts[0]
        if name.startswith("lora") and whole.shape != like.shape:
            whole = whole[: like.shape[0], : like.shape[1]].clone()
        return whole.contiguous()


class LoraPasses(ForwardPass):
    def backward(self, call: LoraCall, mask: Sequence[bool]) -> list[Tensor]:
        operands, gradients = call.operands, _Gradients(call, mask)
        needed, found = gradients.needed, gradients.found
        x, grad, copier = dense_rows(operands.x), dense_rows(operands.grad), Copier(call)
        first, last_a, last_b = copier.first(), copier.last_a(), copier.last_b()
        self._steps.copy("factors", copier.copies)
        thin_out, thin_in, saved = self._saved(call, x, first, last_a)
        terms = first_terms(thin_in, first) if self._defers and not call.saves_output else []
        last_term = None
        if (last := call.adapters[2]) is not None:
            u = self._last_thin_gradient(call, grad, thin_out, last_b, gradients)
            last_term = Term(0, u, last_a.T, keep_of(last))

        # A packed adapter's halves are added up before they are rounded.
        wide = torch.promote_types(call.thin_dtype, torch.float32)
        products, halves = [], dict[int, list[Tensor]]()
        for each in first.each:
            products += gradients.of_b(each.place, each.part, thin_in[:, each.columns], call.n)
            if "x" in needed or f"lora_a_{PLACES[each.place]}" in needed:
                u = x.new_empty((len(x), len(each.a)), dtype=wide if call.layout else each.a.dtype)
                halves.setdefault(each.place, []).append(u)
                products.append(Product(each.part, False, each.b, u))
        if last_term:
            products += gradients.of_a(2, len(first.b), last_term.thin, last_term.keep)
        trainable = mask[len(DIFFERENTIABLE) :]
        inner = _Inner(saved, terms, grad, last_term, products, trainable, "w_out" in needed)
        inputs, value, parameters = self._through_activation(call, inner)

        if value is not None and "w_out" in needed:
            found["w_out"] = [grad.T @ value]
        del value, inner, saved
        if "b_out" in needed:
            found["b_out"] = [grad.sum(0)]
        for place, gradient in zip(PLACES, inputs):
            found[f"base_{place}"] = [gradient]
            if f"w_{place}" in needed:
                found[f"w_{place}"] = [gradient.T @ x]
            if f"b_{place}" in needed:
                found[f"b_{place}"] = [gradient.sum(0)]
        adapters = {each.place: each for each in first.each}
        thin = [
            (adapters[place], (u[0] + u[1]).to(call.thin_dtype) if u[1:] else u[0])
            for place, u in halves.items()
        ]
        of_x = [p for each, u in thin for p in gradients.of_a(each.place, 0, u, each.keep)]
        self._steps.multiply("a's gradients", [x], of_x)
        if "x" in needed:
            found["x"] = [self._input_gradient(call, x, inputs, thin, first)]
        return [*gradients.in_order(), *(each.to(x.device) for each in parameters)]

    def _saved(
        self, call: LoraCall, x: Tensor, first: FirstFactors, last_a: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The two thin tensors, and the tensors from which the derivative follows."""
        operands = call.operands
        if operands.thin_in is None or (call.saves_output and call.bases):
            value, thin_out, thin_in, *saved = self._first_half(call, x, first, last_a, saves=True)
            saved = [value] if call.saves_output else saved
        else:
            thin_out, thin_in = dense_rows(operands.thin_out), dense_rows(operands.thin_in)
            saved = given(operands.saved, operands.saved_up)
        return thin_out, thin_in, list(map(dense_rows, saved or call.bases))

    def _last_thin_gradient(
        self, call: LoraCall, grad: Tensor, thin: Tensor, b: Tensor | None, gradients: _Gradients
    ) -> Tensor:
        if b is None:
            return dense_rows(call.operands.grad_thin)
        u = torch.empty_like(thin)
        products = [Product(0, False, b, u), *gradients.of_b(2, 0, thin, grad.shape[1])]
        self._steps.multiply("result's gradient", [grad], products)
        return u

    def _through_activation(
        self, call: LoraCall, inner: _Inner
    ) -> tuple[Tensors, Tensor | None, Tensors]:
        """Returns the pre-activations' gradients, the value, and its tensors' gradients.

        It also takes the products, which is why it may need the value.
        """
        parts, count = len(self._parts(inner.saved)), len(inner.saved)
        uses_value = inner.returns_value or any(each.result == parts for each in inner.products)
        computes_value = uses_value and not call.saves_output
        products = inner.products
        if (results := self._in_gemm(call, inner, computes_value)) is None:
            w_out = call.operands.w_out
            grad = inner.grad if w_out is None else inner.grad @ w_out
            results, products = self._in_one_pass(call, inner, grad, computes_value) or (
                self._in_pointwise_op(call, inner, grad, computes_value),
                products,
            )
        inputs = [as_matrix(each) for each in results[:count]]
        value = as_matrix(results[count]) if computes_value else None
        value = inner.saved[0] if call.saves_output else value
        self._steps.multiply("gradients", [*self._parts(inputs), *given(value)], products)
        return inputs, value, results[count + computes_value :]

    def _in_gemm(self, call: LoraCall, inner: _Inner, computes_value: bool) -> Tensors | None:
        w_out, term = call.operands.w_out, inner.last_term
        if not self._fuses or w_out is None or (term and term.keep is not None):
            return None
        a, b = {"grad": shaped(call, inner.grad)}, [{"w_out": w_out.T}]
        if term:
            a["thin"] = term.thin
            b.append({"lora_a": term.factor})
        saved = {f"saved[{i}]": each for i, each in enumerate(inner.saved)}
        widths = {f"grad of {name}": each.shape[1] for name, each in saved.items()}
        widths |= {"value": call.n} if computes_value else {}
        sums = [False, *inner.trainable]
        gemm = GemmCall(call.activation, a, b, call.n, widths, saved=saved, sums=sums)
        return self._steps.gemm("inner", gemm)

    def _in_one_pass(
        self, call: LoraCall, inner: _Inner, grad: Tensor, computes_value: bool
    ) -> tuple[Tensors, list[Product]] | None:
        """Takes the products that sum over tokens too, if that pays. Returns the others."""
        if self._variant.tensor_names:
            return None
        saved, products = self._parts(inner.saved), inner.products
        parts, gradients = len(saved), [torch.empty_like(each) for each in inner.saved]
        terms = inner.terms + ([inner.last_term._replace(matrix=parts)] if inner.last_term else [])
        math = Math(self._variant, (*[True] * parts, computes_value))
        # The kernel's results are the saved tensors, the value's gradient, and then the math's.
        places = [*range(parts + 1, 2 * parts + 1), 0 if call.saves_output else 2 * parts + 1]
        for sums in True, False:
            taken = [each for each in products if sums and each.transposed]
            rest = [each for each in products if not (sums and each.transposed)]
            stored = dict(zip(places, self._parts(gradients)))
            value = grad  # never read, unless it is replaced
            if computes_value and (inner.returns_value or any(p.result == parts for p in rest)):
                stored[places[-1]] = value = torch.empty_like(grad)
            taken = [each._replace(result=places[each.result]) for each in taken]
            if self._steps.in_one_pass(sums, math, [*saved, grad], terms, stored, taken):
                return [*gradients, *[value] * computes_value], rest
        return None

    def _in_pointwise_op(
        self, call: LoraCall, inner: _Inner, grad: Tensor, computes_value: bool
    ) -> Tensors:
        saved = self._with_terms(call, inner.saved, inner.terms, copies=True)
        if inner.last_term:
            grad = grad.clone() if grad is inner.grad else grad
            self._steps.add_terms("last term", [grad], [inner.last_term])
        results = call.activation.backward(
            shaped(call, grad), saved, inner.trainable, return_value=computes_value
        )
        value = [results.pop()] if computes_value else []
        return [*results[: len(saved)], *value, *results[len(saved) :]]

    def _input_gradient(
        self,
        call: LoraCall,
        x: Tensor,
        inputs: Tensors,
        thin: Sequence[tuple[Factors, Tensor]],
        first: FirstFactors,
    ) -> Tensor:
        pairs = [(gradient, weight.T) for gradient, (weight, _) in zip(inputs, call.projections)]
        terms = [Term(0, u, each.a.T, each.keep) for each, u in thin]
        if terms and all(term.keep is None for term in terms):
            pairs.append((torch.cat([u for _, u in thin], 1), first.a.T))
            terms = []
        total = self._steps.sum_of_matmuls("input", pairs) if pairs else torch.zeros_like(x)
        total = total.to(x.dtype)
        self._steps.add_terms("input terms", [total], terms)
        return total
