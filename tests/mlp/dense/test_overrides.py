"""Whatever overrides or watches a stock MLP's calls has the same effect on ours."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_act as fa
from tests.mlp.dense.twins import FORMS, Gated, assert_alike, gradients, twins_fixture
from tests.support.calls import Calls

pytestmark = pytest.mark.dispatch
twins = twins_fixture()
each_module = pytest.mark.parametrize("twins", [*FORMS][2:], indirect=True)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


class Watching(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def overridden(owner, name):
    original = getattr(owner, name)

    def override(*args, **kwargs):
        return 2 * original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(original)(override))
        yield


def doubling_hook():
    return nn.modules.module.register_module_forward_hook(
        lambda module, _, y: 2 * y if isinstance(module, nn.Linear) else y
    )


def inside_and_after(context, call=lambda module: module):
    def observe(module, x):
        function, results = call(module), []
        for around in (context, contextlib.nullcontext, context):
            with around():
                with torch.no_grad():
                    results.append(function(x))
                value = function(x)
            results.append(gradients(module, x, value))
        assert not torch.allclose(results[0], results[2])
        return results

    return observe


@pytest.mark.parametrize("context", [Doubling, lambda: overridden(F, "linear")])
def test_whatever_replaces_f_linear_runs_until_it_is_removed(twins, context):
    assert_alike(twins, inside_and_after(context))


@each_module
@pytest.mark.parametrize(
    "context",
    [
        doubling_hook,
        *(functools.partial(overridden, nn.Linear, n) for n in ("forward", "__call__")),
    ],
)
def test_whatever_watches_linear_layers_sees_ours(twins, context):
    assert_alike(twins, inside_and_after(context))


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("twins", ["patched_gated"], indirect=True)
@pytest.mark.parametrize(
    ("owner", "name", "compiled"),
    [
        *[(nn.SiLU, "forward", False), (F, "silu", False), (torch.Tensor, "__mul__", False)],
        *[(nn.SiLU, "forward", True), (nn.Linear, "forward", True), (F, "linear", True)],
    ],
)
def test_a_patched_block_follows_overrides(twins, owner, name, compiled):
    def call(module):
        return torch.compile(module, backend="eager") if compiled and module is twins[1] else module

    assert_alike(twins, inside_and_after(lambda: overridden(owner, name), call))


@pytest.mark.parametrize(
    "what", [(nn.SiLU, "forward"), (F, "silu"), (torch.Tensor, "__mul__"), (F, "linear")]
)
@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
def test_an_override_that_is_older_than_the_patch(what, device):
    stock, x = Gated().to(device), torch.randn(3, 16, device=device)
    ours = copy.deepcopy(stock)
    with overridden(*what):
        fa.patch(ours)
        torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours(x), stock(x))


def test_a_default_device_does_not_stop_fusion(twins, device):
    with torch.device(device), Calls() as calls:
        twins[1](torch.ones(3, 16))
    assert calls.ours[0] in ("linear_act", "_linear_act_for_backward", "_mlp_forward_pass")


def hook_on_a_child(module):
    return next(c for c in module.children() if type(c) is nn.Linear).register_forward_hook(
        lambda *_: None
    )


@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize(
    "observer", [lambda _: FlopCounterMode(display=False), lambda _: Watching(), hook_on_a_child]
)
def test_an_observer_of_only_one_half_of_a_checkpoint(twins, observer, during):
    def observe(module, x):
        with observer(module) if during == "forward" else contextlib.nullcontext():
            loss = checkpoint(module, x, use_reentrant=False).square().sum()
        with observer(module) if during == "backward" else contextlib.nullcontext():
            loss.backward()
        return [leaf.grad for leaf in (x, *module.parameters())]

    assert_alike(twins, observe)


@pytest.mark.parametrize("watched", [0, 1])
@pytest.mark.parametrize("observer", [lambda _: Doubling(), hook_on_a_child])
def test_an_observer_of_one_of_two_calls_in_a_checkpoint(twins, observer, watched):
    def observe(module, x):
        def twice(x):
            for call in range(2):
                with observer(module) if call == watched else contextlib.nullcontext():
                    x = module(x)
            return x

        loss = checkpoint(twice, x, use_reentrant=False).square().sum()
        return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]

    assert_alike(twins, observe)


def test_recompute_inside_inference_mode(device):
    layer = fa.nn.GatedMLP(16, 24, recompute=True, device=device)
    x = torch.randn(3, 16, device=device)
    expected = layer(x).detach()
    for around in (contextlib.nullcontext, functools.partial(hook_on_a_child, layer)):
        with around(), torch.inference_mode(), torch.enable_grad():
            torch.testing.assert_close(layer(x * 1), expected)


def test_a_recomputed_layer_under_torch_func(device):
    layer, x = fa.nn.MLP(16, 8, recompute=True, device=device), torch.randn(16, device=device)
    layer.fc1.register_forward_hook(lambda *_: None)
    (expected,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(x), expected)
