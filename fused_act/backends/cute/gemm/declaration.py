"""Turns a problem into what is compiled in, and the addresses and integers of its launch."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from fused_act.backends import devices
from fused_act.backends.architectures import GemmTile
from fused_act.backends.cute import dsl
from fused_act.backends.cute.gemm import grouped_tiles, scaling, tiles
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.launches import Place, Recipe
from fused_act.backends.problems import SCALE_BLOCK, Cast, GemmProblem, Operand, Scale, Segment

# An operand has a matrix or vector for each group, or the groups divide its rows or its columns.
# In "tiles", each group's columns are padded to a multiple of 128.
Grouping = Literal["stacked", "rows", "columns", "tiles"]


class KernelOperand(NamedTuple):
    """What is compiled in of a tensor. Its address and its larger stride come with each launch."""

    name: str
    kind: str  # "a", "b", or a key of ``epilogue.KINDS``
    dtype: torch.dtype
    transposed: bool = False  # an A or B that is not K-major, or a cast of an output's transpose
    parts: int = 1  # 2 for an (M, 2N) matrix in which gate and up are interleaved
    scalar: bool = False  # a vector with the same value in every column
    grouping: Grouping | None = None
    gathered: bool = False  # its sorted rows are looked up by their tokens
    results: tuple[int, ...] = ()  # those of the math that it stores or reduces
    scales: "KernelOperand | None" = None  # which it writes beside a cast
    is_block: bool = False  # whether each of those serves 128 × 128 numbers


class KernelScale(NamedTuple):
    """Row i of an FP8 operand has row ``(first_row + i * step) // rows`` of the scales."""

    operand: KernelOperand  # with a stride of 0 wherever one number serves all
    rows: int
    first_row: int
    step: int


class SegmentOperands(NamedTuple):
    a: KernelOperand
    b: tuple[KernelOperand, ...]
    depth: int = tiles.TILE_K
    scales: tuple[KernelScale, ...] = ()
    promoted: bool = False


@dataclass(frozen=True)
class GemmDeclaration:
    code: ClassVar[str] = "gemm.kernel:GemmKernel"

    tile: GemmTile
    arithmetic: dsl.Arithmetic
    dtype: torch.dtype  # to which the accumulators are rounded
    accumulators: int
    segments: tuple[SegmentOperands, ...]
    operands: tuple[KernelOperand, ...]  # of the epilogue
    address_names: tuple[str, ...]
    integer_names: tuple[str, ...]


class _DenseDeclarer:
    # How the groups divide the (M, N) matrices, and the biases and B's scales.
    matrices: Grouping | None = None
    biases: Grouping | None = None

    def __init__(self, problem: Any, tile: GemmTile, ctas: int, raster_group: int) -> None:
        self.problem, self.tile, (m, n) = problem, tile, problem.pointwise.shape
        resident = devices.processors_of(problem.pointwise.device) // tile.cluster * tile.cluster
        self.integers = {"ctas": min(ctas, resident), "m": m, "n": n, "raster_group": raster_group}
        self.places: dict[str, Place] = {}

    def address(self, kind: str, operand: Operand, **layout: Any) -> KernelOperand:
        # It is named after its kind, so that ops with other names for it share the kernel.
        name = f"{kind}_{len(self.places)}"
        self.places[name] = operand.place
        return KernelOperand(name, kind, operand.dtype, **layout)

    def operand(self, kind: str, operand: Operand, **layout: Any) -> KernelOperand:
        declared = self.address(kind, operand, **layout)
        self.integers[declared.name] = operand.strides[declared.transposed]
        if declared.grouping == "stacked":
            self.integers[f"{declared.name}_stack"] = operand.strides[-1]
        return declared

    def segment(self, segment: Segment) -> SegmentOperands:
        a, n = self.operand("a", segment.a), self.problem.pointwise.shape[1]
        transposed = not segment.b_is_dense_along(1, n)
        b = tuple(self.operand("b", each, transposed=transposed) for each in segment.b)
        return self.with_scales(segment, a, b)

    def with_scales(
        self, segment: Segment, a: KernelOperand, b: tuple[KernelOperand, ...]
    ) -> SegmentOperands:
        depth, promoted = tiles.depth(self.problem, segment), scaling.promotes(self.problem)
        if not segment.a_scale:
            return SegmentOperands(a, b, depth, (), promoted)
        # A whole tensor's scale is read as a block's or as a row's, whichever costs the loop less.
        rows = SCALE_BLOCK if promoted else 1
        a_scale = self._scale(segment.a_scale, 1, None)
        b_scales = [self._scale(each, rows, self.biases) for each in segment.b_scales]
        return SegmentOperands(a, b, depth, (a_scale, *b_scales), promoted)

    def _scale(self, scale: Scale, default_rows: int, grouping: Grouping | None) -> KernelScale:
        (down, across, *stack), rows = scale.values.strides, scale.rows or default_rows
        down, across = down if scale.rows else 0, across if scale.k else 0
        skipped, first_row = divmod(scale.first_row if scale.rows else 0, rows)
        offset = scale.values.offset + skipped * down * scale.values.dtype.itemsize
        values = scale.values._replace(offset=offset, strides=(down, across, *stack))
        step = scale.step if scale.rows else 1
        return KernelScale(self._scales(values, grouping), rows, first_row, step)

    def _scales(self, values: Operand, grouping: Grouping | None = None) -> KernelOperand:
        declared = self.operand("scales", values, grouping=grouping)
        self.integers[f"{declared.name}_across"] = values.strides[1]
        return declared

    def stored(self) -> Iterable[int | None]:
        """Which result each output is. None stands for a rounded accumulator."""
        problem = self.problem
        if problem.is_plain and len(problem.outputs) == 1 and not problem.casts:
            return [None]  # which is spared unpacking the rounded words and rounding them again
        accumulators = [None] * problem.accumulators * problem.stores_preactivations
        return *accumulators, *problem.stored_results

    def _matrices(
        self, kind: str, halves: Iterable[Operand], results: Iterator[int | None]
    ) -> Iterator[KernelOperand]:
        """An interleaved gate and up move together, from the gate's address."""
        for half in halves:
            if (parts := half.strides[1]) == 1 or not half.offset:
                own = tuple(i for i in itertools.islice(results, parts) if i is not None)
                yield self.operand(kind, half, parts=parts, grouping=self.matrices, results=own)

    def _cast(self, output: int, cast: Cast) -> KernelOperand:
        assert cast.scale
        result, scales = [*self.stored()][output], self._scales(cast.scale.values)
        declared = self.operand("cast", cast.data, scales=scales, is_block=cast.scale.rows != 1)
        results = (~output if result is None else result,)
        return declared._replace(transposed=cast.transposed, results=results)

    def epilogue(self) -> Iterator[KernelOperand]:
        problem, operand = self.problem, self.operand
        if problem.accumulates:
            yield operand("total", *problem.outputs, grouping=self.matrices)
            return
        yield from self._matrices("saved", problem.saved, iter(()))
        written = [i not in problem.unwritten for i in range(len(problem.outputs))]
        results = itertools.compress(self.stored(), written)
        yield from self._matrices("output", itertools.compress(problem.outputs, written), results)
        yield from itertools.starmap(self._cast, problem.casts)
        yield from (operand("parameter", p, scalar=not p.strides[0]) for p in problem.parameters)
        yield from (operand("bias", bias, grouping=self.biases) for bias in problem.biases)
        for i, partials in problem.column_sums:
            yield operand("column_sum", partials, parts=partials.strides[1], results=(i,))
        yield from (self.address("row_sum", each, results=(i,)) for i, each in problem.row_sums)

    def recipe(self) -> Recipe:
        problem, pointwise = self.problem, self.problem.pointwise
        self.integers |= {f"k{i}": each.k for i, each in enumerate(problem.segments)}
        declaration = GemmDeclaration(
            self.tile,
            _arithmetic_of(problem),
            pointwise.dtype,
            problem.accumulators,
            tuple(map(self.segment, problem.segments)),
            tuple(self.epilogue()),
            tuple(self.places),
            tuple(self.integers),
        )
        places, values = list(self.places.values()), list(self.integers.values())
        return Recipe([dsl.step(declaration, places, values, pointwise.scalars, pointwise.device)])


class _GroupedDeclarer(_DenseDeclarer):
    biases: Grouping | None = "stacked"

    def __init__(self, problem: GroupedGemmProblem) -> None:
        ctas = devices.processors_of(problem.pointwise.device)
        super().__init__(problem, grouped_tiles.choose(problem), ctas, grouped_tiles.RASTER_GROUP)
        self.matrices = "stacked" if problem.along_k else "rows"
        self.integers["groups"] = problem.groups
        routing = ["bounds"] if problem.along_k else ["tiles", "tile_bounds"]
        self.places |= {name: (name, 0) for name in routing + ["tokens"] * bool(problem.gathered)}
        if problem.along_k and scaling.is_fp8(problem.segments[0]):
            self.places["bounds"], self.biases = ("tile_bounds", 0), None

    def segment(self, segment: Segment) -> SegmentOperands:
        problem = self.problem

        def sorted_rows(kind: str, operand: Operand) -> KernelOperand:
            along_k, gathered = problem.along_k, operand.name == problem.gathered
            grouping = "columns" if along_k else "rows"
            return self.operand(
                kind, operand, transposed=along_k, grouping=grouping, gathered=gathered
            )

        if problem.along_k and scaling.is_fp8(segment):
            a, b = (self.operand(*t, grouping="tiles") for t in zip("ab", (segment.a, *segment.b)))
            return self.with_scales(segment, a, (b,))
        a = sorted_rows("a", segment.a)
        if problem.along_k:
            return SegmentOperands(a, (sorted_rows("b", *segment.b),))
        whole = segment._replace(b=grouped_tiles.weights_of(problem, segment))
        transposed = not whole.b_is_dense_along(1, problem.pointwise.shape[1])
        own = (self.operand("b", b, transposed=transposed, grouping="stacked") for b in whole.b)
        return self.with_scales(segment, a, tuple(own))

    def epilogue(self) -> Iterator[KernelOperand]:
        yield from super().epilogue()
        if self.problem.scales:
            yield self.operand("row_scale", self.problem.scales)


def _arithmetic_of(problem: GemmProblem) -> dsl.Arithmetic:
    arithmetic, dtype = dsl.arithmetic_of(problem.pointwise), problem.pointwise.dtype
    if arithmetic.math.variant.formula.built_in and {o.dtype for o in problem.outputs} == {dtype}:
        return dsl.Arithmetic(arithmetic.math, arithmetic.target._replace(shortcuts_for=dtype))
    return arithmetic


def prepare(problem: GemmProblem) -> Recipe:
    if isinstance(problem, GroupedGemmProblem):
        return _GroupedDeclarer(problem).recipe()
    tile = tiles.choose(problem)
    ctas, raster_group = tiles.ctas_needed(problem, tile), tiles.raster_group(problem, tile)
    return _DenseDeclarer(problem, tile, ctas, raster_group).recipe()
