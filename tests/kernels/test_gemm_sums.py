"""The partial sums that the Hopper GEMM's backward writes for biases and tensor parameters."""

import dataclasses
import math
import re
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import fused_act as fa
from fused_act.backends.cute.gemm import tiles
from fused_act.backends.problems import GemmProblem, PointwiseProblem, Segment, split
from fused_act.formula.variants import Math
from tests.kernels import gemms
from tests.kernels.gemms import BF16, FP16, NamedTensors, each_tile


# Both are exact on small integers, and NaN at the zeros that TMA loads past a matrix's edge.
@fa.define
def summed_plain(x, *, alpha: Tensor, beta: Tensor):
    return (alpha * x + beta) * torch.where(x == 0, math.nan, 1.0)


@fa.define
def summed_gated(gate, up, *, alpha: Tensor, beta: Tensor):
    return (alpha * gate + beta) * up * torch.where(gate == 0, math.nan, 1.0)


class Kind(NamedTuple):
    """alpha has a value for each column, and beta is a scalar."""

    form: str  # "plain", "pair" or a packed layout
    wanted: tuple[bool, bool, bool]  # alpha's gradient, beta's, and the value
    biased: bool = True
    dtype: torch.dtype = BF16


KINDS = {
    "bias": Kind("plain", (False, False, True)),
    "plain": Kind("plain", (True, True, True), dtype=FP16),
    "pair": Kind("pair", (True, True, True)),
    "gate_up": Kind("gate_up", (True, False, False)),
    "up_gate": Kind("up_gate", (False, True, True), biased=False),
    "interleaved": Kind("interleaved", (False, True, False)),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


class SummedGemm(NamedTensors):
    """A backward on small integers, whose sums are exact in any order."""

    def __init__(self, kind, m, k, n, device):
        super().__init__()
        self.kind, self.device, self.guards = kind, device, []
        self.op, arity = (summed_plain, 1) if kind.form == "plain" else (summed_gated, 2)
        layout = None if kind.form in ("plain", "pair") else kind.form

        def integers(*shape):
            return torch.randint(-1, 2, shape, device=device).to(kind.dtype)

        def halves(make, rows):
            """The gate's and the up's, or the one input's."""
            if not layout:
                return tuple(self.operand(make(rows, n)) for _ in range(arity))
            whole = make(rows, 2 * n)
            return tuple(self.operand(half, whole) for half in split(whole, layout))

        def empty(*shape):
            return self._unwritten(*shape, dtype=kind.dtype)

        variant, _ = self.op._signature.formula.select({"alpha": 0, "beta": 0})
        backward = Math(variant, (True,) * arity + kind.wanted)
        problem = GemmProblem(
            PointwiseProblem(backward, (), layout, "accurate", (m, n), kind.dtype, device),
            (Segment(self.operand(integers(m, k)), (self.operand(integers(k, n).T),), k),),
            biases=(),
            saved=halves(lambda *shape: 3 * integers(*shape) + 1, m),
            parameters=(self.operand(integers(n) + 2), self.operand(integers(1).expand(n))),
            outputs=(*halves(empty, m), *[self.operand(empty(m, n))] * kind.wanted[2]),
        )
        height, count = tiles.column_partials(problem), tiles.row_partials(problem)
        column_sums = [*enumerate(halves(self._unwritten, height))] * kind.biased
        column_sums += [(arity, self.operand(self._unwritten(height, n)))] * kind.wanted[0]
        row_sums = [(arity + kind.wanted[0], self.operand(self._unwritten(count, m)))]
        self.problem = dataclasses.replace(
            problem, column_sums=tuple(column_sums), row_sums=tuple(row_sums * kind.wanted[1])
        )

    def _unwritten(self, rows, columns, dtype=torch.float32):
        """NaN, between rows of NaN that must stay so."""
        whole = torch.full((rows + 16, columns), torch.nan, dtype=dtype, device=self.device)
        self.guards += [whole[:8], whole[-8:]]
        return whole[8:-8]

    def results(self):
        problem = self.problem
        partials = self.doubles(*(sums for _, sums in problem.column_sums + problem.row_sums))
        return [*self.doubles(*problem.outputs), *(each.sum(0) for each in partials)]

    def expected(self):
        problem, ((a, (b,), *_),) = self.problem, self.problem.segments
        a, b, *operands = self.doubles(a, b, *problem.saved, *problem.parameters)
        leaves = [each.expand(problem.pointwise.shape).requires_grad_() for each in operands]
        *inputs, alpha, beta = leaves
        value = self.op._signature.formula.function(*inputs, alpha=alpha, beta=beta)
        gradients = torch.autograd.grad(value, leaves, (a @ b.T).to(self.kind.dtype).double())
        mask = problem.pointwise.math.output_mask
        results = [result for result, wanted in zip((*gradients, value.detach()), mask) if wanted]
        stored = results[: len(inputs)] + results[-1:] * mask[-1]
        return [
            *(result.to(self.kind.dtype).double() for result in stored),
            *(results[i].sum(0) for i, _ in problem.column_sums),
            *(results[i].sum(1) for i, _ in problem.row_sums),
        ]


def test_the_partials_depend_on_m_through_its_bucket(monkeypatch):
    gemms.pretend_hopper(monkeypatch)
    shapes = {}
    for m in (1, 16, 17, 32, 97, 128, 129, 160, 1025, 1152, 16300, 16384):
        problem = SummedGemm(KINDS["pair"], m, 64, 392, torch.device("meta")).problem
        found = tiles.column_partials(problem), tiles.row_partials(problem)
        assert shapes.setdefault(problem.m_bucket, found) == found
        # The kernel knows only M, and must write every row.
        assert found[0] == tiles.WARPS * math.ceil(m / tiles.choose(problem).m)


@pytest.mark.parametrize("form", ["plain", "pair"])
def test_sums_never_change_the_size_of_the_tile(form, monkeypatch):
    """A caller asks for the buffers' shapes before it can add them to the problem."""
    gemms.pretend_hopper(monkeypatch)
    kind = Kind(form, (False, False, True))
    problem = SummedGemm(kind, 16384, 576, 3072, torch.device("meta")).problem
    problem = dataclasses.replace(problem, parameters=())
    assert tiles.choose(dataclasses.replace(problem, column_sums=())) == tiles.THREE_CONSUMERS
    consumers = 3 if form == "plain" else 2
    assert tiles.choose(problem) == tiles.THREE_CONSUMERS._replace(consumers=consumers)


# Just over what versions 4.7.0 and 4.9.1 of the DSL store. The other kinds must not spill at all.
SPILLS = {KINDS["bias"]: 2, KINDS["pair"]: 40, KINDS["gate_up"]: 88, KINDS["interleaved"]: 32}


@each_kind
def test_sums_take_no_atomics_and_spill_little(kind, monkeypatch, tmp_path):
    gemms.pretend_hopper(monkeypatch)
    monkeypatch.setattr(tiles, "choose", lambda problem: tiles.TILES[0])
    problem = SummedGemm(kind, 300, 64, 392, torch.device("meta")).problem
    sass = gemms.sass_of(problem, monkeypatch, tmp_path)
    assert not re.search(r"\s(ATOMG?|REDG?)\b", sass)
    assert sass.count("WARPGROUP.DEPBAR") == 2
    assert max(sass.count("STL"), sass.count("LDL")) <= SPILLS.get(kind, 0)


@pytest.mark.hopper
@pytest.mark.awkward
@each_kind
@each_tile
def test_every_sum(kind, tile, cute_runs, monkeypatch, device):
    monkeypatch.setattr(tiles, "choose", lambda problem: tile)
    # 300 rows leave a cluster's second block without any. The last has more tiles than blocks.
    for sizes in ((1, 8, 8), (77, 72, 40), (300, 200, 392), (5003, 136, 2056)):
        gemm = SummedGemm(kind, *sizes, device)
        gemm.launch(gemm.problem)
        torch.testing.assert_close(gemm.results(), gemm.expected(), rtol=0, atol=0)
        assert all(guard.isnan().all() for guard in gemm.guards)


@pytest.mark.hopper
def test_inexact_sums_repeat_bit_for_bit(cute_runs, monkeypatch, device):
    monkeypatch.setattr(tiles, "choose", lambda problem: tiles.TILES[0])
    gemm = SummedGemm(KINDS["pair"], 5003, 520, 2056, device)
    for operand in (gemm.problem.segments[0].a, *gemm.problem.saved):
        gemm.tensors[operand.name].normal_().add_(8)
    gemm.launch(gemm.problem)
    first = {name: tensor.clone() for name, tensor in gemm.tensors.items()}
    for _ in range(20):
        gemm.launch(gemm.problem)
        torch.testing.assert_close(gemm.tensors, first, rtol=0, atol=0)
