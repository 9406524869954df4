"""Each form of our MLP beside its stock twin, and how the two are compared."""

import pytest
import torch
from torch import nn

import fused_act as fa


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(16, 24), nn.Linear(16, 24)
        self.down_proj, self.act = nn.Linear(24, 16), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class Ungated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.act = nn.Linear(16, 24), nn.Linear(24, 16), nn.ReLU()

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class ByMLP(Gated):
    def forward(self, x):
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        weights, biases = (gate.weight, up.weight), (gate.bias, up.bias)
        return fa.mlp(x, weights, down.weight, biases, down.bias, activation="swiglu")


class ByLinearAct(Ungated):
    def forward(self, x):
        return self.fc2(fa.linear_act(x, self.fc1.weight, self.fc1.bias, activation="relu"))


def patched(kind):
    module = kind()
    assert fa.patch(module).patched == [""]
    return module


FORMS = {
    "mlp": (Gated, ByMLP),
    "linear_act": (Ungated, ByLinearAct),
    "gated_layer": (Gated, lambda: fa.nn.GatedMLP(16, 24, bias=True)),
    "layer": (Ungated, lambda: fa.nn.MLP(16, 24, "relu")),
    "patched_gated": (Gated, lambda: patched(Gated)),
    "patched": (Ungated, lambda: patched(Ungated)),
}


def _twins(request, device):
    stock, ours = (make().to(device) for make in FORMS[request.param])
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def twins_fixture():
    return pytest.fixture(_twins, params=FORMS, name="twins")


def assert_alike(twins, observe, **tolerances):
    """`observe` takes a module and an input. Returns what it gave for ours."""
    x = torch.randn(2, 5, 16, device=next(twins[0].parameters()).device)
    expected, result = (observe(module, x.clone().requires_grad_()) for module in twins)
    torch.testing.assert_close(result, expected, **tolerances or {"rtol": 1e-4, "atol": 1e-5})
    return result


def gradients(module, x, value):
    return torch.autograd.grad(value.square().sum(), [x, *module.parameters()])
