"""An MLP's operands, as records and under the names that the ops' schemas give them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fused_act.backends.fp8_weights import Block
from fused_act.ops.mlp.recipe import FP8Recipe

# A tensor, or while a program is written, an ``Operand``.
T = TypeVar("T")


class LoRA(NamedTuple):
    """Adds ``scale * (x @ a.T) @ b.T`` to a projection.

    Args:
        a: (rank, in_features), as PEFT's ``lora_A`` has it, in any float dtype. For experts it is
            a stack, (experts, rank, in_features).
        b: (out_features, rank), or a stack of those.
        scale: Usually ``lora_alpha / rank``.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


@dataclass
class Adapter(Generic[T]):
    """Adds ``scale * ((x * keep) @ a.T) @ b.T``."""

    a: T
    b: T
    scale: float
    keep: T | None = None  # dropout's mask


@dataclass
class BlockScale(Generic[T]):
    """That of an FP8 weight, with a number for each block."""

    values: T
    block: Block


@dataclass
class Projection(Generic[T]):
    """``x @ weight.T + bias``, and any adapter's term. Experts have a stack of each."""

    weight: T | None  # None if the base layer must be called, as a quantised one must
    bias: T | None = None
    lora: Adapter[T] | None = None
    base: T | None = None  # what that call of a first projection gave
    fp8: BlockScale[T] | None = None

    def flat(self) -> tuple[T | None, ...]:
        scale = None if self.fp8 is None else self.fp8.values
        if (lora := self.lora) is None:
            return self.weight, self.bias, None, None, None, scale, self.base
        return self.weight, self.bias, lora.a, lora.b, lora.keep, scale, self.base


@dataclass
class ExpertChoice(Generic[T]):
    index: T  # each token's K ids (..., K), or if the rows are presorted, the offsets (E,)
    scale: T | None  # the slots' weights (..., K), or any scales (R,) of the presorted rows
    presorted: bool


@dataclass
class Mlp(Generic[T]):
    """``down(activation(gate(x), up(x)))``, for each token's experts if there is a routing."""

    x: T
    gate: Projection[T]  # or the only first projection, in which gate and up may be packed
    up: Projection[T] | None = None
    down: Projection[T] | None = None
    routing: ExpertChoice[T] | None = None
    recipe: FP8Recipe | None = None  # by which ordinary weights may be cast to FP8

    @property
    def firsts(self) -> list[Projection[T]]:
        return [self.gate] if self.up is None else [self.gate, self.up]

    @property
    def projections(self) -> list[Projection[T]]:
        return self.firsts if self.down is None else [*self.firsts, self.down]

    @property
    def has_lora(self) -> bool:
        for each in self.projections:  # noqa: SIM110  A generator would cost every call 1 µs.
            if each.lora is not None:
                return True
        return False

    @property
    def lora_scales(self) -> list[float]:
        adapters = (each.lora if each else None for each in (self.gate, self.up, self.down))
        return [1.0 if each is None else float(each.scale) for each in adapters]

    @property
    def has_fp8(self) -> bool:
        up, down = self.up, self.down
        return (self.gate.fp8 or (up and up.fp8) or (down and down.fp8)) is not None

    @property
    def fp8_blocks(self) -> list[int]:
        """As the ops take them: two numbers for each projection, with 0 for a whole dimension."""
        scales = (each.fp8 if each else None for each in (self.gate, self.up, self.down))
        return [size or 0 for each in scales for size in (each.block if each else (None, None))]

    def flat(self) -> tuple[T | None, ...]:
        """In the order of ``OPERANDS``."""
        routing, up, down = self.routing, self.up, self.down
        routed = (None, None) if routing is None else (routing.index, routing.scale)
        others = (up.flat() if up else _ABSENT) + (down.flat() if down else _ABSENT)
        return self.x, *routed, *self.gate.flat(), *others[:-1]


PLACES = ("in", "up", "out")  # of the gate, up and down projections
_PARTS = ("w", "b", "lora_a", "lora_b", "keep", "fp8_scale", "base")
_ABSENT = (None,) * len(_PARTS)
OPERANDS = ("x", "routing", "scale", *(f"{part}_{p}" for p in PLACES for part in _PARTS))[:-1]
# What the forward computes on its way, and a later pass may be given:
#   rank_in            x @ a.T, the rank-r activations of gate and up side by side
#   base_in, base_up   the first projections without their low-rank terms
#   pre_in, pre_up     the pre-activations
#   pre_scale_in, ...  their scales, if they are saved in FP8
#   value, rank_out    the activation, and its value @ a.T
# For experts, each has a row for each slot, sorted.
INTERMEDIATES = ("rank_in", "pre_in", "pre_up", "pre_scale_in", "pre_scale_up", "value", "rank_out")
# A backward starts from the results' gradients, or from ``grad_pre``: (..., first projections,
# width). ``pre`` has no numbers, and stands in autograd's graph for all pre-activations. Those two
# come last, since the registry reads the tokens' dimensions from the first tensor that has any.
BACKWARD_INPUTS = (
    *("grad_y", "grad_value", "grad_rank_out", *OPERANDS, *INTERMEDIATES),
    *("grad_pre", "pre"),
)


def projection_in(
    tensors: Mapping[str, T], place: str, scales: Sequence[float], blocks: Sequence[int] = ()
) -> Projection[T]:
    """The parts that a pass was not given are None."""
    weight, bias, a, b, keep, values, base = (tensors.get(f"{part}_{place}") for part in _PARTS)
    i = PLACES.index(place)
    lora = None if a is None else Adapter(a, b, scales[i], keep)
    fp8 = None if values is None else BlockScale(values, block_in(blocks, place))
    return Projection(weight, bias, lora, base, fp8)  # type: ignore[arg-type]


def block_in(blocks: Sequence[int], place: str) -> Block:
    first = 2 * PLACES.index(place)
    return blocks[first] or None, blocks[first + 1] or None


def mlp_in(
    tensors: Mapping[str, T],
    scales: Sequence[float],
    presorted: bool = False,
    blocks: Sequence[int] = (),
    recipe: FP8Recipe | None = None,
) -> Mlp[T]:
    """For the operands of a whole MLP."""
    gate, up, down = (projection_in(tensors, place, scales, blocks) for place in PLACES)
    up_, down_ = (each if any(t is not None for t in each.flat()) else None for each in (up, down))
    mlp = Mlp(tensors["x"], gate, up_, down_, None, recipe)
    if "routing" in tensors:
        mlp.routing = ExpertChoice(tensors["routing"], tensors.get("scale"), presorted)
    return mlp


def with_both_biases(mlp: Mlp[Any]) -> Mlp[Any]:
    """The ops take a bias for gate and up, or for neither. This gives one zeros, in place."""
    gate, up = mlp.gate, mlp.up
    if up is not None and (gate.bias is None) != (up.bias is None):
        lacking, other = (gate, up) if gate.bias is None else (up, gate)
        lacking.bias = torch.zeros_like(other.bias)  # type: ignore[arg-type]
    return mlp


def learnable_name(position: int) -> str:
    """The name of one of the activation's tensor parameters."""
    return f"learnable{position}"


def gradient_name(name: str, transposed: bool = False) -> str:
    """A transposed weight's gradient is laid out alike, or autograd would copy it."""
    return f"grad_{name}.T" if transposed else f"grad_{name}"


def source_of(gradient: str) -> str:
    return gradient.removeprefix("grad_").removesuffix(".T")
