"""Compiles Triton's kernels that read FP8 weights, which needs no GPU."""

import re

import pytest
import torch

import fused_act as fa
from tests.support.plans import own_plans

interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")
GPUTarget = interpreter.GPUTarget


def weight(*shape):
    scale = torch.empty(*shape[:-2], shape[-2] // 128, shape[-1] // 128)
    return fa.QuantizedWeight(torch.empty(shape, dtype=torch.float8_e4m3fn), scale)


@pytest.mark.parametrize(
    ("target", "shared_kibibytes"),
    [(GPUTarget("cuda", 80, 32), 99), (GPUTarget("cuda", 90, 32), 227)],
    ids=["sm_80", "sm_90"],
)
def test_they_stream_whole_vectors_into_the_tensor_cores(target, shared_kibibytes, monkeypatch):
    kernels, x = interpreter.compile_only(monkeypatch, target), torch.empty(4, 1024).bfloat16()
    routing = torch.zeros(4, 2, dtype=torch.int64), torch.ones(4, 2)
    with own_plans(), fa.backend("triton"):
        fa.mlp(x, weight(2048, 1024), weight(1024, 1024), activation="swiglu")
        fa.moe(x, *routing, weight(8, 256, 1024), weight(8, 1024, 128), activation="swiglu")
        fa.linear_act(x.repeat(100, 1), weight(128, 1024), activation=None)
    assert max(kernel.metadata.shared for kernel in kernels) <= 1024 * shared_kibibytes
    products = [each for each in kernels if re.search("decode|few_tokens", each.name)]
    assert len(products) == 4
    for kernel in [*products, *(each for each in kernels if "copy_fp8" in each.name)]:
        assert ("mma" in kernel.asm["ptx"]) == (kernel in products)
        assert not re.search(r"ld\.global\S*\.[bu]8", kernel.asm["ptx"])
