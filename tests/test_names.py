"""transformers' names for activations, wherever `activation=` is taken."""

import pickle

import pytest
import torch

import fused_act as fa
from fused_act.names import resolve
from tests.oracle import Exact, assert_accurate, every_finite_value, random
from tests.test_define import derivatives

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
