"""Under autocast, every form casts as F.linear does."""

import pytest
import torch
import torch.nn.functional as F

from tests.mlp.forms import having, over_in_16_bits, weights_of
from tests.mlp.modules import HIDDEN, WIDTH
from tests.mlp.observing import IN_BF16, assert_alike, assert_as_accurate, gradients
from tests.support.calls import Calls

pytestmark = pytest.mark.dispatch


def casting(x, enabled=True):
    return torch.autocast(x.device.type, torch.bfloat16, enabled)


@over_in_16_bits()
@pytest.mark.parametrize("narrow", ["nothing", "x", "weights"])
def test_it_has_stocks_dtypes_and_accuracy(twins, narrow):
    x = twins.input().to(torch.bfloat16 if narrow == "x" else torch.float32)
    grad = torch.randn_like(twins.stock(x.float()))
    for name, weight in *weights_of(twins.stock).items(), *weights_of(twins.ours).items():
        if narrow == "weights" and "lora_" not in name:
            weight.data = weight.data.bfloat16()
    assert_as_accurate(twins, x, grad, torch.bfloat16)
    with torch.no_grad(), casting(x):
        assert_alike(twins, lambda module, x: module(x), IN_BF16, x)


@over_in_16_bits(having("dense", but=["learnable"]))
@pytest.mark.parametrize("grad", [True, False])
def test_it_casts_each_weight_once(twins, grad):
    def observe(module, x):
        weights = [w for name, w in weights_of(module).items() if name.endswith("weight")]
        narrow = x.detach().bfloat16()
        with casting(x), torch.set_grad_enabled(grad):
            with Calls() as first:
                value = module(narrow)
            with Calls() as later:
                module(narrow), module(narrow)
            with Calls() as linear:  # The cache is the one that F.linear uses.
                F.linear(narrow, weights[0])
        return [ops.names.count("_to_copy") for ops in (first, later, linear)], value.requires_grad

    assert_alike(twins, observe)


@over_in_16_bits(having("dense"))
def test_calls_save_one_copy_of_each_weight(twins):
    def observe(module, x):
        saved = []
        with (
            casting(x),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        ):
            value = sum(module(x).float() for _ in range(4))
        sizes = HIDDEN * WIDTH, 2 * HIDDEN * WIDTH
        return len({t.data_ptr() for t in saved if t.numel() in sizes}), gradients(module, x, value)

    assert_alike(twins, observe, IN_BF16)


@over_in_16_bits()
def test_a_new_block_sees_new_weights(twins):
    def observe(module, x):
        values = []
        for weight in None, *weights_of(module).values():
            if weight is not None:
                weight.detach().neg_()
            with casting(x):
                values.append(module(x))
        return values

    assert_alike(twins, observe, IN_BF16 / 2)


@over_in_16_bits(having(but=["checkpoints"]))
def test_where_saved_tensors_hooks_are_off(twins):
    def observe(module, x):
        with torch.autograd.graph.disable_saved_tensors_hooks("off"), torch.autocast(x.device.type):
            return module(x)

    assert_alike(twins, observe, IN_BF16 / 2)


@over_in_16_bits()
def test_enable_grad_inside_inference_mode(twins):
    def observe(module, x):
        module(x)
        with torch.inference_mode(), torch.enable_grad(), casting(x):
            values = module(x), module(x * 1)
        return values, values[0].requires_grad

    assert_alike(twins, observe, IN_BF16 / 2)


# PyTorch's own backward would follow autocast, and so does that of a base that is called.
@over_in_16_bits(having(but=["opaque"]))
def test_a_backward_under_autocast_keeps_the_forwards_dtype(twins):
    def observe(module, x):
        value = module(x)
        with casting(x, enabled=module is twins.ours):
            return gradients(module, x, value)

    assert_alike(twins, observe)
