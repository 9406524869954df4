"""Stands in for Hopper's GEMM kernel on the CPU, so that all the code around its launch runs.

Like the kernel, it gets nothing but addresses and M, from Python or through TVM FFI.
"""

import ctypes
import dataclasses

import torch
import tvm_ffi

from fused_act.backends import aten, cute, devices, select
from fused_act.backends.cute import ffi
from fused_act.backends.cute.gemm import declaration, tiles
from fused_act.backends.launches import NativeLaunch, Recipe, Step
from fused_act.backends.problems import GemmProblem

_functions = []  # The registry holds their handles.


def _view(address, operand, *shape):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, operand.strides))
    memory = (ctypes.c_char * (span * operand.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=operand.dtype).as_strided(shape, operand.strides)


def _compute(problem, m, address_of):
    def views(operands, *shape):
        return [_view(address_of[operand.place], operand, *shape) for operand in operands]

    n, dtype = problem.pointwise.shape[1], problem.pointwise.dtype
    totals = [bias.double() for bias in views(problem.biases, n)] or [0] * problem.accumulators
    for a, b, k, *_ in problem.segments:
        (rows,) = views([a], m, k)
        totals = [t + rows.double() @ w.double().T for t, w in zip(totals, views(b, n, k))]
    own, saved = [total.to(dtype) for total in totals], views(problem.saved, m, n)
    parameters = views(problem.parameters, n)
    operands = saved + parameters + own if saved else own + parameters
    epilogue = dataclasses.replace(problem.pointwise, shape=torch.Size((m, n)))
    results = aten.evaluate_operands(epilogue, operands)
    stored = own * problem.stores_preactivations + [results[i] for i in problem.stored_results]
    for output, result in zip(views(problem.outputs, m, n), stored, strict=True):
        output.copy_(result)
    for i, operand in problem.column_sums:
        (partials,) = views([operand], tiles.column_partials(problem), n)
        partials.zero_()[-1] = results[i].sum(0)
    for i, operand in problem.row_sums:
        (partials,) = views([operand._replace(strides=(m, 1))], tiles.row_partials(problem), m)
        partials.zero_()[-1] = results[i].sum(1)


def _prepare(problem):
    operands = [operand for a, b, *_ in problem.segments for operand in (a, *b)]
    operands += [*problem.biases, *problem.saved, *problem.parameters, *problem.outputs]
    operands += [operand for _, operand in problem.column_sums + problem.row_sums]
    places, m = [operand.place for operand in operands], problem.pointwise.shape[0]

    def run(addresses, integers, scalars, _stream):
        assert list(scalars) == [*problem.pointwise.scalars]
        _compute(problem, integers[0], dict(zip(places, addresses, strict=True)))

    scalars = problem.pointwise.scalars
    _functions.append(function := tvm_ffi.convert(run))
    native = NativeLaunch(ffi.kernel_of(function.__chandle__(), scalars), [m])

    def resized(resize):
        return lambda at, _: run(at, [resize(m)], scalars, None)

    return Recipe([Step(resized(int), places, (), lambda: native, resized)])


def install(monkeypatch):
    """Triton's interpreter must be installed, for the kernel that adds up partial sums."""
    offers = cute.candidates
    monkeypatch.setattr(select, "why_unavailable", lambda name, device: None)
    monkeypatch.setattr(devices, "capability_of", lambda device: 90)
    monkeypatch.setattr(declaration, "prepare", _prepare)
    # CuTe's other kernels have no stand-in, so they are not offered.
    monkeypatch.setattr(
        cute, "candidates", lambda each: offers(each) if type(each) is GemmProblem else ()
    )
