"""Times two ways to do the same thing, which take turns since a machine's speed drifts."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from tqdm import tqdm

# Makes the next calls those of stock (False) or of the other side (True), and returns one call.
Sides = Callable[[bool], Callable[[], object]]

# Stock runs twice in a turn. A GPU under its power cap is faster after a slow step, so each of the
# three follows each other one.
_ORDERS = ((0, 1, 2), (1, 2, 0), (2, 0, 1), (0, 2, 1), (2, 1, 0), (1, 0, 2))
_FEWEST_TURNS, _SMALL_NOISE = 3, 0.005
# In seconds. One short step alone would mostly time the host's waking up.
_SHORTEST_TIMING = 0.02
# Two standard errors of a median, in median absolute deviations of one sample.
_CONFIDENCE = 2 * 1.253 * 1.483


class Pace(NamedTuple):
    """The turns end at either limit, or once the noise is small."""

    seconds: float = 6.0
    turns: float = math.inf
    calls: int = 0  # in a timing. 0 stands for as many as a short step needs.


class Timing(NamedTuple):
    stock: float  # seconds for a call
    ratio: float  # the other side over stock
    noise: float
    turns: int


def take_turns(sides: Sides, devices: Collection[torch.device], pace: Pace) -> Timing:
    """Both sides must have run before, so that nothing is left to compile."""
    calls = pace.calls or math.ceil(_SHORTEST_TIMING / _seconds(sides(False), 1, devices))
    turns, start = list[list[float]](), time.perf_counter()
    layout = "{desc} {bar} {elapsed}{postfix}"
    with tqdm(desc="Timing", total=1.0, bar_format=layout, leave=False, disable=None) as bar:
        for order in itertools.cycle(_ORDERS):
            times = {i: _seconds(sides(i == 2), calls, devices) for i in order}
            turns.append([times[i] for i in range(3)])
            timing, count = summary(turns), len(turns)
            spent = max((time.perf_counter() - start) / pace.seconds, count / pace.turns)
            bar.set_postfix_str(f"{timing.ratio:.3f} ± {timing.noise:.3f}", refresh=False)
            bar.update(min(spent, 1.0) - bar.n)
            is_settled = count >= len(_ORDERS) and timing.noise <= _SMALL_NOISE
            if is_settled or (spent >= 1 and count >= _FEWEST_TURNS):
                break
    return timing


def summary(turns: list[list[float]]) -> Timing:
    """Each turn has the times of stock, of stock again and of the other side."""
    own = [again / stock - 1 for stock, again, _ in turns]
    # The median alone may be near zero by chance, which would end the turns too soon.
    spread = _CONFIDENCE * statistics.median(map(abs, own)) / math.sqrt(len(turns))
    return Timing(
        statistics.median(each for turn in turns for each in turn[:2]),
        statistics.median(2 * other / (stock + again) for stock, again, other in turns),
        max(abs(statistics.median(own)), spread),
        len(turns),
    )


def _seconds(call: Callable[[], object], calls: int, devices: Collection[torch.device]) -> float:
    _wait_for(devices)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    _wait_for(devices)
    return (time.perf_counter() - start) / calls


def _wait_for(devices: Collection[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
