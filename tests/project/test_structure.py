"""The rules of docs/architecture.md that a program can check."""

import ast
import collections
import graphlib
import re

import pytest
import torch

from fused_act.internals.optional import Integration
from tests.support.environment import ROOT

# From the bottom up. A part imports only itself and those before it.
LAYERS = (
    *("internals", "formula", "backends", "ops", "integrations", "activations", "functional"),
    *("nn", "matching", "compiler", "patching", "measuring", "__init__", "__main__"),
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
    classes = re.findall(r"^class _?(\w+)", "\n".join(PACKAGE.values()), re.MULTILINE)
    assert [name for name, count in collections.Counter(classes).items() if count > 1] == []


def test_no_op_names_a_back_end():
    ops = {module: source for module, source in PACKAGE.items() if ".ops." in module}
    assert [module for module, source in ops.items() if re.search("triton|cute\\b", source)] == []


@pytest.mark.parametrize(
    ("private", "places"),
    [
        (
            r"\._(modules|parameters)\b|_forward_hooks",
            ["internals.nn_modules", "internals.pytorch"],
        ),
        (r"__code__|__closure__|_getframe|import dis\b", ["internals.cpython"]),
        (r"symbolic_locals", ["internals.dynamo"]),
        (r"_apply_gate|_hf_hook|_old_forward|\._experts_impl", ["internals.huggingface"]),
        (r"triton\.(compiler|backends|knobs|runtime)", ["backends.triton.driver"]),
    ],
)
def test_a_private_api_has_one_place(private, places):
    found = sorted(module for module, source in PACKAGE.items() if re.search(private, source))
    assert found == [f"fused_act.{place}" for place in places]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_in(source):
    """Those that it imports from torch, reaches through torch's modules, or reads of objects."""
    tree, from_torch = ast.parse(source), {"torch"}
    tree.body = [
        node
        for node in tree.body
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    ]
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    from_torch.add(alias.asname or alias.name)
                    yield from [".".join(parts)] * any(map(is_private, parts))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            parts = ast.unparse(node).split(".")
            if parts[0] in from_torch and parts[1] != "ops":
                yield ".".join(parts)
            elif node.attr in OF_TORCHS_OBJECTS and parts[0] != "self":
                yield node.attr


_objects = torch.ones(()), torch.nn.Module(), torch.ops.aten.add.Tensor, torch.library.Library
OF_TORCHS_OBJECTS = {name for each in _objects for name in dir(each)} - {
    "_op",
    "_values",
}  # ours too


def test_every_private_name_of_torch_goes_through_an_integration():
    """Or `test_each_private_name_may_be_missing` would miss it."""
    found = {(module, name) for module, s in PACKAGE.items() for name in private_names_in(s)}
    declared = {re.split("[.:]", path)[-1] for each in Integration.every for path in each.paths}
    # Variables and the attributes of instances are read in place, if their integration works.
    in_place = {
        (module, name)
        for module, name in found
        if module in ("fused_act.internals.pytorch", "fused_act.internals.nn_modules")
        and name.rpartition(".")[2] in declared
        and not name.startswith("torch._")
    }
    documented = "torch.utils._python_dispatch.TorchDispatchMode"
    assert found - in_place == {("fused_act.internals.pytorch", documented)}


@pytest.mark.parametrize(("folder", "banned"), [("tests", ".test_"), ("benchmarks", "tests.")])
def test_nothing_imports_a_test(folder, banned):
    tests = modules_in("tests")
    for module, source in modules_in(folder).items():
        assert not [name for name in imported_by(source, tests) if banned in name], module
