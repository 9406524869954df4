"""What every step of a pass needs: the program that it goes into, and the call that it serves."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fused_act.backends import select
from fused_act.backends.architectures import Fp8Step
from fused_act.backends.aten_grouped import wide
from fused_act.backends.fp8_weights import Block
from fused_act.backends.launches import largest
from fused_act.backends.operands import Operand
from fused_act.backends.problems import Candidate, PointwiseProblem, Scale
from fused_act.backends.program import ProgramWriter
from fused_act.formula.variants import Math
from fused_act.ops.definition import find_op
from fused_act.ops.mlp.call import MlpCall
from fused_act.ops.mlp.operands import PLACES, gradient_name


class Settings(NamedTuple):
    """What a program may depend on, besides its call. The registry knows only the first."""

    reserved_processors: int = 0  # torch's SM carve-out
    tf32: bool = False
    capturing: bool = False  # a CUDA graph


class Scaled(NamedTuple):
    """An FP8 matrix, or a stack. Its scale's values have any stack first too."""

    data: Operand
    scale: Scale

    @property
    def mT(self) -> "Scaled":
        return Scaled(self.data.mT, Scale(self.scale.values.mT, self.scale.k, self.scale.rows))


class CastForm(NamedTuple):
    """Of an FP8 copy, which is K-major. The block is the copy's own."""

    block: Block
    transposed: bool = False


Copies = dict[tuple[Operand, CastForm], Scaled]  # each matrix's, in FP8


@dataclass
class Workspace:
    program: ProgramWriter
    call: MlpCall[Operand]  # Its tokens have one dimension.
    settings: Settings
    needs_python: bool = False  # whether a step depends on a setting that only Python knows
    copies: Copies = field(default_factory=dict)
    dequantized: dict[tuple[Scaled, torch.dtype], Operand] = field(default_factory=dict)

    @property
    def backend(self) -> str:
        return str(self.call.activation.options["backend"])

    @property
    def rows(self) -> int:
        return self.call.sizes.rows

    @functools.cached_property
    def in_fp8(self) -> bool:
        """Whether this pass casts ordinary weights, and multiplies in FP8."""
        call, sizes = self.call, self.call.sizes
        if call.recipe is None or not (self.rows and sizes.n):
            return False
        experts, is_reference = math.prod(sizes.stack), self.backend == "torch"
        if call.is_routed and not (
            is_reference or select.routes_in_kernels(self.backend, call.problem, experts)
        ):
            return False
        learns = any(map(self.wants_fp8_wgrad, PLACES))
        hidden, widths = sizes.features or sizes.outputs, (sizes.features, sizes.n, sizes.outputs)
        step = Fp8Step(largest(self.rows), hidden, sizes.n, experts, learns)
        return select.casts_weights(self.backend, call.dtype, call.device, widths, step)

    def wants_fp8_wgrad(self, place: str) -> bool:
        """For a transposed one, a kernel would have the coarser scales on the gradient's side."""
        recipe, layouts = self.call.recipe, {False, self.backend == "torch"}
        is_wanted = any(gradient_name(f"w_{place}", each) in self.call.wanted for each in layouts)
        return is_wanted and recipe is not None and recipe.weight_gradients

    def new_rows(self, width: int, dtype: torch.dtype | None = None) -> Operand:
        return self.program.new((self.rows, width), dtype or self.call.dtype)

    def total_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """For a gradient that is a sum over the tokens. A tile's share of it is not rounded."""
        return wide(dtype) if self.call.is_tile else dtype

    def activation(
        self, output_mask: Sequence[bool] | None = None, scaled: bool = False
    ) -> PointwiseProblem:
        """The activation over all rows, or with ``output_mask`` its backward."""
        problem = self.call.problem
        mask = None if output_mask is None else tuple(output_mask)
        own = dataclasses.replace(problem.math, output_mask=mask, scaled=scaled)
        return dataclasses.replace(problem, math=own)

    def identity(self, shape: Sequence[int], scaled: bool = False) -> PointwiseProblem:
        variant, _ = find_op("fused_act", "_identity")._signature.formula.select({})
        own, call = Math(variant, scaled=scaled), self.call
        return PointwiseProblem(
            own, (), None, "accurate", torch.Size(shape), call.dtype, call.device
        )

    def parts(self, projections: Sequence[Operand], dim: int = -1) -> tuple[Operand, ...]:
        """From an operand for each first projection to one for each input of the activation."""
        layout = self.call.layout
        return projections[0].halves(dim, layout) if layout and projections else tuple(projections)

    def launch(self, problem: select.AnyProblem) -> Candidate | None:
        """Launches a kernel of ours, if there is one to choose."""
        if kernel := select.choose(self.backend, problem):
            self.program.launch(kernel.prepare())
        return kernel
