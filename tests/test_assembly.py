"""Compiles the kernels for each architecture, which needs no GPU, and reads the assembly."""

import re

import pytest
import torch

import fused_act as fa
from tests import learnable, vocabulary
from tests.oracle import OPS, Case
from tests.products import Network, own_plans

interpreter = pytest.importorskip("tests.interpreter", reason="needs Triton")
driver, GPUTarget = interpreter.driver, interpreter.GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@pytest.fixture
def compiled(monkeypatch):
    """From then on, calls compile their kernels for that target into a list, and launch nothing."""

    def start(target):
        kernels = []

        def launcher(arguments, build, grid, device):
            kernels.append(driver.compile_kernel(arguments, build, target))
            assert kernels[-1].metadata.num_warps * target.warp_size <= 1024
            return lambda *pointers: None

        interpreter.pretend_gpu(monkeypatch, target, launcher)
        monkeypatch.setattr(driver, "raw_kernel", lambda *_: None)  # or the registry would launch
        return kernels

    return start


@pytest.fixture
def assemble(compiled):
    """The assembly of an op's forward and backward kernels, for tensors of these shapes."""

    def run(op, target, *shapes, dtype=torch.bfloat16, **options):
        kernels = compiled(target)
        inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        with interpreter.own_plans(op):
            value = op(*inputs, backend="triton", **options)
            torch.autograd.grad(value, inputs, torch.empty_like(value))
        kernels = [k for k in kernels if not k.name.endswith("_totals")]
        assert [k.name.removesuffix("_sums") for k in kernels] == [
            f"fused_act_{op.__name__}_{direction}" for direction in ("forward", "backward")
        ]
        return [k.asm["ptx" if target.backend == "cuda" else "amdgcn"] for k in kernels]

    return run


def accesses(assembly):
    """Each kind of global load and store, as its width in bytes."""
    found = set()
    for kind, count, bits in re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.b(\d+)\s", assembly):
        found.add(("load" if kind == "ld" else "store", int(count or 1) * int(bits) // 8))
    for size in re.findall(r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[.*?\], (\w+)", assembly):
        found.add(("load", int(size, 0)))
    for kind, unit in re.findall(r"\b(?:global|buffer|flat)_(load|store)_(\w+)", assembly):
        found.add((kind, {"dwordx4": 16, "dwordx2": 8, "dword": 4}.get(unit, 2)))
    return found


VECTORS_ONLY = {("load", 16), ("store", 16)}


@each_target
@pytest.mark.parametrize("case", [*OPS, Case("gelu", approximate="tanh")], ids=repr)
def test_every_op_moves_16_bytes_at_a_time(case, target, assemble):
    shapes = [(4096, 1024)] * case.arity
    for assembly in assemble(getattr(fa, case.name), target, *shapes, **case.parameters):
        assert accesses(assembly) == VECTORS_ONLY


@each_target
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4096, 2 * 768), {"layout": "gate_up"}),
        ((512, 2 * 1000), {"layout": "up_gate", "dtype": torch.float16}),
        ((4096, 2 * 768), {"layout": "interleaved", "limit": 7.0}),
        ((512, 2 * 1004), {"layout": "gate_up", "dtype": torch.float32}),
    ],
    ids=str,
)
def test_every_layout_moves_16_bytes_at_a_time(shape, options, target, assemble):
    for assembly in assemble(fa.swiglu, target, shape, **options):
        assert accesses(assembly) == VECTORS_ONLY


@each_target
def test_an_odd_size_is_scalar_only_in_its_last_tile(target, assemble):
    for assembly in assemble(fa.silu, target, (333, 1001)):
        assert accesses(assembly) > VECTORS_ONLY


@pytest.mark.parametrize(
    ("target", "has_it"),
    [(GPUTarget("cuda", 75, 32), True), (TARGETS["sm_90"], True), (TARGETS["gfx942"], False)],
    ids=str,
)
def test_only_fast_precision_uses_the_approximate_tanh(target, has_it, assemble):
    accurate, fast = (assemble(fa.silu, target, 2**19, precision=p) for p in ("accurate", "fast"))
    assert ["tanh.approx" in assembly for assembly in accurate + fast] == [0, 0, has_it, has_it]
    assert all(("store", 16) in accesses(assembly) for assembly in fast)


@pytest.mark.parametrize("target", [TARGETS["sm_90"], TARGETS["gfx942"]], ids=["sm_90", "gfx942"])
def test_every_primitive_compiles(target, assemble):
    names = [name for name in vocabulary.ROWS if name != "lgamma"]
    op = fa.define(vocabulary.sum_of(names), name="everything")
    for assembly in assemble(op, target, 512, 512, dtype=torch.float32):
        assert accesses(assembly) >= VECTORS_ONLY


@pytest.mark.parametrize("name", vocabulary.ROWS)
def test_each_row_compiles_for_amd(name, compiled):
    """With the fast forms asked for: an instruction of NVIDIA's would leave the kernel empty."""
    kernels, op, x = compiled(TARGETS["gfx942"]), vocabulary.op_of(name), torch.empty(512)
    with interpreter.own_plans(op):
        op(x, x, precision="fast", backend="triton")
    assert ("store", 16) in accesses(kernels[0].asm["amdgcn"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_fast_forms_go_by_dtype(dtype, assemble):
    op = fa.define(vocabulary.sum_of(["sin", "cos", "tan", "log", "pow", "div"]), name="quick")
    forward, _ = assemble(op, TARGETS["sm_90"], 512, 512, dtype=dtype, precision="fast")
    assert all(f"{name}.approx" in forward for name in ("sin", "cos", "lg2", "ex2", "rcp"))
    assert not re.search(r"div\.(full|rn)\.f32|\.local", forward)
    assert ("cvt.rni" in forward) == (dtype == torch.float32)


@each_target
@pytest.mark.parametrize("shape", [(), (256, 1), (1024,)], ids=["scalar", "channel", "column"])
def test_learnable_tensors_keep_the_vectors_and_need_no_atomics(shape, target, assemble):
    alpha = torch.empty(shape, requires_grad=True)
    for assembly in assemble(learnable.swish, target, (8, 256, 1024), alpha=alpha):
        assert accesses(assembly) >= VECTORS_ONLY
        assert not accesses(assembly) & {("load", 2), ("store", 2)}
        assert not re.search(r"\b(atom|red)\.global|_atomic_", assembly)


@each_target
@pytest.mark.parametrize("layout", ["gate_up", "interleaved"])
def test_a_bias_and_row_scales_keep_the_vectors_and_need_no_atomics(layout, target, assemble):
    bias = torch.empty(2 * 768, dtype=torch.bfloat16, requires_grad=True)
    options = {"bias": bias, "row_scale": torch.empty(4096, requires_grad=True), "layout": layout}
    for assembly in assemble(fa.swiglu, target, (4096, 2 * 768), **options):
        assert accesses(assembly) >= VECTORS_ONLY
        assert not accesses(assembly) & {("load", 2), ("store", 2)}
        assert not re.search(r"\b(atom|red)\.global|_atomic_", assembly)


@each_target
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (768, {"group_size": 32, "power_of_two": True, "column_major_scales": True}),
        (768, {"scale": torch.ones(())}),
        (768, {}),
        (40960, {}),
    ],
    ids=["groups", "static", "rows", "wide_rows"],
)
def test_fp8_is_rounded_by_the_hardware_or_the_reference(width, options, target, compiled):
    kernels, on_amd = compiled(target), target.backend == "hip"
    dtype = torch.float8_e4m3fnuz if on_amd else torch.float8_e4m3fn
    x = torch.empty(1 if target.arch == 80 else 512, width, dtype=torch.bfloat16)
    with interpreter.own_plans(fa.swiglu), fa.backend("triton"):
        fa.act_quant(x, x, activation="swiglu", dtype=dtype, **options)
    assert [k.name for k in kernels] == ["fused_act_swiglu_forward_fp8"] * (target.arch != 80)
    for assembly in (kernel.asm["amdgcn" if on_amd else "ptx"] for kernel in kernels):
        assert ("v_cvt_pk_fp8_f32" if on_amd else "cvt.rn.satfinite.e4m3x2.f32") in assembly
        assert accesses(assembly) >= {("load", 16), ("store", 8)}


@each_target
@pytest.mark.parametrize("tokens", [1, 64])
def test_the_decode_kernel_uses_matrix_instructions(target, tokens, compiled):
    kernels, network = compiled(target), Network()
    with own_plans(), fa.backend("triton"):
        network.ours(network.tensors("cpu", sizes=(tokens, 512, 1024), last=False))
    (kernel,) = kernels
    assert kernel.name == "fused_act_swiglu_forward_decode"
    assert kernel.metadata.shared <= 2**16
    if target.backend == "cuda":
        assert re.search(r"mma.*cp\.async\S+ .*(0x10|16)\b", kernel.asm["ptx"], re.S)
    else:
        assert "v_mfma" in kernel.asm["amdgcn"]
