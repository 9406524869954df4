"""Formulas of one input for fa.define, as users would write them."""

import torch
import torch.nn.functional as F

FORMULAS = {
    "snake": lambda x: x + torch.sin(1.5 * x) ** 2 / (1.5 + 1e-9),
    "roots": lambda x: torch.sqrt(x * x + 1) + torch.rsqrt(x**4 + 2) + (x * x + 1) ** -0.3,
    "logs": lambda x: torch.log(1 + x.abs()) + torch.log1p(torch.exp2(-x * x) - 0.5) + x.sign(),
    "errors": lambda x: torch.erf(x) + 1 / (1 + torch.erfc(x)) + torch.tanh(x) * torch.sigmoid(x),
    "extremes": lambda x: torch.maximum(x, x * x) - torch.minimum(x, torch.tensor(0.3)),
    "logic": lambda x: torch.where((x > 1) & ~(x >= 2) | (x < -3) | x.isnan(), x, 0.1 * x),
    "masks": lambda x: (x != 0).float() * x + (x <= 0) * 2 * x + (x == 1) * (x > 0) * x,
    "functional": lambda x: F.elu(x) + F.gelu(x) + F.silu(x) + F.leaky_relu(x) + F.softplus(x),
    "clamps": lambda x: x.clamp(-1, 2) * F.hardswish(x) + F.relu6(x),
    "scaled": lambda x: torch.add(1 - x, x * x, alpha=3).mul_(2),
    "masked_root": lambda x: torch.sqrt(torch.relu(x)),
    "straight_through": lambda x: x * x.detach(),
    "identity": lambda x: x,
    "own_shape": lambda x: x + torch.ones(x.shape, device=x.device),
    "step": lambda x: (x > 0).to(x.dtype) + 0 * x,
}
