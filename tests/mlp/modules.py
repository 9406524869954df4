"""The stock modules of the forms in forms.py. Given `options`, some call our functions instead."""

import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.support import learnable

HIDDEN, WIDTH, EXPERTS = 16, 24, 4
LEADING, TOKENS = (2, 5), 10
RANKS_AND_SCALES = (4, 0.7), (8, 1.4), (3, -0.6)


class SwiGLU(nn.Module):
    arity, ours = 2, "swiglu"

    def forward(self, gate, up):
        return F.silu(gate) * up


class GptOss(nn.Module):
    """It has options. No input comes near its limit, where rounding would decide a gradient."""

    arity = 2

    @property
    def ours(self):
        return fa.swiglu_oai.bind(alpha=1.5, limit=7.0)

    def forward(self, gate, up):
        gate = gate.clamp(max=7.0)
        return gate * torch.sigmoid(1.5 * gate) * (up.clamp(-7.0, 7.0) + 1)


class Learnable(nn.Module):
    arity = 2

    def __init__(self):
        super().__init__()
        self.alpha, self.beta = (nn.Parameter(torch.rand(shape) + 0.5) for shape in [WIDTH, ()])

    @property
    def ours(self):
        return learnable.mixed.bind(alpha=self.alpha, beta=self.beta)

    def forward(self, gate, up):
        return (gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)).to(gate.dtype)


class GELU(nn.GELU):
    arity, ours = 1, "gelu"


class Tanh(nn.Tanh):
    """Its derivative needs only its output."""

    arity, ours = 1, "tanh"


class Identity(nn.Identity):
    arity, ours = 1, None


class Adapted(nn.Linear):
    """LoRA without PEFT, under PEFT's names."""

    def __init__(self, inputs, outputs, bias, rank, scale):
        super().__init__(inputs, outputs, bias)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(inputs, rank, False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, outputs, False)})
        self.scaling = {"default": scale}

    @property
    def term(self):
        return fa.LoRA(*factors_of(self), self.scaling["default"])

    def forward(self, x):
        term = self.lora_B["default"](self.lora_A["default"](x))
        return super().forward(x) + term * self.scaling["default"]


def factors_of(layer):
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


def _term_of(layer):
    return getattr(layer, "term", None)


def _weight_of(layer):
    if isinstance(layer, _Frozen):
        return layer.quantized
    return layer.matrices if isinstance(layer, Stack) else layer.weight


def _one_or_pair(items):
    return items[0] if len(items) == 1 or items[0] is None else tuple(items)


class _Projections(nn.Module):
    """Its forward is plain PyTorch until it has `options` for one of our functions."""

    def __init__(self, layer, act, layout, last=True):
        super().__init__()
        self.act, self.layout, self.options = act(), layout, None
        widths = [2 * WIDTH] if layout else [WIDTH] * act.arity
        self.first = nn.ModuleList(layer(HIDDEN, width) for width in widths)
        self.down = layer(WIDTH, HIDDEN) if last else None

    def activate(self, parts):
        if self.layout == "interleaved":
            parts = parts[0][..., 0::2], parts[0][..., 1::2]
        elif self.layout:
            parts = parts[0].chunk(2, -1)
        return self.act(*parts)

    def keywords(self):
        lora = _one_or_pair([_term_of(layer) for layer in self.first])
        terms = {"lora_in": lora, "lora_out": _term_of(self.down)} if self.down else {"lora": lora}
        layout = self.layout or "gate_up"
        return {"activation": self.act.ours, "layout": layout, **terms, **self.options}


class Dense(_Projections):
    def __init__(self, act=SwiGLU, layout=None, bias=True, last=True, lora=False):
        terms = iter(RANKS_AND_SCALES)

        def layer(*sizes):
            return Adapted(*sizes, bias, *next(terms)) if lora else nn.Linear(*sizes, bias)

        super().__init__(layer, act, layout, last)

    def forward(self, x):
        down = self.down
        if self.options is None:
            value = self.activate([layer(x) for layer in self.first])
            return value if down is None else down(value)
        weight = _one_or_pair([*map(_weight_of, self.first)])
        bias = _one_or_pair([layer.bias for layer in self.first])
        if down is None:
            return fa.linear_act(x, weight, bias, **self.keywords())
        return fa.mlp(x, weight, _weight_of(down), bias, down.bias, **self.keywords())


class Stack(nn.Module):
    """A projection for each expert. Its forward is transformers' batched_mm."""

    def __init__(self, inputs, outputs, bias, transposed):
        super().__init__()
        shape, self.transposed = (inputs, outputs) if transposed else (outputs, inputs), transposed
        self.weight = nn.Parameter(torch.randn(EXPERTS, *shape) / (2 * inputs) ** 0.5)
        self.bias = nn.Parameter(torch.randn(EXPERTS, outputs) / 4) if bias else None

    @property
    def matrices(self):
        return self.weight.mT if self.transposed else self.weight

    def forward(self, rows, ids):
        operands = rows[:, None], self.matrices[ids].mT
        if self.bias is None:
            return torch.bmm(*operands)[:, 0]
        return torch.baddbmm(self.bias[ids][:, None], *operands)[:, 0]


class AdaptedStack(Stack):
    """Its factors are laid out as PEFT's are: b is dense along the experts."""

    def __init__(self, inputs, outputs, bias, transposed, rank, scale):
        super().__init__(inputs, outputs, bias, transposed)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(inputs, EXPERTS * rank, False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank * EXPERTS, outputs, False)})
        self.scaling = {"default": scale}

    @property
    def term(self):
        a, b = factors_of(self)
        b = b.unflatten(1, (-1, EXPERTS)).permute(2, 0, 1)
        return fa.LoRA(a.unflatten(0, (EXPERTS, -1)), b, self.scaling["default"])

    def forward(self, rows, ids):
        a, b, scale = self.term
        return super().forward(rows, ids) + (rows[:, None] @ a[ids].mT @ b[ids].mT)[:, 0] * scale


def in_fp8(module):
    """Freezes each projection's weight in FP8. The stock forward dequantises it.

    The blocks end short, and are too small for FP8's tensor cores, so only the weights are rounded.
    Casting the module changes no byte, and no scale's value.
    """
    for layer in (*module.first, *filter(None, [module.down])):
        weight, block = layer.weight, (16, 8) if layer is module.down else (20, 12)
        is_transposed = getattr(layer, "transposed", False)
        data, scale, _ = fa.QuantizedWeight.quantize(weight.mT if is_transposed else weight, block)
        del layer.weight
        layer.__class__, layer.block, layer.transposed = _FROZEN[type(layer)], block, False
        data = data.view(torch.uint8)
        layer.register_buffer("data", data.mT.contiguous().mT if is_transposed else data)
        layer.register_buffer("scale", scale.log2().round().exp2())
    return module


class _Frozen:
    @property
    def quantized(self):
        data = self.data.view(torch.float8_e4m3fn)
        return fa.QuantizedWeight(data, self.scale.float(), self.block)

    @property
    def weight(self):
        data, rows, columns = self.quantized.data, *self.block
        i, j = (torch.arange(size, device=data.device) for size in data.shape[-2:])
        return data.to(self.scale.dtype) * self.scale[..., i[:, None] // rows, j // columns]


class FrozenLinear(_Frozen, nn.Linear): ...


class FrozenAdapted(_Frozen, Adapted): ...


class FrozenStack(_Frozen, AdaptedStack): ...


_FROZEN = {nn.Linear: FrozenLinear, Adapted: FrozenAdapted, AdaptedStack: FrozenStack}


class Router(nn.Module):
    """It gives only the weights. Having no matmul, it keeps its precision and counts no FLOPs."""

    def __init__(self, top_k):
        super().__init__()
        self.directions = nn.Parameter(torch.randn(top_k, HIDDEN) / 4)
        self.shift = nn.Parameter(torch.ones(top_k))

    def forward(self, x):
        return torch.sigmoid((x[..., None, :] * self.directions).sum(-1) + self.shift)


class Mixture(_Projections):
    """A token's position decides its experts, so no rounding does. Expert 1 has no token, and
    some slots or rows have no expert."""

    def __init__(
        self, act=SwiGLU, layout=None, bias=True, transposed=False, presorted=False, lora=False
    ):
        terms = iter(RANKS_AND_SCALES)

        def layer(*sizes):
            form = *sizes, bias, transposed
            return AdaptedStack(*form, *next(terms)) if lora else Stack(*form)

        super().__init__(layer, act, layout)
        self.router, self.presorted = Router(1 if presorted else 2), presorted
        tenths, choices = [3, 3, 7, 9], [[0, 2], [3, 0], [2, -1], [0, 3], [EXPERTS, 2]]
        self.register_buffer("routing", torch.tensor(tenths if presorted else choices).int())

    def forward(self, x):
        rows, weights = x.flatten(0, -2), self.router(x)
        position = torch.arange(rows.shape[0], device=x.device)
        if self.presorted:
            offsets = self.routing * rows.shape[0] // 10
            ids = (position[:, None] >= offsets).sum(1, keepdim=True)
        else:
            ids = self.routing[position % 5]
        if self.options is None:
            return self._by_slot(rows, ids, weights.flatten(0, -2)).view(x.shape)
        w_in = _one_or_pair([*map(_weight_of, self.first)])
        b_in = _one_or_pair([stack.bias for stack in self.first])
        layers = w_in, _weight_of(self.down), b_in, self.down.bias
        if not self.presorted:
            return fa.moe(x, ids.view(weights.shape), weights, *layers, **self.keywords())
        scale = weights.flatten()
        value = fa.grouped_mlp(rows, offsets, *layers, row_scale=scale, **self.keywords())
        return value.view(x.shape)

    def _by_slot(self, x, ids, weights):
        experts = ids.clamp(0, EXPERTS - 1)
        weights, experts = weights * (experts == ids), experts.flatten()
        rows = x.repeat_interleave(ids.shape[1], 0)
        results = self.down(self.activate([stack(rows, experts) for stack in self.first]), experts)
        return (results.unflatten(0, ids.shape) * weights[..., None]).sum(1).to(results.dtype)


class Llama(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(HIDDEN, WIDTH, bias) for _ in range(2))
        self.down_proj, self.act = nn.Linear(WIDTH, HIDDEN, bias), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.act = nn.Linear(HIDDEN, WIDTH), nn.Linear(WIDTH, HIDDEN), nn.ReLU()

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))
