"""A job whose operands come from a matrix product, and how its tensors look to a kernel."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fused_act.backends import devices
from fused_act.backends.job import Job, Launcher, split
from fused_act.backends.tiling import VECTOR


class Part(NamedTuple):
    """A whole tensor of a call, or its gate or up half."""

    source: int  # among the inputs and then the outputs
    offset: int  # in bytes
    strides: tuple[int, ...]
    aligned: bool
    dtype: torch.dtype


class Launch(NamedTuple):
    """A product's kernel, and the parts whose addresses it takes."""

    launcher: Launcher
    sources: tuple[Part, ...]
    targets: tuple[Part, ...] = ()
    raw: object = None  # if the registry can launch it too, its RawKernel
    programs: int = 0  # and its grid


@dataclass(frozen=True)
class Product:
    """Rounds ``x @ weight.T + bias`` for each weight, and gives that to the job's math.

    Forward, the sums are the math's inputs. Backward, the one sum is its incoming gradient. x is
    the first input; it is contiguous and aligned, as all the pre-activations and outputs are.
    """

    job: Job  # over (rows, width)
    depth: int
    weights: tuple[Part, ...]  # each width × depth
    biases: tuple[Part, ...]
    kept: tuple[Part, ...]  # what the backward loads
    parameters: tuple[Part, ...]  # each with a stride along the width, which is 0 for a scalar
    outputs: tuple[Part, ...]  # pre-activations or their gradients, if any; then the value, if any

    @property
    def x(self) -> Part:
        return Part(0, 0, (self.depth, 1), aligned=True, dtype=self.job.dtype)

    @property
    def backward(self) -> bool:
        return self.job.math.wanted is not None

    @property
    def stores_sums(self) -> bool:
        return not self.backward and len(self.outputs) > 1

    @property
    def on_hopper(self) -> bool:
        return devices.capability_of(self.job.device) == 90

    @property
    def processors(self) -> int:
        return devices.processors_of(self.job.device)

    @property
    def weight_bytes(self) -> int:
        return len(self.weights) * self.job.shape[1] * self.depth * self.job.dtype.itemsize

    def least_unfused_time(self) -> float:
        """Microseconds that cuBLAS and an elementwise kernel need on an H200, at their best."""
        rows, width = self.job.shape
        flops = 2 * rows * width * self.depth * len(self.weights)
        products = max(flops / (5.9e6 * self.processors), self.weight_bytes / 4.2e6)
        passes = len(self.weights) + (len(self.kept) + len(self.outputs) if self.backward else 1)
        elementwise = passes * rows * width * self.job.dtype.itemsize / 5e6
        launches = len({weight.source for weight in self.weights})
        return products + elementwise + 3.0 * launches

    def weights_dense_along(self, dim: int) -> bool:
        """Whether they can be read in aligned vectors along that dimension."""
        extent = (self.job.shape[1], self.depth)[dim]
        return all(
            aligned
            and strides[dim] == 1
            and strides[1 - dim] >= extent
            and not strides[1 - dim] % VECTOR
            for _, _, strides, aligned, _ in self.weights
        )


def parts_of(source: int, tensor: torch.Tensor, layout: str | None, dim: int) -> list[Part]:
    """Gate and up, if there is a layout by which to split that dimension."""
    halves = split(tensor.movedim(dim, -1), layout) if layout else ()
    views = [half.movedim(-1, dim) for half in halves] or [tensor]
    return [
        Part(source, v.data_ptr() - tensor.data_ptr(), v.stride(), is_aligned(v), v.dtype)
        for v in views
    ]


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0
