"""When the turns end, and what is made of their times. The clock is a made-up one."""

import io
import itertools
import random
import sys
from types import SimpleNamespace

import pytest

from fused_act.measuring import turns
from fused_act.measuring.turns import Pace


@pytest.fixture
def timed(monkeypatch):
    """Takes a function from the side and the clock's reading to a call's seconds."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(turns, "time", clock)

    def run(seconds_of, **pace):
        def call(is_other):
            clock.now += seconds_of(is_other, clock.now)

        return turns.take_turns(lambda side: lambda: call(side), [], Pace(**pace)), clock.now

    return run


def test_a_quiet_machine_takes_few_turns_of_many_short_calls(timed):
    timing, seconds = timed(lambda other, now: 0.8e-4 if other else 1e-4)
    assert timing == pytest.approx((1e-4, 0.8, 0, 6), abs=1e-9)
    assert seconds == pytest.approx(6 * 2.8 * 0.02, rel=0.02)


def test_a_noisy_machine_takes_all_the_seconds_and_its_drift_cancels(timed):
    draw = random.Random(0).gauss
    timing, seconds = timed(
        lambda other, now: 0.03 * (1 + now / 3) * (1 - other / 5) * draw(1, 0.05)
    )
    assert 6 <= seconds < 6.5
    assert 0.01 < timing.noise < 0.05
    assert abs(timing.ratio - 0.8) < timing.noise


def test_a_slow_step_still_takes_three_turns(timed):
    assert timed(lambda other, now: 60)[0].turns == 3


def test_errors_that_cancel_by_chance_are_still_noise(timed):
    times = itertools.cycle([1.0, 1.2, 1.1, 0.9, 1.3])
    assert timed(lambda other, now: next(times), seconds=1e3, turns=9, calls=1)[0].turns == 9
    assert turns.summary([[1, 0.9, 1], [1, 1, 1], [1, 1.1, 1]]).noise > 0.1


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(is_terminal, timed, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    timed(lambda other, now: 1)
    assert ("Timing" in stream.getvalue()) == is_terminal
