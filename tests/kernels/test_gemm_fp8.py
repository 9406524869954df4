"""The Hopper GEMM on FP8 operands, given to it as a GemmProblem."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

import fused_act as fa
from fused_act.backends import cute
from fused_act.backends.cute.gemm import tiles
from tests.kernels import gemms
from tests.kernels.fp8_gemms import (
    BLOCKS,
    IDENTITY,
    LOW_RANK,
    ROWS,
    TENSORS,
    Fp8Gemm,
    Kind,
    assert_equal_but_for_ties,
    cast_of,
    peaked,
)
from tests.kernels.gemms import BF16, FP16

META = torch.device("meta")
BLOCKS_BY_ROWS, STATIC = (BLOCKS[0], ROWS[1]), (TENSORS[0], BLOCKS[1])
DENSE = {
    "first": Kind(quantizes=True),
    "packed": Kind(peaked, layout="gate_up", quantizes=True, keeps=True),
    "interleaved": Kind(layout="interleaved", keeps=True, biased=True, dtype=FP16),
    "plain": Kind(fa.relu_sq, quantizes=True, biased=True),
    "last": Kind(IDENTITY, biased=True),
    "static": Kind(segments=(STATIC,), layout="up_gate"),
    "rows": Kind(segments=(ROWS,), layout="interleaved", biased=True),
    "tensors": Kind(segments=(TENSORS,), quantizes=True),
    "blocks-by-rows": Kind(IDENTITY, (BLOCKS_BY_ROWS, LOW_RANK)),
    "lora": Kind(segments=(BLOCKS, LOW_RANK), quantizes=True, keeps=True),
    "rows-lora": Kind(fa.relu_sq, (ROWS, LOW_RANK), quantizes=True),
    "backward": Kind(backward=True, keeps=True, biased=True),
    "fp8-backward": Kind(
        segments=(BLOCKS, LOW_RANK), layout="gate_up", backward=True, quantizes=True
    ),
    "saved": Kind(keeps=True, casts_all=True, dtype=FP16),
    "input-gradient": Kind(IDENTITY, (BLOCKS, (BLOCKS[0], TENSORS[1]), LOW_RANK)),
}
GROUPED = {
    "first": Kind(layout="gate_up", quantizes=True, rows="gathered"),
    "gpt-oss": Kind(layout="interleaved", quantizes=True, keeps=True, biased=True, rows="gathered"),
    "last": Kind(IDENTITY, biased=True, rows="sorted", scaled=True),
    "rows": Kind(segments=(ROWS,), layout="gate_up", rows="gathered"),
    "tensors": Kind(segments=(TENSORS, LOW_RANK), quantizes=True, rows="sorted"),
    "lora": Kind(segments=(BLOCKS, LOW_RANK), quantizes=True, rows="gathered"),
    "backward": Kind(backward=True, biased=True, rows="gathered", scaled=True),
    "fp8-backward": Kind(layout="gate_up", backward=True, quantizes=True, rows="gathered"),
    "input-gradient": Kind(IDENTITY, (BLOCKS, BLOCKS, LOW_RANK), rows="sorted"),
}

TRANSPOSING = {
    "backward": Kind(backward=True, keeps=True, quantizes=True, transposes=True),
    "sums": Kind(
        fa.relu_sq, backward=True, biased=True, quantizes=True, transposes=True, dtype=FP16
    ),
    "recomputed": Kind(keeps=True, quantizes=True, transposes=True),
    "experts": Kind(
        layout="gate_up",
        backward=True,
        keeps=True,
        quantizes=True,
        transposes=True,
        rows="gathered",
        scaled=True,
    ),
}


def lengths(kind, k):
    """Each segment's K. A rank fills a quarter of a step, or more than one."""
    rank = 72 if kind.op is IDENTITY else 16
    return [rank if each is LOW_RANK else k + 128 * i for i, each in enumerate(kind.segments)]


@pytest.fixture
def as_on_hopper(monkeypatch):
    gemms.pretend_hopper(monkeypatch)


def problem_of(kind, m=8192, n=4160, k=2048):
    return Fp8Gemm(kind, [m], n, lengths(kind, k), META).problem


def changed(problem, **fields):
    first, *others = problem.segments
    return replace(problem, segments=(first._replace(**fields), *others))


def b_scaled(problem, **fields):
    return changed(problem, b_scales=[s._replace(**fields) for s in problem.segments[0].b_scales])


def b_strided(problem, *strides):
    b = [each._replace(strides=strides + each.strides[2:]) for each in problem.segments[0].b]
    return changed(problem, b=b)


def a_scaled(problem, **fields):
    return changed(problem, a_scale=problem.segments[0].a_scale._replace(**fields))


def cast_changed(problem, **fields):
    return replace(problem, casts=[(i, cast._replace(**fields)) for i, cast in problem.casts])


def narrowed(operand):
    return operand._replace(dtype=BF16)


REFUSED = {
    "K": lambda p: changed(p, k=72),
    "N": lambda p: replace(p, pointwise=replace(p.pointwise, shape=(64, 72))),
    "16-bit A": lambda p: changed(p, a=narrowed(p.segments[0].a)),
    "16-bit B": lambda p: changed(p, b=[*map(narrowed, p.segments[0].b)]),
    "16-bit scales": lambda p: a_scaled(p, values=narrowed(p.segments[0].a_scale.values)),
    "no scale of A": lambda p: changed(p, a_scale=None),
    "one scale for two": lambda p: changed(p, b_scales=p.segments[0].b_scales[:1]),
    "N-major B": lambda p: b_strided(p, 1, 4160),
    "unaligned rows": lambda p: b_strided(p, 2056, 1),
    "blocks of A": lambda p: a_scaled(p, rows=128),
    "64 of K": lambda p: a_scaled(p, k=64),
    "1 × 128 of B": lambda p: b_scaled(p, rows=1),
    "64 rows of B": lambda p: b_scaled(p, rows=64),
    "a block that cuts a run": lambda p: b_scaled(p, first_row=4),
    "FP8 last": lambda p: replace(p, segments=p.segments[::-1]),
    "no FP8 operands": lambda p: replace(p, segments=p.segments[1:]),
    "later row scales": lambda p: replace(
        p, segments=p.segments[:1] + b_scaled(p, rows=1, k=None).segments
    ),
    "a cast without scales": lambda p: cast_changed(p, scale=None),
    "the transpose of a partial block": lambda p: cast_changed(p, transposed=True),
}


@pytest.mark.parametrize("rows", ["dense", "sorted"])
def test_what_the_kernel_cannot_do_is_refused(rows, as_on_hopper):
    problem = problem_of(Kind(segments=(BLOCKS, LOW_RANK), quantizes=True, rows=rows))
    assert list(cute.candidates(problem))
    assert not [name for name, spoil in REFUSED.items() if list(cute.candidates(spoil(problem)))]


def test_the_estimate_counts_fp8s_deeper_steps(as_on_hopper):
    rows, blocks, bf16 = (
        tiles.microseconds(Fp8Gemm(Kind(segments=[each]), [8192], 8192, [2048], META).problem)
        for each in (ROWS, BLOCKS, LOW_RANK)
    )
    assert bf16 / 2 < rows < blocks < bf16 / 1.4


@pytest.mark.parametrize(
    ("kind", "waits"),
    [
        (GROUPED["first"]._replace(op=fa.swiglu), 4),
        (TRANSPOSING["backward"]._replace(op=fa.swiglu), 4),
        (DENSE["lora"], 8),
        (DENSE["rows"], 2),
    ],
    ids=["experts", "transposing", "lora", "rows"],
)
def test_fp8_neither_spills_nor_serialises(kind, waits, as_on_hopper, monkeypatch, tmp_path):
    """With promotion it waits for each of two pieces, in a segment's loop and in its last step."""
    sass = gemms.sass_of(problem_of(kind, n=4096), monkeypatch, tmp_path)
    assert "QGMMA" in sass
    assert not re.search(r"\b(LDL|STL)\b", sass)
    assert sass.count("WARPGROUP.DEPBAR") == waits


def assert_exact(gemm):
    """Only the sums may be rounded, since their terms span more bits than float32 has."""
    problem = gemm.problem
    count = len(problem.outputs) - len(problem.unwritten) + 2 * len(problem.casts)
    found = gemm.run()
    assert_equal_but_for_ties(found[:count], lambda nudge: gemm.expected(nudge)[:count])
    for sums, exact in zip(found[count:], gemm.expected()[count:], strict=True):
        torch.testing.assert_close(sums, exact, rtol=0, atol=1e-6 * exact.abs().max().item())


# Each N puts a packed weight's second half in the middle of a block.
SIZES = (1, 64, 64), (15, 320, 16), (17, 320, 192), (300, 448, 2880), (5743, 2112, 576)
GROUPED_SIZES = ([3], 64, 16), ([0, 1, 44, 0, 129], 320, 192), ([700, 0, 65, 2000, 1], 2112, 1168)


@pytest.mark.hopper
@pytest.mark.awkward
@pytest.mark.parametrize("kind", DENSE.values(), ids=DENSE)
def test_every_element_with_every_tile(kind, cute_runs, monkeypatch, device):
    offered = tiles.offered(Fp8Gemm(kind, [1], 64, lengths(kind, 64), device).problem)
    for tile, (m, n, k) in itertools.product(offered, SIZES):
        monkeypatch.setattr(tiles, "choose", lambda problem, tile=tile: tile)
        assert_exact(Fp8Gemm(kind, [m], n, lengths(kind, k), device))


@pytest.mark.hopper
@pytest.mark.awkward
@pytest.mark.parametrize("kind", GROUPED.values(), ids=GROUPED)
def test_every_element_of_each_expert(kind, cute_runs, device):
    for sizes, n, k in GROUPED_SIZES:
        assert_exact(Fp8Gemm(kind, sizes, n, lengths(kind, k), device))


@pytest.mark.hopper
@pytest.mark.awkward
@pytest.mark.parametrize("kind", TRANSPOSING.values(), ids=TRANSPOSING)
def test_every_element_of_the_transposed_casts(kind, cute_runs, monkeypatch, device):
    cases = [([m], n, k) for m, n, k in SIZES] if kind.rows == "dense" else GROUPED_SIZES
    offered = tiles.offered(Fp8Gemm(kind, [1], 128, [64], device).problem)
    for tile, (sizes, n, k) in itertools.product(offered, cases):
        monkeypatch.setattr(tiles, "choose", lambda problem, tile=tile: tile)
        assert_exact(Fp8Gemm(kind, sizes, n + -n % 128, [k], device))


@pytest.mark.hopper
@pytest.mark.awkward
@pytest.mark.parametrize("n", [8, 16, 392, 400])
def test_widths_of_few_vectors(n, cute_runs, device):
    assert_exact(
        Fp8Gemm(Kind(peaked, layout="up_gate", quantizes=not n % 16), [70], n, [272], device)
    )


def drawn(kind, m, n, k, device):
    """With values and scales that use all their bits."""
    gemm = Fp8Gemm(kind, [m], n, [k], device)
    for data, scales, *_ in gemm.factors[0]:
        data.copy_(torch.randn(data.shape, device=device))
        scales.uniform_(0.5, 1.0).div_(k**0.25)
    return gemm


@pytest.mark.hopper
@pytest.mark.parametrize("backward", [False, True])
def test_a_cast_is_that_of_the_output_in_16_bits(backward, cute_runs, device):
    """With a row of zeros, a NaN, an infinity, and rows that are tiny and huge."""
    kind = Kind(fa.gelu, backward=backward, transposes=backward, casts_all=True)
    gemm = drawn(kind, 1000, 1040 - 16 * backward, 512, device)
    a, a_scales, *_ = gemm.factors[0][0]
    a[0], a[1, 0], a_scales[2, 1], a_scales[3], a_scales[4, 0] = 0, torch.nan, torch.inf, 1e-7, 1e3
    output, *casts = gemm.run()
    forms = [(output.to(BF16), 1, transposed, [1000]) for transposed in {False, backward}]
    assert_equal_but_for_ties(casts, lambda nudge: [t for f in forms for t in cast_of(*f, nudge)])
    assert not casts[0][0].any()
    assert not casts[1][1:3].isfinite().any()


@pytest.mark.hopper
@pytest.mark.parametrize("blocks", [BLOCKS, ROWS, TENSORS, BLOCKS_BY_ROWS], ids=str)
def test_scales_are_used_as_they_are(blocks, cute_runs, device):
    for mantissa in (1.01, 1.99):
        gemm = Fp8Gemm(Kind(IDENTITY, (blocks,), dtype=FP16), [200], 264, [576], device)
        for _, scales, *_ in gemm.factors[0]:
            scales.mul_(mantissa)
        (found,), (exact,) = gemm.run(), gemm.products()
        torch.testing.assert_close(found, exact, rtol=2**-11 + 1e-6, atol=1e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("blocks", [BLOCKS, ROWS], ids=str)
def test_a_long_sum_of_positive_products_loses_no_more(blocks, cute_runs, device):
    for k in (128, 4112, 65536):
        gemm = drawn(Kind(IDENTITY, (blocks,), dtype=FP16), 128, 256, k, device)
        for data, *_ in gemm.factors[0]:
            data.copy_(data.float().abs())
        assert (gemm.run()[0] / gemm.products()[0] - 1).mean().abs() < 1e-3
