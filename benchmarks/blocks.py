"""Blocks that transformers does not have, written as their authors write them."""

import torch.nn.functional as F
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(self, hidden: int, intermediate: int, act: nn.Module, bias: bool = True) -> None:
        super().__init__()
        self.fc1 = nn.Linear(hidden, intermediate, bias)
        self.act = act
        self.fc2 = nn.Linear(intermediate, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class SquaredRelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


class SquaredReluBlock(nn.Module):
    """A norm, an MLP and a residual connection."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.mlp = Mlp(hidden, 4 * hidden, SquaredRelu(), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(F.rms_norm(x, x.shape[-1:]))


class DitBlock(nn.Module):
    """Attention and a tanh-GELU MLP, each shifted, scaled and gated by the condition (adaLN)."""

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(hidden, eps=1e-6, elementwise_affine=False)
        self.modulation = nn.Linear(hidden, 6 * hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.proj = nn.Linear(hidden, hidden)
        self.mlp = Mlp(hidden, 4 * hidden, nn.GELU(approximate="tanh"))

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        terms = self.modulation(F.silu(condition)).unsqueeze(1).chunk(6, -1)
        for branch, (shift, scale, gate) in ((self.attend, terms[:3]), (self.mlp, terms[3:])):
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        return x
