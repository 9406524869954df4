"""``python -m benchmarks.overhead``: times calls, compiled regions and start-up, into a page."""

import functools

from tqdm import tqdm

from benchmarks import command
from benchmarks.overhead import measure
from benchmarks.report import Results, preamble, shape_name, table
from fused_act.backends import registry

_WAYS = {"with the registry": True, "without it": False}


def _measure() -> Results:
    return {
        "machine": command.machine("liger-kernel"),
        "calls": {way: measure.calls_in_new_process(on) for way, on in _WAYS.items()},
        "start": {way: measure.start_up(on) for way, on in _WAYS.items()},
        "small": measure.small_region(),
        "large": {w.label: measure.large_region(w) for w in tqdm(measure.HANDED_OVER, "timing")},
    }


def _beside(times: dict[str, float], baseline: str) -> list[str]:
    return [
        f"{time:.1f}" if name == baseline else f"{time:.1f} ({time / times[baseline]:.2f}×)"
        for name, time in times.items()
    ]


def _markdown(results: Results) -> str:
    calls = {
        f"{kind}, {way}": times
        for way, kinds in results["calls"].items()
        for kind, times in kinds.items()
    }
    start = [
        [way, *(f"{s:.2f}" for s in times.values())] for way, times in results["start"].items()
    ]

    def region(label: str, *directions: dict[str, float]) -> list[str]:
        pairs = [(times["fused_act"], times["plain"]) for times in directions]
        return [label, *(f"{ours:.1f} / {plain:.1f} = {ours / plain:.3f}" for ours, plain in pairs)]

    small, large = shape_name(measure.SMALL.shape), shape_name(measure.HANDED_OVER[0].shape)
    sections = [
        "# Measurements of calls, compiled regions and start-up",
        preamble(results["machine"], "#calls-and-compiled-regions"),
        f"## A SwiGLU call at {small}",
        table(
            ["µs (over eager)", *next(iter(calls.values()))],
            [[label, *_beside(times, "eager")] for label, times in calls.items()],
        ),
        "## A compiled region: with our op / in plain PyTorch",
        table(
            [f"µs a call at {small}", *results["small"]],
            [region("swiglu", *results["small"].values())],
        ),
        table(
            [f"µs of kernels at {large}", "forward", "backward"],
            [region(label, *times.values()) for label, times in results["large"].items()],
        ),
        "## A new process with warm caches",
        table(["seconds", "`import fused_act` after torch", "first call"], start),
    ]
    return "\n\n".join(sections) + "\n"


def main() -> None:
    arguments = command.parser("python -m benchmarks.overhead", __doc__).parse_args()
    regions = [functools.partial(measure.precompile, w) for w in measure.HANDED_OVER]
    results = command.run(arguments, [registry.build, *regions], _measure)
    command.write(arguments, "measurements-overhead.md", _markdown(results))


if __name__ == "__main__":
    main()
