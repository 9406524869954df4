"""``python -m benchmarks.serving``: times FP8 output, a bias and row scales, into a page."""

from benchmarks import command, timing
from benchmarks.cases import measure_each
from benchmarks.report import Results, preamble, times_and_ratios
from benchmarks.serving.measure import QUANTIZED, ROUTED


def _measure() -> Results:
    with timing.capturable_stream():
        results = {"FP8": measure_each(QUANTIZED), "routed": measure_each(ROUTED)}
    return results | {"machine": command.machine()}


def _markdown(results: Results) -> str:
    sections = [
        "# Measurements of FP8 output, a bias and row scales",
        preamble(results["machine"], "#fp8-a-bias-and-row-scales"),
        "## act_quant",
        times_and_ratios(results["FP8"]),
        "## With a bias and row scales, and both gradients",
        times_and_ratios(results["routed"]),
    ]
    return "\n\n".join(sections) + "\n"


def main() -> None:
    arguments = command.parser("python -m benchmarks.serving", __doc__).parse_args()
    results = command.run(arguments, [case.precompile for case in QUANTIZED + ROUTED], _measure)
    command.write(arguments, "measurements-serving.md", _markdown(results))


if __name__ == "__main__":
    main()
