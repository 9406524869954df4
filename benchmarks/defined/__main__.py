"""``python -m benchmarks.defined``: times activations made with fa.define, into a page."""

import functools

from tqdm import tqdm

from benchmarks import command, timing
from benchmarks.cases import measure_each
from benchmarks.defined.measure import CASES, compile_mlp, measure_mlp
from benchmarks.linear.workloads import SHAPES
from benchmarks.report import Results, preamble, times_and_ratios


def _measure() -> Results:
    with timing.capturable_stream():
        results: Results = {"machine": command.machine(), "alone": measure_each(CASES), "mlp": {}}
        for shape in tqdm(SHAPES, "MLPs"):
            for direction, times in measure_mlp(shape).items():
                results["mlp"][f"{shape}, {direction}"] = times
    return results


def _markdown(results: Results) -> str:
    sections = [
        "# Measurements of your own activations",
        preamble(results["machine"], "#your-own-activations"),
        "## Alone",
        times_and_ratios(results["alone"]),
        "## Inside fa.mlp (tokens, hidden, intermediate)",
        times_and_ratios(results["mlp"], ("capped GLU", "SwiGLU")),
    ]
    return "\n\n".join(sections) + "\n"


def main() -> None:
    arguments = command.parser("python -m benchmarks.defined", __doc__).parse_args()
    compilations = [functools.partial(compile_mlp, shape) for shape in SHAPES]
    results = command.run(arguments, compilations + [case.precompile for case in CASES], _measure)
    command.write(arguments, "measurements-defined.md", _markdown(results))


if __name__ == "__main__":
    main()
