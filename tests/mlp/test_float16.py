"""In float16, LoRA and the experts overflow and underflow no sooner than stock code."""

import pytest
import torch

from tests.mlp.forms import adapted_layers, having, over, over_in_16_bits
from tests.mlp.modules import factors_of
from tests.mlp.observing import (
    assert_as_accurate,
)

pytestmark = pytest.mark.dispatch

# The scale, the sizes of a and b, one input, and the size of the result's gradient. Each overflows
# or underflows in float16 if the scale is applied anywhere but on the term and on its gradient.
EXTREMES = {
    "large_scale_and_input": (128 / 4, 0.5, 1e-4, 8000, 1e-3),
    "small_scale_and_large_loss_scale": (1 / 1024, 4, 16, 1, 1024),
    "tiny_b_and_small_scale": (1 / 512, 0.25, 1e-4, 1, 4096),
    "tiny_b_and_large_scale": (128, 0.25, 1e-4, 1, 4e-3),
}
each_extreme = pytest.mark.parametrize("extreme", EXTREMES.values(), ids=EXTREMES)


def check_lora_in_float16(twins, scale, a_size, b_size, outlier, grad_size):
    def draw_like(tensor):  # the same on every device, since a rare draw is too hard for stock
        return torch.randn(tensor.shape, generator=generator).to(tensor.device)

    for module in twins.stock, twins.ours:
        generator = torch.Generator().manual_seed(0)
        for layer in adapted_layers(module.requires_grad_(False)):
            layer.scaling["default"] = scale
            layer.weight[:, 0] = 0  # The bases ignore the outlier, or stock would overflow too.
            for factor, size in zip(factors_of(layer), (a_size, b_size)):
                factor.copy_(size * draw_like(factor)).requires_grad_()
    x = draw_like(twins.input())
    x[0, 0, 0] = outlier
    assert_as_accurate(twins, x, grad_size * draw_like(twins.stock(x)), torch.float16)


@each_extreme
@over_in_16_bits(having("lora"))
def test_lora_in_float16_is_right_wherever_stock_is(twins, extreme):
    check_lora_in_float16(twins, *extreme)


@each_extreme
@over(["lora", "peft_opaque"])
@pytest.mark.parametrize("kernels", ["on_triton", "on_hoppers_gemm"])
def test_loras_kernels_in_float16_are_right_wherever_stock_is(twins, kernels, extreme, request):
    request.getfixturevalue(kernels)
    check_lora_in_float16(twins, *extreme)


def check_experts_in_float16(twins):
    """`dy @ w_out` overflows, unless the router's weights of about 0.001 have scaled it."""
    for module in twins.stock, twins.ours:
        module.router.shift.data.fill_(-8)
        module.down.weight.data.mul_(8)
    x = twins.input()
    assert_as_accurate(twins, x, 30_000 * torch.randn_like(x).sign(), torch.float16)


@over_in_16_bits(having("experts"))
def test_experts_in_float16_are_right_wherever_stock_is(twins):
    check_experts_in_float16(twins)


@over(["moe", "grouped_mlp"])
def test_each_backends_experts_in_float16_are_right_wherever_stock_is(twins, backend):
    check_experts_in_float16(twins)
