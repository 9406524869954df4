"""Activations with tensor parameters, as their authors would write them."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa


@fa.define(name="learnable_snake")
def snake(x, *, alpha: Tensor):
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


@fa.define
def swish(x, *, alpha: Tensor):
    return x * torch.sigmoid(alpha * x)


@fa.define
def prelu(x, *, weight: Tensor):
    return F.prelu(x, weight)


@fa.define
def xielu(x, *, alpha_p: Tensor, alpha_n: Tensor, beta=0.5, eps=-1e-6):
    positive, negative = F.softplus(alpha_p), beta + F.softplus(alpha_n)
    return (
        torch.where(x > 0, positive * x * x, (x.clamp(max=eps).expm1() - x) * negative) + beta * x
    )


@fa.define
def mixed(gate, up, *, alpha: Tensor, gain=1.0, beta: Tensor | None = None):
    return gain * gate * torch.sigmoid(alpha * gate) * (up if beta is None else up + beta)


def unfused(op):
    return op._signature.formula.function
