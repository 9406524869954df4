"""The Hopper GEMM with several (A, B) segments in its K loop, given to it as a GemmProblem."""

import itertools
import re
from typing import NamedTuple

import pytest
import torch

import fused_act as fa
from fused_act import activations
from fused_act.backends import cute
from fused_act.backends.architectures import COOPERATIVE, H200
from fused_act.backends.cute.gemm import tiles
from fused_act.backends.problems import GemmProblem, PointwiseProblem, Segment
from fused_act.formula.variants import Math
from tests.kernels import gemms
from tests.kernels.gemms import BF16, FP16, NamedTensors, each_tile
from tests.support.environment import spread
from tests.support.oracle import Case


class Kind(NamedTuple):
    """All that a kernel is compiled for, besides its tile."""

    case: Case
    backward: bool
    segments: tuple[tuple[str, torch.dtype], ...]  # B's dense dimension, and the dtype


# These two activations and their derivatives are exact in float32, so every result has one answer.
KINDS = {
    "gated-forward": Kind(Case("reglu"), False, (("K", BF16), ("N", BF16), ("K", BF16))),
    "plain-forward": Kind(Case("relu_sq"), False, (("N", BF16), ("K", FP16))),
    "gated-backward": Kind(Case("reglu"), True, (("N", BF16), ("K", BF16))),
    "plain-backward": Kind(Case("relu_sq"), True, (("N", BF16), ("N", BF16), ("K", BF16))),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


class ExactGemm(NamedTensors):
    """A problem and its tensors: small multiples of 1/8, whose sums are exact in any order."""

    def __init__(self, kind, m, n, ks, device, bias=False):
        super().__init__()
        self.kind, self.device = kind, device
        arity = kind.case.arity
        count = 1 if kind.backward else arity
        segments = tuple(
            Segment(
                self.operand(self._numbers(m, k, dtype=dtype)),
                tuple(self.operand(self._b(n, k, dense, dtype)) for _ in range(count)),
                k,
            )
            for (dense, dtype), k in zip(kind.segments, ks)
        )
        biases = [self._numbers(n, dtype=torch.float32) for _ in range(count * bias)]
        saved = [self._numbers(m, n) for _ in range(arity * kind.backward)]
        outputs = [
            torch.full((m, n), torch.nan, dtype=BF16, device=device) for _ in range(arity + 1)
        ]
        variant, scalars = getattr(fa, kind.case.name)._signature.formula.select({})
        math = Math(variant, (True,) * (arity + 1) if kind.backward else None)
        self.problem = GemmProblem(
            PointwiseProblem(math, scalars, None, "accurate", torch.Size((m, n)), BF16, device),
            segments,
            biases=tuple(map(self.operand, biases)),
            saved=tuple(map(self.operand, saved)),
            parameters=(),
            outputs=tuple(map(self.operand, outputs)),
        )

    def _numbers(self, *shape, dtype=BF16):
        return torch.randint(-8, 9, shape, device=self.device).div(8).to(dtype)

    def _b(self, n, k, dense, dtype):
        """An (n, k) corner of a larger matrix, so that a read past its edge would show."""
        if dense == "K":
            return self._numbers(n + 8, k + 8, dtype=dtype)[:n, :k]
        return self._numbers(k + 8, n + 16, dtype=dtype)[:k, :n].T

    def run(self):
        self.launch(self.problem)
        return [self.tensors[operand.name] for operand in self.problem.outputs]

    def expected(self):
        """In float64, with the accumulators and the results each rounded once."""
        problem, case = self.problem, self.kind.case
        totals = self.doubles(*problem.biases) or [0] * problem.accumulators
        for segment in problem.segments:
            a, *b = self.doubles(segment.a, *segment.b)
            totals = [total + a @ each.T for total, each in zip(totals, b)]
        rounded = [total.to(BF16) for total in totals]
        inputs = self.doubles(*problem.saved) or rounded
        value, *gradients = (each.value.to(BF16) for each in case.exact(inputs, rounded[0], None))
        return [*(gradients if self.kind.backward else rounded), value]


@pytest.fixture
def as_on_hopper(monkeypatch):
    gemms.pretend_hopper(monkeypatch)


def problem_with(ks, kind=KINDS["gated-forward"]):
    return ExactGemm(kind, 1024, 1024, ks, torch.device("meta")).problem


def test_the_estimate_counts_each_segments_steps(as_on_hopper):
    def microseconds(*ks):
        (candidate,) = cute.candidates(problem_with(ks))
        return candidate.microseconds

    assert microseconds(1024) < microseconds(1024, 8) == microseconds(1088)
    assert microseconds(1000, 8, 8) == microseconds(1152)


@pytest.mark.parametrize("ks", [(64, 0), (64, 4), (60, 4), (64, 64, 12)], ids=str)
def test_every_segment_must_suit_tma(ks, as_on_hopper):
    assert not list(cute.candidates(problem_with(ks)))


def test_a_segment_must_have_16_bits(as_on_hopper):
    kind = Kind(Case("reglu"), False, (("K", BF16), ("K", torch.float32)))
    assert not list(cute.candidates(problem_with((64, 64), kind)))


# The widest tile and a third consumer leave the fewest registers, so those get every kind.
TIGHT = [tile for tile in tiles.TILES if tile.n > 128 or tile.consumers > 2]
ROOMY = [tile for tile in tiles.TILES if tile not in TIGHT]


@pytest.mark.parametrize(
    ("name", "tile"), [*itertools.product(KINDS, TIGHT), *spread([*KINDS], ROOMY)], ids=str
)
def test_segments_neither_spill_nor_serialise(name, tile, as_on_hopper, monkeypatch, tmp_path):
    kind = KINDS[name]
    monkeypatch.setattr(tiles, "choose", lambda problem: tile)
    sass = gemms.sass_of(problem_with((200, 16, 72), kind), monkeypatch, tmp_path)

    assert not re.search(r"\b(LDL|STL)\b", sass)
    # Where ptxas warns that it serialises wgmma, it waits after each. We wait once in each
    # segment's loop, and once after the last.
    assert sass.count("WARPGROUP.DEPBAR") == len(kind.segments) + 1
    # A step is 4 slices of K for each half of the tile's rows, and the thin segment's is one. The
    # first step is outside the loops.
    steps = zip([kind.segments[0], *kind.segments], (4, 4, 1, 4))
    found = [
        ("N" if "tnspB" in line else "K", BF16 if "BF16" in line else FP16)
        for line in re.findall(rf"HGMMA\.64x{tile.n}x16.*", sass)
    ]
    assert found == [step for step, slices in steps for _ in range(2 * slices)]


@pytest.mark.hopper
@pytest.mark.awkward
@each_kind
@each_tile
def test_every_element_of_several_segments(kind, tile, cute_runs, monkeypatch, device):
    monkeypatch.setattr(tiles, "choose", lambda problem: tile)
    for m, n, ks in (
        (1, 8, (8, 8, 8)),  # one step each
        (300, 392, (200, 16, 72)),  # a ragged K, and then a thin one
        (700, 520, (16, 1032, 64)),  # the first segment's loop is empty
        (5003, 2056, (584, 8, 520)),  # more tiles than blocks, each with more steps than stages
        (4100, 3080, (64, 64, 8)),  # and each with fewer
    ):
        gemm = ExactGemm(kind, m, n, ks, device, bias=not kind.backward)
        torch.testing.assert_close(gemm.run(), gemm.expected(), rtol=0, atol=0)


class InputGradient(NamedTensors):
    """``dgate @ w_gate + dup @ w_up``, where the two gradients are halves of one matrix."""

    def __init__(self, m, n, k, device):
        super().__init__()
        gradients = torch.randint(-8, 9, (m, 2 * k), device=device).div(8).to(BF16).chunk(2, 1)
        weights = torch.randint(-8, 9, (2, k, n), device=device).div(8).to(BF16)
        self.output = torch.full((m, n), torch.nan, dtype=BF16, device=device)
        self.pairs = list(zip(gradients, weights))
        identity = Math(activations._identity._signature.formula.select({})[0])
        self.problem = GemmProblem(
            PointwiseProblem(identity, (), None, "accurate", torch.Size((m, n)), BF16, device),
            tuple(Segment(self.operand(a), (self.operand(b.T),), k) for a, b in self.pairs),
            biases=(),
            saved=(),
            parameters=(),
            outputs=(self.operand(self.output),),
        )


@pytest.mark.parametrize(
    ("sizes", "wins"),
    [
        ((16384, 576, 1536), True),
        ((32768, 1024, 3072), True),
        ((4096, 1024, 3072), True),
        ((8192, 4096, 14336), True),
        ((512, 4096, 14336), False),
        ((16, 2048, 8192), False),
    ],
    ids=str,
)
def test_where_an_input_gradient_beats_two_gemms(sizes, wins, as_on_hopper):
    problem = InputGradient(*sizes, torch.device("meta")).problem
    assert (tiles.microseconds(problem) < H200.unfused_microseconds(problem)) == wins


@pytest.mark.hopper
@pytest.mark.awkward
@pytest.mark.parametrize("tile", [*tiles.TILES, COOPERATIVE], ids=str)
def test_every_element_of_an_input_gradient(tile, cute_runs, monkeypatch, device):
    monkeypatch.setattr(tiles, "choose", lambda problem: tile)
    for sizes in ((1, 8, 8), (65, 264, 72), (300, 392, 200), (5003, 2056, 584), (9000, 1544, 8)):
        gemm = InputGradient(*sizes, device)
        gemm.launch(gemm.problem)
        expected = sum(a.double() @ b.double() for a, b in gemm.pairs).to(BF16)
        torch.testing.assert_close(gemm.output, expected, rtol=0, atol=0)
