"""What the benchmarks do without a GPU: their command line, tables, page and tiny models."""

import functools
import json
import re
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import headlines
from benchmarks.__main__ import parse
from benchmarks.common import page

pytest.importorskip("transformers")
pytest.importorskip("peft")

from benchmarks.compiled import cases as compiled_cases
from benchmarks.experts import rows as experts_rows
from benchmarks.experts import tables as experts_tables
from benchmarks.experts.inputs import Shape
from benchmarks.mlp import fp8, fp8_training, lora_rows
from benchmarks.models import experts_lora, long
from benchmarks.models import steps as model_steps
from benchmarks.models import tables as model_tables
from benchmarks.models import timing as model_timing
from benchmarks.models.cases import CASES, HOST_BOUND, WORKLOADS, Case
from benchmarks.models.steps import Scale, token_counts
from fused_act.measuring import comparing
from fused_act.measuring.turns import Timing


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
    for name, text in (("models", "<first>"), ("mlp", "<second>"), ("models", "<third>")):
        page.write_section(tmp_path, name, "a card", [text])
    assert re.findall(r"<\w+>", read(tmp_path)) == ["<third>", "<second>"]


def test_the_page_has_no_section_without_a_part() -> None:
    assert set(page.sections(read(page.DOCS))) <= {"Measurements"} | {
        part.title for part in page.PARTS.values()
    }


def test_the_readmes_figures_and_plot_are_those_of_the_page() -> None:
    remedy = "Run `python -m benchmarks.headlines`."
    assert headlines.README.read_text(encoding="utf-8") == headlines.readme(), remedy
    plotted = ElementTree.parse(headlines.PLOT).findtext(".//{*}description", "")
    assert json.loads(plotted) == headlines.bars(), remedy


def test_the_readme_has_no_other_ratio() -> None:
    text = re.sub(r"<!-- benchmarks.*?<!-- end -->", "", headlines.readme(), flags=re.DOTALL)
    assert re.findall(r"\b[01]\.\d\d\b(?!\.\d)|\d%", text) == []


@pytest.mark.parametrize(
    ("time", "noise", "doubtful"),
    [(0.95, 0.01, False), (0.91, 0.1, True), (0.99, 0.0, True), (1.02, 0.05, False)],
)
def test_a_gain_within_its_noise_is_no_headline(time: float, noise: float, doubtful: bool) -> None:
    assert headlines.Headline("", time, 1.0, noise).is_a_doubtful_gain == doubtful


def test_a_table_leaves_missing_cells_blank() -> None:
    rows = {"a": {"ours": 1.0, "peer": 4.0}, "b": {"ours": 2.0}}
    assert page.table("µs", rows).splitlines() == [
        "| µs | ours | peer |",
        "| --- | --: | --: |",
        "| a | 1.0 | 4.0 |",
        "| b | 2.0 |  |",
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
def test_a_tiny_model_agrees_with_its_patched_form(
    case: Case, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(model_steps, "token_counts", lambda choices: lambda: choices[0])
    # Inductor would take longer than all the cases together.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(model_timing.gc, "collect", lambda *_: None)
    monkeypatch.setattr(comparing, "take_turns", lambda *_: Timing(0.002, 0.9, 0.01, 6))
    names = ["patched", *(name for name in case.extra_contenders if name != "Liger")]
    model_timing.prepare(case, names, Scale.TINY, "cpu")
    result = model_timing.measure(case, names)
    assert [each.mismatch.error < 0.06 for each in result.figures.values()] == [True] * len(names)
    cells = model_tables.cells(model_tables.Results(result, result))
    assert (cells["stock, ms"], cells["patched"], cells["noise"]) == ("2.000", "0.900", "0.010")
    assert cells["MLPs fused"] == str(mlps_to_fuse(case))


@pytest.mark.parametrize("case", compiled_cases.CASES, ids=str)
def test_a_step_to_compile_takes_a_wrapped_model_and_gives_every_gradient(case: Case) -> None:
    model, step, *_ = case.build(Scale.TINY)
    results = step(lambda *inputs, **options: model(*inputs, **options))
    assert all(tensor.isfinite().all() for tensor in results)
    assert len(results) > model.training * sum(p.requires_grad for p in model.parameters())


def test_the_compilers_table_is_full_beside_a_row_that_fails() -> None:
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
        part.compiled_timing._free = lambda: None
        fused = lambda graph, _: GRAPHS.attempt(fuse, graph) or graph
        part.compiled_timing.BACKENDS.update(stock="eager", fused=fused)
        cases = part.select(part.CASES, ["relu²"])
        cases.append(type(cases[0])("broken", lambda scale: 1 / 0, turns=1))
        blocks = part.measure([part.Job(case, Scale.TINY, "cpu") for case in cases], at_once=1)
        print(*blocks, sep="\\n")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    lines = subprocess.check_output(command, cwd=page.DOCS.parent, encoding="utf-8").splitlines()
    name, *figures = lines[2].strip("| ").split(" | ")
    assert name == "relu² block"
    assert [float(figure) > 0 for figure in figures] == [True] * 3  # a CPU has no peak
    assert lines[3:] == ["**broken failed:** ZeroDivisionError: division by zero"]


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
        # Two steps warm up, and fa.compare takes six before its turns of three timings.
        draws.update(dict.fromkeys(pools, 8 + 3 * case.turns * case.calls))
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
    assert sum(block.startswith("| ") for block in blocks) == 4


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
    run = experts_rows.Run("cpu", 1, figures={experts_rows.TIME: times})
    printed = experts_tables.tables({experts_rows.ROWS[0]: run})[0]
    assert printed.endswith("| 100 | 1.200 | 1.500 |")


@pytest.mark.parametrize("row", lora_rows.ROWS, ids=str)
def test_a_row_of_lora_has_pefts_gradients(row, monkeypatch) -> None:
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    workload = lora_rows.Workload((8, 32, 64), "cpu")
    stock = lora_rows.Row("stock", patched=False, dropout=row.dropout)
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


@pytest.mark.parametrize("shape", [(64, 32, 48), (64, 32, 48, 8)], ids=["dense", "experts"])
def test_fp8_training_is_timed_with_its_recipes(shape: tuple[int, ...]) -> None:
    forwards = fp8_training.forwards_of(fp8_training.Row(shape), "cpu")
    errors = fp8_training.errors_of(fp8_training.steps_of(forwards))
    assert errors["bf16"] == errors["fp8=True"] < 0.01 < errors["saved=True"] < 0.06


@pytest.mark.parametrize("row", experts_lora.ROWS[::2], ids=str)
def test_lora_on_experts_has_pefts_gradients(row: experts_lora.Row) -> None:
    errors = errors_in(experts_lora.measure(row, 1, Scale.TINY, "cpu"))
    assert errors == [None, None, pytest.approx(0, abs=0.03)]


def test_the_cpus_table_is_full() -> None:
    """This takes a new process, because the timers change torch's settings."""
    program = """
        import functools, torch
        from benchmarks.cpu import section as part

        torch.compile = functools.partial(torch.compile, backend="eager")
        for row in part.ROWS[2], part.ROWS[5], part.ROWS[-1]:
            print(*part.measure(row._replace(shape=(min(row.shape[0], 2), 32)), 0).values())
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    printed = subprocess.check_output(command, cwd=page.DOCS.parent, text=True)
    assert [len(re.findall(r"\d+\.\d\d", line)) for line in printed.splitlines()] == [4, 4, 2]


def test_every_elementwise_workload_agrees_with_its_formula() -> None:
    """This takes a new process, because the part defines an op."""
    program = """
        import dataclasses, torch
        from benchmarks.common import workloads
        from benchmarks.pointwise import forms, section as part

        workloads.randn = forms.randn = lambda *shape: torch.randn(shape)
        for workload in part.WORKLOADS:
            workload = dataclasses.replace(workload, shape=(2, 128))
            inputs = [workload.fill(shape, i) for i, shape in enumerate(workload.input_shapes)]
            results = workload.ours()(*inputs), workload.eager()(*inputs)
            if isinstance(workload, forms.Quantized):
                results = [q.float() * scale for q, scale in results]
            assert torch.dist(*results) < 0.01 * results[1].norm(), workload
            for direction in workload.tensors_moved:
                workload.steps({"eager": workload.eager()})[direction, "eager"]()
                print(f"{workload}, {direction}")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    printed = subprocess.check_output(command, cwd=page.DOCS.parent, text=True)
    assert printed.splitlines() == list(next(iter(headlines.tables("Elementwise ops").values())))
