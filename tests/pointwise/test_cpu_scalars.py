"""A number in a CPU tensor goes with GPU tensors, and as in PyTorch nothing waits for the GPU."""

import pytest
import torch

import fused_act as fa
from tests.support import learnable
from tests.support.oracle import random

pytestmark = pytest.mark.gpu


def _mlp(x, number):
    weight = x.detach()
    return fa.mlp(x, weight, weight.T, activation=learnable.swish.bind(alpha=number))


def _quantized(x, **options):
    with torch.no_grad():
        q, scale = fa.act_quant(x, **options)
    return q.float() * scale


CALLS = {
    "up": lambda x, number: fa.swiglu(x, number),
    "gate": lambda x, number: fa.swiglu(number, x),
    "parameter": lambda x, number: learnable.swish(x, alpha=number),
    "linear_act": lambda x, number: fa.linear_act(
        x, x.detach(), activation=learnable.swish.bind(alpha=number)
    ),
    "mlp": _mlp,
    "second_derivative": lambda x, number: torch.autograd.grad(
        fa.swiglu(x, number), x, torch.ones_like(x), create_graph=True
    )[0],
    "fp8_up": lambda x, number: _quantized(x, up=number, activation="swiglu"),
    "fp8_parameter": lambda x, number: _quantized(x, activation=learnable.swish.bind(alpha=number)),
    "fp8_scale": lambda x, number: _quantized(x, activation="silu", scale=number),
    "fp8_scale_of_one_dimension": lambda x, number: _quantized(
        x, activation="silu", scale=number[None]
    ),
}


def step(function, x, number):
    x = x.detach().requires_grad_()
    value = function(x, number)
    gradients = torch.autograd.grad(value, x, torch.ones_like(value)) if value.requires_grad else ()
    return [value.detach(), *gradients]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_may_be_captured_in_a_cuda_graph(name, backend, device):
    if backend == "cute" and name.startswith("fp8"):
        pytest.skip("CuTe has no FP8 kernel")
    x, number, graph = (
        random((8, 64), device, torch.float32, 0.5),
        torch.tensor(1.7),
        torch.cuda.CUDAGraph(),
    )
    step(CALLS[name], x, number)
    with torch.cuda.graph(graph):  # which raises if anything waits
        results = step(CALLS[name], x, number)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(results, step(CALLS[name], x, number.to(device)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_every_value_arrives_as_it_is(dtype, device):
    x = torch.ones(3, device=device, dtype=dtype)
    for value in (-0.0, torch.inf, 1 / 3, torch.finfo(dtype).tiny / 4):
        number = torch.tensor(value, dtype=dtype)
        assert repr(fa.reglu(x, number).tolist()) == repr([number.item()] * 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_of_a_parameter_on_the_cpu(compiled, backend, no_compiled_graphs, device):
    ours = torch.compile(lambda x, alpha: learnable.swish(x, alpha=alpha), disable=not compiled)
    x, alpha = random((8, 64), device, torch.float32), torch.tensor(1.7, requires_grad=True)
    results = [
        torch.autograd.grad(function(x, alpha=alpha).sum(), alpha)
        for function in (ours, learnable.unfused(learnable.swish))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "name", ["up", "gate", "parameter", "mlp", "fp8_scale", "fp8_scale_of_one_dimension"]
)
def test_reduce_overhead_follows_the_number(name, no_compiled_graphs, device):
    x = random((8, 64), device, torch.float32, 0.5)
    compiled = torch.compile(CALLS[name], mode="reduce-overhead", fullgraph=True)
    for value in (1.0, 2.0, 3.0, 4.0, 5.0):
        torch.compiler.cudagraph_mark_step_begin()
        results, expected = (step(f, x, torch.tensor(value)) for f in (compiled, CALLS[name]))
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
