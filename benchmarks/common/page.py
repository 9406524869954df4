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
_MODELS = ("transformers", "peft", *_LIGER)
PARTS = {
    "models": Part(
        "models.section", "A whole model", "training and inference, patched over stock", _MODELS
    ),
    "host": Part(
        "models.host",
        "Bound by the host",
        "small MLPs, LoRA, experts and BERT, patched over stock",
        ("transformers", "peft"),
    ),
    "mlp": Part(
        "mlp.training",
        "MLP training",
        "an MLP beside QuACK, Liger and torch.compile (Hopper)",
        ("nvidia-cutlass-dsl", "quack-kernels", *_LIGER),
    ),
    "linear": Part(
        "mlp.linear",
        "Linear ops",
        "inference and decoding beside QuACK and torch.compile (Hopper)",
        ("nvidia-cutlass-dsl", "quack-kernels"),
    ),
    "experts": Part(
        "experts.section",
        "Mixture of experts",
        "fa.moe in training, decode and a model (Hopper)",
        ("nvidia-cutlass-dsl", "transformers"),
        needs_registry=True,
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
    "fp8-training": Part(
        "mlp.fp8_training",
        "FP8 training",
        "fp8=True beside torchao, over bfloat16 (Hopper)",
        ("nvidia-cutlass-dsl", "torchao", "transformers"),
        needs_registry=True,
    ),
    "elementwise": Part(
        "pointwise.section",
        "Elementwise ops",
        "kernel time, host time and accuracy, beside the peers",
        _LIGER,
        needs_registry=True,
    ),
    "compiled": Part(
        "compiled.section",
        "The compiler back end",
        'backend="fused_act" over plain torch.compile',
        ("nvidia-cutlass-dsl", "transformers", "peft"),
        needs_registry=True,
    ),
    "cpu": Part(
        "cpu.section",
        "The CPU",
        "ops over eager and torch.compile (needs no GPU)",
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


def best_forms(figures: Mapping[str, float]) -> dict[str, float]:
    """Replaces each peer's forms, named "peer, form", with the least of their figures."""
    best: dict[str, float] = {}
    for name, value in figures.items():
        peer = name.partition(",")[0]
        best[peer] = min(value, best.get(peer, value))
    return best


def over(base: str, times: Mapping[str, float], title: str = "") -> dict[str, str]:
    """A row's cells: the base's time in microseconds, and each other time over it."""
    if base not in times:
        return {}
    ratios = {name: f"{time / times[base]:.3f}" for name, time in times.items() if name != base}
    return {f"{title or base}, µs": f"{times[base]:.{int(times[base] < 100)}f}"} | ratios


def sections(page: str) -> dict[str, str]:
    """Each section's text by its title. What comes before the first is under the page's title."""
    texts = (text.strip() for text in re.split(r"^(?=## )", page, flags=re.MULTILINE))
    return {text.partition("\n")[0].lstrip("# "): text for text in texts}


def anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def write_section(directory: Path, name: str, machine: str, blocks: Sequence[str]) -> Path:
    """Replaces one part's section. A folder without the page starts from a copy of the docs'."""
    path, title = directory / PAGE, PARTS[name].title
    page = (path if path.exists() else DOCS / PAGE).read_text(encoding="utf-8")
    source = (
        f"Measured on {machine}.\n"
        f"`python -m benchmarks {name}`, by [this method](performance.md#{anchor(title)})."
    )
    texts = sections(page) | {title: "\n\n".join([f"## {title}", source, *blocks])}
    path.write_text("\n\n".join(texts.values()) + "\n", encoding="utf-8")
    return path
