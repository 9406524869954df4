"""FP8 MLPs whose every step is exact, and the recipe in float64. FP8's own error would hide a
wrong scale."""

import itertools

import torch
import torch.nn.functional as F

import fused_act as fa

E4M3 = torch.float8_e4m3fn
BLOCK, ROW, TENSOR = (128, 128), (1, None), (None, None)


def expanded(weight):
    """In float64, by indexing."""
    data, scale, block = weight
    i, j = (torch.arange(n, device=data.device) // (b or n) for n, b in zip(data.shape[-2:], block))
    return data.double() * scale.double()[..., i[:, None], j]


def signs(*shape, device, share=1.0):
    """-1, 0 or 1. At most 8 of a row are not 0, so sums of them stay small."""
    kept = torch.rand(shape) < min(share, 1)
    return (torch.randint(2, shape) * 2 - 1).mul(kept & (kept.cumsum(-1) <= 8)).float().to(device)


def exact_weight(*shape, block, device, scale_dtype=torch.float32):
    """Its data are ±1, and neighbouring blocks have different powers of two."""
    data = (torch.randint(2, shape) * 2 - 1).to(device, E4M3)
    counts = [-(-size // (each or size)) for size, each in zip(shape[-2:], block)]
    exponents = torch.randint(-2, 2, (*shape[:-2], *counts))
    return fa.QuantizedWeight(data, (2.0**exponents).to(device, scale_dtype), block)


def exact_rows(tokens, width, device, dtype=torch.bfloat16):
    """Each has a few entries of ±7 times its own power of two, which 448 = 7 × 64 makes exact."""
    powers = 2.0 ** torch.randint(-12, 4, (tokens, 1), device=device)
    return (7 * powers * signs(tokens, width, device=device, share=6 / width)).to(dtype)


def through_fp8(matrix, group):
    """The recipe for an activation or a gradient."""
    parts = matrix.float().split(group or matrix.shape[-1], -1)
    scales = [part.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448 for part in parts]
    rounded = [(p * s.reciprocal()).to(E4M3).double() * s for p, s in zip(parts, scales)]
    return torch.cat(rounded, -1)


def swiglu_mlp(x, weights, terms=()):
    """In float64, with nothing rounded. ``terms`` are the adapters of gate, up and down."""
    merged = [
        expanded(weight) + (0 if term is None else term.scale * term.b.double() @ term.a.double())
        for weight, term in itertools.zip_longest(weights, terms)
    ]
    gate, up = (x.double() @ weight.mT for weight in merged[:2])
    return (F.silu(gate) * up) @ merged[2].mT


def random_weight(*shape, block, device):
    """Its blocks differ in size, as a checkpoint's do."""
    weight = torch.randn(shape, device=device) / shape[-1] ** 0.5
    data, scale, _ = fa.QuantizedWeight.quantize(weight, block)
    return fa.QuantizedWeight(data, scale * (0.5 + torch.rand_like(scale)), block)
