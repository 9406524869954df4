"""Copies of the adapters as the kernels take them: in one dtype, with whole vectors of rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fused_act.backends.problems import split
from fused_act.ops.gemm.operands import as_dense, as_matrix
from fused_act.ops.lora.lora_call import Adapter, LoraCall, padded_rank
from fused_act.ops.lora.steps import FactorCopy


class Factors(NamedTuple):
    """One adapter's term in one pre-activation."""

    place: int  # of the adapter
    part: int  # 1 for up
    columns: slice  # of ``thin_in``
    a: Tensor  # (rank, inputs), times the scale
    b: Tensor  # (outputs, rank)
    keep: Tensor | None


class FirstFactors(NamedTuple):
    """``(x @ a.T) @ b[part].T`` is a pre-activation's term, since b is zero for the other's a."""

    a: Tensor  # (ranks, K)
    b: Sequence[Tensor]  # (N, ranks) for each part
    each: Sequence[Factors]


def keep_of(adapter: Adapter) -> Tensor | None:
    """A new view, since a kernel reads a mask once for all who hold the same object."""
    return None if adapter.keep is None else as_matrix(as_dense(adapter.keep))[...]


class Copier:
    """Hands out empty tensors, and lists the ``copies`` that fill them in one step."""

    def __init__(self, call: LoraCall) -> None:
        self._call, self.copies = call, list[FactorCopy]()

    def _new(self, *shape: int) -> Any:
        return self._call.operands.x.new_empty(shape, dtype=self._call.thin_dtype)

    def first(self) -> FirstFactors:
        call, found = self._call, []
        ranks, layout = call.first_ranks, call.layout
        a = self._new(sum(ranks), call.operands.x.shape[-1])
        b = self._new(2 if layout else len(call.widths), call.n, sum(ranks)).unbind()
        for place, (adapter, start) in enumerate(zip(call.adapters, (0, ranks[0]))):
            if adapter is None:
                continue
            columns = slice(start, start + ranks[place])
            own, keep = a[columns], keep_of(adapter)
            self.copies.append(FactorCopy(adapter.a.T, own.T, scale=adapter.scale))
            halves = [half.T for half in split(adapter.b.T, layout)] if layout else [adapter.b]
            for part, half in enumerate(halves, place):
                self.copies.append(FactorCopy(half, b[part], start))
                found.append(Factors(place, part, columns, own, b[part][:, columns], keep))
        if len(found) == 1 < len(b):
            b[1 - found[0].part].zero_()
        return FirstFactors(a, b, found)

    def last_a(self) -> Any:
        """None without a last adapter."""
        if (adapter := self._call.adapters[2]) is None:
            return None
        a = self._new(padded_rank(adapter), adapter.a.shape[1])
        self.copies.append(FactorCopy(adapter.a.T, a.T, scale=adapter.scale))
        return a

    def last_b(self) -> Any:
        """None also if the caller multiplies by b."""
        if (adapter := self._call.adapters[2]) is None or self._call.operands.w_out is None:
            return None
        self.copies.append(
            FactorCopy(adapter.b, b := self._new(len(adapter.b), padded_rank(adapter)))
        )
        return b
