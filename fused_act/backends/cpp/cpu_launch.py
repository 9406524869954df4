"""Describes a pointwise call in the words that traversal.cpp reads."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fused_act.backends import tiling
from fused_act.backends.cpp import toolchain
from fused_act.backends.cpp.cpp_source import DTYPES, TARGET, as_float32, kernel_source
from fused_act.backends.launches import Growing, Launcher, NativeLaunch, Place, Recipe, Resize, Step
from fused_act.backends.problems import PointwiseProblem, Role, Tensors
from fused_act.formula.primitives import primitive_name
from fused_act.formula.variants import Math

_NO_SUM, _OVER_ROWS, _ALONG_ROWS = range(3)
_Dtypes = tuple[torch.dtype, ...]
_Traverse = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)


class HostKernel(NamedTuple):
    """What the registry needs: the address of a function of the addresses and the words."""

    function: int


def has_sums(problem: PointwiseProblem) -> bool:
    return bool(problem.shape) and any(role.one_per for role in problem.output_roles)


def recipe(problem: PointwiseProblem, inputs: Tensors, outputs: Tensors) -> Recipe:
    if sums := has_sums(problem):
        roles = problem.output_roles
        sizes, views, transposed = tiling.in_rows(problem, inputs, outputs, roles)
    else:
        roles = [Role(role.packed) for role in problem.output_roles]
        sizes, views, transposed = tiling.in_memory_order(problem, inputs, outputs)
    tensors = [*inputs, *outputs]
    summed = [Role()] * len(inputs) + roles
    # The gate and the up of a packed tensor are two parts.
    parts = [(i, start) for i, view in enumerate(views) for start in view.starts]
    places = [(i, start * tensors[i].itemsize) for i, start in parts]
    dtypes = tuple(torch.float32 if summed[i].one_per else tensors[i].dtype for i, _ in parts)
    operands = sum(i < len(inputs) for i, _ in parts)

    kernel, flushes = _kernel(problem.math, dtypes[:operands], dtypes[operands:])
    words = [kernel, toolchain.parallel_for(), flushes, transposed and not sums]
    words += [operands, len(parts), len(problem.scalars), len(sizes), Growing(sizes[0]), *sizes[1:]]
    for i, _ in parts:
        words += [list(DTYPES).index(tensors[i].dtype), *_sum_of(summed[i], problem.shape)]
    words += [stride for i, _ in parts for stride in views[i].strides]
    words += [struct.unpack("i", struct.pack("f", as_float32(x)))[0] for x in problem.scalars]
    return Recipe([_step(words, places[:operands], places[operands:])])


def why_not(problem: PointwiseProblem, dtypes: Sequence[torch.dtype]) -> str | None:
    """Compiles the kernel. The cache may hold others, and this machine no working compiler."""
    roles = [*problem.input_roles, *problem.output_roles]
    parts = tuple(dtype for dtype, role in zip(dtypes, roles) for _ in range(1 + role.packed))
    operands = sum(1 + role.packed for role in problem.input_roles)
    return _why_not_compiled(problem.math, parts[:operands], parts[operands:])


@functools.cache
def _why_not_compiled(math: Math, operands: _Dtypes, results: _Dtypes) -> str | None:
    try:
        _kernel(math, operands, results)
    except OSError as error:
        return str(error)
    return None


@functools.cache
def _kernel(math: Math, operands: _Dtypes, results: _Dtypes) -> tuple[int, bool]:
    """Its address, and whether it may flush subnormal results.

    An exponential's tail would be slow with them. The built-ins' bounds do not count such errors,
    but a user's formula might enlarge them.
    """
    address = toolchain.function_address(kernel_source(math, operands, results), math.name)
    has_tail = any(primitive_name(node) == "exp2" for node in math.lowered(TARGET).nodes)
    return address, has_tail and math.variant.formula.built_in


def _sum_of(role: Role, shape: Sequence[int]) -> tuple[int, int, int]:
    """The last three fields of a ``Layout``."""
    if role.one_per in (None, "column"):
        return _OVER_ROWS if role.one_per else _NO_SUM, 0, 0
    if role.one_per == "channel":
        return _ALONG_ROWS, math.prod(shape[role.channel + 1 : -1]), shape[role.channel]
    return _ALONG_ROWS, 1, int(role.one_per == "tensor")


def _step(words: Sequence[int], sources: Sequence[Place], targets: Sequence[Place]) -> Step:
    address = toolchain.traversal()
    traverse, packed_words = _Traverse(address), struct.pack(f"{len(words)}q", *words)
    pack = struct.Struct(f"{len(sources) + len(targets)}q").pack

    def launch(sources: tuple[int, ...], targets: tuple[int, ...]) -> None:
        if traverse(pack(*sources, *targets), packed_words):
            raise MemoryError("fused_act: there is no memory left for a gradient's partial sums.")

    def resized(resize: Resize) -> Launcher:
        return _step([*map(resize, words)], sources, targets).launcher

    return Step(launch, sources, targets, lambda: NativeLaunch(HostKernel(address), words), resized)
