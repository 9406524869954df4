"""Worst errors against the tests' float64 oracle."""

import torch

from benchmarks.closed_forms import (
    CASES,
    REAL_ACTIVATIONS,
    Case,
    every_finite_value,
    fast_errors,
    ulps,
)
from benchmarks.workloads import Function


def _worst_ulps(
    case: Case, inputs: list[torch.Tensor], results: list[torch.Tensor], grad: torch.Tensor
) -> list[float]:
    """Of the value, and of the gradients."""
    exact = case.exact(inputs, grad, results[0])
    value, *gradients = (float(ulps(*pair).max()) for pair in zip(results, exact))
    return [value, max(gradients)]


def over_every_value() -> dict[str, list[float]]:
    """For each op: value and gradient ulps in bfloat16, then in float16, then "fast"'s errors."""
    torch.manual_seed(0)
    table: dict[str, list[float]] = {}
    for case in CASES:
        row = table[repr(case)] = []
        for dtype in (torch.bfloat16, torch.float16):
            x = every_finite_value(dtype, "cuda").repeat(8)
            inputs, grad = [x, 4 * torch.randn_like(x)][: case.arity], torch.randn_like(x)
            row += _worst_ulps(case, inputs, case.run(inputs, grad), grad)
        row += fast_errors(case, "cuda", step=1)
    return table


def real_activations() -> list[torch.Tensor]:
    """SmolLM2-135M-Instruct's gate, up and incoming gradient."""
    real = torch.load(REAL_ACTIVATIONS)
    return [real[key].cuda() for key in ("gate", "up", "grad")]


def on_real_activations(contenders: dict[str, Function]) -> dict[str, list[float]]:
    """For each contender: SwiGLU's value and gradient ulps."""
    *inputs, grad = real_activations()
    table = {}
    for name, function in contenders.items():
        leaves = [x.clone().requires_grad_() for x in inputs]
        value = function(*leaves)
        results = [t.detach() for t in (value, *torch.autograd.grad(value, leaves, grad))]
        table[name] = _worst_ulps(Case("swiglu"), inputs, results, grad)
    return table
