"""What a back end is asked to do, and how a packed tensor divides into gate and up."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from fused_act.formula.definition import Math
from fused_act.formula.lowering import Target

LAYOUTS = ("gate_up", "up_gate", "interleaved")
PRECISIONS = ("accurate", "fast")

Tensors = Sequence[torch.Tensor]
# Takes (inputs, outputs), with the shapes, strides and dtypes that it was prepared for.
Runner = Callable[[Tensors, Tensors], None]
# Takes the addresses of the inputs and of the outputs.
Launcher = Callable[[tuple[int, ...], tuple[int, ...]], None]


class Role(NamedTuple):
    """How a tensor, or its gradient, relates to a job's shape."""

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
class Job:
    """Apply ``math`` to every element of ``shape``. Inputs broadcast to it; outputs have it.

    With a ``layout``, the first input and the bias are packed, and so are their gradients. Triton
    sums the gradients of tensors that elements share; other back ends write them at full size.
    """

    math: Math
    scalars: tuple[float, ...]
    layout: str | None
    precision: str
    shape: torch.Size
    dtype: torch.dtype  # of the forward value
    device: torch.device
    parameter_roles: tuple[Role, ...] = ()

    def target(self, capability: int) -> Target:
        return Target.of(capability, self.precision, self.dtype)

    @property
    def arithmetic_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def packs_output(self) -> bool:
        return self.layout is not None and self.math.wanted is not None and self.math.wanted[0]

    @property
    def input_roles(self) -> list[Role]:
        """For x, up, tensor parameters, the bias, the row's scale and the incoming gradient."""
        math, packed = self.math, self.layout is not None
        roles = [Role(packed)] * (1 if packed else math.variant.formula.arity)
        roles += self.parameter_roles
        roles += [Role(packed, "column")] * math.biased + [Role(one_per="row")] * math.scaled
        return roles + [Role()] * (math.wanted is not None)

    @property
    def output_roles(self) -> list[Role]:
        # The value is the last result, and has the role of the last input, the incoming gradient.
        wanted, roles = self.math.wanted, self.input_roles
        firsts = itertools.accumulate((1 + role.packed for role in roles), initial=0)
        return [role for role, i in zip(roles, firsts) if wanted[i]] if wanted else [Role()]

    def wanting(self, *wanted: bool) -> "Job":
        """The backward of this job."""
        return replace(self, math=replace(self.math, wanted=wanted))

    def parts(self, tensor: torch.Tensor, role: Role) -> Tensors:
        """The views of a tensor that are the math's operands, or its results."""
        if self.layout and role.packed:
            return split(tensor, self.layout)
        return (role.broadcasting(tensor, len(self.shape)),)

    def operands(self, inputs: Tensors) -> list[torch.Tensor]:
        return [part for pair in zip(inputs, self.input_roles) for part in self.parts(*pair)]


def all_aligned(*addresses: int) -> bool:
    return math.gcd(16, *addresses) == 16


def runner_by_alignment(
    job: Job, make: Callable[[Job, Tensors, Tensors, bool], Launcher]
) -> Runner:
    """Addresses are not part of a plan: it has a kernel for aligned ones, and one for the rest."""
    launchers: dict[bool, Launcher] = {}

    def run(inputs: Tensors, outputs: Tensors) -> None:
        sources = tuple([tensor.data_ptr() for tensor in inputs])
        targets = tuple([tensor.data_ptr() for tensor in outputs])
        aligned = all_aligned(*sources, *targets)
        if aligned not in launchers:
            launchers[aligned] = make(job, inputs, outputs, aligned)
        launchers[aligned](sources, targets)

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
