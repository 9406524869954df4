"""torch's own modules and functions as `activation=`."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from fused_act.backends import tiling
from fused_act.ops.names import built_in_ops, resolve
from tests.support.calls import Calls
from tests.support.oracle import Exact, assert_accurate, every_finite_value, random

WITH_DEFAULTS = [
    getattr(nn, name)()
    for name in (
        *("Identity", "Sigmoid", "Tanh", "ReLU", "ReLU6", "LeakyReLU", "SiLU", "Mish", "GELU"),
        *("ELU", "CELU", "SELU", "Softplus", "LogSigmoid", "Softsign", "Tanhshrink"),
        *("Hardtanh", "Hardsigmoid", "Hardswish", "Hardshrink", "Softshrink"),
    )
]
# One for each formula or variant that no public op or name covers.
PRIVATE = [
    *(nn.LeakyReLU(0.3), nn.ELU(0.7), nn.CELU(0.7), nn.SELU(), nn.LogSigmoid()),
    *(nn.Hardtanh(-0.5, 2), nn.Hardsigmoid(), nn.Threshold(0.5, -2), nn.Hardshrink(2)),
    *(nn.Softshrink(0.375), nn.Softsign(), nn.Tanhshrink()),
]
TRACED_WITH_DEFAULTS = [F.leaky_relu, F.elu, F.celu, F.hardtanh, F.hardshrink, F.softshrink]
MODULES = [*WITH_DEFAULTS, nn.GELU("tanh"), nn.Softplus(2, 3), nn.Softshrink(2), *PRIVATE]
FUNCTIONS = [
    *(F.sigmoid, F.tanh, F.relu, F.relu6, F.leaky_relu, F.silu, F.mish, F.gelu, F.elu, F.celu),
    *(F.selu, F.softplus, F.logsigmoid, F.softsign, F.tanhshrink, F.hardtanh, F.hardsigmoid),
    *(F.hardswish, F.hardshrink, F.softshrink),
    *(torch.sigmoid, torch.tanh, torch.relu),
    partial(F.gelu, approximate="tanh"),
    partial(F.hardtanh, max_val=2.0),
    partial(F.threshold, threshold=0.5, value=-2),
]
KINKS = [-30, -6, -3, -2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 6, 20, 30, 50]


def label(activation):
    if isinstance(activation, partial):
        return f"{label(activation.func)}{activation.keywords}"
    return getattr(activation, "__name__", None) or repr(activation)


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    value = function(x)
    return value.detach(), *torch.autograd.grad(value.sum(), x)


def stock(layer, activation, x):
    return layer.fc2(activation(layer.fc1(x)))


@pytest.mark.parametrize("activation", MODULES + FUNCTIONS, ids=label)
def test_values_and_gradients_are_torchs_at_the_kinks_too(activation, device):
    x = random((4, 16), device, torch.float64)
    x[0], eye = torch.tensor(KINKS), torch.eye(16, device=device, dtype=x.dtype)
    layer = fa.nn.MLP(16, 16, activation, bias=False).to(x)
    layer.load_state_dict({"fc1.weight": eye, "fc2.weight": eye})
    expected = value_and_gradient(activation, x)
    for function in (
        lambda x: fa.linear_act(x, eye, activation=activation),
        lambda x: fa.mlp(x, eye, eye, activation=activation),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
    ):
        torch.testing.assert_close(value_and_gradient(function, x), expected)
    q, scale = fa.act_quant(x.float(), activation=activation)
    torch.testing.assert_close(q.float() * scale, expected[0].float(), rtol=2**-4, atol=1e-3)


def exact_tanhshrink(x):
    """torch's own form cancels near zero, even in float64."""
    return torch.where(x.abs() < 1e-3, x**3 / 3 - 2 * x**5 / 15, F.tanhshrink(x))


@pytest.mark.parametrize("activation", [*PRIVATE, *TRACED_WITH_DEFAULTS], ids=label)
def test_the_private_formulas_are_as_exact_as_the_ops(activation, backend, device, monkeypatch):
    if device.type == "cpu":  # the interpreter's time depends on the number of programs
        monkeypatch.setattr(tiling, "_bucket", lambda *_: tiling.Bucket(2**15, 128))
    reference = exact_tanhshrink if isinstance(activation, nn.Tanhshrink) else activation
    halves = [every_finite_value(dtype, device) for dtype in (torch.bfloat16, torch.float16)]
    for x in (*halves, halves[1].float()):
        value, gradient = value_and_gradient(resolve(activation), x)
        exact, slope = value_and_gradient(reference, x.double())
        assert_accurate(value, Exact(exact, 1e-30))
        assert_accurate(gradient, Exact(slope, 1e-6))
    assert resolve(activation)(torch.tensor([torch.nan], device=device)).isnan()


def test_patching_does_not_match_the_private_formulas():
    private = {op.__name__ for op in built_in_ops()} - set(fa.__all__)
    named = "gelu_10", "hardswish", "laplace", "leaky_relu", "relu6", "sqrtsoftplus"
    assert private == {f"_{name}" for name in named}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("glu", [nn.GLU(), F.glu], ids=label)
def test_glu_has_its_gate_second(glu):
    x, weight, bias, eye = torch.randn(3, 5), torch.randn(8, 5), torch.randn(8), torch.eye(4)
    packed, (up, gate) = F.linear(x, weight, bias), weight.chunk(2)
    for result in (
        fa.linear_act(x, weight, bias, activation=glu),
        fa.linear_act(x, weight, bias, activation=glu, layout="up_gate"),
        fa.linear_act(x, (gate, up), bias, activation=glu),
        fa.linear_act(x, (gate, up), bias.chunk(2)[::-1], activation=glu),
        fa.mlp(x, weight, eye, bias, activation=glu),
    ):
        torch.testing.assert_close(result, F.glu(packed))
    q, scale = fa.act_quant(packed, activation=glu)
    torch.testing.assert_close(q.float() * scale, F.glu(packed), rtol=2**-4, atol=1e-3)
    with pytest.raises(ValueError, match="has layout='up_gate', but the call has 'gate_up'"):
        fa.linear_act(x, weight, activation=glu, layout="gate_up")


@pytest.mark.parametrize("hooked", [None, "gate_proj", "activation"])
def test_glu_in_a_gated_mlp(hooked):
    layer, x, calls = fa.nn.GatedMLP(4, 6, nn.GLU(), bias=True), torch.randn(3, 4), []
    expected = layer.down_proj(layer.gate_proj(x).sigmoid() * layer.up_proj(x))
    if hooked:
        layer.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(hooked))
    torch.testing.assert_close(layer(x), expected)
    assert calls == ([hooked] if hooked else [])


@pytest.mark.parametrize("hooked", ["fc1", "activation"])
def test_an_unfused_layer_uses_the_op_unless_the_module_has_a_hook(hooked):
    layer = fa.nn.MLP(4, 8, nn.GELU())
    layer.get_submodule(hooked).register_forward_hook(lambda *_: None)
    with Calls() as calls:
        layer(torch.ones(3, 4))
    assert calls.ours == (["gelu"] if hooked == "fc1" else [])


def test_our_own_layer_still_works_in_place():
    layer, seen = fa.nn.MLP(4, 8, fa.nn.ReLU(inplace=True)), []
    layer.fc1.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    layer(torch.randn(3, 4))
    assert seen[0].min() == 0


def test_autocast_does_not_widen_log_sigmoid(device):
    x = torch.randn(4, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        value = fa.linear_act(x, x, activation=nn.LogSigmoid())
        assert value.dtype == F.logsigmoid(F.linear(x, x)).dtype


IN_PLACE = [nn.ELU(inplace=True), partial(F.elu, inplace=True)]


@pytest.mark.parametrize("activation", IN_PLACE, ids=label)
def test_inplace_writes_to_no_input_of_a_function(activation):
    x = torch.randn(4, 4)
    original = x.clone()
    fa.act_quant(x, activation=activation)
    torch.testing.assert_close(fa.linear_act(x, torch.eye(4), activation=activation), F.elu(x))
    assert torch.equal(x, original)


@pytest.mark.parametrize("activation", IN_PLACE, ids=label)
def test_inplace_writes_to_no_input_of_an_unfused_layer(activation):
    layer, x = fa.nn.MLP(4, 4, activation), torch.randn(4, 4)
    layer.fc1, original = nn.Identity(), x.clone()
    torch.testing.assert_close(layer(x), layer.fc2(F.elu(original)))
    assert torch.equal(x, original)


class Inheriting(nn.LeakyReLU):
    pass


class Overriding(nn.ReLU):
    def forward(self, input):
        return super().forward(input) + 1


def with_replaced_forward():
    module = nn.ReLU()
    module.forward = torch.sin
    return module


@pytest.mark.parametrize(
    "activation",
    [
        *(Overriding(), with_replaced_forward(), nn.Softmax(-1), nn.RReLU(), nn.PReLU(), nn.ReLU),
        *(F.softmax, F.relu_, torch.sin, partial(F.leaky_relu, 0.1), lambda x: x, ["relu"]),
    ],
)
def test_what_cannot_be_fused_says_what_to_do(activation):
    with pytest.raises(TypeError, match=r"cannot be fused.*fa\.define.*op\.module"):
        fa.nn.MLP(4, 4, activation)


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        (nn.GLU(0), ValueError, "dim=-1"),
        (partial(F.glu, dim=0), ValueError, "dim=-1"),
        (nn.GELU("erf"), ValueError, "approximate must be"),
        (nn.Softshrink(-1), ValueError, "lambd must be"),
        (F.threshold, RuntimeError, "missing .* 'threshold' and 'value'"),
        (partial(F.gelu, aproximate="tanh"), TypeError, "no option 'aproximate'"),
    ],
)
def test_bad_parameters(activation, error, message):
    with pytest.raises(error, match=message):
        fa.linear_act(torch.ones(4, 4), torch.ones(4, 4), activation=activation)


@pytest.mark.parametrize("compiled", [False, True])
def test_attributes_are_read_at_each_call(compiled, no_compiled_graphs):
    layer, x = fa.nn.MLP(4, 8, Inheriting(0.3)), torch.randn(3, 4)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for slope in (0.3, 0.6, -2.0):
        layer.activation.negative_slope = slope
        expected = value_and_gradient(partial(stock, layer, layer.activation), x)
        torch.testing.assert_close(value_and_gradient(call, x), expected)


def test_each_kind_compiles_to_one_graph_that_guards_on_it(no_compiled_graphs):
    @torch.compile(backend="eager", fullgraph=True)
    def compiled(activation):
        return fa.linear_act(x, weight, activation=activation)

    x, weight = torch.randn(3, 4), torch.randn(8, 4)
    tanh_gelu, leaky = partial(F.gelu, approximate="tanh"), partial(F.leaky_relu, inplace=True)
    for activation in (F.silu, F.gelu, torch.tanh, tanh_gelu, leaky, nn.GLU(), nn.SELU(), nn.ELU()):
        torch.testing.assert_close(compiled(activation), activation(F.linear(x, weight)))


def test_an_exported_program_loads_in_a_new_process(python, tmp_path):
    activations = [*PRIVATE, F.silu, partial(F.gelu, approximate="tanh")]
    x, layers = 3 * torch.randn(3, 4), [fa.nn.MLP(4, 8, each) for each in activations]

    class SideBySide(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    program = torch.export.export(SideBySide(layers), (x,))
    assert str(program.graph).count("fused_act.mlp") == len(layers)
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((x, [stock(each, each.activation, x) for each in layers]), tmp_path / "expected.pt")
    program = f"""
        import torch, fused_act
        x, expected = torch.load({str(tmp_path / "expected.pt")!r})
        module = torch.export.load({str(tmp_path / "program.pt2")!r}).module()
        torch.testing.assert_close(module(x), expected)
        print("equal")
    """
    assert python(program) == "equal"
