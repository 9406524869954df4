"""A checked call of an MLP's op: its tensors by name, its sizes, and the shapes of its outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from fused_act.backends.launches import times
from fused_act.backends.problems import E4M3, SCALE_BLOCK, VECTOR, PointwiseProblem, Role
from fused_act.formula.variants import Math
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.mlp.operands import INTERMEDIATES, PLACES, Projection, projection_in, source_of
from fused_act.ops.mlp.recipe import FP8Recipe


class Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...


S = TypeVar("S", bound=Shaped)


class Sizes(NamedTuple):
    """A size is 0 if the pass has no tensor that shows it, and so no use for it."""

    leading: tuple[int, ...]  # the dimensions of the tokens
    features: int  # of x
    firsts: int  # the number of first projections
    width: int  # of each one's result
    n: int  # of the value
    outputs: int  # of y
    stack: tuple[int, ...] = ()  # the number of experts
    top_k: tuple[int, ...] = ()  # of unsorted tokens

    @property
    def slots(self) -> tuple[int, ...]:
        return *self.leading, *self.top_k

    @property
    def rows(self) -> int:
        """Of a GEMM: one for each token, or for each of its experts."""
        first, *others = self.slots or (1,)
        return times(first, math.prod(others))


@dataclass(frozen=True)
class MlpCall(Generic[S]):
    tensors: Mapping[str, S]  # those that are given
    wanted: Sequence[str]  # the names of the outputs
    activation: DecodedActivation
    sizes: Sizes
    dtype: torch.dtype  # of the pre-activations, the value and y
    device: torch.device
    presorted: bool
    lora_scales: Sequence[float]
    lora_dtype: torch.dtype | None  # autocast's
    fp8_blocks: Sequence[int] = ()
    recipe: FP8Recipe | None = None
    parameter_roles: Sequence[Role] = ()
    is_tile: bool = False  # of a call with more tokens. See token_tiles.py.

    @property
    def is_routed(self) -> bool:
        return "routing" in self.tensors

    @property
    def is_self_contained(self) -> bool:
        """Whether it goes from x to y, or all the way back, with no intermediate in or out."""
        tensors, names = self.tensors, {*map(source_of, (*self.tensors, *self.wanted))}
        has_ends = "x" in tensors and "w_in" in tensors and "y" in names
        return has_ends and names.isdisjoint((*INTERMEDIATES, "pre", "base_in"))

    @property
    def is_lone_projection(self) -> bool:
        """Whether it has no activation and no last projection, so that nothing need be saved."""
        names = map(source_of, self.tensors)
        has_more = any(name in ("y", "base_in", "pre") or name.endswith("_out") for name in names)
        return self.activation.formula.is_identity and not has_more

    @property
    def first_places(self) -> tuple[str, ...]:
        return PLACES[: self.sizes.firsts]

    @property
    def layout(self) -> str | None:
        """How the one pre-activation is packed, if it is."""
        is_packed = self.sizes.firsts < self.activation.formula.arity
        return self.activation.options["layout"] if is_packed else None

    @property
    def saves_value(self) -> bool:
        """Whether the derivative follows from the value. With a row's scale it never does."""
        return self.activation.formula.saves_output and not self.is_routed

    def projection(self, place: str) -> Projection[S]:
        return projection_in(self.tensors, place, self.lora_scales, self.fp8_blocks)

    def is_plain(self, *places: str) -> bool:
        """Whether each of these projections is one dense GEMM, as ATen has it."""
        parts = (f"{part}_{place}" for part in ("lora_a", "fp8_scale") for place in places)
        return not self.is_routed and self.recipe is None and self.tensors.keys().isdisjoint(parts)

    def rank(self, place: str) -> int:
        """A rank-r activation's rows are padded to whole vectors."""
        a = self.tensors.get(f"lora_a_{place}")
        return 0 if a is None else (a.shape[-2] + VECTOR - 1) // VECTOR * VECTOR

    def rank_columns(self, place: str) -> tuple[int, int]:
        """The first of an adapter's columns in its rank-r activation, and their number."""
        return self.rank("in") if place == "up" else 0, self.rank(place)

    def rank_dtype(self, place: str) -> torch.dtype:
        """That in which the adapter multiplies. Gate's and up's share one.

        Outside autocast no loss is scaled, so a wider adapter's gradient may underflow float16.
        And an expert's may overflow that, until its row's scale applies.
        """
        if self.is_routed and self.dtype == torch.float16 and place == "out":
            return torch.float32
        if self.lora_dtype is not None:
            return self.lora_dtype
        places = PLACES[2:] if place == "out" else PLACES[:2]
        factors = (self.tensors.get(f"lora_{f}_{p}") for p in places for f in "ab")
        is_wider = any(each is not None and each.dtype != self.dtype for each in factors)
        return torch.float32 if is_wider and self.dtype == torch.float16 else self.dtype

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of an operand, an intermediate, or the gradient of either."""
        sizes, name = self.sizes, source_of(name)
        part, _, place = name.rpartition("_")
        leading, stack, is_last = sizes.leading, sizes.stack, place == "out"
        inputs, outputs = (sizes.n, sizes.outputs) if is_last else (sizes.features, sizes.width)
        if part == "w":
            return *stack, outputs, inputs
        if part == "b":
            return *stack, outputs
        if part == "rank":
            ranks = self.rank("out") if is_last else self.rank("in") + self.rank("up")
            return (sizes.rows, ranks) if self.is_routed else (*leading, ranks)
        if part == "pre_scale":
            blocks = (sizes.width + SCALE_BLOCK - 1) // SCALE_BLOCK
            return *self.shape_of(f"pre_{place}")[:-1], blocks
        if part == "pre" and self.is_routed:
            return sizes.rows, sizes.width
        if name == "pre":
            return *sizes.slots, sizes.firsts, sizes.width
        widths = {"x": sizes.features, "value": sizes.n, "y": sizes.outputs, "keep": inputs}
        widths |= {"pre": sizes.width, "base": sizes.width}
        if (part or name) in widths:
            return *leading, widths[part or name]
        return tuple(self.tensors[name].shape)

    def dtype_of(self, name: str) -> torch.dtype:
        name = source_of(name)
        if name.startswith("rank_"):
            return self.rank_dtype(name.removeprefix("rank_"))
        if name.startswith("keep_"):
            return torch.bool
        if name.startswith("pre_scale_"):
            return torch.float32
        if name.startswith("pre_") and f"pre_scale_{name[4:]}" in (*self.tensors, *self.wanted):
            return E4M3
        if name.startswith("w_") and f"fp8_scale_{name[2:]}" in self.tensors:
            return E4M3
        has_its_own = name.startswith(("x", "scale", "routing", "lora", "learnable", "fp8"))
        return self.tensors[name].dtype if has_its_own and name in self.tensors else self.dtype

    def allocate(self) -> list[Tensor]:
        def new(name: str) -> Tensor:
            shape, dtype = self.shape_of(name), self.dtype_of(name)
            if not name.endswith(".T"):
                return torch.empty(shape, dtype=dtype, device=self.device)
            return torch.empty(
                *shape[:-2], shape[-1], shape[-2], dtype=dtype, device=self.device
            ).mT

        return list(map(new, self.wanted))

    @property
    def problem(self) -> PointwiseProblem:
        """The activation alone, going forward."""
        variant, scalars = self.activation.formula.select(self.activation.options)
        precision = self.activation.options.get("precision", "accurate")
        shape = torch.Size((self.sizes.rows, self.sizes.n))
        return PointwiseProblem(
            Math(variant), scalars, self.layout, precision, shape, self.dtype, self.device
        )
