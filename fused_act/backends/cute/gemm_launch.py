"""Binds a problem to a compiled GEMM."""

from fused_act.backends.cute import dsl, tiles
from fused_act.backends.cute.epilogue import Epilogue, Parameter
from fused_act.backends.cute.gemm import Gemm
from fused_act.backends.problems import GemmLaunch, GemmProblem, Operand


def prepare(problem: GemmProblem) -> GemmLaunch:
    pointwise = problem.pointwise
    tile = tiles.choose(problem)
    loads, stores = _matrices(problem.saved), _matrices(problem.outputs)
    epilogue = Epilogue(
        dsl.arithmetic_of(pointwise),
        pointwise.dtype,
        tile.rows,
        tile.columns // problem.accumulators,
        tuple(loads.values()),
        tuple(stores.values()),
        problem.stores_preactivations,
        tuple(Parameter(part.dtype, bool(part.strides[0])) for part in problem.parameters),
    )
    transposed = not problem.segments[0].b_is_dense_along(1, problem.pointwise.shape[1])
    gemm = Gemm(epilogue, problem.accumulators, tile.cluster, transposed, bool(problem.biases))

    parts = (
        problem.segments[0].a,
        *problem.segments[0].b,
        *loads,
        *stores,
        *problem.parameters,
        *problem.biases,
    )
    blocks = min(
        tiles.blocks_needed(problem, tile), problem.processors // tile.cluster * tile.cluster
    )
    integers = [blocks, *pointwise.shape, problem.k, *(max(part.strides) for part in parts)]
    return GemmLaunch(
        dsl.launcher(gemm, len(parts), integers, pointwise.scalars, pointwise.device), parts
    )


def _matrices(parts: tuple[Operand, ...]) -> dict[Operand, int]:
    """How many parts each holds. Interleaved ones move together, from the address of the gate."""
    return {part: part.strides[1] for part in parts if part.strides[1] == 1 or not part.offset}
