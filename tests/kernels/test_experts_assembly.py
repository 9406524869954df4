"""Compiles the experts' kernels, which needs no GPU, and reads what the compilers made of them."""

import re

import pytest
import torch

import fused_act as fa
from fused_act.backends import select
from fused_act.ops.mlp import sorted_rows, token_tiles
from tests.kernels import gemms
from tests.support.plans import own_plans

interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")
GPUTarget = interpreter.GPUTarget


def run(backend, tokens, trains=False, transposed=False, dtype=torch.bfloat16, rank=0, **options):
    """A call of gpt-oss's form if it is ``transposed``, and else of Qwen's. Nothing is computed."""
    hidden, width, experts = 256, 128, 16

    def leaf(*shape):
        return torch.empty(shape, dtype=dtype, requires_grad=trains)

    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    weights = [leaf(e, k, n).mT if transposed else leaf(e, n, k) for e, n, k in shapes]
    weights += [leaf(*shape[:2]) for shape in shapes if transposed]
    routing = torch.zeros(tokens, 2, dtype=torch.int64), leaf(tokens, 2)
    form = {"activation": "swiglu_oai", "layout": "interleaved"} if transposed else {}
    for name, (e, n, k) in zip(["lora_in", "lora_out"] * bool(rank), shapes):
        form[name] = fa.LoRA(leaf(e, rank, k), leaf(n, rank, e).permute(2, 0, 1))
    with own_plans(), fa.backend(backend):
        options = {"activation": "swiglu", **form, **options}
        y = fa.moe(leaf(tokens, hidden), *routing, *weights, **options)
        if trains:
            y.backward(torch.empty_like(y))


@pytest.fixture
def compiled(monkeypatch):
    def start(target):
        # It would index with a routing that no kernel has written.
        monkeypatch.setattr(sorted_rows, "_by_slot", lambda *each: each[3].to(each[-1]))
        return interpreter.compile_only(monkeypatch, target, interpreter.Deferred)

    return start


@pytest.mark.parametrize(
    ("target", "shared_kibibytes", "options"),
    [
        (GPUTarget("cuda", 89, 32), 99, {"dtype": gemms.FP16, "rank": 128}),  # the widest terms
        (GPUTarget("cuda", 100, 32), 227, {"transposed": True}),
        (GPUTarget("hip", "gfx942", 64), 64, {}),
    ],
    ids=["sm_89", "sm_100", "gfx942"],
)
def test_tritons_kernels_fit_and_use_tensor_cores(target, shared_kibibytes, options, compiled):
    launched = compiled(target)
    run("triton", 4, **options)
    run("triton", 300, trains=True, **options)
    is_product = re.compile("few_tokens|grouped|weight_gradient").search
    assert sum(bool(is_product(each.name)) for each in launched) == 8 or "rank" in options
    kernels = interpreter.largest_of_each_kind(launched)
    assert max(kernel.metadata.shared for kernel in kernels) <= 1024 * shared_kibibytes
    products = [kernel for kernel in kernels if is_product(kernel.name)]
    assert len({kernel.name for kernel in products}) == 6
    for kernel in products:
        assert re.search("mma|mfma", kernel.asm.get("ptx") or kernel.asm["amdgcn"])
        assert target.backend == "hip" or "cp.async.cg" in kernel.asm["ptx"]


def test_a_pair_of_integers_is_not_computed_in_64_bits(compiled):
    """Triton 3.6 does so for the backward's masks at an odd width, and spoils its sums."""
    kernels = compiled(GPUTarget("cuda", 90, 32))
    tensors = [torch.empty(s, dtype=torch.bfloat16) for s in ((10, 9), (10, 2), (2, 130, 9))]
    x, weights, w_in, bias = (t.requires_grad_() for t in (*tensors, tensors[2][..., 0].clone()))
    w_out, ids = torch.empty(2, 17, 65, dtype=x.dtype, requires_grad=True), weights.long()
    with own_plans(), fa.backend("triton"):
        fa.moe(x, ids, weights, w_in, w_out, bias, activation="swiglu").sum().backward()
    (backward,) = (k for k in kernels if k.name == "fused_act_swiglu_backward_grouped")
    assert not re.search(r"mul\.wide\.u32.*2147483648", backward.compiled().asm["ptx"])


@pytest.fixture
def sass_on_hopper(compiled, monkeypatch, tmp_path):
    compiled(None)
    monkeypatch.setattr(select, "why_unavailable", lambda name, device: None)
    gemms.pretend_hopper(monkeypatch)
    return lambda only: gemms.disassemble_launches(monkeypatch, tmp_path, only)


def test_hoppers_kernels_take_low_rank_terms_and_add_to_totals(sass_on_hopper, monkeypatch):
    monkeypatch.setattr(token_tiles, "tokens_of_a_tile", lambda call: 256)
    # The forward's two, the first again, and then as below. Those left out have lighter epilogues.
    found = sass_on_hopper(read := (2, 3, 4, 6))
    run("cute", 512, trains=True, rank=16, recompute=True)
    assert len(found) == 7
    assert all(found[i].count("STL") <= 12 * (i == 3) for i in read)
    for i in (4, 6):
        assert found[i].count("REDG.E.ADD.F32x2") == 96


@pytest.mark.parametrize(
    ("transposed", "dtype", "read"),
    # The other forms differ most in the epilogues of the activation and of its backward.
    [(False, gemms.BF16, range(6)), (True, gemms.BF16, (0, 2)), (False, gemms.FP16, (2,))],
    ids=["qwen", "gpt_oss", "float16"],
)
def test_hoppers_kernels_gather_and_keep_their_registers(transposed, dtype, read, sass_on_hopper):
    found = sass_on_hopper(read)
    run("cute", 300, trains=True, transposed=transposed, dtype=dtype)
    # The first GEMM, the last, the activation's backward, and w_out's, x's and w_in's gradients.
    gathers = [True, False, True, True, False, True]
    assert len(found) == len(gathers)
    for i, sass in ((i, found[i]) for i in read):
        assert ("LDGSTS" in sass) == gathers[i]
        assert "UTMALDG" in sass
        assert "UTMASTG" in sass
        assert sass.count("WARPGROUP.DEPBAR") == 2  # more would mean serialised wgmma
        # Only the activation's backward may spill, and most where it also sums gpt-oss's biases.
        assert sass.count("STL") <= ((40 if transposed else 12) if i == 2 else 0)
