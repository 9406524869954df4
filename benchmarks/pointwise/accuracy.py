"""Each op's worst errors against the float64 closed forms."""

import functools
from argparse import Namespace

import torch
from torch import Tensor

from benchmarks.common import closed_forms
from benchmarks.common.closed_forms import CASES, Case
from benchmarks.common.page import table
from benchmarks.common.timing import each, precompile
from benchmarks.common.workloads import SHAPES, Function, Workload, real_activations

_KINDS = ("value", "gradient")


def _ulps(case: Case, function: Function, inputs: list[Tensor], grad: Tensor) -> dict[str, str]:
    leaves = [x.clone().requires_grad_() for x in inputs]  # Liger overwrites them
    output = function(*leaves)
    results = [output.detach(), *torch.autograd.grad(output, leaves, grad)]
    exact = case.exact(inputs, grad, results[0])
    value, *gradients = (float(closed_forms.ulps(*pair).max()) for pair in zip(results, exact))
    return {kind: f"{error:.2f}" for kind, error in zip(_KINDS, (value, max(gradients)))}


def _over_every_value(case: Case) -> dict[str, str]:
    row = {}
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        x = closed_forms.every_finite_value(dtype, "cuda").repeat(8)
        inputs, grad = [x, 4 * torch.randn_like(x)][: case.arity], torch.randn_like(x)
        row |= {f"{name} {kind}": error for kind, error in _ulps(case, case, inputs, grad).items()}
    fast = closed_forms.fast_errors(case, "cuda", step=1)
    return row | {f"fast {kind}": f"{error:.0e}" for kind, error in zip(_KINDS, fast)}


def section(options: Namespace) -> list[str]:
    precompile([functools.partial(_over_every_value, case) for case in CASES], options.jobs)
    *inputs, grad = real_activations()
    contenders = Workload("swiglu", SHAPES[0]).with_eager_and_liger()
    real = {name: _ulps(Case("swiglu"), f, inputs, grad) for name, f in contenders.items()}
    torch.manual_seed(0)
    return [
        "### SwiGLU's worst error on real activations",
        table("bf16 ulps", real),
        "### Worst error over every finite input",
        "Errors are in ulps, except for `fast`, whose scale [ops.md](ops.md#precision) gives.",
        table("op", each(_over_every_value, CASES)),
    ]
