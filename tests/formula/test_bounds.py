"""At a clamp's bound the gradient is the installed torch's, which depends on the spelling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.compiler.cases import Pass, assert_same, results


def oai(gate, up):
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# Each takes the gate, the up and a learnable bound.
SPELLINGS = {
    "gpt_oss": lambda g, u, _: oai(g.clamp(min=None, max=7.0), u.clamp(min=-7.0, max=7.0)),
    "one_sided": lambda g, u, _: F.silu(g.clamp_max(2)) * u.clamp_min(-2).clamp_max(2),
    "hardtanh": lambda g, u, _: F.silu(g.clip(max=2)) * F.hardtanh(u, -2, 2),
    "relu": lambda g, u, _: g.clamp(min=0) * u,
    "relu6": lambda g, _, __: F.relu6(g),
    "relu6_by_clamp": lambda g, _, __: g.clamp(0, 6),
    "relu6_by_both": lambda g, _, __: F.relu(g).clamp(max=6),
    "hardswish": lambda g, _, __: F.hardswish(g),
    "hardswish_by_relu6": lambda g, _, __: g * F.relu6(g + 3) / 6,
    "hardswish_by_clamp": lambda g, _, __: g * (g + 3).clamp(0, 6) / 6,
    "gelu_10": lambda g, _, __: torch.clip(F.gelu(g), -10, 10),
    "extrema": lambda g, u, bound: torch.minimum(g, bound) * torch.maximum(u, -bound),
    "tensors": lambda g, u, bound: g.clamp_max(bound) * u.clamp(-bound, bound),
}


class Block(nn.Module):
    """Its first projections give their input, and that input reversed."""

    def __init__(self, activation):
        super().__init__()
        self.activation, self.bound = activation, nn.Parameter(torch.tensor(2.0))
        self.gate, self.up, self.down = (nn.Linear(24, 24, bias=False) for _ in range(3))
        self.gate.weight.data, self.up.weight.data = torch.eye(24), torch.eye(24).flip(0)


def block(name):
    class Gated(Block):
        def forward(self, x):
            return self.down(self.activation(self.gate(x), self.up(x), self.bound))

    class Plain(Block):
        def forward(self, x):
            return self.down(self.activation(self.gate(x), None, None))

    is_plain = name.startswith(("relu6", "hardswish", "gelu"))
    return (Plain if is_plain else Gated)(SPELLINGS[name])


def step(module, run, device):
    integers = torch.arange(-12.0, 12, device=device)
    x = torch.stack([integers.roll(shift) for shift in range(5)]).requires_grad_()
    return results(run, [x]) + [each.grad for each in module.parameters()]


@pytest.mark.parametrize("way", ["patch", "compile"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_fused_block_has_torchs_gradient(name, way, device, no_compiled_graphs):
    stock = block(name).to(device)
    ours, backend = copy.deepcopy(stock), Pass()
    run = ours if way == "patch" else torch.compile(ours, backend=backend, fullgraph=True)
    report = str(fa.patch(ours)) if way == "patch" else ""
    assert_same(step(ours, run, device), step(stock, stock, device))
    label = {"gpt_oss": "swiglu_oai(limit=7.0)", "one_sided": "swiglu(limit=2.0)"}.get(name, "")
    assert f"{label}, with both projections" in report + backend.outcome.log


def by_floats(x, *, bound=2.0):
    return x.clamp(-bound, 2 * bound) + 2 * x.clamp_max(bound + 1) + 4 * torch.clamp_min(x, bound)


def by_constant_tensors(x):
    return x.clamp(min=torch.zeros_like(x)) + 2 * x.clamp_max(torch.ones_like(x))


@pytest.mark.parametrize("formula", [by_floats, by_constant_tensors])
def test_a_defined_op_tells_a_float_from_a_tensor(formula, backend, device):
    x = torch.tensor([*range(-3, 6), torch.nan], device=device, requires_grad=True)
    ours, theirs = fa.define(formula)(x), formula(x)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))
