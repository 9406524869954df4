"""What earlier releases stored still loads and runs, and their interface is still there."""

import json
import pickle

import pytest
import torch

import fused_act as fa
from tests import released
from tests.patching.blocks import fused_calls

FOLDERS = sorted(path.parent for path in released.DATA.glob("*/interface.json"))
PROGRAMS = sorted(released.DATA.glob("*/*.pt2"))
PATCHED_BLOCKS = sorted(released.DATA.glob("*/patched_blocks.pt"))


@pytest.fixture(params=FOLDERS, ids=lambda path: path.name)
def folder(request):
    return request.param


def assert_as_stored(results, stored):
    """Each CPU's matmul rounds in its own way, by an amount that follows a tensor's size."""
    if torch.is_tensor(stored):
        results, stored = [results], [stored]
    for result, expected in zip(results, stored, strict=True):
        torch.testing.assert_close(
            result, expected, rtol=0, atol=2e-5 * expected.abs().max().item()
        )


def test_pickled_modules_and_state_dicts(folder):
    x, expected = torch.load(folder / "expected.pt")
    pickled, rebuilt = torch.load(folder / "modules.pt", weights_only=False), released.models()
    for name, state in torch.load(folder / "states.pt").items():
        rebuilt[name].load_state_dict(state)
        for module in (pickled[name], rebuilt[name]):
            assert_as_stored(released.results(module, x), expected[name])
    assert fused_calls(pickled["patched"], x) == ["linear_act", "mlp"]


@pytest.mark.parametrize(
    ("name", "call"), [("llama", "mlp"), ("peft", "lora_mlp"), ("mixtral", "moe")]
)
@pytest.mark.parametrize("path", PATCHED_BLOCKS, ids=lambda path: path.parent.name)
def test_pickled_blocks_of_transformers_and_peft(path, name, call):
    pytest.importorskip("peft", reason="needs peft")
    x, _ = torch.load(path.parent / "expected.pt")
    block, expected = torch.load(path, weights_only=False)[name]
    twin = released.patched_blocks()[name]
    twin.load_state_dict(block.state_dict())
    assert_as_stored(released.results(twin, x), expected)
    for old, new in zip(block.modules(), twin.modules()):
        if added := vars(new).keys() - vars(old).keys() - {"_fused_act_plan"}:
            pytest.skip(f"{type(new).__name__} now has {added}, which its own pickles lack")
    assert_as_stored(released.results(block, x), expected)
    assert fused_calls(block, x) == [call]


def test_a_pickled_layer_resets_to_its_stored_values(folder):
    pickled = torch.load(folder / "modules.pt", weights_only=False)
    layers = [m for model in pickled.values() for m in model.modules() if "snake" in m._get_name()]
    assert layers
    for layer in layers:
        stored = layer.alpha.detach().clone()
        layer.to_empty(device="cpu").reset_parameters()
        assert torch.equal(layer.alpha, stored)


def test_each_release_has_a_program_for_each_result(folder):
    _, expected = torch.load(folder / "expected.pt")
    assert {path.stem for path in PROGRAMS if path.parent == folder} == set(expected)


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_exported_programs(path):
    x, expected = torch.load(path.parent / "expected.pt")
    module = torch.export.load(path).module()
    result = module(x) if path.stem in released.INFERENCE else released.results(module, x)
    assert_as_stored(result, expected[path.stem])


def serves(schema, earlier):
    """Whether it is the earlier schema, with at most some more arguments that have defaults."""

    def parts(text):
        arguments, returns = text.partition("(")[2].split(") -> ")
        positional, _, keywords = arguments.partition(", *, ")
        return positional.split(", "), set(keywords.split(", ")) - {""}, returns

    (positional, keywords, returns), then = parts(schema), parts(earlier)
    count = len(then[0])
    added = [*positional[count:], *keywords - then[1]]
    kept = positional[:count], keywords & then[1], returns
    return kept == then and all("=" in argument for argument in added)


@pytest.mark.parametrize(
    ("schema", "served"),
    [
        ("f(Tensor x, Tensor? y=None, *, int n=1) -> Tensor", True),
        ("f(Tensor x, Tensor? y=None, Tensor? z=None, *, int m=2, int n=1) -> Tensor", True),
        ("f(Tensor x, Tensor? z=None, Tensor? y=None, *, int n=1) -> Tensor", False),
        ("f(Tensor x, Tensor? y=None, *, int n=1, int m) -> Tensor", False),
        ("f(Tensor x, Tensor? y=None, *, int n=2) -> Tensor", False),
        ("f(Tensor x, Tensor? y=None, *, float n=1) -> Tensor", False),
        ("f(Tensor x, *, int n=1) -> Tensor", False),
        ("f(Tensor x, Tensor? y=None, *, int n=1) -> Tensor[]", False),
    ],
)
def test_a_schema_may_only_gain_defaulted_arguments(schema, served):
    assert serves(schema, "f(Tensor x, Tensor? y=None, *, int n=1) -> Tensor") == served


def test_every_schema_and_every_way_to_call_lasts(folder):
    then, now = json.loads((folder / "interface.json").read_text()), released.interface()
    for name, schema in then["schemas"].items():
        assert serves(now["schemas"][name], schema), name
    for name, parameters in then["signatures"].items():
        current = now["signatures"][name]
        positional = [p for p in parameters if p[1].startswith("POSITIONAL")]
        assert current[: len(positional)] == positional, name
        assert all(p in current for p in parameters if p[1] == "KEYWORD_ONLY"), name
        added = [p for p in current if p not in parameters and not p[1].startswith("VAR")]
        takes_any = any(p[1] == "VAR_KEYWORD" for p in parameters)
        assert takes_any or all(default is not None for _, _, default in added), name


@pytest.mark.parametrize(
    "name",
    [
        *("linear.mlp", "linear.linear_act", "quantize.act_quant", "backends.choice.backend"),
        *("patching.patch", "patching.unpatch", "patching.report.Report", "ops.definition.define"),
    ],
)
def test_pickled_public_functions(name):
    module, _, member = name.rpartition(".")
    found = pickle.loads(f"cfused_act.{module}\n{member}\n.".encode())  # as 0.5.0 wrote it
    assert found is getattr(fa, member) is pickle.loads(pickle.dumps(found))
