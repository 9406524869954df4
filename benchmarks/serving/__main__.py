"""``python -m benchmarks.serving``: times FP8 output, a bias and row scales, into a page."""

import torch
from tqdm import tqdm

from benchmarks import command
from benchmarks.report import Results, preamble, shape_name, times_and_ratios
from benchmarks.serving.measure import Quantized, all_cases


def _measure() -> Results:
    results: Results = {"machine": command.machine(), "FP8": {}, "routed": {}}
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        for case in tqdm(all_cases(), "timing"):
            rows = results["FP8" if isinstance(case, Quantized) else "routed"]
            for direction, times in case.measure().items():
                rows[f"{case.label}, {shape_name(case.shape)}, {direction}"] = times
            torch.cuda.empty_cache()
    return results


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
    results = command.run(arguments, [case.precompile for case in all_cases()], _measure)
    command.write(arguments, "measurements-serving.md", _markdown(results))


if __name__ == "__main__":
    main()
