"""The package as a user gets it, and the documentation's examples."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.common.page import anchor
from fused_act.backends import registry
from tests.support.environment import HAS_GPU, ON_HOPPER, ROOT


def run(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_away_from_the_checkout(source, python, tmp_path):
    if source == "git" and not shutil.which("git"):
        pytest.skip("needs git")
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in ("fused_act", "csrc_registry"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, ".", cwd=copy)
        (requirement,) = tmp_path.glob("fused_act-*.whl")
    else:
        run("git", "init", "--quiet", cwd=copy)
        run("git", "add", ".", cwd=copy)
        run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy", cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement, cwd=tmp_path)

    program = """
        import fused_act, runpy
        print(fused_act.__file__)
        runpy.run_module("fused_act", run_name="__main__")
    """
    printed = python(program, cwd=tmp_path, PYTHONPATH=site)
    assert printed.startswith(str(site))
    assert re.search(r"torch +available.*SwiGLU on \w+, training +ok.*OK$", printed, re.S)
    assert ("cpp    available" in printed) == (not HAS_GPU)
    assert "unfused" not in printed
    if ON_HOPPER:
        assert "triton available" in printed
        assert ("cute   available" in printed) == bool(importlib.util.find_spec("cutlass"))
    for name in ("py.typed", "_op_stubs.pyi", "nn/_layer_stubs.pyi"):
        assert (site / "fused_act" / name).exists()
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert not [name for name in installed.requires if "triton" in name and "extra" not in name]
    # With the same source, the installed copy finds the checkout's build.
    assert ("Native registry: active" in printed) == (registry.load().module is not None)
    assert sorted(os.listdir(site / "fused_act" / "csrc_registry")) == sorted(
        os.listdir(ROOT / "csrc_registry")
    )


def test_the_demo_passes_without_a_compiler_and_says_what_is_missing(python):
    program = """
        import runpy
        runpy.run_module("fused_act", run_name="__main__")
    """
    printed = python(program, CXX="/nonexistent", CUDA_VISIBLE_DEVICES="")
    assert re.search(r"cpp +missing: .*set CXX.*Without a kernel on cpu.*OK$", printed, re.S)


PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, python):
    assert python(EXAMPLES[page] + "\nprint('done')").endswith("done")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            assert heading in map(anchor, re.findall("^#+ (.*)", prose(target), re.M)), path
