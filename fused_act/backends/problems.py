"""The three kinds of problem that a back end solves: pointwise, GEMM, and rounding to FP8."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from fused_act.backends.launches import Recipe, ceil_div, largest
from fused_act.backends.operands import Operand, is_aligned
from fused_act.backends.program import Run, runner_of
from fused_act.formula.lowering import Target
from fused_act.formula.variants import Math

LAYOUTS = ("gate_up", "up_gate", "interleaved")
PRECISIONS = ("accurate", "fast")
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
GROUP_SIZES = (32, 64, 128)
E4M3 = torch.float8_e4m3fn  # of a GEMM's FP8 operands
LARGEST_E4M3 = torch.finfo(E4M3).max
SCALE_BLOCK = 128  # their rows or columns that share a scale
MIN_AMAX = 1e-10  # keeps the scale of an all-zero group positive
VECTOR = 8  # the elements in 16 bytes of the narrowest dtype

Tensors = Sequence[torch.Tensor]
# Takes (inputs, outputs), with the shapes, strides and dtypes that it was prepared for.
Runner = Callable[[Tensors, Tensors], None]


class Role(NamedTuple):
    """How a tensor, or its gradient, relates to a problem's shape."""

    packed: bool = False
    # A bias has a value for each column, and a row's scale for each row. A tensor parameter has
    # one for each column, for each index along the dimension ``channel``, or for the whole tensor.
    one_per: Literal["column", "row", "channel", "tensor"] | None = None
    channel: int = 0  # counted from the end

    def broadcasting(self, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        """A view that broadcasts to a shape of that rank."""
        if self.one_per == "row" and tensor.ndim < rank:
            return tensor.unsqueeze(-1)
        if self.one_per == "channel":
            return tensor.reshape(tensor.numel(), *[1] * (-1 - self.channel))
        return tensor.reshape(()) if self.one_per == "tensor" else tensor


@dataclass(frozen=True)
class PointwiseProblem:
    """Apply ``math`` to every element of ``shape``. Inputs broadcast to it; outputs have it.

    With a ``layout``, the first input and the bias are packed, and so are their gradients.
    """

    math: Math
    scalars: tuple[float, ...]
    layout: str | None
    precision: str
    shape: torch.Size
    dtype: torch.dtype  # of the forward value
    device: torch.device
    parameter_roles: tuple[Role, ...] = ()

    @property
    def pointwise(self) -> "PointwiseProblem":
        """Every problem has a pointwise part, and this one is all of it."""
        return self

    def target(self, capability: int) -> Target:
        return Target.of(capability, self.precision, self.dtype)

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def packs_output(self) -> bool:
        return (
            self.layout is not None
            and self.math.output_mask is not None
            and self.math.output_mask[0]
        )

    @property
    def input_roles(self) -> list[Role]:
        """For x, up, tensor parameters, the bias, the row's scale and the incoming gradient."""
        math, packed = self.math, self.layout is not None
        roles = [Role(packed)] * (1 if packed else math.variant.formula.arity)
        roles += self.parameter_roles
        roles += [Role(packed, "column")] * math.biased + [Role(one_per="row")] * math.scaled
        return roles + [Role()] * (math.output_mask is not None)

    @property
    def output_roles(self) -> list[Role]:
        # The value is the last result, and has the role of the last input, the incoming gradient.
        output_mask, roles = self.math.output_mask, self.input_roles
        firsts = itertools.accumulate((1 + role.packed for role in roles), initial=0)
        return (
            [role for role, i in zip(roles, firsts) if output_mask[i]] if output_mask else [Role()]
        )

    def backward(self, *output_mask: bool) -> "PointwiseProblem":
        """The backward of this problem."""
        return replace(self, math=replace(self.math, output_mask=output_mask))

    def parts(self, tensor: torch.Tensor, role: Role) -> Tensors:
        """The views of a tensor that are the math's operands, or its results."""
        if self.layout and role.packed:
            return split(tensor, self.layout)
        return (role.broadcasting(tensor, len(self.shape)),)

    def operands(self, inputs: Tensors) -> list[torch.Tensor]:
        return [part for pair in zip(inputs, self.input_roles) for part in self.parts(*pair)]


class Scale(NamedTuple):
    """An FP8 operand's value is data × scale. A partial block at an edge counts.

    Row i of the operand has the scales ``values[(first_row + i * step) // rows]``.
    """

    values: Operand  # float32, (row blocks, K blocks). A stack has the stride of its experts last.
    rows: int | None  # that share one number: 1, 128, or None for all
    k: int | None  # 128, or None for all of K
    first_row: int = 0  # where the second half of a packed weight starts
    step: int = 1  # 2 for a half of an interleaved weight


class Cast(NamedTuple):
    """A copy of a matrix or of its transpose. One with a scale is FP8, and a kernel writes both.

    Transposed tokens are padded with zeros to whole tiles of 128, and so are each expert's.
    """

    data: Operand
    scale: Scale | None = None
    transposed: bool = False


class Segment(NamedTuple):
    """A part of the K loop, which adds ``a @ b.T`` to the accumulator of each ``b``."""

    a: Operand  # (M, K), with dense rows
    b: tuple[Operand, ...]  # each (N, K): one, or the gate's and the up's
    k: int
    a_scale: Scale | None = None
    b_scales: tuple[Scale, ...] = ()  # one for each FP8 b

    @property
    def interleaved_b(self) -> Operand:
        """The one weight in which the gate's and the up's rows alternate."""
        stride, *others = self.b[0].strides
        return self.b[0]._replace(strides=(stride // 2, *others))

    def b_is_dense_along(self, dim: int, n: int) -> bool:
        """Whether every ``b`` can be read in aligned vectors along N (0) or along K (1)."""
        return all(
            b.aligned
            and b.strides[dim] == 1
            and b.strides[1 - dim] >= (n, self.k)[dim]
            and not b.strides[1 - dim] % VECTOR
            for b in self.b
        )


@dataclass(frozen=True)
class GemmProblem:
    """Adds up the segments and the bias, rounds the accumulators, and applies the math to them.

    In a forward, the accumulators are the math's inputs. In a backward, the one accumulator is its
    incoming gradient. The saved tensors and the outputs are (M, N), contiguous and aligned.
    """

    pointwise: PointwiseProblem  # the epilogue, whose shape is (M, N)
    segments: tuple[Segment, ...]
    biases: tuple[Operand, ...]  # (N,): one for each accumulator, or none
    saved: tuple[Operand, ...]  # what a backward loads
    parameters: tuple[Operand, ...]  # (N,), with a stride of 0 for a scalar
    outputs: tuple[Operand, ...]  # any pre-activations or their gradients, and then any value
    # A backward's partial sums in float32, each with the index of the math's result that it sums.
    # The parameters' shares are among those results, and not among the outputs. cute/gemm/tiles.py
    # gives the numbers of rows, and the kernel writes every element.
    column_sums: tuple[tuple[int, Operand], ...] = ()  # (column_partials, N), with any strides
    row_sums: tuple[tuple[int, Operand], ...] = ()  # (row_partials, M), contiguous
    # Maps a buffer's name to the name and dtype of the output to which it adds up. The buffers are
    # then the recipe's scratch. One of row sums adds up to a single number.
    totals: Mapping[str, tuple[str, torch.dtype]] = field(default_factory=dict)
    casts: tuple[tuple[int, Cast], ...] = ()  # each with the index of the output that it copies
    unwritten: tuple[int, ...] = ()  # the outputs of which only casts are needed
    accumulates: bool = False  # a weight's gradient is added to its output, which is float32

    @property
    def m_bucket(self) -> int:
        """The largest M that the program serves, in whole MMAs. Only this decides a kernel."""
        m = largest(self.pointwise.shape[0])
        return m + -m % 16

    @property
    def accumulators(self) -> int:
        return len(self.segments[0].b)

    @property
    def k(self) -> int:
        return sum(segment.k for segment in self.segments)

    @property
    def is_backward(self) -> bool:
        return self.pointwise.math.output_mask is not None

    @property
    def stored_results(self) -> tuple[int, ...]:
        """The indices of the math's results that are outputs: all but the parameters' shares."""
        math = self.pointwise.math
        if math.output_mask is None:
            return (0,)
        arity, value = math.variant.formula.arity, len(math.output_mask) - 1
        results = [i for i, wanted in enumerate(math.output_mask) if wanted]
        return tuple(index for index, i in enumerate(results) if i < arity or i == value)

    @property
    def stores_preactivations(self) -> bool:
        return not self.is_backward and len(self.outputs) > 1

    @property
    def is_plain(self) -> bool:
        """Whether the epilogue only rounds and stores."""
        math = self.pointwise.math
        return math.variant.formula.is_identity and not (math.scaled or self.is_backward)

    @property
    def is_sum_of_products(self) -> bool:
        """Whether it only adds up several GEMMs, as for the input's gradient of gate and up."""
        return (
            len(self.segments) > 1
            and self.pointwise.math.variant.formula.is_identity
            and not (self.is_backward or self.biases or self.stores_preactivations)
        )

    @property
    def weight_bytes(self) -> int:
        row = sum(each.k * b.dtype.itemsize for each in self.segments for b in each.b)
        return self.pointwise.shape[1] * row


class QuantizeProblem(NamedTuple):
    """Its runner takes the math's inputs and then any static scale. It writes q and the scales."""

    pointwise: PointwiseProblem
    dtype: torch.dtype
    group_size: int | None  # None for a whole row
    static: bool = False
    power_of_two: bool = False
    column_major: bool = False

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max

    @property
    def groups(self) -> int:
        return ceil_div(self.pointwise.shape[-1], self.group_size) if self.group_size else 1

    @property
    def rows(self) -> int:
        return math.prod(self.pointwise.shape[:-1])

    @property
    def padded_rows(self) -> int:
        """Block-scaled GEMMs load a column of scales through TMA, in multiples of 16 bytes."""
        return (self.rows + 3) // 4 * 4 if self.column_major else self.rows


Problem = PointwiseProblem | GemmProblem | QuantizeProblem


class Candidate(NamedTuple):
    """A kernel that a back end offers for a problem. ``select`` chooses among them."""

    prepare: Callable[[], Any]  # compiles it, and gives a Runner, or a GEMM's Recipe
    microseconds: float = 0.0  # a GEMM's estimated time
    # Whether it sums the gradient of a bias, a row's scale or a parameter. Other kernels write each
    # element's share.
    sums_gradients: bool = False
    # For the registry: a pointwise kernel's launches, for these inputs and outputs.
    recipe: Callable[[Tensors, Tensors], Recipe | None] = lambda inputs, outputs: None
    # The shape of each buffer of partial sums that a grouped GEMM's caller must pass.
    partials: Mapping[str, tuple[int, ...]] = {}
    # Why a pointwise kernel cannot be compiled for these dtypes of the inputs and the outputs.
    why_not: Callable[[Sequence[torch.dtype]], str | None] = lambda dtypes: None


def all_aligned(*groups: Tensors) -> bool:
    return all(is_aligned(tensor) for group in groups for tensor in group)


def runner_for(make: Callable[[Tensors, Tensors], Recipe], device: torch.device) -> Runner:
    """Makes the recipe from its first call's tensors, whose strides and alignment all share."""
    bound: list[Run] = []

    def run(inputs: Tensors, outputs: Tensors) -> None:
        if not bound:
            names = range(len(inputs) + len(outputs))
            bound.append(runner_of(make(inputs, outputs), names, device))
        bound[0]((*inputs, *outputs))

    return run


def split(packed: torch.Tensor, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of (gate, up)."""
    if layout == "interleaved":
        return packed[..., 0::2], packed[..., 1::2]
    width = packed.shape[-1] // 2
    first, second = packed.narrow(-1, 0, width), packed.narrow(-1, width, width)
    return (first, second) if layout == "gate_up" else (second, first)


def pack(gate: torch.Tensor, up: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "interleaved":
        return torch.stack((gate, up), -1).reshape(*gate.shape[:-1], 2 * gate.shape[-1])
    return torch.cat((gate, up) if layout == "gate_up" else (up, gate), -1)
