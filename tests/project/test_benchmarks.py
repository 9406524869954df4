"""What the benchmarks do without a GPU: their command line, tables, page and tiny models."""

import functools
import re
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pytest
import torch

from benchmarks.__main__ import parse
from benchmarks.common import page

pytest.importorskip("transformers")
pytest.importorskip("peft")

from benchmarks.compiled import cases as compiled_cases
from benchmarks.experts import rows as experts_rows
from benchmarks.experts import tables as experts_tables
from benchmarks.experts.inputs import Shape
from benchmarks.mlp import fp8, lora_rows
from benchmarks.models import experts_lora, long
from benchmarks.models import steps as model_steps
from benchmarks.models.cases import CASES, HOST_BOUND, WORKLOADS, Case
from benchmarks.models.contenders import contenders
from benchmarks.models.steps import Scale, token_counts


def read(directory: Path) -> str:
    return (directory / page.PAGE).read_text(encoding="utf-8")


def sections(directory: Path) -> dict[str, str]:
    return {text.partition("\n")[0]: text for text in read(directory).split("\n## ")}


@pytest.mark.parametrize("name", page.PARTS)
def test_a_part_rewrites_only_its_own_section(name: str, tmp_path: Path) -> None:
    before, title = sections(page.DOCS), page.PARTS[name].title
    page.write_section(tmp_path, name, "a card, torch 0", ["### A table", "new figures"])
    after = sections(tmp_path)
    assert list(after) == list(before | {title: ""})
    assert [key for key in after if after[key].strip() != before.get(key, "").strip()] == [title]
    assert "Measured on a card, torch 0." in after[title]
    assert after[title].endswith("\n\n### A table\n\nnew figures\n")
    if title in before:  # Once its figures are published, they link to their method.
        assert f"\n## {title}\n" in (page.DOCS / "performance.md").read_text(encoding="utf-8")


def test_an_output_folder_collects_the_latest_run_of_each_part(tmp_path: Path) -> None:
    for name, text in (("mlp", "<first>"), ("models", "<second>"), ("mlp", "<third>")):
        page.write_section(tmp_path, name, "a card", [text])
    assert re.findall(r"<\w+>", read(tmp_path)) == ["<third>", "<second>"]


def test_a_table_leaves_missing_cells_blank() -> None:
    rows = page.with_ratios({"a": {"ours": 1.0, "peer": 4.0}, "b": {"ours": 2.0}})
    assert page.table("µs", rows).splitlines() == [
        "| µs | ours | peer | over peer |",
        "| --- | --: | --: | --: |",
        "| a | 1.0 | 4.0 | 0.250 |",
        "| b | 2.0 |  |  |",
    ]


def test_no_part_means_all_and_help_lists_them(capsys: pytest.CaptureFixture[str]) -> None:
    assert parse([]).parts == list(page.PARTS)
    with pytest.raises(SystemExit):
        parse(["--help"])
    listing = capsys.readouterr().out.partition("parts:\n")[2]
    assert [line.split()[0] for line in listing.splitlines()] == list(page.PARTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("swiglu", "no such part: swiglu"),
        ("mlp --turns 0", "must be positive"),
        ("mlp --only BERT", "needs --output"),
    ],
)
def test_bad_arguments(arguments: str, message: str, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        parse(arguments.split())
    assert message in capsys.readouterr().err


def test_every_part_imports_without_the_tests_or_the_peers() -> None:
    """This takes a new process, because the parts define ops and change torch's settings."""
    program = [
        "import sys",
        "sys.modules.update(dict.fromkeys(['tests', 'quack', 'liger_kernel', 'matplotlib']))",
        *(f"from benchmarks.{part.module} import section" for part in page.PARTS.values()),
    ]
    subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=page.DOCS.parent, check=True)


def mlps_to_fuse(case: Case) -> int:
    """A tiny model has two layers. BERT's pooler is fused too."""
    exceptions = {"one MLP": 1, "16 MLPs": 16, "Whisper": 0, "BERT": 3}
    usual = 1 if case in HOST_BOUND else 2
    return next((n for start, n in exceptions.items() if case.name.startswith(start)), usual)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_tiny_model_agrees_with_its_patched_copy(
    case: Case, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(model_steps, "token_counts", lambda choices: lambda: choices[0])
    # Inductor would take longer than all the cases together.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    names = ["stock", "patched", *(name for name in case.extra_contenders if name != "Liger")]
    steps, fused = contenders(case, names, Scale.TINY, "cpu")
    assert fused == mlps_to_fuse(case)
    results = []
    for step in steps.values():
        torch.manual_seed(0)  # for dropout
        results.append([tensor.detach().float() for tensor in step()])
    if case.name.startswith("generation"):  # a near tie may change a token, and all that follows
        results = [logits[:1] for logits in results]
    expected, *others = results
    # Some gradients, such as a key's bias's, are nothing but rounding errors.
    floor = 1e-4 * max(tensor.norm() for tensor in expected)
    assert floor > 0
    for actual in others:
        for ours, stocks in zip(actual, expected, strict=True):
            assert (ours - stocks).norm() <= 0.05 * stocks.norm() + floor


@pytest.mark.parametrize("case", compiled_cases.CASES, ids=str)
def test_a_step_to_compile_takes_a_wrapped_model_and_gives_every_gradient(case: Case) -> None:
    model, step, _ = case.build(Scale.TINY)
    results = step(lambda *inputs, **options: model(*inputs, **options))
    assert all(tensor.isfinite().all() for tensor in results)
    assert len(results) > model.training * sum(p.requires_grad for p in model.parameters())


def test_the_compilers_tables_are_full_beside_a_row_that_fails() -> None:
    """A thread stands in for its processes, and the pass alone for Inductor."""
    program = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from benchmarks.compiled import section as part
        from benchmarks.models.steps import Scale
        from fused_act.compiler.fusion_pass import fuse
        from fused_act.internals.dynamo import GRAPHS

        thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[1])
        part.Worker._launch = lambda self: setattr(self, "_pool", thread)
        part.Worker.close = lambda self: None
        part.Worker.recover = lambda self: torch.compiler.reset()
        part.compiled_timing._free = lambda: None
        part.BACKENDS.update(stock="eager", fused=lambda g, _: GRAPHS.attempt(fuse, g) or g)
        cases = part.select(part.CASES, ["relu²", "with a norm"])
        cases.append(type(cases[0])("broken", lambda scale: 1 / 0, turns=1))
        rows = part.measure([part.Job(case, Scale.TINY, "cpu") for case in cases], at_once=1)
        print(*part.tables(rows), sep="\\n")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    lines = subprocess.check_output(command, cwd=page.DOCS.parent, encoding="utf-8").splitlines()
    block, normed, broken = (line.strip("| ").split(" | ") for line in lines[3:6])
    assert [row[-2:] for row in (block, normed)] == [["1", "0"], ["1", "1"]]
    name, *compile_times = lines[9].strip("| ").split(" | ")
    assert name == block[0]
    assert len([cell for cell in block[1:5] + compile_times if float(cell) >= 0]) == 8
    assert broken == ["broken", "failed"]
    assert lines[-1] == "**broken failed:** compiling: ZeroDivisionError: division by zero"


def test_a_token_count_is_drawn_once() -> None:
    choices = range(3, 9)
    assert sorted(token_counts(choices)() for _ in choices) == list(choices)
    assert [token_counts((5,))() for _ in range(2)] == [5, 5]


@pytest.mark.parametrize("cases", [WORKLOADS, HOST_BOUND], ids=["models", "MLPs"])
def test_a_process_has_enough_new_token_counts(
    cases: Sequence[Case], monkeypatch: pytest.MonkeyPatch
) -> None:
    draws: Counter[Sequence[int]] = Counter()
    for case in (case for case in cases if case.new_token_counts or case in HOST_BOUND):
        pools: list[Sequence[int]] = []
        monkeypatch.setattr(model_steps, "token_counts", pools.append)
        case.build(Scale.TINY)
        # Three contenders, each with two untimed steps.
        draws.update(dict.fromkeys(pools, 3 * (2 + case.turns * case.calls)))
    assert all(n <= len(pool) for pool, n in draws.items() if len(pool) > 1)
    counts = [count for pool in draws for count in pool]
    assert counts
    # MLPs with other sizes share no entry of cuBLAS's cache, so their pools may overlap.
    assert cases is HOST_BOUND or len(set(counts)) == len(counts)


def tiny_run(row: experts_rows.Row) -> experts_rows.Run:
    shape = Shape(min(row.shape.tokens, 16), 16, 8, 16, 2)
    return experts_rows.measure(row._replace(shape=shape), experts_rows.Run("cpu", turns=1))


def test_every_table_of_experts_is_full() -> None:
    blocks = experts_tables.tables({row: tiny_run(row) for row in experts_rows.ROWS})
    assert [block for block in blocks if "failed" in block or "|  |" in block] == []
    assert sum(block.startswith("| ") for block in blocks) == 10


@pytest.mark.parametrize("table", ["training", "decode"])
def test_a_wrong_contender_is_not_timed_and_the_others_are(
    table: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    right = experts_rows.transformers_experts
    monkeypatch.setattr(
        experts_rows, "transformers_experts", lambda t, **options: lambda: 1.05 * right(t)()
    )
    row = next(row for row in experts_rows.ROWS if row.table == table)
    run = tiny_run(row)
    assert run.figures
    for figures in run.figures.values():
        assert "fused_act" in figures
        assert not set(figures) & set(run.failures)
    assert "failed:** ValueError: wrong value" in experts_tables.tables({row: run})[-1]


def test_a_peer_has_the_better_of_its_forms() -> None:
    times = {"limit": 100, "fused_act": 120, "SonicMoE, packed": 160, "SonicMoE, interleaved": 150}
    run = experts_rows.Run("cpu", 1, figures={experts_rows.FORWARD: times})
    printed = experts_tables.tables({experts_rows.ROWS[0]: run})[-1]
    assert printed.endswith("| 100 | 1.200 | 1.500 | 0.800 |")


@pytest.mark.parametrize("row", lora_rows.ROWS, ids=str)
def test_a_row_of_lora_has_pefts_gradients(row, monkeypatch) -> None:
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    workload = lora_rows.Workload((8, 32, 64), "cpu")
    stock = lora_rows.Row("stock", patched=False, rank=row.rank, dropout=row.dropout)
    # Triton's kernels need a GPU.
    rows = (row._replace(backend=None), stock)
    actual, expected = (workload.step(each, workload.model(each)) for each in rows)
    assert [grad.dtype for grad in actual] == [torch.bfloat16, *[torch.float32] * 6]
    for ours, stocks in zip(actual, expected, strict=True):
        assert (ours - stocks).norm() < 0.05 * stocks.norm()


def test_loras_table_is_full() -> None:
    """This takes a new process, because the timers change torch's settings."""
    program = """
        from benchmarks.mlp import lora as part
        part.gpu_times = lambda steps, turns: {k: float(len(f())) for k, f in steps[0].items()}
        rows, shape = [part.ROWS[0], part.ROWS[2]], part.Shape(512, 32, 1024)
        print(part.tabulate({shape: part.measure(rows, shape, 1, "cpu")}))
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    printed = subprocess.check_output(command, cwd=page.DOCS.parent, text=True)
    bare, stock, patched = (line.strip("| ").split(" | ") for line in printed.splitlines()[2:])
    assert bare == ["cuBLAS alone, µs", "4"]
    assert stock[1] == patched[1] == "1.750"  # seven gradients over four GEMMs
    assert 2 <= float(patched[2]) < 4 <= float(stock[2])


def errors_in(table: str) -> list[float | None]:
    """Each row's, once it is known to have a time."""
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert all(float(row[1]) > 0 for row in rows)
    return [float(row[4]) if row[4:] else None for row in rows]


@pytest.mark.parametrize("case", long.CONTENDERS, ids=str)
def test_a_long_sequences_contenders_agree(case: Case, monkeypatch: pytest.MonkeyPatch) -> None:
    names = [name for name in long.CONTENDERS[case] if "Liger" not in name]  # which needs a GPU
    monkeypatch.setitem(long.CONTENDERS, case, names)
    errors = errors_in(long.measure(case, Scale.TINY, "cpu"))
    assert errors == [None, *[pytest.approx(0, abs=0.03)] * (len(names) - 1)]


@pytest.mark.parametrize("row", {row.kind: row for row in fp8.ROWS}.values(), ids=str)
def test_fp8_weights_are_timed_beside_their_own_values(row: fp8.Row) -> None:
    steps = fp8.steps_of(row._replace(shape=(4, 32, 16, 8)[: len(row.shape)]), "cpu")
    assert fp8.errors_of(steps) == {"fused_act": pytest.approx(0, abs=0.01)}


@pytest.mark.parametrize("row", experts_lora.ROWS[::2], ids=str)
def test_lora_on_experts_has_pefts_gradients(row: experts_lora.Row) -> None:
    errors = errors_in(experts_lora.measure(row, 1, Scale.TINY, "cpu"))
    assert errors == [None, None, pytest.approx(0, abs=0.03)]


def test_the_cpus_tables_are_full() -> None:
    """This takes a new process, because the timers change torch's settings."""
    program = """
        import dataclasses, functools, torch, transformers
        from benchmarks.cpu import rows
        from benchmarks.cpu import tables as cpu_tables

        def tiny_bert(checkpoint, dtype):
            sizes = dict(hidden_size=12, intermediate_size=16, num_hidden_layers=1, vocab_size=8)
            model = transformers.BertModel(transformers.BertConfig(**sizes))
            return model.to(dtype), torch.arange(8).view(2, 4)

        def made_up_times(steps, seconds):
            results = [t for step in steps.values() for t in step() if t is not None]
            assert all(t.isfinite().all() for t in results)
            slow = {"eager": 4.0, "torch.compile": 2.0, "stock": 2.0, "stock again": 2.0}
            return {name: slow.get(name, 1.0) for name in steps}

        def tiny(row):
            if isinstance(row, rows.ModelRow):
                return row
            workload = dataclasses.replace(row.workload, shape=(2, 32))
            return dataclasses.replace(row, workload=workload)

        torch.compile = functools.partial(torch.compile, backend="eager")
        rows.Checkpoint.load, rows.cpu_times = tiny_bert, made_up_times
        rows.DTYPES.pop("bf16")
        chosen = [rows.GATED[0], *rows.FORMS[2:], *rows.ONE_INPUT[1:3], rows.CALLS[0]]
        chosen += [rows.EXTREMES[0], *rows.MODELS[2:]]
        results = {row: rows.measure(tiny(row)) for row in chosen}
        print(*cpu_tables.tables(results, results, {})[1:], sep="\\n")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    lines = subprocess.check_output(command, cwd=page.DOCS.parent, text=True).splitlines()
    cells = [line.strip("| ").split(" | ") for line in lines if "---" not in line]
    rows = [row for row in cells if row[1:] != ["float32, 1 thread", "float32, 2 threads"]]
    assert len(cells) - len(rows) == 6
    assert [row[2] for row in rows] == [
        *["0.25 / 0.25"] * 3,
        "0.50 / 0.50",
        *["0.25 / 0.25"] * 5,
        "1.00 / 1.00 / 1.00",
        *["0.50 / 1.00"] * 2,
    ]
