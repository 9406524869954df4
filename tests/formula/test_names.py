"""transformers' names for activations, and their layouts, wherever `activation=` is taken."""

import inspect
import pickle
import warnings

import pytest
import torch

import fused_act as fa
from fused_act.ops.names import resolve
from tests.support.gradients import derivatives
from tests.support.oracle import Exact, assert_accurate, every_finite_value, random

ACT2FN = pytest.importorskip("transformers.activations", reason="needs transformers").ACT2FN
STATELESS = [name for name in ACT2FN if not ACT2FN[name].state_dict()]
WITHOUT_AN_OP = ["gelu_10", "hardswish", "laplace", "leaky_relu", "relu6", "sqrtsoftplus"]


@pytest.mark.parametrize("name", STATELESS)
def test_a_name_means_what_it_does_in_transformers(name, backend, device):
    x = torch.cat([random(252, device, torch.float32), torch.tensor([-30, -9, 11, 30]).to(device)])
    x, eye = x.view(16, 16), torch.eye(16, device=device)
    expected = [t.float() for t in derivatives(ACT2FN[name], x.double(), 1)]
    layer = pickle.loads(pickle.dumps(fa.nn.MLP(16, 16, name, bias=False, device=device)))
    layer.load_state_dict({"fc1.weight": eye, "fc2.weight": eye})
    for function in (
        lambda x: fa.linear_act(x, eye, activation=name),
        lambda x: torch.ops.fused_act.linear_act(x, eye, activation=name),
        lambda x: fa.mlp(x, eye, eye, activation=name),
        layer,
    ):
        torch.testing.assert_close(derivatives(function, x, 1), expected, rtol=1e-5, atol=2e-6)
    if backend != "cute":
        q, scale = fa.act_quant(x, activation=name)
        torch.testing.assert_close(q.float() * scale, expected[0], rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("name", sorted(set(ACT2FN) - set(STATELESS)))
def test_a_learnable_one_says_what_to_do(name):
    with pytest.raises(ValueError, match=r"parameters to learn.*op\.module"):
        fa.nn.MLP(4, 4, name)


@pytest.mark.parametrize("name", ["silu-tanh", "swiglu-tanh", "swiglu_oai-tanh"])
def test_the_fast_names_reach_the_ops_too(name, on_triton, device):
    x, eye = random((8, 16), device, torch.float32), torch.eye(16, device=device)
    expected = getattr(fa, name.removesuffix("-tanh"))(x, precision="fast")
    assert torch.equal(fa.linear_act(x, eye, activation=name), expected)
    assert torch.equal(torch.ops.fused_act.linear_act(x, eye, activation=name), expected)


def exact_tail(name):
    """transformers' own forms of these cancel or underflow, even in float64."""
    return {
        "gelu_10": lambda x: (x * 0.5 * torch.erfc(-x * 0.5**0.5)).clamp(max=10),
        "laplace": lambda x: 0.5 * torch.erfc((0.707107 - x) / (0.282095 * 2**0.5)),
        "sqrtsoftplus": lambda x: torch.where(x < -99, (x / 2).exp(), ACT2FN[name](x)),
    }.get(name, ACT2FN[name])


@pytest.mark.parametrize("name", [name for name in WITHOUT_AN_OP if name in ACT2FN])
def test_those_without_an_op_are_as_exact_as_the_ops(name, backend, device):
    x = every_finite_value(torch.bfloat16, device)
    value, gradient = derivatives(resolve(name), x, 1)
    exact, slope = derivatives(exact_tail(name), x.double(), 1)
    assert_accurate(value, Exact(exact, 1e-30))
    smooth = slope.isfinite() & (x != 10) & (x.abs() != 3)
    assert_accurate(gradient[smooth], Exact(slope[smooth], 1e-6))
    assert gradient.isfinite().all()
    assert resolve(name)(torch.tensor([torch.nan], device=device)).isnan()


def packed_calls(x, weight):
    """Each function's result as a function of its options."""
    eye, packed = torch.eye(4), x @ weight.T
    return {
        "linear_act": lambda **options: fa.linear_act(x, weight, **options),
        "mlp": lambda **options: fa.mlp(x, weight, eye, **options),
        "act_quant": lambda **options: fa.act_quant(packed, **options)[0].float(),
    }


@pytest.mark.parametrize("name", ["linear_act", "mlp", "act_quant"])
def test_an_activation_with_another_default_layout_warns(name):
    call = packed_calls(torch.randn(3, 5), torch.randn(8, 5))[name]
    woven = fa.define(lambda gate, up: gate.sin() * up, name="woven", layout="interleaved")
    cases = [("glu", "up_gate"), (fa.glu, "up_gate"), (fa.nn.GLU(), "up_gate")]
    for activation, usual in [*cases, (woven.module(), "interleaved")]:
        with pytest.warns(UserWarning, match=f"{name} splits.*Pass layout='{usual}'") as caught:
            result = call(activation=activation)
        assert [(w.filename, w.lineno) for w in caught] == [
            (__file__, call.__code__.co_firstlineno)
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert torch.equal(result, call(activation=activation, layout="gate_up"))
            assert not torch.equal(result, call(activation=activation, layout=usual))
    assert repr(inspect.signature(getattr(fa, name)).parameters["layout"].default) == "'gate_up'"


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_layout_that_is_given_or_does_not_matter_is_no_cause_to_warn():
    x, weight, bias = torch.randn(3, 5), torch.randn(8, 5), torch.randn(8)
    for call in packed_calls(x, weight).values():
        expected = call(activation="glu", layout="gate_up")
        for activation in (fa.glu.bind(layout="gate_up"), fa.nn.GLU(layout="gate_up")):
            assert torch.equal(call(activation=activation), expected)
        call(activation="swiglu")
    fa.act_quant(x, x, activation="glu")
    fa.nn.GatedMLP(5, 4, "glu", bias=True)(x)
    paired = fa.linear_act(x, weight.chunk(2), bias.chunk(2), activation="glu")
    with pytest.warns(UserWarning, match="Pass layout='up_gate'"):
        assert torch.equal(fa.linear_act(x, weight.chunk(2), bias, activation="glu"), paired)


@pytest.mark.filterwarnings("ignore:.* splits packed tensors")
def test_the_default_layout_compiles_to_one_graph():
    calls = packed_calls(torch.randn(3, 5), torch.randn(8, 5))

    def every():
        return [call(activation=name) for call in calls.values() for name in ("glu", "swiglu")]

    torch.testing.assert_close(torch.compile(every, backend="eager", fullgraph=True)(), every())
