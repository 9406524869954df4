"""The experts' routing within a pass. Each pass sorts the ids again, which takes microseconds."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.aten_grouped import add_product, wide
from fused_act.backends.grouping import Routing, Unsorted
from fused_act.backends.operands import Operand
from fused_act.ops.mlp.workspace import Workspace


class SortedRows:
    """A row for each slot, in the order of the experts. Presorted rows are their own tokens."""

    unsorted: Unsorted | None = None

    def __init__(self, work: Workspace) -> None:
        program, call = work.program, work.call
        self._work, self._program = work, program
        self._index, scale = program.dense(call.tensors["routing"]), call.tensors.get("scale")
        (experts,), dtype = call.sizes.stack, wide(call.dtype)
        in_kernels = select.routes_in_kernels(work.backend, work.activation(), experts)
        self._router = select.router_for(program, in_kernels)
        routing = Routing(program.new((experts + 1,), torch.int32, "bounds"))
        if call.presorted:
            self._weights, rows = None, next(iter(call.tensors.values()))
            routing = routing._replace(
                scales=scale and program.converted(scale.view(work.rows), dtype)
            )
            self.routing = self._router.from_offsets(self._index, rows, routing)
            return
        assert scale
        self._weights = scale
        routing = routing._replace(
            scales=program.new((work.rows,), dtype),
            tokens=program.new((work.rows,), torch.int32, "tokens"),
            rows=program.new(self._index.shape, torch.int32),
        )
        self.routing = self._router.sort(self._index, scale, routing)

    def scales_or_ones(self) -> Operand:
        if self.routing.scales:
            return self.routing.scales
        ones = self._program.new((self._work.rows,), wide(self._work.call.dtype))
        self._program.call(torch.ops.aten.fill_.Scalar, ones, 1)
        return ones

    def scaled(self, matrix: Operand) -> Operand:
        """Each row times its scale."""
        if not (scales := self.routing.scales):
            return matrix
        result = self._program.new(matrix.shape, matrix.dtype)
        column = scales.view(self._work.rows, 1)
        self._program.call(torch.ops.aten.mul.out, matrix, column, out=result)
        return result

    def gathered(self, by_token: Operand) -> Operand:
        """A sorted copy, for ATen's GEMMs."""
        if not (tokens := self.routing.tokens):
            return by_token
        like = by_token._replace(shape=(self._work.rows, by_token.shape[1]))
        return self._program.result_of(
            like, torch.ops.aten.index_select.default, by_token, 0, tokens
        )

    def by_token(self, results: Operand, weighted: bool) -> Operand:
        """Adds up each token's rows. Presorted rows must have their scales already."""
        if not self.routing.rows:
            return self.clear_tail(results)
        return self._router.combine(results, self.routing.rows, self._weights if weighted else None)

    def clear_tail(self, *matrices: Operand) -> Operand:
        """No GEMM writes the rows past the last group, but a hook or a check for NaN reads them."""
        self._router.clear_tail(matrices, self.routing.bounds)
        return matrices[0]

    def clear_empty_groups(self, stack: Operand) -> None:
        self._router.clear_empty_groups(stack, self.routing.bounds)

    def sums(self, matrix: Operand, of_tokens: bool = False) -> Operand:
        """Over each group. A matrix ``of_tokens`` is gathered, and weighted."""
        routing = self.routing if of_tokens else Routing(self.routing.bounds)
        sums = self._router.group_sums(matrix, routing)
        return self._program.converted(sums, self._work.total_dtype(matrix.dtype))

    def tile_sums(self, partials: Operand) -> Operand:
        """(tiles, rows of each, N) -> (E, N)"""
        (tiles, height, width), bounds = partials.shape, self.routing.tile_bounds
        assert bounds
        if height > 1:
            bounds = self._program.result_of(bounds, torch.ops.aten.mul.Scalar, bounds, height)
        return self._router.group_sums(partials.view(tiles * height, width), Routing(bounds))

    def scale_gradient(self, by_row: Operand, grad: Operand) -> Operand:
        """From each sorted row's share without b_out, to each slot's whole."""
        tensors, (bounds, _, _, rows, *_) = self._work.call.tensors, self.routing
        operands = by_row, bounds, rows, self._index, grad, tensors.get("b_out")
        return self._program.result_of(
            tensors["scale"], _by_slot, *operands, tensors["scale"].dtype
        )


class UnsortedRows(SortedRows):
    """For a forward of a few rows, which stay in the order of their slots."""

    def __init__(self, work: Workspace) -> None:
        program, call = work.program, work.call
        self._work, self._program, self._router = work, program, select.router_for(program, True)
        self._index, scale = program.dense(call.tensors["routing"]), call.tensors.get("scale")
        self.unsorted = Unsorted(self._index)
        scales = scale.view(work.rows) if scale and call.presorted else None
        self.routing = Routing(self._index, scales)  # Offsets show the tail as well as bounds do.

    def by_token(self, results: Operand, weighted: bool) -> Operand:
        call = self._work.call
        if call.presorted:
            return self.clear_tail(results)
        return self._router.combine(results, self._index, call.tensors["scale"], *call.sizes.stack)


class Grouping(NamedTuple):
    """Each expert's rows meet its own weights and biases."""

    rows: SortedRows
    gathered: Operand | None = None  # an operand that has a row for each token instead


def rows_for(work: Workspace, is_inference: bool) -> SortedRows:
    sizes = work.call.sizes
    may_spare = is_inference and sizes.features and sizes.outputs
    spares = may_spare and select.spares_the_sort(work.backend, work.activation(), *sizes.stack)
    return UnsortedRows(work) if spares else SortedRows(work)


def _by_slot(
    by_row: Tensor,
    bounds: Tensor,
    rows: Tensor | None,
    ids: Tensor,
    grad: Tensor,
    b_out: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if rows is None:
        row = torch.arange(len(by_row), device=grad.device)[:, None]
        total, routed = by_row[:, None], row < bounds[-1]
        ids = ids if b_out is None else torch.searchsorted(bounds[1:], row, right=True)
    else:
        total, routed = by_row[rows], rows >= 0
    if b_out is not None:
        biases = b_out.clone(memory_format=torch.contiguous_format)  # so strides change no bit
        shares = by_row.new_empty((len(grad), len(biases)))
        add_product(shares, grad, biases.T, 1.0, False)
        total = total + shares.gather(1, (ids * routed).long())
    return torch.where(routed, total, 0).to(dtype)
