"""Generated modules give the stock values, gradients and buffers after fa.patch."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.patching.awkward import Awkward, assert_alike, twins

# A generated forward is a list of steps. Each takes two earlier values, and adds its result.
STEPS = {
    "a": lambda m, u, v: m.a(u),
    "b": lambda m, u, v: m.b(u),
    "c": lambda m, u, v: m.c(u),
    "act": lambda m, u, v: m.act(u),
    "gate": lambda m, u, v: m.act(u) * v,
    "mul": lambda m, u, v: u * v,
    "add": lambda m, u, v: u + v,
    "sigmoid": lambda m, u, v: torch.sigmoid(u),
    "clamp": lambda m, u, v: u.clamp(min=0),
    "halves": lambda m, u, v: F.silu((both := m.packed(u))[..., :8]) * both[..., 8:],
    "half": lambda m, u, v: m.packed(u)[..., 8:],
    "first_row": lambda m, u, v: u[:1],
    "view": lambda m, u, v: u[..., :],
    "same_dtype": lambda m, u, v: u.to(v.dtype),
    "detach": lambda m, u, v: u.detach(),
    "parameter": lambda m, u, v: u * m.alpha,
    "buffer": lambda m, u, v: u + m.mask,
    "update_buffer": lambda m, u, v: u + m.mask.mul_(0.9),
    "norm": lambda m, u, v: m.norm(u),
    "mean": lambda m, u, v: u - v.mean(),
    "dropout": lambda m, u, v: m.drop(u),
    "dropout_in_place": lambda m, u, v: m.drop_in_place(u),
    "relu_in_place": lambda m, u, v: F.relu(u, inplace=True),
    "add_in_place": lambda m, u, v: u.add_(1),
}


def generated(m, x):
    values = [x]
    for step, first, second in m.steps:
        values.append(step(m, values[first % len(values)], values[second % len(values)]))
    return m.c(values[-1]) + (values[m.extra % len(values)] if m.extra else 0)


LATER = [
    lambda m: None,
    lambda m: m.a.register_forward_hook(lambda _, x, y: 2 * y),
    lambda m: setattr(m, "b", m.a),
    lambda m: setattr(m, "a", nn.Identity()),
    lambda m: setattr(m, "act", nn.ReLU(inplace=True)),
    lambda m: setattr(m, "mask", m.mask > 1),
    lambda m: m.a.requires_grad_(False),
    lambda m: m.c.requires_grad_(False),
]
earlier = st.sampled_from([-1, -1, -1, -2, -2, -3, 0])
any_steps = st.lists(st.tuples(st.sampled_from([*STEPS]), earlier, earlier), max_size=2)


def test_generated_modules(device):
    fused = []

    @settings(max_examples=150)
    @given(any_steps, any_steps, any_steps, earlier, st.sampled_from(LATER), st.booleans())
    def compare(before, inside, after, extra, change, recompute):
        # Around the skeleton of an MLP, so that most have something to fuse.
        names = [*before, ("a", -1, 0), ("b", -2, 0), *inside, ("gate", -2, -1), *after]
        steps = [(STEPS[name], first, second) for name, first, second in names]
        torch.manual_seed(0)
        module = Awkward(generated, steps=steps, extra=extra).to(device)
        stock, patched, report = twins(module, recompute=recompute)
        change(stock), change(patched)
        runs = assert_alike(stock, patched, torch.randn(5, 8, device=device, dtype=torch.float64))
        fused.append(bool(report.patched and runs))

    compare()
    assert sum(fused) > len(fused) / 3
