"""An MLP's backward sums the gradients of biases and parameters in its GEMM's epilogue."""

import concurrent.futures
import itertools

import pytest
import torch

import fused_act as fa
from fused_act.ops.mlp import backward, epilogue
from fused_act.ops.mlp.passes import BACKWARD
from tests.mlp.dense.mlps import FORMS, GELU, SWIGLU, Network, last_half, step
from tests.support import learnable
from tests.support.calls import Calls
from tests.support.oracle import Case, random

pytestmark = pytest.mark.dispatch
KINDS = [*(Network(SWIGLU, form) for form in FORMS), Network(GELU), Network(Case("relu"))]


@pytest.mark.awkward
@pytest.mark.usefixtures("on_hoppers_gemm")
@pytest.mark.parametrize("network", KINDS, ids=repr)
def test_a_bias_needs_no_pass_of_its_own(network, device, monkeypatch):
    calls_in_programs = []
    for module in (epilogue, backward):
        monkeypatch.setattr(module, "column_sums", lambda *each: calls_in_programs.append(each))
    for tokens in (150, 131):
        tensors = network.tensors(device, sizes=(tokens, 32, 200))
        del tensors["b_out"]
        grad = torch.randn_like(network.check(tensors)["value"])
        with Calls() as calls:
            step(network.ours, tensors, grad)
        assert "sum" not in calls.names
        assert not calls_in_programs


@pytest.mark.awkward
@pytest.mark.usefixtures("on_hoppers_gemm")
@pytest.mark.parametrize("shapes", [[(72,), ()], [(), (1, 72)], [(1,), ()]], ids=str)
@pytest.mark.parametrize("mask", [(1, 1, 1), (0, 1, 1), (1, 0, 1), (0, 1, 0), (0, 0, 1)], ids=str)
@pytest.mark.parametrize("layout", ["up_gate", "interleaved"])
def test_each_sum_is_its_own_tensors(layout, mask, shapes, device):
    grad, w_out, saved = (
        random(s, device, scale=1.0) for s in [(2, 70, 16), (16, 72), (2, 70, 144)]
    )
    parameters = [random(shape, device, torch.float32, 1.0) for shape in shapes]
    options = {"activation": "fused_act_user.mixed(alpha, beta)", "layout": layout}
    sums = itertools.compress(["grad_b_in", "grad_learnable0", "grad_learnable1"], mask)
    others = ["value", *sums]
    given = {"grad_y": grad, "w_out": w_out, "pre_in": saved}
    given |= {f"learnable{i}": each for i, each in enumerate(parameters)}
    results = last_half(given, others, **options)
    exact = last_half({name: t.double() for name, t in given.items()}, others, **options)
    unfused = last_half(given, others, **options, backend="torch")
    assert len(results) == 2 + sum(mask)
    for result, expected, plain in zip(results, exact, unfused, strict=True):
        assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
        # Both round the incoming gradient to 16 bits, which is most of their error.
        allowed = 2 * (plain - expected).norm() + 1e-4 * expected.norm()
        assert (result - expected).norm() <= allowed


@pytest.mark.usefixtures("on_hoppers_gemm")
def test_a_parameters_gradient_needs_no_matmul_of_its_own(device):
    alpha = torch.ones(64, device=device, requires_grad=True)
    x, w_in, w_out = (random(shape, device, scale=0.5) for shape in [(9, 16), (64, 16), (16, 64)])
    value = fa.mlp(x, w_in, w_out, activation=learnable.swish.bind(alpha=alpha))
    with Calls() as calls:
        value.sum().backward()
    assert calls.ours == ["_mlp_backward_pass"]
    assert "mm" not in calls.names


def test_a_gradient_that_is_changed_on_its_way_is_summed_again(device):
    tensors = Network(GELU).tensors(device, torch.float32)
    bias = tensors["b"].requires_grad_()
    value = Network(GELU).ours(tensors)
    (expected,) = torch.autograd.grad(value.sum(), bias, retain_graph=True)
    projection = next(node for node, _ in value.grad_fn.next_functions if node is not None)
    for change in (lambda g: (2 * g[0], *g[1:]), lambda g: (g[0].mul_(2), *g[1:])):
        with projection.register_prehook(change):
            (doubled,) = torch.autograd.grad(value.sum(), bias, retain_graph=True)
        torch.testing.assert_close(doubled, 2 * expected)


@pytest.mark.usefixtures("on_hoppers_gemm")
def test_another_backward_in_between_changes_no_bit_of_a_sum(device):
    """Several threads' backward passes take turns on a GPU's one autograd thread."""
    network = Network(GELU)
    tensors = network.tensors(device, sizes=(200, 16, 64))
    grad = torch.randn_like(network.eager(tensors))
    expected = step(network.ours, tensors, grad)

    @torch.enable_grad()
    def another_step(*_):
        step(network.ours, tensors, 2 * grad)

    def interrupted(tensors):
        tensors["w_out"].register_hook(another_step)  # which runs between the two halves
        return network.ours(tensors)

    torch.testing.assert_close(step(interrupted, tensors, grad), expected, rtol=0, atol=0)


def test_the_passes_with_sums_pass_opcheck(device):
    x, w = random((2, 3, 16), device), random((16, 24), device)
    last = {"grad_y": x, "w_out": w, "pre_in": random((2, 3, 24), device)}
    first = {"grad_pre": random((2, 3, 2, 16), device), "w_in": w, "w_up": -w}
    for tensors, wanted in (last, "grad_pre,grad_b_in"), (first, "grad_x"):
        arguments = *map(tensors.get, BACKWARD.fields), []
        options = {"activation": "silu", "wanted": wanted}
        torch.library.opcheck(BACKWARD.overloads[0], arguments, options)


def test_a_penalty_that_is_differentiated_in_inference_mode(device):
    network = Network(GELU)
    tensors = network.tensors(device, torch.float64)

    def bias_gradient(function):
        own = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
        total = function(own).sum()
        # Nodes from another thread are numbered apart, and so run last, as they do on a GPU.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            (slope,) = pool.submit(torch.autograd.grad, total, own["x"], create_graph=True).result()
        loss = total + slope.square().sum()
        with torch.inference_mode():
            return torch.autograd.grad(loss, own["b"])

    torch.testing.assert_close(bias_gradient(network.ours), bias_gradient(network.eager))
