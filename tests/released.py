"""What a release stores. `python -m tests.released` writes it to tests/data/<version>."""

import inspect
import json
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa

DATA = Path(__file__).parent / "data"
ops = torch.ops.fused_act


@fa.define
def stored_snake(x, *, alpha: torch.Tensor, gain: float = 1.0):
    return x + gain * torch.sin(alpha * x) ** 2


class Backward(nn.Module):
    """The ops that the export of a training step holds."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Parameter(torch.randn(4, 4)) for _ in range(2))

    def forward(self, x):
        options = {"activation": "swiglu(limit)", "scalars": [1.5]}
        *saved, value = ops._linear_act_for_backward(x, self.gate, None, self.up, **options)
        gradients = ops._mlp_backward(value, self.gate, *saved, **options, return_value=True)
        return *gradients, *ops._geglu_backward(x, *saved), *ops._relu_backward(x, value)


class Sums(Backward):
    """Those for the gradients of biases, of tensor parameters, and of a pair's input."""

    def forward(self, x):
        gate, up, alpha = x @ self.gate, x @ self.up, self.up[0]
        snake = {"activation": "fused_act_user.stored_snake(alpha)", "output_mask": [True, True]}
        return (
            *ops._mlp_backward_sums(x, self.up, gate, up, activation="swiglu", output_mask=[True]),
            *ops._mlp_backward_sums_learnable(x, self.up, gate, None, [alpha], **snake),
            ops._paired_matmul(gate, self.gate, up, self.up, activation="linear"),
            ops._paired_matmul_learnable(gate, self.gate, up, self.up, [], activation="linear"),
            *ops._functional_backward(
                x, ops._functional(x, name="softsign"), name="elu", alpha=0.5
            ),
            *ops._logsigmoid_backward(x, ops._logsigmoid(x)),
            *ops._tanhshrink_backward(x, ops._tanhshrink(x)),
        )


class Quantized(nn.Module):
    def forward(self, x):
        q, scale = fa.act_quant(x, activation=fa.swiglu_oai.bind(limit=7.0), layout="interleaved")
        return q.float() * scale


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gated = fa.nn.Experts(3, 4, 6, fa.swiglu_oai.bind(limit=2.0), True, layout="up_gate")
        snake = stored_snake.module(alpha=torch.rand(6) + 1)
        self.ungated = fa.nn.Experts(3, 4, 6, snake, recompute=True)

    def forward(self, x):
        weights, ids = x.softmax(-1).topk(2)  # of which 3 names no expert
        stacks, offsets = (self.gated.gate_up_proj, self.gated.down_proj), torch.tensor([1, 1, 3])
        y = self.gated(x, ids, weights) + self.ungated(x, ids, weights)
        return fa.grouped_mlp(y, offsets, *stacks, activation="geglu", row_scale=x[:, 0])


class ExpertsBackward(nn.Module):
    """The ops that the export of the experts' training step holds."""

    def __init__(self):
        super().__init__()
        self.w_in, self.w_out = (nn.Parameter(torch.randn(4, 4, width)) for width in (4, 2))

    def forward(self, x):
        weights, ids = x.softmax(-1).topk(2)
        operands = x, ids, weights, self.w_in, self.w_out, None, None, None, None
        options = {"activation": "swiglu", "presorted": False}
        y, saved = ops._experts_for_backward(*operands, [], **options, recompute=False)
        options["output_mask"] = [True] * 4 + [False] * 4
        *first, rows = ops._experts_backward(*operands, x, saved, None, [], **options)
        return y, *first, *ops._experts_input_backward(*operands, x, rows, None, [], **options)


def _factors(outputs, rank, inputs):
    return nn.ParameterList([torch.randn(rank, inputs) / 2, torch.randn(outputs, rank) / 2])


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.first, self.last = _factors(6, 3, 4), _factors(4, 1, 6)
        self.snake = stored_snake.module(alpha=torch.rand(6) + 1)

    def forward(self, x):
        gate, up, down = self.gate, self.up, self.down
        first, last = fa.LoRA(*self.first, 0.5), fa.LoRA(*self.last)
        pair = x, (gate.weight, up.weight), down.weight, (gate.bias, up.bias), down.bias
        gated = fa.mlp(*pair, activation=fa.swiglu.bind(limit=2.0), lora_in=(None, first))
        options = {"activation": self.snake, "recompute": True, "lora_in": first, "lora_out": last}
        ungated = fa.mlp(x, gate.weight, down.weight, **options)
        packed = fa.linear_act(x, up.weight, activation="geglu", layout="interleaved", lora=first)
        return torch.cat([gated, ungated, packed], -1)


class LowRankBackward(LowRank):
    """The ops that the export of a training step with LoRA holds, with dropout and over a base."""

    def forward(self, x):
        options = {"activation": "silu", "lora_scales": [0.5, 1.0, 2.0]}
        adapters = *self.first, None, None, *self.last, x > 0, None, None
        operands = x, self.up.weight, None, None, None, self.down.weight, *[None] * 3, *adapters
        value, thin, *saved = ops._lora_first_half(*operands, [], **options, recompute=False)
        y = ops._lora_last_half(*operands, thin, value, [], **options)
        mask = [tensor is not None for tensor in operands[:15]]
        given = *operands, thin, *saved, None, y, None
        gradients = ops._lora_backward(*given, [], **options, output_mask=mask)
        over_base = x, *[None] * 6, self.up(x), None, *adapters
        return y, *gradients, *ops._lora_forward(*over_base, [], **options)


INFERENCE = {
    "backward_ops": Backward,
    "sums": Sums,
    "quantized": Quantized,
    "experts_backward": ExpertsBackward,
    "lora_backward": LowRankBackward,
}


def models():
    patched = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 4))
    fa.patch(patched, recompute=True)
    layers = nn.Sequential(
        fa.nn.GatedMLP(4, 8, fa.swiglu.bind(limit=2.0), bias=True),
        fa.nn.MLP(4, 8, fa.nn.Softcap(0.5), recompute=True),
        fa.nn.GELU("tanh"),
        fa.nn.GeGLU(layout="up_gate"),
    )
    own = nn.Sequential(
        fa.nn.MLP(4, 8, stored_snake.module(alpha=torch.rand(8) + 1, gain=0.5)),
        stored_snake.module(alpha=torch.rand(4) + 1),
    )
    torchs = nn.Sequential(
        fa.nn.MLP(4, 8, nn.LeakyReLU(0.3), out_features=6),
        fa.nn.GatedMLP(6, 8, nn.GLU(), out_features=5),
        fa.nn.MLP(5, 8, F.logsigmoid, out_features=4),
        fa.nn.MLP(4, 8, partial(F.hardtanh, min_val=-0.25)),
        fa.nn.MLP(4, 8, nn.Tanhshrink(), out_features=2),
    )
    for parameter in torchs.parameters():
        parameter.data *= 2  # or the first layers' gradients would vanish below the tolerance
    dense = {"patched": patched, "layers": layers, "own_op": own, "torch_activations": torchs}
    return dense | {"experts": Routed(), "lora": LowRank()}


class Router(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x):
        weights, ids = x.softmax(-1).topk(2)
        return self.experts(x, ids, weights)


def patched_blocks():
    """Those of transformers and PEFT. They are stored apart, since loading them needs both."""
    import peft
    from transformers import LlamaConfig, MixtralConfig
    from transformers.models.llama.modeling_llama import LlamaMLP
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 1}
    lora = peft.LoraConfig(r=2, target_modules=["gate_proj", "down_proj"], init_lora_weights=False)
    config = MixtralConfig(**sizes, num_local_experts=4, experts_implementation="grouped_mm")
    blocks = {
        "llama": LlamaMLP(LlamaConfig(**sizes)),
        "peft": peft.inject_adapter_in_model(lora, LlamaMLP(LlamaConfig(**sizes))),
        "mixtral": Router(MixtralExperts(config)),
    }
    for block in blocks.values():
        for parameter in block.parameters():
            nn.init.normal_(parameter, std=0.5)
        fa.patch(block)
    return blocks


def results(module, x):
    """Its outputs, and the gradients of the input and of its parameters in the order of names."""
    x = x.detach().requires_grad_()
    value = module(x)
    leaves = [x, *(p for _, p in sorted(module.named_parameters()) if p.requires_grad)]
    return [value.detach(), *torch.autograd.grad(value.square().sum(), leaves)]


def interface():
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fused_act::")
    ]
    schemas = {name: str(getattr(ops, name.partition("::")[2]).default._schema) for name in names}
    public = {name: getattr(fa, name) for name in fa.__all__ if name not in ("nn", "Activation")}
    public |= {f"nn.{name}": getattr(fa.nn, name) for name in fa.nn.__all__}
    signatures = {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(value).parameters.values()
        ]
        for name, value in public.items()
    }
    return {"schemas": schemas, "signatures": signatures}


def store(folder):
    folder.mkdir()
    torch.manual_seed(0)
    x, modules = 2 * torch.randn(3, 4), models()
    expected = {name: results(module, x) for name, module in modules.items()}
    inference = {name: make().requires_grad_(False) for name, make in INFERENCE.items()}
    expected |= {name: module(x) for name, module in inference.items()}
    torch.save((x, expected), folder / "expected.pt")
    torch.save(modules, folder / "modules.pt")
    torch.save({name: each.state_dict() for name, each in modules.items()}, folder / "states.pt")
    for name, module in (modules | inference).items():
        program = torch.export.export(module, (x,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds paths
        torch.export.save(program, folder / f"{name}.pt2")
    blocks = {name: (block, results(block, x)) for name, block in patched_blocks().items()}
    torch.save(blocks, folder / "patched_blocks.pt")
    entries = (
        f'"{kind}": {{\n' + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in sorted(table.items()))
        for kind, table in interface().items()
    )
    (folder / "interface.json").write_text("{" + "\n},\n".join(entries) + "\n}}\n")


if __name__ == "__main__":
    from tests import released  # so that a pickle names this module's classes, not __main__'s

    released.store(DATA / fa.__version__)
