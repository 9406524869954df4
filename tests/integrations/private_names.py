"""Uses fused_act in forks, in each of which some private names of torch are missing.

They are hidden from us alone, since this version of torch still needs them. `test_structure.py`
checks that we have no other way to them.
"""

import copy
import os
import sys
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
import wrapt
from torch import nn
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(8, 16), nn.Linear(8, 16)
        self.down_proj = nn.Linear(16, 8)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def assert_alike(ours, stock, *tensors):
    """In float32, the result and every gradient."""

    def step(function):
        y = function(*tensors)
        own = function.parameters() if isinstance(function, nn.Module) else ()
        return y, torch.autograd.grad(y, [*tensors, *own], torch.arange(y.numel()).view_as(y).cos())

    torch.testing.assert_close(step(ours), step(stock))


def random(*shape):
    return (torch.randn(shape) / 2).requires_grad_()


def elementwise(fa):
    x, up = random(3, 8), random(3, 8)
    assert_alike(fa.swiglu, lambda x, up: F.silu(x) * up, x, up)

    def formula(x):
        kinks = F.leaky_relu(x, 0.3) + F.hardtanh(x, -0.2, 0.4) + x.clamp(max=0.1) + x.relu()
        return kinks + F.selu(x) + F.gelu(x) + F.gelu(x, approximate="tanh")

    assert_alike(fa.define(formula), formula, x)
    scaled = fa.define(lambda x, *, factor=2.0: factor * x, name="formula")  # another schema
    assert_alike(lambda x: scaled(x, factor=3.0), lambda x: 3 * x, x)


def transforms(fa):
    x = torch.randn(3)

    def derivatives(f):
        def tangent(f):
            return lambda x: jvp(f, (x,), (torch.ones_like(x),))[1]

        return vmap(grad(grad(f)))(x), tangent(tangent(tangent(f)))(x), tangent(vmap(grad(f)))(x)

    torch.testing.assert_close(derivatives(fa.silu), derivatives(lambda x: x * x.sigmoid()))
    straight = fa.define(lambda x: x.round(), name="straight", backward=lambda grad, x: 2 * grad)
    assert torch.autograd.grad(straight(x.requires_grad_()).sum(), x)[0].tolist() == [2, 2, 2]
    if sys.modules["fused_act.internals.pytorch"].SINGLE_LEVEL.active:
        assert vmap(grad(straight))(x).tolist() == [2, 2, 2]
    else:
        with pytest.raises(NotImplementedError, match="would miss the formula's own backward"):
            vmap(grad(straight))(x)


def mlps(fa):
    def plain(x, w_in, w_out, a, b):
        return F.silu(x @ w_in.T + x @ a.T @ b.T) @ w_out.T

    def adapted(x, w_in, w_out, a, b):
        return fa.mlp(x, w_in, w_out, activation="silu", lora_in=fa.LoRA(a, b))

    x, ids = random(3, 8), torch.tensor([[0], [1], [0]])
    for _ in range(3):  # later calls take a plan
        assert_alike(adapted, plain, x, random(16, 8), random(8, 16), random(2, 8), random(16, 2))

    def looped(x, scale, w_in, w_out):
        return scale * torch.stack([w_out[e] @ F.silu(w_in[e] @ t) for t, (e,) in zip(x, ids)])

    def experts(x, *tensors):
        return fa.moe(x, ids, *tensors, activation="silu")

    assert_alike(experts, looped, x, random(3, 1), random(2, 16, 8), random(2, 8, 16))


def models(fa):
    stock, x = Llama(), random(3, 8)
    patched, layer = copy.deepcopy(stock), fa.nn.GatedMLP(8, 16, bias=True)
    layer.load_state_dict(stock.state_dict())
    fa.patch(patched)
    for model in (patched, layer):
        assert_alike(model, stock, x)
        with torch.autocast("cpu"):
            assert model(x).dtype == torch.bfloat16
        assert_alike(
            lambda x, model=model: checkpoint(model, x, use_reentrant=False), lambda x: stock(x), x
        )
    both, twice = (
        nn.Sequential(patched, layer, fa.nn.SiLU()),
        nn.Sequential(stock, copy.deepcopy(stock), nn.SiLU()),
    )
    assert_alike(torch.compile(both, fullgraph=True), twice, x)
    assert_alike(torch.compile(stock, fullgraph=True, backend="fused_act"), stock, x)
    exported = torch.export.export(both, (x,)).module()
    torch.testing.assert_close(exported(x), twice(x))


def hide(*paths):
    """Call it before fused_act is imported."""

    def replace(optional):
        look_up = optional.look_up
        optional.look_up = lambda each: look_up(each + "_is_gone" * (each in paths))

    wrapt.register_post_import_hook(replace, "fused_act.internals.optional")


def _without(*paths):
    hide(*paths)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fused_act as fa
        from fused_act.internals.optional import Integration

        for use in (elementwise, transforms, mlps, models):
            use(fa)
        owners = [each for each in Integration.every if {*paths} & {*each.paths}]
        assert [each.works() for each in owners] == [False] * len(paths)
    ours = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert sorted(text.partition(" (")[0] for text in ours) == sorted(o.message for o in owners)


def _in_a_fork(function, *arguments):
    if not (child := os.fork()):
        torch.set_num_threads(1)  # or new threads race to replace torch's pool, and abort
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def failures(groups):
    """The groups of names without which something is wrong. fused_act must not be imported yet."""
    assert "fused_act" not in sys.modules
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Once for all forks, torch imports and prepares its compiler. No fork could follow a backward.
    with torch.no_grad():
        torch.compile(Llama())(random(3, 8))
    torch.export.export(Llama(), (random(3, 8),))
    torch.compiler.reset()
    return [paths for paths in groups if not _in_a_fork(_without, *paths)]
