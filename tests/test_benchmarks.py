"""What the benchmarks do without a GPU: their command line, their tables and their page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import page
from benchmarks.__main__ import parse


def read(directory: Path) -> str:
    return (directory / page.PAGE).read_text(encoding="utf-8")


def sections(directory: Path) -> dict[str, str]:
    return {text.partition("\n")[0]: text for text in read(directory).split("\n## ")}


@pytest.mark.parametrize("name", page.PARTS)
def test_a_part_rewrites_only_its_own_section(name: str, tmp_path: Path) -> None:
    before, title = sections(page.DOCS), page.PARTS[name].title
    page.write_section(tmp_path, name, "a card, torch 0", ["### A table", "new figures"])
    after = sections(tmp_path)
    assert list(after) == list(before)
    assert [key for key in after if after[key] != before[key]] == [title]
    assert "Measured on a card, torch 0." in after[title]
    assert after[title].endswith("\n\n### A table\n\nnew figures\n")
    assert f"\n## {title}\n" in (page.DOCS / "performance.md").read_text(encoding="utf-8")


def test_an_output_folder_collects_the_latest_run_of_each_part(tmp_path: Path) -> None:
    for name, text in (("mlp", "<first>"), ("model", "<second>"), ("mlp", "<third>")):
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
    pytest.importorskip("transformers")
    program = [
        "import sys",
        "sys.modules.update(dict.fromkeys(['tests', 'quack', 'liger_kernel', 'matplotlib']))",
        *(f"from benchmarks.bench_{name} import section" for name in page.PARTS),
    ]
    subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=page.DOCS.parent, check=True)
