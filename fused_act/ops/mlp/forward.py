"""The forward. A quantity is computed when first asked for, unless the pass is given it."""

import itertools
from collections.abc import Sequence
from functools import cached_property

from fused_act.backends.low_rank import Product, Term
from fused_act.backends.operands import Operand
from fused_act.ops.checks import given
from fused_act.ops.mlp import casts, fp8, low_rank
from fused_act.ops.mlp.casts import Uses
from fused_act.ops.mlp.epilogue import Activate, Results, Store, activate, value_of
from fused_act.ops.mlp.gemm import gemm, matmul, segment, thin_products
from fused_act.ops.mlp.low_rank import NO_TERMS, Factors, Terms
from fused_act.ops.mlp.sorted_rows import Grouping, rows_for
from fused_act.ops.mlp.workspace import Workspace


class Forward:
    """``y = down(activation(gate(x), up(x)))``, each projection with any low-rank term."""

    def __init__(
        self, work: Workspace, keeps_preactivations: bool, is_inference: bool = False
    ) -> None:
        self.work, self.call, self.tensors = work, work.call, work.call.tensors
        self.factors, self._keeps = Factors(work), keeps_preactivations
        self.rows = rows_for(work, is_inference) if work.call.is_routed else None

    def output(self, name: str) -> Operand:
        part, _, place = name.rpartition("_")
        if part in ("pre", "pre_scale", "base"):
            kept = self.bases if part == "base" else self.activated.preactivations
            own = kept[self.call.first_places.index(place)]
            if f"pre_scale_{place}" not in self.call.wanted:
                return own
            data, scale = casts.cast(self.work, own, casts.ROWS)
            return data if part == "pre" else scale.values
        found: Operand = getattr(self, name)
        return found

    def of_firsts(self, part: str) -> list[Operand]:
        """The gate's and the up's, or the only one, if the pass has that part of them."""
        return given(*(self.tensors.get(f"{part}_{place}") for place in self.call.first_places))

    def first_weights(self, transposed: bool = False) -> list[fp8.Weight]:
        places = [place for place in self.call.first_places if f"w_{place}" in self.tensors]
        return [fp8.weight_of(self.work, place, transposed) for place in places]

    def uses_of_value(self) -> Uses:
        forms = fp8.forms_beside(self.work, "out") if "y" in self.call.wanted else []
        return Uses(forms, not forms or "value" in self.call.wanted or self.call.rank("out") > 0)

    def grouping(self, gathered: Operand | None = None) -> Grouping | None:
        return Grouping(self.rows, gathered) if self.rows else None

    @cached_property
    def adapted_places(self) -> list[str]:
        return [place for place in self.call.first_places if self.call.rank(place)]

    @cached_property
    def rank_in(self) -> Operand:
        if "rank_in" in self.tensors:
            return self.tensors["rank_in"]
        a, places = self.factors.a("in"), self.adapted_places
        factors: list[tuple[Operand, Operand | None]] = [(a, None)]
        if places and self.of_firsts("keep"):
            own = (a.narrow(0, *self.call.rank_columns(place)) for place in places)
            factors = list(zip(own, (self.tensors.get(f"keep_{place}") for place in places)))
        return self._rank_activation(x := self.tensors["x"], factors, self.grouping(x))

    def _rank_activation(
        self,
        matrix: Operand,
        factors: Sequence[tuple[Operand, Operand | None]],
        routing: Grouping | None,
    ) -> Operand:
        """``(matrix * keep) @ a.T`` for each a, side by side."""
        totals = [self.work.new_rows(a.shape[-2], a.dtype) for a, _ in factors]
        pairs = zip(factors, totals)
        products = [Product(0, False, a.mT, total, keep) for (a, keep), total in pairs]
        thin_products(self.work, matrix, products, routing)
        return low_rank.side_by_side(self.work, totals)

    def first_terms(self, together: bool) -> Terms:
        if not self.adapted_places:
            return NO_TERMS
        places, terms = self.call.first_places, []
        for place in self.adapted_places:
            columns, b = self.call.rank_columns(place), self.factors.b(place, scaled=True)
            ranks = self.rank_in.narrow(1, *columns)
            terms.append(Term(places.index(place), ranks, b.narrow(-1, *columns)))
        if not together:
            return Terms(terms)
        return Terms(
            terms, segment(self.rank_in, *(self.factors.b(p, scaled=True) for p in places))
        )

    @cached_property
    def bases(self) -> Sequence[Operand]:
        """The first projections without their terms."""
        return self.of_firsts("base") or [
            matmul(self.work, [segment(self.tensors["x"], weight)], Store(bias))
            for weight, bias in itertools.zip_longest(self.first_weights(), self.of_firsts("b"))
        ]

    @cached_property
    def activated(self) -> Results:
        if saved := self.of_firsts("pre"):
            return Results(value_of(self.work, saved), saved)
        if "base_in" in self.tensors or "base_in" in self.call.wanted:
            return activate(self.work, self.bases, self.first_terms(together=False).each)
        x = self.tensors["x"]
        kept = Uses([casts.ROWS], False) if "pre_scale_in" in self.call.wanted else Uses()
        epilogue = Activate(self.of_firsts("b"), self._keeps, (kept, self.uses_of_value()))
        terms, weights = self.first_terms(together=True), self.first_weights()
        return gemm(self.work, [segment(x, *weights)], epilogue, self.grouping(x), terms)

    @cached_property
    def value(self) -> Operand:
        value = self.tensors.get("value") or self.activated.value
        assert value
        return value

    @cached_property
    def rank_out(self) -> Operand:
        if "rank_out" in self.tensors:
            return self.tensors["rank_out"]
        factor = self.factors.a("out"), self.tensors.get("keep_out")
        return self._rank_activation(self.value, [factor], self.grouping())

    @cached_property
    def y(self) -> Operand:
        product, terms = segment(self.value, fp8.weight_of(self.work, "out")), NO_TERMS
        if self.call.rank("out"):
            b = self.factors.b("out", scaled=True)
            terms = Terms([Term(0, self.rank_out, b)], segment(self.rank_out, b))
        rows, presorted = self.rows, self.call.presorted
        store = Store(
            self.tensors.get("b_out"), rows.routing.scales if rows and presorted else None
        )
        y = matmul(self.work, [product], store, self.grouping(), terms)
        return rows.by_token(y, weighted=True) if rows else y
