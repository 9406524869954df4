"""Tiny forms of transformers' causal language models. `python -m tests.families` sweeps them."""

import collections
import re
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fused_act as fa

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
# Found by the names that authors give them, and so apart from how `patch` finds them.
_GATE = re.compile(r"(.*)\.(gate_proj|gate_up_proj|w3|v1|wi_1|input_linear)(\.weight)?")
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
        return result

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
    return model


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


def outcome(family):
    tokens = torch.randint(3, 100, (2, 8), generator=torch.Generator().manual_seed(0))
    try:
        torch.manual_seed(0)
        model = tiny_model(family)
        expected = logits_and_gradients(model, tokens)
        assert all(tensor.isfinite().all() for tensor in expected.values())
    except Exception:
        return "has no tiny form that runs"
    patched = fa.patch(model).patched
    if not all(error < 1e-3 for error in distance(logits_and_gradients(model, tokens), expected)):
        return "wrong"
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
            outcomes[outcome(family)].append(family)
    return outcomes


def summary(outcomes):
    lines = [f"{len(names)} {what}: {' '.join(names)}" for what, names in sorted(outcomes.items())]
    return "\n".join([f"transformers {transformers.__version__}", *lines])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(summary(sweep()))
