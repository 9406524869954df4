"""Binds a problem to a compiled GEMM. This file alone decides the order of a launch's arguments."""

from typing import Any

from fused_act.backends.cute import dsl
from fused_act.backends.cute.gemm import tiles
from fused_act.backends.cute.gemm.arguments import KernelOperand
from fused_act.backends.cute.gemm.epilogue import Epilogue
from fused_act.backends.cute.gemm.kernel import GemmKernel
from fused_act.backends.cute.gemm.pipeline import KernelSegment
from fused_act.backends.problems import GemmLaunch, GemmProblem, Operand, Segment


def prepare(problem: GemmProblem) -> GemmLaunch:
    pointwise, tile = problem.pointwise, tiles.choose(problem)
    m, n = pointwise.shape
    resident = problem.processors // tile.cluster * tile.cluster
    integers = {"blocks": min(tiles.blocks_needed(problem, tile), resident), "m": m, "n": n}
    operands: dict[str, Operand] = {}

    def declare(role: str, operand: Operand, **layout: Any) -> KernelOperand:
        # The name is not the problem's own, so that all ops share their kernels.
        name = f"{role}_{len(operands)}"
        operands[name], integers[name] = operand, max(operand.strides)
        return KernelOperand(name, operand.dtype, **layout)

    def declare_segment(i: int, segment: Segment) -> KernelSegment:
        integers[f"k{i}"] = segment.k
        a, transposed = declare("a", segment.a), not segment.b_is_dense_along(1, n)
        b = tuple(declare("b", each, transposed=transposed) for each in segment.b)
        return KernelSegment(a, b, tile)

    def declare_matrices(role: str, halves: tuple[Operand, ...]) -> tuple[KernelOperand, ...]:
        """An interleaved gate and up move together, from the gate's address."""
        whole = [half for half in halves if half.strides[1] == 1 or not half.offset]
        return tuple(declare(role, matrix, parts=matrix.strides[1]) for matrix in whole)

    segments = tuple(declare_segment(*pair) for pair in enumerate(problem.segments))
    epilogue = Epilogue(
        dsl.arithmetic_of(pointwise),
        pointwise.dtype,
        tile.m,
        tile.n // problem.accumulators,
        loads=declare_matrices("saved", problem.saved),
        stores=declare_matrices("output", problem.outputs),
        parameters=tuple(declare("parameter", p, scalar=not p.strides[0]) for p in problem.parameters),
        biases=tuple(declare("bias", bias) for bias in problem.biases),
        stores_preactivations=problem.stores_preactivations,
    )
    kernel = GemmKernel(tile, segments, epilogue, tuple(operands), tuple(integers))
    values = list(integers.values())
    launcher = dsl.launcher(kernel, len(operands), values, pointwise.scalars, pointwise.device)
    return GemmLaunch(launcher, tuple(operands.values()))
