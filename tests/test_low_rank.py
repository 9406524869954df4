"""The low-rank kernels alone, on small integers, whose every sum is exact."""

import pytest
import torch
from fused_act.ops.lora.steps import FactorCopy, Product, Steps, Term

from fused_act.backends.problems import PointwiseProblem
from fused_act.formula.variants import Math
from fused_act.ops.encoding import DecodedActivation
from tests.environment import HAS_GPU

pytestmark = pytest.mark.usefixtures("triton_runs")


@pytest.fixture
def steps(device):
    math = Math(DecodedActivation.decode({"activation": "linear"}).variant)
    device, shape = torch.empty(0, device=device).device, torch.Size((1, 1))
    example = PointwiseProblem(math, (), None, "accurate", shape, torch.bfloat16, device)
    return Steps(example, "triton")


@pytest.fixture
def integers(device):
    return lambda *shape: torch.randint(-1, 2, shape, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize(("rank", "masked"), [(8, False), (24, True)])
@pytest.mark.parametrize("shape", [(1, 1), (67, 531), (4200, 520) if HAS_GPU else (130, 8)])
def test_both_products_in_one_pass(shape, rank, masked, steps, integers):
    matrix, factors = integers(*shape), [integers(size, rank) for size in shape[::-1]]
    keep = integers(*shape) >= 0 if masked else None
    totals = [matrix.new_empty((size, rank), dtype=torch.float32) for size in shape]
    products = [Product(0, bool(i), factors[i], totals[i], keep, 0.5) for i in range(2)]
    assert steps.in_one_pass("both", None, [matrix], (), {}, products)
    kept = (matrix * keep if masked else matrix).double()
    assert torch.equal(totals[0].double(), 0.5 * kept @ factors[0].double())
    assert torch.equal(totals[1].double(), 0.5 * kept.T @ factors[1].double())


def test_sums_that_are_wide_enough_for_a_flat_tile(steps, integers):
    matrix, thin = integers(130, 1032), integers(130, 64)
    total = matrix.new_empty((64, 1032), dtype=torch.float32)
    assert steps.in_one_pass("wide", None, [matrix], (), {}, [Product(0, True, thin, total.T)])
    assert torch.equal(total.double(), thin.T.double() @ matrix.double())


@pytest.mark.parametrize("rank", [8, 72])
def test_a_masked_term_writes_only_its_matrix(rank, steps, integers):
    whole, thin, factor = integers(40, 150), integers(37, rank), integers(139, rank)
    expected, keep, matrix = whole.clone(), integers(37, 139) > 0, whole[1:38, 3:142]
    expected[1:38, 3:142] += keep * (thin @ factor.T)
    assert steps.in_one_pass("term", None, [matrix], [Term(0, thin, factor, keep)], {0: matrix}, ())
    assert torch.equal(whole, expected)


def test_copies_in_one_launch_have_atens_bits(steps, device, monkeypatch):
    a, b = torch.randn(37, 130, device=device).T, torch.randn(70, 10, device=device).half()[:, ::2]

    def copies():
        wide, tall = (a.new_full(s, torch.nan, dtype=torch.bfloat16) for s in ((40, 130), (70, 48)))
        return [FactorCopy(a, wide.T, scale=0.3), FactorCopy(b, tall, first=40)]

    expected, found = copies(), copies()
    for each in expected:
        each.make()
    monkeypatch.delattr(FactorCopy, "make")
    steps.copy("factors", found)
    for one, other in zip(found, expected):
        assert torch.equal(one.target, other.target)
    assert torch.equal(found[1].target[:, 40:45], b.bfloat16())


@pytest.mark.skipif(not HAS_GPU, reason="needs 4 GiB on a GPU")
def test_offsets_beyond_32_bits(steps, integers):
    m, n = 2**17 + 64, 2**14
    matrix, thin, factor = integers(1, n).new_zeros(m, n), integers(m, 16), integers(n, 16)
    thin[:-64] = 0
    assert steps.in_one_pass("term", None, [matrix], [Term(0, thin, factor)], {0: matrix}, ())
    last = thin[-64:].double() @ factor.T.double()
    assert torch.equal(matrix[-64:].double(), last)
    rows, columns = (matrix.new_empty((size, 16), dtype=torch.float32) for size in (m, n))
    products = [Product(0, False, factor, rows), Product(0, True, thin, columns)]
    assert steps.in_one_pass("products", None, [matrix], (), {}, products)
    assert torch.equal(rows[-64:].double(), last @ factor.double())
    assert torch.equal(columns.double(), last.T @ thin[-64:].double())
