"""Stands in for Hopper's GEMM kernel on the CPU, so that all the code around its launch runs.

Like the kernel, it gets nothing but addresses and M, from Python or through TVM FFI.
"""

import ctypes
import dataclasses
import itertools

import torch
import tvm_ffi

from fused_act.backends import aten, cute, devices, select
from fused_act.backends.cute import ffi
from fused_act.backends.cute.gemm import declaration, tiles
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.launches import NativeLaunch, Recipe, Step
from fused_act.backends.problems import GemmProblem, Operand
from tests.kernels.fp8_gemms import cast_of

_functions = []  # The registry holds their handles.
_BOUNDS, _TILE_BOUNDS, _TOKENS = (
    Operand.dense(name, [1], torch.int32) for name in ("bounds", "tile_bounds", "tokens")
)


def _view(address, operand, *shape):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, operand.strides))
    memory = (ctypes.c_char * (span * operand.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=operand.dtype).as_strided(shape, operand.strides)


def _matrix(view, operand, scale, rows, k, *stack):
    """In float64, with any stack last."""
    values = view(operand, rows, k, *stack).double()
    if scale is None:
        return values
    i = (scale.first_row + torch.arange(rows) * scale.step) // (scale.rows or 2**30)
    j = torch.arange(k) // (scale.k or k)
    return values * view(scale.values, int(i[-1]) + 1, int(j[-1]) + 1, *stack)[i[:, None], j]


def _totals(problem, m, view, sizes):
    """The accumulators. ``sizes`` has the rows of each group, or of one without a stack."""
    n, stack = problem.pointwise.shape[1], [len(sizes)] * isinstance(problem, GroupedGemmProblem)
    totals = [torch.zeros(m, n, dtype=torch.float64) for _ in range(problem.accumulators)]
    for segment in problem.segments:
        tokens = torch.arange(m)
        if stack and segment.a.name == problem.gathered:
            tokens = view(_TOKENS, m)
        a = _matrix(view, segment.a, segment.a_scale, int(tokens.max()) + 1, segment.k)[tokens]
        for total, *b in itertools.zip_longest(totals, segment.b, segment.b_scales):
            weights = _matrix(view, *b, n, segment.k, *stack).view(n, segment.k, -1).unbind(-1)
            total += torch.cat([rows @ w.T for rows, w in zip(a.split(sizes), weights)])
    for total, bias in zip(totals, problem.biases):
        total += view(bias, n, *stack).reshape(n, -1).T.repeat_interleave(torch.tensor(sizes), 0)
    return totals


def _weight_gradient(problem, view):
    (m, n), (segment,), groups = problem.pointwise.shape, problem.segments, problem.groups
    a = _matrix(view, segment.a, segment.a_scale, m, segment.k)
    b = _matrix(view, *segment.b, *segment.b_scales, n, segment.k)
    bounds = itertools.pairwise((128 * view(_TILE_BOUNDS, groups + 1)).tolist())
    for total, (start, end) in zip(view(*problem.outputs, m, n, groups).unbind(-1), bounds):
        product = a[:, start:end] @ b[:, start:end].T
        total.copy_(product + total if problem.accumulates else product)


def _compute(problem, rows, address_of):
    def view(operand, *shape):
        return _view(address_of[operand.place], operand, *shape)

    def views(operands, *shape):
        return [view(operand, *shape) for operand in operands]

    is_grouped = isinstance(problem, GroupedGemmProblem)
    if is_grouped and problem.along_k:
        return _weight_gradient(problem, view)
    sizes = view(_BOUNDS, problem.groups + 1).diff().tolist() if is_grouped else [rows]
    m, n, dtype = sum(sizes), problem.pointwise.shape[1], problem.pointwise.dtype
    if not m:
        return None
    totals = _totals(problem, m, view, sizes)
    if problem.accumulates:
        return view(*problem.outputs, m, n).add_(*totals)
    own, saved = [total.to(dtype) for total in totals], views(problem.saved, m, n)
    parameters = views(problem.parameters, n)
    parameters += [view(problem.scales, m)[:, None]] if is_grouped and problem.scales else []
    operands = saved + parameters + own if saved else own + parameters
    epilogue = dataclasses.replace(problem.pointwise, shape=torch.Size((m, n)))
    results = aten.evaluate_operands(epilogue, operands)
    stored = own * problem.stores_preactivations + [results[i] for i in problem.stored_results]
    for i, (output, result) in enumerate(zip(problem.outputs, stored, strict=True)):
        if i not in problem.unwritten:
            view(output, m, n).copy_(result)
    for i, (data, scale, transposed) in problem.casts:
        copies = cast_of(stored[i].to(dtype), scale.rows, transposed, sizes)
        for operand, copy in zip((data, scale.values), copies):
            view(operand, *copy.shape).copy_(copy)
    for i, operand in problem.column_sums:
        counts = [8 * -(-size // 128) for size in sizes]
        counts = counts if is_grouped else [tiles.column_partials(problem)]
        partials = view(operand, sum(counts), n).zero_().split(counts)
        for part, shares in zip(partials, results[i].split(sizes)):
            part[-1:] = shares.sum(0)
    for i, operand in problem.row_sums:
        count, stride = (-(-n // 256), rows) if is_grouped else (tiles.row_partials(problem), m)
        view(operand._replace(strides=(stride, 1)), count, m).zero_()[-1] = results[i].sum(1)


def _operands(problem):
    scales = [s for each in problem.segments for s in (each.a_scale, *each.b_scales) if s]
    operands = [operand for a, b, *_ in problem.segments for operand in (a, *b)]
    operands += [*problem.biases, *problem.saved, *problem.parameters, *(s.values for s in scales)]
    operands += [each for i, each in enumerate(problem.outputs) if i not in problem.unwritten]
    operands += [each for _, cast in problem.casts for each in (cast.data, cast.scale.values)]
    if isinstance(problem, GroupedGemmProblem):
        operands += _BOUNDS, _TILE_BOUNDS, *filter(None, [problem.scales])
        operands += [_TOKENS] * bool(problem.gathered)
    return operands + [operand for _, operand in problem.column_sums + problem.row_sums]


def _prepare(problem):
    places, m = [operand.place for operand in _operands(problem)], problem.pointwise.shape[0]

    def run(addresses, integers, scalars, _stream):
        assert list(scalars) == [*problem.pointwise.scalars]
        _compute(problem, integers[0], dict(zip(places, addresses, strict=True)))

    scalars = problem.pointwise.scalars
    _functions.append(function := tvm_ffi.convert(run))
    native = NativeLaunch(ffi.kernel_of(function.__chandle__(), scalars), [m])

    def resized(resize):
        return lambda at, _: run(at, [resize(m)], scalars, None)

    return Recipe([Step(resized(int), places, (), lambda: native, resized)])


def _is_emulated(problem):
    """CuTe's other kernels have no stand-in, so they are not offered."""
    is_grouped = isinstance(problem, GroupedGemmProblem)
    return isinstance(problem, GemmProblem) and (not is_grouped or problem.segments[0].a_scale)


def install(monkeypatch):
    """Triton's interpreter must be installed, for the kernel that adds up partial sums."""
    offers = cute.candidates
    monkeypatch.setattr(select, "why_unavailable", lambda name, device: None)
    monkeypatch.setattr(devices, "capability_of", lambda device: 90)
    monkeypatch.setattr(declaration, "prepare", _prepare)
    monkeypatch.setattr(cute, "candidates", lambda each: offers(each) if _is_emulated(each) else ())
