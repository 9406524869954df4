"""Blocks that transformers does not have, written as their authors write them."""

import torch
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


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * shape[-1] ** -0.5)


class FunctionalBlock(nn.Module):
    """`SquaredReluBlock` on bare parameters, where `fa.patch` has no linear layer to find."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.w_in, self.w_out = _weight(4 * hidden, hidden), _weight(hidden, 4 * hidden)

    def forward(self, x: Tensor) -> Tensor:
        h = F.linear(F.rms_norm(x, x.shape[-1:]), self.w_in)
        return x + F.linear(F.relu(h).square(), self.w_out)


class GroupedExperts(nn.Module):
    """SwiGLU experts in torchtitan's style, over rows that are sorted by expert."""

    def __init__(self, experts: int, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.w1 = _weight(experts, intermediate, hidden)
        self.w2 = _weight(experts, hidden, intermediate)
        self.w3 = _weight(experts, intermediate, hidden)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        offsets = counts.cumsum(0, dtype=torch.int32)
        h = F.silu(torch._grouped_mm(x, self.w1.transpose(-2, -1), offs=offsets))
        h = h * torch._grouped_mm(x, self.w3.transpose(-2, -1), offs=offsets)
        return torch._grouped_mm(h, self.w2.transpose(-2, -1), offs=offsets)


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


class Dit(nn.ModuleList):
    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self:
            x = block(x, condition)
        return x


class OpaqueLinear(nn.Linear):
    """Like a quantised layer it must be called as it is, but it costs only its GEMM."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)
