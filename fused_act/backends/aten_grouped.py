"""Routing and grouped GEMMs through ATen. Only the loop over the experts waits for a GPU."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.backends import devices
from fused_act.backends.grouping import Routing
from fused_act.backends.problems import VECTOR, Tensors, is_aligned


class AtenRouter:
    def sort(self, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        routed = (ids >= 0) & (ids < experts)
        keys, slots = torch.where(routed, ids, experts).flatten().sort(stable=True)
        bounds = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device)).int()
        rows = torch.where(routed, slots.argsort().view_as(ids), -1)
        return Routing(bounds, weights.flatten()[slots].to(dtype), slots // ids.shape[1], rows)

    def from_offsets(self, offsets: Tensor, rows: int) -> Routing:
        return Routing(F.pad(offsets.clamp(0, rows).cummax(0).values, (1, 0)).int())

    def combine(self, results: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        total = results.new_zeros((len(rows), results.shape[1]), dtype=_wide(results))
        for k, row in enumerate(rows.unbind(1)):
            term = results[row].to(total.dtype)
            if weights is not None:
                term *= weights[:, k, None].to(total.dtype)
            total += term.masked_fill_(row[:, None] < 0, 0)
        return total.to(results.dtype)

    def clear_tail(self, matrix: Tensor, bounds: Tensor) -> None:
        tail = torch.arange(len(matrix), device=matrix.device) >= bounds[-1]
        matrix.masked_fill_(tail[:, None], 0)

    def group_sums(self, matrix: Tensor, routing: Routing) -> Tensor:
        terms = gathered(matrix, routing.tokens).to(_wide(matrix))
        terms = terms if routing.scales is None else terms * routing.scales[:, None]
        return torch.segment_reduce(terms, "sum", offsets=routing.bounds, unsafe=True)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def gathered(matrix: Tensor, tokens: Tensor | None) -> Tensor:
    return matrix if tokens is None else matrix.index_select(0, tokens)


def grouped_mm_serves(groups: int, *operands: Tensor) -> bool:
    """Whether F.grouped_mm has a kernel for them. Elsewhere it is a loop, or raises."""
    return (
        devices.capability_of(operands[0].device) // 10 in (9, 10)
        and groups < 1024
        and all(t.dtype == torch.bfloat16 and t.numel() and _has_whole_vectors(t) for t in operands)
    )


def _has_whole_vectors(tensor: Tensor) -> bool:
    dense = tensor.is_contiguous() or tensor.mT.is_contiguous()
    sizes = tensor.shape[1:]
    return dense and is_aligned(tensor) and not any(size % VECTOR for size in sizes)


def matmul(rows: Tensors, weights: Tensors, bias: Tensor | None, bounds: Tensor) -> Tensor:
    """``Σ rows @ weights[e].T + bias[e]`` for each group e, rounded once."""
    first, stack = rows[0], weights[0]
    if bias is None and len(rows) == 1 and grouped_mm_serves(len(stack), first, stack):
        return F.grouped_mm(first, stack.mT, offs=bounds[1:])
    result = first.new_zeros((len(first), stack.shape[1]))
    for e, group in _groups(bounds):
        a, b = _joined([t[group] for t in rows]), _joined([t[e] for t in weights])
        result[group] = F.linear(a, b, None if bias is None else bias[e].contiguous())
    return result


def _joined(matrices: Tensors) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(list(matrices), 1)


def outer_products(a: Tensor, b: Tensor, bounds: Tensor) -> Tensor:
    """``a.T @ b`` over each group's rows: (R, M), (R, N) -> (E, M, N)."""
    if grouped_mm_serves(len(bounds) - 1, a, b):
        return F.grouped_mm(a.T, b, offs=bounds[1:])
    result = a.new_zeros((len(bounds) - 1, a.shape[1], b.shape[1]))
    for e, group in _groups(bounds):
        torch.mm(a[group].T, b[group], out=result[e])
    return result


def _groups(bounds: Tensor) -> list[tuple[int, slice]]:
    pairs = enumerate(itertools.pairwise(bounds.tolist()))
    return [(e, slice(start, end)) for e, (start, end) in pairs if start < end]
