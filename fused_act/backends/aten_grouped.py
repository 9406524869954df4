"""Routing and grouped GEMMs through ATen. Only a loop over the experts waits for a GPU."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.backends import devices
from fused_act.backends.fp8_weights import Block, dequantize
from fused_act.backends.grouping import Routing
from fused_act.backends.operands import Operand
from fused_act.backends.problems import VECTOR
from fused_act.backends.program import ProgramWriter


class AtenRouter:
    def __init__(self, program: ProgramWriter) -> None:
        self._program = program

    def sort(self, ids: Operand, weights: Operand, routing: Routing) -> Routing:
        results = [each for each in routing[:4] if each]
        arguments = ids, weights, routing.groups, results[1].dtype
        self._program.call(_sort, *arguments, returns=results)
        return routing

    def from_offsets(self, offsets: Operand, rows: Operand, routing: Routing) -> Routing:
        self._program.call(_bounds, offsets, rows, returns=[routing.bounds])
        return routing

    def combine(
        self, results: Operand, rows: Operand, weights: Operand | None, experts: int = 0
    ) -> Operand:
        like = results._replace(shape=(rows.shape[0], results.shape[1]))
        return self._program.result_of(like, _combine, results, rows, weights)

    def clear_tail(self, matrices: Sequence[Operand], bounds: Operand) -> None:
        for matrix in matrices:
            self._program.call(_clear_tail, matrix, bounds)

    def clear_empty_groups(self, stack: Operand, bounds: Operand) -> None:
        self._program.call(_clear_empty_groups, stack, bounds)

    def group_sums(self, matrix: Operand, routing: Routing) -> Operand:
        like = Operand.dense("", (routing.groups, matrix.shape[1]), wide(matrix.dtype))
        return self._program.result_of(like, _group_sums, matrix, *routing[:3])


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _sort(ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype) -> list[Tensor]:
    routed = (ids >= 0) & (ids < experts)
    keys, slots = torch.where(routed, ids, experts).flatten().sort(stable=True)
    bounds = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device))
    rows, tokens = torch.where(routed, slots.argsort().view_as(ids), -1), slots // ids.shape[1]
    return [bounds.int(), weights.flatten()[slots].to(dtype), tokens.int(), rows.int()]


def _bounds(offsets: Tensor, rows: Tensor) -> Tensor:
    return F.pad(offsets.clamp(0, len(rows)).cummax(0).values, (1, 0)).int()


def _combine(results: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    total = results.new_zeros((len(rows), results.shape[1]), dtype=wide(results.dtype))
    for k, row in enumerate(rows.unbind(1)):
        term = results[row].to(total.dtype)
        if weights is not None:
            term *= weights[:, k, None].to(total.dtype)
        total += term.masked_fill_(row[:, None] < 0, 0)
    return total.to(results.dtype)


def _clear_tail(matrix: Tensor, bounds: Tensor) -> None:
    tail = torch.arange(len(matrix), device=matrix.device) >= bounds[-1]
    (matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix).masked_fill_(tail[:, None], 0)


def _clear_empty_groups(stack: Tensor, bounds: Tensor) -> None:
    stack.masked_fill_((bounds.diff() == 0)[:, None, None], 0)


def _group_sums(
    matrix: Tensor, bounds: Tensor, scales: Tensor | None, tokens: Tensor | None
) -> Tensor:
    terms = (matrix if tokens is None else matrix.index_select(0, tokens)).to(wide(matrix.dtype))
    terms = terms if scales is None else terms * scales[:, None]
    return torch.segment_reduce(terms, "sum", offsets=bounds, unsafe=True)


def grouped_mm_takes(device: torch.device, groups: int, operands: Sequence[Operand]) -> bool:
    """On an architecture without its kernel, F.grouped_mm is a loop too, but in C++."""
    return (
        devices.capability_of(device) >= 80
        and groups < 1024
        and all(each.dtype == torch.bfloat16 and _has_whole_vectors(each) for each in operands)
    )


def _has_whole_vectors(operand: Operand) -> bool:
    *outer, smallest = sorted(operand.strides, reverse=True)
    is_dense = 1 in operand.strides[-2:] and smallest == 1 and operand.aligned
    return (
        is_dense
        and all(operand.shape)
        and not any(n % VECTOR for n in (*outer, *operand.shape[1:]))
    )


def grouped_mm(
    rows: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None, bounds: Tensor
) -> Tensor:
    """``Σ rows @ weights[e].T + bias[e]`` for each group e. It leaves the tail undefined."""
    total, *others = (F.grouped_mm(a, b.mT, offs=bounds[1:]) for a, b in zip(rows, weights))
    if bias is not None:
        row = torch.arange(len(total), device=total.device, dtype=bounds.dtype)
        others.append(bias[torch.searchsorted(bounds[1:-1], row, right=True)])
    for other in others:
        total += other
    return total


def looped_mm(
    result: Tensor,
    rows: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: Tensor | None,
    bounds: Tensor,
    scales: Sequence[Tensor],
    blocks: Sequence[Block],
) -> None:
    """The same. Any FP8 weights come first, with their scales, and are dequantised one by one."""
    groups = groups_of(bounds)
    result[groups[-1].stop :] = 0
    for e, group in enumerate(groups):
        if group.start < group.stop:
            own = [each[e] for each in weights]
            for i, (scale, block) in enumerate(zip(scales, blocks)):
                own[i] = dequantize(own[i], scale[e], block, rows[i].dtype)
            pairs = [(a[group], b.T) for a, b in zip(rows, own)]
            _sum_of_products(result[group], pairs, None if bias is None else bias[e])


def _sum_of_products(
    result: Tensor, pairs: Sequence[tuple[Tensor, Tensor]], bias: Tensor | None
) -> None:
    (a, b), *others = pairs
    if others or not a.dtype == b.dtype == result.dtype:
        # cuBLAS rounds a product before it adds it to a 16-bit total.
        total = result.to(wide(result.dtype)) if result.is_cuda else result
        total = total if bias is None else total.copy_(bias)
        # A low-rank term is the last, and is taken first, lest the total swallow it.
        for i, (a, b) in enumerate(reversed(pairs)):
            add_product(total, a, b, 1.0, i > 0 or bias is not None)
        result.copy_(total)
    elif bias is None:
        torch.mm(a, b, out=result)
    else:
        torch.addmm(bias.contiguous(), a, b, out=result)


def grouped_wgrad(a: Tensor, b: Tensor, bounds: Tensor) -> Tensor:
    """``a.T @ b`` for each group: (R, M), (R, N) -> (E, M, N). An empty group's is undefined."""
    return F.grouped_mm(a.T, b, offs=bounds[1:])


def looped_wgrad(
    result: Tensor, a: Tensor, b: Tensor, bounds: Tensor, alpha: float, accumulates: bool
) -> None:
    for total, group in zip(result, groups_of(bounds)):
        add_product(total, a[group].T, b[group], alpha, accumulates)


def groups_of(bounds: Tensor) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(bounds.tolist())]


def add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float, accumulates: bool) -> None:
    """Adds ``alpha * a @ b`` to the total, or replaces that. The dtypes may differ."""
    factors = {"alpha": alpha, "beta": int(accumulates)}
    if a.dtype == b.dtype == total.dtype:
        total.addmm_(a, b, **factors)
    elif a.dtype == b.dtype and total.dtype == torch.float32 and _cublas_widens(a):
        torch.addmm(total, a, b, total.dtype, **factors, out=total)
    else:
        dtype = wide(torch.promote_types(a.dtype, b.dtype))
        total.copy_(total.to(dtype).addmm_(a.to(dtype), b.to(dtype), **factors))


def _cublas_widens(matrix: Tensor) -> bool:
    oldest = {torch.float16: 70, torch.bfloat16: 80}.get(matrix.dtype, math.inf)
    return matrix.is_cuda and matrix.numel() > 0 and devices.capability_of(matrix.device) >= oldest
