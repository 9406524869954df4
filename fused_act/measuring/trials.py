"""What ``python -m fused_act`` runs: a call for each kind of kernel, beside plain PyTorch.

Each shape costs seconds to compile, so there are few. On a GPU they are large enough for "auto" to
take our kernels, and no token count is a multiple of a tile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act import activations, functional
from fused_act.ops.mlp.operands import LoRA
from fused_act.ops.mlp.quantized_weight import QuantizedWeight

# Limits on the worst row's relative error, at about twice what rounding gives.
_LIMITS = {torch.float32: 1e-4, torch.float16: 0.004, torch.bfloat16: 0.025}
_FP8_LIMIT = 0.15
_RANK, _LORA_SCALE = 16, 0.5


class Trial(NamedTuple):
    """Both functions take the inputs. Those that require grad have their gradients checked too."""

    sizes: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    inputs: Sequence[Tensor]
    limit: float
    by_element: bool = False  # whether the limit holds for each element, and not only each row
    # Where the two return FP8 data and scales: the function whose value those stand for.
    unquantized: Callable[..., Tensor] | None = None


class MlpSizes(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int = 0
    top_k: int = 0

    def __str__(self) -> str:
        routing = f", {self.top_k} of {self.experts}" * bool(self.experts)
        return f"{self.tokens} x {self.hidden} -> {self.width}{routing}"

    def on(self, device: torch.device) -> "MlpSizes":
        """A CPU's GEMMs are PyTorch's, so large ones would show nothing more."""
        small = MlpSizes(min(self.tokens, 200), 128, 256, min(self.experts, 4), min(self.top_k, 2))
        return self if device.type == "cuda" else small


def _narrow_dtype(device: torch.device) -> torch.dtype:
    is_old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if is_old else torch.bfloat16


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _elementwise_inputs(device: torch.device) -> tuple[str, list[Tensor]]:
    rows, width = (4000, 8192) if device.type == "cuda" else (200, 2048)
    pair = [3 * torch.randn(rows, width, device=device) for _ in range(2)]
    return f"{rows} x {width}", [each.to(_narrow_dtype(device)) for each in pair]


def pointwise(backend: str, device: torch.device) -> Trial:
    sizes, pair = _elementwise_inputs(device)
    ours, inputs = partial(activations.swiglu, backend=backend), [x.requires_grad_() for x in pair]
    return Trial(sizes, ours, _swiglu, inputs, torch.finfo(pair[0].dtype).eps, by_element=True)


def with_reduction(device: torch.device) -> Trial:
    sizes, (x, other) = _elementwise_inputs(device)
    return Trial(
        sizes,
        lambda x, bias: activations.gelu(x, bias=bias),
        lambda x, bias: F.gelu(x + bias),
        [x.requires_grad_(), other[0].clone().requires_grad_()],
        _LIMITS[x.dtype],
    )


def act_quant(device: torch.device) -> Trial:
    fp8 = torch.finfo(torch.float8_e4m3fn)

    def plain(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        groups = _swiglu(gate, up).unflatten(-1, (-1, 128))
        scale = groups.abs().amax(-1, keepdim=True).float() / fp8.max
        return (groups / scale).to(torch.float8_e4m3fn).flatten(-2), scale.squeeze(-1)

    sizes, pair = _elementwise_inputs(device)
    ours = partial(functional.act_quant, activation="swiglu", group_size=128)
    return Trial(sizes, ours, plain, pair, 0.55 * fp8.eps, by_element=True, unquantized=_swiglu)


def mlp(
    sizes: MlpSizes,
    device: torch.device,
    backward: bool = False,
    lora: bool = False,
    fp8_weights: bool = False,
    **options: Any,
) -> Trial:
    """A SwiGLU MLP, or experts. Its inputs are x, the router's weights, and the stacks."""
    tokens, hidden, width, experts, top_k = sizes = sizes.on(device)
    # Many CPUs emulate a matmul in 16 bits.
    dtype = torch.float32 if device.type == "cpu" else _narrow_dtype(device)

    def new(rows: int, columns: int) -> Tensor:
        shape = (experts, rows, columns) if experts else (rows, columns)
        return torch.randn(shape, device=device).mul_(columns**-0.5).to(dtype)

    shapes = (2 * width, hidden), (hidden, width)
    weights = [_in_uneven_blocks(new(*shape)) for shape in shapes]
    frozen = [QuantizedWeight.quantize(each) for each in weights] if fp8_weights else []
    weights = [each.dequantize(dtype) for each in frozen] or weights
    factors = [each for n, k in shapes if lora for each in (new(_RANK, k), new(n, _RANK))]
    x = torch.randn(tokens, hidden, device=device, dtype=dtype)
    scores, ids = torch.rand(tokens, experts or 1, device=device).topk(top_k or 1)
    scores = scores.to(dtype)
    for each in [x, *[scores] * bool(experts), *(factors if lora or frozen else weights)]:
        each.requires_grad_(backward)

    def ours(x: Tensor, scores: Tensor, *stacks: Tensor) -> Tensor:
        call = partial(functional.moe, x, ids, scores) if experts else partial(functional.mlp, x)
        pairs = zip(("lora_in", "lora_out"), stacks[2::2], stacks[3::2])
        adapters: dict[str, Any] = {name: LoRA(a, b, _LORA_SCALE) for name, a, b in pairs}
        return call(*(frozen or stacks[:2]), activation="swiglu", **adapters, **options)

    def plain(x: Tensor, scores: Tensor, *stacks: Tensor) -> Tensor:
        return _plain_experts(x, ids, scores, stacks) if experts else _plain_mlp(x, *stacks)

    limit = _FP8_LIMIT if frozen or options.get("fp8") else _LIMITS[dtype]
    return Trial(str(sizes), ours, plain, [x, scores, *weights, *factors], limit)


def _in_uneven_blocks(weight: Tensor) -> Tensor:
    """Neighbouring blocks differ in size, so that a kernel that took the wrong scale would fail."""
    rows, columns = (torch.arange(size, device=weight.device) // 128 for size in weight.shape[-2:])
    factors: Tensor = 0.5 + (rows[:, None] + columns) % 3 / 2
    return weight * factors.to(weight.dtype)


def _plain_mlp(x: Tensor, w_in: Tensor, w_out: Tensor, *factors: Tensor) -> Tensor:
    def project(x: Tensor, weight: Tensor, pair: Sequence[Tensor]) -> Tensor:
        return x @ weight.T + _LORA_SCALE * (x @ pair[0].T) @ pair[1].T if pair else x @ weight.T

    return project(_swiglu(*project(x, w_in, factors[:2]).chunk(2, -1)), w_out, factors[2:])


def _plain_experts(x: Tensor, ids: Tensor, scores: Tensor, stacks: Sequence[Tensor]) -> Tensor:
    slots, counts = ids.flatten().argsort(), ids.flatten().bincount(minlength=len(stacks[0]))
    groups = x[slots // ids.shape[1]].split(counts.tolist())
    rows = torch.cat([_plain_mlp(*each) for each in zip(groups, *map(torch.unbind, stacks))])
    return (rows[slots.argsort()].view(*ids.shape, -1) * scores[..., None]).sum(1)


_DENSE, _DECODE = MlpSizes(4000, 2048, 8192), MlpSizes(8, 4096, 14336)
_EXPERTS, _FEW_TOKENS = MlpSizes(4000, 2048, 768, 32, 4), MlpSizes(4, 2048, 768, 32, 4)
_WIDE_EXPERTS = MlpSizes(8000, 2048, 2048, 4, 2)  # Narrow ones would stay in 16 bits.
TRIALS: dict[str, Callable[[torch.device], Trial]] = {
    "GELU with a bias, training": with_reduction,
    "MLP, forward": partial(mlp, _DENSE),
    "MLP, decode": partial(mlp, _DECODE),
    "MLP, training": partial(mlp, _DENSE, backward=True),
    "LoRA, training": partial(mlp, _DENSE, backward=True, lora=True),
    "experts, decode": partial(mlp, _FEW_TOKENS),
    "experts, training": partial(mlp, _EXPERTS, backward=True),
    "experts' LoRA, training": partial(mlp, _EXPERTS, backward=True, lora=True),
}
FP8_TRIALS: dict[str, Callable[[torch.device], Trial]] = {
    "act_quant": act_quant,
    "FP8 weights, decode": partial(mlp, _DECODE, fp8_weights=True),
    "FP8 weights, x's gradient": partial(mlp, _DENSE, backward=True, fp8_weights=True),
    "FP8 experts, decode": partial(mlp, _FEW_TOKENS, fp8_weights=True),
    "FP8 experts, forward": partial(mlp, _EXPERTS, fp8_weights=True),
}
FP8_TRAINING_TRIALS: dict[str, Callable[[torch.device], Trial]] = {
    "FP8 training": partial(mlp, _DENSE, backward=True, fp8=True),
    "FP8 training of experts": partial(mlp, _WIDE_EXPERTS, backward=True, fp8=True),
}
