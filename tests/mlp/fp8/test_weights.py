"""fa.QuantizedWeight itself, and what the functions refuse."""

import contextlib
import io

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fused_act as fa
from tests.mlp.fp8.cases import BLOCK, E4M3, ROW, TENSOR, expanded


@pytest.mark.parametrize("block", [BLOCK, ROW, TENSOR, (None, 1), (7, 200)], ids=str)
@pytest.mark.parametrize("shape", [(130, 300), (2, 64, 129)], ids=str)
def test_each_block_is_scaled_to_fp8s_range(shape, block, device):
    weight = torch.randn(shape, device=device) * torch.logspace(-2, 1, shape[-1], device=device)
    torch.save(fa.QuantizedWeight.quantize(weight.mT.contiguous().mT, block), file := io.BytesIO())
    quantized = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert quantized.data.dtype == E4M3
    assert quantized.data.is_contiguous()
    scales = expanded(quantized._replace(data=torch.ones_like(weight)))
    assert ((expanded(quantized) - weight).abs() <= weight.abs() / 16 + scales * 2**-10).all()
    last = tuple(slice((n - 1) // (b or n) * (b or n), None) for n, b in zip(shape[-2:], block))
    assert (quantized.data.float()[(..., *last)].abs().amax((-2, -1)) == 448).all()
    for dtype in torch.float64, torch.float32:
        assert torch.equal(quantized.dequantize(dtype), expanded(quantized).to(dtype))


def test_zeros_have_a_positive_scale_and_nothing_infinite_is_saturated():
    weight = torch.zeros(3, 4)
    weight[1, 0], weight[2, 0] = torch.inf, torch.nan
    quantized = fa.QuantizedWeight.quantize(weight, ROW)
    assert quantized.scale[0] > 0
    assert not quantized.dequantize(torch.float32)[0].any()
    assert not quantized.dequantize(torch.float32)[1:, 0].isfinite().any()


def fp8(*shape, scale=(2, 1), block=BLOCK, **options):
    return fa.QuantizedWeight(torch.ones(shape).to(E4M3), torch.ones(scale, **options), block)


def learning(weight):
    return weight._replace(data=weight.data.requires_grad_())


BAD = [
    (lambda: fp8(130, 8, scale=(1, 1)), ValueError, r"scale must be \(2, 1\), not \(1, 1\)"),
    (lambda: fp8(130, 8, scale=(130, 1)), ValueError, r"blocks of \(128, 128\).*never guessed"),
    (lambda: fp8(130, 8, scale=(130,), block=ROW), ValueError, r"must be \(130, 1\)"),
    (lambda: fp8(130, 8, dtype=torch.float64), TypeError, "scale must be one of"),
    (lambda: fp8(130, 8, dtype=torch.uint8), TypeError, "not torch.uint8"),
    (lambda: fp8(130, 8, device="meta"), ValueError, "scale is on meta"),
    (lambda: fp8(130, 8, requires_grad=True), ValueError, "requires grad"),
    (lambda: learning(fp8(130, 8)), ValueError, "requires grad"),
    (lambda: fp8(130, 8, block=128), ValueError, r"block must be \(rows, columns\)"),
    (lambda: fp8(130, 8, block=(0, 128)), ValueError, "positive int or None"),
    (lambda: fp8(130, 8)._replace(scale=1.0), TypeError, "scale must be a tensor"),
    (
        lambda: fp8(130, 8)._replace(data=torch.ones(130, 8)),
        TypeError,
        "data must be torch.float8_e4m3fn",
    ),
    (lambda: fp8(130, 8).data, TypeError, "needs its scale"),
    (lambda: fp8(130, 9), ValueError, r"\(3, 8\) and \(130, 9\)"),
    (lambda: (fp8(65, 8, scale=(1, 1)), torch.ones(65, 8)), TypeError, "only one of gate and up"),
    (lambda: (torch.ones(65, 8), fp8(65, 8, scale=(1, 1))), TypeError, "only one of gate and up"),
]


@pytest.mark.dispatch
@pytest.mark.parametrize("mode", ["inference", "training", "fake"])
@pytest.mark.parametrize(("bad", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_weights_after_good_ones(bad, error, message, mode):
    with FakeTensorMode() if mode == "fake" else contextlib.nullcontext():
        x, w_out = torch.ones(3, 8, requires_grad=mode == "training"), torch.ones(4, 65)
        assert fa.mlp(x, fp8(130, 8), w_out, activation="swiglu").shape == (3, 4)
        with pytest.raises(error, match=message):
            fa.mlp(x, bad(), w_out, activation="swiglu")
