"""Which of transformers' experts fa.patch and experts_implementation="fused_act" fuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.patching.own_experts import (
    IMPLEMENTATIONS,
    WAYS,
    Own,
    assert_fused,
    assert_same,
    clamped,
    families,
    fused_twin,
    learned,
    moe,
    moe_calls,
    normed,
    own,
    routed,
    step,
    up_first,
    use,
)

pytestmark = pytest.mark.filterwarnings("ignore:fa.patch found nothing")


def sharper_in_training(m, h):
    gate, up = h.chunk(2, -1)
    return (F.relu(gate) if m.training else F.silu(gate)) * up


def assert_unfused(ours, stock):
    assert_same(ours, stock)
    assert moe_calls(ours, *routed(stock)) == 0


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("family", "label"),
    [("mixtral", "swiglu"), ("gpt_oss", "swiglu_oai(limit=7.0)"), ("nemotron_h", "relu_sq")],
)
def test_each_form_and_implementation(family, label, implementation, device):
    stock = families.tiny_experts(family).to(device)
    use(implementation, stock)
    patched = copy.deepcopy(stock)
    assert f"{label}, with the experts' projections and routing" in str(fa.patch(patched))
    assert_fused(patched, stock)
    assert_fused(fused_twin(stock, "fused_act"), stock)
    fa.unpatch(patched)
    assert (type(patched), vars(patched).keys()) == (type(stock), vars(stock).keys())
    assert_unfused(patched, stock)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("body", [clamped, up_first, learned, sharper_in_training])
def test_a_gate_of_ones_own(body, way, device):
    members = {"log_beta": nn.Parameter(torch.randn(24))} if body is learned else {}
    stock = own(body, implementation="eager", **members).to(device)
    ours = fused_twin(stock, way)
    for training in (False, True):
        assert_fused(ours.train(training), stock.train(training))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_bfloat16_is_as_near_float32_as_the_stock_experts_are(family, tokens, device):
    stock = families.tiny_experts(family).to(device, torch.bfloat16)
    x, ids, weights = routed(stock, 0.5, tokens)
    expected = step(copy.deepcopy(stock).float(), x.float(), ids, weights.float())
    ours, theirs = (step(each, x, ids, weights) for each in (fused_twin(stock), stock))
    assert [t.dtype for t in ours] == [t.dtype for t in theirs]
    assert families.worst_error(ours, expected) < 2 * families.worst_error(theirs, expected)


def across_tokens(m, h):
    return clamped(m, h) + h.mean()


def with_dropout(m, h):
    return F.dropout(clamped(m, h), 0.5, m.training)


def normed_first(m, h):
    return clamped(m, F.layer_norm(h, [48]))


def uneven(m, h):
    return F.silu(h[..., :24]) * h[..., 12:36]


def one_half(m, h):
    return F.silu(h[..., :24])


@pytest.mark.parametrize(
    "body", [normed, across_tokens, with_dropout, normed_first, uneven, one_half]
)
def test_a_gate_that_is_not_an_activation_is_left_alone(body, device):
    stock = own(body).to(device).eval()
    patched = copy.deepcopy(stock)
    assert list(fa.patch(patched).skipped) == [""]
    assert_unfused(patched, stock)
    with pytest.warns(UserWarning, match="leaves .* to transformers"):
        assert_unfused(fused_twin(stock, "fused_act"), stock)


def with_loop(loop):
    return moe.use_experts_implementation(type("Looped", (Own,), {"forward": loop}))


def far_clamp(self, x, ids, weights):
    h = torch.einsum("th,tkih->tki", x, self.gate_up_proj[ids]).clamp(max=1e3)
    return torch.einsum("tki,tkhi,tk->th", self._apply_gate(h), self.down_proj[ids], weights)


def scaled(self, x, ids, weights):
    h = torch.einsum("th,tkih->tki", x, self.gate_up_proj[ids]) * self.scale
    return torch.einsum("tki,tkhi,tk->th", self._apply_gate(h), self.down_proj[ids], weights)


@pytest.mark.parametrize("loop", [far_clamp, scaled])
def test_an_eager_loop_that_may_compute_something_else_is_left_alone(loop, device):
    stock = own(up_first, with_loop(loop), "eager", scale=1.0).to(device)
    patched = copy.deepcopy(stock)
    assert "'eager' implementation is not known" in fa.patch(patched).skipped[""]
    assert_unfused(patched, stock)
    use("grouped_mm", patched, stock)
    assert_fused(patched, stock)


def test_a_subclasses_forward_still_runs(device):
    class Doubled(Own):
        def forward(self, x, ids, weights):
            return 2 * super().forward(x, ids, weights)

    stock = own(clamped, Doubled).to(device)
    assert "set_experts_implementation('fused_act')" in fa.patch(copy.deepcopy(stock)).skipped[""]
    assert_fused(fused_twin(stock, "fused_act"), stock)


def doubled(*arguments):
    return 2 * moe.batched_mm_experts_forward(*arguments)


CHANGES = {
    "limit": lambda m, _: setattr(m, "limit", 1.0),
    "activation": lambda m, _: setattr(m, "act_fn", nn.Tanh()),
    "hook": lambda m, _: m.act_fn.register_forward_hook(lambda _, inputs, y: -y),
    "gate": lambda m, _: setattr(m, "_apply_gate", lambda h: h[..., ::2] + 1),
    "class": lambda _, patch: patch.setattr(Own, "_apply_gate", up_first),
    "flag": lambda m, _: vars(m).update(
        has_bias=True,
        gate_up_proj_bias=m.gate_up_proj[..., 0].detach(),
        down_proj_bias=m.down_proj[..., 0].detach(),
    ),
    "interface": lambda _, patch: patch.setitem(
        moe.ExpertsInterface._global_mapping, "grouped_mm", doubled
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(change, device, monkeypatch):
    stock = own(clamped).to(device)
    patched = fused_twin(stock)
    assert_fused(patched, stock)
    for module in (patched, stock):
        CHANGES[change](module, monkeypatch)
    assert_unfused(patched, stock)


def test_modules_of_one_class_keep_their_own_settings(device):
    stock = nn.ModuleList([own(clamped, limit=limit) for limit in (1.0, 5.0, 1.0)]).to(device)
    for ours, theirs in zip(fused_twin(stock), stock):
        assert_fused(ours, theirs)


def test_another_librarys_implementation_still_runs(device, monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "theirs", doubled)
    stock = own(clamped, implementation="theirs").to(device)
    patched = copy.deepcopy(stock)
    assert "'theirs' implementation" in fa.patch(patched).skipped[""]
    assert_unfused(patched, stock)


def test_hooks_on_the_experts_and_keywords(device):
    stock = families.tiny_experts("mixtral").to(device)
    patched, (x, ids, weights) = fused_twin(stock), routed(stock)
    for module in (patched, stock):
        module.register_forward_pre_hook(lambda _, inputs: (inputs[0] / 2, *inputs[1:]))
        module.register_forward_hook(lambda _, inputs, y: y + 1)
    assert_fused(patched, stock)
    keywords = {"top_k_weights": weights, "top_k_index": ids}
    assert moe_calls(patched, x, **keywords) == 1
    assert torch.equal(patched(x, **keywords), patched(x, ids, weights))


def test_other_shapes_of_routing_are_left_to_transformers(device):
    stock = own(clamped).to(device)
    x, ids, weights = routed(stock)
    assert_same(fused_twin(stock), stock, (x, ids.view(3, 3, 2), weights.view(3, 3, 2)))


class Quantised(torch.Tensor):
    """It must see the functions that are called on it."""


def test_quantised_weights_are_left_alone(device):
    stock = own(clamped).to(device)
    patched = fused_twin(stock)
    patched.down_proj = nn.Parameter(patched.down_proj.detach().as_subclass(Quantised))
    assert_unfused(patched, stock)
    assert fa.patch(patched).skipped == {"": "its down_proj is a Quantised"}


@pytest.mark.filterwarnings("ignore:fused_act leaves")
def test_the_fallback_decodes_as_the_default_does(device, monkeypatch):
    """Without "auto", generate takes batched_mm after the prompt, except on the CPU."""
    stock, calls = families.tiny_model("mixtral").to(device), []
    for layer in stock.model.layers:
        layer.mlp.experts.act_fn = nn.Softmax(-1)
    for name in ("grouped_mm", "batched_mm"):

        def noted(*arguments, name=name, function=moe.ALL_EXPERTS_FUNCTIONS[name]):
            calls.append(name)
            return function(*arguments)

        monkeypatch.setitem(moe.ExpertsInterface._global_mapping, name, noted)
        monkeypatch.setattr(moe, f"{name}_experts_forward", noted)

    def implementations(model):
        calls.clear()
        prompt = torch.tensor([[5, 6, 7]], device=device)
        model.generate(prompt, min_new_tokens=3, max_new_tokens=3)
        # The choice depends on the device that the model names, which need not be here.
        if decoding := getattr(model, "_optimize_model_for_decode", None):
            with monkeypatch.context() as patch:
                patch.setattr(type(model), "device", torch.device("cuda"))
                with decoding():
                    model(prompt)
        model(prompt)
        return list(calls)

    ours = fused_twin(stock, "fused_act")
    implementations(ours)  # whose first call also tries them out
    assert implementations(ours) == implementations(stock) != []


def test_an_old_transformers_says_what_is_needed(python):
    program = """
        import warnings
        import transformers
        transformers.__version__ = "5.6.2"
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "fused_act")
            import fused_act
            from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM
            import transformers.integrations.finegrained_fp8
        config = MixtralConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1)
        AutoModelForCausalLM.from_config(config)
        try:
            AutoModelForCausalLM.from_config(config, experts_implementation="fused_act")
        except ValueError as error:
            print(error)
        """
    assert "needs transformers 5.7 or later" in python(program)


def test_the_name_is_registered_if_transformers_was_imported_first(python):
    """This process has imported the two in the other order."""
    program = """
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
        import fused_act
        print("fused_act" in ALL_EXPERTS_FUNCTIONS)
        """
    assert python(program) == "True"
