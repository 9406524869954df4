"""States a GEMM and its epilogue as a problem, and launches any kernel that takes it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fused_act.backends import aten_grouped, select
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.launches import largest
from fused_act.backends.operands import Operand
from fused_act.backends.problems import SCALE_BLOCK, Cast, GemmProblem, Scale, Segment
from fused_act.ops.checks import given
from fused_act.ops.mlp import casts
from fused_act.ops.mlp.epilogue import (
    Activate,
    Differentiate,
    Epilogue,
    Results,
    Store,
)
from fused_act.ops.mlp.sorted_rows import Grouping, SortedRows
from fused_act.ops.mlp.workspace import Copies, Workspace

aten = torch.ops.aten
_ROWS_FOR_A_COPY = 32  # of each expert


def run(
    work: Workspace, segments: Sequence[Segment], epilogue: Epilogue, routing: Grouping | None
) -> Results | None:
    """None if no kernel of ours takes it."""
    if isinstance(epilogue, Store):
        # cuBLAS is as good at one dense GEMM.
        if epilogue.dtype or not (routing or segments[1:] or any(s.b_scales for s in segments)):
            return None
    elif any(role.one_per == "channel" for role in work.call.parameter_roles) or (
        isinstance(epilogue, Differentiate) and epilogue.missing_terms
    ):
        return None
    results = _new_results(work, segments, epilogue)
    problem = _problem_of(work, segments, epilogue, results)
    copies, unwritten = (
        _casts_of(work, epilogue, results, routing) if segments[0].a_scale else ({}, [])
    )
    if copies and _launch(
        work, _with_casts(work, problem, copies, unwritten), segments, epilogue, routing, results
    ):
        work.copies |= copies
        for matrix in unwritten:
            casts.note_unwritten(work, matrix)
        return results
    return results if _launch(work, problem, segments, epilogue, routing, results) else None


def _casts_of(
    work: Workspace, epilogue: Epilogue, results: Results, routing: Grouping | None
) -> tuple[Copies, list[Operand]]:
    """The FP8 copies that the epilogue may write, and the outputs that they make needless."""
    if isinstance(epilogue, Store):
        return {}, []
    firsts = results.preactivations if isinstance(epilogue, Activate) else epilogue.gradients
    is_whole, layout = not work.call.sizes.n % SCALE_BLOCK, work.call.layout
    # Beside all of a backward's 16-bit outputs, transposing would leave room for only two stages.
    transposes = is_whole and (isinstance(epilogue, Activate) or not epilogue.uses[0].as_it_is)
    outputs = [(each, epilogue.uses[1]) for each in given(results.value)]
    if layout is None or (is_whole and layout != "interleaved"):  # or a scale would span tiles
        outputs += [(each, epilogue.uses[0]) for each in firsts]
    copies: Copies = {}
    unwritten = []
    for matrix, uses in outputs:
        forms = [each for each in uses.forms if each.block[1] and each.transposed <= transposes]
        copies |= {(matrix, each): casts.new_copy(work, matrix, each, routing) for each in forms}
        unwritten += [matrix] * (not uses.as_it_is and 0 < len(forms) == len(uses.forms))
    return copies, unwritten


def _with_casts(
    work: Workspace, problem: GemmProblem, copies: Copies, unwritten: Sequence[Operand]
) -> GemmProblem:
    def parts(matrix: Operand, of: Operand, dim: int = -1) -> Sequence[Operand]:
        return [matrix] if of.shape[1] == work.call.sizes.n else work.parts([matrix], dim)

    found = []
    for (matrix, form), (data, scale) in copies.items():
        halves = (parts(each, matrix, 0 if form.transposed else 1) for each in (data, scale.values))
        for output, own, values in zip(parts(matrix, matrix), *halves):
            cast = Cast(own, scale._replace(values=values), form.transposed)
            found.append((problem.outputs.index(output), cast))
    skipped = (problem.outputs.index(part) for each in unwritten for part in parts(each, each))
    return dataclasses.replace(problem, casts=tuple(found), unwritten=tuple(skipped))


def wgrad(
    work: Workspace,
    grad: Operand,
    x: Operand,
    routing: Grouping | None,
    result: Operand,
    lora_scale: float | None,
    in_fp8: bool,
) -> bool:
    """False if no kernel of ours takes it."""
    along_k = Segment(grad.mT, (x.mT,), largest(work.rows))
    if in_fp8:
        a = casts.cast(work, grad, casts.COLUMNS, routing)
        b = casts.cast(work, x, casts.TRANSPOSED_BLOCKS, routing)
        along_k = Segment(a.data, (b.data,), a.data.shape[1], a.scale, (b.scale,))
    outputs = (result.moved(0, -1) if routing else result,)
    problem = GemmProblem(work.identity(result.shape[-2:]), (along_k,), (), (), (), outputs)
    problem = dataclasses.replace(problem, accumulates=work.call.is_tile and lora_scale is None)
    if routing is None:
        return work.launch(problem) is not None
    form = {} if lora_scale is None else {"alpha": lora_scale, "is_low_rank": True}
    routing = Grouping(routing.rows) if in_fp8 else routing
    grouped = _grouped(work, problem, routing, [grad, x, result], along_k=True, **form)
    return bool(grouped and work.launch(grouped))


def _launch(
    work: Workspace,
    problem: GemmProblem,
    segments: Sequence[Segment],
    epilogue: Epilogue,
    routing: Grouping | None,
    results: Results,
) -> bool:
    if routing is None:
        if isinstance(epilogue, Differentiate):
            problem = _with_totals(work, problem, epilogue, results)
        return work.launch(problem) is not None
    is_low_rank = isinstance(epilogue, Store) and epilogue.ranks is not None
    matrices = [matrix for each in segments for matrix in (each.a, *each.b)]
    grouped = _grouped(work, problem, routing, matrices, is_low_rank=is_low_rank)
    if grouped is None or not select.choose(work.backend, grouped):
        return False
    laid_out = [each._replace(b=tuple(_laid_out(work, b) for b in each.b)) for each in segments]
    grouped = dataclasses.replace(
        grouped,
        segments=_problem_of(work, laid_out, epilogue, results).segments,
        scales=None if isinstance(epilogue, Activate) else epilogue.scales,
    )
    if isinstance(epilogue, Differentiate):
        _launch_with_partials(work, grouped, epilogue, routing.rows, results)
    else:
        work.launch(grouped)
    return True


def _problem_of(
    work: Workspace, segments: Sequence[Segment], epilogue: Epilogue, results: Results
) -> GemmProblem:
    """Without reductions. A stacked operand has the stride of its experts last."""

    def stacked(operands: Sequence[Operand]) -> tuple[Operand, ...]:
        moved = [each.moved(0, -1) if work.call.is_routed else each for each in operands]
        return work.parts(moved, 0) if isinstance(epilogue, Activate) else tuple(moved)

    def scales(each: Segment) -> tuple[Scale, ...]:
        own = [
            s._replace(values=s.values.moved(0, -1)) if work.call.is_routed else s
            for s in each.b_scales
        ]
        layout = work.call.layout if isinstance(epilogue, Activate) else None
        if not (own and layout):
            return tuple(own)
        half = each.b[0].shape[-2] // 2
        firsts = {"gate_up": (0, half), "up_gate": (half, 0), "interleaved": (0, 1)}[layout]
        return tuple(
            own[0]._replace(first_row=i, step=1 + (layout == "interleaved")) for i in firsts
        )

    sums = tuple(each._replace(b=stacked(each.b), b_scales=scales(each)) for each in segments)
    parameters = tuple(
        t.as_vector(work.call.sizes.n) for t in given(*work.call.activation.learnable)
    )
    value = given(results.value)
    if isinstance(epilogue, Store):
        pointwise = work.identity(value[0].shape, scaled=epilogue.scales is not None)
        return GemmProblem(pointwise, sums, stacked(given(epilogue.bias)), (), (), tuple(value))
    if isinstance(epilogue, Activate):
        outputs = *work.parts(results.preactivations), *value
        return GemmProblem(
            work.activation(), sums, stacked(epilogue.biases), (), parameters, outputs
        )
    pointwise, outputs = (
        epilogue.problem(work, bool(value)),
        (*work.parts(epilogue.gradients), *value),
    )
    return GemmProblem(pointwise, sums, (), work.parts(epilogue.saved), parameters, outputs)


def _new_results(work: Workspace, segments: Sequence[Segment], epilogue: Epilogue) -> Results:
    """The matrices that a fused kernel writes."""
    n, width = work.call.sizes.n, segments[0].b[0].shape[-2]
    if isinstance(epilogue, Store):
        return Results(epilogue.ranks or work.new_rows(width))
    if isinstance(epilogue, Activate):
        kept = [work.new_rows(width) for _ in segments[0].b if epilogue.keeps_preactivations]
        return Results(work.new_rows(n), kept)
    value = work.new_rows(n) if epilogue.computes_value(work) else None
    return Results(value, products_left=epilogue.products)


def _grouped(
    work: Workspace,
    problem: GemmProblem,
    routing: Grouping,
    matrices: Sequence[Operand],
    **form: Any,
) -> GroupedGemmProblem | None:
    """After a sort, its kernel is for the bucket's most rows, and reads their real number."""
    rows, pointwise, device = routing.rows, problem.pointwise, work.call.device
    (experts,), gathered = work.call.sizes.stack, routing.gathered and routing.gathered.name
    if rows.unsorted:
        form |= {"unsorted": rows.unsorted, "gathered": gathered}
        return GroupedGemmProblem(**vars(problem), groups=experts, **form)
    if not rows.routing.tiles:
        return None
    work.needs_python |= device.type == "cuda" and pointwise.dtype == torch.float32
    shape = torch.Size(map(int, map(largest, pointwise.shape)))
    problem = dataclasses.replace(problem, pointwise=dataclasses.replace(pointwise, shape=shape))
    return GroupedGemmProblem(
        **vars(problem),
        **form,
        groups=experts,
        gathered=gathered if rows.routing.tokens else None,
        tf32=work.settings.tf32 and pointwise.dtype == torch.float32,
        suits_grouped_mm=aten_grouped.grouped_mm_takes(device, experts, matrices),
        may_wait=not work.settings.capturing,
    )


def _laid_out(work: Workspace, weight: Operand) -> Operand:
    """Without tensor cores, a K-major B is three times slower. Many rows repay a copy."""
    has_many_rows = largest(work.rows) >= _ROWS_FOR_A_COPY * weight.shape[0]
    copies = (
        work.call.dtype == weight.dtype == torch.float32
        and not work.settings.tf32
        and has_many_rows
    )
    return work.program.copy_of(weight.mT).mT if copies and weight.strides[1] != 1 else weight


def _partials(name: str, width: int) -> Operand:
    """The kernel's tile decides how many rows it has."""
    return Operand.dense(name, (2, width), torch.float32)


def _reduced(
    work: Workspace, epilogue: Differentiate
) -> tuple[list[tuple[int, Operand]], list[tuple[int, Operand]]]:
    """The partial sums of the biases' gradients and of the parameters', with the results to sum."""
    call, arity = work.call, work.call.activation.formula.arity
    widths = [each.shape[1] for each in epilogue.gradients if epilogue.biases]
    biases = [_partials(f"bias partials {i}", width) for i, width in enumerate(widths)]
    count = sum(epilogue.parameters)
    parameters = [_partials(f"parameter partials {i}", call.sizes.n) for i in range(count)]
    return list(enumerate(work.parts(biases))), list(enumerate(parameters, arity))


def _with_totals(
    work: Workspace, problem: GemmProblem, epilogue: Differentiate, results: Results
) -> GemmProblem:
    """A scalar's gradient is summed along the rows, and any other down the columns."""
    call, new, (biases, parameters) = work.call, work.program.new, _reduced(work, epilogue)
    dtype = work.total_dtype(call.dtype)
    results.biases = [new(t.shape[1:], dtype) for t in epilogue.gradients if epilogue.biases]
    trainable = list(itertools.compress(given(*call.activation.learnable), epilogue.parameters))
    results.parameters = [new(each.shape, each.dtype) for each in trainable]
    names = dict.fromkeys(partials.name for _, partials in biases + parameters)
    totals = zip(names, (*results.biases, *results.parameters))
    is_scalar = [math.prod(each.shape) == 1 for each in trainable]
    return dataclasses.replace(
        problem,
        column_sums=(*biases, *(each for each, one in zip(parameters, is_scalar) if not one)),
        row_sums=tuple(itertools.compress(parameters, is_scalar)),
        totals={name: (total.name, total.dtype) for name, total in totals},
    )


def _launch_with_partials(
    work: Workspace,
    problem: GroupedGemmProblem,
    epilogue: Differentiate,
    rows: SortedRows,
    results: Results,
) -> None:
    """Each tile writes partial sums, which are then added up by group or by row."""
    program, call, (biases, parameters) = work.program, work.call, _reduced(work, epilogue)
    by_row = _partials("row partials", problem.pointwise.shape[0])
    scale_result = call.activation.formula.arity + len(parameters)
    row_sums = ((scale_result, by_row),) if epilogue.scale_gradient else ()
    problem = dataclasses.replace(problem, column_sums=(*biases, *parameters), row_sums=row_sums)
    kernel = select.choose(work.backend, problem)
    assert kernel
    partials = {
        key: program.new(shape, torch.float32, key) for key, shape in kernel.partials.items()
    }
    program.launch(kernel.prepare())
    if row_sums:
        shares = partials.pop(by_row.name).narrow(1, 0, work.rows)
        like = shares._replace(shape=(work.rows,))
        results.scales = program.result_of(like, aten.sum.dim_IntList, shares, [0])
    sums = [rows.tile_sums(each) for each in partials.values()]
    count = len(sums) - len(parameters)
    results.biases = [program.converted(t, work.total_dtype(call.dtype)) for t in sums[:count]]
    trainable = itertools.compress(given(*call.activation.learnable), epilogue.parameters)
    results.parameters = [_total(work, *pair) for pair in zip(sums[count:], trainable)]


def _total(work: Workspace, by_group: Operand, parameter: Operand) -> Operand:
    dims = [0, 1] if math.prod(parameter.shape) == 1 else [0]
    like = parameter._replace(dtype=by_group.dtype)
    total = work.program.result_of(like, aten.sum.dim_IntList, by_group, dims)
    return work.program.converted(total, parameter.dtype)
