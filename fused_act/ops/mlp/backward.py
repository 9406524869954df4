"""The backward, in two halves: from y back to the pre-activations, and from there back to x.

For a term ``scale * r @ b.T`` in a result whose gradient is g, the rank-r activation's gradient is
``u = scale * g @ b``. Then b's is ``scale * g.T @ r``, a's is ``u.T @ x``, and x's has ``u @ a``.
"""

from collections.abc import Sequence

import torch

from fused_act.backends.low_rank import Product, Term
from fused_act.backends.operands import Operand
from fused_act.backends.problems import Scale
from fused_act.ops.mlp import casts, fp8, low_rank
from fused_act.ops.mlp.casts import ROWS, TRANSPOSED_BLOCKS, Uses
from fused_act.ops.mlp.epilogue import (
    Differentiate,
    Results,
    Store,
    column_sums,
    differentiate,
    value_of,
)
from fused_act.ops.mlp.forward import Forward
from fused_act.ops.mlp.gemm import gemm, matmul, segment, thin_products, wgrad
from fused_act.ops.mlp.low_rank import NO_TERMS, Terms
from fused_act.ops.mlp.operands import gradient_name, learnable_name, source_of
from fused_act.ops.mlp.workspace import Scaled, Workspace

AFTER_ACTIVATION = frozenset(("w_out", "b_out", "lora_a_out", "lora_b_out"))


class Backward(Forward):
    """It computes again whatever it needs of the forward and is not given."""

    def __init__(self, work: Workspace) -> None:
        call = work.call
        self._needed = {source_of(name) for name in call.wanted if name.startswith("grad_")}
        self._is_deep = bool(self._needed - AFTER_ACTIVATION)  # whether it passes the activation
        self._hands_on = not self._needed.isdisjoint(("pre", "base_in", "base_up"))
        super().__init__(work, keeps_preactivations=not call.saves_value)
        self._found: dict[str, Operand] = {}
        self._prepare_copies()
        if packed := self.tensors.get("grad_pre"):
            gradients: Sequence[Operand] = self._by_projection(
                packed.view(work.rows, packed.shape[-2] * packed.shape[-1])
            )
        elif call.is_lone_projection:
            gradients = [self.tensors["grad_value"]]
        else:
            gradients = self._last_half()
        self._first_half(gradients)

    def output(self, name: str) -> Operand:
        if not name.startswith("grad_"):
            return self._found.get(name) or super().output(name)
        source, program = source_of(name), self.work.program
        if not (gradient := self._found.get(source)):  # of a factor of rank 0
            return program.zeros(self.call.shape_of(name), self.call.dtype_of(name))
        if source.startswith("lora") and gradient.shape != (shape := self.call.shape_of(name)):
            return program.copy_of(gradient.narrow(-2, 0, shape[-2]).narrow(-1, 0, shape[-1]))
        return gradient

    def _prepare_copies(self) -> None:
        """Takes what was saved out of FP8. What a recomputation casts, it casts in both layouts."""
        work, tensors = self.work, self.tensors
        for place in self.call.first_places:
            if values := tensors.get(f"pre_scale_{place}"):
                saved = Scaled(tensors[f"pre_{place}"], Scale(values, *casts.ROWS.block))
                own = casts.dequantized(work, saved, self.call.dtype)
                self.tensors = {**self.tensors, f"pre_{place}": own}
        if not (self.call.is_self_contained and work.in_fp8):
            return
        if any(map(self._has_fp8_wgrad, self.call.first_places)):
            casts.expect(work, x := tensors["x"], [ROWS, TRANSPOSED_BLOCKS], self.grouping(x))
        for place in self.call.first_places if "x" in self._needed else ():
            if not self.call.projection(place).fp8:
                casts.expect(work, tensors[f"w_{place}"], [casts.BLOCKS, TRANSPOSED_BLOCKS])

    def _has_fp8_wgrad(self, place: str) -> bool:
        return self.work.wants_fp8_wgrad(place) and self.work.in_fp8

    def _uses_of_gradient(self, places: Sequence[str], passes_on: bool) -> Uses:
        """Of those projections' results."""
        has_dgrad = passes_on and f"w_{places[0]}" in self.tensors
        rows = fp8.forms_beside(self.work, places[0], transposed=True) if has_dgrad else []
        in_fp8 = [self._has_fp8_wgrad(each) for each in places if f"w_{each}" in self._needed]
        as_it_is = (passes_on and not rows) or not all(in_fp8) or any(map(self.call.rank, places))
        return Uses([*rows, *[casts.COLUMNS] * any(in_fp8)], as_it_is)

    def uses_of_value(self) -> Uses:
        if not self._has_fp8_wgrad("out"):
            return Uses()
        return Uses([TRANSPOSED_BLOCKS], "value" in self.call.wanted or self.call.rank("out") > 0)

    def _by_projection(self, packed: Operand) -> list[Operand]:
        width = self.call.sizes.width
        return [packed.narrow(1, i * width, width) for i in range(self.call.sizes.firsts)]

    def _new_total(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> Operand:
        """The gradient of a weight or a factor."""
        transposed = gradient_name(name, True) in self.call.wanted
        shape = *self.call.sizes.stack, *((columns, rows) if transposed else (rows, columns))
        total = self.work.program.new(shape, self.work.total_dtype(dtype))
        self._found[name] = total.mT if transposed else total
        return self._found[name]

    def _wgrad(self, place: str, grad: Operand, x: Operand, gathered: Operand) -> None:
        total = self._new_total(f"w_{place}", grad.shape[1], x.shape[1], grad.dtype)
        wgrad(self.work, grad, x, self.grouping(gathered), total, None, self._has_fp8_wgrad(place))

    def _through_b(self, place: str, grad: Operand, needs_u: bool) -> Operand | None:
        """Finds b's gradient and returns u, from one read of the result's gradient."""
        lora, columns = self.call.projection(place).lora, self.call.rank_columns(place)
        assert lora
        products, u, rows, is_last = [], None, self.rows, place == "out"
        if needs_u:
            b = self.factors.b(place, scaled=bool(rows)).narrow(-1, *columns)
            u = self.work.new_rows(columns[1], b.dtype)
            products.append(Product(0, False, b, u, scale=1.0 if rows else lora.scale))
        if (name := f"lora_b_{place}") in self._needed:
            ranks = self.rank_out if is_last else self.rank_in.narrow(1, *columns)
            ranks = rows.scaled(ranks) if rows and is_last else ranks  # as grad is not
            total = self._new_total(name, grad.shape[1], columns[1], lora.b.dtype)
            products.append(Product(0, True, ranks, total, scale=lora.scale))
        thin_products(self.work, grad, products, self.grouping(grad if is_last else None))
        return u

    def _products_for_a(self, place: str, u: Operand | None) -> list[Product]:
        """Of the projection's input."""
        if u is None or (name := f"lora_a_{place}") not in self._needed:
            return []
        a = self.tensors[name]
        total = self._new_total(name, u.shape[1], a.shape[-1], a.dtype)
        return [Product(0, True, u, total.mT, self.tensors.get(f"keep_{place}"))]

    def _last_half(self) -> Sequence[Operand]:
        """Returns each pre-activation's gradient, if any tensor needs those."""
        work, needed, grad = self.work, self._needed, self.tensors.get("grad_y")
        u = self.tensors.get("grad_rank_out") if self.call.rank("out") else None
        if grad:
            forms = self._uses_of_gradient(["out"], self._is_deep).forms
            casts.expect(work, grad, forms, self.grouping(grad))
        if grad and self.call.rank("out"):
            u = self._through_b("out", grad, self._is_deep or "lora_a_out" in needed)
        if grad and "b_out" in needed:
            rows = self.rows
            self._found["b_out"] = rows.sums(grad, True) if rows else column_sums(work, grad, None)
        products = self._products_for_a("out", u)
        if not self._is_deep:
            if products or "w_out" in needed:
                self._use_value(self._weighted_value(), products)
            return []
        gradients, saved = self._new_gradients(), self._saved()
        if not self.rows and "activated" in vars(self):
            # The recomputation gave the value, which is freed before the gradients need memory.
            self._use_value(self.value, products)
            self._through_activation(saved, gradients, u, (), with_value=False)
            return gradients
        with_value = "w_out" in needed or "value" in self.call.wanted
        results = self._through_activation(saved, gradients, u, products, with_value)
        if results.products_left or "w_out" in needed:
            self._use_value(results.value or self.value, results.products_left)
        if grad and self.rows and "scale" in needed:
            self._found["scale"] = self.rows.scale_gradient(self._found["scale"], grad)
        return gradients

    def _use_value(self, value: Operand, products: Sequence[Product]) -> None:
        thin_products(self.work, value, products, self.grouping())
        if "w_out" in self._needed:
            self._wgrad("out", self.tensors["grad_y"], value, self.tensors["grad_y"])

    def _new_gradients(self) -> list[Operand]:
        work, places, width = self.work, self.call.first_places, self.call.sizes.width
        if "pre" in self._needed:
            packed = self._found["pre"] = work.new_rows(len(places) * width)
            return self._by_projection(packed)
        gradients = [work.new_rows(width) for _ in places]
        self._found |= {f"base_{place}": each for place, each in zip(places, gradients)}
        return gradients

    def _saved(self) -> tuple[Sequence[Operand], Sequence[Term]]:
        """That from which the derivative follows, and the terms that it lacks."""
        if self.call.saves_value:
            return [self.value], ()
        if "base_in" in self.tensors:
            return self.bases, self.first_terms(together=False).each
        return self.of_firsts("pre") or self.activated.preactivations, ()

    def _weighted_value(self) -> Operand:
        """The last projection's input, times any row's scale."""
        if not self.rows:
            return self.value
        return value_of(self.work, self._saved()[0], self.rows.routing.scales)

    def _through_activation(
        self,
        saved: tuple[Sequence[Operand], Sequence[Term]],
        gradients: Sequence[Operand],
        u: Operand | None,
        products: Sequence[Product],
        with_value: bool,
    ) -> Results:
        work, needed, rows, places = self.work, self._needed, self.rows, self.call.first_places
        parameters = [learnable_name(i) for i in range(len(self.call.parameter_roles))]
        uses = Uses() if self._hands_on else self._uses_of_gradient(places, "x" in needed)
        epilogue = Differentiate(
            saved[0],
            gradients,
            saved[1],
            rows.scales_or_ones() if rows else None,
            value=with_value,
            products=products,
            biases=any(f"b_{place}" in needed for place in places),
            parameters=[name in needed for name in parameters],
            scale_gradient="scale" in needed,
            uses=(uses, self.uses_of_value()),
        )
        terms = NO_TERMS
        if u:
            a, keep = self.factors.a("out").mT, self.tensors.get("keep_out")
            terms = Terms([Term(0, u, a, keep)], None if keep else segment(u, a))
        if grad := self.tensors.get("grad_y"):
            dgrad = [segment(grad, fp8.weight_of(work, "out", transposed=True))]
            results = gemm(work, dgrad, epilogue, self.grouping(grad), terms)
        else:
            term = next(iter(terms.each), None)
            results = differentiate(work, self.tensors["grad_value"], term, epilogue, rows)
        self._found |= {f"b_{place}": each for place, each in zip(places, results.biases)}
        self._found |= zip(filter(needed.__contains__, parameters), results.parameters)
        self._found |= {"scale": results.scales} if results.scales else {}
        self._found |= {"value": results.value} if results.value else {}
        if rows and "pre" in needed:
            rows.clear_tail(self._found["pre"])
        return results

    def _first_half(self, gradients: Sequence[Operand]) -> None:
        """x's gradient comes before the weights', so that the experts' rows of it are freed."""
        needed, by_place = self._needed, dict(zip(self.call.first_places, gradients))
        for place, grad in by_place.items():
            forms = self._uses_of_gradient([place], "x" in needed).forms
            casts.expect(self.work, grad, forms, self.grouping())
        us = {
            place: self._through_b(place, grad, "x" in needed or f"lora_a_{place}" in needed)
            for place, grad in by_place.items()
            if place in self.adapted_places
        }
        if products := [each for pair in us.items() for each in self._products_for_a(*pair)]:
            thin_products(self.work, x := self.tensors["x"], products, self.grouping(x))
        if "x" in needed:
            self._found["x"] = self._input_gradient(gradients, {p: u for p, u in us.items() if u})
        for place, grad in by_place.items():
            if f"w_{place}" in needed:
                self._wgrad(place, grad, self.tensors["x"], self.tensors["x"])
            if (bias := f"b_{place}") in needed and bias not in self._found:
                self._found[bias] = column_sums(self.work, grad, self.rows)

    def _input_gradient(self, gradients: Sequence[Operand], us: dict[str, Operand]) -> Operand:
        work, terms, dtype = self.work, NO_TERMS, self.call.dtype_of("x")
        dgrads = [*map(segment, gradients, self.first_weights(transposed=True))]
        if us:
            a, masks = self.factors.a("in").mT, self.of_firsts("keep")
            each = [
                Term(0, u, a.narrow(-1, *self.call.rank_columns(p)), self.tensors.get(f"keep_{p}"))
                for p, u in us.items()
            ]
            together = None if masks else segment(low_rank.side_by_side(work, [*us.values()]), a)
            terms = Terms(each, together)
        if not dgrads and not terms.together:  # the base layers have their own backward
            total = work.program.zeros(self.call.shape_of("x"), dtype)
            low_rank.add_terms(work, [total], terms.each)
            return total
        total = matmul(work, dgrads, Store(), self.grouping(), terms)
        return (
            self.rows.by_token(total, False) if self.rows else work.program.converted(total, dtype)
        )
