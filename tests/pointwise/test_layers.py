"""The layers."""

import copy
import pickle
import re

import pytest
import torch

import fused_act as fa
from tests.support import learnable
from tests.support.oracle import CASES, random

LAYERS = {
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "relu": "ReLU",
    "relu_sq": "ReLUSq",
    "silu": "SiLU",
    "gelu": "GELU",
    "quick_gelu": "QuickGELU",
    "softplus": "Softplus",
    "mish": "Mish",
    "softcap": "Softcap",
    "logaddexp": "LogAddExp",
    "swiglu": "SwiGLU",
    "swiglu_oai": "SwiGLUOAI",
    "geglu": "GeGLU",
    "reglu": "ReGLU",
    "glu": "GLU",
}


def test_exports():
    assert sorted(fa.nn.__all__) == sorted([*LAYERS.values(), "Experts", "GatedMLP", "MLP"])


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_a_layer_is_its_op(case, device):
    layer = getattr(fa.nn, LAYERS[case.name])(**case.parameters)
    inputs = random((case.arity, 3, 8), device).unbind()
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(same(*inputs), case(*inputs))
    assert not layer.state_dict()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Sigmoid", ()),
        ("Tanh", ()),
        *((name, (inplace,)) for name in ("ReLU", "SiLU", "Mish") for inplace in (False, True)),
        ("GELU", ()),
        ("GELU", ("tanh",)),
        ("Softplus", (2, 3)),
        *(("GLU", (dim,)) for dim in (-1, 0, 1, -2, 2)),
    ],
    ids=str,
)
def test_drop_in_for_torch_nn(name, arguments, backend, device):
    x = random((2, 4, 6), device, torch.float32, scale=2.0).requires_grad_()

    def observe(layer):
        hidden = x * 1
        output = layer(input=hidden)
        attributes = [getattr(layer, key) for key in getattr(theirs, "__constants__", [])]
        return [output, hidden, *torch.autograd.grad(output.sum(), x)], (
            output is hidden,
            attributes,
        )

    theirs = getattr(torch.nn, name)(*arguments)
    (tensors, facts), expected = observe(getattr(fa.nn, name)(*arguments)), observe(theirs)
    torch.testing.assert_close(tensors, expected[0])
    assert facts == expected[1]


@pytest.mark.parametrize("name", ["ReLU", "SiLU", "Mish"])
def test_in_place_on_a_view_and_on_a_leaf(name, device):
    layer, x = getattr(fa.nn, name), random((4, 6), device)
    expected = torch.cat([layer()(x[:, :2]), x[:, 2:]], 1)
    layer(inplace=True)(x[:, :2])
    assert torch.equal(x, expected)
    with pytest.raises(RuntimeError, match="leaf"):
        layer(inplace=True)(x.requires_grad_())


def test_options_are_attributes(device):
    layer, x = fa.nn.SwiGLU(layout="interleaved"), random(8, device)
    assert layer.limit is None
    layer.limit = 0.5
    assert torch.equal(layer(x), fa.swiglu(x, layout="interleaved", limit=0.5))
    assert repr(layer) == "SwiGLU(limit=0.5, layout='interleaved')"
    assert repr(fa.nn.SiLU(True)) == "SiLU(inplace=True)"


def test_a_subclass_may_set_an_option(device):
    class Limited(fa.nn.SwiGLU):
        limit = 0.5

    x = random(8, device)
    assert torch.equal(Limited()(x), fa.swiglu(x, limit=0.5))


@pytest.mark.parametrize("kind", [fa.nn.MLP, fa.nn.GatedMLP])
def test_out_features(kind, device):
    x = torch.randn(5, 8, device=device)
    assert kind(8, 16, device=device)(x).shape == (5, 8)
    layer = kind(8, 16, out_features=3, device=device)
    *firsts, last = layer.children()
    activation = fa.gelu if kind is fa.nn.MLP else fa.swiglu
    assert last.weight.shape == (3, 16)
    torch.testing.assert_close(layer(x), last(activation(*(first(x) for first in firsts))))


def test_bad_options_fail_at_construction():
    with pytest.raises(ValueError, match="approximate must be"):
        fa.nn.GELU("erf")
    for option in ("limt", "bias"):
        with pytest.raises(TypeError, match=f"no option '{option}'"):
            fa.nn.SwiGLU(**{option: 7.0})


def test_layers_load_in_a_new_process(python, tmp_path):
    model = torch.nn.Sequential(fa.nn.SwiGLUOAI(limit=0.5), fa.nn.Softcap(2.0), fa.nn.GLU(0))
    torch.save(model, tmp_path / "model.pt")
    printed = python(f"""
        import torch
        model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        print(model(torch.arange(8.0)).tolist())
    """)
    assert printed == str(model(torch.arange(8.0)).tolist())


HOLDERS = {
    "alone": lambda layer: layer,
    "mlp": lambda layer: fa.nn.MLP(4, 8, layer),
    "experts": lambda layer: fa.nn.Experts(2, 4, 8, layer),
}


@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter, torch.nn.Buffer])
@pytest.mark.parametrize("holder", HOLDERS)
def test_reset_parameters_restores_the_given_values(holder, kind, device):
    alpha = torch.arange(1.0, 9.0)
    given = kind(alpha.clone())
    with torch.device("meta"):
        model = HOLDERS[holder](learnable.snake.module(alpha=given))
    model = pickle.loads(pickle.dumps(model.to("meta", torch.float64))).to_empty(device=device)
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    model.reset_parameters()
    state = model.state_dict()
    assert all(tensor.isfinite().all() for tensor in state.values())
    (restored,) = (tensor for name, tensor in state.items() if not re.search("fc|proj", name))
    assert (restored.tolist(), restored.dtype) == (alpha.tolist(), torch.float64)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_without_values_cannot_be_reset(holder):
    with torch.device("meta"):
        model = HOLDERS[holder](learnable.snake.module(alpha=torch.ones(8)))
    model.reset_parameters()  # as with nn.Linear, nothing happens on the meta device
    with pytest.raises(RuntimeError, match=r"cannot reset alpha.*device='cpu'"):
        model.to_empty(device="cpu").reset_parameters()


@pytest.mark.parametrize("holder", HOLDERS)
def test_construction_leaves_a_trained_activation_alone(holder):
    layer = learnable.snake.module(alpha=torch.ones(8))
    layer.alpha.data.add_(1)
    HOLDERS[holder](layer)
    assert layer.alpha.tolist() == [2] * 8
    layer.reset_parameters()
    assert layer.alpha.tolist() == [1] * 8
