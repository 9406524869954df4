"""fa.patch's report says what will run, and names each MLP that it leaves alone."""

import functools
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.patching.blocks import HIDDEN, Block, frozen_calls, fused_calls, llama, with_between


class Packed(torch.Tensor):
    """As torchao's weights are, a subclass that knows F.linear."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


@pytest.fixture
def families():
    pytest.importorskip("transformers", reason="needs transformers")
    return pytest.importorskip("tests.patching.families")


def row(report):
    return str(report).splitlines()[1].split(" 1  ")[1]


@pytest.mark.parametrize("name", ["gate", "down"])
def test_a_quantised_weight(name):
    block = Block(llama)
    layer = getattr(block, name)
    layer._parameters["weight"] = layer.weight.detach().as_subclass(Packed)
    assert row(fa.patch(block)) == f"swiglu, alone ({name}'s weight is a Packed)"
    assert fused_calls(block, torch.ones(3, HIDDEN)) == ["swiglu"]


def test_a_hook_is_named():
    block = Block(llama)
    block.down.register_forward_hook(lambda *_: None)
    assert row(fa.patch(block)) == "swiglu, with the first projection (down has a hook)"
    with block.act.register_forward_hook(lambda *_: None), pytest.warns(match="nothing to fuse"):
        assert "its activation has a hook" in fa.patch(block).skipped[""]
    assert fused_calls(block, torch.ones(3, HIDDEN)) == ["linear_act"]


def test_an_optional_argument_is_named():
    class Masked(Block):
        def forward(self, x, mask=None):
            return llama(self, x if mask is None else x * mask)

    assert row(fa.patch(Masked(llama))).endswith("(only in calls that pass nothing but x)")


def test_recompute_without_effect():
    block = Block(with_between, between=nn.Dropout(0.5))
    with pytest.warns(UserWarning, match="recompute=True has no effect on this model"):
        fa.patch(block, recompute=True)
    lines = str(fa.patch(nn.ModuleList([block, Block(llama)]), recompute=True)).splitlines()
    assert ["recompute=True has no effect" in line for line in lines[1:]] == [True, False]


def test_training_is_described_too():
    def body(m, x):
        h = m.act(m.gate(x))
        return m.down(F.dropout(h) if m.training else h)

    with pytest.warns(UserWarning, match="recompute=True has no effect"):
        report = fa.patch(Block(body).eval(), recompute=True)
    assert "both projections; in training, silu, with the first projection" in row(report)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Block(lambda m, x: m.down(F.glu(m.packed(x)))), "glu is not fused"),
        (Block(lambda m, x: m.down(m.packed(x).chunk(2, -1)[0].relu_())), "relu is not fused"),
        (Block(lambda m, x: m.down(F.silu(m.gate(x).float()).half())), "in float32"),
        (Block(lambda m, x: m.down(fa.swiglu(m.packed(x)))), "fa.mlp would fuse"),
        (Block(llama, act=fa.nn.SiLU()), "act is an op of fused_act"),
        (nn.Sequential(nn.Conv2d(4, 8, 1), nn.GELU(), nn.Conv2d(8, 4, 1)), "convolutions"),
    ],
)
def test_a_reason_names_its_cause(module, reason):
    with pytest.warns(UserWarning, match="nothing to fuse"):
        assert reason in fa.patch(module).skipped[""]


def test_patching_again_drops_what_no_longer_holds():
    block = Block(llama)
    fa.patch(block)
    block.act = nn.Softmax(-1)
    with pytest.warns(UserWarning, match="nothing to fuse"):
        fa.patch(block)
    block.act = nn.SiLU()
    assert fused_calls(block, torch.ones(3, HIDDEN)) == []


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h"])
def test_experts_are_listed_as_patched_only_if_our_op_runs(family, implementation, families):
    model = families.tiny_model(family)
    model.set_experts_implementation(implementation)
    report = fa.patch(model)
    name, experts = next(pair for pair in model.named_modules() if pair[0].endswith(".experts"))
    with frozen_calls(experts) as calls:
        weight = next(experts.parameters())
        width = weight.shape[1 if family == "gpt_oss" else 2]
        experts(torch.randn(4, width), torch.tensor([[0, 1]] * 4), torch.ones(4, 2))
    assert (name in report.patched, name in report.skipped) == (bool(calls.ours), not calls.ours)


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
@pytest.mark.parametrize(
    ("family", "weight", "advice"),
    [
        ("whisper", ".fc1.weight", "give its MLP a module of its own"),
        ("opt", ".fc1.weight", "give its MLP a module of its own"),
        ("bloom", ".dense_h_to_4h.weight", "gelu_impl is not a known activation"),
        ("jetmoe", ".input_linear.weight", "call fa.mlp"),
        ("llama4_text", ".gate_up_proj", "call fa.mlp"),
    ],
)
def test_every_mlp_that_is_left_alone_is_named(family, weight, advice, families):
    model = families.tiny_model(family)
    owners = [n.removesuffix(weight) for n, _ in model.named_parameters() if n.endswith(weight)]
    report = fa.patch(model)
    assert owners
    assert all(advice in report.skipped[name] for name in owners)


def test_pytorchs_own_transformer_layer_is_named():
    with pytest.warns(UserWarning, match="nothing to fuse"):
        report = fa.patch(nn.TransformerEncoderLayer(8, 2, 16))
    assert "give its MLP a module of its own" in report.skipped[""]


COMPILER = 'torch.compile(model, backend="fused_act")'


def advised(model):
    """The names in the rows that recommend the compiler."""
    return [line.split()[0] for line in str(fa.patch(model)).splitlines() if COMPILER in line]


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
@pytest.mark.parametrize(
    ("family", "rows"),
    [
        *((family, ["model.decoder.layers.*"]) for family in ("whisper", "bart", "opt")),
        ("bert", ["bert.encoder.layer.*.intermediate"]),
        ("llama4_text", ["model.layers.0.feed_forward.experts"]),  # "if they are grouped_mm"
        *((family, []) for family in ("gpt2", "llama", "bloom")),
    ],
)
def test_the_compiler_is_recommended_for_a_family(family, rows, families):
    assert advised(families.tiny_model(family)) == rows


@pytest.mark.parametrize("activation", ["gelu-approximate", "swiglu"])
def test_the_compiler_is_recommended_for_diffusers(activation):
    attention = pytest.importorskip("diffusers.models.attention", reason="needs diffusers")
    assert advised(attention.FeedForward(8, activation_fn=activation)) == ["net.0"]


class Bare(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.last = nn.Parameter(torch.ones(8, 16)), nn.Parameter(torch.ones(16, 8))
        self.activation = activation

    def forward(self, x):
        return self.activation(x @ self.first) @ self.last


def branching(m, x):
    return llama(m, x) if x.sum() > 0 else x


def quantised(module):
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            layer._parameters[name] = weight.detach().as_subclass(Packed)
    return module


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
@pytest.mark.parametrize(
    ("make", "helps"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), True),
        (lambda: Bare(F.gelu), True),
        (lambda: Block(branching), True),
        (lambda: quantised(Bare(F.gelu)), False),
        (lambda: quantised(Block(branching)), False),
        (lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.GELU(), nn.Conv2d(8, 4, 1)), False),
        (lambda: nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.GELU()), nn.Linear(8, 4)), True),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()), False),
    ],
)
def test_the_compiler_is_recommended_only_for_plain_mlps(make, helps):
    assert bool(advised(make())) == helps


def test_recompute_has_no_effect_where_a_bias_broadcasts():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    model[0].bias = nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="recompute=True has no effect"):
        assert "alone" in repr(fa.patch(model, recompute=True))


def skipped(model):
    """Without attention, and with one entry for all layers."""
    rows = fa.patch(model).skipped.items()
    return {re.sub(r"\d+", "*", name): why for name, why in rows if why != "it is attention"}


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("FluxTransformer2DModel", ["single_transformer_blocks.*"]),
        ("Flux2Transformer2DModel", ["transformer_blocks.*.ff", "transformer_blocks.*.ff_context"]),
        *((f"{name}Model", []) for name in ("WanTransformer3D", "CosmosTransformer3D")),
        ("QwenImageTransformer2DModel", []),
        ("UNet2DConditionModel", []),
    ],
)
def test_only_the_mlps_of_a_diffusion_model_have_rows(name, rows):
    kind = getattr(pytest.importorskip("diffusers", reason="needs diffusers"), name)
    depths = {key: 1 for key in inspect.signature(kind).parameters if re.match("num.*layers", key)}
    with torch.device("meta"):
        found = skipped(kind(**depths))
    if name == "Flux2Transformer2DModel":
        reason = found.pop("single_transformer_blocks.*.attn")
        assert reason == "it is attention, whose projections also hold an MLP's"
    assert list(found) == rows
    assert all(COMPILER in reason for reason in found.values())


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
@pytest.mark.parametrize(
    "family",
    [
        *("mamba", "recurrent_gemma", "qwen3_next", "qwen3_5_text", "falcon_h1", "xlstm"),
        "bert",
        "xlnet",
    ],
)
def test_mixers_and_routers_are_no_mlps(family, families):
    config = families.transformers.AutoConfig.for_model(family, num_hidden_layers=2)
    with torch.device("meta"):
        assert skipped(families.transformers.AutoModel.from_config(config)) == {}


@pytest.mark.parametrize("family", ["qwen2_moe", "hunyuan_v1_moe"])
def test_peft_adds_no_row_to_a_model_that_is_fused_throughout(family, families):
    peft = pytest.importorskip("peft", reason="needs peft")
    config = peft.LoraConfig(target_modules="all-linear")
    assert skipped(peft.get_peft_model(families.tiny_model(family), config)) == {}


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
def test_quantised_experts_are_not_told_to_call_us(families):
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    experts = Mxfp4GptOssExperts(families.tiny_config("gpt_oss", intermediate_size=64))
    assert "4-bit" in skipped(experts)[""]
    assert "fa.m" not in skipped(quantised(families.tiny_experts("llama4_text")))[""]


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
def test_a_block_with_a_backward_of_its_own_is_not_told_to_compile():
    class Gate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, gate, up: F.silu(gate) * up)

    block = Block(lambda m, x: m.down(Gate.apply(m.gate(x), m.up(x))))
    assert skipped(block) == {"": "its forward calls Gate, an autograd.Function"}


class Conditioned(nn.Module):
    """As FLUX's AdaLayerNormZero."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 8)

    def forward(self, x, emb=None):
        return x * self.linear(F.silu(emb))


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Conditioned(), "needs an argument that it declares as optional"),
        (nn.Sequential(nn.SiLU(), nn.Linear(4, 8)), "no activation follows"),
        (Block(lambda m, x: m.down(F.relu((h := m.gate(x)) - h.mean()))), "no elementwise"),
    ],
)
def test_a_reason_blames_no_innocent_step(module, reason):
    assert reason in skipped(module)[""]


def test_a_new_forward_is_not_called_a_hook():
    block = Block(llama)
    block.down.forward = functools.partial(nn.Linear.forward, block.down)
    assert row(fa.patch(block)).endswith("(torch has replaced the forward of down)")


@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
def test_experts_and_first_halves_that_cannot_be_traced_have_rows(families):
    class Half(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(4, 8), nn.Linear(4, 8)

        def forward(self, x):
            return F.silu(self.gate(x)) * self.up(x) if x.sum() > 0 else x

    experts = families.tiny_experts("mixtral")
    experts.act_fn = Half()
    experts.act_fn.gate = experts.act_fn.up = None
    assert list(fa.patch(nn.ModuleList([Half(), experts])).skipped) == ["0", "1"]
