"""Casts and idle dropout between an MLP's projections are fused where they change nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.patching.awkward import Awkward, assert_alike, twins
from tests.patching.blocks import assert_runs, compiled_with_ops, fused_calls, step

pytestmark = pytest.mark.dispatch
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def x(device):
    return 3 * torch.randn(40, 8, device=device)


def assert_near(patched, stock, x, error):
    """The same dtypes, and each result and gradient within that share of its norm."""
    (value, found), (expected, exact) = step(patched, x), step(stock, x)
    for a, b in zip((value, *found), (expected, *exact), strict=True):
        assert a.dtype == b.dtype
        assert (a.double() - b.double()).norm() <= error * b.double().norm()


def both(module, x):
    stock = module.to(x)
    patched = copy.deepcopy(stock)
    assert fa.patch(patched).patched == [""]
    return stock, patched


def read_earlier(m, x):
    dtype = x.dtype
    return m.c(F.silu(m.a(x).float()).to(dtype) * m.b(x))


class InFloat32(nn.Module):
    def forward(self, h):
        return F.silu(h.float(), inplace=False).to(h.dtype)


SPELLINGS = {
    "to": lambda m, x: m.c(F.silu(m.a(x).float()).to(x.dtype)),
    "read_earlier": read_earlier,
    "keyword": lambda m, x: m.c(F.silu(m.a(x).to(dtype=FP32)).to(dtype=x.dtype)),
    "to_float32": lambda m, x: m.c((F.silu(m.a(x).to(FP32)) * m.b(x).to(FP32)).to(x)),
    "type_as": lambda m, x: m.c(F.gelu(m.a(x).float()).type_as(x) * m.b(x)),
    "type": lambda m, x: m.c(F.silu(m.a(x).type(FP32)).type(x.dtype)),
    "gates": lambda m, x: m.c(F.silu((gate := m.a(x)).float()).to(gate.dtype) * m.b(x)),
    "packed": lambda m, x: m.c(
        F.silu((parts := m.packed(x).chunk(2, -1))[0].float()).to(x.dtype) * parts[1]
    ),
    "child": lambda m, x: m.c(m.wide(m.a(x)) * m.b(x)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_activation_in_float32(name, x):
    stock, patched = both(Awkward(SPELLINGS[name], wide=InFloat32()), x)
    assert_runs(patched, x, ["mlp"])
    assert_near(patched, stock, x, 1e-5)
    with torch.autocast(x.device.type, BF16):
        assert_runs(patched, x, ["mlp"])
        assert_near(patched, stock, x, 0.02)
    assert_runs(patched.to(BF16), x.to(BF16), ["mlp"])
    assert_near(patched, stock.to(BF16), x.to(BF16), 0.02)


def test_a_cast_to_the_dtype_of_an_input_before_its_norm(x):
    body = lambda m, x: m.c(F.silu(m.a(m.norm(x)).float()).to(x.dtype))  # noqa: E731
    stock, patched = both(Awkward(body).eval(), x)
    assert fused_calls(patched, x) == ["mlp"]
    assert_near(patched, stock, x, 1e-5)


@pytest.mark.parametrize("last", ["none", "hooked"])
def test_a_result_that_autocast_would_show_keeps_its_dtype_and_bits(last, x):
    def body(m, x):
        value = F.silu(m.a(x).float()).to(x.dtype) * m.b(x)
        return value if last == "none" else m.c(value)

    modules, seen = both(Awkward(body), x), []
    for module in modules:
        module.c.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    assert fused_calls(modules[1], x) == ["linear_act"]
    seen.clear()
    with torch.autocast(x.device.type, BF16):
        values = [module(x) for module in modules]
    assert (seen or values)[1].dtype == FP32
    assert torch.equal(*seen or values)


def test_a_cast_that_overflows_is_kept(x):
    stock, patched = both(Awkward(SPELLINGS["to"]), x)
    for module in (stock, patched):
        module.a.weight.data *= 1e5
    with torch.autocast(x.device.type, BF16):
        assert not stock(x.half()).isfinite().all()
        torch.testing.assert_close(patched(x.half()), stock(x.half()), equal_nan=True)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: F.silu(m.a(x).float()) * m.b(x),
        lambda m, x: F.silu(m.a(x).float()).to(x.dtype) * m.b(x).float(),
        lambda m, x: F.silu(m.a(x)).to(FP32),
        lambda m, x: F.silu(m.a(x).to(FP16)).to(x.dtype),
        lambda m, x: F.silu(m.a(x).to(torch.int32).float()).to(x.dtype),
        lambda m, x: F.silu(m.a(x).float()).to(m.whole.dtype).float() + m.b(x),
    ],
)
def test_any_other_cast_is_kept(body, x):
    module = Awkward(body)
    module.register_buffer("whole", torch.ones(1, dtype=torch.int32))
    stock, patched, _ = twins(module.to(x.device))
    for dtype in (torch.float64, BF16):
        values = [each.to(dtype)(x.to(dtype)) for each in (patched, stock)]
        assert values[0].dtype == values[1].dtype
        torch.testing.assert_close(*values, rtol=0.02 if dtype == BF16 else 1e-6, atol=0)


@pytest.fixture(params=["relu", "gated-gelu"])
def t5(request, x):
    """A stock and a patched block, in evaluation."""
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5", reason="needs transformers")
    config = t5.T5Config(d_model=8, d_ff=24, feed_forward_proj=request.param, dropout_rate=0.5)
    return both(t5.T5LayerFF(config).DenseReluDense.eval(), x)


def test_t5_is_fused(t5, x):
    stock, patched = (module.double() for module in t5)
    assert_runs(patched, x.double(), ["mlp"])
    assert fused_calls(patched.train(), x.double()) == ["linear_act"]
    assert assert_alike(stock, patched, x.double()) == 4


@pytest.mark.parametrize("training", [False, True])
def test_t5s_last_weight_stays_in_float32(training, t5, x):
    for module in t5:
        module.train(training).to(BF16).wo.float()
    stock, patched = t5
    assert fused_calls(patched, x.to(BF16)) == ["linear_act"]
    assert_near(patched, stock, x.to(BF16), 0.02)
    assert "with both" not in str(fa.patch(patched))
    for module in t5:
        module.float()
    assert_near(patched, stock, x, 1e-5)


@pytest.mark.parametrize(("dtype", "is_whole"), [(FP32, True), (BF16, True), (FP16, False)])
def test_t5_under_autocast(dtype, is_whole, t5, x):
    stock, patched = t5
    for module in t5:
        module.wo.to(dtype)
    with torch.autocast(x.device.type, BF16):
        assert (fused_calls(patched, x) == ["mlp"]) == is_whole
        assert_near(patched, stock, x, 0.02)
        assert torch.equal(patched(1e5 * x).isfinite(), stock(1e5 * x).isfinite())


class Quantised(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T.to(x.dtype) / 8


@pytest.mark.parametrize("first", ["patch", "quantise"])
def test_t5_does_not_cast_to_int8(first, t5, x):
    stock, patched = t5
    for module in t5:
        module.wo.__class__ = Quantised
        module.wo.weight = nn.Parameter((50 * module.wo.weight).to(torch.int8), False)
    if first == "quantise":
        assert "with the first projection" in str(fa.patch(patched))
    assert_near(patched, stock, x, 1e-5)


def test_a_hook_that_changes_the_dtype_before_t5s_cast(t5, x):
    for module in t5:
        for layer in module.children():
            if isinstance(layer, nn.Linear) and layer is not module.wo:
                layer.register_forward_hook(lambda _, given, y: y.double())
    assert_near(*t5[::-1], x, 1e-5)


@pytest.mark.usefixtures("no_compiled_graphs")
def test_t5_compiles_whole_and_follows_its_dtypes(t5, x):
    stock, patched = t5
    compiled, graphs = compiled_with_ops(patched)
    assert_near(compiled, stock, x, 1e-5)
    for module in t5:
        # A new parameter, since Dynamo in torch 2.11 misses a conversion in place.
        module.wo.weight = nn.Parameter(module.wo.weight.double())
    assert_near(compiled, stock, x, 1e-5)
    assert graphs == [["mlp"], ["linear_act"]]


def scaled_if_cast(m, x):
    h = F.silu(m.a(x))
    if h.dtype != m.c.weight.dtype:
        h = 2 * h.to(m.c.weight.dtype)
    return m.c(h)


def cast_if_equal(m, x):
    h = F.silu(m.a(x))
    return m.c(h.to(FP16).to(h.dtype) if h.dtype == m.c.weight.dtype else h)


@pytest.mark.parametrize("body", [scaled_if_cast, cast_if_equal])
def test_any_other_branch_on_a_dtype_is_left_alone(body):
    assert "branches" in twins(Awkward(body))[2].skipped[""]


def with_dropouts(m, x):
    return m.drop(m.c(F.dropout(m.drop(F.silu(m.a(x))), 0.3, m.training)))


def test_dropout_is_no_obstacle_in_evaluation(x):
    stock, patched, _ = twins(Awkward(with_dropouts).to(x.device))
    assert_runs(patched.eval(), x.double(), ["mlp"])
    assert assert_alike(stock, patched, x.double()) == 4


class Flipping(nn.Dropout):
    def forward(self, x):
        return x.flip(-1)


@pytest.mark.parametrize("first", ["patch", "change"])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.drop.train(),
        lambda m: m.drop.register_forward_hook(lambda _, given, y: 2 * y),
        lambda m: setattr(m, "drop", Flipping().eval()),
    ],
)
def test_a_dropout_that_acts_in_evaluation_is_called(change, first, x):
    stock, patched = both(Awkward(with_dropouts).eval(), x)
    patched(x)
    for module in (stock, patched):
        change(module)
    if first == "change":
        fa.patch(patched)
        assert fused_calls(patched, x) == ["linear_act"]
    assert_near(patched, stock, x, 1e-5)
