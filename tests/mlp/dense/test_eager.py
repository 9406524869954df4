"""Eager calls of the linear functions skip the dispatcher, with no observable difference."""

import pytest
import torch
from torch.autograd import forward_ad

import fused_act as fa
from fused_act.backends import registry
from fused_act.ops.mlp import entry
from tests.mlp.dense.mlps import GELU, Network, shifted, step
from tests.support.calls import Calls
from tests.support.oracle import Case

pytestmark = pytest.mark.dispatch


@pytest.fixture
def dispatched(monkeypatch):
    """The ops that the functions call. A dispatch mode would itself make them do so."""
    names, call = [], entry.call_op
    monkeypatch.setattr(entry, "call_op", lambda *each: names.append("op") or call(*each))
    return names


@pytest.mark.parametrize("last", [False, True], ids=["linear_act", "mlp"])
@pytest.mark.parametrize("frozen", ["", "w b w_up b_up x", "w b w_up b_up x w_out b_out"])
@pytest.mark.parametrize(
    "network",
    [Network(), Network(form="interleaved", recompute=True), Network(GELU), Network(Case("tanh"))],
    ids=repr,
)
def test_the_same_bits_as_through_the_op(network, frozen, last, dispatched, backend, device):
    tensors = network.tensors(device, sizes=(2, 3, 16, 24), last=last)
    grad = torch.randn_like(network.eager(tensors))
    for _ in range(2):  # the first call makes the plan
        direct = step(network.ours, tensors, grad, frozen.split())
    assert not dispatched
    with Calls():
        through_op = step(network.ours, tensors, grad, frozen.split())
    assert dispatched
    torch.testing.assert_close(direct, through_op, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["function", "layer", "patched"])
def test_a_strided_input_takes_the_same_way_once(kind, dispatched, monkeypatch, device):
    stock = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))
    stock, x = stock.to(device), torch.randn(3, 16, device=device)[:, ::2]
    expected, layer = stock(x), fa.nn.MLP(8, 16)
    first, last = layer.fc1, layer.fc2 = stock[0], stock[2]
    fa.patch(stock)

    def function(x):
        return fa.mlp(x, first.weight, last.weight, first.bias, last.bias, activation="gelu")

    tries, make = [], entry._eager_function

    def counted(*arguments):
        return lambda operands: tries.append(operands) or make(*arguments)(operands)

    monkeypatch.setattr(entry, "_eager_function", counted)
    monkeypatch.setattr(entry, "_functions", type(entry._functions)())
    value = {"function": function, "layer": layer, "patched": stock}[kind](x)
    torch.testing.assert_close(value, expected)
    in_registry = kind == "patched" and registry.load().module  # which runs its whole forward
    assert (len(tries), dispatched) == (0 if in_registry else 1, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_an_mlp_under_autocast(dtype, dispatched, device):
    network = Network()
    tensors = network.tensors(device, dtype)
    grad = torch.randn_like(network.eager(tensors))
    with torch.autocast(device.type, torch.float16):
        direct = step(network.ours, tensors, grad)
        assert not dispatched
        with Calls():
            torch.testing.assert_close(direct, step(network.ours, tensors, grad), rtol=0, atol=0)
        assert direct["value"].dtype == network.eager(tensors).dtype


@pytest.mark.parametrize("name", ["x", "w_up", "b", "w_out"])
@pytest.mark.parametrize(
    "change", [torch._neg_view, shifted, lambda t: t.t().contiguous().t(), lambda t: 2 * t]
)
def test_a_plan_serves_only_tensors_like_its_own(name, change, backend, device):
    network = Network()
    tensors = network.tensors(device, sizes=(3, 16, 16))
    network.ours(tensors)
    tensors[name] = change(tensors[name])
    value = network.ours(tensors)
    with Calls():
        assert torch.equal(value, network.ours(tensors))


def test_a_plan_does_not_serve_a_transform_or_a_tangent(device):
    network = Network()
    tensors = network.tensors(device, torch.float64)
    network.ours(tensors)

    def observe(function):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(tensors["w"], tensors["w_up"])
            tangent = forward_ad.unpack_dual(function(tensors | {"w": dual})).tangent
        return tangent, torch.func.grad(lambda s: s * function(tensors).sum())(tensors["b"][0])

    torch.testing.assert_close(observe(network.ours), observe(network.eager))
    with pytest.raises(TypeError, match="to_dense"):
        network.ours(tensors | {"w": tensors["w"].to_sparse()})


@pytest.mark.filterwarnings("ignore:again is already defined")
def test_a_plan_serves_only_its_own_options_and_definition(device):
    x = torch.ones(1, 8, device=device)

    def value(activation):
        return fa.linear_act(x, x, activation=activation).item()

    def signed(x, *, zero=1.0):
        return x + 1 / zero

    op = fa.define(signed)
    assert (value(op.bind(zero=0.0)), value(op.bind(zero=-0.0))) == (torch.inf, -torch.inf)
    assert value(fa.define(lambda x: 2 * x, name="again")) == 16
    assert value(fa.define(lambda x: 3 * x, name="again")) == 24


def test_a_layer_follows_its_weights_and_the_grad_mode(device):
    layer, x = fa.nn.GatedMLP(8, 16, device=device), torch.randn(3, 8, device=device)
    with torch.no_grad():
        expected = layer(x)
    assert (expected.requires_grad, layer(x).requires_grad) == (False, True)
    layer.up_proj.bias = torch.nn.Parameter(x.new_zeros(16))  # the gate still has none
    torch.testing.assert_close(layer(x), expected)
    vars(layer.down_proj)["weight"] = 2 * layer.down_proj.weight  # as meta-learning does
    torch.testing.assert_close(layer(x), 2 * expected)
    layer.up_proj.double()
    with pytest.raises(TypeError, match="Convert them to one dtype"):
        layer(x)
    with pytest.raises(TypeError, match="x must be a tensor, not NoneType"):
        fa.nn.MLP(8, 16, device=device)(None)


@pytest.mark.filterwarnings("ignore:.*jit.trace.*deprecated")
def test_whatever_watches_ops_sees_ours(device):
    layer, x = fa.nn.GatedMLP(8, 16, device=device), torch.randn(3, 8, device=device)
    layer(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    assert "fused_act::mlp" in [event.name for event in profile.events()]
    if hasattr(torch.jit, "trace"):
        with torch.no_grad():
            assert "fused_act::mlp" in str(torch.jit.trace(layer, x).inlined_graph)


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
