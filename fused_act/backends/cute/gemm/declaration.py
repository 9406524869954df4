"""Turns a problem into what is compiled in, and the addresses and integers of its launch."""

import dataclasses
from typing import Any

from fused_act.backends import devices
from fused_act.backends.architectures import GemmTile
from fused_act.backends.cute import dsl
from fused_act.backends.cute.arithmetic import Arithmetic
from fused_act.backends.cute.gemm import grouped_tiles, tiles
from fused_act.backends.cute.gemm.arguments import KernelOperand
from fused_act.backends.cute.gemm.epilogue import Epilogue
from fused_act.backends.cute.gemm.kernel import GemmKernel
from fused_act.backends.cute.gemm.pipeline import KernelSegment
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.launches import Place, Recipe
from fused_act.backends.problems import GemmProblem, Operand, Segment

_MAX_STORE_SLOTS = 4


class _Declaration:
    # How the groups divide the (M, N) matrices, and the biases.
    matrices: Any = None
    biases: Any = None

    def __init__(self, problem: Any, tile: GemmTile, blocks: int, band: int) -> None:
        self.problem, self.tile, (m, n) = problem, tile, problem.pointwise.shape
        blocks = min(
            blocks, devices.processors_of(problem.pointwise.device) // tile.cluster * tile.cluster
        )
        self.integers = {"blocks": blocks, "m": m, "n": n, "band": band}
        self.places: dict[str, Place] = {}

    def address(self, role: str, operand: Operand, **layout: Any) -> KernelOperand:
        # It is named after its role, so that ops with other names for it share the kernel.
        name = f"{role}_{len(self.places)}"
        self.places[name] = operand.place
        return KernelOperand(name, operand.dtype, **layout)

    def operand(self, role: str, operand: Operand, **layout: Any) -> KernelOperand:
        declared = self.address(role, operand, **layout)
        self.integers[declared.name] = operand.strides[declared.transposed]
        if declared.grouping == "stacked":
            self.integers[f"{declared.name}_stack"] = operand.strides[-1]
        return declared

    def segment(self, segment: Segment) -> KernelSegment:
        a, n = self.operand("a", segment.a), self.problem.pointwise.shape[1]
        transposed = not segment.b_is_dense_along(1, n)
        b = tuple(self.operand("b", each, transposed=transposed) for each in segment.b)
        return KernelSegment(a, b, self.tile, tiles.depth(self.problem, segment))

    def _matrices(self, role: str, halves: tuple[Operand, ...]) -> tuple[KernelOperand, ...]:
        """An interleaved gate and up move together, from the gate's address."""
        whole = [half for half in halves if half.strides[1] == 1 or not half.offset]
        return tuple(
            self.operand(role, each, parts=each.strides[1], grouping=self.matrices)
            for each in whole
        )

    def epilogue(self) -> Epilogue:
        problem, tile, operand = self.problem, self.tile, self.operand
        return Epilogue(
            _arithmetic_of(problem),
            problem.pointwise.dtype,
            tile.m // tile.sharers,
            tile.n // problem.accumulators,
            loads=self._matrices("saved", problem.saved),
            stores=self._matrices("output", problem.outputs),
            parameters=tuple(
                operand("param", p, scalar=not p.strides[0]) for p in problem.parameters
            ),
            biases=tuple(operand("bias", bias, grouping=self.biases) for bias in problem.biases),
            stores_preactivations=problem.stores_preactivations,
            stored_results=problem.stored_results,
            column_sums=tuple(
                (i, operand("sums", sums, parts=sums.strides[1])) for i, sums in problem.column_sums
            ),
            row_sums=tuple((i, self.address("sums", sums)) for i, sums in problem.row_sums),
        )

    def kernel(self) -> GemmKernel:
        self.integers |= {f"k{i}": each.k for i, each in enumerate(self.problem.segments)}
        segments, epilogue = tuple(map(self.segment, self.problem.segments)), self.epilogue()
        return GemmKernel(self.tile, segments, epilogue, tuple(self.places), tuple(self.integers))

    def recipe(self) -> Recipe:
        kernel, pointwise = self.kernel(), self.problem.pointwise
        places, values = list(self.places.values()), list(self.integers.values())
        return Recipe([dsl.step(kernel, places, values, pointwise.scalars, pointwise.device)])


class _GroupedDeclaration(_Declaration):
    biases = "stacked"

    def __init__(self, problem: GroupedGemmProblem) -> None:
        super().__init__(
            problem,
            grouped_tiles.choose(problem),
            devices.processors_of(problem.pointwise.device),
            grouped_tiles.RASTER_GROUP,
        )
        self.matrices = "stacked" if problem.along_k else "rows"
        self.integers["groups"] = problem.groups
        routing = ["bounds"] if problem.along_k else ["tiles", "tile_bounds"]
        self.places |= {name: (name, 0) for name in routing + ["tokens"] * bool(problem.gathered)}

    def segment(self, segment: Segment) -> KernelSegment:
        problem = self.problem

        def sorted_rows(role: str, operand: Operand) -> KernelOperand:
            grouping, gathered = (
                "columns" if problem.along_k else "rows",
                operand.name == problem.gathered,
            )
            layout = {"transposed": problem.along_k, "grouping": grouping, "gathered": gathered}
            return self.operand(role, operand, **layout)

        a = sorted_rows("a", segment.a)
        if problem.along_k:
            return KernelSegment(a, (sorted_rows("b", *segment.b),), self.tile)
        whole = segment._replace(b=grouped_tiles.weights_of(problem, segment))
        transposed = not whole.b_is_dense_along(1, problem.pointwise.shape[1])
        b = tuple(self.operand("b", b, transposed=transposed, grouping="stacked") for b in whole.b)
        return KernelSegment(a, b, self.tile)

    def epilogue(self) -> Epilogue:
        problem, epilogue = self.problem, super().epilogue()
        if problem.is_plain:  # which spares unpacking the rounded words and rounding them again
            epilogue = dataclasses.replace(epilogue, stores_preactivations=True, stored_results=())
        scales = problem.scales and self.operand("scales", problem.scales)
        weights = grouped_tiles.weights_of(problem, problem.segments[0])
        interleaved = len(weights) < problem.accumulators
        return dataclasses.replace(epilogue, scales=scales, interleaved=interleaved)

    def kernel(self) -> GemmKernel:
        """Groups make short K loops, so memory that no stage can use goes to the stores."""
        kernel = super().kernel()
        epilogues = (
            dataclasses.replace(kernel.epilogue, store_slots=slots)
            for slots in range(_MAX_STORE_SLOTS, 0, -1)
        )
        kernels = (dataclasses.replace(kernel, epilogue=epilogue) for epilogue in epilogues)
        return next(each for each in kernels if each.stages == kernel.stages)


def _arithmetic_of(problem: GemmProblem) -> Arithmetic:
    arithmetic, dtype = dsl.arithmetic_of(problem.pointwise), problem.pointwise.dtype
    if arithmetic.math.variant.formula.built_in and {o.dtype for o in problem.outputs} == {dtype}:
        return Arithmetic(arithmetic.math, arithmetic.target._replace(shortcuts_for=dtype))
    return arithmetic


def prepare(problem: GemmProblem) -> Recipe:
    if isinstance(problem, GroupedGemmProblem):
        return _GroupedDeclaration(problem).recipe()
    tile = tiles.choose(problem)
    blocks, band = tiles.ctas_needed(problem, tile), tiles.raster_group(problem, tile)
    return _Declaration(problem, tile, blocks, band).recipe()
