"""Writes the README's figures and its plot from measurements.md. It measures nothing."""

import json
import re
from typing import NamedTuple

from benchmarks.common.page import DOCS, PAGE, anchor, sections, table

README, PLOT = DOCS.parent / "README.md", DOCS / "peers.svg"
_DRIFT = 0.03  # of a ratio from run to run, on a card at its power cap

Table = dict[str, dict[str, str]]


class Headline(NamedTuple):
    """Time and peak memory over stock, and where they stand."""

    title: str
    time: float
    memory: float
    noise: float = 0.0

    @property
    def is_a_doubtful_gain(self) -> bool:
        return 0 <= 1 - self.time <= max(self.noise, _DRIFT)


def tables(title: str) -> dict[str, Table]:
    """A section's tables by their corners. Those with one corner are joined."""
    text, found = sections((DOCS / PAGE).read_text(encoding="utf-8"))[title], {}
    for lines in re.findall(r"(?:^\|.*\n?)+", text, re.MULTILINE):
        head, _, *rows = ([c.strip() for c in row[1:-1].split("|")] for row in lines.splitlines())
        cells = {row[0]: {c: v for c, v in zip(head[1:], row[1:]) if v} for row in rows}
        found[head[0]] = found.get(head[0], {}) | cells
    return found


def _rows(title: str) -> Table:
    return {label: row for each in tables(title).values() for label, row in each.items()}


def _of_row(title: str, label: str, time: str = "patched") -> Headline:
    row = _rows(title)[label]
    # fa.compare's noise is a bound, and "stock again" is one sample.
    noise = float(row.get("noise", 2 * abs(float(row.get("stock again", 1)) - 1)))
    return Headline(title, float(row[time]), float(row["peak memory"]), noise)


def _of_pair(title: str, corner: str, ours: str, stock: str) -> Headline:
    rows = tables(title)[corner]
    return Headline(
        title, *(float(rows[ours][c]) / float(rows[stock][c]) for c in ("ms", "peak, MiB"))
    )


def headlines() -> dict[str, Headline]:
    """The chosen workloads, and always the whole model that fares worst."""
    models = "A whole model"
    chosen = {
        "One expert block of Qwen3-30B-A3B, LoRA on 16384 tokens": _of_pair(
            "LoRA on experts", "Qwen3-30B-A3B, 16384 tokens", "PEFT, patched", "PEFT, stock"
        ),
        "Qwen3-30B-A3B, training": _of_row("Mixture of experts", "two layers of Qwen3-30B-A3B"),
        "Llama, training with `fp8=True`": _of_row(
            "FP8 training", "Llama, training with fp8=True", "time"
        ),
        "Llama, LoRA": _of_row(models, "Llama, LoRA under autocast"),
        "Llama, training": _of_row(models, "Llama, bf16"),
        "Llama, training, `torch.compile` on both sides": _of_row(
            "The compiler back end", "Llama, training", "time"
        ),
        "Llama, checkpointing on 4 × 16384 tokens, `recompute=True`": _of_pair(
            "Long sequences", "Llama, 4 × 16384 tokens", "with recompute", "stock"
        ),
        "BERT-base, training": _of_row(models, "BERT-base, training"),
    }
    rows = {
        name: row for name, row in _rows(models).items() if {"patched", "peak memory"} <= {*row}
    }
    worst = max(rows, key=lambda name: float(rows[name]["patched"]))
    if _of_row(models, worst) not in chosen.values():
        chosen[f"The worst model: {worst}"] = _of_row(models, worst)
    return dict(sorted(chosen.items(), key=lambda item: item[1].time))


def _card(titles: set[str]) -> str:
    page = sections((DOCS / PAGE).read_text(encoding="utf-8"))
    return " or ".join(sorted({re.findall("Measured on ([^,]+)", page[t])[0] for t in titles}))


def _gain(name: str, headline: Headline) -> str:
    time = (
        "about the same time" if headline.is_a_doubtful_gain else f"{headline.time:.2f} of the time"
    )
    return f"{time} and {headline.memory:.2f} of the peak memory for {name}"


def blocks() -> dict[str, str]:
    """The README's generated text, by the name of its marker."""
    chosen = headlines()
    card = _card({headline.title for headline in chosen.values()})
    rows = {
        f"[{name}](docs/{PAGE}#{anchor(headline.title)})": {
            "time": "within noise" if headline.is_a_doubtful_gain else f"{headline.time:.2f}",
            "peak memory": f"{headline.memory:.2f}",
        }
        for name, headline in chosen.items()
    }
    return {
        "gain": f"On an {card}, a training step of a few layers takes:\n\n"
        f"- {_gain('a mixture of experts', chosen['Qwen3-30B-A3B, training'])},\n"
        f"- {_gain('a Llama with LoRA', chosen['Llama, LoRA'])},\n"
        f"- {_gain('a dense Llama', chosen['Llama, training'])},\n"
        f"- {_gain('the same in FP8', chosen['Llama, training with `fp8=True`'])}.",
        "headlines": table(f"over the stock model, on an {card}", rows),
    }


def readme() -> str:
    text = README.read_text(encoding="utf-8")
    for name, block in blocks().items():
        start, end = f"<!-- benchmarks.headlines: {name} -->\n", "\n<!-- end -->"
        before, after = text.split(start)
        text = before + start + block + after[after.index(end) :]
    return text


def bars() -> dict[str, dict[str, dict[str, float]]]:
    """Each panel's time over its bare GEMMs, by contender and then by workload."""

    def panel(rows: Table, *names: str) -> dict[str, dict[str, float]]:
        return {
            name: {
                label.split(":")[0]: float(row[name]) for label, row in rows.items() if name in row
            }
            for name in names
        }

    lora = _rows("LoRA")
    shapes = [column for column in lora["fa.patch"] if column != "saved"]
    by_shape = {f"hidden {s.split(', ')[1]}": {n: lora[n][s] for n in lora} for s in shapes}
    experts = next(iter(tables("Mixture of experts").values()))
    mlps = _rows("MLP training")
    return {
        "An MLP": panel(mlps, "fused_act", "eager", "torch.compile", "Liger", "QuACK + cuBLAS"),
        "An MLP with LoRA": panel(by_shape, "fa.patch", "eager PEFT", "PEFT under torch.compile"),
        "Experts": panel(experts, "fused_act", "transformers", "SonicMoE"),
    }


def _plot() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure, panels = Figure(figsize=(12, 4.5), layout="constrained"), bars()
    for axes, (title, panel) in zip(figure.subplots(1, len(panels)), panels.items()):
        labels = list(next(iter(panel.values())))
        times = {
            name: [row.get(label, float("nan")) for label in labels] for name, row in panel.items()
        }
        axes.grouped_bar(times, tick_labels=labels, orientation="horizontal")
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=title, yinverted=True)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=2, frameon=False)
    card = _card({"MLP training", "LoRA", "Mixture of experts"})
    figure.suptitle(
        f"Training time over that of the bare GEMMs; shorter is better ({card}, bfloat16)"
    )
    # The description lets a test without matplotlib tell whether the plot is current.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PLOT, metadata={"Date": None, "Description": json.dumps(panels)})


def main() -> None:
    README.write_text(readme(), encoding="utf-8")
    _plot()
    print(f"Wrote the figures of {README.name}, and {PLOT.name}")


if __name__ == "__main__":
    main()
