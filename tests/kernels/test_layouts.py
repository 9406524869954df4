"""Every kernel gives the bits of its contiguous result in every layout, broadcast ones included.

Strides are compiled in, so each layout is another program, and on a GPU another test of ptxas.
"""

import pytest
import torch

import fused_act as fa
from fused_act.ops.encoding import encode
from tests.support import learnable
from tests.support.oracle import random

pytestmark = pytest.mark.awkward


def _broadcast(x, *dims):
    return x[tuple(slice(1 if i - x.ndim in dims else None) for i in range(x.ndim))].expand_as(x)


def _inside(x, start=0, step=1, gap=0):
    """The rest of the memory holds NaN."""
    end = start + step * x.shape[-1]
    return x.new_full((*x.shape[:-1], end + gap), torch.nan)[..., start:end:step].copy_(x)


LAYOUTS = {
    "one_value_a_row": lambda x: _broadcast(x, -1),
    "one_row": lambda x: _broadcast(x, -2, -3),
    "one_row_a_batch": lambda x: _broadcast(x, -2),
    "one_value": lambda x: _broadcast(x, -1, -2, -3),
    "transposed": lambda x: x.movedim(-1, 0).contiguous().movedim(0, -1),
    "padded": lambda x: _inside(x, gap=8),
    "misaligned": lambda x: _inside(x, start=1),
    "every_second": lambda x: _inside(x, step=2),
    "every_third": lambda x: _inside(x, step=3),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def check(function, tensors, layout, only=None):
    """Puts the tensors in that layout, or only those named. The function returns a sequence."""
    tensors = {k: LAYOUTS[layout](t) if k in (only or tensors) else t for k, t in tensors.items()}
    dense = {k: t.clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}
    results, expected = ([t.float() for t in function(**each)] for each in (tensors, dense))
    assert all(t.isfinite().all() for t in expected)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def both_directions(op, **options):
    def run(grad, **tensors):
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
        value = op(**leaves, **options)
        return value.detach(), *torch.autograd.grad(value, [*leaves.values()], grad)

    return run


def tensors_of(form, device, dtype=torch.bfloat16, rows=(2, 5), width=256):
    widths = {"x": width, "up": width} if form == "split" else {"x": 2 * width}
    return {name: random((*rows, width), device, dtype) for name, width in widths.items()}


def packing(form):
    return {} if form == "split" else {"layout": form}


@each_layout
@pytest.mark.parametrize(
    ("form", "dtype"),
    [("split", torch.bfloat16), ("gate_up", torch.float32), ("interleaved", torch.float16)],
    ids=str,
)
def test_elementwise(form, dtype, layout, kernel_backend, device):
    tensors = tensors_of(form, device, dtype) | {"grad": random((2, 5, 256), device, dtype)}
    check(both_directions(fa.swiglu, **packing(form)), tensors, layout)


@pytest.mark.parametrize("name", ["x", "up", "grad"])
@pytest.mark.parametrize("layout", ["one_value_a_row", "transposed"])
def test_elementwise_with_one_tensor_apart(name, layout, kernel_backend, device):
    tensors = tensors_of("split", device) | {"grad": random((2, 5, 256), device)}
    check(both_directions(fa.swiglu), tensors, layout, [name])


@each_layout
@pytest.mark.parametrize("form", ["gate_up", "interleaved"])
def test_sums_for_a_bias_and_row_scales(form, layout, on_triton, device):
    shapes = {"bias": 512, "row_scale": (2, 5), "grad": (2, 5, 256)}
    tensors = tensors_of(form, device) | {k: random(shape, device) for k, shape in shapes.items()}
    check(both_directions(fa.swiglu, layout=form), tensors, layout)


@each_layout
def test_sums_for_tensor_parameters(layout, on_triton, device):
    shapes = {"alpha": (5, 1), "beta": (1,), "grad": (2, 5, 256)}
    tensors = {name: random(shape, device, torch.float32) for name, shape in shapes.items()}
    tensors |= tensors_of("split", device, torch.float32)
    check(both_directions(learnable.mixed), tensors, layout)


QUANTIZATIONS = {
    "narrow_rows": ("split", 200, {}),
    "rows": ("gate_up", 2048, {}),
    "rows_computed_twice": ("split", 32776, {"dtype": torch.float8_e5m2}),
    "groups": ("interleaved", 256, {"group_size": 128, "column_major_scales": True}),
    "powers_of_two": ("gate_up", 256, {"group_size": 32, "power_of_two": True}),
    "static": ("split", 256, {"scale": torch.tensor(0.1)}),
}


@each_layout
@pytest.mark.parametrize("mode", QUANTIZATIONS)
def test_quantize(mode, layout, on_triton, device):
    form, width, options = QUANTIZATIONS[mode]

    def run(**tensors):
        return fa.act_quant(**tensors, activation="swiglu", **packing(form), **options)

    check(run, tensors_of(form, device, rows=(2, 3), width=width), layout)


@each_layout
def test_quantize_with_a_bias_and_row_scales(layout, on_triton, device):
    shapes = {"x": (2, 5, 512), "bias": 512, "row_scale": (2, 5)}
    tensors = {name: random(shape, device) for name, shape in shapes.items()}
    check(lambda **t: fa.act_quant(**t, activation="swiglu", group_size=64), tensors, layout)


def exact_numbers(device, **shapes):
    """They accumulate exactly in any order, so cuBLAS may take the weights that a kernel cannot."""
    return {
        k: torch.randint(-8, 9, shape, device=device).bfloat16() / 8 for k, shape in shapes.items()
    }


def check_forward(form, rows, layout, part, device):
    n = 72 if form == "split" else 144
    tensors = exact_numbers(device, x=(2, rows, 64), weight=(n, 64), bias=(n,), alpha=(72,))
    tensors |= exact_numbers(device, up_weight=(n, 64), up_bias=(n,)) if form == "split" else {}

    def run(x, weight, bias, alpha, up_weight=None, up_bias=None):
        options = encode(learnable.mixed, {"alpha": alpha, **packing(form)})
        return torch.ops.fused_act._linear_act_for_backward_learnable(
            x, weight, bias, up_weight, up_bias, None, **options
        )

    check(
        run,
        tensors,
        layout,
        [name for name in tensors if ("weight" in name) == (part == "weights")],
    )


each_part = pytest.mark.parametrize("part", ["weights", "others"])


@each_layout
@each_part
@pytest.mark.parametrize("form", ["split", "interleaved"])
def test_decode(form, part, layout, on_triton, device):
    check_forward(form, 3, layout, part, device)


@pytest.mark.hopper
@each_layout
@each_part
@pytest.mark.parametrize("form", ["split", "interleaved"])
def test_gemm_forward(form, part, layout, cute_runs, device):
    with fa.backend("cute"):
        check_forward(form, 75, layout, part, device)


@pytest.mark.hopper
@each_layout
@pytest.mark.parametrize("names", [["w_out"], ["grad", "x", "up"]], ids=["weights", "others"])
def test_gemm_backward(names, layout, cute_runs, device):
    tensors = exact_numbers(device, grad=(2, 75, 64), w_out=(64, 72), x=(2, 75, 72), up=(2, 75, 72))

    def run(**tensors):
        options = {"activation": "swiglu", "backend": "cute", "return_value": True}
        return torch.ops.fused_act._mlp_backward(**tensors, **options)

    check(run, tensors, layout, names)
