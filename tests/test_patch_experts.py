"""transformers' stacked experts, under fa.patch and with experts_implementation="fused_act"."""

import copy
import gc
import io
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from fused_act.patching import swap
from tests.mlps import Calls

transformers = pytest.importorskip("transformers", reason="needs transformers")
families = pytest.importorskip("tests.families")
moe = pytest.importorskip("transformers.integrations.moe")
routed, step, moe_calls = families.routed, families.experts_step, families.moe_calls

pytestmark = pytest.mark.filterwarnings("ignore:fa.patch found nothing")
IMPLEMENTATIONS = ["eager", "batched_mm", "grouped_mm"]
WAYS = ["patch", "fused_act"]


@moe.use_experts_implementation
class Own(nn.Module):
    """Experts whose gate is `body(self, packed)`."""

    def __init__(self, config, body, **members):
        super().__init__()
        self.num_experts, self.body, self.limit = 4, body, 5.0
        self.gate_up_proj = nn.Parameter(torch.randn(4, 48, 16) / 4)
        self.down_proj = nn.Parameter(torch.randn(4, 16, 24) / 4)
        for name, member in ({"act_fn": nn.SiLU()} | members).items():
            setattr(self, name, member)

    def _apply_gate(self, packed):
        return self.body(self, packed)

    def forward(self, x, ids, weights):
        value = self._apply_gate(torch.einsum("th,tkih->tki", x, self.gate_up_proj[ids]))
        return torch.einsum("tki,tkhi,tk->th", value, self.down_proj[ids], weights)


def clamped(m, h):
    gate, up = h.chunk(2, -1)
    return m.act_fn(gate.clamp(max=m.limit)) * up


def up_first(m, h):
    up, gate = h.split(24, dim=-1)
    return up * m.act_fn(gate)


def learned(m, h):
    gate, up = h.chunk(2, -1)
    return gate * torch.sigmoid(m.log_beta.exp() * gate) * up


def sharper_in_training(m, h):
    gate, up = h.chunk(2, -1)
    return (F.relu(gate) if m.training else F.silu(gate)) * up


def own(body, kind=Own, implementation="grouped_mm", **members):
    config = transformers.PreTrainedConfig(experts_implementation=implementation)
    return kind(config, body, **members)


def use(implementation, *modules):
    for module in modules:
        module.config._experts_implementation = implementation


def fused_twin(stock, way="patch", **options):
    twin = copy.deepcopy(stock)
    if way == "patch":
        fa.patch(twin, **options)
    elif isinstance(twin, transformers.PreTrainedModel):
        twin.set_experts_implementation(way)
    else:
        use(way, twin)
    return twin


def assert_same(ours, stock, inputs=None):
    inputs = inputs or routed(stock)
    assert families.worst_error(step(ours, *inputs), step(stock, *inputs)) < 2e-5


def assert_fused(ours, stock):
    assert_same(ours, stock)
    assert moe_calls(ours, *routed(stock)) == 1


def assert_unfused(ours, stock):
    assert_same(ours, stock)
    assert moe_calls(ours, *routed(stock)) == 0


def assert_same_model(ours, stock, tokens):
    results, expected = (families.logits_and_gradients(model, tokens) for model in (ours, stock))
    assert max(families.distance(results, expected)) < 2e-5
    names = [name for name in expected if ".experts." in name]
    assert families.worst_error(*([t[name] for name in names] for t in (results, expected))) < 1e-4


@pytest.fixture
def tokens(device):
    return torch.randint(3, 100, (2, 8), device=device)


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


def normed(m, h):
    return F.layer_norm(clamped(m, h), [24])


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


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_repeats_its_forward_though_a_hook_came(way, device):
    stock = own(clamped).to(device)
    ours, (x, ids, weights) = fused_twin(stock, way), routed(stock)
    y = checkpoint(ours, x.requires_grad_(), ids, weights, use_reentrant=False)
    ours.act_fn.register_forward_hook(lambda *_: None)
    gradients = torch.autograd.grad(y.square().sum(), x)
    assert families.worst_error(gradients, step(stock, x, ids, weights)[1:2]) < 2e-5


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_stock_dtypes_and_accuracy(implementation, weights, dtype, device):
    stock = families.tiny_experts("mixtral").to(device, weights)
    use(implementation, stock)
    x, ids, scores = routed(stock, 0.5, 64)
    patched, inputs = fused_twin(stock), (x.to(dtype), ids, scores.float())
    exact = copy.deepcopy(stock).float()(inputs[0].float(), *inputs[1:])
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = patched(*inputs), stock(*inputs)
        assert moe_calls(patched, *inputs) == 1
    assert ours.dtype == theirs.dtype == dtype
    errors = [families.worst_error([y], [exact]) for y in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1] + 1e-6


def test_recompute_saves_no_row_of_an_expert(device):
    stock = families.tiny_experts("mixtral").to(device)
    inputs = routed(stock, tokens=64)

    def saved_bytes(module):
        sizes, weights = [], {p.untyped_storage().data_ptr() for p in module.parameters()}

        def pack(tensor):
            if tensor.untyped_storage().data_ptr() not in weights:
                sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            module(*inputs)
        return sum(sizes)

    recomputing = fused_twin(stock, recompute=True)
    assert_fused(recomputing, stock)
    copied = saved_bytes(copy.deepcopy(recomputing))
    assert copied == saved_bytes(recomputing) < 1.5 * inputs[0].nbytes
    assert 2 * copied < saved_bytes(fused_twin(stock)) < saved_bytes(stock)


def test_on_the_meta_device(device):
    stock = families.tiny_experts("gpt_oss").to(device)
    patched = copy.deepcopy(stock).to("meta")
    assert fa.patch(patched).patched == [""]
    patched.load_state_dict(stock.state_dict(), assign=True)
    assert_fused(patched, stock)


def test_pickles_of_today_and_of_a_patched_gate(device):
    stock = families.tiny_experts("gpt_oss").to(device)

    class AsReleased:
        """What 0.5.0 and 0.6.0 stored."""

        def __reduce__(self):
            plan = {"_fused_act_plan": {"method": "_apply_gate", "recompute": False}}
            return swap.new_module, (type(stock), "_apply_gate"), vars(stock) | plan

    for stored in (fused_twin(stock), fused_twin(stock, "fused_act"), AsReleased()):
        assert_fused(pickle.loads(pickle.dumps(stored)), stock)


class Quantised(torch.Tensor):
    """It must see the functions that are called on it."""


def test_quantised_weights_are_left_alone(device):
    stock = own(clamped).to(device)
    patched = fused_twin(stock)
    patched.down_proj = nn.Parameter(patched.down_proj.detach().as_subclass(Quantised))
    assert_unfused(patched, stock)
    assert fa.patch(patched).skipped == {"": "its down_proj is a Quantised"}


def test_fp8_experts_are_left_alone():
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    model = families.tiny_model("qwen3_moe")
    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    fp8.replace_with_fp8_linear(model, ["lm_head"], settings, pre_quantized=True)
    assert "quantised" in fa.patch(model).skipped["model.layers.0.mlp.experts"]
    assert fp8.ALL_FP8_EXPERTS_FUNCTIONS["fused_act"].__module__ == fp8.__name__


@pytest.mark.parametrize("way", WAYS)
def test_a_model_trains_generates_and_saves(way, tokens, device, tmp_path):
    stock = families.tiny_model("qwen3_moe").to(device)
    ours = fused_twin(stock, way)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with Calls() as calls:
        assert torch.equal(ours.generate(tokens, **options), stock.generate(tokens, **options))
    assert sum("moe" in name for name in calls.ours) == 2 * 4
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    ours.gradient_checkpointing_enable()
    assert_same_model(ours.train(), stock.train(), tokens)


@pytest.mark.parametrize("order", ["patch first", "peft first", "fused_act"])
def test_lora_on_the_experts_parameters(order, tokens, device):
    peft = pytest.importorskip("peft", reason="needs peft")

    def with_lora(model):
        torch.manual_seed(0)
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            target_modules=[], target_parameters=names, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    stock = families.tiny_model("qwen3_moe").to(device)
    if order == "peft first":
        ours = fused_twin(with_lora(copy.deepcopy(stock)))
    else:
        ours = with_lora(fused_twin(stock, order.split()[0]))
    stock = with_lora(stock)
    assert_same_model(ours, stock, tokens)
    assert moe_calls(ours, input_ids=tokens) == 2
    merged = ours.merge_and_unload()
    assert moe_calls(merged, input_ids=tokens) == 2
    assert families.worst_error([merged(tokens).logits], [stock(tokens).logits]) < 2e-5


@pytest.mark.parametrize("first", ["patch", "offload"])
def test_offloading_before_or_after(first, device):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    stock = families.tiny_experts("mixtral")
    ours = fused_twin(stock) if first == "patch" else copy.deepcopy(stock)
    accelerate.cpu_offload(ours, device)
    if first == "offload":
        assert fa.patch(ours).patched == [""]
    inputs = routed(stock.to(device))
    with Calls() as calls, torch.no_grad():
        assert families.worst_error([ours(*inputs)], [stock(*inputs)]) < 2e-5
    assert calls.ours == ["moe"]


class CountingBackend:
    def __init__(self):
        self.fused_calls = []  # for each graph

    def __call__(self, graph, inputs):
        self.fused_calls.append(len(re.findall(r"torch\.ops\.fused_act\._?moe", graph.code)))
        return graph


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("way", WAYS)
def test_equal_layers_share_one_graph_and_others_get_their_own(way, device):
    backend, layers = CountingBackend(), []
    for limit in (2.5, 2.5, 3.5, 2.5):
        gc.collect()
        stock = own(clamped, limit=limit).to(device)
        layers.append(ours := fused_twin(stock, way))  # what they share lives as long as they do
        ours.compile(fullgraph=True, backend=backend)
        assert_same(ours, stock)
    assert backend.fused_calls == [1, 1]


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("way", WAYS)
def test_one_graph_with_several_kinds_of_experts(way, device):
    def chain(stack, x, *routing):
        return sum(experts(x, *routing) for experts in stack)

    beta = nn.Parameter(torch.randn(24))
    stock = nn.ModuleList([own(up_first), own(learned, log_beta=beta), own(normed)]).to(device)
    ours, inputs = copy.deepcopy(stock), routed(stock[0])
    fa.patch(ours) if way == "patch" else use(way, *ours)
    y = torch.compile(chain, fullgraph=True, backend=(backend := CountingBackend()))(ours, *inputs)
    assert backend.fused_calls == [2]
    results = [
        [value, *torch.autograd.grad(value.square().sum(), list(stack.parameters()))]
        for value, stack in ((y, ours), (chain(stock, *inputs), stock))
    ]
    assert families.worst_error(*results) < 2e-5


def test_an_exported_program_holds_only_built_in_activations(device):
    for body, is_built_in in ((up_first, True), (clamped, False)):
        stock = own(body, implementation="batched_mm").to(device)
        inputs, file = routed(stock), io.BytesIO()
        program = torch.export.export(fused_twin(stock), inputs)
        assert ("fused_act.moe" in program.graph_module.code) == is_built_in
        torch.export.save(program, file)
        y = torch.export.load(file).module()(*inputs)
        assert families.worst_error([y], [stock(*inputs)]) < 2e-5


def test_the_name_is_registered_if_transformers_was_imported_first(python):
    """This process has imported the two in the other order."""
    program = """
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
        import fused_act
        print("fused_act" in ALL_EXPERTS_FUNCTIONS)
        """
    assert python(program) == "True"
