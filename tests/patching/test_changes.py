"""Whatever a forward read may change after patching, and the module follows it."""

import copy
import dataclasses
import enum
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import fused_act as fa
from tests.patching.awkward import Awkward, assert_alike, gated, mlp, twins
from tests.patching.blocks import fused_calls

SCALE, TABLE = 2.0, {"scale": 2.0}


@pytest.fixture
def x(device):
    return 3 * torch.randn(200, 8, device=device, dtype=torch.float64)


class Kind(enum.Enum):
    SMOOTH, SHARP = 1, 2


class Derived(Awkward):
    def forward(self, x):
        return super().forward(x) * self.twice


def with_adapters(m, x):
    y = mlp(m, x)
    return y + m.adapters[0](x) if m.adapters else y


def scaled(m, x, scale=2.0):
    return mlp(m, x) * scale


def setting(name, value):
    return lambda m, patch: setattr(m, name, value)


def linear(*sizes):
    torch.manual_seed(2)
    return nn.Linear(*sizes, dtype=torch.float64)


def prune(m, patch):
    for layer in (m.a, m.b):
        layer.weight, layer.bias = nn.Parameter(layer.weight[:4]), nn.Parameter(layer.bias[:4])
    m.c.weight = nn.Parameter(m.c.weight[:, :4])


def two_in_place(m, patch):
    m.a, m.b = nn.Identity(), nn.Sequential(nn.ReLU(inplace=True), m.b)


def helped(m, x):
    return m.c(m.helper(m.a(x)))


def masked(m, x):
    return m.c(F.silu(m.a(x)) * m.mask)


CHANGES = {
    "method_of_instance": (helped, setting("helper", torch.tanh)),
    "method_of_class": (helped, lambda m, patch: patch.setattr(Awkward, "helper", lambda _, h: -h)),
    "class_attribute": (mlp, lambda m, patch: patch.setattr(Awkward, "gain", 3.0)),
    "property": (mlp, lambda m, patch: patch.setattr(Awkward, "twice", 5.0)),
    "base_forward": (mlp, lambda m, patch: patch.setattr(Awkward, "forward", helped)),
    "empty_list": (with_adapters, lambda m, patch: m.adapters.append(linear(8, 8))),
    "hasattr": (lambda m, x: mlp(m, x) * (2 if hasattr(m, "new") else 1), setting("new", None)),
    "bias": (
        lambda m, x: mlp(m, x) * (2 if m.b.bias is None else 1),
        lambda m, patch: setattr(m.b, "bias", None),
    ),
    "global": (
        lambda m, x: mlp(m, x) * SCALE,
        lambda m, patch: patch.setitem(globals(), "SCALE", 3.0),
    ),
    "global_table": (
        lambda m, x: mlp(m, x) * TABLE["scale"],
        lambda m, patch: patch.setitem(TABLE, "scale", 3.0),
    ),
    "default": (scaled, lambda m, patch: patch.setattr(scaled, "__defaults__", (3.0,))),
    "code": (helped, lambda m, patch: patch.setattr(helped, "__code__", masked.__code__)),
    "bool_buffer": (masked, lambda m, patch: setattr(m, "mask", m.mask > 1)),
    "integer_buffer": (masked, lambda m, patch: setattr(m, "mask", (3 * m.mask).long())),
    "matrix_buffer": (masked, lambda m, patch: setattr(m, "mask", m.mask.cumsum(0).repeat(200, 1))),
    "parametrised_buffer": (
        masked,
        lambda m, patch: parametrize.register_parametrization(m, "mask", nn.Softplus()),
    ),
    "wider_packing": (
        gated(lambda both: (both[..., :8], both[..., 8:16])),
        lambda m, patch: setattr(m, "packed", linear(8, 20)),
    ),
    "broadcast_bias": (mlp, lambda m, patch: setattr(m.a, "bias", nn.Parameter(m.a.bias[:1]))),
    "pruned": (mlp, prune),
    "no_projections": (lambda m, x: m.c(torch.tanh(m.a(x)) * m.b(x)), two_in_place),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching(name, x, monkeypatch):
    body, change = CHANGES[name]
    stock, patched, report = twins(Derived(body).to(x))
    assert report.patched == [""]
    assert len(fused_calls(patched, x)) == 1
    before = stock(x)
    for module in (stock, patched):
        change(module, monkeypatch)
        module.to(x.device)
    assert not torch.equal(stock(x), before)
    assert assert_alike(stock, patched, x) >= 2


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float

    @property
    def half(self):
        return self.gain / 2


def over_a_slice(m, x):
    for layer in m.layers[:-1]:
        x = F.relu(layer(x))
    return m.layers[-1](x)


def test_an_object_of_settings_and_a_list_of_layers_are_followed(x):
    def body(m, x):
        return m.layers[-1](F.relu(m.layers[0](x))) * (m.settings.half if m.settings else 1)

    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    stock, patched, _ = twins(Awkward(body, layers=layers, settings=Settings(3.0)).to(x))
    assert fused_calls(patched, x) == ["mlp"]
    for module in (stock, patched):
        module.settings.gain = 5.0
        module.layers.append(module.b)
    assert assert_alike(stock, patched, x) == 4


def scaling_by(scale):
    return lambda h: scale * F.gelu(h)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (over_a_slice, "cannot be traced"),
        (lambda m, x: m.c(nn.LeakyReLU(0.2)(m.a(x))), "calls LeakyReLU"),
        (lambda m, x: mlp(m, x) * (2 if m.function == F.silu else 1), "compares, hashes or prints"),
        (lambda m, x: mlp(m, x) * (2 if m.function is F.silu else 1), "with `is`"),
        (lambda m, x: mlp(m, x) * (2 if m.kind is Kind.SMOOTH else 1), "with `is`"),
        (
            lambda m, x: mlp(m, x) * (2 if m.kind == Kind.SMOOTH else 1),
            "compares, hashes or prints",
        ),
        (lambda m, x: mlp(m, x) * (2 if isinstance(m.b, nn.Linear) else 1), "tests a type"),
        (lambda m, x: mlp(m, x) * m.boxed.gain, "a tensor or a module that is not its own"),
        (lambda m, x: m.c(m.closure(m.a(x))), "closure: make it a module"),
    ],
)
def test_a_rare_spelling_is_left_alone(body, reason, x):
    members = {"function": F.silu, "kind": Kind.SMOOTH, "closure": scaling_by(2.0)}
    layers, boxed = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), Settings(torch.tensor(2.0))
    stock, patched, report = twins(Awkward(body, layers=layers, boxed=boxed, **members).to(x))
    assert reason in report.skipped[""]
    assert assert_alike(stock, patched, x) == 4


def test_a_closure_and_a_partial_that_change(x):
    scale = 2.0
    act = functools.partial(F.gelu, approximate="tanh")
    module = Awkward(lambda m, x: m.c(m.function(m.a(x))) * scale, function=act)
    stock, patched, _ = twins(module.to(x))
    assert fused_calls(patched, x) == ["mlp"]
    scale = 3.0
    assert assert_alike(stock, patched, x) == 4
    fa.patch(patched)
    for each in (stock, patched):
        each.function.keywords["approximate"] = "none"
    assert assert_alike(stock, patched, x) == 4


@pytest.mark.parametrize("first", ["patch", "parametrize"])
@pytest.mark.parametrize("where", ["alpha", "a.weight", "act.weight"])
def test_parametrizations_can_be_removed(first, where, x):
    body = lambda m, x: mlp(m, x) * m.alpha  # noqa: E731
    stock = Awkward(body, act=nn.PReLU()).to(x)
    patched, (path, _, name) = copy.deepcopy(stock), where.rpartition(".")
    if first == "patch":
        fa.patch(patched)
    for module in (stock, patched):
        parametrize.register_parametrization(module.get_submodule(path), name, nn.Tanh())
    if first != "patch":
        fa.patch(nn.Sequential(patched, Awkward(mlp)))
    assert assert_alike(stock, patched, x) == 4
    for module in (stock, patched):
        parametrize.remove_parametrizations(module.get_submodule(path), name)
    assert assert_alike(stock, patched, x) == 4
