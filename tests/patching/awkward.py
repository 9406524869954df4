"""Small modules that do awkward things, and all that a user could observe of one."""

import copy
import functools
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa


class Awkward(nn.Module):
    """Its forward is `body(self, x)`."""

    gain = 1.0

    def __init__(self, body, **members):
        super().__init__()
        self.body = functools.partial(body)  # A module's own closure would be left alone.
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.packed, self.adapters = nn.Linear(8, 16), nn.ModuleList()
        self.act, self.drop = nn.SiLU(), nn.Dropout(0.5)
        self.drop_in_place, self.norm = nn.Dropout(0.5, inplace=True), nn.BatchNorm1d(8)
        self.alpha = nn.Parameter(torch.rand(8) + 0.5)
        self.register_buffer("mask", torch.rand(8) + 0.5)
        for name, member in members.items():
            setattr(self, name, member)

    def helper(self, h):
        return self.act(h)

    @property
    def twice(self):
        return 2 * self.gain

    def forward(self, x):
        return self.body(self, x)


def mlp(m, x):
    return m.c(m.act(m.a(x)) * m.b(x))


def gated(take):
    def body(m, x):
        gate, up = take(m.packed(x))
        return m.c(F.silu(gate) * up)

    return body


def twins(module, **options):
    """The stock module, a patched copy, and the report."""
    stock = module.double()
    patched = copy.deepcopy(stock)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fa.patch found nothing|recompute=True has no effect")
        return stock, patched, fa.patch(patched, **options)


def observed(module, x, backward=True):
    """The result, the input afterwards, gradients (None too), buffers and the generator's state."""
    torch.manual_seed(1)
    leaf = x.clone().requires_grad_()
    given = leaf * 1
    with torch.set_grad_enabled(backward):
        value = module(given)
    leaves, gradients = [leaf, *(p for p in module.parameters() if p.requires_grad)], None
    if backward:
        gradients = torch.autograd.grad(value.square().sum(), leaves, allow_unused=True)
    return value, given, gradients, [*module.buffers()], torch.rand(2, device=x.device)


def assert_alike(stock, patched, x):
    """Wherever the stock module runs. Returns how many of the four runs did."""
    runs = 0
    for training, backward in ((True, True), (True, False), (False, True), (False, False)):
        try:
            expected = observed(stock.train(training), x, backward)
        except (RuntimeError, ValueError, IndexError):
            patched.load_state_dict(stock.state_dict())  # which may have been half updated
            continue
        result = observed(patched.train(training), x, backward)
        torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
        runs += 1
    return runs
