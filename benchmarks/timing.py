"""Times kernels inside CUDA graphs, and whole calls on the host."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import Function, Workload

# Buffers rotate until a pass over them is several times any L2 cache.
_ROTATION_BYTES = 400e6
_MIN_LAUNCHES = 4
TURNS = 9

Step = Callable[[], Any]
Fill = Callable[[tuple[int, ...], int], Tensor]


def random_fill(shape: tuple[int, ...], position: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def precompile(
    workload: Workload, functions: Sequence[Function] = (), fill: Fill = random_fill
) -> None:
    """Fills the compilers' caches on disk, by default for our op and torch.compile."""
    torch.cuda.empty_cache()
    inputs = [fill(shape, position) for position, shape in enumerate(workload.input_shapes)]
    for function in functions or (workload.ours(), workload.compiled()):
        _, backward = _steps(function, inputs, random_fill(workload.shape, -1))
        backward()


def medians(timers: dict[Any, Callable[[], float]], turns: int) -> dict[Any, float]:
    """In shuffled turns, because a card under its power cap runs faster after a slow case."""
    times: dict[Any, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for _ in range(turns):
        random.shuffle(order)
        for name in order:
            times[name].append(timers[name]())
    return {name: statistics.median(values) for name, values in times.items()}


def capturable_stream() -> torch.cuda.StreamContext:
    """The default stream cannot be captured."""
    return torch.cuda.stream(torch.cuda.Stream())


def graph_timer(steps: Sequence[Step]) -> Callable[[], float]:
    """Microseconds of GPU time for one step, on a capturable stream."""
    steps[0]()
    repeats = math.ceil(_MIN_LAUNCHES / len(steps))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(repeats):
        outputs = [step() for step in steps]  # alive together, so that outputs rotate too
        del outputs
    graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def timer() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / (repeats * len(steps))

    timer.buffers = steps  # a graph does not keep its inputs alive
    return timer


def _steps(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> tuple[Step, Step]:
    """A training step's forward and backward, each of which can be repeated alone."""
    # Each has its own copies, because Liger's backward overwrites its inputs.
    first, second = ([x.clone().requires_grad_() for x in inputs] for _ in range(2))
    output = function(*second)
    return (
        lambda: function(*first),
        lambda: torch.autograd.grad(output, second, grad, retain_graph=True),
    )


def time_kernels(
    workload: Workload, contenders: dict[str, Function], fill: Fill = random_fill
) -> dict[str, dict[str, float]]:
    """Microseconds for each direction and contender, and for the bandwidth limit."""
    moved, shape = workload.tensors_moved, workload.shape
    sets = math.ceil(_ROTATION_BYTES / (2 * math.prod(shape) * moved["forward"]))
    inputs = [[fill(s, i) for i, s in enumerate(workload.input_shapes)] for _ in range(sets)]
    grads = [fill(shape, -1) for _ in range(sets)]

    additions = [functools.partial(torch.add, grad, fill(shape, 0)) for grad in grads]
    timers = {"add": graph_timer(additions)}
    for name, function in contenders.items():
        forward, backward = zip(*(_steps(function, *pair) for pair in zip(inputs, grads)))
        timers["forward", name], timers["backward", name] = map(graph_timer, (forward, backward))
    times = medians(timers, TURNS)
    return {
        direction: {name: times[direction, name] for name in contenders}
        | {"limit": times["add"] * count / 3}
        for direction, count in moved.items()
    }


def host_timer(step: Step, calls: int = 100) -> Callable[[], float]:
    def timer() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / calls

    timer()
    return timer


def time_calls(
    contenders: dict[str, Function], shape: tuple[int, int]
) -> dict[str, dict[str, float]]:
    """Microseconds of wall time for a two-input call that is too small to occupy the GPU."""
    gate, up, grad = (random_fill(shape, i) for i in range(3))

    def training_step(function: Function) -> Step:
        leaves = [x.clone().requires_grad_() for x in (gate, up)]
        return lambda: torch.autograd.grad(function(*leaves), leaves, grad)

    with torch.no_grad():
        steps = {name: functools.partial(f, gate, up) for name, f in contenders.items()}
        forward = medians({name: host_timer(step) for name, step in steps.items()}, 41)
    both = medians({name: host_timer(training_step(f)) for name, f in contenders.items()}, 15)
    return {"forward, no grad": forward, "forward + backward": both}
