"""Every form under torch.compile, and the ops that they run under opcheck."""

import pytest
import torch
import torch._inductor.config
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

import fused_act as fa
from tests.mlp.forms import having, over
from tests.mlp.observing import (
    IN_BF16,
    TOLERANCES,
    accumulated,
    assert_alike,
    assert_near,
    loss_of,
    saved_sizes,
    seeded,
    step,
)
from tests.support.calls import Calls
from tests.support.compilation import Recorder

pytestmark = pytest.mark.usefixtures("no_compiled_graphs", "eagers_dropout")


def check_one_graph(twins, observe):
    """Returns the number of graphs. No token count equals another size, or is 0 or 1."""
    compiled = (recorder := Recorder()).compile(twins.ours, dynamic=True)
    for tokens in (11, 37, 1100):
        x = twins.input(tokens)
        ours = seeded(lambda module, x: observe(module, x, compiled), twins.ours, x)
        stock = seeded(lambda module, x: observe(module, x, module), twins.stock, x)
        assert_near(ours, stock, TOLERANCES[x.dtype])
    assert all(recorder.graphs)
    return len(recorder.graphs)


def test_one_dynamic_graph_trains(twins):
    assert check_one_graph(twins, step) == 2


@over([*having("typical"), "moe_pair", "grouped_mlp_recompute"])
def test_one_dynamic_graph_infers(twins):
    assert check_one_graph(twins, torch.no_grad()(lambda _, x, function: function(x))) == 1


@over(
    [
        *("pair", "recompute", "peft", "peft_recompute", "peft_opaque"),
        *("moe_transposed", "grouped_mlp_recompute"),
    ]
)
def test_inductor_under_autocast_saves_no_more(twins):
    def cast(module):
        def function(x):
            with torch.autocast(x.device.type, torch.bfloat16):
                return module(x)

        return function

    def observe(module, x):
        return step(module, x, compiled if module is twins.ours else cast(module))

    compiled, x = torch.compile(cast(twins.ours), fullgraph=True), twins.input(300)
    assert_alike(twins, observe, IN_BF16, x)
    # Only what has a row for each token counts. A compiled checkpoint adds the generator's state.
    x, state = x.requires_grad_(), len(torch.get_rng_state())
    sizes = [
        [size for size in saved_sizes(twins.ours, x, each) if size >= 300 * 3 and size != state]
        for each in (compiled, cast(twins.ours))
    ]
    assert sum(sizes[0]) <= sum(sizes[1])


@over(["gated_layer", "patched", "lora", "moe"])
@pytest.mark.dispatch
def test_compiled_autograd_after_an_eager_forward(twins):
    def observe(module, x):
        loss = loss_of(module(x))
        with torch._dynamo.config.patch(compiled_autograd=module is twins.ours):
            torch.compile(lambda: loss.backward(), backend="aot_eager")()
        return accumulated(module, x)

    assert_alike(twins, observe)


@over(["pair"])
def test_forward_mode_inside_a_compiled_function(twins, monkeypatch):
    # Once set, this lasts for the process.
    monkeypatch.setattr("fused_act.internals.pytorch._compiled_forward_mode", False, raising=False)

    def tangent(module, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent

    x = twins.input()
    result = torch.compile(tangent, backend="eager", fullgraph=True)(twins.ours, x)
    assert_near(result, tangent(twins.stock, x), TOLERANCES[x.dtype])


@over(["linear_act", "lora", "moe"])
def test_a_compiled_graph_follows_floats_and_the_backend(twins):
    def function(x, limit):
        twins.ours.options = {"activation": fa.swiglu.bind(limit=limit)}
        return twins.ours(x)

    recorder, x = Recorder(), twins.input()
    compiled = recorder.compile(function, dynamic=True)
    with torch.no_grad():
        values = [compiled(x, limit) for limit in (1.0, 2.5, 0.3)]
        assert_near(values, [function(x, limit) for limit in (1.0, 2.5, 0.3)], 0)
        assert not torch.equal(values[0], values[2])
        with fa.backend("torch"):
            compiled(x, 0.3)
    assert recorder.backends()[-2:] == ["auto", "torch"]


@over(
    [
        "pair",
        "linear_act",
        "recompute",
        "lora",
        "lora_linear_act",
        "peft_dropout",
        "peft_opaque",
        "moe_pair",
        "grouped_mlp_recompute",
    ]
)
def test_opcheck(twins):
    """Of the op that inference runs, with gradients too, and of each op that a step runs."""

    def fresh(call, learns):
        def leaf(t):
            return t.detach().requires_grad_(learns and t.is_floating_point())

        return tree_map_only(torch.Tensor, leaf, call)

    x = twins.input().transpose(0, 1)
    with Calls() as inference, torch.no_grad():
        twins.ours(x)
    with Calls() as training:
        step(twins.ours, x.requires_grad_())
    assert len(inference.ours) == 1
    calls = [fresh(call, False) for call in training.with_arguments] + [
        fresh(inference.with_arguments[0], True)
    ]
    for call in calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}
