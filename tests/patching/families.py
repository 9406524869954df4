"""Tiny forms of transformers' causal language models. Run as a module, it sweeps them all."""

import collections
import copy
import re
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fused_act as fa
from tests.patching.blocks import frozen_calls

_SIZES = {
    r"(decoder_|num_)?(n_|hidden_)?layers?": 2,
    r"vocab_size(_per_layer_input)?": 128,
    r"hidden_size|d_model|n_embd|embed(ding)?_(dim|size)|word_embed_proj_dim|lru_width": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim).*|dff|n_inner": 48,
    r"(num_|n_|decoder_)(attention_)?heads?|num_key_value_heads|(num_|n_)kv_heads|mamba_n_heads": 4,
    r"(global_|v_)?head_dim|kv_channels|(q|kv|o)_lora_rank|hidden_size_per_layer_input": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|(pad|bos|eos)_token_id": 1,
    r"rotary_dim|mamba_chunk_size|mamba_d_state": 8,
    r"num_kv_shared_layers": 0,
}
# Sizes that some configs leave as None, and their models cannot.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_GEMMA_EXPERTS = {"enable_moe_block": True, "moe_intermediate_size": 48, "num_experts": 4}
# What a family needs beyond those, to run or to have its experts.
_SETTINGS = {
    "bailing_hybrid": {"num_expert_group": 1, "expert_swiglu_limit_list": [0, 7.0]},
    "dots1": {"n_shared_experts": 1},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": _GEMMA_EXPERTS | {"top_k_experts": 2},
    "kolibri1_1": {"kv_source_layers": [0, 1], "index_layers": [1], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "zaya": {"num_experts_per_tok": 1},
}
# Found by the names that authors give them, and so apart from how `patch` finds them.
_GATE = re.compile(r"(.*)\.(gate_proj|gate_up_proj|w3|v1|wi_1|input_linear)(\.weight)?")
_EXPERTS = re.compile(r"(.*\.experts)\..*")
_MAX_PARAMETERS = 30e6


def tiny_config(family, **settings):
    def shrunk(values):
        result = {}
        for key, value in values.items():
            size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
            if key == "per_layer_config":
                result[key] = {}
            elif isinstance(value, dict) and key.endswith("config"):
                result[key] = value | shrunk(value)
            elif size is not None and (type(value) is int or (value is None and key in _NEEDED)):
                result[key] = size
            elif size is not None and isinstance(value, list) and "token" not in key:
                result[key] = [size] * 2
            elif isinstance(value, list) and len(value) == values.get("num_hidden_layers"):
                result[key] = [value[0], value[-1]]
        return result | _SETTINGS.get(values.get("model_type"), {})

    default = transformers.AutoConfig.for_model(family)
    sizes = shrunk(default.to_dict())
    if "qk_rope_head_dim" in default.to_dict():
        sizes.pop("head_dim", None)
    return type(default)(**sizes | settings)


def tiny_model(family, **settings):
    """Its MLPs' weights are large enough for the pre-activations to reach a clamp."""
    config = tiny_config(family, **settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MAX_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and re.search(r"(gate|up)_proj|\.w[13]|fc1|c_fc", name):
                weight.normal_(0, 0.7)
            elif name.endswith("experts.down_proj_bias"):
                weight.normal_(0, 0.1)
    return model


def tiny_experts(family):
    return next(m for name, m in tiny_model(family).named_modules() if name.endswith(".experts"))


def logits_and_gradients(model, tokens):
    model.zero_grad()
    torch.manual_seed(0)
    logits = model(input_ids=tokens, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


def distance(results, expected):
    """Of the logits and of all gradients together, relative to their size."""
    assert results.keys() == expected.keys()
    errors = []
    for names in (["logits"], [name for name in expected if name != "logits"]):
        a, b = (
            torch.cat([t[name].flatten().double() for name in names]) for t in (results, expected)
        )
        errors.append(float((a - b).norm() / b.norm()))
    return errors


def routed(experts, scale=15.0, tokens=9):
    """Inputs for stacked experts. They reach the clamps, and the last expert gets no token."""
    weight = experts.down_proj
    hidden = weight.shape[2 if getattr(experts, "is_transposed", False) else 1]
    x = scale * torch.randn(tokens, hidden, device=weight.device, dtype=weight.dtype)
    ids = torch.rand(tokens, len(weight) - 1, device=weight.device).argsort()[:, :2]
    return x, ids, torch.rand(ids.shape, device=weight.device, dtype=weight.dtype)


def experts_step(experts, x, ids, weights):
    """The result, and the gradients of the inputs and of each parameter."""
    x, weights = (tensor.detach().requires_grad_() for tensor in (x, weights))
    y = experts(x, ids, weights)
    leaves = [x, weights, *(p for p in experts.parameters() if p.requires_grad)]
    return [y, *torch.autograd.grad(y.float().square().sum(), leaves)]


def worst_error(results, expected):
    """Each tensor is judged by its own size."""
    pairs = zip(results, expected, strict=True)
    errors = [(a.double() - b.double()).norm() / b.double().norm() for a, b in pairs]
    return torch.stack(errors).max().item()


def moe_calls(module, *inputs, **keywords):
    with frozen_calls(module) as calls:
        module(*inputs, **keywords)
    return sum("moe" in name for name in calls.ours)


def _experts_outcome(model, report, tokens):
    names = (_EXPERTS.fullmatch(name) for name, _ in model.named_parameters())
    stacks = sorted({match[1] for match in names if match})
    if not stacks:
        return None
    if not set(stacks) <= set(report.patched):
        return "experts, not fused"
    fused = moe_calls(model, input_ids=tokens, use_cache=False) >= len(stacks)
    patched = model.get_submodule(stacks[-1])
    stock, inputs = copy.deepcopy(patched), routed(patched)
    fa.unpatch(stock)
    for implementation in ("eager", "batched_mm", "grouped_mm"):
        for experts in (patched, stock):
            experts.config._experts_implementation = implementation
        if not worst_error(experts_step(patched, *inputs), experts_step(stock, *inputs)) < 2e-5:
            return "wrong"
        fused &= moe_calls(patched, *inputs) == 1
    return "experts, fused" if fused else "experts, not fused"


def _has_experts(family):
    """For a family that does not run, and so counts as not fused."""
    try:
        settings = transformers.AutoConfig.for_model(family).to_json_string(use_diff=False)
    except Exception:
        return False
    return bool(re.search(r'(num|n)_(\w+_)?experts": ([2-9]|\d\d)', settings))


def outcomes_of(family):
    """One for its dense MLPs, and one for any experts."""
    tokens = torch.randint(3, 100, (2, 8), generator=torch.Generator().manual_seed(0))
    try:
        torch.manual_seed(0)
        model = tiny_model(family)
        expected = logits_and_gradients(model, tokens)
        assert all(tensor.isfinite().all() for tensor in expected.values())
    except Exception:
        return ["has no tiny form that runs", *["experts, not run"] * _has_experts(family)]
    report = fa.patch(model)
    if not all(error < 1e-3 for error in distance(logits_and_gradients(model, tokens), expected)):
        return ["wrong"]
    experts = _experts_outcome(model, report, tokens)
    return [_dense_outcome(model, report.patched), *filter(None, [experts])]


def _dense_outcome(model, patched):
    names = (_GATE.fullmatch(name) for name, _ in model.named_parameters())
    gated = {match[1] for match in names if match and "att" not in match[1]}
    if gated:
        return "gated, fused" if gated <= set(patched) else "gated, not all fused"
    return "other, fused" if patched else "other, not fused"


def sweep():
    outcomes = collections.defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            for outcome in outcomes_of(family):
                outcomes[outcome].append(family)
    return outcomes


def summary(outcomes):
    lines = [f"{len(names)} {what}: {' '.join(names)}" for what, names in sorted(outcomes.items())]
    return "\n".join([f"transformers {transformers.__version__}", *lines])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(summary(sweep()))
