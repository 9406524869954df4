"""A checked call of a GEMM op, and its description as a problem for a back end."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_act.backends.launches import Growing
from fused_act.backends.problems import (
    GemmProblem,
    Operand,
    PointwiseProblem,
    Role,
    Segment,
    Tensors,
    is_aligned,
    split,
)
from fused_act.formula.variants import Math
from fused_act.ops.checks import given
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.pointwise.calls import parameter_roles

Named = Mapping[str, Tensor]


@dataclasses.dataclass(frozen=True)
class GemmCall:
    """The sum of ``a @ b.T`` over its segments, and then an activation or its derivative."""

    activation: DecodedActivation
    a: Named  # (..., K), one for each segment
    b: Sequence[Named]  # for each segment: one or two (N, K), or a packed one
    n: int
    output_widths: Mapping[str, int]  # of the outputs that have a's rows
    biases: Named = dataclasses.field(default_factory=dict)
    saved: Named = dataclasses.field(default_factory=dict)  # what a backward loads
    # Whether a backward also returns the biases' gradients, and then each parameter's.
    sums: Sequence[bool] = ()

    def __post_init__(self) -> None:
        self._parameter_roles()

    @property
    def first(self) -> Tensor:
        return next(iter(self.a.values()))

    def _parameter_roles(self) -> tuple[Role, ...]:
        if not self.activation.learnable:
            return ()
        variant, shape = self.activation.variant, (*self.first.shape[:-1], self.n)
        return parameter_roles(variant, self.activation.options, shape, self.first.device)

    @property
    def parameters(self) -> Named:
        return {f"learnable[{i}]": t for i, t in enumerate(given(*self.activation.learnable))}

    @property
    def _summed(self) -> dict[str, tuple[Sequence[int], torch.dtype]]:
        """The shape and dtype of each gradient that is a sum, by its bias's or parameter's name."""
        summed: dict[str, tuple[Sequence[int], torch.dtype]] = {}
        if self.sums and self.sums[0]:
            summed |= {f"{name}'s bias": (t.shape[-1:], t.dtype) for name, t in self.saved.items()}
        trainable = itertools.compress(self.parameters.items(), self.sums[1:])
        return summed | {name: (t.shape, t.dtype) for name, t in trainable}

    @property
    def output_names(self) -> list[str]:
        return [*self.output_widths, *(f"grad of {name}" for name in self._summed)]

    def allocate(self) -> list[Tensor]:
        new, rows = self.first.new_empty, self.first.shape[:-1]
        sums = [new(shape, dtype=dtype) for shape, dtype in self._summed.values()]
        return [new((*rows, n)) for n in self.output_widths.values()] + sums

    @property
    def problem(self) -> PointwiseProblem:
        """The epilogue's part, which fake tensors can describe too."""
        (op, options), a = self.activation, self.first
        formula = op._signature.formula
        variant, scalars = formula.select(options)
        trainable = self.sums[1:] or [False] * len(variant.tensor_names)
        mask = *[True] * formula.arity, *trainable, "value" in self.output_widths
        return PointwiseProblem(
            Math(variant, mask if self.saved else None),
            scalars,
            options["layout"] if len(self.saved or self.b[0]) < formula.arity else None,
            options.get("precision", "accurate"),
            torch.Size((math.prod(a.shape[:-1]), self.n)),
            a.dtype,
            a.device,
        )

    def gemm_problem(self, outputs: Tensors) -> GemmProblem | None:
        """None unless each parameter is one number, or one for each column, on a's device."""
        epilogue, roles = self.problem, dict(zip(self.parameters, self._parameter_roles()))
        m, n = epilogue.shape
        epilogue = dataclasses.replace(epilogue, shape=torch.Size((Growing(m), n)))
        for name, tensor in self.parameters.items():
            if roles[name].one_per == "channel" or tensor.device != epilogue.device:
                return None
        operands = functools.partial(operands_of, epilogue)
        segments = tuple(
            Segment(Operand(name, 0, (k, 1), True, a.dtype), operands(b, 0), k)
            for (name, a), b in zip(self.a.items(), self.b)
            for k in a.shape[-1:]
        )
        vectors = {name: t.reshape(-1).expand(self.n) for name, t in self.parameters.items()}
        problem = GemmProblem(
            epilogue,
            segments,
            biases=operands(self.biases, 0),
            saved=operands(self.saved, -1),
            parameters=operands(vectors, 0),
            outputs=operands(dict(zip(self.output_widths, outputs)), -1),
        )
        return self._with_sums(problem, roles) if any(self.sums) else problem

    def _with_sums(self, problem: GemmProblem, roles: Mapping[str, Role]) -> GemmProblem:
        """A scalar's gradient is summed along the rows, and any other down the columns."""
        # The math's results are the inputs' gradients, and then those of the trainable parameters.
        results = itertools.count(0 if self.sums[0] else len(problem.saved))
        columns: list[tuple[int, Operand]] = []
        rows: list[tuple[int, Operand]] = []
        totals = {}
        for name, (shape, dtype) in self._summed.items():
            is_scalar = name in roles and roles[name].one_per == "tensor"
            width = self.n if is_scalar else math.prod(shape)
            buffer = torch.empty(2, width, dtype=torch.float32, device="meta")  # for its strides
            parts = operands_of(problem.pointwise, {f"partials of {name}": buffer}, -1)
            (rows if is_scalar else columns).extend((next(results), part) for part in parts)
            totals[parts[0].name] = f"grad of {name}", dtype
        return dataclasses.replace(
            problem, column_sums=tuple(columns), row_sums=tuple(rows), totals=totals
        )


def operands_of(epilogue: PointwiseProblem, tensors: Named, dim: int) -> tuple[Operand, ...]:
    """N lies along ``dim``. A packed tensor gives two operands."""
    found = []
    for name, tensor in tensors.items():
        views: Tensors = [
            tensor.view(math.prod(tensor.shape[:-1]), tensor.shape[-1]) if dim else tensor
        ]
        if epilogue.layout and tensor.shape[dim] != epilogue.shape[1]:
            halves = split(views[0].movedim(dim, -1), epilogue.layout)
            views = [half.movedim(-1, dim) for half in halves]
        for view in views:
            offset = int(view.storage_offset() - tensor.storage_offset()) * view.itemsize
            # A plan's key knows only whether the whole tensor is aligned.
            aligned = is_aligned(tensor) and not offset % 16
            found.append(Operand(name, offset, view.stride(), aligned, view.dtype))
    return tuple(found)
