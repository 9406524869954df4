"""A replayed plan gives what the plan gives, without running its Python."""

import weakref

import pytest
import torch

from fused_act.ops.replay import ReplayedPlan, launch


def warmed_up(function, *shapes):
    """Also returns a list with an entry for each time that the function itself ran."""
    calls = []
    plan = ReplayedPlan(lambda tensors: calls.append(None) or function(*tensors))
    for _ in range(2):
        plan([shape and torch.randn(shape) for shape in shapes])
    return plan, calls


def _copy_by_address(tensors):
    source, _, target = (t if t is None else t.as_strided((3,), (1,)) for t in tensors)
    target.copy_(source)


def _steps(x, absent, y):
    total = x.new_zeros(4, 6)
    total[1:, :3].addmm_(x[:, 2:].T[:3], y[:, ::2], alpha=0.5)
    launch(_copy_by_address, [y[1], absent, total[0, 3:]])
    torch.mul(x[0, :3], 2.0, out=total[0, :3])
    return [torch.cat([total, total.T.contiguous().view(4, 6)])[1:], x.new_empty(2, 0)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_of_inputs_that_lie_elsewhere(mode):
    with mode():
        plan, calls = warmed_up(_steps, (2, 5), None, (2, 6))
    memory = torch.randn(40)
    tensors = [memory[4:14].view(2, 5), None, memory[8:20].view(2, 6)]
    torch.testing.assert_close(plan(tensors), _steps(*tensors), rtol=0, atol=0)
    assert len(calls) == 2


def test_inputs_that_share_memory_are_not_recorded():
    plan, x, y = ReplayedPlan(lambda pair: [pair[0] - 2 * pair[1]]), torch.randn(3), torch.randn(3)
    for pair in [x, x], [x, x], [x, y], [y, x]:
        assert torch.equal(plan(pair)[0], pair[0] - 2 * pair[1])


_OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x * x[0].item()],
        lambda x: [x * _OUTSIDE],
        lambda x: [x.view(torch.int32) + 1],
        lambda x: [*x.sort()],
    ],
    ids=["a value", "another tensor", "another dtype", "a tuple"],
)
def test_what_cannot_be_replayed_runs_as_it_is(function):
    (plan, calls), x = warmed_up(function, (3,)), torch.randn(3)
    torch.testing.assert_close(plan([x]), function(x), rtol=0, atol=0)
    assert len(calls) == 3


def test_a_temporary_is_freed_after_its_last_use():
    seen, alive = [], []

    def function(x):
        launch(lambda tensors: seen.append(weakref.ref(tensors[0].untyped_storage())), [x + 1])
        launch(lambda _: alive.append(seen[-1]() is not None), [x])
        return [x + 2]

    plan, _ = warmed_up(function, (3,))
    plan([torch.randn(3)])
    assert alive == [False] * 3
