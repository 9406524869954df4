"""Plain PyTorch MLPs for fa.patch, and how a patched one is compared with its stock twin."""

import contextlib
import copy
import functools
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from fused_act.backends import registry
from tests.support.calls import Calls

HIDDEN, WIDTH = 16, 24


class Block(nn.Module):
    """An MLP whose forward is `body(self, x)`."""

    def __init__(self, body, **members):
        super().__init__()
        self.body, self.limit = functools.partial(body), 7.0
        self.gate, self.up = nn.Linear(HIDDEN, WIDTH), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.packed, self.down = nn.Linear(HIDDEN, 2 * WIDTH), nn.Linear(WIDTH, HIDDEN)
        for name, member in ({"act": nn.SiLU()} | members).items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_alpha = nn.Parameter(torch.randn(WIDTH) * 0.3)

    def forward(self, x):
        alpha = self.log_alpha.exp()
        return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


def llama(m, x):
    return m.down(m.act(m.gate(x)) * m.up(x))


def up_first(m, x):
    return m.down(m.up(x) * F.gelu(m.gate(x), approximate="tanh"))


def ungated(m, x):
    return m.down(m.act(m.gate(x)))


def chunked(m, x):
    up, gate = m.packed(x).chunk(2, dim=-1)
    return m.down(up * m.act(gate))


def sliced(m, x):
    both = m.packed(x)
    half = both.shape[-1] // 2
    return m.down(m.act(both[..., :half]) * both[..., half:])


def by_position(m, x):
    gate, up = m.packed(x).chunk(2, 2)
    return m.down(m.act(gate) * up)


def gpt_oss(m, x):
    both = m.packed(x)
    gate, up = both[..., ::2].clamp(max=m.limit), both[..., 1::2].clamp(-m.limit, m.limit)
    return m.down((up + 1) * (gate * torch.sigmoid(gate * 1.702)))


def clamped_after(m, x):
    return m.down(m.act(m.gate(x)).clamp(max=m.limit) * m.up(x) * 0.5) * 3 + x


def far_clamp(m, x):
    return m.down((m.act(m.gate(x)) * m.up(x)).clamp(-6e4, 6e4))


def in_float32(m, x):
    gate = m.gate(x)
    return m.down((m.act(gate.float()) * m.up(x).float()).to(gate.dtype))


def straight_through(m, x):
    gate = m.gate(x)
    return m.down(gate * torch.sigmoid(gate).detach())


def with_between(m, x):
    return m.down(m.between(m.act(m.gate(x)) * m.up(x)))


def training_only(m, x):
    return m.down(F.dropout(F.relu(m.gate(x)).square(), 0.5, m.training))


def reused(m, x):
    gate = m.gate(x)
    return m.down(m.act(gate) * m.up(x)) + gate.mean()


def past_a_write(m, x):
    x = x * 1
    gate, other = m.gate(x), m.between(x)
    value = m.down(m.act(gate))
    value += other
    return value


BOTH, FIRST = "with both projections", "with the first projection"
BLOCKS = {
    "llama": (lambda: Block(llama), f"swiglu, {BOTH}"),
    "up_first": (lambda: Block(up_first), f"geglu, {BOTH}"),
    "chunked": (lambda: Block(chunked, act=nn.GELU()), f"geglu(approximate='none'), {BOTH}"),
    "sliced": (lambda: Block(sliced, act=F.relu), f"reglu, {BOTH}"),
    "by_position": (lambda: Block(by_position), "swiglu, alone"),
    "gpt_oss": (lambda: Block(gpt_oss), f"swiglu_oai(limit=7.0), {BOTH}"),
    "clamped_after": (lambda: Block(clamped_after), f"an op of silu, clamp, mul, {BOTH}"),
    "far_clamp": (lambda: Block(far_clamp), "an op of silu, mul, clamp"),
    "straight_through": (lambda: Block(straight_through), "an op of sigmoid, detach, mul"),
    "in_place": (lambda: Block(ungated, act=nn.ReLU(inplace=True)), f"relu, {BOTH}"),
    "snake": (lambda: Block(ungated, act=Snake()), f"an op of mul, sin, pow, truediv, add, {BOTH}"),
    "prelu": (lambda: Block(ungated, act=nn.PReLU()), f"an op of prelu, {BOTH}"),
    "norm": (lambda: Block(with_between, between=nn.LayerNorm(WIDTH)), f"swiglu, {FIRST}"),
    "dropout": (lambda: Block(with_between, between=nn.Dropout(0.5)), f"swiglu, {FIRST}"),
    "no_dropout": (lambda: Block(with_between, between=nn.Dropout(0.0)), f"swiglu, {BOTH}"),
    "training_only": (lambda: Block(training_only), f"relu_sq, {FIRST}"),
    "broadcast": (lambda: Block(llama, gate=nn.Linear(HIDDEN, 1)), "swiglu"),
    "reused": (lambda: Block(reused), "swiglu, alone"),
    "sequential": (
        lambda: nn.Sequential(
            *(nn.Linear(HIDDEN, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.ReLU6()),
            nn.Linear(WIDTH, HIDDEN),
        ),
        f"relu6, {BOTH}; gelu, {FIRST}",
    ),
}


def step(module, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    value = module(x)
    leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
    return value, torch.autograd.grad(value.square().sum(), leaves, materialize_grads=True)


def large_input(device):
    """It reaches the clamps."""
    return 15 * torch.randn(2, 5, HIDDEN, device=device, dtype=torch.float64)


def pair(make, x, **options):
    stock = make().to(x)
    patched = copy.deepcopy(stock)
    return stock, patched, fa.patch(patched, **options)


def assert_same(module, stock, x):
    torch.testing.assert_close(step(module, x), step(stock, x), rtol=1e-9, atol=1e-7)


def fused_calls(module, x):
    with frozen_calls(module) as calls:
        module(x)
    return calls.ours


def is_served(module, x):
    """Whether a repeated call takes no step of the general way."""
    files = set()
    for profiler in (None, lambda frame, *_: files.add(Path(frame.f_code.co_filename))):
        sys.setprofile(profiler)
        try:
            module(x)
        finally:
            sys.setprofile(None)
    ours = {file.name for file in files if file.is_relative_to(fa.__path__[0])}
    return "swap.py" in ours and not ours & {"forward.py", "entry.py"}


def assert_runs(module, x, calls):
    """Where the registry is active, it must also serve a module that is one GEMM op."""
    assert fused_calls(module, x) == calls
    if registry.load().module and calls == ["mlp"]:
        assert is_served(module, x)


def compiled_with_ops(module):
    """The module compiled whole, and a list that gets the names of our ops in each graph."""
    graphs = []

    def record(graph, _):
        graphs.append(re.findall(r"= torch\.ops\.fused_act\.(\w+)", graph.code))
        return graph

    return torch.compile(module, fullgraph=True, backend=record), graphs


@contextlib.contextmanager
def frozen_calls(module):
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    with Calls() as calls:
        yield calls
    for parameter in trainable:
        parameter.requires_grad_()


class Layer(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return x + self.mlp(x)
