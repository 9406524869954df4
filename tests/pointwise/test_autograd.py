"""Derivatives of every kind, what is saved for them, and autocast."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_act as fa
from tests.support.calls import Calls
from tests.support.gradients import check_numerically, doubles
from tests.support.oracle import CASES, OPS, Case, assert_accurate, packed, random

pytestmark = pytest.mark.dispatch
SWIGLU = Case("swiglu")
each_op = pytest.mark.parametrize("case", OPS, ids=repr)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_gradcheck(case, device):
    check_numerically(case, doubles(device, *[(5,)] * case.arity))


@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved"])
def test_gradcheck_packed(layout, device):
    check_numerically(lambda x: fa.swiglu(x, layout=layout), doubles(device, (2, 4)))


def test_gradcheck_broadcast(device):
    check_numerically(fa.swiglu, doubles(device, (2, 1), (3,)))


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu", "softplus", "mish", "logaddexp"])
def test_second_derivative_at_zero(name, device):
    """Smooth functions that are computed piecewise must not show their seams."""
    case = Case(name)
    check_numerically(
        case, [x.detach().zero_().requires_grad_() for x in doubles(device, *[1] * case.arity)]
    )


def eager_swiglu(x):
    gate, up = x.chunk(2, -1)
    return gate * torch.sigmoid(gate) * up


TRANSFORMS = {
    "grad": lambda f: grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),))[1],
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacfwd_jacfwd": lambda f: jacfwd(jacfwd(f)),
    "jacrev_jacfwd": lambda f: jacrev(jacfwd(f)),
    "jacrev_jacrev": lambda f: jacrev(jacrev(f)),
    "third_derivative": lambda f: jacfwd(jacrev(jacfwd(f))),
    "vmap": lambda f: vmap(f, in_dims=1),
    "vmap_grad": lambda f: vmap(grad(lambda x: f(x).sum())),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(
    ("ours", "eager"),
    [
        (torch.ops.fused_act.swiglu, eager_swiglu),
        (lambda x: fa.swiglu(*x.chunk(2, -1)), eager_swiglu),
        (fa.tanh, torch.tanh),
    ],
    ids=["packed", "split", "from_output"],
)
def test_torch_func(transform, ours, eager, device):
    x = random((2, 4), device, torch.float32, scale=1.0)
    torch.testing.assert_close(transform(ours)(x), transform(eager)(x))


def test_vmap_judges_each_sample(device):
    scalars, rows = random(3, device, torch.float32), random((5, 4), device)
    result = vmap(fa.swiglu, in_dims=(0, None))(scalars, rows)
    torch.testing.assert_close(result, torch.stack([fa.swiglu(s, rows) for s in scalars]))
    with pytest.raises(ValueError, match="last dimension must be even"):
        vmap(fa.swiglu)(random(4, device))


def test_vmap_over_an_existing_graph(backend, device):
    inputs = [random(shape, device, torch.float32).requires_grad_() for shape in [(2, 4), (4,)]]
    value, grads = fa.swiglu(*inputs), random((3, 2, 4), device, torch.float32)

    def backward(grad):
        return torch.autograd.grad(value, inputs, grad, retain_graph=True)

    one_by_one = [torch.stack(parts) for parts in zip(*map(backward, grads))]
    torch.testing.assert_close(list(vmap(backward)(grads)), one_by_one)


def test_forward_mode_needs_no_requires_grad_and_rounds_once(backend, device):
    gate, up, tangent = random((3, 500), device)
    with torch.no_grad(), forward_ad.dual_level():
        result = forward_ad.unpack_dual(fa.swiglu(forward_ad.make_dual(gate, tangent), up))
    assert_accurate(result.tangent, SWIGLU.exact([gate, up], tangent, None)[1])


def test_forward_mode_over_a_backward_that_was_recorded_before(backend, device):
    x, tangent = random((2, 50), device, torch.float32, scale=1.0)
    value = torch.ops.fused_act.silu(x.requires_grad_())
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(value, x, forward_ad.make_dual(x.detach(), tangent))
        result = forward_ad.unpack_dual(dual).tangent
    assert_accurate(result, Case("silu").exact([x], tangent, None)[1])


@each_op
def test_what_is_saved_for_backward(case, device):
    inputs = [random(8, device).requires_grad_() for _ in range(case.arity)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = case(*inputs)
    expected = [output] if case.name in ("relu", "sigmoid", "tanh") else inputs
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in expected]


def test_offloading_hooks_really_free_the_input(device):
    class Passthrough(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs):
            return function(*args, **kwargs)

    x = random(8, device).requires_grad_() * 2
    alive = weakref.ref(x.untyped_storage())
    with Passthrough(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        output = fa.silu(x)
    del x
    gc.collect()
    assert output.requires_grad
    assert alive() is None


@each_op
def test_backward_twice_repeats_and_writes_no_input(case, backend, device):
    tensors = random((case.arity + 1, 70), device)
    original = tensors.clone()
    incoming, *inputs = (t.requires_grad_() for t in tensors.unbind())
    output = case(*inputs)
    first, second = (torch.autograd.grad(output, inputs, incoming, retain_graph=True) for _ in "12")
    assert all(map(torch.equal, first, second))
    assert torch.equal(output, case(*inputs))
    assert torch.equal(tensors, original)


@each_op
def test_backward_can_return_the_value(case, backend, device):
    incoming, *inputs = random((case.arity + 1, 3, 200), device)
    value, *gradients = case.run(inputs, incoming)
    saved = [value] if case.name in ("relu", "sigmoid", "tanh") else inputs
    backward = getattr(torch.ops.fused_act, f"_{case.name}_backward")
    results = backward(incoming, *saved, **case.parameters, return_value=True)
    torch.testing.assert_close(results, [*gradients, value], rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["up_gate", "interleaved"])
@pytest.mark.parametrize("with_gradient", [True, False])
def test_packed_backward_can_return_the_value(layout, with_gradient, backend, device):
    gate, up, incoming = random((3, 3, 200), device)
    x, mask = packed(gate, up, layout), [with_gradient, False, False, False]
    value, gradient = SWIGLU.run([x], incoming, layout=layout)
    results = torch.ops.fused_act._swiglu_backward(
        incoming, x, layout=layout, output_mask=mask, return_value=True
    )
    torch.testing.assert_close(results, [gradient] * with_gradient + [value], rtol=0, atol=0)


@pytest.mark.parametrize("trained", [0, 1])
def test_one_input_frozen(trained, backend, device):
    incoming, *inputs = random((3, 70), device)
    expected = SWIGLU.run(inputs, incoming)[1 + trained]
    inputs[trained].requires_grad_()
    fa.swiglu(*inputs).backward(incoming)
    assert torch.equal(inputs[trained].grad, expected)


def test_changing_a_saved_input_is_an_error(device):
    x = random(8, device).requires_grad_() * 1
    output = fa.silu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_checkpointing(reentrant, autocast, device):
    x, weight = (random((8, 8), device, torch.float32).requires_grad_() for _ in range(2))

    def block(x):
        return fa.softplus(fa.swiglu(x @ weight))

    def gradient(function):
        weight.grad = None
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            output = function(x)
        output.sum().backward()
        return weight.grad

    assert torch.equal(
        gradient(block), gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    )


@pytest.mark.parametrize("saved", [[], [torch.ops.fused_act.swiglu.default]], ids=["none", "op"])
def test_selective_checkpointing(saved, backend, device):
    x = random((8, 16), device, torch.float32, scale=1.0).requires_grad_()
    policy = functools.partial(create_selective_checkpoint_contexts, saved)

    def block(x):
        # Named, because the fixture's block does not reach a GPU's autograd thread.
        return fa.mish(torch.ops.fused_act.swiglu(x, backend=backend), backend=backend)

    with Calls() as calls:
        checkpoint(block, x, use_reentrant=False, context_fn=policy).sum().backward()
    assert calls.names.count("swiglu") == 2 - len(saved)
    assert torch.equal(x.grad, torch.autograd.grad(block(x).sum(), x)[0])


UNFUSED = {
    **{
        name: getattr(F, name)
        for name in ("sigmoid", "tanh", "relu", "silu", "gelu", "softplus", "mish")
    },
    "logaddexp": torch.logaddexp,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "glu": lambda gate, up: torch.sigmoid(gate) * up,
}


@pytest.mark.parametrize("name", UNFUSED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_autocast_gives_the_unfused_dtype(name, dtype, device):
    case = Case(name)
    inputs = [random(40, device, dtype), random(40, device)][: case.arity]
    with torch.autocast(device.type, torch.bfloat16):
        expected = UNFUSED[name](*inputs).dtype
        assert case.check(inputs, random(40, device, expected, scale=1.0))[0].dtype == expected


@pytest.mark.parametrize(
    "context",
    [
        "torch.inference_mode()",
        "torch.autocast('cpu')",
        "torch.autograd.set_detect_anomaly(True)",
        "torch.device('meta')",
        "torch.autograd.forward_ad.dual_level()",
        "torch.autograd.graph.saved_tensors_hooks(lambda t: 1 / 0, lambda t: t)",
    ],
)
def test_the_first_call_may_come_in_any_mode(context):
    silu = fa.define(lambda x: x * torch.sigmoid(x), name="traced_in_a_mode")
    x = random(9, "cpu", torch.float32)
    with eval(context):
        value = silu(x)
        (gradient,) = torch.ops.fused_act_user._traced_in_a_mode_backward(x, x)
    Case("silu").check([x], x, [value, gradient])
