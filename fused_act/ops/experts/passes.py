"""The forward and the backward of a stack of experts, as sequences of grouped GEMMs.

The backward sorts the routing again, which takes microseconds, so that only the ids are saved.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.problems import Tensors
from fused_act.ops.checks import given
from fused_act.ops.experts.expert_call import ExpertsCall, is_transposed
from fused_act.ops.experts.grouped_gemms import GroupedGemms, Runners
from fused_act.ops.gemm.operands import as_dense, as_matrix


class Passes:
    """It holds the kernels for calls like the example, and none of its tensors."""

    def __init__(self, example: ExpertsCall, backend: str, runners: Runners) -> None:
        self._runners = runners
        self._backend, self._epilogue, operands = backend, example.problem, example.operands
        self._router = select.choose_router(backend, self._epilogue, len(operands.w_in))

    def _start(self, call: ExpertsCall, needs_scales: bool) -> GroupedGemms:
        _, index, scale, w_in, *_ = call.operands
        dtype, rows = self._epilogue.arithmetic_dtype, call.rows
        if call.presorted:
            routing = self._router.from_offsets(as_dense(index), rows)
            if scale is not None:
                routing = routing._replace(scales=as_dense(scale.to(dtype)).view(-1))
            elif needs_scales:
                routing = routing._replace(scales=w_in.new_ones(rows, dtype=dtype))
        else:
            routing = self._router.sort(_rows_of(index), _rows_of(scale), len(w_in), dtype)
        return GroupedGemms(self._backend, self._router, routing, rows, self._runners)

    def _project(
        self, call: ExpertsCall, gemms: GroupedGemms, saves: bool
    ) -> tuple[Tensors, Tensor]:
        x, _, _, w_in, _, b_in, _, w_up, b_up, *_ = call.operands
        weights, biases = given(w_in, w_up), given(b_in, b_up)
        return gemms.project(_rows_of(x), weights, biases, call.activation, self._epilogue, saves)

    def _unsorted(self, results: Tensor, gemms: GroupedGemms, weights: Tensor | None) -> Tensor:
        if gemms.routing.rows is None:
            return self._without_tails([results], gemms)[0]
        weights = None if weights is None else _rows_of(weights)
        return self._router.combine(results, gemms.routing.rows, weights)

    def forward(self, call: ExpertsCall) -> list[Tensor]:
        operands, gemms = call.operands, self._start(call, needs_scales=False)
        saved, value = self._project(call, gemms, call.returns_rows)
        results = gemms.matmul(
            "out", [value], [operands.w_out], operands.b_out, scaled=call.presorted
        )
        del value
        result = _shaped(self._unsorted(results, gemms, operands.scale), call.result_shape)
        return [result, *self._without_tails(saved, gemms)]

    def _without_tails(self, matrices: Tensors, gemms: GroupedGemms) -> Tensors:
        """No GEMM writes the rows past the last group, but a hook or NaN check reads them."""
        for matrix in matrices:
            self._router.clear_tail(matrix, gemms.routing.bounds)
        return matrices

    def backward(self, call: ExpertsCall) -> list[Tensor]:
        """From the result's gradient to the pre-activations'."""
        operands, needed, gemms = call.operands, call.needed, self._start(call, needs_scales=True)
        grad, scales, found = _rows_of(operands.grad), gemms.routing.scales, {}
        if "b_out" in needed:
            found["b_out"] = self._router.group_sums(grad, gemms.routing)
        inner = call.returns_rows or needed.keys() - {"w_out", "b_out"}
        saved: Tensors = list(map(_rows_of, given(operands.saved, operands.saved_up)))
        if not saved and (inner or "w_out" in needed):
            saved = self._project(call, gemms, saves=True)[0]
        gradients: Tensors = []
        if inner:
            gradients, value = self._through_activation(call, gemms, grad, saved, found)
        else:
            value = call.activation.forward(saved, row_scale=scales) if "w_out" in needed else None
        del saved
        if value is not None:
            transposed = is_transposed(operands.w_out)
            found["w_out"] = gemms.weight_gradient("w_out", grad, value, grad, transposed)
        rows = self._without_tails(gradients, gemms) if call.returns_rows else []
        return [*(_shaped(found[name].to(t.dtype), t.shape) for name, t in needed.items()), *rows]

    def input_backward(self, call: ExpertsCall) -> list[Tensor]:
        """From the pre-activations' gradients on. x's comes first, so that its rows are freed."""
        operands, needed, gemms = call.operands, call.needed, self._start(call, needs_scales=False)
        gradients = list(map(_rows_of, given(operands.saved, operands.saved_up)))
        weights, found = given(operands.w_in, operands.w_up), []
        if "x" in needed:
            results = gemms.matmul("x", gradients, [weight.mT for weight in weights])
            found.append(_shaped(self._unsorted(results, gemms, None), operands.x.shape))
            del results
        for name, weight, gradient in zip(("w_in", "w_up"), weights, gradients):
            if name in needed:
                x = _rows_of(operands.x)
                found.append(gemms.weight_gradient(name, gradient, x, x, is_transposed(weight)))
        return found

    def _through_activation(
        self,
        call: ExpertsCall,
        gemms: GroupedGemms,
        grad: Tensor,
        saved: Tensors,
        found: dict[str, Tensor],
    ) -> tuple[Tensors, Tensor | None]:
        """Returns the pre-activations' gradients and the weighted value. Small ones are found."""
        needed, math = call.needed, self._epilogue.math
        parameters = [name for name in call.differentiable if name.startswith("learnable")]
        mask = [True] * math.variant.formula.arity
        mask += [name in needed for name in (*parameters, "scale", "w_out")]
        math = dataclasses.replace(math, output_mask=tuple(mask), scaled=True)
        epilogue = dataclasses.replace(self._epilogue, math=math)
        biased, w_out = "b_in" in needed or "b_up" in needed, call.operands.w_out
        results = gemms.through_activation(grad, w_out, saved, call.activation, epilogue, biased)
        found |= zip(("b_in", "b_up"), results.biases)
        found |= zip(filter(needed.__contains__, parameters), results.parameters)
        if results.scales is not None:
            found["scale"] = _scale_gradient(call, gemms, grad, results.scales)
        return results.preactivations, results.value


def _scale_gradient(call: ExpertsCall, gemms: GroupedGemms, grad: Tensor, by_row: Tensor) -> Tensor:
    """From each sorted row's share without b_out, to each slot's whole."""
    (bounds, _, _, rows, *_), b_out = gemms.routing, call.operands.b_out
    if rows is None:
        row = torch.arange(gemms.rows, device=grad.device)[:, None]
        total, routed = by_row[:, None], row < bounds[-1]
    else:
        total, routed = by_row[rows], rows >= 0
    if b_out is not None:
        ids = _rows_of(call.operands.routing) if rows is not None else None
        ids = torch.searchsorted(bounds[1:], row, right=True) if ids is None else ids
        total = total + _wide_matmul(grad, as_dense(b_out).T).gather(1, (ids * routed).long())
    return torch.where(routed, total, 0)


def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, torch.float32)
    if a.is_cuda and a.dtype != dtype and not torch.version.hip:
        return torch.mm(a, b, out_dtype=dtype)
    return a.to(dtype) @ b.to(dtype)


def _rows_of(tensor: Any) -> Tensor:
    return as_dense(as_matrix(tensor))


def _shaped(tensor: Tensor, shape: Any) -> Tensor:
    """Detached, since callers could not update a view in place."""
    return tensor if tensor.shape == shape else tensor.view(shape).detach()
