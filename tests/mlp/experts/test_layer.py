"""fa.nn.Experts."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.support.calls import Calls

EXPERTS, HIDDEN, WIDTH = 4, 16, 24


@fa.define
def scaled_gate(gate, up, *, beta: torch.Tensor):
    return gate * torch.sigmoid(beta * gate) * up


def oai(h, _):
    gate, up = h[..., ::2].clamp(max=7), h[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def scaled(h, layer):
    gate, up = h.chunk(2, -1)
    return gate * torch.sigmoid(layer.activation.beta * gate) * up


# The layer's options, and its activation in plain PyTorch.
FORMS = {
    "default": (dict, lambda h, _: F.silu(h[..., :WIDTH]) * h[..., WIDTH:]),
    "up_first": (
        lambda: {"activation": "reglu", "layout": "up_gate", "recompute": True},
        lambda h, _: F.relu(h[..., WIDTH:]) * h[..., :WIDTH],
    ),
    "clamped": (
        lambda: {"activation": fa.nn.SwiGLUOAI(limit=7.0), "bias": True, "layout": "interleaved"},
        oai,
    ),
    "ungated": (lambda: {"activation": nn.GELU(), "bias": True}, lambda h, _: F.gelu(h)),
    "torchs_glu": (lambda: {"activation": nn.GLU(), "recompute": True}, lambda h, _: F.glu(h)),
    "identity": (lambda: {"activation": None}, lambda h, _: h),
    "learnable": (lambda: {"activation": scaled_gate.module(beta=torch.rand(WIDTH))}, scaled),
}


def layer_of(form, device):
    return fa.nn.Experts(EXPERTS, HIDDEN, WIDTH, **FORMS[form][0]()).to(device, torch.float64)


def inputs_on(device):
    """x reaches the clamps, and some ids are outside the range."""
    x = 15 * torch.randn(2, 5, HIDDEN, device=device, dtype=torch.float64)
    ids = torch.randint(-1, EXPERTS + 1, (2, 5, 3), device=device)
    return x.requires_grad_(), ids, torch.rand(ids.shape).to(x).requires_grad_()


def every_expert_on_every_token(layer, activation, x, ids, weights):
    state = dict(layer.named_parameters())
    first = "gate_up_proj" if "gate_up_proj" in state else "up_proj"
    h = torch.einsum("...h,eih->...ei", x, state[first]) + state.get(f"{first}_bias", 0)
    y = torch.einsum("...ei,ehi->...eh", activation(h, layer), state["down_proj"])
    chosen = ids[..., None] == torch.arange(EXPERTS, device=x.device)
    shares = (chosen * weights[..., None]).sum(-2)
    return ((y + state.get("down_proj_bias", 0)) * shares[..., None]).sum(-2)


def assert_right(layer, form, device):
    x, ids, weights = inputs = inputs_on(device)
    values = layer(x, ids, weights), every_expert_on_every_token(layer, FORMS[form][1], *inputs)
    leaves = x, weights, *layer.parameters()
    results = ((y, torch.autograd.grad(y.square().sum(), leaves)) for y in values)
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, device):
    layer = layer_of(form, device)
    assert_right(layer, form, device)
    with Calls() as calls, torch.no_grad():
        layer(*inputs_on(device))
    assert ["moe" in name for name in calls.ours] == [True]


@pytest.mark.parametrize("form", ["clamped", "ungated", "torchs_glu", "learnable"])
def test_a_hook_on_the_activation_fires(form, device):
    layer, seen = layer_of(form, device), []
    layer.activation.register_forward_hook(lambda _, inputs, output: seen.append(output.shape[1]))
    assert_right(layer, form, device)
    assert seen[0] == WIDTH


@pytest.mark.parametrize(
    ("form", "shapes"),
    [
        ("default", {"gate_up_proj": (4, 48, 16), "down_proj": (4, 16, 24)}),
        (
            "ungated",
            {"up_proj": (4, 24, 16), "down_proj": (4, 16, 24)}
            | {"up_proj_bias": (4, 24), "down_proj_bias": (4, 16)},
        ),
        (
            "learnable",
            {"gate_up_proj": (4, 48, 16), "down_proj": (4, 16, 24), "activation.beta": (24,)},
        ),
    ],
)
def test_the_state_dict(form, shapes):
    assert {k: v.shape for k, v in layer_of(form, "cpu").state_dict().items()} == shapes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("nemotron_h", {"activation": "relu_sq"}),
        ("gpt_oss", {"activation": fa.swiglu_oai.bind(limit=7.0), "layout": "interleaved"}),
    ],
)
def test_it_loads_transformers_experts(family, options, device):
    families = pytest.importorskip("tests.patching.families", reason="needs transformers")
    stock = families.tiny_experts(family).to(device)
    layer = fa.nn.Experts(4, 64, 48, bias=stock.has_bias, device=device, **options)
    state = stock.state_dict()
    if stock.is_transposed:
        with pytest.raises(RuntimeError, match="size mismatch"):
            layer.load_state_dict(state)
        state = {name: value.mT if value.ndim == 3 else value for name, value in state.items()}
    layer.load_state_dict(state)
    inputs = families.routed(stock)
    assert families.worst_error([layer(*inputs)], [stock(*inputs)]) < 1e-5


def test_from_the_meta_device_each_expert_starts_as_a_linear_layer_does(device):
    layer = fa.nn.Experts(8, 400, 100, bias=True, device="meta", dtype=torch.bfloat16)
    x, ids = torch.empty(3, 400).to(layer.down_proj), torch.empty(3, 2, device="meta").long()
    assert layer(x, ids, ids.float()).shape == x.shape
    layer.to_empty(device=device).reset_parameters()
    for name, parameter in layer.named_parameters():
        limit = 0.1 if "down" in name else 0.05
        assert parameter.dtype == torch.bfloat16
        assert parameter.abs().max().item() == pytest.approx(limit, rel=0.01)
        assert parameter.float().std().item() == pytest.approx(limit / 3**0.5, rel=0.05)


@pytest.mark.parametrize("form", ["default", "clamped", "torchs_glu", "learnable"])
def test_pickles_and_copies(form, device):
    layer = layer_of(form, device)
    assert b"cfused_act.nn\nExperts\n" in pickle.dumps(layer, protocol=2)
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert repr(twin) == repr(layer)
        assert_right(twin, form, device)


def test_its_repr():
    assert repr(layer_of("up_first", "cpu")) == (
        "Experts(4, 16, 24, activation='reglu', recompute=True, layout='up_gate')"
    )


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("form", ["clamped", "learnable"])
def test_torch_compile_has_no_graph_break(form, device):
    layer = layer_of(form, device)
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_right(layer, form, device)


def test_patch_has_nothing_to_say_of_it():
    with pytest.warns(UserWarning, match="nothing to fuse"):
        assert fa.patch(layer_of("default", "cpu")).skipped == {}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "swish_glu"}, ValueError, "Unknown activation"),
        ({"layout": "gateup"}, ValueError, "Experts: layout must be"),
        ({"activation": fa.nn.SwiGLU(layout="up_gate")}, ValueError, "that layout too"),
        ({"activation": scaled_gate.bind(beta=torch.ones(()))}, TypeError, r"Pass op\.module"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fa.nn.Experts(EXPERTS, HIDDEN, WIDTH, **options)
