"""PEFT's target_parameters on stacked experts, against PEFT's own merged weights."""

import contextlib
import copy
import inspect
import pickle
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from fused_act import functional
from fused_act.internals import peft as private
from tests.patching.own_experts import (
    IMPLEMENTATIONS,
    WAYS,
    families,
    routed,
    step,
    transformers,
    use,
)
from tests.patching.peft_blocks import assert_near, peft
from tests.support.calls import Calls

BOTH = ("gate_up_proj", "down_proj")
FUSED = "with the experts' projections, routing and LoRA"
# Which of the two stacks have a term, in each call of fa.moe.
TERMS, MERGED = ["11"], ["00"]
each_way = pytest.mark.parametrize("way", WAYS)


class Holder(nn.Module):
    """PEFT cannot wrap a model's own parameters."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *inputs, **keywords):
        return self.experts(*inputs, **keywords)


def holder(device, family="qwen3_moe", inner=32, experts=4):
    """With the default sizes the first stack is square, and with inner=64 the second."""
    sizes = {"intermediate_size": inner, "num_local_experts": experts}
    if family == "qwen3_moe":
        sizes["moe_intermediate_size"] = inner
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(families.tiny_config(family, **sizes))
    block = Holder(model.layers[0].mlp.experts).to_empty(device=device)
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.1)
    return block


def lora(targets=BOTH, **options):
    """Its updates are as large as the weights, and each stack has a scale of its own."""
    options = {"r": 3, "lora_alpha": 30, "alpha_pattern": {targets[-1]: 20}} | options
    names = [f"experts.{name}" for name in targets]
    return peft.LoraConfig(
        target_modules=[], target_parameters=names, init_lora_weights=False, **options
    )


def adapted(block, config=None):
    torch.manual_seed(0)
    return peft.get_peft_model(block, config or lora())


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "has_gate"))


def wrappers_of(model):
    return [module for module in model.modules() if hasattr(module, "parameter_name")]


def twins(block, way="patch", config=None, **options):
    """The adapters come after patching."""
    ours = copy.deepcopy(block)
    fa.patch(ours, **options) if way == "patch" else use(way, ours.experts)
    return adapted(ours, config), adapted(block, config)


@contextlib.contextmanager
def moe_terms():
    calls, moe = [], functional.moe

    def recorded(x, *arguments, lora_in, lora_out, **options):
        if x.dtype != torch.float64:  # as on a replica
            calls.append("".join("0" if each is None else "1" for each in (lora_in, lora_out)))
        return moe(x, *arguments, lora_in=lora_in, lora_out=lora_out, **options)

    with mock.patch.object(functional, "moe", recorded):
        yield calls


def inputs_of(model, tokens=9):
    return routed(experts_of(model), 1.0, tokens)


def assert_as_peft(ours, stock, calls=TERMS):
    inputs = inputs_of(stock)
    with moe_terms() as made:
        results = step(ours, *inputs)
    assert families.worst_error(results, step(stock, *inputs)) < 2e-5
    assert made == calls


def test_one_graph_may_hold_a_fused_call_and_one_of_pefts(device):
    def twice(model, x, *routing):
        first = model(x, *routing)
        with experts_of(model).register_forward_hook(lambda *_: None):
            return torch.autograd.grad((first * model(x, *routing)).sum(), x)

    ours, stock = twins(holder(device))
    x, *routing = inputs_of(stock)
    with moe_terms() as made:
        found = twice(ours, x.requires_grad_(), *routing)
    assert made == TERMS + MERGED
    assert families.worst_error(found, twice(stock, x, *routing)) < 2e-5


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("targets", "inner", "way", "terms"),
    [
        (BOTH, 32, "patch", "11"),
        (BOTH, 64, "fused_act", "11"),
        (BOTH[:1], 32, "fused_act", "10"),
        (BOTH[1:], 64, "patch", "01"),
    ],
)
def test_square_stacks(family, targets, inner, way, terms, device):
    assert_as_peft(*twins(holder(device, family, inner), way, lora(targets)), [terms])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_either_nesting_order_before_patching(family, device):
    blocks, orders = [holder(device, family, 24) for _ in range(2)], set()
    weight = blocks[1].experts.gate_up_proj
    del blocks[1].experts.gate_up_proj
    blocks[1].experts.gate_up_proj = weight  # PEFT wraps them in the order of their registration
    for stock in map(adapted, blocks):
        ours = copy.deepcopy(stock)
        report = fa.patch(ours)
        assert FUSED in str(report)
        assert not report.skipped
        assert_as_peft(ours, stock)
        orders.add(tuple(each.parameter_name for each in wrappers_of(ours)))
    assert orders == {BOTH, BOTH[::-1]}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_layout_is_the_wrappers_own(family, device):
    models = twins(holder(device, family), config=lora(BOTH[:1]))
    for (wrapper,) in map(wrappers_of, models):
        wrapper._did_swap_in_out_features ^= True
    assert_as_peft(*models, ["10"])


@pytest.mark.parametrize("rank", [1, 128])
def test_unused_experts_get_zero_gradients(rank, device):
    ours, stock = twins(holder(device), config=lora(r=rank))
    assert_as_peft(ours, stock)
    x, ids, weights = inputs_of(stock)  # which give the last expert no token
    outside = ids == 0
    results = step(ours, x, ids.masked_fill(outside, 4), weights)
    expected = step(stock, x, ids, weights.masked_fill(outside, 0))
    expected[2] = expected[2].masked_fill(outside, 0)
    assert families.worst_error(results, expected) < 2e-5
    for a, b in zip(results[3::2], results[4::2], strict=True):
        for by_expert in (a.view(4, -1), b.view(-1, 4).T):
            assert by_expert.any(1).tolist() == [False, True, True, False]


def test_an_update_below_the_weights_last_bit_counts(device):
    block = holder(device).bfloat16()
    with torch.no_grad():  # Signs that alternate give sums near zero, where the update shows.
        block.experts.down_proj.fill_(1)[..., ::2] = -1
        block.experts.gate_up_proj.fill_(1 / 64)
    models = twins(block, config=lora(BOTH[1:]))
    for (wrapper,) in map(wrappers_of, models):
        nn.init.constant_(wrapper.lora_A.default.weight, 2**-6)
        nn.init.constant_(wrapper.lora_B.default.weight, 2**-9)
    x, *routing = inputs_of(block)
    ours, stock = (model(x.abs(), *routing) for model in models)
    exact = models[1].double()
    use("batched_mm", experts_of(exact))
    assert not stock.any()
    assert families.worst_error([ours], [exact(x.abs().double(), *routing)]) < 2e-2


@each_way
def test_no_merged_copy_is_made(way, device):
    ours, stock = twins(holder(device), way)
    inputs = inputs_of(stock)
    assert_as_peft(ours, stock)

    def ops_on_the_stacks(model):
        stacks = {p.untyped_storage().data_ptr() for p in experts_of(model).parameters()}

        class Watch(Calls):
            def __torch_dispatch__(self, op, types, args, kwargs=None):
                tensors = (each for each in args if isinstance(each, torch.Tensor))
                if not op.is_view and any(
                    t.untyped_storage().data_ptr() in stacks for t in tensors
                ):
                    found.add(op.namespace)
                return op(*args, **(kwargs or {}))

        found = set()
        with Watch():
            step(model, *inputs)
        return found

    assert ops_on_the_stacks(stock) == {"aten"}
    with mock.patch.object(parametrize, "register_parametrization", side_effect=AssertionError):
        assert ops_on_the_stacks(ours) == {"fused_act"}


@each_way
def test_each_call_follows_the_adapters_state(way, device):
    models = ours, stock = twins(holder(device), way)

    def after(change, calls):
        for model in models:
            torch.manual_seed(1)
            change(model)
        assert_as_peft(ours, stock, calls)

    after(lambda model: wrappers_of(model)[0].scale_layer(0.5), TERMS)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_as_peft(ours, stock, MERGED)
    after(lambda model: model.add_adapter("other", lora(r=5)) or model.set_adapter("other"), TERMS)
    for position, terms in enumerate(("10", "01")):
        after(lambda model, at=position: wrappers_of(model)[at].enable_adapters(False), [terms])
        after(lambda model, at=position: wrappers_of(model)[at].enable_adapters(True), TERMS)
    for model in models:
        model.requires_grad_(False)
    after(lambda model: model.merge_adapter(), MERGED)
    after(lambda model: model.unmerge_adapter(), TERMS)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_as_peft(twin, stock)
    for unload in ("unload", "merge_and_unload"):
        assert_as_peft(*(getattr(copy.deepcopy(model), unload)() for model in models), MERGED)
    fa.unpatch(ours) if way == "patch" else use("grouped_mm", experts_of(ours))
    assert_as_peft(ours, stock, [])


def negated(module, inputs, y):
    return -y


def with_two_adapters(model):
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])


def with_a_merged_adapter_disabled(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


def with_other_factors(model):
    wrapper = wrappers_of(model)[1]
    factors = wrapper.get_delta_factors
    wrapper.get_delta_factors = lambda name: (*factors(name)[:2], 1.0)


def with_another_forward(model):
    class Negated(peft.tuners.lora.ParamWrapper):
        def forward(self, *inputs):
            return -super().forward(*inputs)

    wrappers_of(model)[1].__class__ = Negated


def with_a_computed_factor(model):
    parametrize.register_parametrization(wrappers_of(model)[0].lora_A.default, "weight", nn.Tanh())


def with_a_tensor_as_scaling(model):
    wrappers_of(model)[1].scaling["default"] = torch.tensor(2.0)


DECLINED = {
    "several active adapters": with_two_adapters,
    "disabled adapter to unmerge": with_a_merged_adapter_disabled,
    "the experts or": lambda model: experts_of(model).register_forward_hook(negated),
    "wrapper have a hook": lambda model: wrappers_of(model)[1].register_forward_hook(negated),
    "its forward is not": with_another_forward,
    "is not a known one": with_other_factors,
    "not plain matrices": with_a_computed_factor,
    "scaling is not a number": with_a_tensor_as_scaling,
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_peft_runs(reason, device):
    ours, stock = twins(holder(device))
    for model in (ours, stock):
        torch.manual_seed(1)
        DECLINED[reason](model)
    assert reason in str(fa.patch(ours)).partition("(PEFT merges its LoRA into a copy: ")[2]
    assert_as_peft(ours, stock, MERGED)


def test_a_hook_on_the_outer_wrapper_is_no_obstacle(device):
    models = twins(holder(device))
    for model in models:
        wrappers_of(model)[0].register_forward_hook(negated)
    assert_as_peft(*models)


def test_a_target_that_is_no_stack_is_left_to_peft(device):
    ours, stock = twins(holder(device, "gpt_oss"), config=lora([BOTH[0], "gate_up_proj_bias"]))
    assert "gate_up_proj_bias is not one of the two stacks" in str(fa.patch(ours))
    assert_as_peft(ours, stock, MERGED)


def test_a_single_expert_is_left_to_peft(device):
    ours, stock = twins(holder(device, "gpt_oss", experts=1), config=lora(BOTH[:1]))
    assert "it has one expert" in str(fa.patch(ours))
    x, ids = torch.randn(5, 64, device=device), torch.zeros(5, 1, dtype=torch.long, device=device)
    results = (step(model, x, ids, x[:, :1]) for model in (ours, stock))
    assert families.worst_error(*results) < 2e-5


def test_adapter_names_get_pefts_error(device):
    ours, _ = twins(holder(device))
    with pytest.raises(ValueError, match="does not support mixed"):
        ours.eval()(*inputs_of(ours), adapter_names=["default"] * 9)


@pytest.mark.parametrize("base", ["float8", "subclass"])
@pytest.mark.filterwarnings("ignore:fa.patch found nothing")
def test_other_weights_get_pefts_merged_copy(base, device):
    class Sharded(torch.Tensor):
        """It must see the functions that are called on it."""

    ours, _ = twins(holder(device))
    inputs, experts = inputs_of(ours), experts_of(ours)
    weight = experts.down_proj.data
    weight = weight.to(torch.float8_e4m3fn) if base == "float8" else weight.as_subclass(Sharded)
    experts.down_proj = nn.Parameter(weight, requires_grad=False)
    assert "skipped: its down_proj is" in str(fa.patch(ours))
    merge = mock.patch.object(parametrize, "register_parametrization", side_effect=LookupError)
    with merge, pytest.raises(LookupError):
        ours(*inputs)


@pytest.mark.parametrize("change", ["forward", "layout"])
def test_a_later_peft_with_other_code_is_not_wrapped(change, monkeypatch):

    old, new = {
        "forward": ("elif self.merged:", "elif self.merged or self.frozen:"),
        "layout": (
            "-1, self.num_experts).permute(2, 0, 1)",
            "self.num_experts, -1).swapaxes(0, 1)",
        ),
    }[change]
    layers = peft.tuners.lora.layer
    source = inspect.getsource(layers.ParamWrapper)
    monkeypatch.setattr(private, "_wrappers", copy.copy(private._wrappers))
    for text, is_wrapped in ((source, True), (source.replace(old, new), False)):
        later = types.ModuleType("later")
        vars(later).update(vars(layers))
        exec(compile(text, layers.__file__, "exec"), vars(later))
        forward = later.ParamWrapper.forward
        private.precede_wrappers(later, mock.Mock())
        assert (later.ParamWrapper.forward is not forward) == is_wrapped


@pytest.mark.parametrize("implementation", [*IMPLEMENTATIONS, "fused_act"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_autocast_gives_pefts_dtypes_and_accuracy(implementation, weights, device):
    block = holder(device).to(weights)
    use("batched_mm" if implementation == "fused_act" else implementation, block.experts)
    ours, stock = twins(block, "fused_act" if implementation == "fused_act" else "patch")
    x, ids, scores = inputs_of(stock, 64)
    inputs = x.float(), ids, scores.float()
    exact = step(copy.deepcopy(stock).float(), *inputs)
    for model in (ours, stock):
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
    with moe_terms() as calls:
        results, expected = step(ours, *inputs), step(stock, *inputs)
    assert calls == TERMS
    assert [each.dtype for each in results] == [each.dtype for each in expected]
    # Any unmerged term rounds its factors and its rank-r activation too.
    assert families.worst_error(results, exact) < 3 * families.worst_error(expected, exact) + 2e-6


def test_recompute(device):
    with mock.patch.object(functional, "moe", wraps=functional.moe) as moe:
        assert_as_peft(*twins(holder(device, "gpt_oss"), recompute=True))
    assert moe.call_args.kwargs["recompute"]


@pytest.mark.parametrize("hooked_first", [False, True])
def test_a_checkpoint_repeats_its_forward_though_a_hook_came_or_went(hooked_first, device):
    ours, stock = twins(holder(device))
    x, *routing = inputs_of(stock)
    add_hook = wrappers_of(ours)[1].register_forward_hook
    hook = add_hook(lambda *_: None) if hooked_first else None
    y = checkpoint(ours, x.requires_grad_(), *routing, use_reentrant=False)
    hook.remove() if hook else add_hook(lambda *_: None)
    gradients = torch.autograd.grad(y.square().sum(), x)
    assert families.worst_error(gradients, step(stock, x, *routing)[1:2]) < 2e-5


@pytest.mark.usefixtures("no_compiled_graphs")
@each_way
def test_compiled_layers_share_a_graph_and_follow_the_adapter(way, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def assert_same():
        inputs = inputs_of(stock)
        assert families.worst_error(step(ours, *inputs), step(stock, *inputs)) < 2e-5

    pairs = [twins(holder(device, "gpt_oss"), way) for _ in range(2)]
    for ours, stock in pairs:
        ours.get_base_model().compile(fullgraph=True, backend=backend)
        ours, stock = ours.get_base_model(), stock.get_base_model()
        assert_same()
    assert ["fused_act" in code for code in graphs] == [True]
    for model in (ours, stock):
        wrappers_of(model)[0].scale_layer(0.5)
    assert_same()
    with pairs[1][0].disable_adapter(), pairs[1][1].disable_adapter():
        assert_same()


def fine_tune(model, tokens, folder):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=model.device.type == "cpu",
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:-1]]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
def test_fine_tuning_under_the_trainer(device, python, tmp_path):
    pytest.importorskip("accelerate", reason="needs accelerate")
    tokens = torch.randint(3, 100, (4, 8))
    # On gpt-oss, "all-linear" does not reach the experts. Without it, only they lower the loss.
    configs = {
        "qwen3_moe": peft.LoraConfig(target_modules="all-linear"),
        "gpt_oss": lora(lora_alpha=6, alpha_pattern={}),
    }
    for family, config in configs.items():
        base = families.tiny_model(family)
        base.save_pretrained(folder := tmp_path / family)
        stock = adapted(base.to(device), config)
        report = fa.patch(ours := copy.deepcopy(stock))
        assert FUSED in str(report)
        assert set(report.skipped.values()) == {"it is attention"}
        with moe_terms() as calls:
            losses = fine_tune(ours, tokens, tmp_path)
        assert calls == TERMS * 2 * 2 * 4  # for each layer, its recomputation, and each step
        assert losses == pytest.approx(fine_tune(stock, tokens, tmp_path), rel=2e-5)
        assert losses[-1] < losses[0] - 0.05
        logits = [{"logits": model.eval()(tokens.to(device)).logits} for model in (ours, stock)]
        assert_near(*logits, 1e-3)
        ours.save_pretrained(folder / "adapter")
        torch.save((tokens, logits[0]["logits"].cpu()), folder / "expected.pt")
    program = f"""
        import sys, peft, torch, transformers
        for folder in {[str(tmp_path / family) for family in configs]}:
            base = transformers.AutoModelForCausalLM.from_pretrained(folder)
            model = peft.PeftModel.from_pretrained(base, folder + "/adapter")
            tokens, logits = torch.load(folder + "/expected.pt")
            torch.testing.assert_close(model(tokens).logits, logits, rtol=0, atol=2e-5)
        print("fused_act" in sys.modules)
        """
    assert python(program).split()[-1] == "False"
