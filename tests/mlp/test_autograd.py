"""Under autograd and its transforms, every form is as the stock module."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
from torch.func import functional_call

from tests.mlp.forms import adapted_layers, having, over, over_in_16_bits, weights_of
from tests.mlp.modules import EXPERTS, HIDDEN, TOKENS
from tests.mlp.observing import (
    assert_alike,
    assert_near,
    counting_flops,
    flops_of,
    gradients,
    leaves_of,
    loss_of,
    saved_sizes,
    seeded,
    step,
    trainable,
)
from tests.support.calls import Calls

pytestmark = pytest.mark.dispatch


def test_the_value_and_the_gradients(twins):
    def observe(module, x):
        with torch.no_grad():
            inferred = module(x)
        return inferred, step(module, x), torch.rand(8, device=x.device)

    assert_alike(twins, observe)


def test_each_form_is_fused_and_its_twin_is_not(twins):
    for module in twins.stock, twins.ours:
        with Calls() as ops:
            seeded(step, module, twins.input())
        assert bool(ops.ours) == (module is twins.ours)


def test_it_saves_no_more_than_stock(twins):
    x = twins.input().requires_grad_()
    ours, stock = (saved_sizes(module, x) for module in (twins.ours, twins.stock))
    padding = TOKENS * 8 * twins.form.has("lora")  # of a rank-r activation
    assert sum(ours) <= sum(stock) + padding


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_backward_computes_only_what_is_asked_for(twins, accumulate):
    def observe(module, x):
        every, results = [*leaves_of(module, x).values()], []
        for leaves in *([leaf] for leaf in every), [x, every[-2]]:
            loss = loss_of(module(x))
            with counting_flops() as total:
                found = (
                    loss.backward(inputs=leaves)
                    if accumulate
                    else torch.autograd.grad(loss, leaves)
                )
            results.append((found, [leaf.grad for leaf in every], total() if is_counted else None))
            for leaf in every:
                leaf.grad = None
        return results

    is_counted = twins.form.has("dense") and not twins.form.has("recompute")
    assert_alike(twins, observe)


def test_each_tensor_may_learn_alone(twins):
    def observe(module, x):
        results = {}
        for name, leaf in leaves_of(module.requires_grad_(), x).items():
            module.requires_grad_(False), x.requires_grad_(False), leaf.requires_grad_()
            results[name] = gradients(module, x, module(x))
        return results

    assert_alike(twins, observe)


def recomputed_flops(twins):
    """Those of the first projections, and of the last adapter's a."""
    if not twins.form.has("recompute"):
        return 0
    matrices = [
        weight
        for name, weight in twins.stock.state_dict().items()
        if name.endswith(("weight", "data")) and (not name.startswith("down") or "lora_A" in name)
    ]
    rows = TOKENS * (len(twins.stock.router.shift) if twins.form.has("experts") else 1)
    return (
        2 * rows * sum(map(torch.numel, matrices)) // (EXPERTS if twins.form.has("experts") else 1)
    )


@over(having(but=["checkpoints"]))
@pytest.mark.parametrize("where", ["device", "meta"])
def test_flops_are_those_of_the_unfused_layers(twins, where):
    def observe(module, x):
        with torch.inference_mode():
            counts = {"inference": flops_of(module, x)}
        assert counts["inference"] > 0
        again = recomputed_flops(twins) if module is twins.ours else 0
        counts["as it is"] = flops_of(step, module, x) - again
        counts["all"] = flops_of(step, module.requires_grad_(), x) - again
        if twins.form.has("opaque") or (twins.form.has("recompute") and adapted_layers(module)):
            return counts  # What these leave out for a lone leaf is not what stock does.
        # The router's gradient costs the experts a GEMM, since they save no result.
        for name, leaf in leaves_of(module, x).items():
            if not name.startswith("router.") and not name.endswith("bias"):
                module.requires_grad_(False), x.requires_grad_(False), leaf.requires_grad_()
                counts[name] = flops_of(step, module, x) - again
        return counts

    twins = twins.to("meta") if where == "meta" else twins
    assert_alike(twins, observe)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_meta_device(twins, dtype):
    def observe(module, x):
        return {name: (t.shape, t.dtype, t.device) for name, t in step(module, x).items()}

    assert_alike(twins.to("meta", dtype), observe)


@over(having(but=["checkpoints"]))
def test_a_weight_that_changed_in_place_is_noticed_by_the_backward(twins):
    state = twins.ours.state_dict()
    name = next(name for name in state if name.endswith(("weight", "scale")))
    names = [name, *(name for name in weights_of(twins.ours) if "lora_B" in name)]
    # An opaque base saves what it likes, and after it the last b is saved as a scaled copy.
    for name in names[1:-1] if twins.form.has("opaque") else names:
        value = twins.ours(twins.input().requires_grad_())
        state[name].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.sum().backward()


@over(name for name in having() if name not in ("linear_act_saves_output", "lora_linear_act"))
def test_a_result_that_stock_does_not_save_may_be_updated_in_place(twins):
    assert_alike(twins, lambda module, x: gradients(module, x, module(x).mul_(2)))


@over(having("dense", "lora", but=["checkpoints"]))
def test_an_input_that_f_linear_copies_may_be_written_to(twins):
    def observe(module, x):
        stream = (x * 1).transpose(0, 1)
        stream += module(stream)[..., :HIDDEN]
        return gradients(module, x, stream)

    assert_alike(twins, observe)


def test_a_retained_graph_is_freed_with_its_results(twins):
    def observe(module, x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(weakref.ref(held := t.detach())) or held, lambda t: t
        ):
            loss = loss_of(module(x))
        found = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
        del loss
        return found, any(reference() is not None for reference in saved)

    assert_alike(twins, observe)


@over(having(but=["checkpoints"]))
def test_offloading_frees_what_was_saved(twins):
    def observe(module, x):
        def pack(tensor):
            if tensor.untyped_storage() not in held_anyway:
                offloaded.append(weakref.ref(tensor.untyped_storage()))
            return tensor.detach().clone()

        offloaded, held_anyway = (
            [],
            [t.untyped_storage() for t in (x, *module.state_dict().values())],
        )
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            value = 2 * module(x)
        return any(storage() is not None for storage in offloaded), gradients(module, x, value)

    assert not assert_alike(twins, observe)[0]


def test_inference_mode(twins):
    def observe(module, x):
        with torch.inference_mode():
            clones = {name: p.clone() for name, p in module.named_parameters()}
            values = module(x), functional_call(module, clones, x.clone())
        assert all(value.is_inference() for value in values)
        return values, step(module, x)  # Nothing that was cached in that mode is saved.

    assert_alike(twins, observe)


def test_enable_grad_inside_inference_mode(twins):
    def observe(module, x):
        module(x)
        with torch.inference_mode(), torch.enable_grad():
            values = module(x), module(x * 1)
        return values, values[0].requires_grad

    assert_alike(twins, observe)


def penalised(module, x):
    first = gradients(module, x, module(x), create_graph=True)
    penalty = sum(map(loss_of, first.values()))
    return first, torch.autograd.grad(penalty, [*leaves_of(module, x).values()])


def test_a_gradient_penalty(twins):
    def on_the_slope(module, x):
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        loss_of(slope).backward()
        return [
            torch.zeros_like(t) if t.grad is None else t.grad for t in leaves_of(module, x).values()
        ]

    assert_alike(twins, penalised)
    assert_alike(twins, on_the_slope)


@over(["pair", "lora", "moe_pair"])
def test_a_gradient_penalty_with_shared_tensors(twins):
    def observe(module, x):
        gate, up = module.first
        up.weight = gate.weight
        if twins.form.has("lora"):
            up.lora_A, up.lora_B = gate.lora_A, gate.lora_B
        return penalised(module, x)

    assert_alike(twins, observe)


@over_in_16_bits(having("typical"))
def test_a_step_in_bfloat16(twins):
    assert_alike(twins.to(torch.bfloat16), step)


def check_numerically(twins, learns):
    def function(x, *values):
        torch.manual_seed(1)
        return functional_call(module, dict(zip(tensors, values)), x)

    module = twins.ours.double()
    tensors = dict(module.named_parameters())
    named = {"x": twins.input(5).double(), **tensors}
    inputs = [tensor.detach().requires_grad_(learns(name)) for name, tensor in named.items()]
    options = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@over(having(but=["checkpoints"]))
def test_derivatives_of_both_orders_and_modes(twins):
    check_numerically(twins, lambda name: True)


@over(
    [
        "pair",
        "saves_output",
        "linear_act",
        "recompute",
        "lora_recompute",
        "peft_opaque",
        "grouped_mlp_recompute",
    ]
)
def test_derivatives_beside_frozen_weights(twins):
    check_numerically(twins, lambda name: "lora_" in name or not name.endswith("weight"))


@over([*having("typical"), "lora_recompute"])
def test_derivatives_after_a_frozen_first_half(twins):
    check_numerically(twins, lambda name: name.startswith("down"))


def test_torch_func(twins):
    def observe(module, x):
        def function(some):
            own = {name: t for name, t in some.items() if name != "x"}
            return functional_call(module, own, some.get("x", tensors["x"]))

        def loss(some):
            return loss_of(function(some))

        vmap = functools.partial(torch.func.vmap, randomness="same")
        tensors = {name: t.detach() for name, t in leaves_of(module, x).items()}
        stacked = {name: torch.stack([t, t / 2]) for name, t in tensors.items()}
        parameters = {name: tensors[name] for name in trainable(module)}
        return [
            vmap(function)(stacked),
            vmap(function)({name: stacked[name] for name in parameters}),
            vmap(torch.func.grad(loss))(stacked),
            vmap(lambda x: torch.func.grad(loss)(parameters | {"x": x}))(stacked["x"]),
            torch.func.jvp(function, (tensors,), (tensors,)),
            torch.func.jacrev(lambda some: function(some)[:, :2])(tensors),
        ]

    twins = twins.to(torch.float64)
    assert_alike(twins, observe, x=twins.input(5))


def test_a_copy_is_the_same_module(twins):
    x = twins.input()
    expected = seeded(step, twins.ours, x)
    for same in copy.deepcopy(twins.ours), pickle.loads(pickle.dumps(twins.ours)):
        assert_near(seeded(step, same, x), expected, 0)
