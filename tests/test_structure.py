"""The rules of docs/architecture.md that a program can check."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# From the bottom up. A part imports only itself and those before it.
LAYERS = (
    *("internals", "formula", "backends", "ops", "integrations", "activations", "functional"),
    *("nn", "matching", "compiler", "patching", "__init__", "__main__"),
)


def modules_in(folder):
    """Maps each module's dotted name to its source."""
    paths = (path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.py"))
    return {".".join(p.with_suffix("").parts): (ROOT / p).read_text("utf-8") for p in paths}


PACKAGE = modules_in("fused_act")


def imported_by(source, known):
    """The known modules that the source imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            spellings = [(f"{node.module}.{alias.name}", node.module) for alias in node.names]
        else:
            spellings = [(alias.name,) for alias in node.names] if type(node) is ast.Import else []
        for names in spellings:
            files = (file for name in names for file in (name, f"{name}.__init__"))
            if found := next((file for file in files if file in known), None):
                yield found


def test_imports_run_downward():
    def level(module):
        return LAYERS.index(module.split(".")[1])

    upward = [
        (module, target)
        for module, source in PACKAGE.items()
        for target in imported_by(source, PACKAGE)
        if level(target) > level(module)
    ]
    assert not upward


def test_there_is_no_import_cycle():
    graph = {module: set(imported_by(source, PACKAGE)) for module, source in PACKAGE.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(PACKAGE)


def test_a_name_means_one_thing():
    files = [module.rpartition(".")[2] for module in PACKAGE if not module.endswith("__init__")]
    classes = re.findall(r"^class _?(\w+)", "\n".join(PACKAGE.values()), re.MULTILINE)
    assert [name for name, count in collections.Counter(files + classes).items() if count > 1] == []


def test_no_op_names_a_back_end():
    ops = {module: source for module, source in PACKAGE.items() if ".ops." in module}
    assert [module for module, source in ops.items() if re.search("triton|cute\\b", source)] == []


@pytest.mark.parametrize(
    ("private", "places"),
    [
        (r"torch\._(?!_|inductor|functorch\.partitioners)", ["internals.pytorch"]),
        (r"\._schema\b", ["internals.pytorch"]),
        (r"\._(modules|parameters)\b|_forward_hooks", ["internals.nn_modules"]),
        (r"torch\._inductor", ["integrations.inductor.codegen", "internals.pytorch"]),
        (r"__code__|__closure__|_getframe|import dis\b", ["internals.cpython"]),
        (r"symbolic_locals", ["internals.dynamo_variables"]),
        (r"_apply_gate|_hf_hook|_old_forward|\._experts_impl", ["internals.huggingface"]),
        (r"triton\.(compiler|backends|knobs|runtime)", ["backends.triton.driver"]),
    ],
)
def test_a_private_api_has_one_place(private, places):
    found = sorted(module for module, source in PACKAGE.items() if re.search(private, source))
    assert found == [f"fused_act.{place}" for place in places]


@pytest.mark.parametrize(("folder", "banned"), [("tests", "tests.test_"), ("benchmarks", "tests.")])
def test_nothing_imports_a_test(folder, banned):
    tests = modules_in("tests")
    for module, source in modules_in(folder).items():
        assert not [name for name in imported_by(source, tests) if name.startswith(banned)], module
