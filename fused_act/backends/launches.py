"""A kernel's launches as data, which a program takes in."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

MAX_GRID_HEIGHT = 65535

# Takes the addresses of the inputs and of the outputs.
Launcher = Callable[[tuple[int, ...], tuple[int, ...]], None]
# A tensor's name, and an offset in bytes.
Place = tuple[Hashable, int]
# Takes a size of the call for which a launch was prepared, and gives that of another call.
Resize = Callable[[int], int]


class Growing(int):
    """A size that is proportional to the call's number of rows.

    One program serves a whole bucket of row counts, and scales these sizes to each. Anything else
    in it may depend on the rows only through the bucket.
    """

    largest: int  # in that bucket

    @classmethod
    def of(cls, size: int, largest: int) -> "Growing":
        growing = cls(size)
        growing.largest = largest
        return growing


def largest(size: int) -> int:
    return size.largest if isinstance(size, Growing) else size


def times(size: int, factor: int) -> int:
    """The product, which grows if the size does."""
    if isinstance(size, Growing):
        return Growing.of(size * factor, size.largest * factor)
    return size * factor


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class Grid(NamedTuple):
    """A program for each tile of a rectangle. A tall one continues in the third dimension."""

    width: int
    height: int = 1
    tile_width: int = 1
    tile_height: int = 1

    @property
    def programs(self) -> tuple[int, int, int]:
        down = ceil_div(self.height, self.tile_height)
        layers = ceil_div(down, MAX_GRID_HEIGHT)
        return ceil_div(self.width, self.tile_width), ceil_div(down, layers), layers


class NativeLaunch(NamedTuple):
    """What the registry needs for a launch. csrc_registry/python.h reads it."""

    kernel: Any  # Triton's RawKernel, or CuTe's FfiKernel
    words: Sequence[int]  # the arguments after the addresses, each in 64 bits
    grid: Grid = Grid(1)  # CuTe's host code has its own


class Step(NamedTuple):
    launcher: Launcher
    sources: Sequence[Place]
    targets: Sequence[Place]
    native: Callable[[], NativeLaunch | None] = lambda: None
    resized: Callable[[Resize], Launcher] | None = None  # None if no size of it is ``Growing``


class Recipe(NamedTuple):
    steps: Sequence[Step]
    scratch: Mapping[str, int] = {}  # the elements of each float32 buffer between the steps


def whole(names: Sequence[Hashable]) -> list[Place]:
    return [(name, 0) for name in names]


def in_order(inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[list[Place], list[Place]]:
    """A pointwise recipe names its tensors by position: the inputs, and then the outputs."""
    return whole(range(len(inputs))), whole(range(len(inputs), len(inputs) + len(outputs)))
