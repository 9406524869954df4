"""To the rest of PyTorch, our linear functions, layers and patched blocks behave as F.linear."""

import contextlib
import copy
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fused_act as fa
from tests.mlps import Calls

pytestmark = pytest.mark.dispatch
aten = torch.ops.aten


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
each_module = pytest.mark.parametrize("twins", [*FORMS][2:], indirect=True)


@pytest.fixture(params=FORMS)
def twins(request, device):
    stock, ours = (make().to(device) for make in FORMS[request.param])
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def assert_alike(twins, observe, **tolerances):
    """`observe` takes a module and an input. Returns what it gave for ours."""
    x = torch.randn(2, 5, 16, device=next(twins[0].parameters()).device)
    expected, result = (observe(module, x.clone().requires_grad_()) for module in twins)
    torch.testing.assert_close(result, expected, **tolerances or {"rtol": 1e-4, "atol": 1e-5})
    return result


def gradients(module, x, value):
    return torch.autograd.grad(value.square().sum(), [x, *module.parameters()])


class Gemms(Calls):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        name = function.__name__.partition(".")[0]
        self.count += name in ("mm", "addmm", "addmm_", "mlp") or name.startswith("_mlp_backward")
        self.count += 2 * (name == "_paired_matmul")
        if name in ("linear_act", "_linear_act_for_backward", "mlp"):
            weights = args[1 : 4 if name != "mlp" else 6 : 2 if name != "mlp" else 4]
            self.count += sum(weight is not None for weight in weights)
        return super().__torch_dispatch__(function, types, args, kwargs)


def test_assigning_to_data_does_not_reach_the_backward(twins):
    def observe(module, x):
        value = module(x)
        for tensor in (x, *module.parameters()):
            tensor.data = -tensor.data
        return gradients(module, x, value)

    assert_alike(twins, observe)


@pytest.mark.parametrize("grad", [True, False])
def test_autocast_casts_each_weight_once(twins, grad, device):
    def observe(module, x):
        with torch.autocast(device.type, torch.bfloat16), torch.set_grad_enabled(grad):
            with Calls() as calls:
                values = [module(x.detach().bfloat16()) for _ in range(4)]
            with Calls() as again:  # the cache is the one that F.linear uses
                F.linear(x.bfloat16(), next(module.parameters()))
        return calls.names.count("_to_copy"), again.names.count("_to_copy"), values[0].requires_grad

    assert_alike(twins, observe)


def test_calls_under_autocast_save_one_copy_of_each_weight(twins, device):
    def observe(module, x):
        saved = []
        with (
            torch.autocast(device.type, torch.bfloat16),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        ):
            value = sum(module(x).float() for _ in range(4))
        copies = {t.data_ptr() for t in saved if t.numel() == 16 * 24}
        return len(copies), [g / g.norm() for g in gradients(module, x, value)]

    assert_alike(twins, observe, rtol=0, atol=5e-3)


def test_a_new_autocast_block_sees_new_weights(twins, device):
    def observe(module, x):
        values = []
        for _ in range(2):
            with torch.autocast(device.type, torch.bfloat16):
                values.append(module(x))
            with torch.no_grad():
                next(module.parameters()).neg_()
        return values

    assert_alike(twins, observe, rtol=0.02, atol=5e-3)


@pytest.mark.parametrize("requested", [[0], [1], [2], [-2], [-1], [0, -2]], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_backward_computes_only_what_is_asked_for(twins, requested, accumulate):
    counts = []

    def observe(module, x):
        loss, leaves = module(x).square().sum(), [[x, *module.parameters()][i] for i in requested]
        with Gemms() as gemms:
            found = (
                loss.backward(inputs=leaves) if accumulate else torch.autograd.grad(loss, leaves)
            )
        counts.append(gemms.count)
        return found or [leaf.grad for leaf in leaves]

    assert_alike(twins, observe)
    assert counts[1] == counts[0]


@pytest.mark.parametrize("frozen", [0, 2], ids=["trainable", "last_frozen"])
def test_pipelinings_split_backward(twins, frozen):
    def observe(module, x):
        parameters = list(module.parameters())
        trainable = parameters[: len(parameters) - frozen]
        for parameter in parameters[len(trainable) :]:
            parameter.requires_grad_(False)
        loss = module(x).square().sum()  # which alone holds the graph, until it is detached
        with Gemms() as first:
            found, groups = stage_backward_input([loss], None, [x], iter(trainable))
        with Gemms() as second:
            stage_backward_weight(iter(trainable), groups)
        return first.count, second.count, found, [parameter.grad for parameter in trainable]

    assert assert_alike(twins, observe)[0] in (2, 3)


def test_a_retained_graph_is_freed_with_its_results(twins):
    def observe(module, x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(weakref.ref(held := t.detach())) or held, lambda t: t
        ):
            loss = module(x).square().sum()
        found = torch.autograd.grad(loss, x, retain_graph=True)
        del loss
        return found, any(reference() is not None for reference in saved)

    assert_alike(twins, observe)


def test_offloading_frees_what_was_saved(twins):
    def observe(module, x):
        offloaded = []

        def pack(tensor):
            if tensor.numel() != 2 * 5 * 24:
                return tensor
            offloaded.append(weakref.ref(tensor.untyped_storage()))
            return tensor.detach().clone()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            value = module(x)
        return value, any(storage() is not None for storage in offloaded)

    assert_alike(twins, observe)


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("twins", ["gated_layer", "patched"], indirect=True)
def test_compiled_autograd_after_an_eager_forward(twins):
    def observe(module, x):
        loss = module(x).square().sum()
        with torch._dynamo.config.patch(compiled_autograd=module is twins[1]):
            torch.compile(lambda: loss.backward(), backend="aot_eager")()
        return [leaf.grad for leaf in (x, *module.parameters())]

    assert_alike(twins, observe)


def test_a_gradient_penalty(twins):
    def observe(module, x):
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return [leaf.grad for leaf in (x, *module.parameters())]

    assert_alike(twins, observe)


def test_an_input_that_f_linear_copies_may_be_written_to(twins):
    def observe(module, x):
        stream = (x * 1).transpose(0, 1)
        stream += module(stream)
        return gradients(module, x, stream)

    assert_alike(twins, observe)


def test_autocast_where_saved_tensors_hooks_are_off(twins, device):
    def observe(module, x):
        with torch.autograd.graph.disable_saved_tensors_hooks("off"), torch.autocast(device.type):
            return module(x)

    assert_alike(twins, observe, rtol=0.02, atol=5e-3)


def every_other_matmul():
    seen = {False: 0, True: 0}

    def policy(context, op, *args, **kwargs):
        seen[context.is_recompute] += op is aten.addmm.default
        return op is aten.addmm.default and seen[context.is_recompute] % 2 == 1

    return policy


@pytest.mark.parametrize(
    "policy", [lambda: [aten.mm.default, aten.addmm.default], every_other_matmul]
)
def test_a_selective_checkpoint_saves_our_matmuls(twins, policy):
    def observe(module, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy())
        with Gemms() as gemms:
            value = checkpoint(module, x, use_reentrant=False, context_fn=contexts)
            found = gradients(module, x, value)
        return gemms.count, found

    assert_alike(twins, observe)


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
    assert calls.ours[0] in ("linear_act", "_linear_act_for_backward")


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


@pytest.mark.parametrize("autocast", [False, True])
def test_enable_grad_inside_inference_mode(twins, autocast, device):
    def observe(module, x):
        module(x)
        casting = torch.autocast(device.type, torch.bfloat16, autocast)
        with torch.inference_mode(), torch.enable_grad(), casting:
            values = module(x), module(x * 1)
        return values, values[0].requires_grad

    assert_alike(twins, observe, **({"rtol": 0.02, "atol": 5e-3} if autocast else {}))


def test_recompute_inside_inference_mode(device):
    layer = fa.nn.GatedMLP(16, 24, recompute=True, device=device)
    x = torch.randn(3, 16, device=device)
    expected = layer(x).detach()
    for around in (contextlib.nullcontext, functools.partial(hook_on_a_child, layer)):
        with around(), torch.inference_mode(), torch.enable_grad():
            torch.testing.assert_close(layer(x * 1), expected)


@pytest.mark.usefixtures("no_compiled_graphs")
def test_a_compiled_jvp_leaves_later_calls_their_short_path(python):
    printed = python("""
        import sys, torch, fused_act as fa
        layer, x = fa.nn.GatedMLP(8, 16), torch.randn(3, 8, requires_grad=True)

        def ways_into_the_dispatcher():
            layer(x), fa.silu(x)
            names = []
            sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name))
            layer(x), fa.silu(x)
            sys.setprofile(None)
            return names.count("redispatch"), names.count("autograd_kernel")

        before = ways_into_the_dispatcher()
        jvp = lambda x: torch.func.jvp(fa.silu, (x,), (x,))
        torch.compile(jvp, backend="eager", fullgraph=True)(x.detach())
        print(before, ways_into_the_dispatcher())
    """)
    assert printed == "(0, 0) (0, 0)"
