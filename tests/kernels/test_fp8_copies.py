"""Triton's kernel that casts a matrix to FP8 in both layouts, bit for bit."""

import itertools

import pytest
import torch

from fused_act.backends.fp8_weights import Fp8CopyProblem
from fused_act.backends.operands import Operand
from fused_act.backends.problems import Cast, PointwiseProblem, Scale
from fused_act.backends.program import runner_of
from tests.kernels.fp8_gemms import assert_equal_but_for_ties, cast_of

pytestmark = [pytest.mark.usefixtures("triton_runs"), pytest.mark.awkward]
ROWS, COLUMNS, BLOCKS, TRANSPOSED_BLOCKS = itertools.product((1, 128), (False, True))


def assert_casts(source, forms, expected, routing=()):
    from fused_act.backends.triton import fp8_copies

    tensors = {}

    def named(tensor):
        tensors[name := str(len(tensors))] = tensor
        return Operand.like(name, tensor)

    found = [
        [torch.full_like(t, torch.nan, memory_format=torch.contiguous_format) for t in each]
        for each in expected(1)
    ]
    targets = [
        Cast(named(data), Scale(named(scales), rows, 128), transposed)
        for (data, scales), (rows, transposed) in zip(found, forms)
    ]
    pointwise = PointwiseProblem(None, (), None, "accurate", (), source.dtype, source.device)
    problem = Fp8CopyProblem(pointwise, named(source), targets, None, [*map(named, routing)])
    runner_of(fp8_copies.prepare(problem), [*tensors], source.device)([*tensors.values()])
    assert_equal_but_for_ties(
        [*itertools.chain(*found)], lambda nudge: [*itertools.chain(*expected(nudge))]
    )


def drawn(*shape, device):
    sizes = torch.exp2(torch.randint(-12, 4, (*shape[:-1], 1)).float())
    return (torch.randn(shape) * sizes).to(device, torch.bfloat16)


@pytest.mark.parametrize("forms", [[ROWS, COLUMNS], [ROWS, TRANSPOSED_BLOCKS]], ids=str)
@pytest.mark.parametrize("tokens", [1, 130])
def test_tokens_are_padded_with_zeros(tokens, forms, device):
    whole = torch.full((tokens + 1, 160), torch.nan, device=device, dtype=torch.bfloat16)
    source = whole[:-1, :144].copy_(drawn(tokens, 144, device=device))
    source[-1, 130] = torch.inf
    assert_casts(source, forms, lambda nudge: [cast_of(source, *f, [tokens], nudge) for f in forms])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_stack_of_weights(is_transposed, device):
    source = drawn(2, 144, 48, device=device)
    source = source.mT.contiguous().mT if is_transposed else source

    def expected(nudge):
        stacks = ([cast_of(w, 128, False, [], nudge) for w in each] for each in (source, source.mT))
        return [[*map(torch.stack, zip(*each))] for each in stacks]

    assert_casts(source, [BLOCKS, TRANSPOSED_BLOCKS], expected)


def test_each_experts_gathered_rows_have_their_own_tiles(device):
    sizes, tokens = [0, 1, 129, 44], torch.randint(50, (174,), device=device).int()
    table = [[1, 0, 0, 1], [2, 1, 1, 129], [2, 1, 1, 129], [3, 3, 130, 44], [9, 9, 9999, 9]]
    routing = [torch.tensor(each, device=device).int() for each in (table, [0, 0, 1, 3, 4])]
    source = drawn(50, 144, device=device)
    rows, routing = source[tokens], [*routing, tokens]
    assert_casts(source, [COLUMNS], lambda nudge: [cast_of(rows, *COLUMNS, sizes, nudge)], routing)
