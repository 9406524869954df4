"""The low-rank kernels alone, on small integers, whose every sum is exact."""

import pytest
import torch
import torch.nn.functional as F

from fused_act.backends import select
from fused_act.backends.low_rank import (
    FactorCopiesProblem,
    FactorCopy,
    LowRankProblem,
    Product,
    Term,
)
from fused_act.backends.operands import Operand, is_aligned
from fused_act.backends.problems import PointwiseProblem
from fused_act.backends.program import runner_of
from fused_act.formula.variants import Math
from fused_act.ops.encoding import DecodedActivation
from tests.support.environment import HAS_GPU

pytestmark = pytest.mark.usefixtures("triton_runs")


class Launches:
    """Takes terms, products and copies that hold tensors in the place of operands."""

    def __init__(self):
        self.tensors = {}

    def described(self, value):
        if isinstance(value, torch.Tensor):
            self.tensors[name := str(id(value))] = value
            return Operand(name, 0, value.stride(), is_aligned(value), value.dtype, (*value.shape,))
        if hasattr(value, "_make"):
            return value._make(map(self.described, value))
        return tuple(map(self.described, value)) if isinstance(value, (list, tuple)) else value

    def launch(self, kind, like, *fields):
        math = Math(DecodedActivation.decode({"activation": "linear"}).variant)
        plain = PointwiseProblem(
            math, (), None, "accurate", like.shape, torch.bfloat16, like.device
        )
        recipe = select.choose("triton", kind(plain, *self.described(fields))).prepare()
        runner_of(recipe, [*self.tensors], like.device)([*self.tensors.values()])


def add_term(term, matrix):
    Launches().launch(LowRankProblem, matrix, [matrix], [term], [(0, matrix)], (), ())


def multiply(matrix, *products):
    by_row, by_column = ([p for p in products if p.transposed == t] for t in (False, True))
    Launches().launch(LowRankProblem, matrix, [matrix], (), (), by_row, by_column)


@pytest.fixture
def integers(device):
    return lambda *shape: torch.randint(-1, 2, shape, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize(("rank", "masked"), [(8, False), (24, True)])
@pytest.mark.parametrize("shape", [(1, 1), (67, 531), (4200, 520) if HAS_GPU else (130, 8)])
def test_both_products_in_one_pass(shape, rank, masked, integers):
    matrix, factors = integers(*shape), [integers(size, rank) for size in shape[::-1]]
    keep = integers(*shape) >= 0 if masked else None
    totals = [matrix.new_empty((size, rank), dtype=torch.float32) for size in shape]
    products = [Product(0, bool(i), factors[i], totals[i], keep, 0.5) for i in range(2)]
    multiply(matrix, *products)
    kept = (matrix * keep if masked else matrix).double()
    assert torch.equal(totals[0].double(), 0.5 * kept @ factors[0].double())
    assert torch.equal(totals[1].double(), 0.5 * kept.T @ factors[1].double())


def test_sums_that_are_wide_enough_for_a_flat_tile(integers):
    matrix, ranks = integers(130, 1032), integers(130, 64)
    total = matrix.new_empty((64, 1032), dtype=torch.float32)
    multiply(matrix, Product(0, True, ranks, total.T))
    assert torch.equal(total.double(), ranks.T.double() @ matrix.double())


@pytest.mark.parametrize("rank", [8, 72])
def test_a_masked_term_writes_only_its_matrix(rank, integers):
    whole, ranks, factor = integers(40, 150), integers(37, rank), integers(139, rank)
    expected, keep, matrix = whole.clone(), integers(37, 139) > 0, whole[1:38, 3:142]
    expected[1:38, 3:142] += keep * (ranks @ factor.T)
    add_term(Term(0, ranks, factor, keep), matrix)
    assert torch.equal(whole, expected)


def test_copies_in_one_launch_have_atens_bits(device):
    a, b = torch.randn(37, 130, device=device).T, torch.randn(70, 10, device=device).half()[:, ::2]
    wide, tall = (a.new_full(s, torch.nan, dtype=torch.bfloat16) for s in ((40, 130), (70, 48)))
    copies = [FactorCopy(a, wide.T, scale=0.3), FactorCopy(b, tall, first=40)]
    Launches().launch(FactorCopiesProblem, a, copies)
    assert torch.equal(wide.T, F.pad(a * 0.3, (0, 3)).bfloat16())
    assert torch.equal(tall, F.pad(b, (40, 3)).bfloat16())


@pytest.mark.skipif(not HAS_GPU, reason="needs 4 GiB on a GPU")
def test_offsets_beyond_32_bits(integers):
    m, n = 2**17 + 64, 2**14
    matrix, ranks, factor = integers(1, n).new_zeros(m, n), integers(m, 16), integers(n, 16)
    ranks[:-64] = 0
    add_term(Term(0, ranks, factor), matrix)
    last = ranks[-64:].double() @ factor.T.double()
    assert torch.equal(matrix[-64:].double(), last)
    rows, columns = (matrix.new_empty((size, 16), dtype=torch.float32) for size in (m, n))
    products = [Product(0, False, factor, rows), Product(0, True, ranks, columns)]
    multiply(matrix, *products)
    assert torch.equal(rows[-64:].double(), last @ factor.double())
    assert torch.equal(columns.double(), last.T @ ranks[-64:].double())
