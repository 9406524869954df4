"""Compiles LoRA's kernels, which needs no GPU, and reads what the compilers made of them."""

import re

import pytest
import torch

import fused_act as fa
from fused_act.backends import select
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import Adapter, Mlp, Projection
from fused_act.ops.names import resolve
from tests.kernels import gemms
from tests.support.plans import own_plans

interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")
GPUTarget = interpreter.GPUTarget

TOKENS, HIDDEN, WIDTH = 512, 256, 1024


def train(backend, rank, dropout=False, wide_bases=False):
    """Nothing is computed. Wide bases are QLoRA's, whose 4-bit layers return float32."""

    def adapter(inputs, outputs):
        a, b = (torch.empty(s, requires_grad=True) for s in ((rank, inputs), (outputs, rank)))
        return Adapter(a, b, 2.0, torch.ones(TOKENS, inputs, dtype=torch.bool) if dropout else None)

    adapters = [adapter(HIDDEN, WIDTH), adapter(HIDDEN, WIDTH), adapter(WIDTH, HIDDEN)]
    x = torch.empty(TOKENS, HIDDEN, requires_grad=True)
    gate, up, down = torch.empty(3, WIDTH, HIDDEN, dtype=torch.bfloat16)
    down, swiglu = down.view(HIDDEN, WIDTH), resolve("swiglu")
    with own_plans(), fa.backend(backend):
        with torch.autocast("cpu"):
            if wide_bases:
                pairs = zip(adapters, (gate, up))
                firsts = [Projection(None, None, a, (x @ w.T).float()) for a, w in pairs]
                last = lambda h: h @ down.T, adapters[2]
                y = entry.run_over_bases(x, firsts, *last, swiglu, "gate_up")
            else:
                layers = (Projection(w, None, a) for w, a in zip((gate, up, down), adapters))
                y = entry.run(Mlp(x, *layers), swiglu, "gate_up")
        y.backward(torch.empty_like(y))


SM_80, SM_89 = (GPUTarget("cuda", 80, 32), 163), (GPUTarget("cuda", 89, 32), 99)
SM_90, SM_120 = (GPUTarget("cuda", 90, 32), 227), (GPUTarget("cuda", 120, 32), 99)
GFX942 = GPUTarget("hip", "gfx942", 64), 64


@pytest.mark.parametrize(
    ("target", "shared_kibibytes", "rank", "largest"),
    [
        (*SM_80, 16, False),
        (*SM_89, 16, True),
        (*SM_89, 128, True),
        (*SM_90, 16, False),
        (*SM_90, 64, True),
        (*SM_120, 64, False),
        (*GFX942, 16, False),
        (*GFX942, 128, True),
    ],
    ids=lambda value: str(getattr(value, "arch", value)),
)
def test_tritons_kernel_fits_and_uses_tensor_cores(
    target, shared_kibibytes, rank, largest, monkeypatch
):
    launched = interpreter.compile_only(monkeypatch, target, interpreter.Deferred)
    monkeypatch.setattr(select, "adds_terms_after_gemms", lambda device: target.arch != 90)
    train("triton", rank, dropout=largest, wide_bases=largest)
    # The casts and totals around them need little shared memory, so one rank stands for all.
    read = [each for each in launched if each.build.stages or (rank, largest) == (16, False)]
    kernels = interpreter.largest_of_each_kind(read)
    assert max(kernel.metadata.shared for kernel in kernels) <= 1024 * shared_kibibytes
    fused = [kernel for kernel in kernels if kernel.name.endswith("low_rank")]
    names = {kernel.name for kernel in fused}
    assert {f"fused_act_swiglu_{way}_low_rank" for way in ("forward", "backward")} <= names
    for kernel in fused:
        assert re.search("mma|mfma", kernel.asm.get("ptx") or kernel.asm["amdgcn"])


def test_each_of_hoppers_gemms_has_its_term_as_a_short_step(monkeypatch, tmp_path):
    interpreter.compile_only(monkeypatch, None)
    monkeypatch.setattr(select, "why_unavailable", lambda name, device: None)
    gemms.pretend_hopper(monkeypatch)
    found = gemms.disassemble_launches(monkeypatch, tmp_path)
    train("cute", 16)
    # The first step and each weight's loop have four slices. Gate's and up's terms share a step.
    slices = [4 + 4 + 2, 4 + 4 + 1, 4 + 4 + 1, 4 + 4 + 4 + 2]
    assert len(found) == len(slices)
    for sass, count in zip(found, slices):
        assert len(re.findall(r"HGMMA\.64x\d{3}", sass)) in (count, 2 * count)  # by a tile's rows
        assert "STL" not in sass
