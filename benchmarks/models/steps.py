"""Stock models with random weights, each with its inputs and its step, on the default device."""

import contextlib
import enum
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor, bfloat16, float32, nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from benchmarks.models.blocks import (
    Dit,
    DitBlock,
    FunctionalBlock,
    GroupedExperts,
    Mlp,
    OpaqueLinear,
    SquaredReluBlock,
)

T = TypeVar("T")
_VOCABULARY = 32000
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]


class Scale(enum.Enum):
    FULL = enum.auto()
    ONE_LAYER = enum.auto()  # needs the same kernels, and less memory
    TINY = enum.auto()  # for a CPU

    def pick(self, full: T, tiny: T) -> T:
        return tiny if self is Scale.TINY else full

    def layers(self, full: int = 4) -> int:
        return 1 if self is Scale.ONE_LAYER else self.pick(full, 2)


class Setup(NamedTuple):
    """`step` takes the model or a copy that shares its weights, and returns what it computed.

    `forward` is the same step as `fa.compare` takes it, which runs any backward itself.
    """

    model: nn.Module
    step: Callable[[nn.Module], Sequence[Tensor | None]]
    forward: Callable[[nn.Module], Tensor]
    warm_up: Callable[[nn.Module], Any] = lambda model: None


def _training(model: nn.Module, loss_of: Callable[[Any], Tensor], autocast: bool = False) -> Setup:
    parameters = [p for p in model.parameters() if p.requires_grad]
    device = parameters[0].device.type

    def forward(model: nn.Module) -> Tensor:
        with torch.autocast(device, bfloat16, enabled=autocast):
            return loss_of(model)

    def step(model: nn.Module) -> list[Tensor | None]:
        (loss := forward(model)).backward()
        gradients = [p.grad for p in parameters]
        for p in parameters:
            p.grad = None
        return [loss.detach(), *gradients]

    return Setup(model.train(), step, forward)


def _inference(
    model: nn.Module, forward: Callable[[Any], Sequence[Tensor]], autocast: bool = False
) -> Setup:
    device = next(model.parameters()).device.type

    def step(model: nn.Module) -> Sequence[Tensor]:
        with torch.no_grad(), torch.autocast(device, bfloat16, enabled=autocast):
            return forward(model)

    # Only the first: in generation, a near tie may change a token, and all that follows.
    return Setup(model.eval(), step, lambda model: step(model)[0])


def _tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    return torch.randint(model.config.vocab_size, shape)


def _next_token_training(model: Any, shape: tuple[int, int], autocast: bool = False) -> Setup:
    tokens = _tokens(model, shape)
    return _training(
        model, lambda m: m(input_ids=tokens, labels=tokens, use_cache=False).loss, autocast
    )


def _leaf(x: Tensor) -> Tensor:
    """An input that needs its gradient, as one inside a model does."""
    return x.detach().requires_grad_()


def _without_loss(block: nn.Module, shape: tuple[int, int], *others: Tensor) -> Setup:
    """A block's forward and backward in bfloat16, from a given gradient of its output."""
    inputs, grad = (torch.randn(shape, dtype=bfloat16) for _ in range(2))
    parameters = list(block.bfloat16().parameters())

    def step(block: nn.Module) -> list[Tensor]:
        y = block(x := _leaf(inputs), *others)
        return [y, *torch.autograd.grad(y, [x, *parameters], grad)]

    return Setup(block, step, lambda block: block(_leaf(inputs), *others))


def llama(
    scale: Scale,
    dtype: torch.dtype = bfloat16,
    layers: int = 4,
    hidden: int = 2048,
    intermediate: int = 8192,
    vocabulary: int = _VOCABULARY,
) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=scale.pick(vocabulary, 64),
        hidden_size=scale.pick(hidden, 32),
        intermediate_size=scale.pick(intermediate, 64),
        num_hidden_layers=scale.layers(layers),
        num_attention_heads=scale.pick(32, 4),
        num_key_value_heads=scale.pick(8, 2),
        eos_token_id=None,  # so that no generation ends early
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def llama_training(
    scale: Scale, dtype: torch.dtype = bfloat16, layers: int = 4, checkpointing: bool = False
) -> Setup:
    model = llama(scale, dtype, layers)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return _next_token_training(model, scale.pick((4, 2048), (2, 8)), dtype == float32)


def long_llama_training(scale: Scale) -> Setup:
    """With a small vocabulary, or the loss would set the peak."""
    model = llama(scale, hidden=4096, intermediate=14336, vocabulary=1024)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return _next_token_training(model, scale.pick((4, 16384), (2, 8)))


def long_mlp(scale: Scale, tokens: int = 65536, training: bool = True) -> Setup:
    tokens, hidden, intermediate = scale.pick((tokens, 4096, 14336), (32, 32, 64))
    mlp = gated_mlp(hidden, intermediate).bfloat16()
    if training:
        return _without_loss(mlp, (tokens, hidden))
    x = torch.randn(tokens, hidden, dtype=bfloat16)
    return _inference(mlp, lambda m: [m(x)])


def llama_selective_checkpointing(scale: Scale) -> Setup:
    setup = llama_training(scale)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    setup.model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    return setup


def llama_lora(scale: Scale) -> Setup:
    import peft  # takes seconds

    # By default B starts at zero, and with it A's gradient.
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama(scale), config)
    return _next_token_training(model, scale.pick((4, 2048), (2, 8)), autocast=True)


def llama_one_token(scale: Scale, layers: int) -> Setup:
    model = llama(scale, layers=layers)
    token = _tokens(model, (1, 1))
    return _inference(model, lambda m: [m(token).logits])


def llama_generation(scale: Scale, dtype: torch.dtype = bfloat16) -> Setup:
    model = llama(scale, dtype, hidden=4096, intermediate=14336)
    prompts = _tokens(model, (scale.pick(8, 2), 16))
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    return _inference(model, lambda m: m.generate(**inputs, **options).logits, dtype == float32)


def qwen3_moe_training(scale: Scale) -> Setup:
    config = transformers.Qwen3MoeConfig(
        vocab_size=scale.pick(_VOCABULARY, 64),
        hidden_size=scale.pick(2048, 32),
        moe_intermediate_size=scale.pick(768, 16),
        num_hidden_layers=scale.layers(2),
        num_attention_heads=scale.pick(32, 4),
        num_key_value_heads=4,
        head_dim=scale.pick(128, 8),
        num_experts=scale.pick(128, 4),
        num_experts_per_tok=scale.pick(8, 2),
        norm_topk_prob=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=bfloat16, experts_implementation="grouped_mm"
    )
    return _next_token_training(model, scale.pick((4, 2048), (2, 8)))


def gpt2_training(scale: Scale) -> Setup:
    config = transformers.GPT2Config(n_layer=scale.layers(), n_embd=scale.pick(768, 24))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=bfloat16)
    model.loss_type = "ForCausalLM"  # the default, which it would warn of
    return _next_token_training(model, scale.pick((8, 1024), (2, 8)))


def _base_settings(scale: Scale) -> dict[str, Any]:
    """BERT-base's and ViT-B's."""
    return {
        "hidden_size": scale.pick(768, 24),
        "intermediate_size": scale.pick(3072, 48),
        "num_hidden_layers": scale.layers(),
        # Or the first step sets it, and torch.compile compiles again for the second.
        "problem_type": "single_label_classification",
    }


def _bert(scale: Scale) -> Any:
    config = transformers.BertConfig(**_base_settings(scale))
    return transformers.AutoModelForSequenceClassification.from_config(config, dtype=bfloat16)


def bert_training(scale: Scale) -> Setup:
    model = _bert(scale)
    tokens = _tokens(model, scale.pick((32, 512), (2, 8)))
    labels = torch.randint(2, tokens.shape[:1])
    return _training(model, lambda m: m(tokens, labels=labels).loss)


def bert_inference(scale: Scale) -> Setup:
    model = _bert(scale)
    tokens = _tokens(model, scale.pick((1, 128), (1, 8)))
    return _inference(model, lambda m: [m(tokens).logits])


def vit_training(scale: Scale, dtype: torch.dtype = float32) -> Setup:
    batch, side = scale.pick((128, 224), (2, 32))
    config = transformers.ViTConfig(**_base_settings(scale), image_size=side, num_labels=1000)
    model = transformers.AutoModelForImageClassification.from_config(config, dtype=dtype)
    images, labels = torch.randn(batch, 3, side, side, dtype=dtype), torch.randint(1000, (batch,))
    return _training(model, lambda m: m(images, labels=labels).loss, dtype == float32)


def whisper_training(scale: Scale) -> Setup:
    """Whisper-small's widths."""
    batch, frames, tokens = scale.pick((8, 3000, 128), (2, 16, 4))
    sizes = {"layers": scale.layers(), "attention_heads": 12, "ffn_dim": scale.pick(3072, 48)}
    config = transformers.WhisperConfig(
        d_model=scale.pick(768, 24),
        max_source_positions=frames // 2,
        **{f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()},
    )
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=bfloat16)
    audio = torch.randn(batch, config.num_mel_bins, frames, dtype=bfloat16)
    labels = _tokens(model, (batch, tokens))
    return _training(model, lambda m: m(audio, labels=labels, use_cache=False).loss)


def dit_training(scale: Scale) -> Setup:
    batch, tokens, hidden, heads = scale.pick((32, 256, 1152, 16), (2, 8, 32, 2))
    model = Dit(DitBlock(hidden, heads) for _ in range(scale.layers())).bfloat16()
    patches = torch.randn(batch, tokens, hidden, dtype=bfloat16)
    condition = torch.randn(batch, hidden, dtype=bfloat16)
    return _training(model, lambda m: m(_leaf(patches), condition).square().mean())


def squared_relu_training(scale: Scale) -> Setup:
    tokens, hidden = scale.pick((32768, 768), (16, 16))
    # Both blocks at every scale, since a compiled graph is cached as a whole.
    model = nn.Sequential(SquaredReluBlock(hidden), SquaredReluBlock(hidden))
    x = torch.randn(tokens, hidden)
    return _training(model, lambda m: m(_leaf(x)).square().mean(), autocast=True)


def functional_block_training(scale: Scale) -> Setup:
    tokens, hidden = scale.pick((32768, 768), (16, 16))
    return _without_loss(FunctionalBlock(hidden), (tokens, hidden))


def grouped_experts_training(scale: Scale) -> Setup:
    """Qwen3-30B's experts, for 8192 tokens with 8 experts each."""
    rows, experts, hidden, intermediate = scale.pick((65536, 128, 2048, 768), (64, 4, 32, 16))
    # Multiples of 8, to which torchtitan pads them for `torch._grouped_mm`.
    counts = 8 * torch.randint(experts, (rows // 8,)).bincount(minlength=experts)
    return _without_loss(GroupedExperts(experts, hidden, intermediate), (rows, hidden), counts)


def gated_mlp(hidden: int, intermediate: int) -> nn.Module:
    from transformers.models.llama.modeling_llama import LlamaMLP  # takes seconds

    return LlamaMLP(transformers.LlamaConfig(hidden_size=hidden, intermediate_size=intermediate))


def gelu_mlp(hidden: int, intermediate: int) -> nn.Module:
    return Mlp(hidden, intermediate, nn.GELU())


def qwen3_expert_block(hidden: int, intermediate: int) -> nn.Module:
    """With its router. It takes tokens in one dimension."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = transformers.Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    block = Qwen3MoeSparseMoeBlock(config)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=config.initializer_range)
    return nn.Sequential(nn.Unflatten(0, (1, -1)), block, nn.Flatten(0, 1))


def add_lora(mlp: Any, rank: int = 16, dropout: float = 0.0, opaque_bases: bool = False) -> None:
    """Freezes a Llama's MLP, and gives it PEFT's float32 adapters."""
    import peft  # takes seconds

    for name in PROJECTIONS * opaque_bases:
        mlp.get_submodule(name).__class__ = OpaqueLinear
    # By default B starts at zero, and a GEMM of zeros draws less power.
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        lora_dropout=dropout,
        target_modules=PROJECTIONS,
        init_lora_weights=False,
    )
    peft.get_peft_model(mlp, config)


def lora_one_token(scale: Scale) -> Setup:
    hidden, intermediate = scale.pick((576, 1536), (32, 16))
    mlp, x = gated_mlp(hidden, intermediate).bfloat16(), torch.randn(1, hidden, dtype=bfloat16)
    add_lora(mlp)
    return _inference(mlp, lambda m: [m(x)], autocast=True)


def repeated_mlp_training(scale: Scale) -> Setup:
    tokens, hidden, intermediate = scale.pick((512, 2048, 8192), (4, 32, 64))
    chunks = torch.randn(16, tokens, hidden).unbind()

    def loss_of(mlp: nn.Module) -> Tensor:
        return torch.cat([mlp(_leaf(x)) for x in chunks]).square().mean()

    return _training(gated_mlp(hidden, intermediate), loss_of, autocast=True)


@functools.cache
def token_counts(choices: Sequence[int]) -> Callable[[], int]:
    """Draws each choice at most once in a process, unless there is only one.

    The contenders share the draws, since one would otherwise warm cuBLAS's cache for the next.
    """
    if len(choices) == 1:
        return lambda: choices[0]
    return random.sample(choices, len(choices)).pop


def expert_loop_training(scale: Scale) -> Setup:
    """Each MLP has its own 48 of the counts from 256 to 1023, so that their sum hardly varies."""
    hidden, intermediate = scale.pick((2048, 768), (32, 16))
    draws = [token_counts(range(low, low + 48)) for low in range(256, 1024, 48)]
    model = nn.ModuleList(gated_mlp(hidden, intermediate) for _ in draws).bfloat16()
    x = torch.randn(1024, hidden, dtype=bfloat16)

    def loss_of(mlps: nn.ModuleList) -> Tensor:
        return (
            torch.cat([mlp(_leaf(x[: draw()])) for mlp, draw in zip(mlps, draws)]).square().mean()
        )

    return _training(model, loss_of)


def single_mlp_training(
    scale: Scale,
    make: Callable[[int, int], nn.Module],
    sizes: tuple[int, int],
    tokens: Sequence[int],
    warm_tokens: Sequence[int] = (),
    adapt: Callable[[nn.Module], None] | None = None,
) -> Setup:
    """It has no loss, whose cost on the host would dilute the MLP's. Adapters bring autocast."""
    hidden, intermediate = scale.pick(sizes, (32, 16))
    model, draw = make(hidden, intermediate).bfloat16(), token_counts(tokens)
    inputs, grad = torch.randn(2, max((*tokens, *warm_tokens)), hidden, dtype=bfloat16)
    region: Callable[[], Any] = contextlib.nullcontext
    if adapt:
        adapt(model)
        region = functools.partial(torch.autocast, inputs.device.type, bfloat16)
    parameters = [p for p in model.parameters() if p.requires_grad]

    def forward(mlp: nn.Module, x: Tensor | None = None) -> Tensor:
        with region():
            return mlp(_leaf(inputs[: draw()]) if x is None else x)

    def step(mlp: nn.Module, count: int = 0) -> list[Tensor]:
        y = forward(mlp, x := _leaf(inputs[: count or draw()]))
        return [y, *torch.autograd.grad(y, [x, *parameters], grad[: len(x)])]

    return Setup(model, step, forward, lambda mlp: [step(mlp, count) for count in warm_tokens])
