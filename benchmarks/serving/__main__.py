"""``python -m benchmarks.serving``: times FP8 output, a bias and row scales, into a page."""

import torch
from tqdm import tqdm

from benchmarks import command
from benchmarks.report import Results, preamble, shape_name, table
from benchmarks.serving.measure import Quantized, all_cases

_COLUMNS = ("fused_act", "torch.compile", "limit")


def _measure() -> Results:
    results: Results = {"machine": command.machine(), "FP8": {}, "routed": {}}
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        for case in tqdm(all_cases(), "timing"):
            rows = results["FP8" if isinstance(case, Quantized) else "routed"]
            for direction, times in case.measure().items():
                rows[f"{case.label}, {shape_name(case.shape)}, {direction}"] = times
            torch.cuda.empty_cache()
    return results


def _table(rows: dict[str, dict[str, float]]) -> str:
    def cells(times: dict[str, float]) -> list[str]:
        ratios = [f"{times['fused_act'] / times[name]:.3f}" for name in _COLUMNS[1:]]
        return [*(f"{times[name]:.1f}" for name in _COLUMNS), *ratios]

    header = ["µs", *_COLUMNS, *(f"over {name}" for name in _COLUMNS[1:])]
    return table(header, [[label, *cells(times)] for label, times in rows.items()])


def _markdown(results: Results) -> str:
    sections = [
        "# Measurements of FP8 output, a bias and row scales",
        preamble(results["machine"], "#fp8-a-bias-and-row-scales"),
        "## act_quant",
        _table(results["FP8"]),
        "## With a bias and row scales, and both gradients",
        _table(results["routed"]),
    ]
    return "\n\n".join(sections) + "\n"


def main() -> None:
    arguments = command.parser("python -m benchmarks.serving", __doc__).parse_args()
    results = command.run(arguments, [case.precompile for case in all_cases()], _measure)
    command.write(arguments, "measurements-serving.md", _markdown(results))


if __name__ == "__main__":
    main()
