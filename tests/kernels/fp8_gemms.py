"""FP8 problems for the Hopper GEMM, on small integers and powers of two, whose sums are exact."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from fused_act import activations
from fused_act.backends import cute
from fused_act.backends.cute.gemm import tiles
from fused_act.backends.grouping import GroupedGemmProblem
from fused_act.backends.launches import ceil_div
from fused_act.backends.operands import Operand
from fused_act.backends.problems import (
    E4M3,
    Cast,
    GemmProblem,
    PointwiseProblem,
    Scale,
    Segment,
    split,
)
from fused_act.formula.variants import Math
from tests.kernels.gemms import BF16, NamedTensors

# The rows and the columns that share a scale: of A, and of B.
BLOCKS, ROWS, TENSORS = ((1, 128), (128, 128)), ((1, None),) * 2, ((None, None),) * 2
LOW_RANK = None, None
IDENTITY = activations._identity


@fa.define
def peaked(gate, up, *, alpha: Tensor):
    """It is largest at the zeros that TMA loads past a matrix's edge."""
    return torch.where(gate == 0, 2.0**40, alpha * gate * up)


class Kind(NamedTuple):
    op: Any = fa.reglu  # It and its derivative must be exact in float32.
    segments: tuple = (BLOCKS,)
    layout: str | None = None
    quantizes: bool = False  # It writes the math's results in FP8 alone.
    transposes: bool = False  # It casts their transposes too, and a backward's value's only.
    casts_all: bool = False  # It writes every output both in 16 bits and in FP8.
    keeps: bool = False  # a forward's pre-activations, or a backward's value
    biased: bool = False  # or in a backward, sums the biases' gradients
    backward: bool = False
    rows: str = "dense"  # "sorted" or "gathered" for experts
    scaled: bool = False  # by row. A backward sums that scale's gradient.
    dtype: torch.dtype = BF16


class Fp8Gemm(NamedTensors):
    """``sizes`` has the rows of each expert, or one number. Every tensor lies among NaN."""

    def __init__(self, kind, sizes, n, ks, device):
        super().__init__()
        self.kind, self.sizes, self.device, self.guards = kind, sizes, device, []
        self.m, self.n, self.stack = sum(sizes), n, (len(sizes),) * (kind.rows != "dense")
        formula = kind.op._signature.formula
        variant, scalars = formula.select({"alpha": 0} if kind.op is peaked else {})
        self.arity, self.accumulators = formula.arity, 1 if kind.backward else formula.arity
        mask = (True,) * (self.arity + kind.scaled) + (kind.keeps,) if kind.backward else None
        math, shape = Math(variant, mask, scaled=kind.scaled), torch.Size((self.m, n))
        self.tokens = torch.randint(self.m // 2 + 1, (self.m,), device=device).int()
        self.factors = []  # for each segment: A, and each B, with the scales of their rows
        segments = tuple(map(self._segment, kind.segments, ks))

        firsts = self._halves(self._unwritten) if kind.backward or kind.keeps else []
        last = [self._unwritten(n)] * (kind.keeps or not kind.backward)
        outputs = *firsts, *(self.operand(each) for each in last)
        biased = kind.biased and not kind.backward
        biases = [self._integers(*self.stack, n) for _ in range(self.accumulators * biased)]
        self.problem = GemmProblem(
            PointwiseProblem(math, scalars, kind.layout, "accurate", shape, kind.dtype, device),
            segments,
            biases=tuple(self.operand(each.movedim(0, -1)) for each in biases),
            saved=self._halves(lambda n: self._integers(self.m, n)) if kind.backward else (),
            parameters=(self.operand(self._integers(n)),) if kind.op is peaked else (),
            outputs=outputs,
        )
        self._add_casts()
        if self.stack:
            self._route()
        if kind.backward:
            self._add_sums()

    def _integers(self, *shape, dtype=None):
        return torch.randint(-2, 3, shape, device=self.device).to(dtype or self.kind.dtype)

    def _among_nan(self, values, padding):
        *stack, rows, columns = values.shape
        whole = values.new_full((*stack, rows + 1, columns + padding), torch.nan)
        return whole[..., :rows, :columns].copy_(values)

    def _guarded(self, rows, columns, dtype=torch.float32):
        whole = torch.full((rows + 16, columns + 16), torch.nan, dtype=dtype, device=self.device)
        self.guards += [whole[:8], whole[-8:], whole[:, columns:]]
        return whole[8:-8, :columns]

    def _unwritten(self, width):
        return self._guarded(self.m, width, self.kind.dtype)

    def _add_casts(self):
        kind, count, casts = self.kind, len(self.problem.outputs), []
        results = range(0 if kind.backward or kind.casts_all else count - 1, count)
        for i in results if kind.quantizes or kind.casts_all else ():
            is_block = kind.transposes and i == count - 1 and (kind.keeps or not kind.backward)
            forms = [(1, False)] * (not is_block) + [
                (128 if is_block else 1, True)
            ] * kind.transposes
            for rows, transposed in forms:
                shapes = cast_of(
                    torch.empty(self.m, self.n, device="meta"), rows, transposed, self.sizes
                )
                data, scales = (self.operand(self._guarded(*t.shape, t.dtype)) for t in shapes)
                casts.append((i, Cast(data, Scale(scales, rows, 128), transposed)))
        unwritten = tuple(results) * kind.quantizes
        self.problem = dataclasses.replace(self.problem, casts=tuple(casts), unwritten=unwritten)

    def _halves(self, make):
        if not self.kind.layout:
            return tuple(self.operand(make(self.n)) for _ in range(self.arity))
        whole = make(2 * self.n)
        return tuple(self.operand(half, whole) for half in split(whole, self.kind.layout))

    def _matrix(self, stack, rows, k, block):
        """Its data, and its scales or None."""
        data = self._among_nan(self._integers(*stack, rows, k, dtype=block and E4M3), 16)
        if not block:
            return data, None
        shape = (ceil_div(size, each or size) for size, each in zip((rows, k), block))
        powers = torch.randint(-3, 2, (*stack, *shape), device=self.device)
        return data, self._among_nan(torch.exp2(powers.float()), 1)

    def _segment(self, blocks, k):
        def last(tensor):
            return tensor.movedim(0, -1) if self.stack else tensor

        a, a_scales = self._matrix((), self.m, k, blocks[0])
        a_scale = blocks[0] and Scale(self.operand(a_scales), *blocks[0])
        layout, n = self.kind.layout if self.accumulators == 2 else None, self.n
        parts = {"gate_up": (0, n), "up_gate": (n, 0), "interleaved": (0, 1)}.get(layout, (0,))
        step, b, b_scales = 1 + (layout == "interleaved"), [], []
        factors = [(a, a_scales, blocks[0], slice(None))]
        for _ in range(self.accumulators // len(parts)):
            whole, scales = self._matrix(self.stack, len(parts) * n, k, blocks[1])
            if blocks is LOW_RANK and self.accumulators == 1:  # as a backward has its factors
                whole = whole.mT.contiguous().mT
            for first in parts:
                own = slice(first, first + n * step, step)
                b.append(self.operand(last(whole[..., own, :]), whole))
                factors.append((whole, scales, blocks[1], own))
                if blocks[1]:
                    b_scales.append(Scale(self.operand(last(scales)), *blocks[1], first, step))
        self.factors.append(factors)
        return Segment(self.operand(a), tuple(b), k, a_scale, tuple(b_scales))

    def _route(self):
        counts = [ceil_div(size, 128) for size in self.sizes]
        starts, firsts = ([0, *itertools.accumulate(each)] for each in (self.sizes, counts))
        entries = zip(itertools.count(), firsts, starts, self.sizes)
        table = [entry for entry, count in zip(entries, counts) for _ in range(count)]
        for name, values in (("tiles", table), ("tile_bounds", firsts)):
            self._wholes[name] = torch.tensor(values, dtype=torch.int32, device=self.device)
        self._wholes["tokens"], self.tile_count = self.tokens, len(table)
        scales = torch.exp2(self._integers(self.m).float())
        self.problem = GroupedGemmProblem(
            **vars(self.problem),
            groups=len(self.sizes),
            gathered=self.problem.segments[0].a.name if self.kind.rows == "gathered" else None,
            scales=self.operand(scales) if self.kind.scaled else None,
        )

    def _add_sums(self):
        problem, (candidate,) = self.problem, cute.candidates(self.problem)
        height, count = tiles.column_partials(problem), tiles.row_partials(problem)
        if self.stack:
            probe = Operand.dense("probe", (2, self.n), torch.float32)
            probed = dataclasses.replace(problem, column_sums=((0, probe),))
            (candidate,) = cute.candidates(probed)
            height, count = self.tile_count * candidate.partials["probe"][1], ceil_div(self.n, 256)
        biases = [self._guarded(height, self.n) for _ in range(self.arity * self.kind.biased)]
        by_row = torch.full((count, self.m), torch.nan, device=self.device)
        self.problem = dataclasses.replace(
            problem,
            column_sums=tuple(enumerate(map(self.operand, biases))),
            row_sums=((self.arity, self.operand(by_row)),) * self.kind.scaled,
        )

    def run(self):
        """Each output that is written, each cast with its scales, and then the sums."""
        self.launch(problem := self.problem)
        assert all(guard.float().isnan().all() for guard in self.guards)
        written = [each for i, each in enumerate(problem.outputs) if i not in problem.unwritten]
        written += [each for _, cast in problem.casts for each in (cast.data, cast.scale.values)]
        sums = self.doubles(*(sums for _, sums in problem.column_sums + problem.row_sums))
        return [*self.doubles(*written), *(each.sum(0) for each in sums)]

    def products(self):
        """The accumulators, in float64."""
        totals = [0] * self.accumulators
        for i, factors in enumerate(self.factors):
            a, *b = itertools.starmap(_dequantized, factors)
            a = a[self.tokens] if self.kind.rows == "gathered" and not i else a
            for j, each in enumerate(b):
                pairs = zip(a.split(self.sizes), each if self.stack else [each])
                totals[j] = totals[j] + torch.cat([rows @ weight.T for rows, weight in pairs])
        repeats = torch.tensor(self.sizes, device=self.device)
        for j, bias in enumerate(self.doubles(*self.problem.biases)):
            totals[j] += bias.T.repeat_interleave(repeats, 0) if self.stack else bias
        return totals

    def expected(self, nudge=1.0):
        kind, problem = self.kind, self.problem
        rounded = [total.to(kind.dtype).double() for total in self.products()]
        inputs = [each.requires_grad_() for each in self.doubles(*problem.saved)] or rounded
        parameters = dict(zip(["alpha"], self.doubles(*problem.parameters)))
        value = unscaled = kind.op._signature.formula.function(*inputs, **parameters)
        if kind.scaled:
            value = value * self.doubles(problem.scales)[0][:, None]
        if kind.backward:
            results = [*torch.autograd.grad(value, inputs, rounded[0]), *[value] * kind.keeps]
        else:
            results = [*rounded * kind.keeps, value]
        outputs = [each.detach().to(kind.dtype) for each in results]
        found = [each for i, each in enumerate(outputs) if i not in problem.unwritten]
        for i, (_, scale, transposed) in problem.casts:
            found += cast_of(outputs[i], scale.rows, transposed, self.sizes, nudge)
        found += [results[i].sum(0) for i, _ in problem.column_sums]
        found += [(unscaled * rounded[0]).sum(1) for _ in problem.row_sums]
        return [each.detach().double() for each in found]


def assert_equal_but_for_ties(found, expected):
    """A GPU's reciprocal may be a bit off. ``expected`` takes a factor for that of each scale."""
    for result, low, high in zip(found, expected(1 - 2**-21), expected(1 + 2**-21), strict=True):
        result, low, high = (each.double() for each in (result, low, high))
        exact = torch.where(result == low, low, high)
        torch.testing.assert_close(result, exact, rtol=0, atol=0, equal_nan=True)


def cast_of(matrix, rows, transposed, sizes, nudge=1.0):
    """Its data and scales, with so many rows in a block. ``sizes`` are the groups of its rows."""
    if transposed:
        matrix = torch.cat(
            [F.pad(each.T, (0, -len(each) % 128)) for each in matrix.split(sizes)], 1
        )
    m, n = matrix.shape
    padded = F.pad(matrix.float(), (0, -n % 128, 0, -m % rows))
    blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / matrix.new_full((), 448)
    data = (blocks * (scales.reciprocal() * nudge)).clamp(-448, 448).reshape(padded.shape)[:m, :n]
    return [data.to(E4M3), scales[:, 0, :, 0]]


def _dequantized(data, scales, block, rows):
    values = data.double()
    if block:
        for dim, size in zip((-2, -1), block):
            length = data.shape[dim]
            scales = scales.repeat_interleave(size or length, dim).narrow(dim, 0, length)
        values = values * scales
    return values[..., rows, :]
