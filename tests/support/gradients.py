"""Takes a function's derivatives through autograd, and checks them by finite differences."""

import torch
from torch.autograd import gradcheck, gradgradcheck

from tests.support.oracle import random


def step(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    return [value.detach(), *torch.autograd.grad(value, inputs, torch.ones_like(value))]


def derivatives(function, x, order):
    """The value, and then each derivative in turn."""
    x = x.detach().requires_grad_()
    results = [function(x)]
    for taken in range(1, order + 1):
        total = (results[-1] + 0 * x).sum()
        results += torch.autograd.grad(total, x, create_graph=taken < order)
    return results


def doubles(device, *shapes):
    return [random(shape, device, torch.float64, scale=2.0).requires_grad_() for shape in shapes]


def check_numerically(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)
