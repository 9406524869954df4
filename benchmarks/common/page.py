"""The parts of the benchmarks, and the page on which each has a section."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGE = "measurements.md"

Rows = Mapping[Any, Mapping[str, Any]]


class Part(NamedTuple):
    module: str  # whose `section` measures it
    title: str  # of its section, both in measurements.md and in performance.md
    summary: str
    packages: tuple[str, ...] = ()  # whose versions it records, besides torch's and Triton's
    needs_registry: bool = False  # before it starts; `models` builds it while it compiles
    on_gpu: bool = True


_LIGER = ("liger-kernel",)
_GEMM = ("nvidia-cutlass-dsl", "quack-kernels", *_LIGER)
_MODELS = ("transformers", "peft", *_LIGER)
PARTS = {
    "mlp": Part(
        "mlp.training", "MLP training", "forward and backward of eight models' MLPs (Hopper)", _GEMM
    ),
    "linear": Part(
        "mlp.linear", "Linear ops", "forward and decode GEMMs, kernel choice (Hopper)", _GEMM, True
    ),
    "models": Part(
        "models.section", "A whole model", "training and inference, patched over stock", _MODELS
    ),
    "host": Part(
        "models.host",
        "Bound by the host",
        "small MLPs, LoRA, experts and BERT, patched over stock",
        ("transformers", "peft"),
    ),
    "experts": Part(
        "experts.section",
        "Mixture of experts",
        "fa.moe in training, decode and a model (Hopper)",
        ("nvidia-cutlass-dsl", "transformers"),
    ),
    "lora": Part(
        "mlp.lora",
        "LoRA",
        "an MLP with PEFT's adapters, stock and patched",
        ("nvidia-cutlass-dsl", "peft"),
    ),
    "experts-lora": Part(
        "models.experts_lora",
        "LoRA on experts",
        "an expert block with PEFT's adapters, over the frozen one",
        ("nvidia-cutlass-dsl", "transformers", "peft"),
        needs_registry=True,
    ),
    "long": Part(
        "models.long",
        "Long sequences",
        "time and memory with recompute=True",
        ("nvidia-cutlass-dsl", "transformers"),
    ),
    "fp8": Part(
        "mlp.fp8",
        "FP8 weights",
        "MLPs and experts, over bfloat16 (Hopper)",
        ("nvidia-cutlass-dsl",),
    ),
    "elementwise": Part(
        "pointwise.elementwise", "Elementwise ops", "every op's kernel time, and the plot", _LIGER
    ),
    "accuracy": Part(
        "pointwise.accuracy", "Accuracy", "every op's worst error against float64", _LIGER
    ),
    "overhead": Part(
        "pointwise.overhead", "Calls and compiled regions", "host time and start-up", _LIGER, True
    ),
    "serving": Part(
        "pointwise.serving",
        "FP8, a bias and row scales",
        "act_quant, and ops with a bias and row scales",
    ),
    "defined": Part(
        "pointwise.defined", "Your own activations", "Snake, xIELU and a capped GLU from fa.define"
    ),
    "compiled": Part(
        "compiled.section",
        "The compiler back end",
        'backend="fused_act" over plain torch.compile',
        ("nvidia-cutlass-dsl", "transformers", "peft"),
    ),
    "cpu": Part(
        "cpu.section",
        "The CPU",
        "ops and patched models over eager (needs no GPU)",
        ("transformers",),
        needs_registry=True,
        on_gpu=False,
    ),
}


def shape_name(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def table(
    corner: str, rows: Rows, cell: Callable[[Any], str] = str, columns: Sequence[str] = ()
) -> str:
    """A Markdown table of `cell(rows[row][column])`, which is blank where a value is missing."""
    columns = columns or list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[corner, *columns], ["---", *["--:"] * len(columns)]]
    for label, row in rows.items():
        lines.append([str(label), *(cell(row[c]) if c in row else "" for c in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def with_ratios(rows: Rows) -> Rows:
    """Each row's times, and then its first time over each of the others."""

    def cells(times: Mapping[str, float]) -> dict[str, str]:
        first, *others = times
        ratios = {f"over {name}": f"{times[first] / times[name]:.3f}" for name in others}
        return {name: f"{time:.1f}" for name, time in times.items()} | ratios

    return {label: cells(times) for label, times in rows.items()}


def write_section(directory: Path, name: str, machine: str, blocks: Sequence[str]) -> Path:
    """Replaces one part's section. A folder without the page starts from a copy of the docs'."""
    path, title = directory / PAGE, PARTS[name].title
    page = (path if path.exists() else DOCS / PAGE).read_text(encoding="utf-8")
    head, *old = (text.strip() for text in re.split(r"^(?=## )", page, flags=re.MULTILINE))
    sections = {text.partition("\n")[0]: text for text in old}
    anchor = title.lower().replace(",", "").replace(" ", "-")
    source = (
        f"Measured on {machine}.\nThe command is `python -m benchmarks {name}`, and "
        f"[performance.md](performance.md#{anchor}) gives the method."
    )
    sections[f"## {title}"] = "\n\n".join([f"## {title}", source, *blocks])
    path.write_text("\n\n".join([head, *sections.values()]) + "\n", encoding="utf-8")
    return path
