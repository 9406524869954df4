"""Copies of the adapters as the kernels take them: in one dtype, with whole vectors of rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_act.backends.problems import split
from fused_act.ops.gemm.operands import as_dense, as_matrix
from fused_act.ops.lora.operands import Adapter, LoraCall, padded_rank


class Factors(NamedTuple):
    """One adapter's term in one pre-activation, or in the result."""

    place: int  # of the adapter
    part: int  # 1 for up
    columns: slice  # of ``thin_in``
    a: Tensor  # (rank, inputs), times the scale
    b: Tensor  # (outputs, rank)
    keep: Tensor | None


class FirstFactors(NamedTuple):
    """``(x @ a.T) @ b[part].T`` is a pre-activation's term, since b is zero for the other's a."""

    a: Tensor  # (ranks, K)
    b: Tensor  # (parts, N, ranks)
    each: Sequence[Factors]


def keep_of(adapter: Adapter) -> Tensor | None:
    """A new view, since a kernel reads a mask once for all who hold the same object."""
    return None if adapter.keep is None else as_matrix(as_dense(adapter.keep))[...]


def _copy_a(adapter: Adapter, target: Tensor) -> Tensor:
    a, rank = adapter.a, adapter.a.shape[0]
    torch.mul(a.to(torch.promote_types(a.dtype, target.dtype)), adapter.scale, out=target[:rank])
    if rank < len(target):
        target[rank:].zero_()
    return target


def first_factors(call: LoraCall) -> FirstFactors:
    x, ranks, layout = call.operands.x, call.first_ranks, call.layout
    parts = 2 if layout else len(call.widths)
    a = x.new_empty((sum(ranks), x.shape[-1]), dtype=call.thin_dtype)
    b = x.new_zeros((parts, call.n, sum(ranks)), dtype=call.thin_dtype)
    found = []
    for place, (adapter, start) in enumerate(zip(call.adapters, (0, ranks[0]))):
        if adapter is None:
            continue
        columns = slice(start, start + ranks[place])
        own, keep = _copy_a(adapter, a[columns]), keep_of(adapter)
        halves = split(adapter.b.T, layout) if layout else [adapter.b.T]
        for part, half in enumerate(halves, place):
            b[part, :, start : start + len(half)].copy_(half.T)
            found.append(Factors(place, part, columns, own, b[part, :, columns], keep))
    return FirstFactors(a, b, found)


def last_a(adapter: Adapter, dtype: torch.dtype) -> Tensor:
    shape = padded_rank(adapter), adapter.a.shape[1]
    return _copy_a(adapter, adapter.a.new_empty(shape, dtype=dtype))


def last_b(adapter: Adapter, dtype: torch.dtype) -> Tensor:
    (outputs, rank), padded = adapter.b.shape, padded_rank(adapter)
    new = adapter.b.new_empty if rank == padded else adapter.b.new_zeros
    b = new((outputs, padded), dtype=dtype)
    b[:, :rank].copy_(adapter.b)
    return b
