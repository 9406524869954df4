"""A patched module does what the stock one does, however its forward is written."""

import copy
import math
import os
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from tests.patching.awkward import Awkward, assert_alike, gated, mlp, twins
from tests.patching.blocks import fused_calls

CALLS = []


@pytest.fixture
def x(device):
    return 3 * torch.randn(200, 8, device=device, dtype=torch.float64)


def around(activation):
    return lambda m, x: m.c(activation(m.a(x)))


def written_before(m, x):
    h = m.a(x)
    g = torch.sigmoid(h)
    d = m.drop_in_place(h)
    return m.c(g * m.b(x)) + d


def written_after(m, x):
    h = m.a(x)
    y = m.c(torch.sigmoid(h) * m.b(x))
    return y + h.mul_(2)


def written_through_a_view(m, x):
    both = m.packed(x)
    g = torch.tanh(both[..., :8])
    both[..., :4] = 0
    return m.c(g + both[..., 8:]) + both.sum()


def in_place_and_reused(m, x):
    h = m.a(x)
    return m.c(F.relu(h, True)) + h


def in_place_and_squared(m, x):
    h = m.a(x)
    return m.c(F.leaky_relu(h, 0.1, inplace=True) * h)


def buffer_written(m, x):
    y = m.c(F.silu(m.a(x) + m.mask))
    m.mask.mul_(0.5)
    return y


def dtype_in_a_table(m, x):
    return mlp(m, x) * {torch.float64: 2}.get(x.dtype, 1)


def dtype_tested_and_used(m, x):
    dtype = x.dtype
    return mlp(m, x).to(dtype) * (2 if dtype is torch.float64 else 1)


def caught(m, x):
    try:
        x = x.view(200, 8) * 2
    except RuntimeError:
        x = x * 3
    return mlp(m, x)


def matched(m, x):
    match x:
        case torch.Tensor():
            return mlp(m, x) * 2
    return mlp(m, x)


class WithBias(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


def optional_bias(m, x):
    h, bias = m.other(x)
    return mlp(m, h if bias is None else h + bias)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def state_after_a_call(m, x):
    y = mlp(m, m.other(x))
    return y * m.other.calls


class CalledTwice(nn.SiLU):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.silu(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def bump(h):
    return 3 * F.relu(1e-2 - (h - 1.2345).abs())


BODIES = {
    "some_rows": gated(lambda both: both[..., :128, :].chunk(2, -1)),
    "last_row": gated(lambda both: both[-1:].chunk(2, -1)),
    "every_other_row": gated(lambda both: (both[::2, :8], both[::2, 8:])),
    "rows_by_width": gated(lambda both: both[: both.shape[-1]].chunk(2, -1)),
    "shifted_halves": gated(lambda both: (both[..., 1:9], both[..., 8:])),
    "up_in_even_columns": gated(
        lambda both: ((pair := both.unflatten(-1, (-1, 2)).unbind(-1))[1], pair[0])
    ),
    "unflattened_rows": gated(lambda both: both[..., :8].unflatten(0, (2, -1)).unbind(0)),
    "unbound_across": lambda m, x: (
        F.silu((parts := m.packed(x).unflatten(-1, (2, -1)).unbind(-1))[0]) * parts[1]
    ),
    "two_of_four": lambda m, x: (
        F.silu((parts := m.packed(x).unflatten(-1, (4, -1)).unbind(-2))[0]) * parts[1]
    ),
    "on_one_device": lambda m, x: mlp(m, x) * (2 if x.device.type == "cuda" else 1),
    "written_before": written_before,
    "written_after": written_after,
    "written_through_a_view": written_through_a_view,
    "in_place_and_reused": in_place_and_reused,
    "in_place_and_squared": in_place_and_squared,
    "buffer_written": buffer_written,
    "result_written": lambda m, x: m.c(m.drop_in_place(m.a(x).clamp(min=0))),
    "tanh_written": lambda m, x: m.c(m.drop_in_place(2 * torch.sigmoid(2 * m.a(x)) - 1)),
    "type_is": lambda m, x: mlp(m, x) * (2 if type(m.b) is nn.Linear else 1),
    "type_equals": lambda m, x: mlp(m, x) * (2 if type(m.b) in (nn.Linear,) else 1),
    "class_name": lambda m, x: mlp(m, x) * len(m.b.__class__.__name__),
    "printed": lambda m, x: mlp(m, x) * len(f"{m.b}"),
    "same_child": lambda m, x: mlp(m, x) * (2 if m.a is m.a else 1),
    "equal_child": lambda m, x: mlp(m, x) * (2 if m.a in (m.a, m.b) else 1),
    "same_tensor": lambda m, x: mlp(m, x) * (2 if m.drop(x) is x else 1),
    "has_attribute": lambda m, x: mlp(m, x) * (2 if hasattr(x, "anything") else 1),
    "no_history": lambda m, x: mlp(m, x) * (2 if x.grad_fn is None else 1),
    "is_tensor": lambda m, x: mlp(m, x) * (2 if torch.is_tensor(x) else 1),
    "dtype_in_a_table": dtype_in_a_table,
    "dtype_tested_and_used": dtype_tested_and_used,
    "caught": caught,
    "matched": matched,
    "optional_bias": (optional_bias, {"other": WithBias(8, 8)}),
    "state_after_a_call": (state_after_a_call, {"other": Counting()}),
    "message_as_a_value": lambda m, x: mlp(m, x) * (2 if "200" in str(x.shape) else 1),
    "very_many_rows": gated(lambda both: both[:10_000_000].chunk(2, -1)),
    "own_call": (mlp, {"act": CalledTwice()}),
    "own_backward": around(Reversed.apply),
    "narrow_bump": around(lambda h: F.silu(h) + bump(h)),
    "narrow_hole": around(lambda h: torch.where((h - 1.2345).abs() < 1e-2, 0, F.gelu(h))),
    "detached_input": lambda m, x: m.c(F.silu(m.a(x)) * m.b(x).detach()),
    "detached_parameter": lambda m, x: m.c(F.silu(m.a(x) * m.alpha.detach())),
    "compared_only": lambda m, x: m.c(torch.where(m.b(x) > 0, F.silu(m.a(x)), 0)),
    "compared_parameter": lambda m, x: m.c(F.silu(h := m.a(x)) * (h > m.alpha)),
    "times_its_width": around(lambda h: F.silu(h) * h.shape[-1]),
    "noise": lambda m, x: mlp(m, x + torch.randn_like(x)),
    "coin": lambda m, x: mlp(m, x) * (2 if torch.rand(()) > 0.5 else 1),
}


@pytest.mark.parametrize("name", BODIES)
def test_an_awkward_forward(name, x):
    body, members = BODIES[name] if isinstance(BODIES[name], tuple) else (BODIES[name], {})
    stock, patched, _ = twins(Awkward(body, **copy.deepcopy(members)).to(x))
    assert assert_alike(stock, patched, x) == 4


@pytest.mark.parametrize(
    "activation",
    [
        lambda h: torch.where(torch.isfinite(h), F.silu(h), 0),
        lambda h: torch.where(torch.isnan(h), 0, F.relu(h)),
        lambda h: torch.where(h > 0, h, 0),
        lambda h: torch.where(h.abs() > 1e200, 0, F.gelu(h)),
        lambda h: F.relu(h) + 0 * h,
    ],
)
def test_inputs_that_are_huge_or_not_finite(activation, x):
    stock, patched, _ = twins(Awkward(lambda m, x: activation(m.a(x))).to(x))
    x[:5, 0] = torch.tensor([math.inf, -math.inf, math.nan, 1e250, -1e250])
    torch.testing.assert_close(patched(x), stock(x), equal_nan=True)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: CALLS.append(1) or mlp(m, x),
        lambda m, x: print(end="") or mlp(m, x),
        lambda m, x: mlp(m, x) * float(os.environ.get("GAIN", "1")),
        lambda m, x: mlp(m, x) * (time.time() > 0),
        lambda m, x: mlp(m, x) * (2 if torch.compiler.is_compiling() else 1),
        lambda m, x: mlp(m, x) * (np.random.rand() < 2),
    ],
)
def test_a_forward_that_reaches_outside_is_left_alone(body):
    report = twins(Awkward(body))[2]
    assert (report.patched, list(report.skipped), CALLS) == ([], [""], [])


def test_a_block_that_runs_in_both_modes_inside_one_checkpoint(x):
    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Awkward(lambda m, x: F.dropout(mlp(m, x), 0.5, m.training))

        def both(self, x):
            with torch.no_grad():
                target = self.block.eval()(x)
            return self.block.train()(x) - target

        def forward(self, x):
            return checkpoint(self.both, x, use_reentrant=False)

    stock, patched, report = twins(Distilled().to(x))
    assert report.patched == ["block"]
    assert assert_alike(stock, patched, x) == 4


def test_a_hook_sees_what_an_in_place_activation_writes(x):
    seen = []
    stock, patched, _ = twins(Awkward(lambda m, x: m.c(F.relu(m.a(x), inplace=True))).to(x))
    for module in (stock, patched):
        module.a.register_forward_hook(lambda _, x, y: seen.append(y))
        module(x)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize(
    "take",
    [
        lambda both: both.split(8, dim=-1),
        lambda both: both.chunk(2, both.ndim - 1),
        lambda both: torch.split(both, [8, 8], -1),
        lambda both: both.split(both.size(-1) // 2, -1),
        lambda both: torch.tensor_split(both, 2, dim=-1),
        lambda both: torch.chunk(both, chunks=2, dim=-1),
        lambda both: (both.narrow(-1, 8, 8), both.narrow(-1, 0, 8)),
        lambda both: (both[..., 8:], both[..., 0:8]),
        lambda both: (both[..., 0::2], both[..., 1::2]),
        lambda both: both.unflatten(-1, (2, -1)).unbind(-2),
        lambda both: both.unflatten(-1, (2, 8)).unbind(dim=-2),
        lambda both: both.unflatten(-1, (2, both.shape[-1] // 2)).unbind(-2),
        lambda both: torch.unbind(torch.unflatten(both, -1, [-1, 2]), -1),
        lambda both: both.unflatten(dim=-1, sizes=(8, 2)).unbind(-1),
        lambda both: ((halves := both.unflatten(-1, (2, -1)).unbind(-2))[1], halves[0]),
    ],
)
def test_every_plain_way_to_halve_a_tensor_is_fused(take, x):
    stock, patched, _ = twins(Awkward(gated(take)).to(x))
    assert fused_calls(patched, x) == ["mlp"]
    assert assert_alike(stock, patched, x) == 4


@pytest.mark.parametrize(
    "holds",
    [
        lambda sizes: all(size > 0 for size in sizes),
        lambda sizes: any(size > 1 for size in sizes),
        lambda sizes: tuple(size + 1 for size in sizes) == (2, 3),
        lambda sizes: list(size + 1 for size in sizes) == [2, 3],  # noqa: C400
        lambda sizes: sum([2 * size for size in sizes[:1]]) == 2,
    ],
)
def test_a_built_in_that_python_inlines_is_followed(holds, x):
    module = Awkward(lambda m, x: mlp(m, x) if holds(m.sizes) else 2 * mlp(m, x)).to(x)
    module.sizes = 1, 2
    stock, patched, _ = twins(module)
    assert fused_calls(patched, x) == ["mlp"]
    stock.sizes = patched.sizes = 0, 0
    torch.testing.assert_close(patched(x), stock(x))


def test_patching_runs_no_parametrization(x):
    module = Awkward(lambda m, x: mlp(m, x) @ m.packed.weight.T)
    nn.utils.parametrizations.spectral_norm(module.packed)
    stock, patched, _ = twins(module.to(x))
    assert assert_alike(stock, patched, x) == 4


def test_another_thread_may_draw_random_numbers_meanwhile():
    model = nn.ModuleList(
        Awkward(lambda m, x, p=0.1 * i: m.c(F.dropout(F.gelu(m.a(x)), p))) for i in range(1, 6)
    )
    drawn, done = [], threading.Event()

    def draw():
        while not done.wait(1e-4):
            drawn.append(torch.rand((), dtype=torch.float64))
            np.random.rand()

    torch.manual_seed(3)
    thread = threading.Thread(target=draw)
    thread.start()
    try:
        report = fa.patch(model)
    finally:
        done.set()
        thread.join()
    assert len(report.patched) == 5
    torch.manual_seed(3)
    assert drawn == [torch.rand((), dtype=torch.float64) for _ in drawn] != []


def test_an_op_that_patch_makes_has_one_name_in_every_process(python):
    program = """
        import torch, fused_act as fa
        from torch import nn
        model = nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 8))
        fa.patch(model)
        print([name for name in dir(torch.ops.fused_act_user) if name.startswith("patched")])
    """
    first, second = (python(program, PYTHONHASHSEED=seed) for seed in (1, 2))
    assert first == second != "[]"


def test_autocast_widens_a_result_as_it_does_pytorchs(device):
    module = Awkward(lambda m, x: F.softplus(m.a(x)) + F.relu(m.b(x)).square().reciprocal().tanh())
    for body in (module.body, lambda m, x: F.relu(m.a(x)).square()):
        stock, patched, _ = twins(Awkward(body).to(device))
        x = torch.randn(4, 8, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            torch.testing.assert_close(patched.float()(x), stock.float()(x), rtol=0.02, atol=0)
